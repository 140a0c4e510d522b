"""What both clients do: connect, choose a transport, and connect again to the same data."""

import logging
import math
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Generic, Self, TypeVar

from slotwise.rdma import wire
from slotwise.rdma.address import Address
from slotwise.rdma.channel import Channel, Deadline
from slotwise.rdma.devices import Device, RailSpec, open_devices, parse_rails
from slotwise.rdma.errors import NoVerbs, PeerError
from slotwise.rdma.link import Link, Read
from slotwise.rdma.memory import Memory
from slotwise.rdma.pump import Pump
from slotwise.rdma.rail_pairing import pair_rails
from slotwise.rdma.verbs_link import VerbsLink

Manifest = TypeVar("Manifest")
TRANSPORTS = ("auto", "verbs", "tcp")
log = logging.getLogger("slotwise.rdma")


class Client(ABC, Generic[Manifest]):
    """`transport` is "verbs" or "tcp"; `fallback_reason` says why "auto" did not get verbs."""

    manifest: Manifest

    def __init__(
        self,
        address: Address,
        transport: str,
        timeout: float,
        rails: Sequence[str],
        tls: ssl.SSLContext | None,
    ) -> None:
        if transport not in TRANSPORTS:
            raise ValueError(f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r}")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout}")
        self.address = str(address)
        self.transport = "tcp" if transport == "tcp" else "verbs"
        self.fallback_reason: str | None = None
        self._address = address
        self._tls = tls
        self._named_rails: list[RailSpec] = parse_rails(rails)
        self._devices: list[Device] = []
        self._devices_lock = threading.Lock()  # pyverbs crashes on a device that is closed
        self._rails: list[Device | None] = []
        self._served: tuple[Manifest, str | None] | None = None
        try:
            link = self._first_link(timeout, may_fall_back=transport == "auto")
        except PeerError as fault:
            raise PeerError(f"{address}: {fault}") from None
        self._pump = Pump(link, self._connect, self._close_devices, timeout, self.address)

    def close(self) -> None:
        """Fail unfinished reads and release the connection. Buffers keep their bytes."""
        self._pump.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _greet(self, channel: Channel) -> tuple[Manifest, wire.Offer | None]:
        """Speak the tier's protocol up to the mode byte."""

    @abstractmethod
    def _region_sizes(self) -> list[int]: ...

    @abstractmethod
    def _tcp_link(self, channel: Channel, offer: wire.Offer | None) -> Link: ...

    def _first_link(self, timeout: float, may_fall_back: bool) -> Link:
        if self.transport == "tcp":
            return self._connect(Deadline(timeout))
        try:
            self._devices = open_devices(self._named_rails)
            return self._connect(Deadline(timeout))
        except BaseException as fault:
            self._close_devices()
            # Until a manifest has come, a network fault is not about verbs: TCP would meet it too.
            about_verbs = isinstance(fault, NoVerbs if self._served is None else PeerError)
            if not (may_fall_back and about_verbs):
                raise
            self.transport, self.fallback_reason = "tcp", str(fault)
        link = self._connect(Deadline(timeout))
        log.warning("%s: using TCP, not verbs: %s", self.address, self.fallback_reason)
        return link

    def _connect(self, deadline: Deadline) -> Link:
        channel = Channel.dial(self._address, deadline, self._tls)
        try:
            manifest, offer = self._greet(channel)
            served = (manifest, offer.stamp if offer else None)
            if self._served is None:
                self._served, self.manifest = served, manifest
            elif served != self._served:
                raise PeerError("the server's files have changed since this client connected")
            if self.transport == "tcp":
                return self._tcp_link(channel, offer)
            # Paired once: memory is registered with these devices, and only with these.
            self._rails = self._rails or pair_rails(self._devices, offer, bool(self._named_rails))
            return VerbsLink(channel, self._rails, offer, self._region_sizes(), deadline)
        except BaseException:
            channel.close()
            raise

    def _register(self, buffer: object) -> Memory:
        with self._devices_lock:
            self._pump.check_running()
            return Memory(buffer, [device for device in self._rails if device])

    def _read_once(
        self,
        buffer: object,
        reads: Callable[[Memory], Iterable[Read]],
    ) -> None:
        """Fill a buffer that is registered for this transfer only."""
        memory = self._register(buffer)
        transfer = self._pump.submit(reads(memory))
        try:
            transfer.wait()
        finally:
            transfer.cancel()  # after Ctrl-C, what is in flight must land before the pages go
            with suppress(PeerError):
                transfer.wait()
            memory.close()

    def _close_devices(self) -> None:
        with self._devices_lock:
            self._rails = []
            while self._devices:
                self._devices.pop().close()
