"""What both servers do: export files, listen, and answer over either transport."""

import os
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self, TypedDict

from slotwise.rdma import protocol
from slotwise.rdma.errors import HungUp, LinkLost, NotServed, NoVerbs, PeerError, Refused
from slotwise.rdma.server.exports import Export
from slotwise.rdma.server.listener import Listener
from slotwise.rdma.status import Status, encode_refusal, encode_status
from slotwise.rdma.store.open_files import make_room_for_files
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.verbs.devices import Device, open_devices, piece_bytes
from slotwise.rdma.transport.verbs.rail_spec import RailSpec, check_priority, parse_rails
from slotwise.rdma.transport.verbs.responder import offer_rail, serve_verbs

MAX_CONNECTIONS = 256
HANDSHAKE_TIMEOUT = 10.0
_SECONDS_TO_ANSWER_A_REFUSAL = 1.0


class ServerOptions(TypedDict, total=False):
    rails: Sequence[str] | None  # empty: every device that works; None: TCP only
    allow: Sequence[str]  # networks; empty admits all who can reach the address
    tls: ssl.SSLContext | None
    max_connections: int
    handshake_timeout: float
    traffic_class: int | None  # for each rail that names none; None: as each client asks
    service_level: int | None


class Served(NamedTuple):
    """One version of a store or a model, and what a client is told of it."""

    export: Export
    manifest: bytes
    stamp: str
    digest: str
    checksums: bytes


class Server(ABC):
    """Serves on background threads from construction until `close`.

    `rails` names the devices in use; if there are none, `no_verbs_reason` says why.
    """

    def __init__(
        self,
        listen: Address,
        *,
        rails: Sequence[str] | None = (),
        allow: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
        max_connections: int = MAX_CONNECTIONS,
        handshake_timeout: float = HANDSHAKE_TIMEOUT,
        traffic_class: int | None = None,
        service_level: int | None = None,
    ) -> None:
        check_priority(traffic_class, service_level)
        specs = parse_rails(rails or ())
        self._process = os.getpid()
        self._devices: list[Device] = []
        self._devices_lock = threading.Lock()  # pyverbs crashes on a device that is closed
        self.no_verbs_reason: str | None = "verbs were not asked for" if rails is None else None
        self._listener = Listener(listen, allow, tls, max_connections, handshake_timeout)
        self._counters = self._listener.counters
        self.address = str(self._listener.address)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._load()
            mappings = sum(len(export.paths) for export in self._exports())
            make_room_for_files(0, mappings + self._listener.capacity)
            if rails is not None:
                self._register(specs)
            for device in self._devices:
                device.spec = device.spec.or_else(traffic_class, service_level)
            self.rails = [device.name for device in self._devices]
            self._listener.start(self._serve)
            on_failure.pop_all()

    def status(self) -> Status:
        """What `slotwise status` shows."""
        status = self._counters.added_to(self._holdings())
        with self._devices_lock:
            status.rails = {device.name: bool(offer_rail(device)) for device in self._devices}
        status.no_verbs_reason = self.no_verbs_reason
        return status

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child shares the sockets and the devices
            return
        self._listener.close()
        self._close_devices()
        for export in self._exports():
            export.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _load(self) -> None:
        """Slow reading, done once the options have passed and before any client is heard."""

    @abstractmethod
    def _exports(self) -> list[Export]:
        """Those that new clients get."""

    @abstractmethod
    def _holdings(self) -> Status: ...

    @abstractmethod
    def _read_name(self, channel: Channel) -> str | None:
        """What the client wants: empty where it has no choice, and None for the status."""

    @abstractmethod
    def _choose(self, channel: Channel, name: str) -> Served:
        """Retains the export, or raises `NotServed`."""

    @abstractmethod
    def _serve_tcp(self, channel: Channel, mode: int, export: Export) -> None: ...

    def _register(self, specs: Sequence[RailSpec]) -> None:
        try:
            self._devices = open_devices(specs)
            needed = len(self._devices) * sum(
                len(s) for export in self._exports() for s in export.spans
            )
            for export in self._exports():
                export.register(self._devices, needed)
        except (NoVerbs, OSError) as fault:
            if specs:
                raise
            self._close_devices()
            for export in self._exports():
                export.unmap()
            self.no_verbs_reason = str(fault)

    def _serve(self, channel: Channel, deadline: Deadline) -> None:
        with ExitStack() as held:
            try:
                request = self._greet(channel, deadline, held)
            except HungUp:  # before it asked for any bytes, as a health probe does
                return
            if request:
                self._answer(channel, *request)
                return
        with suppress(HungUp):
            channel.send(encode_status(self.status()))

    def _greet(
        self, channel: Channel, deadline: Deadline, held: ExitStack
    ) -> tuple[Export, int] | None:
        """A client's files and mode, or None if the caller wants only the status."""
        if (name := self._read_name(channel)) is None:
            return None
        try:
            held.enter_context(self._counters.place())
            served = self._choose(channel, name)
        except (Refused, NotServed) as refusal:
            held.close()
            try:
                channel.send(encode_refusal(str(refusal)))
                # An expert server speaks first, and learns only now who called. A probe hangs up,
                # our client answers, and any other waits for the rest of the refusal's frame.
                deadline.renew(_SECONDS_TO_ANSWER_A_REFUSAL)
                if not name and protocol.read_mode(channel.read) is None:
                    return None
            except LinkLost as fault:
                if isinstance(fault, HungUp) and not name:
                    raise
            raise
        held.callback(served.export.release)
        self._send_manifest(channel, served)
        mode = protocol.read_mode(channel.read)
        return None if mode is None else (served.export, mode)

    def _answer(self, channel: Channel, export: Export, mode: int) -> None:
        if mode in (
            protocol.Mode.VERBS,
            protocol.Mode.VERBS_IN_PIECES,
            protocol.Mode.VERBS_WITH_LIDS,
        ):
            if not self._devices:
                raise PeerError(f"it asked for verbs, but {self.no_verbs_reason}")
            if mode == protocol.Mode.VERBS and not export.one_region_a_file:
                raise PeerError("it cannot read files that are registered in pieces")
            with self._counters.client("verbs"):
                serve_verbs(channel, self._devices, export.regions, mode)
        else:
            with self._counters.client("tcp"):
                self._serve_tcp(channel, mode, export)

    def _refuse_read(self, channel: Channel, what: str) -> None:
        self._counters.error("refused_read", f"refused a read of {what}")
        channel.send(protocol.REFUSED)

    def _send_manifest(self, channel: Channel, served: Served) -> None:
        rails = [offer_rail(device) for device in self._devices]
        pieces = piece_bytes(self._devices) if rails else None
        offer = protocol.Offer(rails, served.stamp, served.digest, pieces, served.checksums)
        channel.send(*protocol.encode_manifest(served.manifest, offer))

    def _close_devices(self) -> None:
        with self._devices_lock:
            while self._devices:
                self._devices.pop().close()
