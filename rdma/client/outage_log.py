"""Tells the operator that reads wait for a shard, that they still do, and that they land again."""

import logging
import math
import time

from slotwise.rdma.store.shards import WHOLE, Shard

log = logging.getLogger("slotwise.rdma")


class OutageLog:
    """All three are warnings, so that whoever sees an outage begin also sees it end."""

    def __init__(self, peer: str, outage_timeout: float) -> None:
        self._peer = peer
        self._limit = "" if outage_timeout == math.inf else f", for up to {outage_timeout:g} s"
        self._began: dict[Shard, float] = {}
        self._logged_at: dict[Shard, float] = {}

    def waiting(self, shard: Shard, since: float, causes: str, interval: float) -> None:
        now = time.monotonic()
        if now < self._logged_at.get(shard, -math.inf) + interval:
            return
        state = "is still unavailable after" if shard in self._began else "has been unavailable for"
        seconds = now - self._began.setdefault(shard, since)
        self._logged_at[shard] = now
        log.warning(
            "%s %s %.0f s (%s); waiting for it to come back%s",
            self._name(shard), state, seconds, causes or "it is silent", self._limit,
        )  # fmt: skip

    def landed(self, shard: Shard, at: float) -> None:
        """`at` is when the shard's last read landed."""
        if at > self._logged_at.get(shard, math.inf):
            del self._logged_at[shard]
            seconds = at - self._began.pop(shard)
            log.warning("%s is back after an outage of %.0f s", self._name(shard), seconds)

    def _name(self, shard: Shard) -> str:
        part = "" if shard == WHOLE else f"shard {shard} of "
        return f"slotwise: {part}the expert store at {self._peer}"
