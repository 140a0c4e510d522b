"""A server's files: open for TCP, and mapped and registered read-only for verbs."""

import errno
import hashlib
import logging
import mmap
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from slotwise.rdma import protocol
from slotwise.rdma.status import printable
from slotwise.rdma.transport.verbs.devices import REMOTE_READ, Device, piece_bytes

log = logging.getLogger("slotwise.rdma")
_HEAD_BYTES = 4096


class Export:
    """The files of one store or model. Verbs can read only `span` of each, by default all.

    They stay open until their server and every client that it gave them to have called `release`.
    `files` are the open files of `paths`, if the caller has them already.
    """

    def __init__(
        self, paths: Sequence[Path], span: range | None = None, files: Iterable[BinaryIO] = ()
    ) -> None:
        with ExitStack() as opened:
            files = files or (path.open("rb") for path in paths)
            self.descriptors = [opened.enter_context(file).fileno() for file in files]
            self._files = opened.pop_all()
        stats = [os.fstat(descriptor) for descriptor in self.descriptors]
        self.paths = paths
        self.sizes = [stat.st_size for stat in stats]
        self.spans = [span or range(size) for size in self.sizes]
        self.size = sum(map(len, self.spans))
        self._versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        self._heads = [os.pread(descriptor, _HEAD_BYTES, 0) for descriptor in self.descriptors]
        self.stamp = hashlib.sha256(repr(self._versions).encode()).hexdigest()[:16]
        self.regions: dict[Device, list[tuple[int, int]]] = {}
        self._maps: list[np.ndarray] = []
        self._registrations: list[Any] = []
        self._reported: set[int] = set()
        self._users = 1
        self._lock = threading.Lock()

    def retain(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for registration in self._registrations:
                    registration.close()
                self.close()

    @property
    def has_whole_file_regions(self) -> bool:
        """Whether each whole file is one region, as Metrale Engine's handshake assumes."""
        unsplit = all(len(regions) == len(self.sizes) for regions in self.regions.values())
        return unsplit and self.sizes == list(map(len, self.spans))

    def has_bytes(self, file: int, end: int) -> bool:
        """Whether the file still has its first `end` bytes. If not, the log says so."""
        size = os.lseek(self.descriptors[file], 0, os.SEEK_END)  # quicker than fstat
        if size < end:
            self._report(file, f"was cut short, from {self.sizes[file]} bytes to {size}")
        return size >= end

    def truncated_paths(self) -> list[Path]:
        files = zip(self.paths, self.descriptors, self.spans, strict=True)
        return [path for path, file, span in files if os.fstat(file).st_size < span.stop]

    def was_rewritten(self, file: int) -> bool:
        """Whether the file was changed in place, other than by losing its end."""
        descriptor, (size, modified) = self.descriptors[file], self._versions[file]
        stat = os.fstat(descriptor)
        if stat.st_mtime_ns == modified:
            return False
        head = os.pread(descriptor, _HEAD_BYTES, 0)
        if stat.st_size < size and self._heads[file].startswith(head):
            return False
        self._report(file, "was written to")
        return True

    def register(self, devices: Sequence[Device], needed: int) -> None:
        try:
            self._register(devices, needed, mmap.MAP_SHARED)
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
            # Before Linux 6.2 every pinned page counts as written, so a private one is copied.
            log.warning(
                "this kernel cannot register a read-only file, as Linux 6.2 can: "
                "the server copies %d bytes of %s into its own memory",
                self.size,
                printable(str(self.paths[0].parent)),
            )
            self._register(devices, needed, mmap.MAP_PRIVATE)

    def unmap(self) -> None:
        """The regions must be closed first: until then the adapter may read the mappings."""
        self._registrations.clear()
        self._maps.clear()

    def close(self) -> None:
        self.unmap()
        self._files.close()

    def _register(self, devices: Sequence[Device], needed: int, sharing: int) -> None:
        most = piece_bytes(devices)
        if sum(len(span[::most]) for span in self.spans) > protocol.MAX_REGIONS:
            raise OSError(
                f"{self.paths[0].parent} needs over {protocol.MAX_REGIONS} regions, "
                f"since a device registers at most {most} bytes at once"
            )
        self.unmap()
        self._maps.extend(_map(descriptor, sharing) for descriptor in self.descriptors)
        pieces = [
            (pages.ctypes.data + start, min(most, span.stop - start))
            for pages, span in zip(self._maps, self.spans, strict=True)
            for start in span[::most]
        ]
        with ExitStack() as on_failure:
            for device in devices:
                self.regions[device] = []
                for address, length in pieces:
                    registration = device.register(address, length, REMOTE_READ, needed)
                    self._registrations.append(registration)
                    on_failure.callback(registration.close)
                    self.regions[device].append((address, registration.rkey))
            on_failure.pop_all()

    def _report(self, file: int, event: str) -> None:
        if file not in self._reported:
            self._reported.add(file)
            path = printable(str(self.paths[file]))
            log.warning("%s %s while it was being served", path, event)


def _map(descriptor: int, sharing: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0, sharing, mmap.PROT_READ), np.uint8)
