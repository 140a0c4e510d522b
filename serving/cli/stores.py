"""`slotwise pack` and `slotwise verify`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from slotwise.rdma.pack.hub import model_folder


def pack(
    model: Annotated[str, typer.Argument(help="A hub name, or a folder of safetensors.")],
    store: Annotated[Path, typer.Argument(help="The folder to make; a store there is replaced.")],
    revision: Annotated[str | None, typer.Option(help="The hub's branch, tag or commit.")] = None,
    quantize: Annotated[
        Literal["fp8", "int4"] | None,
        typer.Option(help="Round 16-bit experts to 8 or 4 bits.", case_sensitive=False),
    ] = None,
) -> None:
    """Make an expert store from a mixture-of-experts model."""
    from slotwise import rdma

    folder = model_folder(model, revision)
    with _progress("packing") as advance:
        manifest = rdma.pack(folder, store, advance, quantize=quantize)
    kind = manifest.scheme.name if manifest.scheme.block else manifest.dtype
    print(
        f"packed {manifest.model} into {store}: {manifest.num_moe_layers} layers of "
        f"{manifest.num_experts} experts, {kind}, {manifest.record_stride} bytes a record"
    )


def verify(store: Annotated[Path, typer.Argument(help="An expert store.")]) -> None:
    """Check every record of an expert store, and name the damaged ones."""
    from slotwise.rdma.store.expert_store import ExpertStore
    from slotwise.rdma.store.manifest import PackedManifest

    opened = ExpertStore(store)
    layers, damaged = opened.manifest.num_moe_layers, set()
    with _progress("verifying") as advance:
        for layer in range(layers):
            for expert, fault in opened.damage(layer):
                print(f"layer {layer}, expert {expert}: {fault}")
                damaged.add((layer, expert))
            advance((layer + 1) * opened.layer_bytes, layers * opened.layer_bytes)
    records = layers * len(opened.experts)
    if damaged:
        raise ValueError(f"{len(damaged)} of the {records} records in {store} are damaged")
    if isinstance(opened.manifest, PackedManifest):
        print(f"all {records} records match their checksums")
    else:
        print(f"all {records} records have the right headers; NVFP4 stores carry no checksums")


@contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(True), console=console)
    task = bar.add_task(label)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # not before there is progress, so that an early error stands alone

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
