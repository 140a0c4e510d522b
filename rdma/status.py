"""A server's status and its refusals: their messages, and the call that asks for the status."""

import ssl
from contextlib import closing
from typing import Annotated, Literal

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.errors import HungUp, PeerError
from slotwise.rdma.store.shards import ShardManifest
from slotwise.rdma.store.weight_manifest import Count
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline

_MAX_TEXT_LENGTH = 2000
_MAX_LISTED_NAMES = 20


class Model(msgspec.Struct, frozen=True):
    """`bytes` counts only what this server holds. An NVFP4 store does not name its model."""

    name: str
    revision: str | None
    bytes: Count


class Status(msgspec.Struct, kw_only=True):
    """A field is None if the server cannot know it, or does not report it."""

    kind: Literal["experts", "weights"]
    models: list[Model]
    shard: str | None = None
    experts: tuple[int, int] | None = None  # the start and stop of the shard's expert ids
    skipped: list[str] = []  # a reason for each folder that cannot be served
    damage: list[str] = []  # what has happened to a store's files since the start
    rails: dict[str, bool] | None = None  # whether each is up
    no_verbs_reason: str | None = None
    uptime_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    clients: dict[str, int] | None = None  # by transport
    max_connections: int | None = None
    full: bool = False
    # A one-sided READ never reaches the server's process, so there is no count for verbs.
    tcp_bytes_served: Count | None = None
    errors: dict[str, int] | None = None  # by kind
    last_error: str | None = None


class _Notice(msgspec.Struct, omit_defaults=True):
    """Sent instead of a manifest. It has none of a manifest's keys, so no client misreads it."""

    slotwise_status: Status | None = None
    slotwise_refusal: str | None = None


def store_status(held: ShardManifest) -> Status:
    manifest, experts = held.manifest, held.experts
    size = manifest.num_moe_layers * len(experts) * manifest.record_stride
    model = Model(manifest.model or "NVFP4 store", manifest.revision, size)
    span = experts.start, experts.stop
    return Status(kind="experts", models=[model], shard=str(held.shard), experts=span)


def encode_status(status: Status) -> bytes:
    body = msgspec.json.encode(_Notice(slotwise_status=status))
    return protocol.LENGTH.pack(len(body)) + body


def encode_refusal(reason: str) -> bytes:
    """The frame is one byte short, so a client that knows no refusals sees a lost connection."""
    body = msgspec.json.encode(_Notice(slotwise_refusal=printable(reason)))
    return protocol.LENGTH.pack(len(body) + 1) + body


def decode_refusal(body: bytes) -> str | None:
    reason = _decode(body).slotwise_refusal
    return None if reason is None else printable(reason)


def ask_status(address: Address, deadline: Deadline, tls: ssl.SSLContext | None) -> Status:
    """Asks a server of either kind. For an expert server that gives none, uses its manifest."""
    answered = False

    def read(count: int) -> bytes:
        nonlocal answered
        data, answered = channel.read(count), True
        return data

    with closing(Channel.dial(address, deadline, tls)) as channel:
        try:
            channel.send(protocol.STATUS_REQUEST)
            # An expert server has sent its manifest, or its refusal, before it reads the request.
            for _ in range(2):
                if status := _decode(_read_frame(read)).slotwise_status:
                    return status
        except HungUp:
            if not answered:
                raise PeerError(
                    "it hung up: it does not admit this host, or differs in its use of TLS, "
                    "or is Metrale's or an older server that gives no status"
                ) from None
    # This needs a new connection: a server that reset the first may have truncated its manifest.
    with closing(Channel.dial(address, deadline, tls)) as channel:
        manifest = _read_frame(channel.read)
        status = store_status(ShardManifest.decode(manifest))
        goodbye = protocol.RECORD_REQUEST.pack(*protocol.GOODBYE)
        channel.send(bytes([protocol.Mode.TCP_RECORDS]) + goodbye)
    if offer := protocol.decode_offer(manifest):
        status.rails = {f"rail {index}": bool(rail) for index, rail in enumerate(offer.rails)}
    return status


def printable(text: str) -> str:
    r"""Escapes control characters, which a peer or a file's name could use to drive a terminal.

    >>> print(printable("caf\xe9\n\x1b[2J"))
    café\n\x1b[2J
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_TEXT_LENGTH])


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return printable(", ".join(names[:_MAX_LISTED_NAMES]) or "nothing") + more


def _read_frame(read: protocol.Reader) -> bytes:
    return protocol.read_frame(read, protocol.MAX_EXPERT_MANIFEST, "reply")


def _decode(body: bytes) -> _Notice:
    """A manifest may be long, so a notice is recognised by its first bytes, without parsing."""
    return protocol.decode_json(body, _Notice) if body.startswith(b'{"slotwise_') else _Notice()
