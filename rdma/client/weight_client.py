"""`WeightClient`, and its plan for reading adjacent tensors in a few large reads."""

import functools
import json
import operator
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.arrays import DTYPES
from slotwise.rdma.client.base import Client
from slotwise.rdma.client.dialer import ClientOptions, ServerHello, read_manifest
from slotwise.rdma.errors import NotServed, PeerError
from slotwise.rdma.store.checksums import BLOCK_BYTES, CHECKSUM, by_tensor, count_blocks
from slotwise.rdma.store.records import round_up
from slotwise.rdma.store.weight_manifest import TensorInfo, WeightManifest
from slotwise.rdma.transport.address import WEIGHT_PORT, Address, Addresses
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import CrcRange, Read
from slotwise.rdma.transport.memory import Memory, own_pages

if TYPE_CHECKING:
    import torch

Selection = Iterable[str] | Callable[[str], bool] | None
Rows = Mapping[str, slice] | None
NamedTensor = tuple[str, "torch.Tensor"]

READ_BYTES = 4 << 20  # large enough to fill the wire, small enough to stripe and to retry
_MAX_GAP = 4096  # reading this many unwanted bytes costs less than another read
_RUN_ALIGN = 64
_ALIGNMENTS = {name: dtype.alignment for name, dtype in DTYPES.items()}


class Extent(msgspec.Struct, gc=False):
    """The bytes of a file that are read for one tensor, with their blocks' checksums, if any."""

    start: int
    end: int
    checksums: bytes = b""


@dataclass(slots=True)
class Run:
    """Bytes `start` to `end` of a file, which are read to offset `target` of the buffer."""

    file: int
    start: int
    end: int
    target: int
    extents: list[Extent] = field(default_factory=list)


@dataclass
class LoadPlan:
    """The layout of some tensors in one buffer."""

    runs: list[Run] = field(default_factory=list)
    targets: dict[str, int] = field(default_factory=dict)  # each non-empty tensor's offset

    @property
    def size(self) -> int:
        return self.runs[-1].target + self.runs[-1].end - self.runs[-1].start if self.runs else 0

    def reads(self, memory: Memory) -> Iterator[Read]:
        """No block is cut in two, so each read can be checked, and repeated, alone."""
        for run in self.runs:
            ranges: list[CrcRange] = []
            read = Read(run.file, run.start, 0, memory, run.target, crc_ranges=ranges)
            checksums = CHECKSUM.iter_unpack(b"".join(each.checksums for each in run.extents))
            for extent in run.extents:
                end = extent.start
                while (start := end) < extent.end:
                    end = min(start + BLOCK_BYTES, extent.end)
                    if end - read.source > READ_BYTES:
                        yield read
                        ranges, target = [], run.target + start - run.start
                        read = Read(run.file, start, 0, memory, target, crc_ranges=ranges)
                    read.length = end - read.source
                    if extent.checksums:
                        ranges.append((start, end, next(checksums)[0]))
            yield read


