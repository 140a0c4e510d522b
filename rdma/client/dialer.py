"""Connecting to one server: choosing a transport, and finding the same data there each time."""

import logging
import ssl
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from slotwise.rdma import protocol
from slotwise.rdma.errors import LinkLost, NoVerbs, PeerError, Refused
from slotwise.rdma.status import decode_refusal
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.link import VerbsLink
from slotwise.rdma.transport.verbs.rail_pairing import count_possible_rails, pair_rails

log = logging.getLogger("slotwise.rdma")
_first_to_fall_back: dict[str, object] = {}  # by reason, which a process gives once


class Greeting(NamedTuple):
    """What a server says of itself. An upstream server makes no offer."""

    manifest: Any
    offer: protocol.Offer | None
    shard: Shard = WHOLE

    @property
    def checksums(self) -> bytes:
        return self.offer.checksums if self.offer else b""

    @property
    def stamp(self) -> str | None:
        return self.offer.stamp if self.offer else None


class Tier(Protocol):
    """What differs between experts and weights."""

    def _greet(self, channel: Channel) -> Greeting:
        """Speak the tier's protocol up to the mode byte."""

    def _admit(self, name: str, greeting: Greeting) -> None:
        """Refuse a server that does not fit the others."""

    def _difference(self, ours: Any, theirs: Any) -> str | None:
        """How the manifests of two servers show that they are not of the same data."""

    def _spans(self, greeting: Greeting) -> list[range]:
        """The bytes of each region that this server has."""

    def _refusal(self, read: Read) -> str:
        """Why a server would refuse this read, which its own manifest allows."""

    def _damage(self, read: Read) -> str | None:
        """What is wrong with the bytes of a read that has landed."""

    def _tcp_link(
        self, channel: Channel, offer: protocol.Offer | None, why: str | None
    ) -> Link: ...


class Options(NamedTuple):
    may_fall_back: bool
    timeout: float
    tls: ssl.SSLContext | None
    devices: list[Device]  # shared by all of a client's servers; none means TCP
    named_devices: bool
    no_devices_reason: str | None


class Dialer:
    """The first link settles `transport`. `shard` is None until then."""

    def __init__(self, address: Address, tier: Tier, options: Options) -> None:
        self.name = str(address)
        self.transport = "verbs" if options.devices else "tcp"
        self.fallback_reason = options.no_devices_reason
        self.shard: Shard | None = None
        self.rails: list[Device | None] = []
        self.possible_rails = 0  # with those that are down, at either end
        self._address = address
        self._tier = tier
        self._options = options
        self._greeting: Greeting | None = None

    def dial(self, deadline: Deadline) -> Link:
        if self.shard is None:
            return self._first_link(deadline)
        try:
            return self._connect(deadline, self.transport, self.fallback_reason)
        except NoVerbs as fault:  # they worked before, and may again
            raise LinkLost(str(fault)) from None

    def inspect(self, reads: list[Read]) -> dict[Read, str | None]:
        """What is wrong with each of these reads, which have ended."""
        faults = {}
        for read in reads:
            refused, read.refused = read.refused, False
            faults[read] = self._tier._refusal(read) if refused else self._tier._damage(read)
        return faults

    def _first_link(self, deadline: Deadline) -> Link:
        self._greeting = None
        transport, reason = "verbs" if self._options.devices else "tcp", self.fallback_reason
        try:
            link = self._connect(deadline, transport, reason)
        except PeerError as fault:
            # Until a manifest has come, a network fault is not about verbs: TCP would meet it too.
            if not (self._options.may_fall_back and transport == "verbs" and self._greeting):
                raise
            transport, reason = "tcp", str(fault)
            deadline.renew(self._options.timeout)
            link = self._connect(deadline, transport, reason)
        if reason and _first_to_fall_back.setdefault(reason, mine := object()) is mine:
            log.warning("%s: using TCP, not verbs: %s", self.name, reason)
        self.transport, self.fallback_reason = transport, reason
        self.shard = self._greeting and self._greeting.shard
        return link

    def _connect(self, deadline: Deadline, transport: str, why: str | None) -> Link:
        channel = Channel.dial(self._address, deadline, self._options.tls)
        try:
            greeting = self._tier._greet(channel)
            if self._greeting is None:
                self._tier._admit(self.name, greeting)
                self._greeting = greeting
            elif self._has_changed(self._greeting, greeting):
                raise PeerError("the server's files have changed since this client connected")
            if transport == "tcp":
                return self._tier._tcp_link(channel, greeting.offer, why)
            return self._verbs_link(channel, greeting, deadline)
        except BaseException:
            channel.close()
            raise

    def _has_changed(self, before: Greeting, now: Greeting) -> bool:
        moved = (before.shard, before.stamp) != (now.shard, now.stamp)
        return moved or bool(self._tier._difference(before.manifest, now.manifest))

    def _verbs_link(self, channel: Channel, greeting: Greeting, deadline: Deadline) -> Link:
        devices, offer = self._options.devices, greeting.offer
        self.rails = pair_rails(devices, offer, self._options.named_devices)
        self.possible_rails = count_possible_rails(devices, offer) if offer else len(self.rails)
        return VerbsLink(channel, self.rails, offer, self._tier._spans(greeting), deadline)


def read_manifest(channel: Channel, limit: int, doubt: str, request: bytes = b"") -> bytes:
    """Raises `Refused` if the server says why it sends none; `doubt` is for when it does not."""
    try:
        if request:
            channel.send(request)
        body = protocol.read_frame(channel.read, limit, "manifest")
    except LinkLost as fault:
        tls = " Does it want TLS?" if channel.plain else ""
        raise LinkLost(f"no manifest came ({fault}): {doubt}{tls}") from None
    if (reason := decode_refusal(body)) is None:
        return body
    with suppress(LinkLost):
        channel.send(protocol.REFUSED)  # which tells a client from a health probe
        channel.read(1)  # the server hangs up once it has counted the refusal
    raise Refused(f"refused: {reason}")
