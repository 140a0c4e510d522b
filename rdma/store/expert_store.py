"""An expert store on disk: a manifest, and one file of records for each MoE layer."""

import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.checksums import file_checksums
from slotwise.rdma.store.manifest import ExpertManifest, PackedManifest
from slotwise.rdma.store.memo import remembered, stamp_of
from slotwise.rdma.store.open_files import make_room_for_files
from slotwise.rdma.store.records import HEADER_BYTES
from slotwise.rdma.store.shards import WHOLE, Holding, Shard, sample_digest

MANIFEST = "manifest.json"
_PIECE_BYTES = 1 << 20  # still in the processor's cache when its checksum is taken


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
        self._first = self._on_disk.experts.start
        self.layer_bytes = len(self._on_disk.experts) * self.manifest.layout.stride

    @property
    def span(self) -> range:
        """The bytes of each file that the shard's records take."""
        return range(self.offset(self.experts.start), self.offset(self.experts.stop))

    def offset(self, expert: int) -> int:
        return (expert - self._first) * self.manifest.layout.stride

    def holding(self) -> Holding:
        digest = sample_digest(self.files) if self._lacks_checksums() else self._on_disk.digest
        return Holding(self.manifest, self.shard, digest)

    def added_checksums(self) -> bytes:
        """Of each whole record, for a store that carries none. All its shards must share them."""
        if not self._lacks_checksums():
            return self._on_disk.checksums
        records = [range(0, self.layer_bytes, self.manifest.layout.stride)]

        def read() -> bytes:
            return b"".join(layer for [layer] in file_checksums(dict.fromkeys(self.files, records)))

        stamp = stamp_of([self.folder / MANIFEST, *self.files])
        size = len(self.files) * self.layer_bytes
        return remembered(str(self.folder.resolve() / MANIFEST), stamp, size, read)

    def split(self, folder: str | os.PathLike[str]) -> None:
        """Copy the shard's records to a new folder, which appears whole or not at all."""
        target = Path(folder).expanduser().resolve()
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise ValueError(f"{folder} is in use: a shard needs a new or empty folder")
        self.check_sizes()
        self.check_records()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (draft := Path(scratch, "shard")).mkdir()
            for path in self.files:
                _copy_span(self.readers[path], self.span, draft / path.name)
            holding = self.holding()._replace(checksums=self.added_checksums())
            (draft / MANIFEST).write_bytes(holding.encode())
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
        """Reads all of `experts`, a layer to each core, and raises at the first damage."""

        def check(layer: int) -> None:
            for expert, fault in self.damage(layer):
                raise ValueError(
                    f"the store is damaged: {self.files[layer]}, layer {layer}, expert {expert}: "
                    f"{fault}; pack or copy it again"
                )

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
            list(cores.map(check, range(len(self.files))))

    def damage(self, layer: int) -> Iterator[tuple[int, str]]:
        """Each damaged expert of a layer, with what is wrong. NVFP4 has headers only to check."""
        manifest, path = self.manifest, self.files[layer]
        if not (file := self.readers.get(path)):
            yield from ((e, f"{path.name} is missing") for e in self.experts)
            return
        size, stride = _size(file), manifest.layout.stride
        piece = memoryview(bytearray(min(stride, _PIECE_BYTES)))
        for expert in self.experts:
            file.seek(self.offset(expert))
            if size < self.offset(expert + 1):
                yield expert, f"{path.name} ends early"
            elif fault := _fault(manifest, layer, expert, file, piece):
                yield expert, fault
        if size > self.layer_bytes:
            yield self.experts[-1], f"{path.name} goes on past its last record"

    def _open(self) -> bool:
        """False if a pack replaced the manifest meanwhile, and so may have removed its files."""
        # While the manifest is open, no later one can be given its inode.
        with _find_manifest(self.folder).open("rb") as first:
            self._on_disk = read_manifest(self.folder)
            manifest = self._on_disk.manifest
            layers = range(manifest.num_moe_layers)
            self.files = [self.folder / manifest.file_name(layer) for layer in layers]
            make_room_for_files(len(self.files))
            self.readers: dict[Path, FileIO] = {}  # of those that are not missing
            for path in filter(Path.is_file, self.files):
                with suppress(FileNotFoundError):
                    self.readers[path] = self._opened.enter_context(FileIO(path))
            return os.path.samestat(os.fstat(first.fileno()), os.stat(first.name))

    def _lacks_checksums(self) -> bool:
        return not isinstance(self.manifest, PackedManifest) and self._on_disk.shard == WHOLE


def _fault(
    manifest: ExpertManifest, layer: int, expert: int, file: FileIO, piece: memoryview
) -> str | None:
    """What is wrong with the record at which `file` stands. It is read through `piece`."""
    header, expected = file.read(HEADER_BYTES), manifest.header(layer, expert)
    if isinstance(manifest, PackedManifest):
        checksum = 0
        for left in range(manifest.layout.stride - HEADER_BYTES, 0, -len(piece)):
            checksum = zlib.crc32(piece[: file.readinto(piece[:left])], checksum)
        if checksum != manifest.checksums[layer][expert]:
            return "wrong checksum"
    return None if header.startswith(expected) else "wrong header"


def _size(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def _copy_span(file: FileIO, span: range, target: Path) -> None:
    with target.open("wb") as copy:
        file.seek(span.start)
        for left in range(len(span), 0, -_PIECE_BYTES):
            copy.write(file.read(min(left, _PIECE_BYTES)))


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


def read_manifest(folder: Path) -> Holding:
    path = _find_manifest(folder)
    if path.stat().st_size > protocol.MAX_EXPERT_MANIFEST:
        raise ValueError(f"{path} is over the limit of {protocol.MAX_EXPERT_MANIFEST} bytes")
    try:
        return Holding.decode(path.read_text(encoding="utf-8-sig").encode())
    except (PeerError, UnicodeDecodeError) as fault:
        raise ValueError(f"{path}: {fault}") from None
