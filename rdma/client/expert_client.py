"""`ExpertClient`, which reads expert records from their servers into the caller's memory.

A record is one expert's weights: a header and then its matrices, `record_stride` bytes in all. A
server holds a file for each MoE layer, with that layer's records back to back, and describes them
in its `Manifest` (store/manifest.py). Each (layer, expert) key becomes one `Read`: an RDMA READ, or
a TCP request, whose bytes go straight into a slot of a registered buffer. The header and the CRC-32
are checked there, and a record that fails is read again from a replica.

The main caller is `ExpertCache` (expert_cache/cache.py), which decides what to read into which
slot. The base class dials the servers, and its `ReadLoop` handles queues, failover and timeouts.
"""

import operator
import ssl
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, overload

from slotwise.rdma import protocol
from slotwise.rdma.arrays import as_bytes
from slotwise.rdma.client.base import Client
from slotwise.rdma.client.dialer import ClientOptions, ServerHello, read_manifest
from slotwise.rdma.client.transfer import Region, Transfer
from slotwise.rdma.errors import NotServed, PeerError
from slotwise.rdma.store.checksums import CHECKSUM
from slotwise.rdma.store.manifest import Manifest
from slotwise.rdma.store.records import HEADER_BYTES
from slotwise.rdma.store.shards import ShardManifest
from slotwise.rdma.transport.address import EXPERT_PORT, Address, Addresses
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.memory import Memory, own_pages

if TYPE_CHECKING:
    import torch

Key = tuple[int, int]  # (index among the MoE layers, expert id)
_LABELS = ("model", "revision", "source_digests")  # two packs of one model may differ in these


