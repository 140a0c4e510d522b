"""Decides which replica gets which read and when, and handles retries and timeouts."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter

from slotwise.rdma.client.dialer import ClientOptions
from slotwise.rdma.client.replica import Replica, eject_if_slow
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.link import Link, Read

Queue = OrderedDict[Read, Transfer]  # first in, first out, but any read can be removed

_PREFETCH_SHARE = 8  # prefetches fill 1/8 of the window, so a demand read waits behind little
_SILENT_SHARE = 4  # a silent server's reads move to a replica after 1/4 of the timeout
_BUFFERED_BYTES = 128 << 10  # replies up to this size can wait in a socket for their caller
_by_load = attrgetter("load", "last_assigned_at")
_by_health_and_load = attrgetter("times.ejected", "load", "last_assigned_at")
log = logging.getLogger("slotwise.rdma")


class _ShardGroup:
    """The servers that hold one shard, and the reads that wait for them."""

    def __init__(self, shard: Shard, replicas: Sequence[Replica]) -> None:
        self.shard = shard
        self.replicas = [each for each in replicas if each.dialer.shard in (shard, WHOLE)]
        self.demand, self.prefetch = Queue(), Queue()
        self.retries = Queue()  # reads that some replica has refused or damaged


class Dispatcher:
    """Queues reads by shard, and assigns them to replicas. Every call needs `lock`; none blocks.

    Ctrl-C can interrupt a call at any line. So a read enters its replica's `in_flight` before it is
    posted, and leaves its transfer's `_pending` only once it has completed. Whoever catches an
    exception sets `dirty`, and `recover_if_dirty` rebuilds all else from those two facts.
    """

    def __init__(self, replicas: list[Replica], num_experts: int, options: ClientOptions) -> None:
        self.lock = threading.RLock()
        self.replicas = replicas
        self.options = options
        self.active: OrderedDict[Transfer, None] = OrderedDict()  # oldest first
        self.backlogged = False  # whether reads wait for room in a window, or for a server
        self.dirty = False
        self._num_experts = num_experts
        self._polled_at = 0.0
        self._outages: dict[Shard, tuple[float, float]] = {}  # when each began and was last logged
        self._rebuild_queues()

    def start(self, transfers: list[Transfer]) -> None:
        if len(transfers) == 1 and self._start_unqueued(transfers[0]):
            return
        for transfer in transfers:
            self.active[transfer] = None
            self._enqueue(transfer, transfer._reads)
        self.dispatch()

    def promote(self, transfer: Transfer) -> None:
        transfer._prefetch = False
        if self.backlogged:
            for read in transfer._pending:
                if read in (group := self._group_of[read.expert]).prefetch:
                    group.demand[read] = group.prefetch.pop(read)
            self.dispatch()

    def cancel(self, transfer: Transfer) -> bool:
        if unsent := any(read in self._queue_of(transfer, read) for read in transfer._pending):
            self.fail(transfer, "the read was cancelled")
        return unsent

    def fail(self, transfer: Transfer, reason: str) -> None:
        """Drops the transfer's queued reads. It ends once those in flight have ended too."""
        transfer._error = transfer._error or PeerError(f"{self.options.address}: {reason}")
        for read in list(transfer._pending):
            if self._queue_of(transfer, read).pop(read, None):
                del transfer._pending[read]
        if not transfer._pending:
            self._end(transfer)

    def dispatch(self) -> None:
        """Posts the reads that fit the links' windows: demand reads first, then prefetches."""
        self.backlogged = False
        for group in self._groups:
            if group.retries:
                self._retry(group)
            if group.demand:
                self._assign(group.demand, group, 1)
        for group in self._groups:
            if group.prefetch:
                self._assign(group.prefetch, group, _PREFETCH_SHARE)
        for replica in self.replicas:
            if replica.outbox:
                self._post(replica)

    def poll(self) -> None:
        """Collects completions over verbs. Over TCP, it makes each `ConnectionThread` do so."""
        before, self._polled_at = self._polled_at, time.monotonic()
        for replica in self.replicas:
            if not (replica.in_flight and (link := replica.link)):
                continue
            if not link.one_sided:
                link.watch()
                continue
            try:
                reads = link.poll()
            except Exception as error:
                self.drop(replica, as_peer_error(error))
            else:
                if reads:
                    self.complete(replica, replica.dialer.check_reads(reads), after=before)

    def complete(self, replica: Replica, ended: dict[Read, str | None], after: float) -> None:
        """Ends or retries reads that arrived later than `after`. `ended` has each one's failure."""
        replica.completed_at, replica.error = time.monotonic(), None
        if len(self.replicas) > 1:
            replica.times.count(ended, after, replica.completed_at)
        for read, failure in ended.items():
            transfer = replica.in_flight.pop(read)
            replica.load -= read.length
            if failure and not transfer._error:
                self._queue_retry(replica, read, transfer, failure)
                continue
            del transfer._pending[read]
            if not transfer._pending:
                self._end(transfer)
        if self.backlogged:
            self.dispatch()

    def attach(self, replica: Replica, link: Link) -> None:
        replica.link, replica.reconnecting = link, False
        if not any(replica in group.replicas for group in self._groups):
            self._rebuild_queues()  # this is its first link, so its shard was not known
        self.dispatch()

    def drop(self, replica: Replica, error: PeerError) -> None:
        """Gives up a link. Its `ConnectionThread` closes it, and only then calls `requeue`."""
        if replica.link:
            replica.error = error
            if self._alternatives(replica):
                log.warning("%s: %s; its reads move to the replicas", replica.name, error)
        replica.disconnect()

    def requeue(self, replica: Replica) -> None:
        """Queues again the reads that were in flight. None of them can write to memory any more."""
        had_reads = bool(replica.in_flight)
        replica.in_flight, replica.outbox, replica.load = {}, [], 0
        if had_reads:
            self._rebuild_queues()
        self.dispatch()

    def recover_if_dirty(self) -> None:
        if self.dirty:
            self.reset_links()  # a link may have missed a read, or be out of step with its stream
            self.dirty = False

    def reset_links(self) -> None:
        for replica in self.replicas:
            replica.reconnect()
        self._rebuild_queues()

    def fail_unservable(self, replica: Replica, before: float) -> None:
        """Fails the transfers from before this time whose servers all have a permanent error."""
        if self.options.outage_timeout:  # the right server may yet take its address
            return
        for group in self._groups:
            if replica in group.replicas and all(map(_has_permanent_error, group.replicas)):
                for transfer in {*group.demand.values(), *group.prefetch.values()}:
                    if transfer._created_at <= before:
                        self.fail(transfer, self._blame(replica, replica.error))

    def starved(self) -> bool:
        """Whether reads wait for a shard that has no connected server."""
        return any(
            (group.demand or group.prefetch) and not any(each.link for each in group.replicas)
            for group in self._groups
        )

    def tick(self) -> None:
        """Runs every `TICK`: drops dead links, ejects slow replicas and times out transfers."""
        self._check_links()
        self._eject_outliers()
        self._expire_transfers()

    def _check_links(self) -> None:
        patience = self.options.timeout / _SILENT_SHARE
        for replica in self.replicas:
            try:
                if replica.link:
                    replica.link.check_peer()
                if replica.is_silent(patience) and self._alternatives(replica):
                    raise LinkLost(f"nothing came for {patience:g} s")
            except LinkLost as error:
                self.drop(replica, error)

    def _eject_outliers(self) -> None:
        for replica in self.replicas:
            replica.times.update()
        for replica in self.replicas:
            slow = replica.link and eject_if_slow(replica, self._alternatives(replica))
            if slow and replica.in_flight and all(map(self._can_move, replica.in_flight)):
                for read in replica.in_flight:
                    read.moved = True
                replica.reconnect()  # a read can leave a link only when that link is closed
        if self.backlogged:
            self.dispatch()

    def _expire_transfers(self) -> None:
        """Fails each transfer that is `timeout` old, if its shard has sent nothing for as long.

        So a long queue on a working link never times out. Within `outage_timeout` a transfer waits
        instead, while the shard's servers are dialled again.
        """
        now, timeout = time.monotonic(), self.options.timeout
        outage_limit = max(timeout, self.options.outage_timeout)
        late = list(takewhile(lambda each: each._created_at <= now - timeout, self.active))
        for group in self._groups:
            completed_at = max(replica.completed_at for replica in group.replicas)
            self._log_outage_end(group.shard, completed_at)
            if completed_at > now - timeout:
                continue
            waiting_since = []
            for transfer in late:
                if any(self._group_of[read.expert] is group for read in transfer._pending):
                    since = max(transfer._created_at, completed_at)
                    limit = timeout if transfer._abandoned else outage_limit
                    if since <= now - limit:
                        self._time_out(transfer, group, limit)
                    else:
                        waiting_since.append(since)
            if waiting_since:
                # A host that lost power closed no connection, so a silent link is redialled too.
                for replica in group.replicas:
                    if replica.is_silent(timeout):
                        self.drop(replica, LinkLost("the server is silent"))
                self._log_outage(group, min(waiting_since))

    def _time_out(self, transfer: Transfer, group: _ShardGroup, timeout: float) -> None:
        part = "" if group.shard == WHOLE else f" of shard {group.shard}"
        reason = f"timed out: no read{part} landed in {timeout:g} s"
        self.fail(transfer, f"{reason} ({causes})" if (causes := self._causes(group)) else reason)
        for replica in group.replicas:
            if replica.link and transfer in replica.in_flight.values():
                self.drop(replica, LinkLost("the server is silent"))

    def _log_outage(self, group: _ShardGroup, since: float) -> None:
        """Warns once every `timeout` that reads wait for a shard."""
        now, shard, limit = time.monotonic(), group.shard, self.options.outage_timeout
        began, logged_at = self._outages.get(shard, (since, -math.inf))
        if now < logged_at + self.options.timeout:
            return
        is_new = shard not in self._outages
        state = "has been unavailable for" if is_new else "is still unavailable after"
        self._outages[shard] = began, now
        causes = self._causes(group) or "it is silent"
        bound = "" if limit == math.inf else f", for up to {limit:g} s"
        message = "%s %s %.0f s (%s); waiting for it to come back%s"
        log.warning(message, self._describe(shard), state, now - began, causes, bound)

    def _log_outage_end(self, shard: Shard, completed_at: float) -> None:
        """This is a warning too, so that whoever sees an outage begin also sees it end."""
        began, logged_at = self._outages.get(shard, (0.0, math.inf))
        if completed_at > logged_at:
            del self._outages[shard]
            seconds = completed_at - began
            log.warning("%s is back after an outage of %.0f s", self._describe(shard), seconds)

    def _start_unqueued(self, transfer: Transfer) -> bool:
        """The fast path for a demand miss: one read on an idle client skips the queues."""
        if self.active or len(transfer._reads) != 1:
            return False
        [read] = transfer._reads
        replicas = self._group_of[read.expert].replicas
        replica = replicas[0] if len(replicas) == 1 else min(replicas, key=_by_health_and_load)
        if not replica.link:
            return False
        self.active[transfer] = None
        replica.assign(read, transfer, transfer._created_at)
        self._post(replica)
        return True

    def _assign(self, queue: Queue, group: _ShardGroup, share: int) -> None:
        """Gives each read to the least busy replica that has room for it."""
        ready = [replica for replica in group.replicas if replica.link]
        if len(ready) > 1:
            ready = [replica for replica in ready if not replica.times.ejected] or ready
        elif not ready:
            for replica in self.replicas:
                if not replica.link:
                    replica.wakeup.set()
        now = time.monotonic()
        while queue and ready:
            replica = ready[0] if len(ready) == 1 else min(ready, key=_by_load)
            if replica.has_room(share):
                replica.assign(*queue.popitem(last=False), now)
            else:
                ready.remove(replica)
        if queue:
            self.backlogged = True

    def _queue_retry(self, replica: Replica, read: Read, transfer: Transfer, failure: str) -> None:
        read.failures += ((replica.name, failure),)
        self._group_of[read.expert].retries[read] = transfer
        self.backlogged = True
        if failure not in replica.reported and self._alternatives(replica):
            replica.reported.add(failure)
            log.warning("%s: %s; it is read from a replica", replica.name, failure)

    def _retry(self, group: _ShardGroup) -> None:
        """Gives each read to a replica that has not failed it yet, or fails it if none is left."""
        for read, transfer in list(group.retries.items()):
            if read not in group.retries:  # its transfer has just failed
                continue
            failures = dict(read.failures)
            others = [each for each in group.replicas if each.name not in failures]
            if not any(each.link or each.reconnecting for each in others):
                tried = (each for each in group.replicas if each.name in failures)
                self.fail(transfer, "; ".join(self._blame(x, failures[x.name]) for x in tried))
            elif ready := [each for each in others if each.has_room()]:
                best = min(ready, key=_by_health_and_load)
                best.assign(read, group.retries.pop(read), time.monotonic())
            else:
                self.backlogged = True

    def _post(self, replica: Replica) -> None:
        if not (link := replica.link):
            return
        reads, replica.outbox = replica.outbox, []
        try:
            link.post(reads)
            # A few replies can wait for their caller, unless replicas are being timed.
            urgent = self.backlogged or replica.load > _BUFFERED_BYTES or len(self.replicas) > 1
            if urgent and not link.one_sided:
                link.watch()
        except Exception as error:
            if not (link.one_sided or isinstance(error, PeerError)):
                raise  # a signal handler's exception belongs to the caller
            self.drop(replica, as_peer_error(error))

    def _rebuild_queues(self) -> None:
        """Groups the replicas by shard, and queues each pending read that is not in flight."""
        parts = max(replica.dialer.shard.parts for replica in self.replicas if replica.dialer.shard)
        groups = [_ShardGroup(Shard(number, parts), self.replicas) for number in range(parts)]
        self._groups = groups
        self._group_of = [each for each in groups for _ in each.shard.experts(self._num_experts)]
        in_flight = {read for replica in self.replicas for read in replica.in_flight}
        for transfer in list(self.active):
            unsent = [read for read in transfer._pending if read not in in_flight]
            while transfer._error and unsent:
                del transfer._pending[unsent.pop()]
            self._enqueue(transfer, unsent)
        self.backlogged = bool(self.active)

    def _enqueue(self, transfer: Transfer, reads: list[Read]) -> None:
        for read in reads:
            self._queue_of(transfer, read)[read] = transfer
        if not transfer._pending:
            self._end(transfer)

    def _end(self, transfer: Transfer) -> None:
        transfer._end()
        del self.active[transfer]

    def _queue_of(self, transfer: Transfer, read: Read) -> Queue:
        group = self._group_of[read.expert]
        if read.failures:
            return group.retries
        return group.prefetch if transfer._prefetch else group.demand

    def _alternatives(self, replica: Replica) -> list[Replica]:
        """The other connected servers of this replica's shards."""
        groups = (group.replicas for group in self._groups if replica in group.replicas)
        return [each for group in groups for each in group if each.link and each != replica]

    def _can_move(self, read: Read) -> bool:
        failures = dict(read.failures)
        return any(
            each.link and not each.times.ejected and each.name not in failures
            for each in self._group_of[read.expert].replicas
        )

    def _causes(self, group: _ShardGroup) -> str:
        return "; ".join(self._blame(each, each.error) for each in group.replicas if each.error)

    def _blame(self, replica: Replica, error: object) -> str:
        return f"{replica.name}: {error}" if len(self.replicas) > 1 else str(error)

    def _describe(self, shard: Shard) -> str:
        part = "" if shard == WHOLE else f"shard {shard} of "
        return f"slotwise: {part}the expert store at {self.options.address}"


def as_peer_error(error: Exception) -> PeerError:
    """Whatever goes wrong with a link must fail its reads, or a caller would wait for ever."""
    return error if isinstance(error, PeerError) else PeerError(repr(error))


def _has_permanent_error(replica: Replica) -> bool:
    """Whether waiting will not help, as when the server has other files."""
    return not (replica.link or replica.error is None or isinstance(replica.error, LinkLost))
