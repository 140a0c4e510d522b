"""What a caller holds: a `Transfer` for reads under way, and the `Region` that they fill."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Protocol, Self

from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.records import HEADER_BYTES
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.memory import Memory

Invalidate = Callable[[Iterable[Read]], None]  # called after a failure, once no read can write
_BLANK_HEADER = bytes(HEADER_BYTES)


class TransferLoop(Protocol):
    """What a transfer needs of its client's `ReadLoop`."""

    def poll(self) -> None: ...
    def wait(self, transfer: "Transfer") -> None: ...
    def promote(self, transfer: "Transfer") -> None: ...
    def cancel(self, transfer: "Transfer") -> bool: ...
    def is_active(self, transfer: "Transfer") -> bool: ...


class Transfer:
    """Reads that succeed or fail together. Once it is done, none of them writes to memory."""

    __slots__ = (
        "_abandoned",
        "_created_at",
        "_done",
        "_ended",
        "_error",
        "_invalidate",
        "_loop",
        "_pending",
        "_prefetch",
        "_reads",
    )

    def __init__(
        self, loop: TransferLoop, reads: list[Read], invalidate: Invalidate | None, prefetch: bool
    ) -> None:
        self._loop = loop
        self._reads = reads
        self._pending = dict.fromkeys(reads)  # unsent or in flight
        self._invalidate = invalidate
        self._prefetch = prefetch
        self._created_at = time.monotonic()
        self._error: PeerError | None = None
        self._done = self._abandoned = False
        # Held until it is done. Unlike a Condition, a bare lock cannot be interrupted half-way.
        self._ended = threading.Lock()
        self._ended.acquire()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        if not self._done:
            self._loop.poll()
        return self._done

    def wait(self) -> None:
        """Blocks until every byte is in place, or raises `PeerError`."""
        if not self._done:
            self._loop.wait(self)
        if self._error:
            raise self._error

    def promote(self) -> None:
        """Turns a prefetch into a demand read."""
        if self._prefetch and not self._done:
            self._loop.promote(self)

    def cancel(self) -> bool:
        """Fails the transfer if some of it is still unsent, and returns whether that was so."""
        return not self._done and self._loop.cancel(self)

    def _abandon(self) -> None:
        """Cancels it. If all of it is in flight it may still succeed, but waits out no outage."""
        self._abandoned = True
        self.cancel()

    def _running(self) -> bool:
        return not self._done and self._loop.is_active(self)

    def _end(self) -> None:
        """This is safe to repeat after an interrupt."""
        if self._error and self._invalidate:
            self._invalidate(self._reads)
        self._invalidate = None  # it refers to the region, which refers to the transfer
        self._reads = []
        self._done = True
        if self._ended.locked():
            self._ended.release()


class Region:
    """Slot `i` is the `stride` bytes at `i * stride` of `buffer`. `len` counts the slots.

    A slot's state is that of the last transfer into it, so no exception can leave it busy.
    """

    def __init__(self, memory: Memory, stride: int, lock: AbstractContextManager) -> None:
        """`lock` is the one under which transfers start."""
        self.buffer = memory.bytes
        self.stride = stride
        self._memory = memory
        self._slots = len(memory.bytes) // stride
        self._lock = lock
        self._last: dict[int, Transfer] = {}
        self._closed = False

    def __len__(self) -> int:
        return self._slots

    def record(self, slot: int) -> memoryview:
        """The record that the last read put in `slot`, with no copy."""
        if not ((last := self._last.get(slot)) and last._done and not last._error):
            raise ValueError(f"slot {slot} holds no record: no read into it has succeeded")
        return self.buffer[slot * self.stride : (slot + 1) * self.stride]

    def drain(self) -> None:
        """Cancels the unsent reads into this region and waits for the rest, so no slot is busy."""
        with self._lock:
            running = set(self._busy().values())
        for transfer in running:
            transfer._abandon()
        for transfer in running:
            with suppress(PeerError):
                transfer.wait()

    def close(self) -> None:
        """Deregisters the memory. Closing the client does this too."""
        with self._lock:
            if busy := self._busy():
                raise ValueError(f"a read into slot {min(busy)} has not ended")
            self._closed = True
        self._memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _busy(self) -> dict[int, Transfer]:
        """Do not inline this: from Python 3.12, Ctrl-C in a loop can skip a `with`'s exit."""
        return {slot: transfer for slot, transfer in self._last.items() if transfer._running()}

    def _claim(self, slots: Sequence[int], transfers: Iterable[Transfer]) -> None:
        """Assigns slots to transfers, after checking that all of the slots are free."""
        wanted, last = dict(zip(slots, transfers, strict=False)), self._last
        if len(wanted) < len(slots):
            raise ValueError("two records cannot land in one slot")
        if self._closed:
            raise ValueError("the region is closed")
        for slot in slots:
            if not 0 <= slot < self._slots:
                raise ValueError(f"the region has {self._slots} slots, so no slot {slot}")
            if (earlier := last.get(slot)) and earlier._running():
                raise ValueError(f"an earlier read into slot {slot} has not ended")
        last |= wanted

    def _invalidate(self, reads: Iterable[Read]) -> None:
        """Blanks the headers, so that half a record does not look like a whole one."""
        for read in reads:
            self.buffer[read.target : read.target + HEADER_BYTES] = _BLANK_HEADER
