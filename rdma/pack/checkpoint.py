"""A folder of safetensors: its shards, where each tensor lies, and which model it is."""

import hashlib
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from slotwise.rdma.store.checksums import BLOCK_BYTES, Checksums, by_tensor, file_checksums
from slotwise.rdma.store.memo import remembered, stamp_of
from slotwise.rdma.store.weight_manifest import Count, Shape, TensorInfo

T = TypeVar("T")

MAX_HEADER_BYTES = 64 << 20
MODELOPT_CONFIG = "hf_quant_config.json"
# The first that a folder has decides. The first two are in transformers' order: saving a model
# whole leaves the index of an earlier save behind.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "consolidated.safetensors.index.json",
    "adapter_model.safetensors",
)
UNINDEXED_SHARDS = ("model.safetensors-*.safetensors", "consolidated-*.safetensors")
_EXTRA = "extra_weights.safetensors"
MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json")
_LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")
# Part of the store format: the fingerprint covers every tensor that this does not match.
EXPERT_TENSOR = re.compile(r"\.experts\.|\.block_sparse_moe\.(?:input|output)_linear\.")


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = (
        None  # the file that transformers loads, whatever else is there
    )


class Checkpoint:
    """The headers of a model's or an adapter's folder. Opening reads no tensor.

    `name` and `revision` are the hub's for a snapshot in the hub cache; otherwise they are the
    folder's name and None. With `partial`, shards that were never downloaded are left out.
    """

    def __init__(self, folder: str | os.PathLike[str], *, partial: bool = False) -> None:
        self.folder = Path(os.path.abspath(Path(folder).expanduser()))
        if not self.folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
        self.stamp = folder_stamp(self.folder)
        self.shards, homes = _find_shards(self.folder, partial)
        snapshot = _SNAPSHOT.search(self.folder.resolve().as_posix())
        self.name = snapshot[1].replace("--", "/") if snapshot else self.folder.name
        self.revision = snapshot[2] if snapshot and not self._was_saved_over() else None
        self.tensors: dict[str, TensorInfo] = {}
        for index, shard in enumerate(self.shards):
            path = shard.relative_to(self.folder).as_posix()
            for tensor in _read_header(shard, index):
                if homes is None or tensor.extra or homes.get(tensor.name) == path:
                    self.tensors[tensor.name] = tensor
        if not partial and (absent := (homes or {}).keys() - self.tensors.keys()):
            raise ValueError(f"{folder}: the index names {min(absent)!r}, but its shard lacks it")

    @cached_property
    def fingerprint(self) -> str:
        """The store formats' digest of samples of every tensor but the experts."""
        digests: dict[str, bytes] = {}
        for shard, tensors in zip(self.shards, self._tensors_by_shard(), strict=True):
            with shard.open("rb") as file:
                for tensor in tensors:
                    if not EXPERT_TENSOR.search(tensor.name):
                        digests[tensor.name] = _sample_digest(file.fileno(), tensor)
        return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()

    def checksums(self) -> Checksums:
        """Of every block of every tensor. The files are read whole, once until they change."""
        size = sum(tensor.len for tensor in self.tensors.values())
        checksums = remembered(str(self.folder.resolve()), self.stamp, size, self._read_checksums)
        return by_tensor(self.tensors.values(), checksums)

    def check_unchanged(self) -> None:
        if folder_stamp(self.folder) != self.stamp:
            raise ValueError(f"{self.folder} was written to while it was being read")

    def read(self, tensor: TensorInfo) -> bytes:
        with self.shards[tensor.shard_index].open("rb") as file:
            file.seek(tensor.offset_in_shard)
            data = file.read(tensor.len)
        if len(data) != tensor.len:
            raise ValueError(f"{file.name} was cut short while it was being read")
        return data

    def read_rows(self, name: str, rows: slice | None) -> bytes:
        tensor = self.tensors[name]
        return self.read(tensor.rows(rows) if rows else tensor)

    def adapter_config(self) -> dict[str, Any] | None:
        return read_optional_json(self.folder / "adapter_config.json", dict[str, Any])

    def _was_saved_over(self) -> bool:
        """A snapshot is made of links, and saving puts a plain file in a shard's place."""
        linked = (self.folder / "config.json").is_symlink()
        return linked and not all(shard.is_symlink() for shard in self.shards)

    def _read_checksums(self) -> bytes:
        groups = self._tensors_by_shard()
        spans = {
            shard: [range(t.offset_in_shard, t.offset_in_shard + t.len, BLOCK_BYTES) for t in group]
            for shard, group in zip(self.shards, groups, strict=True)
        }
        found = {
            tensor.name: checksums
            for group, of_shard in zip(groups, file_checksums(spans), strict=True)
            for tensor, checksums in zip(group, of_shard, strict=True)
        }
        self.check_unchanged()
        return b"".join(found[name] for name in self.tensors)

    def _tensors_by_shard(self) -> list[list[TensorInfo]]:
        groups: list[list[TensorInfo]] = [[] for _ in self.shards]
        for tensor in self.tensors.values():
            groups[tensor.shard_index].append(tensor)
        return groups


