"""Outlier detection: a replica that is far slower than another gets no reads for a while."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from slotwise.rdma.transport.channel import TICK
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.tcp_link import TcpLink

if TYPE_CHECKING:
    from slotwise.rdma.client.replica import Replica

SLOWDOWN = 4  # a smaller one is left to the count of bytes in flight
GRACE_SECONDS = 0.15  # that a replica may lose beyond that, so that a hiccup costs no connection
FIRST_EJECTION, _LONGEST_EJECTION = 1.0, 30.0  # seconds
_LEAST_BYTES = 64 << 10  # a shorter read takes about as long, since it is mostly latency
log = logging.getLogger("slotwise.rdma")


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
        self._bytes += sum(map(_size, reads))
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


def eject_if_slow(replica: Replica, spares: list[Replica]) -> bool:
    """Whether its reads would land far sooner from one of `spares`, which then is not ejected."""
    if not spares:
        return False
    speed, read = replica.speed, next(iter(replica.in_flight), None)
    best = min(spares, key=_byte_time)
    if _has_lagged(speed, _byte_time(best)):
        _eject(replica, best)
        return True
    if read:
        best = min(spares, key=lambda spare: _hope(spare, replica, read))
        expected = _hope(best, replica, read) * _size(read)
        projected = _projected(replica, read)
        if min(speed.waited - expected, projected - SLOWDOWN * expected) > GRACE_SECONDS:
            speed.byte_time = projected / _size(read)
            _eject(replica, best)
            return True
    if speed.byte_time <= 2 * min(map(_byte_time, spares)):  # the others proved no better
        speed.ejected = False
    return False


def _has_lagged(speed: Speed, best_byte_time: float) -> bool:
    """Reads too short to be caught in flight add up."""
    size, seconds = speed.last_tick
    if size and best_byte_time:
        speed.lag = max(speed.lag + seconds - SLOWDOWN * best_byte_time * size, 0)
        if not speed.lag:
            speed.ejection = 0.0
    return speed.lag > GRACE_SECONDS


def _eject(replica: Replica, best: Replica) -> None:
    speed = replica.speed
    speed.lag, best.speed.ejected = 0.0, False
    if speed.ejected:
        return
    if not speed.ejection:
        log.warning("%s is slow; its reads go to %s", replica.dialer.name, best.dialer.name)
    speed.ejection = min(max(2 * speed.ejection, FIRST_EJECTION), _LONGEST_EJECTION)
    speed.ejected, speed.returns_at = True, time.monotonic() + speed.ejection


def _hope(spare: Replica, replica: Replica, read: Read) -> float:
    """The seconds that a byte of `read` may take from `spare`.

    An idle one may have recovered since it was timed, so it is trusted to be as fast as `replica`
    used to be, unless the read has moved already.
    """
    if spare.in_flight or read.moves:
        return _byte_time(spare)
    return min(spare.speed.byte_time, replica.speed.byte_time or math.inf)


def _byte_time(replica: Replica) -> float:
    """As last measured, or worse if the read under way shows so."""
    read = next(iter(replica.in_flight), None)
    return max(replica.speed.byte_time, _projected(replica, read) / _size(read) if read else 0)


def _projected(replica: Replica, read: Read) -> float:
    """The seconds that its oldest read will take. Unless bytes are seen to flow, the least."""
    link, began = replica.link, replica.speed.began
    seconds = time.monotonic() - began
    if isinstance(link, TcpLink) and link.heard_at > began + seconds / 2:
        return seconds * read.length / (link.received or read.length)
    return seconds


def _size(read: Read) -> int:
    return max(read.length, _LEAST_BYTES)
