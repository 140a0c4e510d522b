"""`slotwise pack`, `slotwise verify` and `slotwise split`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from slotwise.rdma.pack.checkpoint import model_folder
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.shards import Shard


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
    if opened.manifest.is_packed:
        print(f"all {records} records match their checksums")
    else:
        print(f"all {records} records have the right headers; NVFP4 stores carry no checksums")


def split(
    store: Annotated[Path, typer.Argument(help="An expert store, from `slotwise pack`.")],
    folder: Annotated[Path, typer.Argument(help="The folder to make.")],
    shard: Annotated[str, typer.Option(metavar="I/N", help="Which of N shards, from 0.")],
) -> None:
    """Copy one shard's records to a folder, for a host that has no room for the whole store."""
    part = ExpertStore(store, Shard.parse(shard))
    part.split(folder)
    print(f"copied {describe_shard(str(part.shard), part.experts)} to {folder}")


def describe_shard(shard: str, experts: range) -> str:
    return f"shard {shard} (experts {experts[0]} to {experts[-1]})"


@contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(True), console=console)
    task = bar.add_task(label)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # The bar waits for progress, so that an early error stands alone.

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
