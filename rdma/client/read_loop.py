"""The threads that drive a `Dispatcher`: the caller's, a timer's, and one for each server."""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from slotwise.rdma.client.dispatcher import Dispatcher, as_peer_error
from slotwise.rdma.client.replica import Replica, Wakeup
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.transport.channel import TICK, Deadline
from slotwise.rdma.transport.link import Link

T = TypeVar("T")

SPIN_SECONDS = 0.01  # after this much silence no record is about to arrive, so a waiter sleeps
_MIN_SLEEP, _MAX_SLEEP = 0.0001, 0.001
# Seconds between attempts to reach a server: at first, at most, and at most while reads wait.
_FIRST_BACKOFF, _MAX_BACKOFF, _URGENT_BACKOFF = 0.005, 5.0, 0.2
# Trying a dead rail can hold the GIL for a second, at both ends.
FIRST_RAIL_BACKOFF, _MAX_RAIL_BACKOFF = 1.0, 120.0
_CLOSED = "the client is closed"
log = logging.getLogger("slotwise.rdma")


class ReadLoop:
    """Moves a client's reads, on the caller's thread wherever it can.

    A caller posts its own reads, and polls or receives while it waits, because a hand-over to
    another thread would take longer than a small record does. The timer thread keeps deadlines,
    and moves the reads that nobody waits for. It calls `on_closed` once the last link is closed.
    """

    def __init__(self, dispatcher: Dispatcher, on_closed: Callable[[], None]) -> None:
        self.lock = dispatcher.lock
        self._dispatcher = dispatcher
        self._replicas = dispatcher.replicas
        self._uses_verbs = any(each.link and each.link.one_sided for each in self._replicas)
        self._on_closed = on_closed
        self._address = dispatcher.options.address
        self._process = os.getpid()
        self._wakeup = Wakeup()
        self._period = math.inf  # how long the timer thread means to sleep
        self._submitted = False  # since its last tick
        self._receiving: set[int] = set()  # the callers' threads that are in `_receive`
        self._closing = threading.Event()
        self._connections = [
            ConnectionThread(replica, dispatcher, self._closing) for replica in self._replicas
        ]
        name = f"slotwise {self._address}"
        self._timer = threading.Thread(target=self._run_timer, name=name, daemon=True)
        for thread in (*self._connections, self._timer):
            thread.start()

    def check_running(self) -> None:
        if self._closing.is_set():
            raise PeerError(f"{self._address}: {_CLOSED}")
        if os.getpid() != self._process:
            raise PeerError(f"{self._address}: a client cannot be used after a fork")

    def submit(self, transfers: list[Transfer], claim: Callable[[], None] | None = None) -> None:
        """`claim` runs under the lock just before the transfers start, and may refuse them."""
        if os.getpid() != self._process:  # in a forked child, the lock may be held for ever
            self.check_running()
        with self.lock:
            if self._closing.is_set():
                self.check_running()
            if claim:
                claim()
            self._guarded(self._start, transfers)

    def poll(self) -> None:
        if os.getpid() == self._process:
            self._guarded(self._dispatcher.poll)

    def wait(self, transfer: Transfer) -> None:
        if os.getpid() != self._process:
            self.check_running()
        if self._uses_verbs:
            self._poll_until_done(transfer)
            return
        self._receive(transfer)
        if not transfer._done:
            self.poll()
            with transfer._ended:
                pass

    def promote(self, transfer: Transfer) -> None:
        if os.getpid() == self._process:  # a forked child would send on its parent's connection
            self._guarded(self._dispatcher.promote, transfer)

    def cancel(self, transfer: Transfer) -> bool:
        return os.getpid() == self._process and self._guarded(self._dispatcher.cancel, transfer)

    def is_active(self, transfer: Transfer) -> bool:
        return transfer in self._dispatcher.active

    def close(self) -> None:
        if not self._timer.is_alive():  # it is closed already, or this is a forked child
            return
        self._closing.set()
        self._wakeup.set()
        # A finalizer may run on any thread, and a signal handler on one that holds a link.
        ours = threading.current_thread() in (self._timer, *self._connections)
        if not (ours or threading.get_ident() in self._receiving):
            self._timer.join()

    def _guarded(self, change: Callable[..., T], *arguments: object) -> T:
        """Runs a change on a caller's thread, the only kind that Ctrl-C can interrupt.

        Other threads share the dispatcher, and this caller may never return. So it recovers at
        once, before it releases the lock.
        """
        with self.lock:
            try:
                if self._dispatcher.dirty:  # a second Ctrl-C interrupted the last recovery
                    self._recover_if_dirty()
                return change(*arguments)
            except BaseException:
                self._dispatcher.dirty = True
                self._recover_if_dirty()
                raise

    def _recover_if_dirty(self) -> None:
        self._wakeup.set()  # first, so that the timer thread finishes an interrupted recovery
        self._dispatcher.recover_if_dirty()

    def _start(self, transfers: list[Transfer]) -> None:
        self._dispatcher.start(transfers)
        self._submitted = True
        must_poll = self._uses_verbs and self._dispatcher.backlogged
        if self._period > (_MAX_SLEEP if must_poll else TICK):
            self._period = 0.0
            self._wakeup.set()

    def _receive(self, transfer: Transfer) -> None:
        """Receives the transfer's replies from each TCP link that no other thread is reading."""
        if (thread := threading.get_ident()) in self._receiving:
            raise RuntimeError("a signal handler cannot wait for reads of a client that is waiting")
        try:
            self._receiving.add(thread)
            self._receive_from_each(transfer)
            self._receiving.remove(thread)
        except BaseException:
            self._receiving.discard(thread)
            with self.lock:
                self._dispatcher.dirty = True
                self._recover_if_dirty()
            raise

    def _receive_from_each(self, transfer: Transfer) -> None:
        """Do not inline this: from Python 3.12, Ctrl-C in a loop can skip an enclosing `try`."""
        for replica, connection in zip(self._replicas, self._connections, strict=True):
            if transfer in replica.in_flight.values():
                connection.receive(transfer)

    def _poll_until_done(self, transfer: Transfer) -> None:
        """Holds a core while bytes flow, since the shortest sleep outlasts a fast link's record."""
        start = time.monotonic()
        self._guarded(self._dispatcher.poll)
        while not transfer._done:
            if self._verbs_silence(start) < SPIN_SECONDS:
                select.select((), (), (), 0)  # releases the GIL, which pyverbs never does
            else:
                time.sleep(_MAX_SLEEP)
            self._guarded(self._dispatcher.poll)

    def _verbs_silence(self, since: float) -> float:
        """The seconds for which nothing has arrived over verbs."""
        links = [replica.link for replica in self._replicas]
        received = [link.last_received_at for link in links if link and link.one_sided]
        return time.monotonic() - max([since, *received])

    def _run_timer(self) -> None:
        ticked_at = 0.0
        while not self._closing.is_set():
            with self.lock:
                self._dispatcher.recover_if_dirty()
                self._dispatcher.poll()
                if time.monotonic() >= ticked_at + TICK:
                    ticked_at, busy, self._submitted = time.monotonic(), self._submitted, False
                    self._dispatcher.tick()
                self._period = period = self._next_period(busy or self._submitted, ticked_at)
            self._wakeup.wait(None if period == math.inf else period)
        with self.lock:
            for transfer in list(self._dispatcher.active):
                self._dispatcher.fail(transfer, _CLOSED)
            self._dispatcher.reset_links()
        for connection in self._connections:
            connection.join()
        self._on_closed()

    def _next_period(self, busy: bool, ticked_at: float) -> float:
        """A busy client's timer keeps ticking, so that no caller pays for waking it."""
        if not self._dispatcher.active:
            return TICK if busy else math.inf
        if self._uses_verbs and self._dispatcher.backlogged:  # poll often, to keep the window full
            return min(max(self._verbs_silence(ticked_at) / 8, _MIN_SLEEP), _MAX_SLEEP)
        return TICK


