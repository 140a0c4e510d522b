"""One server, as the dispatcher sees it."""

import time
from collections.abc import Iterable
from queue import Empty, SimpleQueue

from slotwise.rdma.client.dialer import Dialer
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import PeerError
from slotwise.rdma.transport.channel import TICK, Deadline
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.tcp_link import TcpLink

_LEAST_BYTES = 64 << 10


class Bell:
    """Wakes one thread. Unlike an Event, it cannot be interrupted half-way."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None = None) -> None:
        try:
            self._rings.get(timeout=seconds)
        except Empty:
            return


def nominal_bytes(read: Read) -> int:
    """Short reads all take about as long, since their time is mostly latency."""
    return max(read.length, _LEAST_BYTES)


class Speed:
    """How long one replica's reads take.

    Of the time for which a read keeps us waiting, at most `TICK` a tick is held against the
    replica: if a tick is late, this process has stalled.
    """

    def __init__(self) -> None:
        self.byte_time = 0.0  # the seconds that a byte last took, or 0 if that is not known
        self.began = 0.0  # when the oldest read in flight became the oldest
        self.waited = 0.0  # for that read
        self.last_tick = 0, 0.0  # the bytes that landed in it, and the least time that they took
        self.lag = 0.0  # the seconds that landed reads have lost, beyond the allowed slowdown
        self.ejected = False
        self.returns_at = self.ejection = 0.0
        self._bytes, self._least, self._most = 0, 0.0, 0.0

    def count(self, reads: Iterable[Read], after: float, before: float) -> None:
        """These landed between the two times. Over verbs, it may be long until anyone looks."""
        self._bytes += sum(map(nominal_bytes, reads))
        self._least += max(after - self.began, 0)
        self._most += before - self.began
        self.began = before

    def update(self) -> None:
        """Call once a tick."""
        if self._bytes:
            self.byte_time = self._most / self._bytes
        self.last_tick = self._bytes, min(self._least, self.waited + TICK)
        self._bytes, self._least, self._most = 0, 0.0, 0.0
        now = time.monotonic()
        self.waited = min(self.waited + TICK, now - self.began)
        self.ejected &= now < self.returns_at


class Replica:
    """One server. `link` is None unless it can take reads."""

    def __init__(self, dialer: Dialer) -> None:
        self.dialer = dialer
        self.link: Link | None = None
        self.fault: PeerError | None = None  # the last, until a read lands again
        self.reconnecting = False  # whether we gave up a link that worked, and are dialling anew
        self.in_flight: dict[Read, Transfer] = {}
        self.outbox: list[Read] = []  # those of them that the link has not been given yet
        self.load = 0  # their bytes
        self.turn = 0.0  # when it last got a read, so that idle replicas take turns
        self.busy_since = self.landed_at = 0.0
        self.speed = Speed()
        self.dialling = Deadline(0)
        self.bell = Bell()
        self.reported: set[str] = set()  # so that a damaged record is logged once

    def has_room(self, share: int = 1) -> bool:
        """Whether its link is up, with less than `1 / share` of the window in flight."""
        if not (link := self.link):
            return False
        reads = len(self.in_flight)
        return self.load * share < link.window_bytes and reads * share < link.window_reads

    def is_silent(self, seconds: float) -> bool:
        """Whether its link has had reads in flight for that long, and has received nothing."""
        if not (self.link and self.in_flight):
            return False
        return max(self.link.heard_at, self.busy_since) < time.monotonic() - seconds

    def take(self, read: Read, transfer: Transfer, now: float) -> None:
        if not self.in_flight:
            self.busy_since = self.speed.began = now
        self.in_flight[read] = transfer
        self.outbox.append(read)
        self.load += read.length
        self.turn = now

    def disconnect(self) -> None:
        """Have its thread close the link, or give up the dial that is under way."""
        if isinstance(self.link, TcpLink):
            self.link.interrupt()
        self.link = None
        self.dialling.expire()
        self.bell.ring()

    def reconnect(self) -> None:
        """Replace a link that works, to take its reads back."""
        self.reconnecting |= bool(self.link)
        self.disconnect()
