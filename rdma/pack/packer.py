"""Make an expert store from a checkpoint.

Layer files are named after their content and the manifest is replaced last, so that one rename
switches from the earlier store, whole, to the new one, whole.
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.expert_reader import ExpertReader
from slotwise.rdma.pack.model_config import ModelConfig
from slotwise.rdma.pack.moe_tensors import find_experts
from slotwise.rdma.pack.provenance import fingerprint, sample_size, source_digests
from slotwise.rdma.pack.quantize import SCHEMES
from slotwise.rdma.store.expert_store import MANIFEST, read_manifest
from slotwise.rdma.store.manifest import (
    FieldsManifest,
    PackedManifest,
    SourceDigests,
    StatedField,
)
from slotwise.rdma.store.records import Piece, checksum_of, fields_layout
from slotwise.rdma.store.schemes import PROJECTIONS, Scheme, Shapes

Progress = Callable[[int, int], None]
_OUR_FILE = re.compile(r"experts_\d{5}\.([0-9a-f]{16}\.xpr|part)|manifest\.part")


def pack(
    model: str | os.PathLike[str],
    store: str | os.PathLike[str],
    progress: Progress = lambda done, total: None,
    *,
    quantize: str | None = None,
) -> FieldsManifest:
    """Write the experts of the folder `model` to the folder `store`, one record at a time.

    `progress` is told the bytes written and the total, after each record. `quantize` is "fp8" or
    "int4", for a model whose experts are floats.
    """
    if quantize is not None and quantize not in SCHEMES:
        raise ValueError(f"quantize is {' or '.join(map(repr, SCHEMES))}, not {quantize!r}")
    checkpoint = Checkpoint(model)
    moe = find_experts(checkpoint.name, checkpoint.tensors, ModelConfig(checkpoint.folder))
    reader = ExpertReader(moe, checkpoint.read_rows, SCHEMES[quantize] if quantize else None)
    draft = _draft(checkpoint, reader)
    _check_limits(draft)
    folder = Path(store).expanduser()
    with _claim(folder):
        parts = [folder / f"experts_{layer:05}.part" for layer in range(len(moe.layers))]
        manifest = _with_checksums(draft, _write_layers(reader, draft, parts, progress))
        digests = source_digests(checkpoint.tensors, checkpoint.checksums(), moe.names)
        manifest = msgspec.structs.replace(manifest, source_digests=digests)
        checkpoint.check_unchanged()
        for layer, part in enumerate(parts):
            part.replace(folder / manifest.file_name(layer))
        _write(folder / "manifest.part", [msgspec.json.encode(manifest)])
        _sync_folder(folder)
        (folder / "manifest.part").replace(folder / MANIFEST)
        _sync_folder(folder)
    return manifest


def _write_layers(
    reader: ExpertReader, draft: FieldsManifest, parts: list[Path], progress: Progress
) -> list[list[int]]:
    count, stride = draft.num_experts, draft.record_stride
    total = len(parts) * count * stride
    if (free := shutil.disk_usage(parts[0].parent).free) < total:
        raise OSError(f"the store needs {total} bytes, and {parts[0].parent} has {free} free")
    checksums: list[list[int]] = [[] for _ in parts]

    def record(layer: int, expert: int) -> list[Piece]:
        model_layer = draft.moe_layer_to_model_layer[layer]
        if (body := draft.layout.body(reader.fields(model_layer, expert))) is None:
            raise ValueError(f"expert {expert} of layer {model_layer} is unlike the first expert")
        checksums[layer].append(checksum_of(body))
        return [draft.header_with(layer, expert, checksums[layer][-1]), *body]

    def pieces(layer: int) -> Iterator[Piece]:
        for expert in range(count):
            yield from record(layer, expert)
            progress((layer * count + expert + 1) * stride, total)

    for layer, part in enumerate(parts):
        _write(part, pieces(layer))
    return checksums


def _draft(checkpoint: Checkpoint, reader: ExpertReader) -> FieldsManifest:
    """The longest manifest that these experts could have: they have no checksums yet."""
    moe, first = reader.moe, min(reader.moe.layers)
    shapes = {name: (a.dtype, a.bits.shape) for name, a in reader.fields(first, 0).items()}
    dtype, inter, hidden = _sizes(checkpoint.name, reader.scheme, shapes)
    layout = fields_layout(shapes)
    source_bytes = sum(checkpoint.tensors[name].len for name in moe.names)
    sampled = sample_size(
        len(moe.layers), moe.num_experts, source_bytes // (len(moe.layers) * moe.num_experts)
    )
    return FieldsManifest(
        model=checkpoint.name,
        revision=checkpoint.revision,
        dtype=dtype,
        num_moe_layers=len(moe.layers),
        num_experts=moe.num_experts,
        inter=inter,
        hidden=hidden,
        record_stride=layout.stride,
        moe_layer_to_model_layer=list(moe.layers),
        file_tag="0" * 16,
        source_tensors=moe.names,
        checksums=[[0xFFFFFFFF] * moe.num_experts] * len(moe.layers),
        source_digests=SourceDigests("0" * 64, "0" * 64),
        fingerprint=fingerprint(
            checkpoint.fingerprint, moe.layers, moe.num_experts, sampled, checkpoint.read_rows
        ),
        base_fingerprint=checkpoint.fingerprint,
        fingerprint_experts=sampled,
        scheme=reader.scheme,
        fields={name: StatedField(*field) for name, field in layout.fields.items()},
        source_interleaved=reader.interleaved,
    )


def _sizes(model: str, scheme: Scheme, shapes: Shapes) -> tuple[str, int, int]:
    """The dtype of one expert's matrices, `inter` and `hidden`."""
    dtype, inter, hidden = shapes["down"][0], shapes["up"][1][0], shapes["down"][1][0]
    try:
        scheme.check_fields(shapes, inter, hidden)
        if {shapes[name][0] for name in PROJECTIONS if name in shapes} != {dtype}:
            raise ValueError("their matrices differ in dtype")
    except ValueError as fault:
        raise ValueError(f"cannot pack the experts of {model}: {fault}") from None
    return dtype, inter, hidden


