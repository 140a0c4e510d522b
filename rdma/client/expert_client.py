"""The client of the expert tier."""

import operator
import ssl
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, overload

from slotwise.rdma import protocol
from slotwise.rdma.buffers import as_bytes
from slotwise.rdma.client.base import Client
from slotwise.rdma.client.dialer import Greeting, read_manifest
from slotwise.rdma.client.region import Region
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import NotServed, PeerError
from slotwise.rdma.store.checksums import CHECKSUM
from slotwise.rdma.store.manifest import ExpertManifest, PackedManifest
from slotwise.rdma.store.records import HEADER_BYTES
from slotwise.rdma.store.shards import Holding
from slotwise.rdma.transport.address import EXPERT_PORT, Address, Addresses
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.memory import Memory, own_pages
from slotwise.rdma.transport.tcp_link import TcpLink

if TYPE_CHECKING:
    import torch

Key = tuple[int, int]  # MoE layer, counted from 0, and expert
_LABELS = ("model", "revision", "source_digests")  # two packs of one model may differ in these


class ExpertClient(Client[ExpertManifest]):
    """Reads expert records into the caller's memory. Threads may share one.

    `address` is one server, or the shards and replicas of one store, in any order. Reads wait
    up to `outage_timeout` seconds for a shard whose servers have all gone, and say so in the log.
    """

    def __init__(
        self,
        address: Addresses,
        transport: str = "auto",
        timeout: float = 10.0,
        *,
        rails: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
        outage_timeout: float = 0,
    ) -> None:
        addresses = Address.parse_all(address, EXPERT_PORT)
        super().__init__(addresses, transport, timeout, rails, tls, outage_timeout)
        self.record_stride = self.manifest.layout.stride
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()

    def register(self, buffer: Any) -> Region:
        """Make a writable buffer or CPU tensor the target of reads."""
        if (size := as_bytes(buffer).size) < self.record_stride:
            raise ValueError(f"the buffer has {size} bytes; a record needs {self.record_stride}")
        region = Region(self._register(buffer), self.record_stride, self._loop.lock)
        self._regions.add(region)
        return region

    @overload
    def read(
        self,
        keys: Iterable[Key],
        into: Region,
        *,
        slots: Iterable[int] | None = None,
        prefetch: bool = False,
        each: Literal[False] = False,
    ) -> Transfer: ...

    @overload
    def read(
        self,
        keys: Iterable[Key],
        into: Region,
        *,
        slots: Iterable[int] | None = None,
        prefetch: bool = False,
        each: Literal[True],
    ) -> list[Transfer]: ...

    def read(
        self,
        keys: Iterable[Key],
        into: Region,
        *,
        slots: Iterable[int] | None = None,
        prefetch: bool = False,
        each: bool = False,
    ) -> Transfer | list[Transfer]:
        """Start reading record `keys[i]` into slot `slots[i]`, by default slot `i`.

        A prefetch is sent only while no other read is waiting. With `each`, every key gets a
        transfer of its own, to be awaited, promoted or cancelled alone.
        """
        if not isinstance(into, Region) or into not in self._regions:
            raise ValueError("`into` must be a region from this client's `register`")
        wanted = list(keys)
        places = range(len(wanted)) if slots is None else list(map(operator.index, slots))
        if len(places) != len(wanted):
            raise ValueError(f"{len(wanted)} records cannot land in {len(places)} slots")
        reads = list(map(self._read, wanted, places, repeat(into._memory)))
        loop, spoil = self._loop, into._spoil
        if each:
            transfers = [Transfer(loop, [read], spoil, prefetch) for read in reads]
            loop.submit(transfers, partial(into._claim, places, transfers))
            return transfers
        transfer = Transfer(loop, reads, spoil, prefetch)
        loop.submit([transfer], partial(into._claim, places, repeat(transfer)))
        return transfer

    def fetch(self, layer: int, expert: int) -> memoryview:
        """One whole record, in new memory."""
        pages = memoryview(own_pages(self.record_stride))
        self._read_once(pages, lambda memory: [self._read((layer, expert), 0, memory)])
        return pages[: self.record_stride]

    def views(self, records: Any) -> dict[str, "torch.Tensor"]:
        """Named, typed views, with no copy, of one record or of a uint8 tensor of records.

        The tensor may be on any device; its shape is `[..., record_stride]`, and the views keep
        its leading dimensions.
        """
        return self.manifest.layout.views(records)

    def _read(self, key: Key, slot: int, memory: Memory) -> Read:
        manifest, stride, (layer, expert) = self.manifest, self.record_stride, key
        layer, expert = operator.index(layer), operator.index(expert)
        if not (0 <= layer < manifest.num_moe_layers and 0 <= expert < manifest.num_experts):
            raise NotServed(
                f"{self.address} has {manifest.num_moe_layers} MoE layers of "
                f"{manifest.num_experts} experts, so no layer {layer}, expert {expert}"
            )
        start, end = expert * stride, (expert + 1) * stride
        blocks = []
        if isinstance(manifest, PackedManifest):
            blocks.append((start + HEADER_BYTES, end, manifest.checksums[layer][expert]))
        elif self._checksums:
            place = (layer * manifest.num_experts + expert) * CHECKSUM.size
            blocks.append((start, end, CHECKSUM.unpack_from(self._checksums, place)[0]))
        return Read(layer, start, stride, memory, slot * stride, expert, blocks)

    def _take_checksums(self, checksums: bytes) -> None:
        records = self.manifest.num_moe_layers * self.manifest.num_experts
        if len(checksums) not in (0, records * CHECKSUM.size):
            raise PeerError(f"{records} records cannot have {len(checksums)} bytes of checksums")
        self._checksums = checksums

    def _damage(self, read: Read) -> str | None:
        header = self.manifest.header(read.region, read.expert)
        if read.memory.bytes[read.target : read.target + len(header)].tobytes() != header:
            part = "header"
        elif not self._is_intact(read):
            part = "checksum"
        else:
            return None
        return (
            f"the record sent for layer {read.region}, expert {read.expert} has the wrong {part}; "
            "run `slotwise verify` on the store"
        )

    def _greet(self, channel: Channel) -> Greeting:
        doubt = "is it an expert server that admits this client?"
        data = read_manifest(channel, protocol.MAX_EXPERT_MANIFEST, doubt)
        holding = Holding.decode(data)
        return Greeting(holding.manifest, protocol.decode_offer(data), holding.shard)

    def _difference(self, ours: ExpertManifest, theirs: ExpertManifest) -> str | None:
        if type(ours) is not type(theirs):
            return "hold different stores: their formats differ"
        for key in ours.__struct_fields__:
            if key not in _LABELS and getattr(ours, key) != getattr(theirs, key):
                models = dict.fromkeys(getattr(each, "model", "NVFP4") for each in (ours, theirs))
                return f"hold different stores, of {' and '.join(models)}: `{key}` differs"
        return None

    def _num_experts(self) -> int:
        return self.manifest.num_experts

    def _spans(self, greeting: Greeting) -> list[range]:
        manifest, stride = greeting.manifest, greeting.manifest.layout.stride
        experts = greeting.shard.experts(manifest.num_experts)
        return [range(experts.start * stride, experts.stop * stride)] * manifest.num_moe_layers

    def _refusal(self, read: Read) -> str:
        layer, expert = read.region, read.expert
        return (
            f"the server refused a read of layer {layer}, expert {expert}: "
            f"{self.manifest.file_name(layer)} was cut short while it was being served"
        )

    def _tcp_link(self, channel: Channel, offer: protocol.Offer | None, why: str | None) -> Link:
        channel.send(bytes([protocol.Mode.TCP_RECORDS]))
        return TcpLink(channel, _record_request)


def _record_request(read: Read) -> bytes:
    return protocol.RECORD_REQUEST.pack(read.region, read.expert)
