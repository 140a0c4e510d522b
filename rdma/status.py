"""What a server says of itself when it is asked, and to a client that it refuses."""

from typing import Annotated, Literal

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.store.manifest import PackedManifest
from slotwise.rdma.store.shards import Holding
from slotwise.rdma.store.weight_manifest import Count

_LONGEST_TEXT = 2000


class Model(msgspec.Struct, frozen=True):
    """`bytes` are those that this server holds. An NVFP4 store does not name its model."""

    name: str
    revision: str | None
    bytes: Count


class Status(msgspec.Struct, kw_only=True):
    """None stands for what the server cannot know, or does not tell."""

    kind: Literal["experts", "weights"]
    models: list[Model]
    shard: str | None = None
    experts: tuple[int, int] | None = None  # of each layer: the first, and the one past the last
    skipped: list[str] = []  # why each folder that cannot be served is not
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
    """Sent in a manifest's place. It has none of a manifest's keys, so no client misreads it."""

    slotwise_status: Status | None = None
    slotwise_refusal: str | None = None


def store_status(holding: Holding) -> Status:
    manifest, experts = holding.manifest, holding.experts
    size = manifest.num_moe_layers * len(experts) * manifest.layout.stride
    model = Model("NVFP4 store", None, size)
    if isinstance(manifest, PackedManifest):
        model = Model(manifest.model, manifest.revision, size)
    span = experts.start, experts.stop
    return Status(kind="experts", models=[model], shard=str(holding.shard), experts=span)


def encode_status(status: Status) -> bytes:
    body = msgspec.json.encode(_Notice(slotwise_status=status))
    return protocol.LENGTH.pack(len(body)) + body


def encode_refusal(reason: str) -> bytes:
    """The frame lacks a last byte. A client that knows no refusals sees only a lost link."""
    body = msgspec.json.encode(_Notice(slotwise_refusal=printable(reason)))
    return protocol.LENGTH.pack(len(body) + 1) + body


def decode_status(body: bytes) -> Status | None:
    return _decode(body).slotwise_status


def decode_refusal(body: bytes) -> str | None:
    reason = _decode(body).slotwise_refusal
    return None if reason is None else printable(reason)


def printable(text: str) -> str:
    r"""One line that a terminal shows as it is, whatever a peer or a file's name put in it.

    >>> print(printable("caf\xe9\n\x1b[2J"))
    café\n\x1b[2J
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_TEXT])


def _decode(body: bytes) -> _Notice:
    """A manifest may be long, so it is told by its start and not parsed once more."""
    return protocol.decode_json(body, _Notice) if body.startswith(b'{"slotwise_') else _Notice()
