"""The verbs handshake, which connects one queue pair for each rail over a TCP channel.

The server lists its rails in the manifest (`offer_rail`). The client pairs its devices with them
(`pair_rails`), and `connect_rails` and `serve_verbs` exchange queue pairs and memory keys. After
that the server's adapter does all the work. A Metrale Engine peer makes no offer, and uses mode 01.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv6Address
from itertools import accumulate

from slotwise.rdma import protocol
from slotwise.rdma.errors import LinkLost, NoVerbs, PeerError
from slotwise.rdma.protocol import Mode, Offer, RailOffer, VerbsClientParams, VerbsServerParams
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.verbs.devices import MTUS, Device, Port
from slotwise.rdma.transport.verbs.queue_pair import ABSENT, QueuePair

Regions = Sequence[tuple[int, int]]  # each memory region's base address and rkey
_METRALE_RAIL = RailOffer("::", MTUS[-1])
log = logging.getLogger("slotwise.rdma")


class RemoteFiles:
    """A server's regions are the `spans` of its files, in order, each cut every `piece_bytes`."""

    def __init__(self, spans: Sequence[range], offer: Offer | None) -> None:
        self.spans = spans
        self.offer = offer
        self.piece_bytes = (offer and offer.piece_bytes) or 1 << 64
        counts = (len(span[:: self.piece_bytes]) or 1 for span in spans)
        *self.first_regions, self._count = accumulate(counts, initial=0)

    def check(self, regions: Regions) -> None:
        if len(regions) != self._count:
            raise PeerError(f"a rail has {len(regions)} regions, and the manifest {self._count}")
        most = self.piece_bytes
        sizes = (min(most, span.stop - at) for span in self.spans for at in span[::most] or [0])
        if any(base + size > 1 << 64 for (base, _), size in zip(regions, sizes, strict=True)):
            raise PeerError("a region runs past the end of the server's address space")


def pair_rails(devices: Sequence[Device], offer: Offer | None, named: bool) -> list[Device | None]:
    """A device, or None, for each of the server's first rails.

    Devices that the user named pair in order. Others pair with the nearest rail, which finds the
    same subnet however the two hosts number their adapters.
    """
    if offer is None:  # a Metrale server refuses more rails than it has, and gives no count
        return list(devices if named else devices[:1])
    if not any(offer.rails):
        raise NoVerbs("the server has no working RDMA device")
    if named:
        paired = _pair_in_order(devices, offer)
    elif not (ports := _active_ports(devices)):
        return list(devices[:1])  # the handshake will say why it is down
    elif not (paired := _pair_by_distance(ports, offer)):
        rail = next(filter(None, offer.rails))
        reasons = (f"{each.name} {_why_unreachable(port, rail)}" for each, port in ports.items())
        raise NoVerbs("; ".join(reasons))
    return [paired.get(index) for index in range(max(paired) + 1)]


def count_possible_rails(devices: Sequence[Device], offer: Offer) -> int:
    """An upper bound on the rails that could pair if every device at both ends were up."""
    ports = _active_ports(devices)
    down = len(devices) - len(ports) + offer.rails.count(None)
    return min(len(devices), len(offer.rails), len(_pair_by_distance(ports, offer)) + down)


def connect_rails(
    channel: Channel, devices: Sequence[Device | None], files: RemoteFiles
) -> list[tuple[QueuePair, Regions]]:
    """A connected queue pair for each rail that both ends can use."""
    offer = files.offer
    rails = offer.rails[: len(devices)] if offer else [_METRALE_RAIL] * len(devices)
    if not any(rails):
        raise LinkLost("the server has no working RDMA device")
    mode = Mode.VERBS_IN_PIECES if offer else Mode.VERBS
    if any(device and rail and rail.lid for device, rail in zip(devices, rails, strict=False)):
        mode = Mode.VERBS_WITH_LIDS
    requests = b"".join(map(_rail_request, devices, rails)) if offer else b""
    channel.send(bytes([mode, len(rails)]) + requests)
    servers = protocol.read_rails(channel.read, VerbsServerParams.read, len(rails))
    for server in servers:
        files.check(server.layers)
    pairs: list[QueuePair | None] = [None] * len(rails)
    reasons = []
    with ExitStack() as on_failure:
        for index, (device, rail, server) in enumerate(zip(devices, rails, servers, strict=False)):
            if device and rail and server.qpn != ABSENT.qpn:
                try:
                    pairs[index] = pair = _connect_queue_pair(device, rail, server)
                    on_failure.callback(pair.close)
                except NoVerbs as error:
                    reasons.append(str(error))
        if not any(pairs):
            raise LinkLost("; ".join(reasons) or "the server's rails are down")
        reply = protocol.encode_rails([pair.params if pair else ABSENT for pair in pairs])
        if offer:
            reply += b"".join(protocol.LENGTH.pack(pair.mtu if pair else 0) for pair in pairs)
        if mode == Mode.VERBS_WITH_LIDS:
            reply += protocol.encode_lids([pair.port.lid if pair else 0 for pair in pairs])
        channel.send(reply)
        protocol.read_ack(channel.read)
        on_failure.pop_all()
    for reason in reasons:
        log.warning("%s; going on without that rail", reason)
    return [(pair, server.layers) for pair, server in zip(pairs, servers, strict=True) if pair]


def offer_rail(device: Device) -> RailOffer | None:
    try:
        port = device.port()
    except NoVerbs:
        return None
    best = sorted(port.gids, key=lambda gid: gid.rank(()))[: protocol.MAX_GIDS]
    gids = [gid.address for gid in best if gid.is_local == best[0].is_local]
    first, *others = (gid.packed.hex(":", 2) for gid in gids)
    priority, name = device.spec.priority(), device.name if port.lid else ""
    return RailOffer(first, port.mtu, tuple(others), *priority, port.lid, port.sm_lid, name)


