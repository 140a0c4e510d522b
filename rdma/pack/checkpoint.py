"""A model's or an adapter's folder, read without torch or transformers.

`Checkpoint` says where each tensor lies and which model it is, `ModelConfig` reads `config.json`,
and `model_folder` downloads a folder from the hub.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from slotwise.rdma.store.checksums import (
    BLOCK_BYTES,
    Checksums,
    by_tensor,
    disk_cached,
    file_checksums,
    stamp_of,
)
from slotwise.rdma.store.weight_manifest import Count, Shape, TensorInfo

T = TypeVar("T")

MAX_HEADER_BYTES = 64 << 20
MODELOPT_CONFIG = "hf_quant_config.json"
_CONFIGS = ("config.json", "adapter_config.json", MODELOPT_CONFIG)
# The first of these that a folder has is used. The order is transformers', because saving a model
# whole leaves the index of an earlier save behind.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "consolidated.safetensors.index.json",
    "adapter_model.safetensors",
)
_UNINDEXED_SHARDS = ("model.safetensors-*.safetensors", "consolidated-*.safetensors")
_EXTRA = "extra_weights.safetensors"
MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json")
_LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")
LAYER = r"(?:^|\.)(?:layers|blocks)\.(?P<layer>\d+)\."
_DRAFT_HEAD = re.compile(r"(?:^|\.)mtp(?:_\w+)?\.")
# This is part of the store format: the fingerprint covers every tensor that it does not match.
EXPERT_TENSOR = re.compile(r"\.experts\.|\.block_sparse_moe\.(?:input|output)_linear\.")


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = None  # transformers loads this file, whatever else is there.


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
        self.shards, weight_map = _find_shards(self.folder, partial)
        snapshot = _SNAPSHOT.search(self.folder.resolve().as_posix())
        self.name = snapshot[1].replace("--", "/") if snapshot else self.folder.name
        self.revision = snapshot[2] if snapshot and not self._was_saved_over() else None
        self.tensors: dict[str, TensorInfo] = {}
        for index, shard in enumerate(self.shards):
            path = shard.relative_to(self.folder).as_posix()
            for tensor in _read_header(shard, index):
                if weight_map is None or tensor.extra or weight_map.get(tensor.name) == path:
                    self.tensors[tensor.name] = tensor
        if not partial and (absent := (weight_map or {}).keys() - self.tensors.keys()):
            raise ValueError(f"{folder}: the index names {min(absent)!r}, but its shard lacks it")

    @cached_property
    def fingerprint(self) -> str:
        """The store formats' digest of samples of every tensor but the experts."""
        digests: dict[str, bytes] = {}
        for shard, tensors in self._tensors_by_shard():
            with shard.open("rb") as file:
                for tensor in tensors:
                    if not EXPERT_TENSOR.search(tensor.name):
                        digests[tensor.name] = _tensor_digest(file.fileno(), tensor)
        return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()

    def checksums(self) -> Checksums:
        """The checksums of every tensor's blocks. They are cached until the files change."""
        size = sum(tensor.len for tensor in self.tensors.values())
        checksums = disk_cached(str(self.folder.resolve()), self.stamp, size, self._read_checksums)
        return by_tensor(self.tensors.values(), checksums)

    def check_unchanged(self) -> None:
        if folder_stamp(self.folder) != self.stamp:
            raise ValueError(f"{self.folder} was written to while it was being read")

    def read_rows(self, name: str, rows: slice | None = None) -> bytes:
        tensor = self.tensors[name].rows(rows) if rows else self.tensors[name]
        with self.shards[tensor.shard_index].open("rb") as file:
            file.seek(tensor.offset_in_shard)
            data = file.read(tensor.len)
        if len(data) != tensor.len:
            raise ValueError(f"{file.name} was cut short while it was being read")
        return data

    def adapter_config(self) -> dict[str, Any] | None:
        return _read_optional_json(self.folder / "adapter_config.json", dict[str, Any])

    def _was_saved_over(self) -> bool:
        """A snapshot is made of links, and saving puts a plain file in a shard's place."""
        linked = (self.folder / "config.json").is_symlink()
        return linked and not all(shard.is_symlink() for shard in self.shards)

    def _read_checksums(self) -> bytes:
        checksums = file_checksums(
            (shard, [range(t.offset_in_shard, t.offset_in_shard + t.len, BLOCK_BYTES) for t in run])
            for shard, run in self._tensors_by_shard()
        )
        self.check_unchanged()
        return checksums

    def _tensors_by_shard(self) -> Iterator[tuple[Path, Iterator[TensorInfo]]]:
        """Yields each run of `tensors` that lies in one shard, so their order is kept."""
        for index, run in groupby(self.tensors.values(), lambda tensor: tensor.shard_index):
            yield self.shards[index], run


