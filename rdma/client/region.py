"""Registered memory, cut into slots of one record each."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Self

from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.records import HEADER_BYTES
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.memory import Memory

_BLANK_HEADER = bytes(HEADER_BYTES)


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
        if not (slot in self._last and self._last[slot]._succeeded()):
            raise ValueError(f"slot {slot} holds no record: no read into it has succeeded")
        return self.buffer[slot * self.stride : (slot + 1) * self.stride]

    def drain(self) -> None:
        """Cancel the unsent reads into this region and wait for the rest, so no slot is busy."""
        with self._lock:
            running = set(self._busy().values())
        for transfer in running:
            transfer._abandon()
        for transfer in running:
            with suppress(PeerError):
                transfer.wait()

    def close(self) -> None:
        """Deregister the memory. Closing the client does this too."""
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
        """From Python 3.12, Ctrl-C in a loop can skip the exit of a `with` that it is inline in."""
        return {slot: transfer for slot, transfer in self._last.items() if transfer._running()}

    def _claim(self, slots: Sequence[int], transfers: Iterable[Transfer]) -> None:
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

    def _spoil(self, reads: Iterable[Read]) -> None:
        """Half a record must not look like a whole one."""
        for read in reads:
            self.buffer[read.target : read.target + HEADER_BYTES] = _BLANK_HEADER
