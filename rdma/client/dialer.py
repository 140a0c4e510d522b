"""Connecting to one server: reading its hello, choosing a transport, and opening a `Link`."""

import logging
import ssl
from abc import abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple

from slotwise.rdma import protocol
from slotwise.rdma.errors import LinkLost, NoVerbs, PeerError, Refused
from slotwise.rdma.status import decode_refusal
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.tcp_link import TcpLink
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.handshake import count_possible_rails, pair_rails
from slotwise.rdma.transport.verbs.link import VerbsLink

log = logging.getLogger("slotwise.rdma")
_logged_fallbacks: dict[str, object] = {}  # a process logs each reason for using TCP once


class ServerHello(NamedTuple):
    """What a server sends on each new connection. A Metrale Engine server makes no offer."""

    manifest: Any
    offer: protocol.Offer | None
    spans: list[range]  # the bytes of each file that this server holds
    shard: Shard = WHOLE
    num_experts: int = 1  # in each file; shards divide a file by expert

    @property
    def checksums(self) -> bytes:
        return self.offer.checksums if self.offer else b""

    @property
    def stamp(self) -> str | None:
        return self.offer.stamp if self.offer else None


class ClientOptions(NamedTuple):
    address: str  # of all servers, for messages
    timeout: float
    outage_timeout: float
    tls: ssl.SSLContext | None
    devices: list[Device]  # shared by all servers; with none, the client uses TCP
    devices_were_named: bool
    may_fall_back: bool  # from verbs to TCP
    no_devices_reason: str | None


class ClientHooks:
    """What a `Dialer` needs of an expert client or a weight client."""

    _TCP_MODE: protocol.Mode

    @abstractmethod
    def _read_hello(self, channel: Channel) -> ServerHello:
        """Speaks the protocol up to the mode byte."""

    @abstractmethod
    def _admit(self, name: str, hello: ServerHello) -> None:
        """Raises `Mismatch` if this server's data do not match the other servers'."""

    @abstractmethod
    def _manifest_difference(self, ours: Any, theirs: Any) -> str | None:
        """How two manifests show that they describe different data, if they do."""

    @abstractmethod
    def _encode_request(self, read: Read) -> bytes:
        """The TCP request for a read."""

    @abstractmethod
    def _explain_refusal(self, read: Read) -> str:
        """Why a server would refuse a read that its own manifest allows."""

    @abstractmethod
    def _find_damage(self, read: Read) -> str | None:
        """What is wrong with the bytes of a completed read, if anything."""


class Dialer:
    """Opens links to one server. The first link fixes `transport` and `shard` for the rest."""

    def __init__(self, address: Address, client: ClientHooks, options: ClientOptions) -> None:
        self.name = str(address)
        self.transport = "verbs" if options.devices else "tcp"
        self.fallback_reason = options.no_devices_reason
        self.shard: Shard | None = None
        self.rails: list[Device | None] = []
        self.possible_rails = 0  # counting those that are down at either end
        self._address = address
        self._client = client
        self._options = options
        self._hello: ServerHello | None = None

    def dial(self, deadline: Deadline) -> Link:
        if self.shard is None:
            return self._first_link(deadline)
        try:
            return self._connect(deadline, self.transport, self.fallback_reason)
        except NoVerbs as error:  # verbs worked before, and may again
            raise LinkLost(str(error)) from None

    def check_reads(self, reads: list[Read]) -> dict[Read, str | None]:
        """Maps each read that has ended to what is wrong with it, or to None."""
        client, errors = self._client, {}
        for read in reads:
            refused, read.refused = read.refused, False
            errors[read] = client._explain_refusal(read) if refused else client._find_damage(read)
        return errors

    def _first_link(self, deadline: Deadline) -> Link:
        self._hello = None
        transport, reason = "verbs" if self._options.devices else "tcp", self.fallback_reason
        try:
            link = self._connect(deadline, transport, reason)
        except PeerError as error:
            # An error before the hello has nothing to do with verbs: TCP would meet it too.
            if not (self._options.may_fall_back and transport == "verbs" and self._hello):
                raise
            transport, reason = "tcp", str(error)
            deadline.renew(self._options.timeout)
            link = self._connect(deadline, transport, reason)
        if reason and _logged_fallbacks.setdefault(reason, mine := object()) is mine:
            log.warning("%s: using TCP, not verbs: %s", self.name, reason)
        self.transport, self.fallback_reason = transport, reason
        self.shard = self._hello and self._hello.shard
        return link

    def _connect(self, deadline: Deadline, transport: str, fallback_reason: str | None) -> Link:
        channel = Channel.dial(self._address, deadline, self._options.tls)
        try:
            hello = self._client._read_hello(channel)
            if self._hello is None:
                self._client._admit(self.name, hello)
                self._hello = hello
            elif self._has_changed(self._hello, hello):
                raise PeerError("the server's files have changed since this client connected")
            if transport == "tcp":
                return self._tcp_link(channel, hello, fallback_reason)
            return self._verbs_link(channel, hello, deadline)
        except BaseException:
            channel.close()
            raise

    def _has_changed(self, before: ServerHello, now: ServerHello) -> bool:
        moved = (before.shard, before.stamp) != (now.shard, now.stamp)
        return moved or bool(self._client._manifest_difference(before.manifest, now.manifest))

    def _tcp_link(self, channel: Channel, hello: ServerHello, fallback_reason: str | None) -> Link:
        if self._client._TCP_MODE == protocol.Mode.TCP_SPANS and not hello.offer:
            because = f", and {fallback_reason}" if fallback_reason else ""
            raise PeerError(f"this server sends weights over verbs only{because}")
        channel.send(bytes([self._client._TCP_MODE]))
        return TcpLink(channel, self._client._encode_request)

    def _verbs_link(self, channel: Channel, hello: ServerHello, deadline: Deadline) -> Link:
        devices, offer = self._options.devices, hello.offer
        self.rails = pair_rails(devices, offer, self._options.devices_were_named)
        self.possible_rails = count_possible_rails(devices, offer) if offer else len(self.rails)
        return VerbsLink(channel, self.rails, offer, hello.spans, deadline)


def read_manifest(channel: Channel, limit: int, hint: str, request: bytes = b"") -> bytes:
    """Raises `Refused` if the server sends a reason instead. `hint` is for one that just leaves."""
    try:
        if request:
            channel.send(request)
        body = protocol.read_frame(channel.read, limit, "manifest")
    except LinkLost as error:
        tls = " Does it want TLS?" if channel.plain else ""
        raise LinkLost(f"no manifest came ({error}): {hint}{tls}") from None
    if (reason := decode_refusal(body)) is None:
        return body
    with suppress(LinkLost):
        channel.send(protocol.REFUSED)  # this answer tells a client from a health probe
        channel.read(1)  # the server hangs up once it has counted the refusal
    raise Refused(f"refused: {reason}")
