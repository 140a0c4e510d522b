"""Keeps a client's reads moving, on the caller's thread where it can, and keeps their deadline."""

import math
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from slotwise.rdma.client.connection_thread import Keeper
from slotwise.rdma.client.dialer import Dialer
from slotwise.rdma.client.dispatcher import Dispatcher
from slotwise.rdma.client.replica import Bell, Replica
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.transport.channel import TICK
from slotwise.rdma.transport.link import Link
from slotwise.rdma.transport.verbs.link import VerbsLink

T = TypeVar("T")

DUE_SECONDS = 0.01  # a link that sends nothing for this long has no record about to land
_SHORTEST_NAP, _LONGEST_NAP = 0.0001, 0.001
_CLOSED = "the client is closed"


class ReadLoop:
    """A caller posts its own reads, and polls for them or receives them while it waits: a hand-over
    to another thread would cost more than a small record takes. Our threads do so only for reads
    that nobody attends to. The loop's thread calls `release` once the last link is closed.

    A transfer fails when `timeout` seconds have passed since it was submitted and also since a
    read of its shard last landed, so a long queue on a working link never times out. With a longer
    `outage_timeout`, it fails only after that.
    """

    def __init__(
        self,
        links: Mapping[Dialer, Link | LinkLost],
        experts: int,
        release: Callable[[], None],
        timeout: float,
        outage_timeout: float,
        peer: str,
    ) -> None:
        self._replicas = [_replica(dialer, link) for dialer, link in links.items()]
        self._dispatcher = Dispatcher(self._replicas, experts, peer, outage_timeout)
        self.lock = self._dispatcher.lock
        self._polled = any(isinstance(link, VerbsLink) for link in links.values())
        self._release = release
        self._timeout = timeout
        self._peer = peer
        self._process = os.getpid()
        self._bell = Bell()
        self._period = math.inf  # how long the loop's thread means to sleep
        self._submitted = False  # since its last check
        self._receiving: set[int] = set()  # the callers' threads that are in `_receive`
        self._closing = threading.Event()
        self._keepers = [
            Keeper(replica, self._dispatcher, self._closing, timeout) for replica in self._replicas
        ]
        self._thread = threading.Thread(target=self._run, name=f"slotwise {peer}", daemon=True)
        for thread in (*self._keepers, self._thread):
            thread.start()

    def check_running(self) -> None:
        if self._closing.is_set():
            raise PeerError(f"{self._peer}: {_CLOSED}")
        if os.getpid() != self._process:
            raise PeerError(f"{self._peer}: a client cannot be used after a fork")

    def submit(self, transfers: list[Transfer], claim: Callable[[], None] | None = None) -> None:
        """`claim` runs under the lock just before the transfers start, and may refuse them."""
        if os.getpid() != self._process:  # in a forked child, the lock may be held for ever
            self.check_running()
        with self.lock:
            if self._closing.is_set():
                self.check_running()
            if claim:
                claim()
            self._for_caller(self._start, transfers)

    def poll(self) -> None:
        if os.getpid() == self._process:
            self._for_caller(self._dispatcher.poll)

    def wait(self, transfer: Transfer) -> None:
        if os.getpid() != self._process:
            self.check_running()
        if self._polled:
            self._poll_for(transfer)
            return
        self._receive(transfer)
        if not transfer._done:
            self.poll()
            with transfer._ended:
                pass

    def promote(self, transfer: Transfer) -> None:
        if os.getpid() == self._process:  # a forked child would send on its parent's connection
            self._for_caller(self._dispatcher.promote, transfer)

    def cancel(self, transfer: Transfer) -> bool:
        return os.getpid() == self._process and self._for_caller(self._dispatcher.cancel, transfer)

    def is_open(self, transfer: Transfer) -> bool:
        return transfer in self._dispatcher.open

    def close(self) -> None:
        if not self._thread.is_alive():  # closed already, or the parent's after a fork
            return
        self._closing.set()
        self._bell.ring()
        # A finalizer may run on any thread, and a signal handler on one that holds a link.
        ours = threading.current_thread() in (self._thread, *self._keepers)
        if not (ours or threading.get_ident() in self._receiving):
            self._thread.join()

    def _for_caller(self, change: Callable[..., T], *arguments: object) -> T:
        """Ctrl-C can cut a change short on the caller's thread, but never on ours."""
        with self.lock:
            try:
                return change(*arguments)
            except BaseException:
                self._recover()
                raise

    def _recover(self) -> None:
        with self.lock:
            self._dispatcher.recover()
            self._bell.ring()

    def _start(self, transfers: list[Transfer]) -> None:
        self._dispatcher.start(transfers)
        self._submitted = True
        if self._period > (_LONGEST_NAP if self._polled and self._dispatcher.waiting else TICK):
            self._period = 0.0
            self._bell.ring()

    def _receive(self, transfer: Transfer) -> None:
        """Take in the transfer's replies from each TCP link that no other thread is reading."""
        if (thread := threading.get_ident()) in self._receiving:
            raise RuntimeError("a signal handler cannot wait for reads of a client that is waiting")
        try:
            self._receiving.add(thread)
            self._receive_from_each(transfer)
            self._receiving.remove(thread)
        except BaseException:
            self._receiving.discard(thread)
            self._recover()
            raise

    def _receive_from_each(self, transfer: Transfer) -> None:
        """From Python 3.12, Ctrl-C in a loop can skip a `try` that it is inline in."""
        for replica, keeper in zip(self._replicas, self._keepers, strict=True):
            if transfer in replica.in_flight.values():
                keeper.receive(transfer)

    def _poll_for(self, transfer: Transfer) -> None:
        """The shortest nap outlasts a record on a fast link, so none is taken while one is due."""
        start = time.monotonic()
        self._for_caller(self._dispatcher.poll)
        while not transfer._done:
            if self._silence(start) < DUE_SECONDS:
                select.select((), (), (), 0)  # lets go of the GIL, which pyverbs never does
            else:
                time.sleep(_LONGEST_NAP)
            self._for_caller(self._dispatcher.poll)

    def _silence(self, since: float) -> float:
        """Seconds in which nothing has come over verbs."""
        links = [each.link for each in self._replicas]
        heard = [link.heard_at for link in links if isinstance(link, VerbsLink)]
        return time.monotonic() - max([since, *heard])

    def _run(self) -> None:
        checked = 0.0
        while not self._closing.is_set():
            with self.lock:
                self._dispatcher.poll()
                if time.monotonic() >= checked + TICK:
                    checked, busy, self._submitted = time.monotonic(), self._submitted, False
                    self._dispatcher.check_links(self._timeout)
                    self._dispatcher.eject_outliers()
                    self._dispatcher.expire(self._timeout)
                self._period = period = self._next_period(busy or self._submitted, checked)
            self._bell.wait(None if period == math.inf else period)
        self._shut_down()

    def _next_period(self, busy: bool, checked: float) -> float:
        """A busy client's thread keeps ticking, so that no caller pays for waking it."""
        if not self._dispatcher.open:
            return TICK if busy else math.inf
        if self._polled and self._dispatcher.waiting:  # the window is full: keep it so
            return min(max(self._silence(checked) / 8, _SHORTEST_NAP), _LONGEST_NAP)
        return TICK

    def _shut_down(self) -> None:
        with self.lock:
            for transfer in list(self._dispatcher.open):
                self._dispatcher.fail(transfer, _CLOSED)
            self._dispatcher.recover()
        for keeper in self._keepers:
            keeper.join()
        self._release()


def _replica(dialer: Dialer, link: Link | LinkLost) -> Replica:
    replica = Replica(dialer)
    replica.link, replica.fault = (None, link) if isinstance(link, LinkLost) else (link, None)
    return replica
