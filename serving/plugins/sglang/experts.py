"""Expert servers as the tier below SGLang's paged experts, in the place of its disk.

SGLang keeps its GPU slots, its pinned host rows, its plans and its graphs. We fill a host row
when it asks for an expert that no row holds.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.paged_experts import disk_tier, formats
from sglang.srt.layers.moe.paged_experts import method as paged
from sglang.srt.layers.moe.paged_experts.runners import TRITON
from sglang.srt.layers.moe.paged_experts.store import HostExpertStore, RowsLike
from sglang.srt.runtime_context import get_exec

from slotwise.rdma.transport.memory import own_pages
from slotwise.serving import UnsupportedFeature
from slotwise.serving.moe.cached_experts import ExpertShape, check_store_fits
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.sglang import compat
from slotwise.serving.plugins.weights import connect_experts

STAGING_BYTES = 256 << 20

# Each of SGLang's per-expert tensors is made of one field of these projections.
_ROWS = {
    f"{prefix}_weight{theirs}": (projections, ours)
    for prefix, projections in {"w13": ("gate", "up"), "w2": ("down",)}.items()
    for theirs, ours in {"": "", "_bias": "_bias", "_scale_inv": "_scale"}.items()
}
_FORMATS = {"dense": formats.UnquantizedFormat, "fp8": formats.Fp8BlockFormat}

# SGLang asks for an expert, and gives the address of its row in each tensor.
Request = tuple[int, dict[str, int]]


class RemoteTier:
    """A model's connection to its experts, and the memory in which their records land."""

    def __init__(self, options: Options) -> None:
        moe = get_exec().moe
        if not moe.enable_paged_experts:
            raise UnsupportedFeature("remote experts alone", "pass --enable-paged-experts")
        if moe.paged_experts_enable_disk:
            raise UnsupportedFeature("two tiers", "leave out --paged-experts-enable-disk")
        if options.expert_cache is not None:
            raise UnsupportedFeature(
                "`expert_cache` under SGLang", "pass --paged-experts-host-memory-gb"
            )
        self.client = connect_experts(options)
        self.store, stride = self.client.manifest, self.client.record_stride
        if self.store.scheme.name not in _FORMATS:
            raise UnsupportedFeature(
                f"{self.store.scheme.name} experts under SGLang, which repacks them on the GPU",
                "use a store of floats or of FP8 blocks",
            )
        size = min(max(STAGING_BYTES // stride, 1), self.store.num_experts) * stride
        staging = torch.frombuffer(own_pages(size), dtype=torch.uint8, count=size).view(-1, stride)
        self._region = self.client.register(staging)
        self.staged = [self.store.weights(record) for record in staging]
        self._lock = threading.Lock()  # SGLang reads for several layers on several threads.

    def construct(self, construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        """Builds the model as if its checkpoint were mapped, and its disk tier were on."""

        def host_rows(rows: RowsLike, count: int, slots: int, layer_id: int) -> int:
            return disk_tier.host_rows(rows, count, slots, enabled=True, layer_id=layer_id)

        with compat.paging_experts(partial(_Method, self), host_rows):
            model = construct()
        if not any(isinstance(module, _Method) for module in model.modules()):
            raise UnsupportedFeature("remote experts in a model with no FusedMoE layer")
        return model

    def read(self, layer: int, wanted: Sequence[int], take: Callable[[int, dict], None]) -> None:
        """Calls `take` with each wanted expert's index in the list, and its record's fields."""
        with self._lock:
            for first in range(0, len(wanted), len(self.staged)):
                keys = [(layer, expert) for expert in wanted[first : first + len(self.staged)]]
                self.client.read(keys, self._region).wait()
                for slot in range(len(keys)):
                    take(first + slot, self.staged[slot])


class _Reader:
    """One layer's records as rows of SGLang's tensors. It stands in for their `ExpertReader`."""

    def __init__(self, tier: RemoteTier, store_layer: int, rows: RowsLike) -> None:
        self._tier, self._store_layer, self._rows = tier, store_layer, rows

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        """Row `e` gets expert `e`."""

        def take(expert: int, fields: dict[str, torch.Tensor]) -> None:
            for name, tensor in tensors.items():
                self._write(tensor[expert], name, fields)

        self._tier.read(self._store_layer, range(min(map(len, tensors.values()))), take)

    def jobs(self, requests: list[Request]) -> tuple[list, list]:
        """Returns one job for `preadv`, and no copies to make after it."""
        return [(self, 0, requests)] if requests else [], []

    def preadv(self, _: int, requests: list[Request]) -> None:
        def take(index: int, fields: dict[str, torch.Tensor]) -> None:
            for name, address in requests[index][1].items():
                self._write(_tensor_at(address, *self._rows[name]), name, fields)

        self._tier.read(self._store_layer, [expert for expert, _ in requests], take)

    def drop_staging(self) -> None:
        """Our staging buffer is shared between layers, and stays registered."""

    def _write(self, row: torch.Tensor, name: str, fields: dict[str, torch.Tensor]) -> None:
        parts = _parts(name, fields)
        if self._tier.store.source_interleaved:  # SGLang keeps the checkpoint's order.
            targets = row.unflatten(0, (-1, len(parts))).unbind(1)
        else:
            targets = row.chunk(len(parts))
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)


class _Store(disk_tier.TieredExpertStore):
    @property
    def reader(self) -> _Reader:
        return self.cache


class _Method(paged.PagedExpertsMoEMethod):
    """A layer whose experts the checkpoint never loads."""

    loads: Any

    def __init__(self, tier: RemoteTier, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._tier = tier

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        super().create_moe_runner(layer, moe_runner_config)
        if self.contract is not TRITON:
            raise UnsupportedFeature(
                "remote experts for this MoE runner", "pass --moe-runner-backend triton"
            )
        rows = self.loads.rows_like
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        shape = ExpertShape(*sizes, moe_runner_config.is_gated, "w13_weight_bias" in rows)
        mismatch = f"the expert store at {self._tier.client.address} does not fit this model"
        store_layer = check_store_fits(self._tier.store, layer.layer_id, shape, mismatch)
        self._require_same_rows(rows, mismatch)
        self._reader = _Reader(self._tier, store_layer, rows)
        for name in rows:
            getattr(layer, name).filled_by_slotwise = True

    def process_weights_after_loading(self, layer: Any) -> None:
        rows, slots = self.loads.rows_like, self.num_resident
        if self.tiered:
            self.store = _Store(rows, self.num_experts, self.host_rows, self._reader)
            first = {name: torch.empty(slots, *x[0], dtype=x[1]) for name, x in rows.items()}
        else:
            self.store = HostExpertStore(rows, self.num_experts)
            first = self.store.host
        self._reader.fill(first)
        # This refuses a method that would change the rows after they are loaded.
        step = formats.PostLoad(layer, self.base_method, self.loads, False, self.format.unpaged)
        step.finish(SimpleNamespace(host=first))
        self.loads = None
        compat.make_expert_slots(self, layer)

    def _require_same_rows(self, rows: RowsLike, mismatch: str) -> None:
        scheme, fields = self._tier.store.scheme, self._tier.staged[0]
        block = getattr(getattr(self.base_method, "quant_config", None), "weight_block_size", None)
        if type(self.format) is not _FORMATS[scheme.name] or scheme.block != (block and (*block,)):
            raise ValueError(f"{mismatch}: it holds {scheme}, and SGLang runs {self.format.label}")
        for name, (shape, _) in rows.items():
            parts = _parts(name, fields) if name in _ROWS else []
            if not parts or (sum(map(len, parts)), *parts[0].shape[1:]) != shape:
                raise ValueError(f"{mismatch}: it has nothing like {name}, of shape {list(shape)}")


def _parts(name: str, fields: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    projections, suffix = _ROWS[name]
    return [fields[each + suffix] for each in projections if each + suffix in fields]


def _tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