def folder_stamp(folder: Path) -> str:
    """It changes whenever the model or the adapter is saved again."""
    files = {path for name in MODEL_FILES for path in folder.glob(name) if path.is_file()}
    with suppress(OSError, ValueError):  # Opening the checkpoint reports a damaged index.
        files.update(_main_shards(folder, partial=True)[0])  # They may lie in subfolders.
    return stamp_of(files)


def entry_names(folder: Path) -> list[str]:
    """The files that may hold or index the weights. The first that exists decides."""
    return [named] if (named := _named_by_config(folder)) else list(_ENTRY_FILES)


def read_weight_map(index: Path) -> dict[str, str]:
    """Each tensor's file, relative to the model's folder."""
    return read_json(index, _Index).weight_map


def _sample_digest(descriptor: int, tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256(tensor.label())
    size = min(tensor.len, _SAMPLE_BYTES)
    for start in (0, (tensor.len - size) // 2, tensor.len - size):
        digest.update(os.pread(descriptor, size, tensor.offset_in_shard + start))
    return digest.digest()


def _find_shards(folder: Path, partial: bool) -> tuple[list[Path], dict[str, str] | None]:
    """The shards in upstream's order, and each tensor's file if an index says."""
    shards, homes = _main_shards(folder, partial)
    if not (shards or partial):
        raise ValueError(
            f"{folder} has no model.safetensors, adapter_model.safetensors or "
            f"model.safetensors.index.json{_advice_on_pickles(folder)}"
        )
    shards += folder.glob(_EXTRA)
    return [shard for shard in shards if not partial or _is_downloaded(shard)], homes


def _main_shards(folder: Path, partial: bool) -> tuple[list[Path], dict[str, str] | None]:
    for entry in _entry_files(folder, partial):
        if entry.suffix != ".json":
            return [entry], None
        homes = read_weight_map(entry)
        if names := sorted(set(homes.values()) - {_EXTRA}):
            return _named_files(folder, entry, names, partial), homes
    return sorted(path for pattern in UNINDEXED_SHARDS for path in folder.glob(pattern)), None


def _entry_files(folder: Path, partial: bool) -> list[Path]:
    if named := _named_by_config(folder):
        return _named_files(folder, folder / "config.json", [named], partial)
    return [folder / name for name in _ENTRY_FILES if (folder / name).is_file()]


def _named_by_config(folder: Path) -> str | None:
    config = read_optional_json(folder / "config.json", _Config)
    return config.transformers_weights if config else None


def _named_files(folder: Path, naming: Path, names: list[str], partial: bool) -> list[Path]:
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{naming} names {name!r}, which is outside its folder")
        if not (partial or (folder / name).is_file()):
            raise ValueError(f"{naming} names {name!r}, which is missing")
    return [path for path in map(folder.joinpath, names) if path.is_file()]


def _is_downloaded(shard: Path) -> bool:
    with shard.open("rb") as file:
        return file.read(len(_LFS_POINTER)) != _LFS_POINTER


def _advice_on_pickles(folder: Path) -> str:
    if (folder / "adapter_model.bin").exists():
        return (
            ". Convert adapter_model.bin, in that folder: safetensors.torch.save_file("
            'torch.load("adapter_model.bin", "cpu"), "adapter_model.safetensors")'
        )
    if any(folder.glob("pytorch_model*.bin")):
        return ". Convert its .bin files with transformers' from_pretrained and save_pretrained"
    return ""


def _read_header(shard: Path, index: int) -> list[TensorInfo]:
    size = shard.stat().st_size
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError(
                f"{shard} is not a safetensors file with a header of at most "
                f"{MAX_HEADER_BYTES >> 20} MiB; was it downloaded whole?"
            )
        header = file.read(length)
    decode_entry = msgspec.json.Decoder(_Entry).decode
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {name: decode_entry(text) for name, text in raw.items() if name != "__metadata__"}
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"{shard} has a damaged header: {fault}") from None
    tensors, extra = [], shard.name == _EXTRA
    for name, entry in entries.items():
        start, end = (8 + length + offset for offset in entry.data_offsets)
        tensor = TensorInfo(name, entry.dtype, entry.shape, start, end - start, index, extra)
        if problem := tensor.fault():
            raise ValueError(f"{shard}: {problem}")
        if end > size:
            raise ValueError(f"{shard} ends before tensor {name!r}; was it downloaded whole?")
        tensors.append(tensor)
    return tensors


def read_json(path: Path, kind: type[T]) -> T:
    """Python writes a bare Infinity or NaN, which strict parsers refuse and its own takes."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"{path}: {fault}") from None


def read_optional_json(path: Path, kind: type[T]) -> T | None:
    """A link to nothing is a file that was lost, and is an error."""
    return read_json(path, kind) if os.path.lexists(path) else None