class WeightClient(Client[WeightManifest]):
    """Loads a model's or a LoRA adapter's tensors from a server, or from its replicas at once.

    `tensors` maps each name to its dtype and shape. `revision`, `fingerprint` and
    `adapter_config` are None where the folder has none, and from a Metrale Engine server. Each
    block is checked against `checksums` as it arrives, unless no server offers them.
    """

    _TCP_MODE = protocol.Mode.TCP_SPANS

    def __init__(
        self,
        address: Addresses,
        name: str,
        transport: str = "auto",
        timeout: float = 10.0,
        *,
        rails: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise ValueError(f"name is the string that the server lists, not {name!r}")
        self.name = name
        self._request = protocol.encode_model_request(name)
        addresses = Address.parse_all(address, WEIGHT_PORT)
        super().__init__(ClientOptions(addresses, transport, timeout, rails, tls))
        self.tensors = {tensor.name: tensor for tensor in self.manifest.tensors}
        source = self.manifest.slotwise_source
        self.revision = source.revision if source else None
        self.fingerprint = source.fingerprint if source else None

    @functools.cached_property
    def adapter_config(self) -> dict[str, Any] | None:
        if not (source := self.manifest.slotwise_source):
            return None
        text = source.adapter_config_json
        return source.adapter_config if text is None else json.loads(text)

    def load(self, select: Selection = None, *, rows: Rows = None) -> dict[str, "torch.Tensor"]:
        """All tensors, the named ones, or those whose name passes a test.

        Of a tensor named in `rows`, only that slice of the first axis is read. The tensors of one
        call lie in one allocation, which is freed with the last of them.
        """
        return self._load(self._narrow(self._select(select), rows))

    def stream(
        self, select: Selection = None, *, rows: Rows = None, window: int = 1 << 30
    ) -> Iterator[NamedTensor]:
        """What `load` gives, in the files' order, read ahead of the caller.

        A loop that keeps no tensor holds at most `window` bytes. Only where tensors exceed a
        third of that can it hold more: two such tensors.
        """
        if operator.index(window) < 1:
            raise ValueError(f"window is a positive number of bytes, not {window}")
        return self._stream(self._narrow(self._select(select), rows), window)

    def _stream(self, wanted: list[TensorInfo], window: int) -> Iterator[NamedTensor]:
        # The caller still holds a tensor of one batch as it takes the next, and a third is read.
        batches, sizes = self._split_batches(wanted, window // 3)
        with ThreadPoolExecutor(1, "slotwise stream") as reader:
            ahead = None
            for index, batch in enumerate(batches):
                arriving, ahead = ahead or reader.submit(self._load, batch), None
                if index + 1 < len(batches) and sum(sizes[max(index - 1, 0) : index + 2]) <= window:
                    ahead = reader.submit(self._load, batches[index + 1])
                yield from arriving.result().items()

    def _split_batches(
        self, wanted: list[TensorInfo], limit: int
    ) -> tuple[list[list[TensorInfo]], list[int]]:
        """Batches of at most `limit` bytes, or of one tensor, and a bound on each one's size."""
        batches: list[list[TensorInfo]] = []
        sizes: list[int] = []
        for tensor in sorted(wanted, key=attrgetter("shard_index", "offset_in_shard")):
            extent = self._extent_of(tensor)
            size = extent.end - extent.start + _MAX_GAP
            if not batches or sizes[-1] + size > limit:
                batches.append([])
                sizes.append(0)
            batches[-1].append(tensor)
            sizes[-1] += size
        return batches, sizes

    def _load(self, wanted: list[TensorInfo]) -> dict[str, "torch.Tensor"]:
        plan = plan_load(wanted, self._extent_of)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if plan.size > installed:
            raise PeerError(
                f"{self.address}: the tensors need {plan.size} bytes and this host has "
                f"{installed}; `stream` them, or load a selection at a time"
            )
        pages = memoryview(own_pages(max(plan.size, 1)))
        self._read_once(pages, plan.reads)
        return _view_tensors(wanted, plan, pages)

    def _narrow(self, wanted: list[TensorInfo], rows: Rows) -> list[TensorInfo]:
        if not rows:
            return wanted
        parts = {tensor.name: tensor.rows(rows[tensor.name]) for tensor in self._select(rows)}
        return [parts.get(tensor.name, tensor) for tensor in wanted]

    def _select(self, select: Selection) -> list[TensorInfo]:
        if select is None:
            return list(self.tensors.values())
        if callable(select):
            return [tensor for name, tensor in self.tensors.items() if select(name)]
        try:
            names = [select] if isinstance(select, str) else dict.fromkeys(select)
            return [self.tensors[name] for name in names]
        except KeyError as missing:
            raise NotServed(f"{self.name!r} at {self.address} has no tensor {missing}") from None

    def _set_checksums(self, checksums: bytes) -> None:
        self.checksums = by_tensor(self.manifest.tensors, checksums) if checksums else None

    def _extent_of(self, part: TensorInfo) -> Extent:
        """Only whole blocks can be checked, so a slice of rows is widened to block boundaries."""
        if self.checksums is None:
            return Extent(part.offset_in_shard, part.offset_in_shard + part.len)
        tensor, checksums = self.tensors[part.name], self.checksums[part.name]
        start = tensor.offset_in_shard
        if part.len == tensor.len:
            return Extent(start, start + tensor.len, checksums)
        offset = part.offset_in_shard - start
        first, last = offset // BLOCK_BYTES, count_blocks(offset + part.len)
        return Extent(
            start + first * BLOCK_BYTES,
            start + min(last * BLOCK_BYTES, tensor.len),
            checksums[first * CHECKSUM.size : last * CHECKSUM.size],
        )

    def _find_damage(self, read: Read) -> str | None:
        if self._is_intact(read):
            return None
        return (
            f"bytes {read.source} to {read.source + read.length} of "
            f"{self.manifest.shard_files[read.file]} have the wrong checksum: "
            "that file was written to while it was being served, or they were damaged on the way"
        )

    def _read_hello(self, channel: Channel) -> ServerHello:
        hint = f"is it a weight server that has {self.name!r} and admits this client?"
        data = read_manifest(channel, protocol.MAX_WEIGHT_MANIFEST, hint, self._request)
        try:
            manifest = protocol.decode_json(data, WeightManifest)
            offer = protocol.decode_offer(data)
        except PeerError as error:
            raise PeerError(f"{error}; is it a weight server?") from None
        return ServerHello(manifest, offer, list(map(range, manifest.shard_lens)))

    def _manifest_difference(self, ours: WeightManifest, theirs: WeightManifest) -> str | None:
        cause = f"hold different models as {self.name!r}"
        if (ours.shard_lens, ours.tensors) != (theirs.shard_lens, theirs.tensors):
            return f"{cause}: their files are laid out differently"
        if (one := ours.slotwise_source) and (other := theirs.slotwise_source):
            if one.revision and other.revision and one.revision != other.revision:
                return f"{cause}: revisions {one.revision} and {other.revision}"
            if (one.fingerprint, one.adapter_config) != (other.fingerprint, other.adapter_config):
                return f"{cause}: their weights or adapter settings differ"
        return None

    def _explain_refusal(self, read: Read) -> str:
        return (
            f"the server refused a read of {self.manifest.shard_files[read.file]}: "
            "that file was cut short or written to while it was being served"
        )

    def _encode_request(self, read: Read) -> bytes:
        return protocol.SPAN_REQUEST.pack(read.file, read.source, read.length)


def plan_load(tensors: Sequence[TensorInfo], extent_of: Callable[[TensorInfo], Extent]) -> LoadPlan:
    for tensor in {(each.dtype, each.shape, each.len): each for each in tensors}.values():
        if reason := tensor.fault():
            raise PeerError(reason)
    plan = LoadPlan()
    run = Run(file=-1, start=0, end=0, target=0)
    by_offset = sorted(filter(attrgetter("len"), tensors), key=attrgetter("offset_in_shard"))
    for tensor in sorted(by_offset, key=attrgetter("shard_index")):
        extent = extent_of(tensor)
        start, same_file = extent.start, tensor.shard_index == run.file
        if same_file and start < run.end:
            raise PeerError(f"tensor {tensor.name!r} overlaps another")
        offset = start - run.start
        if not same_file or start - run.end > _MAX_GAP or offset % _ALIGNMENTS[tensor.dtype]:
            run, offset = Run(tensor.shard_index, start, start, round_up(plan.size, _RUN_ALIGN)), 0
            plan.runs.append(run)
        run.end = extent.end
        run.extents.append(extent)
        plan.targets[tensor.name] = run.target + offset + tensor.offset_in_shard - start
    return plan


def _view_tensors(
    wanted: list[TensorInfo], plan: LoadPlan, pages: memoryview
) -> dict[str, "torch.Tensor"]:
    import torch

    @functools.cache
    def to_torch(name: str, shape: tuple[int, ...], length: int) -> tuple[torch.dtype, Any, int]:
        dtype = DTYPES[name]
        return dtype.to_torch(), dtype.torch_shape(shape, length), length // dtype.alignment

    tensors = {}
    for info in wanted:
        dtype, shape, count = to_torch(info.dtype, info.shape, info.len)
        if count:
            # Each tensor has its own storage, so that none looks tied when saved. Reshaping in
            # place takes half the time of making a view.
            flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=plan.targets[info.name])
            tensors[info.name] = flat.resize_(shape)
        else:
            tensors[info.name] = torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
