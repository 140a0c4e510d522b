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

TICK = 0.05  # seconds between looks at the deadline while a peer is silent
_DEAD_PEER_SECONDS = 60
_DIAL_SECONDS = 1.0  # a try; the kernel too would send its SYN again by then
_TLS_PIECE = 1 << 18
LOOPBACK_UNSENT_BYTES = 16 << 10


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._cut_short = False
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    def expire(self) -> None:
        """End for good, from another thread, the waits that use this deadline."""
        self._cut_short = True

    def left(self) -> float:
        if (left := self._at - time.monotonic()) <= 0 or self._cut_short:
            raise LinkLost("timed out")
        return left


class Channel:
    """Every failure is a `LinkLost`. After `end_handshake`, the caller keeps the time."""

    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._socket = sock
        self._deadline: Deadline | None = deadline
        self.plain = not isinstance(sock, ssl.SSLSocket)
        self._receive_flags = 0
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that lost power sends no FIN, and would keep its place on a server for ever.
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
                sock = _secure(sock, tls, address.host, deadline)
        except OSError as fault:
            raise LinkLost(f"cannot connect: {fault.strerror or fault}") from None
        return cls(sock, deadline)

    @property
    def in_handshake(self) -> bool:
        return self._deadline is not None

    @contextmanager
    def pause_deadline(self) -> Iterator[None]:
        """For this end's own work, which the peer must not be cut off for."""
        assert self._deadline
        left = self._deadline.left()
        yield
        self._deadline.renew(left)

    def end_handshake(self) -> None:
        """Lift the deadline: a server waits for its client's next request as long as it lives."""
        self._deadline = None
        self._socket.settimeout(None)

    def start_streaming(self) -> None:
        """Lift the deadline, and make `receive` return, and `send` fail, after `TICK` seconds."""
        self._deadline = None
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
        """Fill the start of `into`, and return how much; 0 if the peer was silent."""
        try:
            count = self._socket.recv_into(into, 0, self._receive_flags)
        except OSError as fault:
            self._pass_on_foreign(fault)
            # The kernel's own ETIMEDOUT is a TimeoutError too, but carries an errno.
            if isinstance(fault, BlockingIOError) or (
                isinstance(fault, TimeoutError) and fault.errno is None
            ):
                return 0
            raise _lost(fault) from None
        if not count:
            raise HungUp("the peer closed the connection")
        return count

    def read(self, count: int) -> bytes:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if self._deadline:
                self._socket.settimeout(min(self._deadline.left(), TICK))
            rest = rest[self.receive(rest) :]
        return bytes(data)

    def send(self, *parts: bytes | memoryview) -> None:
        try:
            for part in parts:
                if self._deadline:
                    self._socket.settimeout(self._deadline.left())
                self._socket.sendall(part)
        except OSError as fault:
            self._pass_on_foreign(fault)
            raise _lost(fault) from None

    def send_file(self, head: bytes, descriptor: int, offset: int, length: int) -> None:
        """Send `head` and a span of a file, straight from the page cache unless TLS is on."""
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
        except OSError as fault:
            raise _lost(fault) from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        """Wake, with an error, a thread that is blocked on this channel."""
        with suppress(OSError):
            # SSLSocket's own method would drop the TLS state under that thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _pass_on_foreign(self, fault: OSError) -> None:
        """A blocking socket's errors have an errno. A signal handler's TimeoutError has none."""
        if fault.errno is None and self.plain and self._socket.gettimeout() is None:
            raise fault


def check_tls(tls: ssl.SSLContext | None, *, server: bool) -> None:
    """A context made for the other end would fail only later, at every connection."""
    if not tls:
        return
    if not isinstance(tls, ssl.SSLContext):
        raise ValueError(f"tls is an ssl.SSLContext or None, not {tls!r}")
    if server and (tls.protocol == ssl.PROTOCOL_TLS_CLIENT or tls.check_hostname):
        raise ValueError(
            "tls is a client's context: make a server's with "
            "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain"
        )
    if not server and tls.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError(
            "tls is a server's context: make a client's with ssl.create_default_context(cafile=...)"
        )


def unpace_loopback(sock: socket.socket) -> None:
    """Loopback has no congestion, and where BBR is the default its pacing only slows it.

    Bytes that queue unsent there are sent later on the receiver's core, which is the busier one.
    """
    if ipaddress.ip_address(sock.getsockname()[0]).is_loopback:
        with suppress(OSError):  # some sandboxes have no such option
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, LOOPBACK_UNSENT_BYTES)


def _connect(address: Address, deadline: Deadline) -> socket.socket:
    """In short tries, so that a host that has gone does not hold up a client that is closing."""
    while True:
        with suppress(TimeoutError):
            return socket.create_connection(address, min(deadline.left(), _DIAL_SECONDS))


def _secure(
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
            except OSError as fault:
                doubt = "does the server use TLS, and admit this host?"
                raise LinkLost(f"cannot connect ({fault.strerror or fault}): {doubt}") from None
            on_failure.pop_all()
            return sock


def _lost(fault: OSError) -> LinkLost:
    closed = isinstance(fault, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError)
    return (HungUp if closed else LinkLost)(f"the connection failed: {fault.strerror or fault}")
