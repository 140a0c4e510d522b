"""The thread that moves a client's reads: it orders them, keeps the deadline and reconnects."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from slotwise.rdma.channel import Deadline
from slotwise.rdma.errors import LinkLost, PeerError
from slotwise.rdma.link import Link, Read

# Called once, when nothing more can land, with whether everything did. May raise PeerError.
Settle = Callable[[bool], None]

_PREFETCH_SHARE = 8  # prefetches fill 1/8 of the window, so a demand read waits behind little
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2  # seconds between attempts to reconnect


class Transfer:
    """Reads that succeed or fail together. Once it is done, none of them writes to memory."""

    __slots__ = (
        "_done",
        "_error",
        "_in_flight",
        "_prefetch",
        "_pump",
        "_settle",
        "_since",
        "_unsent",
    )

    def __init__(self, pump: "Pump", reads: Iterable[Read], settle: Settle, prefetch: bool) -> None:
        self._pump = pump
        self._unsent = deque(reads)
        self._settle = settle
        self._prefetch = prefetch
        self._since = time.monotonic()
        self._in_flight = 0
        self._error: PeerError | None = None
        self._done = False

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._done

    def wait(self) -> None:
        """Block until every byte is in place, or raise `PeerError`."""
        if not self._done:
            self._pump.wait(self)
        if self._error:
            raise self._error

    def promote(self) -> None:
        """Turn a prefetch into a demand read."""
        self._pump.promote(self)

    def cancel(self) -> bool:
        """Fail the transfer if some of it is still unsent, and return whether that was so."""
        return self._pump.cancel(self)


class Pump:
    """Only its thread touches the link, and calls `release` after the last is closed.

    All other state is guarded by one lock. A transfer fails when `timeout` seconds have passed
    since it was submitted and also since the last read landed, so a long queue on a working link
    never times out.
    """

    def __init__(
        self,
        link: Link,
        reconnect: Callable[[Deadline], Link],
        release: Callable[[], None],
        timeout: float,
        peer: str,
    ) -> None:
        self._link: Link | None = link
        self._reconnect = reconnect
        self._release = release
        self._timeout = timeout
        self._peer = peer
        self._lock = threading.RLock()
        self._work_came = threading.Condition(self._lock)
        self._transfer_ended = threading.Condition(self._lock)
        # OrderedDicts serve as queues from which any member can be taken out.
        self._open: OrderedDict[Transfer, None] = OrderedDict()
        self._demand: OrderedDict[Transfer, None] = OrderedDict()
        self._prefetch: OrderedDict[Transfer, None] = OrderedDict()
        self._in_flight: dict[Read, Transfer] = {}
        self._bytes_in_flight = 0
        self._last_landing = 0.0
        self._last_fault: LinkLost | None = None
        self._pause = 0.0
        self._connecting = Deadline(0)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"slotwise {peer}", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        if self._closing.is_set():
            raise PeerError(f"{self._peer}: the client is closed")
        if not self._thread.is_alive():
            raise PeerError(f"{self._peer}: a client cannot be used after a fork")

    def submit(
        self, reads: Iterable[Read], settle: Settle = lambda landed: None, prefetch: bool = False
    ) -> Transfer:
        transfer = Transfer(self, reads, settle, prefetch)
        with self._lock:
            self.check_running()
            if not self._open:
                self._work_came.notify()
            self._open[transfer] = None
            if transfer._unsent:
                self._queue_of(transfer)[transfer] = None
            else:
                self._end(transfer)
        return transfer

    def wait(self, transfer: Transfer) -> None:
        if not self._thread.is_alive() and not transfer._done:
            self.check_running()
        with self._lock:
            self._transfer_ended.wait_for(transfer.done)

    def promote(self, transfer: Transfer) -> None:
        with self._lock:
            transfer._prefetch = False
            if transfer in self._prefetch:
                self._demand[transfer] = self._prefetch.pop(transfer)

    def cancel(self, transfer: Transfer) -> bool:
        with self._lock:
            unsent = bool(transfer._unsent)
            if unsent:
                self._fail(transfer, "the read was cancelled")
            return unsent

    def close(self) -> None:
        if not self._thread.is_alive():  # closed already, or the parent's after a fork
            return
        with self._lock:
            self._closing.set()
            self._connecting.expire()
            self._work_came.notify()
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join()

    def _run(self) -> None:
        while self._await_work():
            try:
                self._advance()
            except LinkLost as fault:
                self._drop_link()
                self._last_fault = fault
                self._closing.wait(min(self._pause, self._time_left()))
                self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            except Exception as fault:  # whatever it is, no caller may be left waiting
                self._abandon(str(fault) if isinstance(fault, PeerError) else repr(fault))
            if self._time_left() <= 0:
                self._expire()
        self._abandon("the client is closed")
        self._release()

    def _await_work(self) -> bool:
        if not self._open:
            with self._lock:
                self._work_came.wait_for(lambda: self._open or self._closing.is_set())
        return not self._closing.is_set()

    def _advance(self) -> None:
        if self._link is None:
            with self._lock:
                self._connecting = Deadline(0 if self._closing.is_set() else self._time_left())
            self._link = self._reconnect(self._connecting)
        if (self._demand or self._prefetch) and (reads := self._take(self._link)):
            self._link.post(reads)
        if self._in_flight and (reads := self._link.poll()):
            self._land(reads)

    def _take(self, link: Link) -> list[Read]:
        """The next reads that fit the link's window: demand first, then prefetches."""
        reads: list[Read] = []
        with self._lock:
            self._take_from(self._demand, link.window_bytes, link.window_reads, reads)
            self._take_from(
                self._prefetch,
                link.window_bytes // _PREFETCH_SHARE,
                link.window_reads // _PREFETCH_SHARE,
                reads,
            )
        return reads

    def _take_from(
        self, queue: OrderedDict[Transfer, None], max_bytes: int, max_reads: int, into: list[Read]
    ) -> None:
        in_flight = self._in_flight
        while queue and self._bytes_in_flight < max_bytes and len(in_flight) < max_reads:
            transfer = next(iter(queue))
            read = transfer._unsent.popleft()
            if not transfer._unsent:
                del queue[transfer]
            transfer._in_flight += 1
            in_flight[read] = transfer
            self._bytes_in_flight += read.length
            into.append(read)

    def _land(self, reads: list[Read]) -> None:
        with self._lock:
            self._last_landing, self._last_fault, self._pause = time.monotonic(), None, 0.0
            for read in reads:
                transfer = self._in_flight.pop(read)
                transfer._in_flight -= 1
                self._bytes_in_flight -= read.length
                if read.refused:
                    self._fail(transfer, "the server refused a read")
                elif not transfer._in_flight and not transfer._unsent:
                    self._end(transfer)

    def _drop_link(self) -> None:
        """Stop all writes to memory, and only then put what was in flight back in the queues."""
        link, self._link = self._link, None
        if link:
            link.close()
        with self._lock:
            for read, transfer in reversed(self._in_flight.items()):
                transfer._in_flight -= 1
                if transfer._error is None:
                    transfer._unsent.appendleft(read)
                    self._queue_of(transfer)[transfer] = None
                    self._queue_of(transfer).move_to_end(transfer, last=False)
                elif not transfer._in_flight:
                    self._end(transfer)
            self._in_flight.clear()
            self._bytes_in_flight = 0

    def _time_left(self) -> float:
        """Until the oldest transfer is overdue."""
        with self._lock:
            if not self._open:
                return self._timeout
            since = max(next(iter(self._open))._since, self._last_landing)
        return since + self._timeout - time.monotonic()

    def _expire(self) -> None:
        self._drop_link()
        cause = f" ({self._last_fault})" if self._last_fault else ""
        with self._lock:
            while self._time_left() <= 0:
                oldest = next(iter(self._open))
                self._fail(oldest, f"timed out: no read landed in {self._timeout:g} s{cause}")

    def _abandon(self, reason: str) -> None:
        self._drop_link()
        with self._lock:
            for transfer in list(self._open):
                self._fail(transfer, reason)

    def _fail(self, transfer: Transfer, reason: str) -> None:
        transfer._error = transfer._error or PeerError(f"{self._peer}: {reason}")
        transfer._unsent.clear()
        self._queue_of(transfer).pop(transfer, None)
        if not transfer._in_flight:
            self._end(transfer)

    def _end(self, transfer: Transfer) -> None:
        try:
            transfer._settle(transfer._error is None)
        except PeerError as fault:
            transfer._error = PeerError(f"{self._peer}: {fault}")
        del self._open[transfer]
        transfer._done = True
        self._transfer_ended.notify_all()

    def _queue_of(self, transfer: Transfer) -> OrderedDict[Transfer, None]:
        return self._prefetch if transfer._prefetch else self._demand
