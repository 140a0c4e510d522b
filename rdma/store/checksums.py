"""Checksums for files that carry none, and a cache on disk that saves reading the files again.

The checksums of a tensor are zlib's CRC-32 of each of its blocks, as a run of u32.
"""

import hashlib
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.weight_manifest import TensorInfo

BLOCK_BYTES = 128 << 10  # A tensor's last block may be shorter.
CHECKSUM = struct.Struct("<I")
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_MIN_CACHED_BYTES = 4 << 20  # Less is read again in a millisecond, and would litter the cache.
_CLOCK_TICK = 0.011  # Linux dates files by a clock that moves at least every 10 ms.

Checksums = Mapping[str, bytes]  # by tensor name


def read_blocks(file: IO[bytes], span: range) -> Iterator[bytes]:
    """Each step of `span` begins a block."""
    for start in span:
        yield os.pread(file.fileno(), min(span.step, span.stop - start), start)


def block_checksums(blocks: Iterable[bytes | memoryview]) -> bytes:
    return b"".join(CHECKSUM.pack(zlib.crc32(block)) for block in blocks)


def file_checksums(files: Iterable[tuple[Path, list[range]]]) -> bytes:
    """The block checksums of these spans of these files, in order. Each core takes a file."""

    def of_file(path: Path, spans: list[range]) -> bytes:
        with path.open("rb") as file:
            return b"".join(block_checksums(read_blocks(file, span)) for span in spans)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        return b"".join(cores.map(lambda file: of_file(*file), files))


def count_blocks(length: int) -> int:
    return -(-length // BLOCK_BYTES)


def by_tensor(tensors: Iterable[TensorInfo], checksums: bytes) -> dict[str, bytes]:
    """Splits `checksums`, which are those of `tensors` in order."""
    parts, end = {}, 0
    for tensor in tensors:
        start, end = end, end + count_blocks(tensor.len) * CHECKSUM.size
        parts[tensor.name] = checksums[start:end]
    if end != len(checksums):
        raise PeerError(f"the tensors need {end} bytes of checksums, and have {len(checksums)}")
    return parts


def tensors_digest(tensors: Iterable[TensorInfo], checksums: Checksums) -> str:
    """A digest of every byte of the tensors, however they are split over files."""
    digest = hashlib.sha256()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        digest.update(tensor.label() + checksums[tensor.name])
    return digest.hexdigest()


def sample_digest(paths: Iterable[Path]) -> str:
    """The protocol's `digest`, by which servers that offer no checksums are compared."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, sample * size // _SAMPLES))
    return digest.hexdigest()[:16]


def stamp_of(paths: Iterable[Path]) -> str:
    """A digest that changes whenever one of the files is written to or replaced."""
    stats = [(path.name, path.stat()) for path in sorted(paths)]
    # A second write within one tick would leave the times as they are, so that tick must pass.
    newest = max((stat.st_ctime for _, stat in stats), default=0)
    time.sleep(min(max(newest + _CLOCK_TICK - time.time(), 0), _CLOCK_TICK))
    # `cp -p` and `rsync` restore a modification time, and cannot restore a change time.
    versions = [(n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats]
    return hashlib.sha256(repr(versions).encode()).hexdigest()


def disk_cached(key: str, stamp: str | None, size: int, read: Callable[[], bytes]) -> bytes:
    """Returns `read()`, which reads `size` bytes, or its cached result for this `stamp`.

    A key has one entry, so the cache does not grow as its files are saved again.
    """
    if stamp is None or size < _MIN_CACHED_BYTES:
        return read()

    def seal(value: bytes) -> bytes:
        return hashlib.sha256(stamp.encode() + value).digest()

    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "slotwise", "checksums", hashlib.sha256(os.fsencode(key)).hexdigest())
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == seal(entry[32:]):
            return entry[32:]
    value = read()
    with suppress(OSError):  # With a read-only home, the files are read again next time.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(seal(value) + value)
    return value
