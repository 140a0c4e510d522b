"""The thread that keeps one server connected: all that can block happens here."""

import logging
import threading
import time
from contextlib import suppress

from slotwise.rdma.client.dispatcher import Dispatcher, as_peer_error
from slotwise.rdma.client.replica import Replica
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.transport.channel import Deadline
from slotwise.rdma.transport.link import Link
from slotwise.rdma.transport.tcp_link import TcpLink
from slotwise.rdma.transport.verbs.link import VerbsLink

# Seconds between attempts to reach a server: at first, at most, and at most while reads wait.
_FIRST_PAUSE, _LONGEST_PAUSE, _URGENT_PAUSE = 0.005, 5.0, 0.2
# Trying a dead rail can hold the GIL for a second, at both ends.
FIRST_RAIL_PAUSE, _LONGEST_RAIL_PAUSE = 1.0, 120.0
log = logging.getLogger("slotwise.rdma")


class Keeper(threading.Thread):
    """Dials, closes links, brings rails back, and over TCP receives what no caller does."""

    def __init__(
        self, replica: Replica, dispatcher: Dispatcher, closing: threading.Event, timeout: float
    ) -> None:
        super().__init__(name=f"slotwise {replica.dialer.name}", daemon=True)
        self._replica = replica
        self._dispatcher = dispatcher
        self._closing = closing
        self._timeout = timeout
        self._link = replica.link  # open, even once the dispatcher has dropped it
        self._polling = threading.Lock()  # held while a thread writes or checks a TCP reply
        self._pause, self._rail_pause = 0.0, FIRST_RAIL_PAUSE

    def run(self) -> None:
        while self._link or not self._closing.is_set():
            began, better = time.monotonic(), None
            try:
                link = self._link or self._attach(self._dial())
                if isinstance(link, VerbsLink):
                    better = self._tend_rails(link)
                elif isinstance(link, TcpLink):
                    self._carry(link)
            except Exception as fault:
                self._report(as_peer_error(fault))
            self._detach(began)
            if better:
                self._attach(better)
            else:
                self._rest(worked=self._replica.landed_at > began or self._replica.reconnecting)

    def receive(self, transfer: Transfer | None = None) -> None:
        """On any thread, take in TCP replies until none of `transfer`, or none at all, is due.

        It returns at once if another thread is receiving. After any exception but a `PeerError`
        the stream may be out of step, so the link stays claimed, and must be dropped.
        """
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            link = replica.link
            if not (isinstance(link, TcpLink) and link.claim(by_caller=bool(transfer))):
                return
            if not self._is_due(link, transfer):
                return
        while True:
            try:
                # Checksums are taken outside the dispatcher's lock, while the bytes are cached.
                with self._polling:
                    if replica.link is not link:  # its reads may be another link's by now
                        return
                    ended = replica.dialer.inspect(link.poll())
            except PeerError as fault:
                with dispatcher.lock:
                    if replica.link is link:
                        dispatcher.drop(replica, fault)
                return
            with dispatcher.lock:
                try:
                    if ended and replica.link is link:
                        dispatcher.land(replica, ended, after=link.heard_at)
                except BaseException:
                    dispatcher.recover()  # before another thread sees what Ctrl-C left half done
                    raise
                if not self._is_due(link, transfer):
                    return

    def _is_due(self, link: TcpLink, transfer: Transfer | None) -> bool:
        """If no reply is, the link is released."""
        if self._replica.link is not link:
            return False
        in_flight = self._replica.in_flight
        if transfer in in_flight.values() if transfer else in_flight:
            return True
        link.release()
        return False

    def _dial(self) -> Link:
        with self._dispatcher.lock:
            self._replica.dialling = Deadline(0 if self._closing.is_set() else self._timeout)
        return self._replica.dialer.dial(self._replica.dialling)

    def _attach(self, link: Link) -> Link:
        self._link = link
        with self._dispatcher.lock:
            if not self._closing.is_set():
                self._dispatcher.attach(self._replica, link)
        return link

    def _report(self, fault: PeerError) -> None:
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            refuses = not (replica.link or isinstance(fault, LinkLost))
            if refuses and len(dispatcher.replicas) > 1 and str(fault) != str(replica.fault):
                log.warning("%s is left out: %s", replica.dialer.name, fault)
            dispatcher.drop(replica, fault)
            replica.fault, replica.reconnecting = fault, False

    def _detach(self, began: float) -> None:
        """Stop all writes to memory, and only then give up the reads that were in flight."""
        replica, dispatcher = self._replica, self._dispatcher
        with dispatcher.lock:
            link, self._link, replica.link = self._link, None, None
        if link:
            with self._polling:
                link.close()
        with dispatcher.lock:
            dispatcher.take_back(replica)
            # A read that came during a failed dial deserves a dial of its own.
            dispatcher.give_up(replica, before=time.monotonic() if link else began)

    def _rest(self, worked: bool) -> None:
        pause, start = 0.0 if worked else self._pause, time.monotonic()
        self._pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        while not self._closing.is_set():
            with self._dispatcher.lock:
                limit = min(pause, _URGENT_PAUSE) if self._dispatcher.starved() else pause
            if (left := start + limit - time.monotonic()) <= 0:
                return
            self._replica.bell.wait(left)

    def _carry(self, link: TcpLink) -> None:
        self.receive()  # the callers of reads that waited for this link are asleep
        while self._replica.link is link:
            link.sleep()
            self.receive()

    def _tend_rails(self, link: VerbsLink) -> Link | None:
        """While `link` works without some rail, look for one with more. None once it is dropped."""
        while self._lasts(link, self._rail_pause):
            if len(link.rails) >= self._replica.dialer.possible_rails:
                self._rail_pause = max(self._rail_pause / 2, FIRST_RAIL_PAUSE)
                continue
            self._rail_pause = min(2 * self._rail_pause, _LONGEST_RAIL_PAUSE)
            with suppress(PeerError):
                other = self._dial()
                if isinstance(other, VerbsLink) and len(other.rails) > len(link.rails):
                    log.info("%s: %d rails work", self._replica.dialer.name, len(other.rails))
                    return other
                other.close()
        return None

    def _lasts(self, link: Link, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while self._replica.link is link and (left := end - time.monotonic()) > 0:
            self._replica.bell.wait(left)
        return self._replica.link is link
