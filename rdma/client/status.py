"""Asks a server of either kind how it is."""

import ssl
from contextlib import closing

from slotwise.rdma import protocol
from slotwise.rdma.errors import HungUp, PeerError
from slotwise.rdma.status import Status, decode_status, store_status
from slotwise.rdma.store.shards import Holding
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline


def ask_status(address: Address, deadline: Deadline, tls: ssl.SSLContext | None) -> Status:
    """Of an expert server that gives no status, this is as much as its manifest shows."""
    heard = False

    def read(count: int) -> bytes:
        nonlocal heard
        data, heard = channel.read(count), True
        return data

    with closing(Channel.dial(address, deadline, tls)) as channel:
        try:
            channel.send(protocol.STATUS_REQUEST)
            # An expert server has sent its manifest, or its refusal, before it hears the request.
            status = decode_status(_read_frame(read)) or decode_status(_read_frame(read))
        except HungUp:
            if not heard:
                raise PeerError(
                    "it hung up: it does not admit this host, or differs in its use of TLS, "
                    "or is Metrale's or an older server that gives no status"
                ) from None
            status = None
    return status or _status_from_manifest(address, deadline, tls)


def _status_from_manifest(
    address: Address, deadline: Deadline, tls: ssl.SSLContext | None
) -> Status:
    """On a new connection, since a server that resets the first may cut its manifest short."""
    with closing(Channel.dial(address, deadline, tls)) as channel:
        manifest = _read_frame(channel.read)
        status = store_status(Holding.decode(manifest))
        channel.send(
            bytes([protocol.Mode.TCP_RECORDS]) + protocol.RECORD_REQUEST.pack(*protocol.GOODBYE)
        )
    if offer := protocol.decode_offer(manifest):
        status.rails = {f"rail {index}": bool(rail) for index, rail in enumerate(offer.rails)}
    return status


def _read_frame(read: protocol.Reader) -> bytes:
    return protocol.read_frame(read, protocol.MAX_EXPERT_MANIFEST, "reply")
