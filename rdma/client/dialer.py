"""Connecting to one server: reading its hello, choosing a transport, and opening a `Link`."""

import logging
import ssl
from abc import abstractmethod
from collections.abc import Sequence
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
from slotwise.rdma.transport.verbs.devices import Device, Devices
from slotwise.rdma.transport.verbs.handshake import RemoteFiles, count_possible_rails, pair_rails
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


class ClientOptions(NamedTuple):
    """A client's arguments, as `ExpertClient` takes them."""

    addresses: Sequence[Address]
    transport: str
    timeout: float
    rails: Sequence[str]
    tls: ssl.SSLContext | None
    outage_timeout: float = 0

    @property
    def address(self) -> str:
        return ",".join(map(str, self.addresses))


class ClientHooks:
    """What a `Dialer` needs of an expert client or a weight client."""

    _TCP_MODE: protocol.Mode
    _options: ClientOptions
    _devices: Devices  # shared by all servers; with none, the client uses TCP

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

    transport: str
    fallback_reason: str | None

    def __init__(self, address: Address, client: ClientHooks) -> None:
        self.name = str(address)
        self.shard: Shard | None = None
        self.rails: list[Device | None] = []
        self.possible_rails = 0  # counting those that are down at either end
        self._address = address
        self._client = client
        self._hello: ServerHello | None = None

    def dial(self, deadline: Deadline) -> Link:
        if self.shard is None:
            return self._first_link(deadline)
        try:
            return self._connect(deadline)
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
        options, devices, self._hello = self._client._options, self._client._devices, None
        self.transport, self.fallback_reason = "verbs" if devices else "tcp", devices.why_empty
        try:
            link = self._connect(deadline)
        except PeerError as error:
            # An error before the hello has nothing to do with verbs: TCP would meet it too.
            if not (options.transport == "auto" and self.transport == "verbs" and self._hello):
                raise
            self.transport, self.fallback_reason = "tcp", str(error)
            deadline.renew(options.timeout)
            link = self._connect(deadline)
        reason = self.fallback_reason
        if reason and _logged_fallbacks.setdefault(reason, mine := object()) is mine:
            log.warning("%s: using TCP, not verbs: %s", self.name, reason)
        self.shard = self._hello and self._hello.shard
        return link

    def _connect(self, deadline: Deadline) -> Link:
        channel = Channel.dial(self._address, deadline, self._client._options.tls)
        try:
            hello = self._client._read_hello(channel)
            if self._hello is None:
                self._client._admit(self.name, hello)
                self._hello = hello
            elif self._has_changed(self._hello, hello):
                raise PeerError("the server's files have changed since this client connected")
            return (self._tcp_link if self.transport == "tcp" else self._verbs_link)(channel, hello)
        except BaseException:
            channel.close()
            raise

    def _has_changed(self, before: ServerHello, now: ServerHello) -> bool:
        moved = len({(each.shard, each.offer and each.offer.stamp) for each in (before, now)}) > 1
        return moved or bool(self._client._manifest_difference(before.manifest, now.manifest))

    def _tcp_link(self, channel: Channel, hello: ServerHello) -> Link:
        if self._client._TCP_MODE == protocol.Mode.TCP_SPANS and not hello.offer:
            because = f", and {self.fallback_reason}" if self.fallback_reason else ""
            raise PeerError(f"this server sends weights over verbs only{because}")
        channel.send(bytes([self._client._TCP_MODE]))
        return TcpLink(channel, self._client._encode_request)

    def _verbs_link(self, channel: Channel, hello: ServerHello) -> Link:
        devices, offer = self._client._devices, hello.offer
        self.rails = pair_rails(devices, offer, named=bool(self._client._options.rails))
        self.possible_rails = count_possible_rails(devices, offer) if offer else len(self.rails)
        return VerbsLink(channel, self.rails, RemoteFiles(hello.spans, offer))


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
