"""The state of one server, and the outlier detection that ejects a slow replica for a while."""

import logging
import math
import time
from collections.abc import Iterable
from queue import Empty, SimpleQueue

from slotwise.rdma.client.dialer import Dialer
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import PeerError
from slotwise.rdma.transport.channel import TICK, Deadline
from slotwise.rdma.transport.link import Link, Read

_MIN_NOMINAL_BYTES = 64 << 10
_SLOWDOWN = 4  # a replica this many times slower is ejected; load balancing handles the rest
_GRACE_SECONDS = 0.15  # the further delay that is allowed, so that a hiccup costs no connection
FIRST_EJECTION, _LONGEST_EJECTION = 1.0, 30.0  # seconds
log = logging.getLogger("slotwise.rdma")


class Wakeup:
    """Wakes one thread. Unlike an Event, it cannot be interrupted half-way."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def wait(self, seconds: float | None = None) -> None:
        try:
            self._tokens.get(timeout=seconds)
        except Empty:
            return


class ReadTimes:
    """How long one replica's reads take.

    Each tick counts at most `TICK` seconds of waiting against the replica, because a late tick
    means that this process has stalled, and not the server.
    """

    def __init__(self) -> None:
        self.byte_time = 0.0  # the seconds that a byte last took, or 0 if that is not known
        self.began = 0.0  # when the oldest read in flight became the oldest
        self.waited = 0.0  # how long that read has kept us waiting
        self.last_tick = 0, 0.0  # the bytes that arrived in it, and a lower bound on their time
        self.lag = 0.0  # the seconds that completed reads have lost, beyond the allowed slowdown
        self.ejected = False
        self.ejected_until = self.ejection_seconds = 0.0
        self._bytes, self._min_seconds, self._max_seconds = 0, 0.0, 0.0

    def count(self, reads: Iterable[Read], after: float, before: float) -> None:
        """These reads completed between the two times. Over verbs, the next poll may be late."""
        self._bytes += sum(map(_nominal_bytes, reads))
        self._min_seconds += max(after - self.began, 0)
        self._max_seconds += before - self.began
        self.began = before

    def update(self) -> None:
        """Closes the totals of one tick, and ends an ejection whose time is up."""
        if self._bytes:
            self.byte_time = self._max_seconds / self._bytes
        self.last_tick = self._bytes, min(self._min_seconds, self.waited + TICK)
        self._bytes, self._min_seconds, self._max_seconds = 0, 0.0, 0.0
        now = time.monotonic()
        self.waited = min(self.waited + TICK, now - self.began)
        self.ejected &= now < self.ejected_until


class Replica:
    """One server, as the dispatcher sees it. `link` is None unless it can take reads."""

    def __init__(self, dialer: Dialer) -> None:
        self.name = dialer.name
        self.dialer = dialer
        self.link: Link | None = None
        self.error: PeerError | None = None  # the latest, kept until a read completes
        self.reconnecting = False  # whether we dropped a working link, and are dialling again
        self.in_flight: dict[Read, Transfer] = {}
        self.outbox: list[Read] = []  # reads in `in_flight` that are not posted yet
        self.load = 0  # bytes in flight
        self.last_assigned_at = 0.0  # so that idle replicas take turns
        self.busy_since = self.completed_at = 0.0
        self.times = ReadTimes()
        self.dial_deadline = Deadline(0)
        self.wakeup = Wakeup()  # of its `ConnectionThread`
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
        return max(self.link.last_received_at, self.busy_since) < time.monotonic() - seconds

    def assign(self, read: Read, transfer: Transfer, now: float) -> None:
        if not self.in_flight:
            self.busy_since = self.times.began = now
        self.in_flight[read] = transfer
        self.outbox.append(read)
        self.load += read.length
        self.last_assigned_at = now

    def disconnect(self) -> None:
        """Makes the `ConnectionThread` close the link, or abandon the dial that is under way."""
        if self.link:
            self.link.interrupt()
        self.link = None
        self.dial_deadline.expire()
        self.wakeup.set()

    def reconnect(self) -> None:
        """Replaces a working link, which is the only way to take its reads back."""
        self.reconnecting |= bool(self.link)
        self.disconnect()


def eject_if_slow(replica: Replica, others: list[Replica]) -> bool:
    """Ejects `replica`, and returns True, if one of `others` would serve its reads far sooner."""
    if not others:
        return False
    times, read = replica.times, next(iter(replica.in_flight), None)
    best = min(others, key=_byte_time)
    if _has_lagged(times, _byte_time(best)):
        _eject(replica, best)
        return True
    if read:
        best = min(others, key=lambda other: _best_case(other, replica, read))
        expected = _best_case(best, replica, read) * _nominal_bytes(read)
        projected = _projected(replica, read)
        if min(times.waited - expected, projected - _SLOWDOWN * expected) > _GRACE_SECONDS:
            times.byte_time = projected / _nominal_bytes(read)
            _eject(replica, best)
            return True
    if times.byte_time <= 2 * min(map(_byte_time, others)):  # the others proved no better
        times.ejected = False
    return False


def _has_lagged(times: ReadTimes, best_byte_time: float) -> bool:
    """Adds up the delays of reads that are too short to be caught in flight."""
    size, seconds = times.last_tick
    if size and best_byte_time:
        times.lag = max(times.lag + seconds - _SLOWDOWN * best_byte_time * size, 0)
        if not times.lag:
            times.ejection_seconds = 0.0
    return times.lag > _GRACE_SECONDS


def _eject(replica: Replica, best: Replica) -> None:
    times = replica.times
    times.lag, best.times.ejected = 0.0, False
    if times.ejected:
        return
    if not times.ejection_seconds:
        log.warning("%s is slow; its reads go to %s", replica.name, best.name)
    times.ejection_seconds = min(max(2 * times.ejection_seconds, FIRST_EJECTION), _LONGEST_EJECTION)
    times.ejected, times.ejected_until = True, time.monotonic() + times.ejection_seconds


def _best_case(other: Replica, replica: Replica, read: Read) -> float:
    """The seconds that a byte of `read` may take from `other`.

    An idle replica may have recovered since it was timed, so assume it is as fast as `replica`
    used to be, unless the read has moved already. From then on each try is allowed `_SLOWDOWN`
    times as long as the last, so a read that is slow everywhere still completes.
    """
    if other.in_flight or read.moved:
        return _byte_time(other)
    return min(other.times.byte_time, replica.times.byte_time or math.inf)


def _byte_time(replica: Replica) -> float:
    """A replica's seconds per byte as last measured, or more if its current read is slower."""
    if not (read := next(iter(replica.in_flight), None)):
        return replica.times.byte_time
    return max(replica.times.byte_time, _projected(replica, read) / _nominal_bytes(read))


def _projected(replica: Replica, read: Read) -> float:
    """The seconds that the oldest read will take. It is a lower bound unless bytes are flowing."""
    link, began = replica.link, replica.times.began
    seconds = time.monotonic() - began
    if link and link.last_received_at > began + seconds / 2:
        return seconds * read.length / (link.partial_bytes or read.length)
    return seconds


def _nominal_bytes(read: Read) -> int:
    """Short reads all take about as long, since their time is mostly latency."""
    return max(read.length, _MIN_NOMINAL_BYTES)
