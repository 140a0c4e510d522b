"""Which of a port's addresses to use."""

import socket
from collections.abc import Sequence
from ipaddress import IPv6Address, IPv6Network
from typing import NamedTuple

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError

_IPV4_HOST_BITS, _IPV6_HOST_BITS = 8, 64  # of the usual subnets: a GID has no prefix length


class Gid(NamedTuple):
    number: int  # in the port's table
    address: IPv6Address
    ours: bool  # the table also lists the addresses of other containers on this adapter

    def rank(self, peers: Sequence[IPv6Address]) -> tuple[int, ...]:
        """The least is best for reaching one of `peers`, or with none, for reaching anyone."""
        return not self.ours, *min(
            _distance(self.address, peer) for peer in peers or [self.address]
        )


def _distance(ours: IPv6Address, theirs: IPv6Address) -> tuple[int, ...]:
    """Like with like; then routable, on one subnet, IPv4, and nearest, in that order."""
    link_local, ipv6 = kind = _kind(ours)
    differing = int(ours) ^ int(theirs)
    routed = differing >> (_IPV6_HOST_BITS if ipv6 else _IPV4_HOST_BITS) > 0
    return kind != _kind(theirs), link_local, routed, ipv6, differing


def _kind(address: IPv6Address) -> tuple[bool, bool]:
    return (address.ipv4_mapped or address).is_link_local, address.ipv4_mapped is None


def subnet_prefix(gid: IPv6Address) -> IPv6Network:
    return IPv6Network((gid, _IPV6_HOST_BITS), strict=False)


def in_our_namespace(address: IPv6Address, interface: int) -> bool:
    """Only then can a socket take it. Interface numbers cannot tell: namespaces reuse them."""
    ipv4 = address.ipv4_mapped
    try:
        with socket.socket(socket.AF_INET if ipv4 else socket.AF_INET6) as sock:
            sock.bind((str(ipv4), 0) if ipv4 else (str(address), 0, 0, interface))
    except OSError:
        return False
    return True


def offered_gids(rail: protocol.RailOffer) -> list[IPv6Address]:
    try:
        return [IPv6Address(gid) for gid in (rail.gid, *rail.other_gids)]
    except ValueError as fault:
        raise PeerError(f"the manifest offers a rail whose address is not a GID: {fault}") from None
