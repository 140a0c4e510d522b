"""What both servers share: exporting files, and the handshake that leads to either transport."""

import os
import ssl
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self, TypedDict

from slotwise.rdma import protocol
from slotwise.rdma.errors import HungUp, LinkLost, NotServed, NoVerbs, PeerError, Refused
from slotwise.rdma.protocol import Mode
from slotwise.rdma.server.exports import Export
from slotwise.rdma.server.listener import Listener
from slotwise.rdma.status import Status, encode_refusal, encode_status
from slotwise.rdma.store.expert_store import make_room_for_files
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.verbs import devices
from slotwise.rdma.transport.verbs.handshake import offer_rail, serve_verbs

_REFUSAL_ACK_SECONDS = 1.0


class ServerOptions(TypedDict, total=False):
    rails: Sequence[str] | None  # empty: every device that works; None: TCP only
    allow: Sequence[str]  # networks; empty admits all who can reach the address
    tls: ssl.SSLContext | None
    max_connections: int
    handshake_timeout: float
    traffic_class: int | None  # for each rail that names none; None: as each client asks
    service_level: int | None


class Served(NamedTuple):
    """One version of a store or a model, and what its clients are told about it."""

    export: Export
    manifest: bytes
    stamp: str
    digest: str
    checksums: bytes


class Server(ABC):
    """Serves on background threads from construction until `close`.

    `rails` names the devices in use; if there are none, `no_verbs_reason` says why.
    """

    _TCP_MODE: Mode

    def __init__(
        self,
        listen: Address,
        *,
        rails: Sequence[str] | None = (),
        allow: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
        max_connections: int = 256,
        handshake_timeout: float = 10.0,
        traffic_class: int | None = None,
        service_level: int | None = None,
    ) -> None:
        devices.check_priority(traffic_class, service_level)
        specs = devices.parse_rails(rails or ())
        self._process = os.getpid()
        self._devices = devices.Devices()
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
                device.spec = device.spec.with_defaults(traffic_class, service_level)
            self.rails = [device.name for device in self._devices]
            self._listener.start(self._serve)
            on_failure.pop_all()

    def status(self) -> Status:
        """What `slotwise status` shows."""
        self._counters.add_to(status := self._describe())
        with self._devices.lock:
            status.rails = {device.name: bool(offer_rail(device)) for device in self._devices}
        status.no_verbs_reason = self.no_verbs_reason
        return status

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child shares the sockets and the devices
            return
        self._listener.close()
        self._devices.close()
        for export in self._exports():
            export.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _load(self) -> None:
        """Does the slow reading, after the options are checked and before any client is served."""

    @abstractmethod
    def _exports(self) -> list[Export]:
        """The exports that new clients get."""

    @abstractmethod
    def _describe(self) -> Status:
        """The part of the status that says what this server holds."""

    @abstractmethod
    def _acquire(self, channel: Channel, name: str) -> Served:
        """Returns that model with its export retained, or raises `NotServed`."""

    @abstractmethod
    def _serve_tcp(self, channel: Channel, export: Export) -> None:
        """Answers read requests until the client leaves."""

    def _register(self, specs: Sequence[devices.RailSpec]) -> None:
        try:
            self._devices = devices.open_devices(specs)
            needed = len(self._devices) * sum(export.size for export in self._exports())
            for export in self._exports():
                export.register(self._devices, needed)
        except (NoVerbs, OSError) as error:
            if specs:
                raise
            self._devices.close()
            for export in self._exports():
                export.unmap()
            self.no_verbs_reason = str(error)

    def _serve(self, channel: Channel) -> None:
        with ExitStack() as held:
            try:
                request = self._handshake(channel, held)
            except HungUp:  # it left before asking for any bytes, as a health probe does
                return
            if request:
                self._serve_reads(channel, *request)
                return
        with suppress(HungUp):
            channel.send(encode_status(self.status()))

    def _handshake(self, channel: Channel, held: ExitStack) -> tuple[Export, int] | None:
        """Sends the manifest, and returns the client's files and mode, or None for the status."""
        # Only a weight client speaks first, to name its model.
        name = protocol.read_model_request(channel.read) if self._TCP_MODE == Mode.TCP_SPANS else ""
        if name is None:
            return None
        try:
            held.enter_context(self._counters.admission())
            served = self._acquire(channel, name)
        except (Refused, NotServed) as refusal:
            held.close()
            try:
                channel.send(encode_refusal(str(refusal)))
                # An expert server speaks first, and learns only now who called. A probe hangs up,
                # our client answers, and any other waits for the rest of the refusal's frame.
                channel.deadline.renew(_REFUSAL_ACK_SECONDS)
                if not name and protocol.read_mode(channel.read) is None:
                    return None
            except LinkLost as error:
                if isinstance(error, HungUp) and not name:
                    raise
            raise
        held.callback(served.export.release)
        rails = [offer_rail(device) for device in self._devices]
        pieces = devices.piece_bytes(self._devices) if rails else None
        offer = protocol.Offer(rails, served.stamp, served.digest, pieces, served.checksums)
        channel.send(*protocol.encode_manifest(served.manifest, offer))
        mode = protocol.read_mode(channel.read)
        return None if mode is None else (served.export, mode)

    def _serve_reads(self, channel: Channel, export: Export, mode: int) -> None:
        if mode in (Mode.VERBS, Mode.VERBS_IN_PIECES, Mode.VERBS_WITH_LIDS):
            if not self._devices:
                raise PeerError(f"it asked for verbs, but {self.no_verbs_reason}")
            if mode == Mode.VERBS and not export.has_whole_file_regions:
                raise PeerError("it cannot read files that are registered in pieces")
            with self._counters.client("verbs"):
                serve_verbs(channel, self._devices, export.regions, mode)
        elif mode == self._TCP_MODE:
            with self._counters.client("tcp"):
                channel.end_handshake()
                self._serve_tcp(channel, export)
        else:
            raise PeerError(f"it asked for the unknown mode {mode}")

    def _refuse_read(self, channel: Channel, what: str) -> None:
        self._counters.error("refused_read", f"refused a read of {what}")
        channel.send(protocol.REFUSED)