def _with_checksums(draft: FieldsManifest, checksums: list[list[int]]) -> FieldsManifest:
    content = [draft.dtype, draft.inter, draft.hidden, checksums, draft.scheme, draft.fields]
    tag = hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]
    return msgspec.structs.replace(draft, checksums=checksums, file_tag=tag)


def _check_limits(manifest: FieldsManifest) -> None:
    if manifest.num_moe_layers > protocol.MAX_REGIONS:
        raise ValueError(f"the model is over the limit of {protocol.MAX_REGIONS} MoE layers")
    if len(msgspec.json.encode(manifest)) + protocol.MAX_OFFER > protocol.MAX_EXPERT_MANIFEST:
        raise ValueError(f"the manifest would be over {protocol.MAX_EXPERT_MANIFEST >> 20} MiB")


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Lock `folder`; before and after, remove our files that its manifest does not name."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a store is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another pack is writing to {folder}") from None
        _sweep(folder)
        try:
            yield
        finally:
            with suppress(ValueError):  # a stranger's file came meanwhile: leave all as it is
                _sweep(folder)
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    ours = {path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name)}
    if (folder / MANIFEST).exists():
        ours -= _files_of_store(folder, ours)
    elif others := {path.name for path in set(folder.glob("[!.]*")) - ours} - {"lost+found"}:
        raise ValueError(f"{folder} is neither empty nor a store: it holds {min(others)}")
    for path in ours:
        path.unlink()


def _files_of_store(folder: Path, ours: set[Path]) -> set[Path]:
    """The layer files to keep until a new manifest is in place."""
    try:
        manifest = read_manifest(folder).manifest
    except ValueError as fault:
        # Files with our names show that the manifest was ours, and not some other program's.
        if layers := {path for path in ours if path.suffix == ".xpr"}:
            return layers
        raise ValueError(
            f"{fault}. If {folder} was a store, delete it and pack again; or choose another folder"
        ) from None
    if not isinstance(manifest, PackedManifest):
        raise ValueError(f"{folder} holds an NVFP4 store, which pack will not replace")
    return {folder / manifest.file_name(layer) for layer in range(manifest.num_moe_layers)}


def _write(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
