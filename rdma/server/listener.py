"""Accepts connections, turns away the unwanted, and gives each of the rest a thread."""

import ipaddress
import logging
import math
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from slotwise.rdma.errors import LinkLost, NotServed, PeerError, Refused
from slotwise.rdma.server.counters import Counters
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline, check_tls

log = logging.getLogger("slotwise.rdma")
_SPARE_CONNECTIONS = 256  # on which a full server says that it is, or gives its status


class Listener:
    """Binds at once, and accepts after `start`."""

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
        places = math.ceil(min(max_connections, 1 << 20))
        self.capacity = places + _SPARE_CONNECTIONS
        self.counters = Counters(places)
        self._handshake_timeout = handshake_timeout
        self._socket = _bind(address)
        self.address = Address(*self._socket.getsockname()[:2])
        self._clients: dict[Channel, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._acceptor: threading.Thread | None = None

    def start(self, serve: Callable[[Channel, Deadline], None]) -> None:
        self._serve = serve
        self._acceptor = threading.Thread(target=self._accept, name="slotwise accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Hang up on every client, and wait for their threads."""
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
            except OSError as fault:  # closing, or out of file descriptors for now
                if not self._closing.wait(0.1):
                    log.warning("cannot accept a connection: %s", fault)
                continue
            try:
                self._admit(sock, host)
            except ConnectionError:  # a probe, which has reset its connection already
                sock.close()
            except Exception as fault:  # whatever it is, the next client must be heard
                self.counters.error("dropped", f"dropped {host}: {fault}")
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
        if self._tls:  # the client's own thread shakes hands, at its first read or write
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        channel = Channel(sock, deadline := Deadline(self._handshake_timeout))
        thread = threading.Thread(target=self._attend, args=(channel, deadline, host), daemon=True)
        with self._lock:
            thread.start()
            self._clients[channel] = thread

    def _attend(self, channel: Channel, deadline: Deadline, host: object) -> None:
        try:
            self._serve(channel, deadline)
        except Refused as refusal:
            self.counters.error("full", f"refused {host}: {refusal}")
        except NotServed as refusal:
            self.counters.error("not_served", f"refused {host}: {refusal}")
        except PeerError as fault:
            has_left = isinstance(fault, LinkLost) and not channel.in_handshake
            if not (has_left or self._closing.is_set()):
                self.counters.error("dropped", f"dropped {host}: {fault}")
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
    except OSError as fault:
        reason = str(fault.strerror or fault).partition(" (while")[0]
        raise OSError(f"cannot listen on {address}: {reason}") from None
