"""What the two transports have in common."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from slotwise.rdma.transport.memory import Memory

Block = tuple[int, int, int]  # its start and end in a region, and its CRC-32


class Read(msgspec.Struct, eq=False):
    """Copy `length` bytes from `source` in the server's `region` to `target` in `memory`.

    `expert` decides which shard has it. `blocks` are its parts that have checksums.
    """

    region: int
    source: int
    length: int
    memory: Memory
    target: int
    expert: int = 0
    blocks: Sequence[Block] = ()
    refused: bool = False
    faults: tuple[tuple[str, str], ...] = ()  # each server that has failed it, and how
    moved: bool = False  # whether it has been taken from a slow server


class Link(Protocol):
    """One live connection. Any call but `close` may raise `LinkLost`."""

    window_bytes: int  # how much to keep in flight, to keep the wire full
    window_reads: int
    heard_at: float  # when bytes last came, by `time.monotonic`

    def post(self, reads: list[Read]) -> None:
        """Start these reads."""

    def poll(self) -> list[Read]:
        """The reads that have ended since the last call. Over TCP, it waits a moment for one."""

    def close(self) -> None:
        """Once this returns, no posted read can write to memory."""
