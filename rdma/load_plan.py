"""Lay tensors out in one buffer, so that neighbours in a shard arrive in a few large reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from slotwise.rdma.dtypes import DTYPES
from slotwise.rdma.errors import PeerError
from slotwise.rdma.link import Read
from slotwise.rdma.memory import Memory
from slotwise.rdma.records import round_up
from slotwise.rdma.weight_manifest import TensorInfo

READ_BYTES = 4 << 20  # large enough to fill the wire, small enough to stripe and to retry
_MAX_GAP = 4096  # unwanted bytes that cost less than another read
_RUN_ALIGN = 64


@dataclass(slots=True)
class Run:
    """Bytes `start` to `end` of a shard, which land at `target`."""

    shard: int
    start: int
    end: int
    target: int


@dataclass
class LoadPlan:
    runs: list[Run] = field(default_factory=list)
    targets: dict[str, int] = field(default_factory=dict)  # of each tensor that has bytes

    @property
    def size(self) -> int:
        return self.runs[-1].target + self.runs[-1].end - self.runs[-1].start if self.runs else 0

    def reads(self, memory: Memory) -> Iterator[Read]:
        for run in self.runs:
            for start in range(run.start, run.end, READ_BYTES):
                length = min(READ_BYTES, run.end - start)
                yield Read(run.shard, start, length, memory, run.target + start - run.start)


def plan_load(tensors: Iterable[TensorInfo]) -> LoadPlan:
    plan = LoadPlan()
    run = Run(shard=-1, start=0, end=0, target=0)
    for tensor in sorted(tensors, key=attrgetter("shard_index", "offset_in_shard")):
        if fault := tensor.fault():
            raise PeerError(fault)
        if not tensor.len:
            continue
        start, same_shard = tensor.offset_in_shard, tensor.shard_index == run.shard
        if same_shard and start < run.end:
            raise PeerError(f"tensor {tensor.name!r} overlaps another")
        aligned = (start - run.start) % DTYPES[tensor.dtype].alignment == 0
        if not (same_shard and aligned and start - run.end <= _MAX_GAP):
            run = Run(tensor.shard_index, start, start, round_up(plan.size, _RUN_ALIGN))
            plan.runs.append(run)
        run.end = start + tensor.len
        plan.targets[tensor.name] = run.target + start - run.start
    return plan
