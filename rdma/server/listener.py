"""Accepts connections, enforces the allowlist and the limits, and keeps a server's counters."""

import ipaddress
import logging
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, get_args

import numpy as np

from slotwise.rdma.errors import LinkLost, NotServed, PeerError, Refused
from slotwise.rdma.status import Status, printable
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.tls import check_tls

log = logging.getLogger("slotwise.rdma")
ErrorKind = Literal["not_allowed", "full", "not_served", "refused_read", "dropped"]
_SPARE_CONNECTIONS = 256  # beyond `max_connections`, for sending refusals and the status
# A probe or a status call is admitted for a moment, which must not get a client refused.
_ADMISSION_WAIT_SECONDS = 0.25
_REPEAT_LOG_SECONDS = 60


class ServerCounters:
    """What a server has done since it started, and how many more clients it has room for."""

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._started = self._logged_since = time.monotonic()
        self._tcp_bytes = 0
        self._clients = {"tcp": 0, "verbs": 0}
        self._errors = dict.fromkeys(get_args(ErrorKind), 0)
        self._last_error: str | None = None
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        self._vacancies = threading.Semaphore(max_connections)

    @contextmanager
    def admission(self) -> Iterator[None]:
        """Holds one of `max_connections`. Raises `Refused` if all are taken."""
        if not self._vacancies.acquire(timeout=_ADMISSION_WAIT_SECONDS):
            raise Refused(f"the server is full, at --max-connections {self._max_connections}")
        try:
            yield
        finally:
            self._vacancies.release()

    @contextmanager
    def client(self, transport: str) -> Iterator[None]:
        with self._lock:
            self._clients[transport] += 1
        try:
            yield
        finally:
            with self._lock:
                self._clients[transport] -= 1

    def sent(self, count: int) -> None:
        with self._lock:
            self._tcp_bytes += count

    def error(self, kind: ErrorKind, message: str) -> None:
        """Counts every error, but logs a repeat only once a minute: a refused client retries."""
        message, now = printable(message), time.monotonic()
        with self._lock:
            self._errors[kind] += 1
            self._last_error = message
            if now - self._logged_since > _REPEAT_LOG_SECONDS:
                self._logged, self._logged_since = set(), now
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new:
            log.warning("%s", message)

    def add_to(self, status: Status) -> None:
        status.uptime_seconds = round(time.monotonic() - self._started, 3)
        status.max_connections = self._max_connections
        with self._lock:
            status.clients, status.tcp_bytes_served = dict(self._clients), self._tcp_bytes
            status.errors, status.last_error = dict(self._errors), self._last_error
            status.full = not self._vacancies.acquire(blocking=False)
            if not status.full:
                self._vacancies.release()


class Listener:
    """Binds at once. After `start` it accepts connections, and gives each a thread."""

    def __init__(
        self,
        address: Address,
        allow: Sequence[str],
        tls: ssl.SSLContext | None,
        max_connections: int,
        handshake_timeout: float,
    ) -> None:
        for name, value in (
            ("max_connections", max_connections),
            ("handshake_timeout", handshake_timeout),
        ):
            if not (isinstance(value, int | float | np.number) and value > 0):
                raise ValueError(f"{name} is a positive number, not {value!r}")
        check_tls(tls, server=True)
        self._allowed = [_network(text) for text in ([allow] if isinstance(allow, str) else allow)]
        self._tls = tls
        limit = math.ceil(min(max_connections, 1 << 20))
        self.capacity = limit + _SPARE_CONNECTIONS
        self.counters = ServerCounters(limit)
        self._handshake_timeout = handshake_timeout
        self._socket = _bind(address)
        self.address = Address(*self._socket.getsockname()[:2])
        self._clients: dict[Channel, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._acceptor: threading.Thread | None = None

    def start(self, serve: Callable[[Channel], None]) -> None:
        self._serve = serve
        self._acceptor = threading.Thread(target=self._accept, name="slotwise accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Hangs up on every client, and waits for their threads."""
        self._closing.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        if self._acceptor:
            self._acceptor.join()
        self._socket.close()
        with self._lock:
            threads = list(self._clients.values())
            for channel in self._clients:
                channel.interrupt()
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                sock, (host, *_) = self._socket.accept()
            except OSError as error:  # closing, or out of file descriptors for now
                if not self._closing.wait(0.1):
                    log.warning("cannot accept a connection: %s", error)
                continue
            try:
                self._admit(sock, host)
            except ConnectionError:  # a probe, which has reset its connection already
                sock.close()
            except Exception as error:  # whatever it is, the next client must be accepted
                self.counters.error("dropped", f"dropped {host}: {error}")
                sock.close()

    def _admit(self, sock: socket.socket, peer: str) -> None:
        host = ipaddress.ip_address(peer)
        host = getattr(host, "ipv4_mapped", None) or host
        if self._allowed and not any(host in network for network in self._allowed):
            self.counters.error("not_allowed", f"refused {host}: its address is not allowed")
            sock.close()
            return
        if len(self._clients) >= self.capacity:
            raise PeerError(f"{self.capacity} connections are open already")
        if self._tls:  # the client's own thread does the handshake, at its first read or write
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        channel = Channel(sock, Deadline(self._handshake_timeout))
        thread = threading.Thread(target=self._run_client, args=(channel, host), daemon=True)
        with self._lock:
            thread.start()
            self._clients[channel] = thread

    def _run_client(self, channel: Channel, host: object) -> None:
        try:
            self._serve(channel)
        except Refused as refusal:
            self.counters.error("full", f"refused {host}: {refusal}")
        except NotServed as refusal:
            self.counters.error("not_served", f"refused {host}: {refusal}")
        except PeerError as error:
            has_left = isinstance(error, LinkLost) and not channel.in_handshake
            if not (has_left or self._closing.is_set()):
                self.counters.error("dropped", f"dropped {host}: {error}")
        finally:
            with self._lock:
                del self._clients[channel]
                channel.close()


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(str(text).strip(), strict=False)
    except ValueError:
        raise ValueError(f"allow={text!r} is not a network: write it as 10.0.0.0/24") from None


def _bind(address: Address) -> socket.socket:
    ipv6 = ":" in address.host
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=ipv6)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (while")[0]
        raise OSError(f"cannot listen on {address}: {reason}") from None
