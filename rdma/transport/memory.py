"""The caller's memory, registered as the target of reads."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from slotwise.rdma.arrays import as_bytes
from slotwise.rdma.transport.verbs.devices import LOCAL_WRITE, Device, piece_bytes


def own_pages(size: int) -> mmap.mmap:
    """Zeroed memory of at least `size` bytes that shares no page with anything else."""
    pages = mmap.mmap(-1, size + -size % mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # only a hint: huge pages are quicker to fault in and to pin
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class Memory:
    """A writable buffer, registered with each of `devices` (none, over TCP).

    `lkeys` has a key for each `piece_bytes` of it, the most that every device registers at once.
    """

    def __init__(self, buffer: Any, devices: Sequence[Device]) -> None:
        array = as_bytes(buffer)
        if not array.flags.writeable:
            raise ValueError("the buffer is read-only")
        self.bytes = array.data
        self.address: int = array.ctypes.data
        self.piece_bytes = piece_bytes(devices)
        self.lkeys: dict[Device, list[int]] = {device: [] for device in devices}
        self._registrations: list[Any] = []
        self._process = os.getpid()
        try:
            needed = array.size * len(devices)
            for device in devices:
                for start in range(0, array.size, self.piece_bytes):
                    length = min(self.piece_bytes, array.size - start)
                    region = device.register(self.address + start, length, LOCAL_WRITE, needed)
                    self._registrations.append(region)
                    self.lkeys[device].append(region.lkey)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.bytes = memoryview(b"")  # a thread may still hold a finished read
        # A forked child must not deregister its parent's memory.
        while self._registrations and os.getpid() == self._process:
            self._registrations.pop().close()