class ExpertClient(Client[Manifest]):
    """Reads expert records into the caller's memory. Threads may share one.

    `address` is one server, or the shards and replicas of one store, in any order. Reads wait
    up to `outage_timeout` seconds for a shard whose servers have all gone, and say so in the log.
    """

    _TCP_MODE = protocol.Mode.TCP_RECORDS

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
        super().__init__(ClientOptions(addresses, transport, timeout, rails, tls, outage_timeout))
        self.record_stride = self.manifest.record_stride
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()

    def register(self, buffer: Any) -> Region:
        """Divides a writable buffer or CPU tensor into slots of one record, for `read` to fill.

        Over verbs this pins the memory, which holds the GIL, so register before serving requests.
        """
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
        """Starts reading record `keys[i]` into slot `slots[i]`, by default slot `i`.

        It does not block: `Transfer.wait` does, and the slots are busy until the transfer ends.
        A prefetch is sent only while no other read is waiting. With `each`, every key gets a
        transfer of its own, to be awaited, promoted or cancelled alone.
        """
        if not isinstance(into, Region) or into not in self._regions:
            raise ValueError("`into` must be a region from this client's `register`")
        keys = list(keys)
        slots = range(len(keys)) if slots is None else list(map(operator.index, slots))
        if len(slots) != len(keys):
            raise ValueError(f"{len(keys)} records cannot land in {len(slots)} slots")
        reads = list(map(self._make_read, keys, slots, repeat(into._memory)))
        # `_claim` refuses a busy slot, and `_invalidate` blanks the slots of a failed transfer.
        loop, invalidate = self._loop, into._invalidate
        if each:
            transfers = [Transfer(loop, [read], invalidate, prefetch) for read in reads]
            loop.submit(transfers, partial(into._claim, slots, transfers))
            return transfers
        transfer = Transfer(loop, reads, invalidate, prefetch)
        loop.submit([transfer], partial(into._claim, slots, repeat(transfer)))
        return transfer

    def fetch(self, layer: int, expert: int) -> memoryview:
        """One whole record, in new memory."""
        pages = memoryview(own_pages(self.record_stride))
        self._read_once(pages, lambda memory: [self._make_read((layer, expert), 0, memory)])
        return pages[: self.record_stride]

    def views(self, records: Any) -> dict[str, "torch.Tensor"]:
        """Named, typed views, with no copy, of one record or of a uint8 tensor of records.

        The tensor may be on any device; its shape is `[..., record_stride]`, and the views keep
        its leading dimensions.
        """
        return self.manifest.layout.views(records)

    def _make_read(self, key: Key, slot: int, memory: Memory) -> Read:
        """Locates a record in its layer's file, and looks up the checksum that it must have."""
        manifest, stride, (layer, expert) = self.manifest, self.record_stride, key
        layer, expert = operator.index(layer), operator.index(expert)
        if not (0 <= layer < manifest.num_moe_layers and 0 <= expert < manifest.num_experts):
            raise NotServed(
                f"{self.address} has {manifest.num_moe_layers} MoE layers of "
                f"{manifest.num_experts} experts, so no layer {layer}, expert {expert}"
            )
        # These offsets are in the whole layer's file. For a shard, its link or server rebases them.
        start, end = expert * stride, (expert + 1) * stride
        crc_ranges = []
        if manifest.checksums:
            crc_ranges.append((start + HEADER_BYTES, end, manifest.checksums[layer][expert]))
        elif self._checksums:  # an NVFP4 store has none of its own, so its server computed these
            offset = (layer * manifest.num_experts + expert) * CHECKSUM.size
            crc_ranges.append((start, end, CHECKSUM.unpack_from(self._checksums, offset)[0]))
        file, length, target = layer, stride, slot * stride
        return Read(file, start, length, memory, target, expert, crc_ranges)

    # After `submit`, the `ReadLoop` (read_loop.py) gives each `Read` to a server of its shard. Over
    # verbs it posts an RDMA READ, and over TCP it sends `_encode_request`. When the bytes are in
    # place it calls `_find_damage`, and then ends the transfer or tries a replica. All this runs on
    # the caller's thread during `read`, `wait` and `done`, and otherwise on the loop's own threads.

    def _encode_request(self, read: Read) -> bytes:
        return protocol.RECORD_REQUEST.pack(read.file, read.expert)

    def _find_damage(self, read: Read) -> str | None:
        """Checks an arrived record's header, which names its layer and expert, and its CRC-32."""
        header = self.manifest.header(read.file, read.expert)
        if read.memory.bytes[read.target : read.target + len(header)].tobytes() != header:
            part = "header"
        elif not self._is_intact(read):
            part = "checksum"
        else:
            return None
        return (
            f"the record sent for layer {read.file}, expert {read.expert} has the wrong {part}; "
            "run `slotwise verify` on the store"
        )

    def _explain_refusal(self, read: Read) -> str:
        layer, expert = read.file, read.expert
        return (
            f"the server refused a read of layer {layer}, expert {expert}: "
            f"{self.manifest.file_name(layer)} was cut short while it was being served"
        )

    # The base class calls the rest while it connects.

    def _set_checksums(self, checksums: bytes) -> None:
        records = self.manifest.num_moe_layers * self.manifest.num_experts
        if len(checksums) not in (0, records * CHECKSUM.size):
            raise PeerError(f"{records} records cannot have {len(checksums)} bytes of checksums")
        self._checksums = checksums

    def _read_hello(self, channel: Channel) -> ServerHello:
        hint = "is it an expert server that admits this client?"
        data = read_manifest(channel, protocol.MAX_EXPERT_MANIFEST, hint)
        held = ShardManifest.decode(data)
        manifest, stride = held.manifest, held.manifest.record_stride
        span = range(held.experts.start * stride, held.experts.stop * stride)
        spans, offer = [span] * manifest.num_moe_layers, protocol.decode_offer(data)
        return ServerHello(manifest, offer, spans, held.shard, manifest.num_experts)

    def _manifest_difference(self, ours: Manifest, theirs: Manifest) -> str | None:
        if ours.format_version != theirs.format_version:
            return "hold different stores: their formats differ"
        for key, value in ours.document.items():
            if key not in _LABELS and value != theirs.document[key]:
                models = dict.fromkeys(each.model or "NVFP4" for each in (ours, theirs))
                return f"hold different stores, of {' and '.join(models)}: `{key}` differs"
        return None
