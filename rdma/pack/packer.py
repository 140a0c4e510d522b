"""`pack` makes an expert store from a checkpoint.

Layer files are named after their content, and the manifest is replaced last. So one rename
switches from the earlier store to the new one, and a reader never sees a mix.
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
from msgspec.structs import replace

from slotwise.rdma import protocol
from slotwise.rdma.pack.checkpoint import Checkpoint, ModelConfig
from slotwise.rdma.pack.moe_tensors import ExpertReader, find_experts
from slotwise.rdma.pack.provenance import fingerprint, sample_size, source_digests
from slotwise.rdma.pack.quantize import SCHEMES
from slotwise.rdma.store.expert_store import MANIFEST, read_manifest
from slotwise.rdma.store.manifest import Format2, Manifest, SourceDigests
from slotwise.rdma.store.records import PROJECTIONS, Piece, checksum_of, fields_layout

Progress = Callable[[int, int], None]
_OUR_FILE = re.compile(r"experts_\d{5}\.([0-9a-f]{16}\.xpr|part)|manifest\.part")


def pack(
    model: str | os.PathLike[str],
    store: str | os.PathLike[str],
    progress: Progress = lambda done, total: None,
    *,
    quantize: str | None = None,
) -> Manifest:
    """Writes the experts of the folder `model` to the folder `store`, one record at a time.

    `progress` is told the bytes written and the total, after each record. `quantize` is "fp8" or
    "int4", for a model whose experts are floats.
    """
    if quantize is not None and quantize not in SCHEMES:
        raise ValueError(f"quantize is {' or '.join(map(repr, SCHEMES))}, not {quantize!r}")
    checkpoint = Checkpoint(model)
    moe = find_experts(checkpoint.name, checkpoint.tensors, ModelConfig(checkpoint.folder))
    reader = ExpertReader(moe, checkpoint.read_rows, SCHEMES[quantize] if quantize else None)
    draft = _draft(checkpoint, reader)
    try:
        manifest = draft.to_manifest()
        _check_packable(manifest)
    except ValueError as fault:
        raise ValueError(f"cannot pack the experts of {checkpoint.name}: {fault}") from None
    folder = Path(store).expanduser()
    with _lock_folder(folder) as descriptor:
        parts = [folder / f"experts_{layer:05}.part" for layer in range(len(moe.layers))]
        checksums = _write_layers(reader, manifest, parts, progress)
        content = [draft.dtype, draft.inter, draft.hidden, checksums, draft.scheme, draft.fields]
        tag = hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]
        digests = source_digests(checkpoint.tensors, checkpoint.checksums(), moe.names)
        final = replace(draft, checksums=checksums, file_tag=tag, source_digests=digests)
        manifest = final.to_manifest()
        checkpoint.check_unchanged()
        for layer, part in enumerate(parts):
            part.replace(folder / manifest.file_name(layer))
        _write(folder / "manifest.part", [msgspec.json.encode(final)])
        os.fsync(descriptor)
        (folder / "manifest.part").replace(folder / MANIFEST)
        os.fsync(descriptor)
    return manifest


def _write_layers(
    reader: ExpertReader, manifest: Manifest, parts: list[Path], progress: Progress
) -> list[list[int]]:
    """Writes one file for each layer. Fills in the manifest's checksums, and returns them."""
    count, stride = manifest.num_experts, manifest.record_stride
    total = len(parts) * count * stride
    if (free := shutil.disk_usage(parts[0].parent).free) < total:
        raise OSError(f"the store needs {total} bytes, and {parts[0].parent} has {free} free")

    def pieces(layer: int) -> Iterator[Piece]:
        number = manifest.moe_layer_to_model_layer[layer]
        for expert in range(count):
            if (body := manifest.layout.body(reader.fields(number, expert))) is None:
                raise ValueError(f"expert {expert} of layer {number} is unlike the first expert")
            manifest.checksums[layer][expert] = checksum_of(body)
            yield from (manifest.header(layer, expert), *body)
            del body  # Otherwise two experts would be in memory at once.
            progress((layer * count + expert + 1) * stride, total)

    for layer, part in enumerate(parts):
        _write(part, pieces(layer))
    return manifest.checksums


def _draft(checkpoint: Checkpoint, reader: ExpertReader) -> Format2:
    """The manifest, with placeholders of the greatest length for what is known only at the end."""
    moe, first = reader.moe, min(reader.moe.layers)
    shapes = {name: (a.dtype, a.bits.shape) for name, a in reader.fields(first, 0).items()}
    layout = fields_layout(shapes)
    sampled = sample_size(moe, sum(checkpoint.tensors[name].len for name in moe.names))
    return Format2(
        model=checkpoint.name,
        revision=checkpoint.revision,
        dtype=shapes["down"][0],
        num_moe_layers=len(moe.layers),
        num_experts=moe.num_experts,
        inter=shapes["up"][1][0],
        hidden=shapes["down"][1][0],
        record_stride=layout.stride,
        moe_layer_to_model_layer=list(moe.layers),
        file_tag="0" * 16,
        source_tensors=moe.names,
        checksums=[[0xFFFFFFFF] * moe.num_experts for _ in moe.layers],
        source_digests=SourceDigests("0" * 64, "0" * 64),
        fingerprint=fingerprint(
            checkpoint.fingerprint, moe.layers, moe.num_experts, sampled, checkpoint.read_rows
        ),
        base_fingerprint=checkpoint.fingerprint,
        fingerprint_experts=sampled,
        scheme=reader.scheme,
        fields=layout.fields,
        source_interleaved=reader.interleaved,
    )


def _check_packable(draft: Manifest) -> None:
    if any(draft.fields[name].dtype != draft.dtype for name in draft.fields.keys() & PROJECTIONS):
        raise ValueError("their matrices differ in dtype")
    if draft.num_moe_layers > protocol.MAX_REGIONS:
        raise ValueError(f"the model is over the limit of {protocol.MAX_REGIONS} MoE layers")
    if len(msgspec.json.encode(draft.document)) + protocol.MAX_OFFER > protocol.MAX_EXPERT_MANIFEST:
        raise ValueError(f"the manifest would be over {protocol.MAX_EXPERT_MANIFEST >> 20} MiB")


@contextmanager
def _lock_folder(folder: Path) -> Iterator[int]:
    """Yields the locked folder's descriptor, and removes stale files before and after."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a store is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another pack is writing to {folder}") from None
        _remove_stale_files(folder)
        try:
            yield descriptor
        finally:
            with suppress(ValueError):  # If another program wrote here meanwhile, nothing goes.
                _remove_stale_files(folder)
    finally:
        os.close(descriptor)


def _remove_stale_files(folder: Path) -> None:
    """Removes the files with our names that the folder's manifest does not list."""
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
    if not manifest.is_packed:
        raise ValueError(f"{folder} holds an NVFP4 store, which pack will not replace")
    return {folder / manifest.file_name(layer) for layer in range(manifest.num_moe_layers)}


def _write(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
