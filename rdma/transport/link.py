"""`Link`, the interface that the TCP and verbs transports share, and the `Read` that it carries."""

from abc import abstractmethod
from collections.abc import Sequence

import msgspec

from slotwise.rdma.transport.memory import Memory

CrcRange = tuple[int, int, int]  # start and end in the server's file, and CRC-32


class Read(msgspec.Struct, eq=False):
    """Copies `length` bytes from offset `source` of the server's `file` to `target` in `memory`."""

    file: int  # the index of a MoE layer or of a safetensors file
    source: int
    length: int
    memory: Memory
    target: int
    expert: int = 0  # decides which shard serves the read
    crc_ranges: Sequence[CrcRange] = ()  # the parts that have checksums
    refused: bool = False
    failures: tuple[tuple[str, str], ...] = ()  # each server that has failed it, with the reason
    moved: bool = False  # whether it has been taken from a slow replica


class Link:
    """One live connection to a server. Any call but `close` may raise `LinkLost`.

    Over verbs the adapter writes the bytes, so the link is `one_sided`: `poll` never blocks, and
    any thread may call it. Over TCP a thread must receive them, and `claim` chooses that thread.
    """

    one_sided: bool
    window_bytes: int  # how much must be in flight to keep the wire full
    window_reads: int
    last_received_at = 0.0  # by `time.monotonic`
    partial_bytes = 0  # how much of the oldest read has arrived, where the transport can tell
    rails: Sequence[object] = ()  # those that work, over verbs

    @abstractmethod
    def post(self, reads: list[Read]) -> None:
        """Starts these reads."""

    @abstractmethod
    def poll(self) -> list[Read]:
        """The reads that have ended since the last call. Over TCP, it waits a moment for one."""

    @abstractmethod
    def close(self) -> None:
        """Once this returns, no posted read can write to memory."""

    def check_peer(self) -> None:
        """Raises `LinkLost` if the server has gone and `poll` would be slow to notice."""

    # The rest hand a TCP link between threads. A one-sided link needs none of them.

    def claim(self, by_caller: bool) -> bool:
        """Whether this thread may now block in `poll`, until it calls `release`."""
        return False

    def release(self) -> None:
        """Ends a claim."""

    def sleep(self) -> None:
        """Blocks the connection's thread until there is work for it."""

    def watch(self) -> None:
        """Makes the next reply end `sleep`, unless a caller claims the link first."""

    def interrupt(self) -> None:
        """Ends `sleep` and `poll` for good."""
