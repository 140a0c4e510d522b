"""A store cut by expert, and the manifest that says which part a server or a folder holds."""

import re
from typing import NamedTuple, Self

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.manifest import FORMAT, FormatKeys, Manifest, decode_expert_manifest


class Shard(NamedTuple):
    """Part `number` of `parts`. It has the same experts in every layer, so one span of each file.

    >>> [Shard(number, 3).experts(8) for number in range(3)]
    [range(0, 2), range(2, 5), range(5, 8)]
    """

    number: int
    parts: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = isinstance(text, str) and re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(
                f"{text!r} is not a shard: write I/N, with I from 0 to N - 1, as in 0/2 and 1/2"
            )
        return cls(int(match[1]), int(match[2]))

    def experts(self, total: int) -> range:
        if self.parts > total:
            raise ValueError(f"{total} experts a layer cannot be cut into {self.parts} shards")
        return range(self.number * total // self.parts, (self.number + 1) * total // self.parts)

    def __str__(self) -> str:
        return f"{self.number}/{self.parts}"


WHOLE = Shard(0, 1)


class ShardManifest(NamedTuple):
    """What a server sends, and what a folder's `manifest.json` holds: a store, or a shard of one.

    If the store carries no checksums, `digest` and `checksums` are those of the whole store.
    """

    manifest: Manifest
    shard: Shard = WHOLE
    digest: str = ""
    checksums: bytes = b""

    @property
    def experts(self) -> range:
        return self.shard.experts(self.manifest.num_experts)

    def encode(self) -> bytes:
        store = msgspec.json.encode(self.manifest.document)
        if self.shard == WHOLE:
            return store
        return msgspec.json.encode(
            {
                "format": FORMAT,
                # A reader that knows no shards refuses this version, and prints it.
                "format_version": f"shard {self.shard}",
                "experts": [self.experts.start, self.experts.stop],
                "digest": self.digest,
                "checksums": self.checksums,
                "store": msgspec.Raw(store),
            }
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        version = protocol.decode_json(data, FormatKeys).format_version
        if not (isinstance(version, str) and version.startswith("shard ")):
            return cls(decode_expert_manifest(data))
        stated = protocol.decode_json(data, _ShardFormat)
        manifest = decode_expert_manifest(bytes(stated.store))
        try:
            shard = Shard.parse(version.removeprefix("shard "))
            decoded = cls(manifest, shard, stated.digest, stated.checksums)
            if decoded.experts != range(*stated.experts):
                raise ValueError(f"{version} does not hold the experts {list(stated.experts)}")
        except ValueError as fault:
            raise PeerError(f"the manifest is not valid: {fault}") from None
        return decoded


class _ShardFormat(msgspec.Struct):
    experts: tuple[int, int]
    digest: str
    store: msgspec.Raw
    checksums: bytes = b""
