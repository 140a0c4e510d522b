"""The client's half of the verbs handshake."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv6Address
from itertools import accumulate

from slotwise.rdma import protocol
from slotwise.rdma.errors import LinkLost, NoVerbs, PeerError
from slotwise.rdma.protocol import Mode, VerbsServerParams
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.gids import offered_gids
from slotwise.rdma.transport.verbs.queue_pair import ABSENT, QueuePair
from slotwise.rdma.transport.verbs.rail_spec import MTUS, Priority

Regions = Sequence[tuple[int, int]]  # each one's base address and rkey
_UPSTREAM_RAIL = protocol.RailOffer("::", MTUS[-1])
log = logging.getLogger("slotwise.rdma")


class RemoteFiles:
    """A server's regions are the `spans` of its files, in order, each cut every `piece_bytes`."""

    def __init__(self, spans: Sequence[range], offer: protocol.Offer | None) -> None:
        self.spans = spans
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


def shake_hands(
    channel: Channel,
    devices: Sequence[Device | None],
    offer: protocol.Offer | None,
    files: RemoteFiles,
) -> list[tuple[QueuePair, Regions]]:
    """A connected queue pair for each rail that both ends can use."""
    rails = offer.rails[: len(devices)] if offer else [_UPSTREAM_RAIL] * len(devices)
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
        for place, (device, rail, server) in enumerate(zip(devices, rails, servers, strict=False)):
            if device and rail and server.qpn != ABSENT.qpn:
                try:
                    pairs[place] = pair = _connect(device, rail, server)
                    on_failure.callback(pair.close)
                except NoVerbs as fault:
                    reasons.append(str(fault))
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


def _rail_request(device: Device | None, rail: protocol.RailOffer | None) -> bytes:
    """Tells the server our GID, so that it can answer from the same subnet."""
    if device and rail:
        with suppress(NoVerbs):
            gid = device.port().gid(offered_gids(rail))
            return protocol.RAIL_REQUEST.pack(gid.address.packed, *_priority(device, rail))
    return bytes(protocol.RAIL_REQUEST.size)


def _connect(device: Device, rail: protocol.RailOffer, server: VerbsServerParams) -> QueuePair:
    pair = QueuePair(device, peers=[IPv6Address(server.gid)])
    try:
        pair.connect(server, rail.mtu, rail.lid, readable=False, priority=_priority(device, rail))
    except BaseException:
        pair.close()
        raise
    return pair


def _priority(device: Device, rail: protocol.RailOffer) -> Priority:
    return device.spec.priority(rail.traffic_class, rail.service_level)
