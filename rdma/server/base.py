"""What both servers do: export files, listen, and answer over either transport."""

import os
import ssl
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from slotwise.rdma.errors import NoVerbs, PeerError
from slotwise.rdma.formats import wire
from slotwise.rdma.server.exports import Export, make_room_for_files
from slotwise.rdma.server.listener import Listener
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.verbs.devices import Device, open_devices, piece_bytes
from slotwise.rdma.transport.verbs.rail_spec import RailSpec, check_priority, parse_rails
from slotwise.rdma.transport.verbs.responder import offer_rail, serve_verbs

MAX_CONNECTIONS = 256
HANDSHAKE_TIMEOUT = 10.0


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
        files: Sequence[Sequence[Path]],
        span: range | None = None,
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
        self._exports: list[Export] = []
        self.no_verbs_reason: str | None = "verbs were not asked for" if rails is None else None
        self._listener = Listener(listen, allow, tls, max_connections, handshake_timeout)
        self.address = str(self._listener.address)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            count = sum(map(len, files))  # and as many again for the mappings of verbs
            make_room_for_files(count, wanted=2 * count + int(min(max_connections, 1 << 20)))
            self._exports.extend(Export(paths, span) for paths in files)
            self._check_files()
            if rails is not None:
                self._register(specs)
            for device in self._devices:
                device.spec = device.spec.or_else(traffic_class, service_level)
            self.rails = [device.name for device in self._devices]
            self._listener.start(self._serve)
            on_failure.pop_all()

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child shares the sockets and the devices
            return
        self._listener.close()
        self._close_devices()
        for export in self._exports:
            export.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _check_files(self) -> None:
        """Slow reading, done once the options have passed and before any client is heard."""

    @abstractmethod
    def _choose(self, channel: Channel) -> Served:
        """Hear what the client wants, and retain its export."""

    @abstractmethod
    def _serve_tcp(self, channel: Channel, mode: int, export: Export) -> None: ...

    def _register(self, specs: Sequence[RailSpec]) -> None:
        try:
            self._devices = open_devices(specs)
            needed = len(self._devices) * sum(
                len(s) for export in self._exports for s in export.spans
            )
            for export in self._exports:
                export.register(self._devices, needed)
        except (NoVerbs, OSError) as fault:
            if specs:
                raise
            self._close_devices()
            for export in self._exports:
                export.unmap()
            self.no_verbs_reason = str(fault)

    def _serve(self, channel: Channel) -> None:
        served = self._choose(channel)
        try:
            self._send_manifest(channel, served)
            self._answer(channel, served.export)
        finally:
            served.export.release()

    def _answer(self, channel: Channel, export: Export) -> None:
        mode = channel.read(1)[0]
        if mode in (wire.Mode.VERBS, wire.Mode.VERBS_IN_PIECES, wire.Mode.VERBS_WITH_LIDS):
            if not self._devices:
                raise PeerError(f"it asked for verbs, but {self.no_verbs_reason}")
            if mode == wire.Mode.VERBS and not export.one_region_a_file:
                raise PeerError("it cannot read files that are registered in pieces")
            serve_verbs(channel, self._devices, export.regions, mode)
        else:
            self._serve_tcp(channel, mode, export)

    def _send_manifest(self, channel: Channel, served: Served) -> None:
        rails = [offer_rail(device) for device in self._devices]
        pieces = piece_bytes(self._devices) if rails else None
        offer = wire.Offer(rails, served.stamp, served.digest, pieces, served.checksums)
        channel.send(*wire.encode_manifest(served.manifest, offer))

    def _close_devices(self) -> None:
        while self._devices:
            self._devices.pop().close()
