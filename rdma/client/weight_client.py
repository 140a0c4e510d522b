"""The client of the weight and LoRA tiers."""

import functools
import json
import operator
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from slotwise.rdma import protocol
from slotwise.rdma.client.base import Client
from slotwise.rdma.client.dialer import Greeting, read_manifest
from slotwise.rdma.client.load_plan import (
    Batch,
    Blocks,
    LoadPlan,
    blocks_around,
    plan_load,
    split_batches,
    unchecked,
)
from slotwise.rdma.dtypes import DTYPES
from slotwise.rdma.errors import NotServed, PeerError
from slotwise.rdma.store.checksums import by_tensor
from slotwise.rdma.store.weight_manifest import TensorInfo, WeightManifest
from slotwise.rdma.transport.address import WEIGHT_PORT, Address, Addresses
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.memory import own_pages
from slotwise.rdma.transport.tcp_link import TcpLink

if TYPE_CHECKING:
    import torch

Selection = Iterable[str] | Callable[[str], bool] | None
Rows = Mapping[str, slice] | None


class WeightClient(Client[WeightManifest]):
    """Loads a model's or a LoRA adapter's tensors from a server, or from its replicas at once.

    `tensors` maps each name to its dtype and shape. `revision`, `fingerprint` and
    `adapter_config` are None where the folder has none, and from an upstream server. Each block is
    checked as it lands against `checksums`, unless no server offers them.
    """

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
        super().__init__(Address.parse_all(address, WEIGHT_PORT), transport, timeout, rails, tls)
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
    ) -> Iterator[tuple[str, "torch.Tensor"]]:
        """What `load` gives, in the files' order, read ahead of the caller.

        A loop that keeps no tensor holds at most `window` bytes. Only where tensors exceed a
        third of that can it hold more: two such tensors.
        """
        if operator.index(window) < 1:
            raise ValueError(f"window is a positive number of bytes, not {window}")
        # The caller still holds a tensor of one batch as it takes the next, and a third is read.
        wanted = self._narrow(self._select(select), rows)
        return self._stream(split_batches(wanted, window // 3, self._blocks_of), window)

    def _stream(self, batches: list[Batch], window: int) -> Iterator[tuple[str, "torch.Tensor"]]:
        with ThreadPoolExecutor(1, "slotwise stream") as reader:
            ahead = None
            for place, batch in enumerate(batches):
                arriving, ahead = ahead or reader.submit(self._load, batch.tensors), None
                neighbours = batches[max(place - 1, 0) : place + 2]
                if place + 1 < len(batches) and sum(each.size for each in neighbours) <= window:
                    ahead = reader.submit(self._load, batches[place + 1].tensors)
                yield from arriving.result().items()

    def _load(self, wanted: list[TensorInfo]) -> dict[str, "torch.Tensor"]:
        return _open_tensors(wanted, *self._transfer(wanted))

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

    def _transfer(self, wanted: list[TensorInfo]) -> tuple[LoadPlan, memoryview]:
        plan = plan_load(wanted, self._blocks_of)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if plan.size > installed:
            raise PeerError(
                f"{self.address}: the tensors need {plan.size} bytes and this host has "
                f"{installed}; `stream` them, or load a selection at a time"
            )
        pages = memoryview(own_pages(max(plan.size, 1)))
        self._read_once(pages, plan.reads)
        return plan, pages

    def _take_checksums(self, checksums: bytes) -> None:
        self.checksums = by_tensor(self.manifest.tensors, checksums) if checksums else None

    def _blocks_of(self, part: TensorInfo) -> Blocks:
        if self.checksums is None:
            return unchecked(part)
        return blocks_around(part, self.tensors[part.name], self.checksums[part.name])

    def _damage(self, read: Read) -> str | None:
        if self._is_intact(read):
            return None
        return (
            f"bytes {read.source} to {read.source + read.length} of "
            f"{self.manifest.shard_files[read.region]} have the wrong checksum: "
            "that file was written to while it was being served, or they were damaged on the way"
        )

    def _greet(self, channel: Channel) -> Greeting:
        doubt = f"is it a weight server that has {self.name!r} and admits this client?"
        data = read_manifest(channel, protocol.MAX_WEIGHT_MANIFEST, doubt, self._request)
        try:
            return Greeting(protocol.decode_json(data, WeightManifest), protocol.decode_offer(data))
        except PeerError as fault:
            raise PeerError(f"{fault}; is it a weight server?") from None

    def _difference(self, ours: WeightManifest, theirs: WeightManifest) -> str | None:
        cause = f"hold different models as {self.name!r}"
        if (ours.shard_lens, ours.tensors) != (theirs.shard_lens, theirs.tensors):
            return f"{cause}: their files are laid out differently"
        if (one := ours.slotwise_source) and (other := theirs.slotwise_source):
            if one.revision and other.revision and one.revision != other.revision:
                return f"{cause}: revisions {one.revision} and {other.revision}"
            if (one.fingerprint, one.adapter_config) != (other.fingerprint, other.adapter_config):
                return f"{cause}: their weights or adapter settings differ"
        return None

    def _spans(self, greeting: Greeting) -> list[range]:
        return list(map(range, greeting.manifest.shard_lens))

    def _refusal(self, read: Read) -> str:
        return (
            f"the server refused a read of {self.manifest.shard_files[read.region]}: "
            "that file was cut short or written to while it was being served"
        )

    def _tcp_link(self, channel: Channel, offer: protocol.Offer | None, why: str | None) -> Link:
        if offer is None:
            because = f", and {why}" if why else ""
            raise PeerError(f"this server sends weights over verbs only{because}")
        channel.send(bytes([protocol.Mode.TCP_SPANS]))
        return TcpLink(channel, _span_request)


def _span_request(read: Read) -> bytes:
    return protocol.SPAN_REQUEST.pack(read.region, read.source, read.length)


def _open_tensors(
    wanted: list[TensorInfo], plan: LoadPlan, pages: memoryview
) -> dict[str, "torch.Tensor"]:
    import torch

    @functools.cache
    def form(name: str, shape: tuple[int, ...], length: int) -> tuple[torch.dtype, Any, int]:
        dtype = DTYPES[name]
        return dtype.to_torch(), dtype.torch_shape(shape, length), length // dtype.alignment

    tensors = {}
    for info in wanted:
        dtype, shape, count = form(info.dtype, info.shape, info.len)
        if count:
            # A storage each, so that none looks tied to another when saved. Reshaping in place
            # takes half the time of making a view.
            flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=plan.targets[info.name])
            tensors[info.name] = flat.resize_(shape)
        else:
            tensors[info.name] = torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
