"""Checksums for files that carry none: zlib's CRC-32 of each block, as a run of u32."""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.weight_manifest import TensorInfo

BLOCK_BYTES = 128 << 10  # of a tensor, from its start; the last block may be shorter
CHECKSUM = struct.Struct("<I")

Checksums = Mapping[str, bytes]  # of each tensor's blocks, by its name


def block_checksums(read: Callable[[int, int], bytes | memoryview], span: range) -> bytes:
    """Each step of `span` begins a block. `read` takes a length and an offset."""
    blocks = (read(min(span.step, span.stop - start), start) for start in span)
    return b"".join(CHECKSUM.pack(zlib.crc32(block)) for block in blocks)


def file_checksums(spans: Mapping[Path, Sequence[range]]) -> list[list[bytes]]:
    """Those of each span of each file, with a file to each core."""

    def of_file(path: Path) -> list[bytes]:
        with path.open("rb") as file:
            descriptor = file.fileno()
            return [
                block_checksums(lambda *place: os.pread(descriptor, *place), span)
                for span in spans[path]
            ]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        return list(cores.map(of_file, spans))


def count_blocks(length: int) -> int:
    return -(-length // BLOCK_BYTES)


def by_tensor(tensors: Iterable[TensorInfo], checksums: bytes) -> dict[str, bytes]:
    """Cuts up the checksums of `tensors`, which are in that order."""
    parts, end = {}, 0
    for tensor in tensors:
        start, end = end, end + count_blocks(tensor.len) * CHECKSUM.size
        parts[tensor.name] = checksums[start:end]
    if end != len(checksums):
        raise PeerError(f"the tensors need {end} bytes of checksums, and have {len(checksums)}")
    return parts


def tensors_digest(tensors: Iterable[TensorInfo], checksums: Checksums) -> str:
    """It follows every byte of the tensors, and not the way that they lie in files."""
    digest = hashlib.sha256()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        digest.update(tensor.label() + checksums[tensor.name])
    return digest.hexdigest()