class ModelConfig:
    """A folder's `config.json`, if it has one. Keys of its `text_config` take precedence."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        whole = _read_optional_json(folder / "config.json", dict[str, Any]) or {}
        text = whole.get("text_config")
        text = text if isinstance(text, dict) else {}
        self._keys = whole | {key: value for key, value in text.items() if value is not None}

    @property
    def quantization(self) -> dict[str, Any] | None:
        if not (stated := self._keys.get("quantization_config")):
            return _read_optional_json(self._folder / MODELOPT_CONFIG, dict[str, Any])
        if not isinstance(stated, dict):
            raise ValueError(f"{self._folder / 'config.json'}: quantization_config is no object")
        return stated

    def loads(self, expert_tensor: str) -> bool:
        """The model skips an MTP head, which is saved as one more layer or under `mtp`."""
        if self._keys and _DRAFT_HEAD.search(expert_tensor):
            return False
        layer, depth = layer_number(expert_tensor), self._keys.get("num_hidden_layers")
        return layer is None or not isinstance(depth, int) or layer < depth


def layer_number(name: str) -> int | None:
    """The layer of a tensor or a module. The layers of an MTP head do not count."""
    match = re.search(LAYER, name)
    return int(match["layer"]) if match and not _DRAFT_HEAD.search(name) else None


def model_folder(name: str, revision: str | None = None) -> Path:
    """Returns a path as it is. For a hub name, downloads the snapshot and returns its folder."""
    path = Path(name).expanduser()
    if path.exists() or name.startswith(("/", ".", "~")):
        if revision:
            raise ValueError(f"--revision is for a hub name, and {name} is a path")
        return path
    try:
        return download(name, revision)
    except (OSError, ValueError) as fault:
        reason = str(fault).strip().partition("\n")[0]
        raise ValueError(f"{name!r} is no folder, and the hub did not give it: {reason}") from None


def download(name: str, revision: str | None) -> Path:
    """Fetches only what a `Checkpoint` reads, though a repository may hold several layouts."""
    folder = _fetch(name, revision)
    commit = folder.name  # A branch could move between two calls.
    for entry in [named] if (named := _named_by_config(folder)) else _ENTRY_FILES:
        _fetch(name, commit, glob.escape(entry))
        if (folder / entry).is_file():
            if entry.endswith(".json"):
                shards = set(_read_json(folder / entry, _Index).weight_map.values())
                _fetch(name, commit, *map(glob.escape, shards))
            return folder
    return _fetch(name, commit, *_UNINDEXED_SHARDS)


def _fetch(name: str, revision: str | None, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download  # A server of folders does without it.

    return Path(snapshot_download(name, revision=revision, allow_patterns=[*_CONFIGS, *patterns]))


def folder_stamp(folder: Path) -> str:
    """A digest that changes whenever the model or the adapter is saved again."""
    files = {path for name in MODEL_FILES for path in folder.glob(name) if path.is_file()}
    with suppress(OSError, ValueError):  # Opening the checkpoint reports a damaged index.
        files.update(_main_shards(folder, partial=True)[0])  # They may lie in subfolders.
    return stamp_of(files)


def _tensor_digest(descriptor: int, tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256(tensor.label())
    size = min(tensor.len, _SAMPLE_BYTES)
    for start in (0, (tensor.len - size) // 2, tensor.len - size):
        digest.update(os.pread(descriptor, size, tensor.offset_in_shard + start))
    return digest.digest()


def _find_shards(folder: Path, partial: bool) -> tuple[list[Path], dict[str, str] | None]:
    """The shards in Metrale's order, and each tensor's file if an index says."""
    shards, weight_map = _main_shards(folder, partial)
    if not (shards or partial):
        raise ValueError(
            f"{folder} has no model.safetensors, adapter_model.safetensors or "
            f"model.safetensors.index.json{_advice_on_pickles(folder)}"
        )
    shards += folder.glob(_EXTRA)
    return [shard for shard in shards if not partial or _is_downloaded(shard)], weight_map


def _main_shards(folder: Path, partial: bool) -> tuple[list[Path], dict[str, str] | None]:
    entries = [folder / name for name in _ENTRY_FILES if (folder / name).is_file()]
    if named := _named_by_config(folder):
        entries = _named_files(folder, folder / "config.json", [named], partial)
    for entry in entries:
        if entry.suffix != ".json":
            return [entry], None
        weight_map = _read_json(entry, _Index).weight_map
        if names := sorted(set(weight_map.values()) - {_EXTRA}):
            return _named_files(folder, entry, names, partial), weight_map
    return sorted(path for pattern in _UNINDEXED_SHARDS for path in folder.glob(pattern)), None


def _named_by_config(folder: Path) -> str | None:
    config = _read_optional_json(folder / "config.json", _Config)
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


def _read_json(path: Path, kind: type[T]) -> T:
    """This uses `json`, since Python writes a bare Infinity or NaN, which msgspec refuses."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"{path}: {fault}") from None


def _read_optional_json(path: Path, kind: type[T]) -> T | None:
    """A link to nothing is a file that was lost, and is an error."""
    return _read_json(path, kind) if os.path.lexists(path) else None
