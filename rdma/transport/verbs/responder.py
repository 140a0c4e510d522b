"""The server's half of the verbs handshake. After it, the adapter does all the work."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ipaddress import IPv6Address

from slotwise.rdma import protocol
from slotwise.rdma.errors import NoVerbs, PeerError
from slotwise.rdma.protocol import Mode, VerbsClientParams, VerbsServerParams
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.queue_pair import ABSENT, QueuePair
from slotwise.rdma.transport.verbs.rail_spec import MTUS

Regions = Mapping[Device, Sequence[tuple[int, int]]]  # each one's base address and rkey
log = logging.getLogger("slotwise.rdma")


def offer_rail(device: Device) -> protocol.RailOffer | None:
    try:
        port = device.port()
    except NoVerbs:
        return None
    best = sorted(port.gids, key=lambda gid: gid.rank(()))[: protocol.MAX_GIDS]
    first, *others = (gid.address.packed.hex(":", 2) for gid in best if gid.ours == best[0].ours)
    priority, name = device.spec.priority(), device.name if port.lid else ""
    return protocol.RailOffer(
        first, port.mtu, tuple(others), *priority, port.lid, port.sm_lid, name
    )


def serve_verbs(channel: Channel, devices: Sequence[Device], regions: Regions, mode: int) -> None:
    """Connect one queue pair a rail, and keep them until the client hangs up."""
    count = protocol.read_rail_count(channel.read)
    if count > len(devices):
        raise PeerError(f"it asked for {count} rails, and this server has {len(devices)}")
    requests = [(ABSENT.gid, 0, 0)] * count
    if mode != Mode.VERBS:
        requests = protocol.read_rail_requests(channel.read, count)
    with ExitStack() as opened:
        pairs = [
            _open(device, gid, opened, mode)
            for device, (gid, _, _) in zip(devices, requests, strict=False)
        ]
        ours = [pair.params if pair else ABSENT for pair in pairs]
        channel.send(
            protocol.encode_rails(
                [
                    VerbsServerParams(params.qpn, params.psn, params.gid, regions[device])
                    for params, device in zip(ours, devices, strict=False)
                ]
            )
        )
        clients = protocol.read_rails(channel.read, VerbsClientParams.read, count)
        mtus, lids = [MTUS[-1]] * count, [0] * count
        if mode != Mode.VERBS:
            mtus = [mtu for (mtu,) in protocol.LENGTH.iter_unpack(channel.read(4 * count))]
        if mode == Mode.VERBS_WITH_LIDS:
            lids = protocol.read_lids(channel.read, count)
        for pair, client, mtu, lid, request in zip(
            pairs, clients, mtus, lids, requests, strict=True
        ):
            if pair and client != ABSENT:
                # The records travel in this end's packets, so its class is the one that counts.
                priority = pair.device.spec.priority(*request[1:])
                with _rail_may_fail(mode):
                    pair.connect(client, mtu, lid, readable=True, priority=priority)
        channel.send(protocol.OK)
        channel.end_handshake()
        discarded = memoryview(bytearray(256))
        while True:
            channel.receive(discarded)


def _open(device: Device, peer: bytes, opened: ExitStack, mode: int) -> QueuePair | None:
    with _rail_may_fail(mode):
        if mode == Mode.VERBS_IN_PIECES and device.port().lid:
            return None  # the client will send no LID
        pair = QueuePair(device, depth=1, peers=[IPv6Address(peer)] if any(peer) else [])
        opened.callback(pair.close)
        return pair
    return None


@contextmanager
def _rail_may_fail(mode: int) -> Iterator[None]:
    """Our own clients go on with the rails that work; an upstream client needs them all."""
    try:
        yield
    except NoVerbs as fault:
        if mode == Mode.VERBS:
            raise
        log.warning("%s; going on without that rail", fault)
