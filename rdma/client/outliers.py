"""Outlier detection: a replica that is far slower than another gets no reads for a while."""

import logging
import math
import time

from slotwise.rdma.client.replica import Replica, Speed, nominal_bytes
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.tcp_link import TcpLink

_SLOWDOWN = 4  # a smaller one is left to the count of bytes in flight
_GRACE_SECONDS = 0.15  # that a replica may lose beyond that, so that a hiccup costs no connection
FIRST_EJECTION, _LONGEST_EJECTION = 1.0, 30.0  # seconds
log = logging.getLogger("slotwise.rdma")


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
        best = min(spares, key=lambda spare: _best_case(spare, replica, read))
        expected = _best_case(best, replica, read) * nominal_bytes(read)
        projected = _projected(replica, read)
        if min(speed.waited - expected, projected - _SLOWDOWN * expected) > _GRACE_SECONDS:
            speed.byte_time = projected / nominal_bytes(read)
            _eject(replica, best)
            return True
    if speed.byte_time <= 2 * min(map(_byte_time, spares)):  # the others proved no better
        speed.ejected = False
    return False


def _has_lagged(speed: Speed, best_byte_time: float) -> bool:
    """Reads too short to be caught in flight add up."""
    size, seconds = speed.last_tick
    if size and best_byte_time:
        speed.lag = max(speed.lag + seconds - _SLOWDOWN * best_byte_time * size, 0)
        if not speed.lag:
            speed.ejection = 0.0
    return speed.lag > _GRACE_SECONDS


def _eject(replica: Replica, best: Replica) -> None:
    speed = replica.speed
    speed.lag, best.speed.ejected = 0.0, False
    if speed.ejected:
        return
    if not speed.ejection:
        log.warning("%s is slow; its reads go to %s", replica.dialer.name, best.dialer.name)
    speed.ejection = min(max(2 * speed.ejection, FIRST_EJECTION), _LONGEST_EJECTION)
    speed.ejected, speed.returns_at = True, time.monotonic() + speed.ejection


def _best_case(spare: Replica, replica: Replica, read: Read) -> float:
    """The seconds that a byte of `read` may take from `spare`.

    An idle one may have recovered since it was timed, so it is trusted to be as fast as `replica`
    used to be, unless the read has moved already. From then on each try is allowed `_SLOWDOWN`
    times as long as the last, so a read that is slow everywhere still lands.
    """
    if spare.in_flight or read.moved:
        return _byte_time(spare)
    return min(spare.speed.byte_time, replica.speed.byte_time or math.inf)


def _byte_time(replica: Replica) -> float:
    """As last measured, or worse if the read under way shows so."""
    if not (read := next(iter(replica.in_flight), None)):
        return replica.speed.byte_time
    return max(replica.speed.byte_time, _projected(replica, read) / nominal_bytes(read))


def _projected(replica: Replica, read: Read) -> float:
    """The seconds that its oldest read will take. Unless bytes are seen to flow, the least."""
    link, began = replica.link, replica.speed.began
    seconds = time.monotonic() - began
    if isinstance(link, TcpLink) and link.heard_at > began + seconds / 2:
        return seconds * read.length / (link.received or read.length)
    return seconds
