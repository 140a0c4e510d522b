"""Which local device talks to which of the server's rails."""

from collections.abc import Sequence
from contextlib import suppress

from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.formats import wire
from slotwise.rdma.transport.verbs.devices import Device, Port
from slotwise.rdma.transport.verbs.gids import offered_gids


def pair_rails(
    devices: Sequence[Device], offer: wire.Offer | None, named: bool
) -> list[Device | None]:
    """A device, or None, for each of the server's first rails.

    Devices that the user named pair by position. Others pair with the rail whose address is
    nearest, which finds the same subnet however the two hosts number their adapters.
    """
    if offer is None:  # an upstream server refuses more rails than it has, and names no number
        return list(devices if named else devices[:1])
    if not any(offer.rails):
        raise NoVerbs("the server has no working RDMA device")
    if not offer.piece_bytes:
        raise NoVerbs("the server offers no verbs mode that this client speaks: upgrade it")
    if named:
        if len(devices) > len(offer.rails):
            raise NoVerbs(f"{len(devices)} rails were named; the server has {len(offer.rails)}")
        return list(devices)
    ports: dict[int, Port] = {}
    for index, device in enumerate(devices):
        with suppress(NoVerbs):
            ports[index] = device.port()
    if not ports:
        return list(devices[:1])  # the handshake will say why it is down
    offered = {place: offered_gids(rail) for place, rail in enumerate(offer.rails) if rail}
    distances = sorted(
        (port.gid(gids).rank(gids), place, index)
        for place, gids in offered.items()
        for index, port in ports.items()
    )
    paired: dict[int, Device] = {}
    for _, place, index in distances:
        if place not in paired and devices[index] not in paired.values():
            paired[place] = devices[index]
    return [paired.get(place) for place in range(max(paired) + 1)]
