"""Reads under way, as their caller sees them."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from slotwise.rdma.errors import PeerError
from slotwise.rdma.transport.link import Read

Spoil = Callable[[Iterable[Read]], None]  # called after a failure, once nothing more can land


class Mover(Protocol):
    def poll(self) -> None: ...
    def wait(self, transfer: "Transfer") -> None: ...
    def promote(self, transfer: "Transfer") -> None: ...
    def cancel(self, transfer: "Transfer") -> bool: ...
    def is_open(self, transfer: "Transfer") -> bool: ...


class Transfer:
    """Reads that succeed or fail together. Once it is done, none of them writes to memory."""

    __slots__ = (
        "_abandoned",
        "_done",
        "_due",
        "_ended",
        "_error",
        "_loop",
        "_prefetch",
        "_reads",
        "_since",
        "_spoil",
    )

    def __init__(self, loop: Mover, reads: list[Read], spoil: Spoil | None, prefetch: bool) -> None:
        self._loop = loop
        self._reads = reads
        self._due = dict.fromkeys(reads)  # unsent or in flight
        self._spoil = spoil
        self._prefetch = prefetch
        self._since = time.monotonic()
        self._error: PeerError | None = None
        self._done = self._abandoned = False
        # Held until then. Unlike a Condition, a bare lock cannot be interrupted half-way.
        self._ended = threading.Lock()
        self._ended.acquire()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        if not self._done:
            self._loop.poll()
        return self._done

    def wait(self) -> None:
        """Block until every byte is in place, or raise `PeerError`."""
        if not self._done:
            self._loop.wait(self)
        if self._error:
            raise self._error

    def promote(self) -> None:
        """Turn a prefetch into a demand read."""
        if self._prefetch and not self._done:
            self._loop.promote(self)

    def cancel(self) -> bool:
        """Fail the transfer if some of it is still unsent, and return whether that was so."""
        return not self._done and self._loop.cancel(self)

    def _abandon(self) -> None:
        """Cancel it. If it is all in flight it may still land, but it waits out no outage."""
        self._abandoned = True
        self.cancel()

    def _running(self) -> bool:
        return not self._done and self._loop.is_open(self)

    def _succeeded(self) -> bool:
        return self._done and self._error is None

    def _end(self) -> None:
        """Safe to repeat, should Ctrl-C cut it short."""
        if self._error and self._spoil:
            self._spoil(self._reads)
        self._spoil = None  # it refers to the region, which refers to the transfer
        self._reads = []
        self._done = True
        if self._ended.locked():
            self._ended.release()
