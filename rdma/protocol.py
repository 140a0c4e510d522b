"""The wire protocol, as docs/formats.md specifies it. It extends Metrale Engine's.

Decoders take a `read(count)` function and check each length before they read that much.
"""

import io
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Self, TypeVar

import msgspec
from msgspec import Meta

from slotwise.rdma.errors import PeerError

T = TypeVar("T")
Reader = Callable[[int], bytes]

MAX_RAILS = 8
MAX_GIDS = 8  # offered for one rail
MAX_LID = 0xBFFF  # higher ones are multicast
MAX_REGIONS = 4096
MAX_TRAFFIC_CLASS, MAX_SERVICE_LEVEL = 255, 15
MAX_MODEL_NAME = 8192
MAX_EXPERT_MANIFEST = 16 << 20
MAX_WEIGHT_MANIFEST = 256 << 20
MAX_OFFER = 4096  # bytes that a manifest leaves for its server's offer, not counting checksums

OK, REFUSED = b"\x00", b"\x01"
LENGTH = struct.Struct("<I")
RECORD_REQUEST = struct.Struct("<II")  # layer, expert
SPAN_REQUEST = struct.Struct("<IQI")  # shard, offset, length
RAIL_REQUEST = struct.Struct("<16sBB")  # the client's GID, traffic class, service level
GOODBYE = (0xFFFFFFFF, 0xFFFFFFFF)
# Its first byte is not a mode, nor its first four a name's length, so both servers recognise it.
STATUS_REQUEST = b"\xff\xffSTATUS"
REFUSAL_START = b'{"slotwise_refusal":'
_QUEUE_PAIR = struct.Struct("<II16s")
_REGION = struct.Struct("<QI")
_LID = struct.Struct("<H")


class Mode(IntEnum):
    """The client's answer to a manifest. Values from 0x80 are sent only after an `Offer`."""

    TCP_RECORDS = 0
    VERBS = 1
    TCP_SPANS = 0x80
    VERBS_IN_PIECES = 0x82
    VERBS_WITH_LIDS = 0x83


