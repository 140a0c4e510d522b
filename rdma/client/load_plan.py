"""Lay tensors out in one buffer, so that neighbours in a shard arrive in a few large reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from slotwise.rdma.dtypes import DTYPES
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.checksums import BLOCK_BYTES, CHECKSUM, count_blocks
from slotwise.rdma.store.records import round_up
from slotwise.rdma.store.weight_manifest import TensorInfo
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.memory import Memory

READ_BYTES = 4 << 20  # large enough to fill the wire, small enough to stripe and to retry
_MAX_GAP = 4096  # unwanted bytes that cost less than another read
_RUN_ALIGN = 64
_ALIGNMENTS = {name: dtype.alignment for name, dtype in DTYPES.items()}


class Blocks(msgspec.Struct, gc=False):
    """The bytes of a shard that are read for one tensor, with their blocks' checksums, if any."""

    start: int
    end: int
    checksums: bytes = b""


def unchecked(tensor: TensorInfo) -> Blocks:
    return Blocks(tensor.offset_in_shard, tensor.offset_in_shard + tensor.len)


def blocks_around(part: TensorInfo, whole: TensorInfo, checksums: bytes) -> Blocks:
    """Only whole blocks can be checked, so some rows take the rest of their blocks with them."""
    start = whole.offset_in_shard
    if part.len == whole.len:
        return Blocks(start, start + whole.len, checksums)
    offset = part.offset_in_shard - start
    first, last = offset // BLOCK_BYTES, count_blocks(offset + part.len)
    return Blocks(
        start + first * BLOCK_BYTES,
        start + min(last * BLOCK_BYTES, whole.len),
        checksums[first * CHECKSUM.size : last * CHECKSUM.size],
    )


BlocksOf = Callable[[TensorInfo], Blocks]


@dataclass(slots=True)
class Run:
    """Bytes `start` to `end` of a shard, which land at `target`."""

    shard: int
    start: int
    end: int
    target: int
    tensors: list[Blocks] = field(default_factory=list)


@dataclass
class LoadPlan:
    runs: list[Run] = field(default_factory=list)
    targets: dict[str, int] = field(default_factory=dict)  # of each tensor that has bytes

    @property
    def size(self) -> int:
        return self.runs[-1].target + self.runs[-1].end - self.runs[-1].start if self.runs else 0

    def reads(self, memory: Memory) -> Iterator[Read]:
        """No block is cut in two, so each read can be checked, and repeated, alone."""
        for run in self.runs:
            blocks: list[tuple[int, int, int]] = []
            read = Read(run.shard, run.start, 0, memory, run.target, blocks=blocks)
            checksums = CHECKSUM.iter_unpack(b"".join(each.checksums for each in run.tensors))
            for tensor in run.tensors:
                end = tensor.start
                while (start := end) < tensor.end:
                    end = min(start + BLOCK_BYTES, tensor.end)
                    if end - read.source > READ_BYTES:
                        yield read
                        blocks, target = [], run.target + start - run.start
                        read = Read(run.shard, start, 0, memory, target, blocks=blocks)
                    read.length = end - read.source
                    if tensor.checksums:
                        blocks.append((start, end, next(checksums)[0]))
            yield read


def plan_load(tensors: Sequence[TensorInfo], blocks_of: BlocksOf = unchecked) -> LoadPlan:
    for tensor in {(each.dtype, each.shape, each.len): each for each in tensors}.values():
        if fault := tensor.fault():
            raise PeerError(fault)
    plan = LoadPlan()
    run = Run(shard=-1, start=0, end=0, target=0)
    by_offset = sorted(filter(attrgetter("len"), tensors), key=attrgetter("offset_in_shard"))
    for tensor in sorted(by_offset, key=attrgetter("shard_index")):
        blocks = blocks_of(tensor)
        start, same_shard = blocks.start, tensor.shard_index == run.shard
        if same_shard and start < run.end:
            raise PeerError(f"tensor {tensor.name!r} overlaps another")
        place = start - run.start
        if not same_shard or start - run.end > _MAX_GAP or place % _ALIGNMENTS[tensor.dtype]:
            run, place = Run(tensor.shard_index, start, start, round_up(plan.size, _RUN_ALIGN)), 0
            plan.runs.append(run)
        run.end = blocks.end
        run.tensors.append(blocks)
        plan.targets[tensor.name] = run.target + place + tensor.offset_in_shard - start
    return plan


@dataclass(slots=True)
class Batch:
    tensors: list[TensorInfo] = field(default_factory=list)
    size: int = 0  # no less than their plan's


def split_batches(tensors: Sequence[TensorInfo], limit: int, blocks_of: BlocksOf) -> list[Batch]:
    """Neighbours in the files, `limit` bytes at a time. A larger tensor comes alone."""
    batches: list[Batch] = []
    for tensor in sorted(tensors, key=attrgetter("shard_index", "offset_in_shard")):
        blocks = blocks_of(tensor)
        size = blocks.end - blocks.start + _MAX_GAP
        if not batches or batches[-1].size + size > limit:
            batches.append(Batch())
        batches[-1].tensors.append(tensor)
        batches[-1].size += size
    return batches
