"""Files on offer: open for TCP, and mapped and registered read-only for verbs, once."""

import hashlib
import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from slotwise.rdma.devices import REMOTE_READ, Device


class Export:
    """The regions of one store or model, one file each."""

    def __init__(self, paths: Sequence[Path]) -> None:
        with ExitStack() as opened:
            self.descriptors = [opened.enter_context(path.open("rb")).fileno() for path in paths]
            self._files = opened.pop_all()
        stats = [os.fstat(descriptor) for descriptor in self.descriptors]
        self.sizes = [stat.st_size for stat in stats]
        versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        self.stamp = hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        self.regions: dict[Device, list[tuple[int, int]]] = {}
        self._maps: list[np.ndarray] = []
        self._registrations: list[object] = []

    def register(self, devices: Sequence[Device], needed: int) -> None:
        # Shared, since registering a private mapping would copy all of it.
        self._maps = [
            np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
            for descriptor in self.descriptors
        ]
        for device in devices:
            self.regions[device] = []
            for pages in self._maps:
                registration = device.register(pages.ctypes.data, pages.size, REMOTE_READ, needed)
                self._registrations.append(registration)
                self.regions[device].append((pages.ctypes.data, registration.rkey))

    def close(self) -> None:
        """Call once the devices are closed: until then the adapter may read the mappings."""
        self._registrations.clear()
        self._maps.clear()
        self._files.close()