class RailOffer(msgspec.Struct, frozen=True, omit_defaults=True):
    gid: str
    mtu: int
    other_gids: Annotated[tuple[str, ...], Meta(max_length=MAX_GIDS - 1)] = ()
    traffic_class: Annotated[int, Meta(ge=0, le=MAX_TRAFFIC_CLASS)] = 0
    service_level: Annotated[int, Meta(ge=0, le=MAX_SERVICE_LEVEL)] = 0
    # Only an InfiniBand rail has these. The last two help a client to tell fabrics apart.
    lid: Annotated[int, Meta(ge=0, le=MAX_LID)] = 0
    sm_lid: int = 0  # the subnet manager's
    device: str = ""


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a slotwise server adds to every manifest, under the key `slotwise`."""

    rails: list[RailOffer | None]  # None stands for a rail that is down
    stamp: str  # changes when files change in a way that the manifest would not show
    digest: str = ""  # a hash of samples of files that carry no checksums; equal for all copies
    piece_bytes: Annotated[int, Meta(ge=1)] | None = None  # the largest memory region
    checksums: bytes = b""  # for those files: a CRC-32 of each record, or each block of a tensor


class _ManifestWithOffer(msgspec.Struct):
    slotwise: Offer | None = None


@dataclass(frozen=True)
class VerbsClientParams:
    """One queue pair's address: its number, first sequence number and 16-byte GID."""

    qpn: int
    psn: int
    gid: bytes

    def __post_init__(self) -> None:
        if len(self.gid) != 16:
            raise ValueError(f"a GID has 16 bytes, not {len(self.gid)}")
        object.__setattr__(self, "gid", bytes(self.gid))

    def to_bytes(self) -> bytes:
        return _pack(_QUEUE_PAIR, self.qpn, self.psn, self.gid)

    @classmethod
    def read(cls, read: Reader) -> Self:
        return cls(*_QUEUE_PAIR.unpack(read(_QUEUE_PAIR.size)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return decode(cls.read, data)


@dataclass(frozen=True)
class VerbsServerParams(VerbsClientParams):
    """A server's queue pair, and one `(mr_base_addr, rkey)` for each MoE layer or shard."""

    layers: Sequence[tuple[int, int]]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layers", [(base, rkey) for base, rkey in self.layers])

    def to_bytes(self) -> bytes:
        if not 1 <= len(self.layers) <= MAX_REGIONS:
            raise ValueError(f"a rail has 1 to {MAX_REGIONS} regions, not {len(self.layers)}")
        regions = b"".join(_pack(_REGION, *layer) for layer in self.layers)
        return super().to_bytes() + LENGTH.pack(len(self.layers)) + regions

    @classmethod
    def read(cls, read: Reader) -> Self:
        qpn, psn, gid = _QUEUE_PAIR.unpack(read(_QUEUE_PAIR.size))
        count = _read_length(read, MAX_REGIONS, "region count")
        return cls(qpn, psn, gid, list(_REGION.iter_unpack(read(count * _REGION.size))))


def decode(decoder: Callable[[Reader], T], data: bytes) -> T:
    """Runs `decoder`, which must consume exactly `data`."""
    stream = io.BytesIO(data)

    def read(count: int) -> bytes:
        piece = stream.read(count)
        if len(piece) < count:
            raise PeerError(f"the message is truncated after {len(data)} bytes")
        return piece

    value = decoder(read)
    if extra := len(data) - stream.tell():
        raise PeerError(f"{extra} stray bytes follow the message")
    return value


def encode_rails(rails: Sequence[VerbsClientParams]) -> bytes:
    return bytes([len(rails)]) + b"".join(rail.to_bytes() for rail in rails)


def read_rail_count(read: Reader) -> int:
    count = read(1)[0]
    if not 1 <= count <= MAX_RAILS:
        raise PeerError(f"the rail count is {count}, outside 1 to {MAX_RAILS}")
    return count


def read_rails(read: Reader, read_one: Callable[[Reader], T], expected: int) -> list[T]:
    if (count := read_rail_count(read)) != expected:
        raise PeerError(f"the rail count is {count}, where {expected} was agreed")
    return [read_one(read) for _ in range(count)]


def read_rail_requests(read: Reader, count: int) -> list[tuple[bytes, int, int]]:
    requests = list(RAIL_REQUEST.iter_unpack(read(count * RAIL_REQUEST.size)))
    if (level := max(level for *_, level in requests)) > MAX_SERVICE_LEVEL:
        raise PeerError(f"the service level is {level}, over {MAX_SERVICE_LEVEL}")
    return requests


def encode_lids(lids: Sequence[int]) -> bytes:
    return b"".join(map(_LID.pack, lids))


def read_lids(read: Reader, count: int) -> list[int]:
    lids = [lid for (lid,) in _LID.iter_unpack(read(count * _LID.size))]
    if max(lids) > MAX_LID:
        raise PeerError(f"the LID {max(lids):#x} is not a unicast address")
    return lids


def read_ack(read: Reader) -> None:
    if (ack := read(1)) != OK:
        raise PeerError(f"the server refused the queue pairs with status {ack[0]}")


def read_frame(read: Reader, limit: int, what: str) -> bytes:
    """The body of a server's frame. A refusal's is one byte shorter than its length says."""
    length = _read_length(read, limit, f"{what}'s length")
    start = read(min(length - 1, len(REFUSAL_START)))
    return start + read(length - len(start) - (start == REFUSAL_START))


def encode_model_request(name: str) -> bytes:
    body = name.encode()
    if not 1 <= len(body) <= MAX_MODEL_NAME:
        raise ValueError(f"a model's name has 1 to {MAX_MODEL_NAME} bytes, not {len(body)}")
    return LENGTH.pack(len(body)) + body


def read_model_request(read: Reader) -> str | None:
    """Returns None if the client asks for the status instead."""
    if _asks_for_status(start := read(LENGTH.size), read):
        return None
    length = _read_length(io.BytesIO(start).read, MAX_MODEL_NAME, "model name's length")
    try:
        return read(length).decode()
    except UnicodeDecodeError:
        raise PeerError("the model name is not UTF-8") from None


def read_mode(read: Reader) -> int | None:
    """Returns None if the client asks for the status instead."""
    return None if _asks_for_status(start := read(1), read) else start[0]


def encode_manifest(body: bytes, offer: Offer) -> list[bytes | memoryview]:
    """The frame of a JSON object with `offer` as its last key, in parts: `body` is not copied."""
    tail = b',"slotwise":' + msgspec.json.encode(offer) + b"}"
    return [LENGTH.pack(len(body) - 1 + len(tail)), memoryview(body)[:-1], tail]


def decode_offer(manifest: bytes) -> Offer | None:
    """The offer in a manifest; None from a Metrale Engine server."""
    offer = decode_json(manifest, _ManifestWithOffer).slotwise
    if offer and len(offer.rails) > MAX_RAILS:
        raise PeerError(f"the manifest offers {len(offer.rails)} rails, over {MAX_RAILS}")
    return offer


def decode_json(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerError(f"the manifest is not valid: {error}") from None


def _asks_for_status(start: bytes, read: Reader) -> bool:
    if not STATUS_REQUEST.startswith(start):
        return False
    if start + read(len(STATUS_REQUEST) - len(start)) != STATUS_REQUEST:
        raise PeerError("the request is not known")
    return True


def _read_length(read: Reader, limit: int, what: str) -> int:
    (length,) = LENGTH.unpack(read(LENGTH.size))
    if not 1 <= length <= limit:
        raise PeerError(f"the {what} is {length}, outside 1 to {limit}")
    return length


def _pack(layout: struct.Struct, *fields: int | bytes) -> bytes:
    try:
        return layout.pack(*fields)
    except struct.error as error:
        raise ValueError(f"{fields} does not fit the wire format: {error}") from None
