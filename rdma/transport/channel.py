"""A TCP connection, plain or TLS, whose waits end at a deadline."""

import ipaddress
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from slotwise.rdma.errors import HungUp, LinkLost
from slotwise.rdma.transport.address import Address

TICK = 0.05  # seconds between checks of the deadline while a peer is silent
_DEAD_PEER_SECONDS = 60
_DIAL_SECONDS = 1.0  # for each attempt; the kernel would resend its SYN by then too
_TLS_PIECE = 1 << 18
LOOPBACK_UNSENT_BYTES = 16 << 10


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._expired = False
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    def expire(self) -> None:
        """Ends the waits that use this deadline, for good. Any thread may call it."""
        self._expired = True

    def left(self) -> float:
        if (left := self._at - time.monotonic()) <= 0 or self._expired:
            raise LinkLost("timed out")
        return left


class Channel:
    """Every failure is a `LinkLost`. After the handshake, timeouts are up to the caller."""

    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._socket = sock
        self.deadline = deadline
        self.in_handshake = True  # `deadline` applies only while this is set
        self.plain = not isinstance(sock, ssl.SSLSocket)
        self._receive_flags = 0
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that lost power sends no FIN, and would hold a server's connection for ever.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER_SECONDS // 2)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _DEAD_PEER_SECONDS // 6)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_SECONDS * 1000)
        unpace_loopback(sock)

    @classmethod
    def dial(cls, address: Address, deadline: Deadline, tls: ssl.SSLContext | None) -> Self:
        try:
            sock = _connect(address, deadline)
            if tls:
                sock = _tls_handshake(sock, tls, address.host, deadline)
        except OSError as error:
            raise LinkLost(f"cannot connect: {error.strerror or error}") from None
        return cls(sock, deadline)

    @contextmanager
    def pause_deadline(self) -> Iterator[None]:
        """Stops the clock during this end's own work, so that the peer is not timed out for it."""
        left = self.deadline.left()
        yield
        self.deadline.renew(left)

    def end_handshake(self) -> None:
        """Lifts the deadline: a server waits for its client's next request as long as it lives."""
        self.in_handshake = False
        self._socket.settimeout(None)

    def start_streaming(self) -> None:
        """Lifts the deadline, and makes `receive` return, and `send` fail, after `TICK` seconds."""
        self.in_handshake = False
        if not self.plain:
            self._socket.settimeout(TICK)
            return
        # The kernel then fills a whole record in one call, so the GIL is taken once for it.
        self._socket.settimeout(None)
        tick = struct.pack("ll", 0, int(TICK * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tick)
        self._receive_flags = socket.MSG_WAITALL

    def receive(self, into: memoryview) -> int:
        """Fills the start of `into`, and returns the count, which is 0 if the peer was silent."""
        try:
            count = self._socket.recv_into(into, 0, self._receive_flags)
        except OSError as error:
            self._reraise_if_from_signal(error)
            # The kernel's own ETIMEDOUT is a TimeoutError too, but carries an errno.
            if isinstance(error, BlockingIOError) or (
                isinstance(error, TimeoutError) and error.errno is None
            ):
                return 0
            raise _as_link_lost(error) from None
        if not count:
            raise HungUp("the peer closed the connection")
        return count

    def read(self, count: int) -> bytes:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if self.in_handshake:
                self._socket.settimeout(min(self.deadline.left(), TICK))
            rest = rest[self.receive(rest) :]
        return bytes(data)

    def send(self, *parts: bytes | memoryview) -> None:
        try:
            for part in parts:
                if self.in_handshake:
                    self._socket.settimeout(self.deadline.left())
                self._socket.sendall(part)
        except OSError as error:
            self._reraise_if_from_signal(error)
            raise _as_link_lost(error) from None

    def send_file(self, head: bytes, descriptor: int, offset: int, length: int) -> None:
        """Sends `head` and a span of a file, straight from the page cache unless TLS is on."""
        end = offset + length
        try:
            self._socket.sendall(head, socket.MSG_MORE if self.plain else 0)
            while offset < end:
                if self.plain:
                    sent = os.sendfile(self._socket.fileno(), descriptor, offset, end - offset)
                else:
                    piece = os.pread(descriptor, min(end - offset, _TLS_PIECE), offset)
                    self._socket.sendall(piece)
                    sent = len(piece)
                if not sent:
                    raise OSError("a file was cut short while it was being served")
                offset += sent
        except OSError as error:
            raise _as_link_lost(error) from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        """Wakes a thread that is blocked on this channel, with an error."""
        with suppress(OSError):
            # SSLSocket's own method would drop the TLS state under that thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _reraise_if_from_signal(self, error: OSError) -> None:
        """A blocking socket's errors have an errno. A signal handler's TimeoutError has none."""
        if error.errno is None and self.plain and self._socket.gettimeout() is None:
            raise error


def unpace_loopback(sock: socket.socket) -> None:
    """Turns off BBR's pacing on loopback, which has no congestion, and limits unsent bytes.

    The kernel would send queued bytes later on the receiver's core, which is the busier one.
    """
    if ipaddress.ip_address(sock.getsockname()[0]).is_loopback:
        with suppress(OSError):  # some sandboxes have no such option
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, LOOPBACK_UNSENT_BYTES)


def _connect(address: Address, deadline: Deadline) -> socket.socket:
    """Makes short attempts, so that a dead host does not delay a client that is closing."""
    while True:
        with suppress(TimeoutError):
            return socket.create_connection(address, min(deadline.left(), _DIAL_SECONDS))


def _tls_handshake(
    plain: socket.socket, tls: ssl.SSLContext, host: str, deadline: Deadline
) -> ssl.SSLSocket:
    with ExitStack() as on_failure:
        sock = tls.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
        on_failure.enter_context(sock)
        while True:
            sock.settimeout(min(deadline.left(), TICK))
            try:
                sock.do_handshake()
            except TimeoutError:
                continue
            except ssl.SSLCertVerificationError:
                raise
            except OSError as error:
                hint = "does the server use TLS, and admit this host?"
                raise LinkLost(f"cannot connect ({error.strerror or error}): {hint}") from None
            on_failure.pop_all()
            return sock


def _as_link_lost(error: OSError) -> LinkLost:
    closed = isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError)
    return (HungUp if closed else LinkLost)(f"the connection failed: {error.strerror or error}")