def serve_verbs(
    channel: Channel, devices: Sequence[Device], regions: Mapping[Device, Regions], mode: int
) -> None:
    """Connects a queue pair for each rail, and keeps them until the client hangs up."""
    count = protocol.read_rail_count(channel.read)
    if count > len(devices):
        raise PeerError(f"it asked for {count} rails, and this server has {len(devices)}")
    requests = [(ABSENT.gid, 0, 0)] * count
    if mode != Mode.VERBS:
        requests = protocol.read_rail_requests(channel.read, count)
    with ExitStack() as opened:
        pairs = [
            _open_queue_pair(device, gid, opened, mode)
            for device, (gid, _, _) in zip(devices, requests, strict=False)
        ]
        ours = [pair.params if pair else ABSENT for pair in pairs]
        servers = [
            VerbsServerParams(params.qpn, params.psn, params.gid, regions[device])
            for params, device in zip(ours, devices, strict=False)
        ]
        channel.send(protocol.encode_rails(servers))
        clients = protocol.read_rails(channel.read, VerbsClientParams.read, count)
        mtus, lids = [MTUS[-1]] * count, [0] * count
        if mode != Mode.VERBS:
            mtus = [mtu for (mtu,) in protocol.LENGTH.iter_unpack(channel.read(4 * count))]
        if mode == Mode.VERBS_WITH_LIDS:
            lids = protocol.read_lids(channel.read, count)
        for index, pair in enumerate(pairs):
            if pair and clients[index] != ABSENT:
                # The records travel in this end's packets, so its priority is the one that counts.
                priority = pair.device.spec.priority(*requests[index][1:])
                with _rail_may_fail(mode):
                    pair.connect(clients[index], mtus[index], lids[index], priority, readable=True)
        channel.send(protocol.OK)
        channel.end_handshake()
        discarded = memoryview(bytearray(256))
        while True:
            channel.receive(discarded)


def _open_queue_pair(device: Device, peer: bytes, opened: ExitStack, mode: int) -> QueuePair | None:
    with _rail_may_fail(mode):
        if mode == Mode.VERBS_IN_PIECES and device.port().lid:
            return None  # the client will send no LID
        pair = QueuePair(device, depth=1, peers=[IPv6Address(peer)] if any(peer) else [])
        opened.callback(pair.close)
        return pair
    return None


@contextmanager
def _rail_may_fail(mode: int) -> Iterator[None]:
    """Our own clients go on with the rails that work; a Metrale client needs them all."""
    try:
        yield
    except NoVerbs as error:
        if mode == Mode.VERBS:
            raise
        log.warning("%s; going on without that rail", error)


def _rail_request(device: Device | None, rail: RailOffer | None) -> bytes:
    """Tells the server our GID, so that it can answer from the same subnet."""
    if device and rail:
        with suppress(NoVerbs):
            gid = device.port().gid(_offered_gids(rail))
            priority = device.spec.priority(rail.traffic_class, rail.service_level)
            return protocol.RAIL_REQUEST.pack(gid.address.packed, *priority)
    return bytes(protocol.RAIL_REQUEST.size)


def _connect_queue_pair(device: Device, rail: RailOffer, server: VerbsServerParams) -> QueuePair:
    priority = device.spec.priority(rail.traffic_class, rail.service_level)
    pair = QueuePair(device, peers=[IPv6Address(server.gid)])
    try:
        pair.connect(server, rail.mtu, rail.lid, priority, readable=False)
    except BaseException:
        pair.close()
        raise
    return pair


def _pair_in_order(devices: Sequence[Device], offer: Offer) -> dict[int, Device]:
    """Each device takes the first free rail that is not of the other link layer."""
    if len(devices) > len(offer.rails):
        raise NoVerbs(f"{len(devices)} rails were named; the server has {len(offer.rails)}")
    paired: dict[int, Device] = {}
    for device in devices:
        port = device.first_port
        for index, rail in enumerate(offer.rails):
            if index not in paired and (not rail or bool(rail.lid) == bool(port.lid)):
                paired[index] = device
                break
        else:
            raise NoVerbs(f"the server has no {port.link_layer} rail for {device.name}")
    return paired


def _pair_by_distance(ports: dict[Device, Port], offer: Offer) -> dict[int, Device]:
    candidates = [
        (_distance(device, port, rail), index, device)
        for index, rail in enumerate(offer.rails)
        for device, port in ports.items()
        if rail and not _why_unreachable(port, rail)
    ]
    paired: dict[int, Device] = {}
    for _, index, device in sorted(candidates, key=lambda each: each[0]):
        if index not in paired and device not in paired.values():
            paired[index] = device
    return paired


def _distance(device: Device, port: Port, rail: RailOffer) -> tuple[int, ...]:
    if port.lid:
        # Separate fabrics often keep the default subnet prefix, and hosts are often cabled alike.
        return port.sm_lid != rail.sm_lid, device.name != rail.device
    gids = _offered_gids(rail)
    return port.gid(gids).rank(gids)


def _why_unreachable(port: Port, rail: RailOffer) -> str | None:
    return port.why_unreachable(_offered_gids(rail)[0], rail.lid)


def _active_ports(devices: Sequence[Device]) -> dict[Device, Port]:
    """The port of each device that is up."""
    ports = {}
    for device in devices:
        with suppress(NoVerbs):
            ports[device] = device.port()
    return ports


def _offered_gids(rail: RailOffer) -> list[IPv6Address]:
    try:
        return [IPv6Address(gid) for gid in (rail.gid, *rail.other_gids)]
    except ValueError as error:
        raise PeerError(f"the manifest offers a rail whose address is not a GID: {error}") from None
