"""Which server gets which read, and when. Nothing here blocks."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import attrgetter

from slotwise.rdma.client import outliers
from slotwise.rdma.client.outage_log import OutageLog
from slotwise.rdma.client.replica import Replica
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.tcp_link import TcpLink
from slotwise.rdma.transport.verbs.link import VerbsLink

Queue = OrderedDict[Read, Transfer]  # one from which any member can be taken out

_PREFETCH_SHARE = 8  # prefetches fill 1/8 of the window, so a demand read waits behind little
_SILENT_SHARE = 4  # a silent server's reads move to a replica after 1/4 of the timeout
_BUFFERED_BYTES = 128 << 10  # of replies that can wait in a socket for their caller
_busyness = attrgetter("load", "turn")
_preference = attrgetter("speed.ejected", "load", "turn")
log = logging.getLogger("slotwise.rdma")


class _Lane:
    """The reads that wait for one shard, and the servers that hold it."""

    def __init__(self, shard: Shard, replicas: Sequence[Replica]) -> None:
        self.shard = shard
        self.replicas = [each for each in replicas if each.dialer.shard in (shard, WHOLE)]
        self.demand, self.prefetch = Queue(), Queue()
        self.retries = Queue()  # reads that some replica has refused or damaged


class Dispatcher:
    """Every call needs `lock`.

    Ctrl-C can cut a call short at any line. So a read is in flight before it is posted, and is due
    until it has landed; `recover` works out all else from those two facts.
    """

    def __init__(
        self, replicas: list[Replica], experts: int, peer: str, outage_timeout: float
    ) -> None:
        self.lock = threading.RLock()
        self.replicas = replicas
        self.open: OrderedDict[Transfer, None] = OrderedDict()
        self.waiting = False  # whether reads wait for room, or for a server
        self._polled_at = 0.0
        self._experts = experts
        self._peer = peer
        self._outage_timeout = outage_timeout
        self._outages = OutageLog(peer, outage_timeout)
        self._regroup()

    def start(self, transfers: list[Transfer]) -> None:
        if len(transfers) == 1 and self._start_alone(transfers[0]):
            return
        for transfer in transfers:
            self.open[transfer] = None
            self._enqueue(transfer, transfer._reads)
        self.dispatch()

    def promote(self, transfer: Transfer) -> None:
        transfer._prefetch = False
        if self.waiting:
            for read in transfer._due:
                if read in (lane := self._lane_of[read.expert]).prefetch:
                    lane.demand[read] = lane.prefetch.pop(read)
            self.dispatch()

    def cancel(self, transfer: Transfer) -> bool:
        if unsent := any(read in self._queue_of(transfer, read) for read in transfer._due):
            self.fail(transfer, "the read was cancelled")
        return unsent

    def fail(self, transfer: Transfer, reason: str) -> None:
        transfer._error = transfer._error or PeerError(f"{self._peer}: {reason}")
        for read in list(transfer._due):
            if self._queue_of(transfer, read).pop(read, None):
                del transfer._due[read]
        if not transfer._due:
            self._end(transfer)

    def dispatch(self) -> None:
        """Hand out the reads that fit the links' windows: demand first, then prefetches."""
        self.waiting = False
        for lane in self._lanes:
            if lane.retries:
                self._retry(lane)
            if lane.demand:
                self._assign(lane.demand, lane, 1)
        for lane in self._lanes:
            if lane.prefetch:
                self._assign(lane.prefetch, lane, _PREFETCH_SHARE)
        for replica in self.replicas:
            if replica.outbox:
                self._post(replica)

    def poll(self) -> None:
        """Take in what has landed over verbs. Over TCP, have each `Keeper` do so."""
        before, self._polled_at = self._polled_at, time.monotonic()
        for replica in self.replicas:
            if not replica.in_flight:
                continue
            if isinstance(link := replica.link, TcpLink):
                link.watch()
            elif link:
                try:
                    reads = link.poll()
                except Exception as fault:
                    self.drop(replica, as_peer_error(fault))
                else:
                    if reads:
                        self.land(replica, replica.dialer.inspect(reads), after=before)

    def land(self, replica: Replica, ended: dict[Read, str | None], after: float) -> None:
        """`ended` has what is wrong with each read, if anything. They came `after` that time."""
        replica.landed_at, replica.fault = time.monotonic(), None
        if len(self.replicas) > 1:
            replica.speed.count(ended, after, replica.landed_at)
        for read, fault in ended.items():
            transfer = replica.in_flight.pop(read)
            replica.load -= read.length
            if fault and not transfer._error:
                self._reject(replica, read, transfer, fault)
                continue
            del transfer._due[read]
            if not transfer._due:
                self._end(transfer)
        if self.waiting:
            self.dispatch()

    def attach(self, replica: Replica, link: Link) -> None:
        replica.link, replica.reconnecting = link, False
        if not any(replica in lane.replicas for lane in self._lanes):
            self._regroup()  # it is heard from for the first time
        self.dispatch()

    def drop(self, replica: Replica, fault: PeerError) -> None:
        """Give up a link. Its thread closes it, and only then calls `take_back`."""
        if replica.link:
            replica.fault = fault
            if self._spares(replica):
                log.warning("%s: %s; its reads move to the replicas", replica.dialer.name, fault)
        replica.disconnect()

    def take_back(self, replica: Replica) -> None:
        """Queue again what was in flight, none of which can write to memory any more."""
        orphans = bool(replica.in_flight)
        replica.in_flight, replica.outbox, replica.load = {}, [], 0
        if orphans:
            self._regroup()
        self.dispatch()

    def recover(self) -> None:
        """After an exception in any call. A link may have missed a read, so all start afresh."""
        for replica in self.replicas:
            replica.reconnect()
        self._regroup()

    def give_up(self, replica: Replica, before: float) -> None:
        """Fail the transfers, from before this time, that only servers like this one can serve."""
        if self._outage_timeout:  # the right server may yet take its place
            return
        for lane in self._lanes:
            if replica in lane.replicas and all(map(_refuses, lane.replicas)):
                for transfer in {*lane.demand.values(), *lane.prefetch.values()}:
                    if transfer._since <= before:
                        self.fail(transfer, self._blame(replica, replica.fault))

    def starved(self) -> bool:
        """Whether reads wait for a shard that no server has just now."""
        return any(
            (lane.demand or lane.prefetch) and not any(each.link for each in lane.replicas)
            for lane in self._lanes
        )

    def check_links(self, timeout: float) -> None:
        for replica in self.replicas:
            if not (link := replica.link):
                continue
            try:
                if isinstance(link, VerbsLink):
                    link.check_peer()
                if replica.is_silent(timeout / _SILENT_SHARE) and self._spares(replica):
                    raise LinkLost(f"nothing came for {timeout / _SILENT_SHARE:g} s")
            except LinkLost as fault:
                self.drop(replica, fault)

    def eject_outliers(self) -> None:
        """Call once a tick. A read can leave a link only when that link is closed."""
        for replica in self.replicas:
            replica.speed.update()
        for replica in self.replicas:
            slow = replica.link and outliers.eject_if_slow(replica, self._spares(replica))
            if slow and replica.in_flight and all(self._may_leave(replica)):
                for read in replica.in_flight:
                    read.moved = True
                replica.reconnect()
        if self.waiting:
            self.dispatch()

    def expire(self, timeout: float) -> None:
        """Fail each transfer that is `timeout` old, if its shard has sent nothing for as long.

        Within `outage_timeout` it waits instead, while the shard's servers are dialled again.
        """
        now = time.monotonic()
        late = list(takewhile(lambda transfer: transfer._since <= now - timeout, self.open))
        for lane in self._lanes:
            landed_at = max(replica.landed_at for replica in lane.replicas)
            self._outages.landed(lane.shard, landed_at)
            if landed_at > now - timeout:
                continue
            waiting = []
            for transfer in late:
                if any(self._lane_of[read.expert] is lane for read in transfer._due):
                    since = max(transfer._since, landed_at)
                    limit = timeout if transfer._abandoned else max(timeout, self._outage_timeout)
                    if since <= now - limit:
                        self._time_out(transfer, lane, limit)
                    else:
                        waiting.append(since)
            if waiting:
                self._wait_out(lane, min(waiting), timeout)

    def _time_out(self, transfer: Transfer, lane: _Lane, timeout: float) -> None:
        part = "" if lane.shard == WHOLE else f" of shard {lane.shard}"
        reason = f"timed out: no read{part} landed in {timeout:g} s"
        self.fail(transfer, f"{reason} ({causes})" if (causes := self._causes(lane)) else reason)
        for replica in lane.replicas:
            if replica.link and transfer in replica.in_flight.values():
                self.drop(replica, LinkLost("the server is silent"))

    def _wait_out(self, lane: _Lane, since: float, timeout: float) -> None:
        """A host that lost power closed no connection, so a silent link is dialled again too."""
        for replica in lane.replicas:
            if replica.is_silent(timeout):
                self.drop(replica, LinkLost("the server is silent"))
        self._outages.waiting(lane.shard, since, self._causes(lane), interval=timeout)

    def _causes(self, lane: _Lane) -> str:
        return "; ".join(self._blame(each, each.fault) for each in lane.replicas if each.fault)

    def _start_alone(self, transfer: Transfer) -> bool:
        """A demand miss is one read on an idle client, and need not pass through the queues."""
        if self.open or len(transfer._reads) != 1:
            return False
        [read] = transfer._reads
        replicas = self._lane_of[read.expert].replicas
        replica = replicas[0] if len(replicas) == 1 else min(replicas, key=_preference)
        if not replica.link:
            return False
        self.open[transfer] = None
        replica.take(read, transfer, transfer._since)
        self._post(replica)
        return True

    def _assign(self, queue: Queue, lane: _Lane, share: int) -> None:
        """Each read goes to the least busy replica that has room for it."""
        ready = [replica for replica in lane.replicas if replica.link]
        if len(ready) > 1:
            ready = [replica for replica in ready if not replica.speed.ejected] or ready
        elif not ready:
            for replica in self.replicas:
                if not replica.link:
                    replica.bell.ring()
        now = time.monotonic()
        while queue and ready:
            replica = ready[0] if len(ready) == 1 else min(ready, key=_busyness)
            if replica.has_room(share):
                replica.take(*queue.popitem(last=False), now)
            else:
                ready.remove(replica)
        if queue:
            self.waiting = True

    def _reject(self, replica: Replica, read: Read, transfer: Transfer, fault: str) -> None:
        read.faults += ((replica.dialer.name, fault),)
        self._lane_of[read.expert].retries[read] = transfer
        self.waiting = True
        if fault not in replica.reported and self._spares(replica):
            replica.reported.add(fault)
            log.warning("%s: %s; it is read from a replica", replica.dialer.name, fault)

    def _retry(self, lane: _Lane) -> None:
        """Each read goes to a replica that has not failed it yet, and fails once none is left."""
        for read, transfer in list(lane.retries.items()):
            if read not in lane.retries:  # its transfer has just failed
                continue
            faults = dict(read.faults)
            others = [each for each in lane.replicas if each.dialer.name not in faults]
            if not any(each.link or each.reconnecting for each in others):
                tried = (each for each in lane.replicas if each.dialer.name in faults)
                self.fail(transfer, "; ".join(self._blame(x, faults[x.dialer.name]) for x in tried))
            elif ready := [each for each in others if each.has_room()]:
                min(ready, key=_preference).take(read, lane.retries.pop(read), time.monotonic())
            else:
                self.waiting = True

    def _post(self, replica: Replica) -> None:
        if not (link := replica.link):
            return
        reads, replica.outbox = replica.outbox, []
        try:
            link.post(reads)
            # Only a comparison of replicas needs to know when each reply comes.
            urgent = self.waiting or replica.load > _BUFFERED_BYTES or len(self.replicas) > 1
            if urgent and isinstance(link, TcpLink):
                link.watch()
        except Exception as fault:
            if isinstance(link, TcpLink) and not isinstance(fault, PeerError):
                raise  # a signal handler's exception belongs to the caller
            self.drop(replica, as_peer_error(fault))

    def _regroup(self) -> None:
        """Work out the lanes afresh, and their queues from the open transfers."""
        parts = max(replica.dialer.shard.parts for replica in self.replicas if replica.dialer.shard)
        self._lanes = [_Lane(Shard(number, parts), self.replicas) for number in range(parts)]
        self._lane_of = [lane for lane in self._lanes for _ in lane.shard.experts(self._experts)]
        in_flight = {read for replica in self.replicas for read in replica.in_flight}
        for transfer in list(self.open):
            unsent = [read for read in transfer._due if read not in in_flight]
            while transfer._error and unsent:
                del transfer._due[unsent.pop()]
            self._enqueue(transfer, unsent)
        self.waiting = bool(self.open)

    def _enqueue(self, transfer: Transfer, reads: list[Read]) -> None:
        for read in reads:
            self._queue_of(transfer, read)[read] = transfer
        if not transfer._due:
            self._end(transfer)

    def _end(self, transfer: Transfer) -> None:
        transfer._end()
        del self.open[transfer]

    def _queue_of(self, transfer: Transfer, read: Read) -> Queue:
        lane = self._lane_of[read.expert]
        if read.faults:
            return lane.retries
        return lane.prefetch if transfer._prefetch else lane.demand

    def _spares(self, replica: Replica) -> list[Replica]:
        lanes = (lane for lane in self._lanes if replica in lane.replicas)
        return [each for lane in lanes for each in lane.replicas if each.link and each != replica]

    def _may_leave(self, replica: Replica) -> Iterator[bool]:
        """For each read in flight, whether another replica can take it."""
        for read in replica.in_flight:
            others, faults = self._lane_of[read.expert].replicas, dict(read.faults)
            yield any(
                each.link and not each.speed.ejected and each.dialer.name not in faults
                for each in others
            )

    def _blame(self, replica: Replica, fault: object) -> str:
        return f"{replica.dialer.name}: {fault}" if len(self.replicas) > 1 else str(fault)


def as_peer_error(fault: Exception) -> PeerError:
    """Whatever goes wrong with a link, no caller may be left waiting."""
    return fault if isinstance(fault, PeerError) else PeerError(repr(fault))


def _refuses(replica: Replica) -> bool:
    """Whether it has a fault that waiting will not mend, such as other files."""
    return not (replica.link or replica.fault is None or isinstance(replica.fault, LinkLost))
