"""Which local device talks to which of the server's rails."""

from collections.abc import Sequence
from contextlib import suppress

from slotwise.rdma import protocol
from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.transport.verbs.devices import Device, Port
from slotwise.rdma.transport.verbs.gids import offered_gids


def pair_rails(
    devices: Sequence[Device], offer: protocol.Offer | None, named: bool
) -> list[Device | None]:
    """A device, or None, for each of the server's first rails.

    Devices that the user named pair in order. Others pair with the nearest rail, which finds the
    same subnet however the two hosts number their adapters.
    """
    if offer is None:  # an upstream server refuses more rails than it has, and names no number
        return list(devices if named else devices[:1])
    if not any(offer.rails):
        raise NoVerbs("the server has no working RDMA device")
    if not offer.piece_bytes:
        raise NoVerbs("the server offers no verbs mode that this client speaks: upgrade it")
    if named:
        paired = _in_order(devices, offer)
    elif not (ports := _ports(devices)):
        return list(devices[:1])  # the handshake will say why it is down
    elif not (paired := _by_distance(ports, offer)):
        rail = next(filter(None, offer.rails))
        reasons = (f"{each.name} {_why_unreachable(port, rail)}" for each, port in ports.items())
        raise NoVerbs("; ".join(reasons))
    return [paired.get(place) for place in range(max(paired) + 1)]


def count_possible_rails(devices: Sequence[Device], offer: protocol.Offer) -> int:
    """At most how many could pair, once what is down at either end is back."""
    ports = _ports(devices)
    down = len(devices) - len(ports) + offer.rails.count(None)
    return min(len(devices), len(offer.rails), len(_by_distance(ports, offer)) + down)


def _in_order(devices: Sequence[Device], offer: protocol.Offer) -> dict[int, Device]:
    """Each device takes the first free rail that is not of the other link layer."""
    if len(devices) > len(offer.rails):
        raise NoVerbs(f"{len(devices)} rails were named; the server has {len(offer.rails)}")
    paired: dict[int, Device] = {}
    for device in devices:
        port = device.first_port
        for place, rail in enumerate(offer.rails):
            if place not in paired and (not rail or bool(rail.lid) == bool(port.lid)):
                paired[place] = device
                break
        else:
            raise NoVerbs(f"the server has no {port.link_layer} rail for {device.name}")
    return paired


def _by_distance(ports: dict[Device, Port], offer: protocol.Offer) -> dict[int, Device]:
    candidates = [
        (_distance(device, port, rail), place, device)
        for place, rail in enumerate(offer.rails)
        for device, port in ports.items()
        if rail and not _why_unreachable(port, rail)
    ]
    paired: dict[int, Device] = {}
    for _, place, device in sorted(candidates, key=lambda each: each[0]):
        if place not in paired and device not in paired.values():
            paired[place] = device
    return paired


def _distance(device: Device, port: Port, rail: protocol.RailOffer) -> tuple[int, ...]:
    if port.lid:
        # Separate fabrics often keep the default subnet prefix, and hosts are often cabled alike.
        return port.sm_lid != rail.sm_lid, device.name != rail.device
    gids = offered_gids(rail)
    return port.gid(gids).rank(gids)


def _why_unreachable(port: Port, rail: protocol.RailOffer) -> str | None:
    return port.why_unreachable(offered_gids(rail)[0], rail.lid)


def _ports(devices: Sequence[Device]) -> dict[Device, Port]:
    """Those that are up."""
    ports = {}
    for device in devices:
        with suppress(NoVerbs):
            ports[device] = device.port()
    return ports
