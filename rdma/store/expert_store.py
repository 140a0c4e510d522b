"""An expert store on disk: a `Manifest`, and one file of records for each MoE layer.

A record is one expert's weights as one run of bytes, and manifest.py gives its layout. `pack`
writes a store. `ExpertServer`, in rdma/server/expert_server.py, registers `span` of each of `files`
for RDMA READ, or sends the record at `offset(expert)` over TCP.
"""

import os
import resource
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.checksums import (
    disk_cached,
    file_checksums,
    read_blocks,
    sample_digest,
    stamp_of,
)
from slotwise.rdma.store.records import HEADER_BYTES, checksum_of
from slotwise.rdma.store.shards import WHOLE, Shard, ShardManifest

MANIFEST = "manifest.json"
_PIECE_BYTES = 1 << 20  # A piece is still in the CPU's cache when its checksum is taken.
_SPARE_FILES = 8  # for the devices and a first few clients
_USUAL_CONNECTIONS = 512


class ExpertStore:
    """A store's manifest and open files, seen whole or as one shard. Opening reads no record.

    It stays the store that was opened, even if `pack` then replaces it in its folder.
    `experts` are the shard's. The files hold all experts, or after `split` only those.
    """

    def __init__(self, folder: str | os.PathLike[str], shard: Shard | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self._opened = ExitStack()
        weakref.finalize(self, self._opened.close).atexit = False
        while not self._open():
            self._opened.close()
        self.manifest, self.shard = self._on_disk.manifest, shard or self._on_disk.shard
        if self._on_disk.shard not in (WHOLE, self.shard):
            raise ValueError(f"{self.folder} holds only shard {self._on_disk.shard}, not {shard}")
        self.experts = self.shard.experts(self.manifest.num_experts)
        self._first = self._on_disk.experts.start  # This is 0, except in a folder from `split`.
        self.layer_bytes = len(self._on_disk.experts) * self.manifest.record_stride

    @property
    def span(self) -> range:
        """The bytes of each file that the shard's records take."""
        return range(self.offset(self.experts.start), self.offset(self.experts.stop))

    def offset(self, expert: int) -> int:
        """Where the record lies in its layer's file here.

        A client counts offsets from the whole store's first expert. Over TCP it sends the expert's
        number, and over verbs its link subtracts the start of the shard's span.
        """
        return (expert - self._first) * self.manifest.record_stride

    def shard_manifest(self) -> ShardManifest:
        digest = sample_digest(self.files) if self._lacks_checksums() else self._on_disk.digest
        return ShardManifest(self.manifest, self.shard, digest)

    def added_checksums(self) -> bytes:
        """A checksum of each whole record, if the store carries none. Its shards share them."""
        if not self._lacks_checksums():
            return self._on_disk.checksums
        records = [range(0, self.layer_bytes, self.manifest.record_stride)]
        read = partial(file_checksums, [(path, records) for path in self.files])
        stamp = stamp_of([self.folder / MANIFEST, *self.files])
        size = len(self.files) * self.layer_bytes
        return disk_cached(str(self.folder.resolve() / MANIFEST), stamp, size, read)

    def split(self, folder: str | os.PathLike[str]) -> None:
        """Copies the shard's records to a new folder, which appears whole or not at all."""
        target = Path(folder).expanduser().resolve()
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise ValueError(f"{folder} is in use: a shard needs a new or empty folder")
        self.check_sizes()
        self.check_records()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (draft := Path(scratch, "shard")).mkdir()
            pieces = range(self.span.start, self.span.stop, _PIECE_BYTES)
            for path in self.files:
                with (draft / path.name).open("wb") as copy:
                    copy.writelines(read_blocks(self.readers[path], pieces))
            shard = self.shard_manifest()._replace(checksums=self.added_checksums())
            (draft / MANIFEST).write_bytes(shard.encode())
            draft.replace(target)

    def check_sizes(self) -> None:
        for path in self.files:
            if path not in self.readers:
                raise ValueError(f"the store is damaged: {path} is missing")
            if (size := _size(self.readers[path])) != self.layer_bytes:
                raise ValueError(
                    f"the store is damaged: {path} has {size} bytes, not {self.layer_bytes}"
                )

    def check_records(self) -> None:
        """Reads every record of the shard, one layer on each core, and raises if one is damaged."""

        def check(layer: int) -> None:
            for expert, fault in self.damage(layer):
                raise ValueError(
                    f"the store is damaged: {self.files[layer]}, layer {layer}, expert {expert}: "
                    f"{fault}; pack or copy it again"
                )

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
            list(cores.map(check, range(len(self.files))))

    def damage(self, layer: int) -> Iterator[tuple[int, str]]:
        """Yields each damaged expert of a layer, and why. Of NVFP4 it checks only the headers."""
        manifest, path = self.manifest, self.files[layer]
        if not (file := self.readers.get(path)):
            yield from ((e, f"{path.name} is missing") for e in self.experts)
            return
        size = _size(file)
        for expert in self.experts:
            start, end = self.offset(expert), self.offset(expert + 1)
            header = os.pread(file.fileno(), HEADER_BYTES, start)
            body = read_blocks(file, range(start + HEADER_BYTES, end, _PIECE_BYTES))
            if size < end:
                yield expert, f"{path.name} ends early"
            elif manifest.checksums and checksum_of(body) != manifest.checksums[layer][expert]:
                yield expert, "wrong checksum"
            elif not header.startswith(manifest.header(layer, expert)):
                yield expert, "wrong header"
        if size > self.layer_bytes:
            yield self.experts[-1], f"{path.name} goes on past its last record"

    def _open(self) -> bool:
        """Returns False if a pack replaced the manifest meanwhile, and so perhaps the files."""
        # While the manifest is open, no later one can be given its inode.
        with _find_manifest(self.folder).open("rb") as first:
            self._on_disk = read_manifest(self.folder)
            manifest = self._on_disk.manifest
            layers = range(manifest.num_moe_layers)
            self.files = [self.folder / manifest.file_name(layer) for layer in layers]
            make_room_for_files(len(self.files))
            self.readers: dict[Path, FileIO] = {}  # A missing file has none.
            for path in filter(Path.is_file, self.files):
                with suppress(FileNotFoundError):
                    self.readers[path] = self._opened.enter_context(FileIO(path))
            return os.path.samestat(os.fstat(first.fileno()), os.stat(first.name))

    def _lacks_checksums(self) -> bool:
        return not self.manifest.checksums and self._on_disk.shard == WHOLE


def _size(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def _find_manifest(folder: Path) -> Path:
    path = folder / MANIFEST
    if not folder.is_dir():
        reason = "it is a file, not a folder" if folder.exists() else "there is no such folder"
        raise ValueError(f"{folder} is not an expert store: {reason}")
    if not path.is_file():
        raise ValueError(
            f"{folder} is not an expert store: it has no {MANIFEST}; `slotwise pack` makes one"
        )
    return path


def read_manifest(folder: Path) -> ShardManifest:
    path = _find_manifest(folder)
    if path.stat().st_size > protocol.MAX_EXPERT_MANIFEST:
        raise ValueError(f"{path} is over the limit of {protocol.MAX_EXPERT_MANIFEST} bytes")
    try:
        return ShardManifest.decode(path.read_text(encoding="utf-8-sig").encode())
    except (PeerError, UnicodeDecodeError) as fault:
        raise ValueError(f"{path}: {fault}") from None


def make_room_for_files(files: int, connections: int = _USUAL_CONNECTIONS) -> None:
    """Raises the limit on open files, which a store of many layers can exceed.

    It needs room for `files` more, and asks for twice that, since verbs open each again to map it.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/proc/self/fd"))
    wanted = in_use + 2 * files + connections + _SPARE_FILES
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    if hard < in_use + files + _SPARE_FILES:
        raise OSError(
            f"slotwise keeps {files} files open, and this process may open {hard}: "
            f"start it under `ulimit -n {wanted}` or more"
        )