class ConnectionThread(threading.Thread):
    """Does all that can block for one server.

    It dials, closes links and brings rails back. Over TCP it also receives what no caller does.
    """

    def __init__(self, replica: Replica, dispatcher: Dispatcher, closing: threading.Event) -> None:
        super().__init__(name=f"slotwise {replica.name}", daemon=True)
        self._replica = replica
        self._dispatcher = dispatcher
        self._closing = closing
        self._link = replica.link  # stays open after the dispatcher drops it, until `_detach`
        self._polling = threading.Lock()  # held while a thread writes or checks a TCP reply
        self._backoff, self._rail_backoff = 0.0, FIRST_RAIL_BACKOFF

    def run(self) -> None:
        while self._link or not self._closing.is_set():
            began, better = time.monotonic(), None
            try:
                link = self._link or self._attach(self._dial())
                if link.one_sided:
                    better = self._retry_dead_rails(link)
                else:
                    self._receive_until_dropped(link)
            except Exception as error:
                self._report(as_peer_error(error))
            self._detach(began)
            if better:
                self._attach(better)
            else:
                self._back_off(self._replica.completed_at > began or self._replica.reconnecting)

    def receive(self, transfer: Transfer | None = None) -> None:
        """Receives TCP replies, on any thread, while `transfer` (or any read) is in flight.

        It returns at once if another thread is receiving. After any exception but a `PeerError`
        the stream may be out of step, so the link stays claimed, and must be dropped.
        """
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            link = replica.link
            if not (link and link.claim(by_caller=bool(transfer))):
                return
            if not self._keep_claim(link, transfer):
                return
        while True:
            try:
                # Checksums are taken outside the dispatcher's lock, while the bytes are cached.
                with self._polling:
                    if replica.link is not link:  # its reads may be another link's by now
                        return
                    ended = replica.dialer.check_reads(link.poll())
            except PeerError as error:
                with dispatcher.lock:
                    if replica.link is link:
                        dispatcher.drop(replica, error)
                return
            with dispatcher.lock:
                try:
                    if ended and replica.link is link:
                        dispatcher.complete(replica, ended, after=link.last_received_at)
                except BaseException:
                    dispatcher.dirty = True
                    dispatcher.recover_if_dirty()  # before another thread can take the lock
                    raise
                if not self._keep_claim(link, transfer):
                    return

    def _keep_claim(self, link: Link, transfer: Transfer | None) -> bool:
        """Whether a reply is still expected. If none is, this releases the link."""
        if self._replica.link is not link:
            return False
        in_flight = self._replica.in_flight
        if transfer in in_flight.values() if transfer else in_flight:
            return True
        link.release()
        return False

    def _dial(self) -> Link:
        with self._dispatcher.lock:
            timeout = 0 if self._closing.is_set() else self._dispatcher.options.timeout
            self._replica.dial_deadline = Deadline(timeout)
        return self._replica.dialer.dial(self._replica.dial_deadline)

    def _attach(self, link: Link) -> Link:
        self._link = link
        with self._dispatcher.lock:
            if not self._closing.is_set():
                self._dispatcher.attach(self._replica, link)
        return link

    def _report(self, error: PeerError) -> None:
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            permanent = not (replica.link or isinstance(error, LinkLost))
            if permanent and len(dispatcher.replicas) > 1 and str(error) != str(replica.error):
                log.warning("%s is left out: %s", replica.name, error)
            dispatcher.drop(replica, error)
            replica.error, replica.reconnecting = error, False

    def _detach(self, began: float) -> None:
        """Stops all writes to memory, and only then gives back the reads that were in flight."""
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            link, self._link, replica.link = self._link, None, None
        if link:
            with self._polling:
                link.close()
        with dispatcher.lock:
            dispatcher.requeue(replica)
            # A read that was submitted during a failed dial gets a dial of its own.
            dispatcher.fail_unservable(replica, before=time.monotonic() if link else began)

    def _back_off(self, link_worked: bool) -> None:
        pause, start = 0.0 if link_worked else self._backoff, time.monotonic()
        self._backoff = min(max(2 * pause, _FIRST_BACKOFF), _MAX_BACKOFF)
        while not self._closing.is_set():
            with self._dispatcher.lock:
                limit = min(pause, _URGENT_BACKOFF) if self._dispatcher.starved() else pause
            if (left := start + limit - time.monotonic()) <= 0:
                return
            self._replica.wakeup.wait(left)

    def _receive_until_dropped(self, link: Link) -> None:
        self.receive()  # the callers of reads that waited for this link are asleep
        while self._replica.link is link:
            link.sleep()
            self.receive()

    def _retry_dead_rails(self, link: Link) -> Link | None:
        """Returns a link with more working rails than `link`, or None once `link` is dropped."""
        while self._survives(link, self._rail_backoff):
            if len(link.rails) >= self._replica.dialer.possible_rails:
                self._rail_backoff = max(self._rail_backoff / 2, FIRST_RAIL_BACKOFF)
                continue
            self._rail_backoff = min(2 * self._rail_backoff, _MAX_RAIL_BACKOFF)
            with suppress(PeerError):
                other = self._dial()
                if len(other.rails) > len(link.rails):
                    log.info("%s: %d rails work", self._replica.name, len(other.rails))
                    return other
                other.close()
        return None

    def _survives(self, link: Link, seconds: float) -> bool:
        """Waits for `seconds`, or until `link` is dropped."""
        end = time.monotonic() + seconds
        while self._replica.link is link and (left := end - time.monotonic()) > 0:
            self._replica.wakeup.wait(left)
        return self._replica.link is link
