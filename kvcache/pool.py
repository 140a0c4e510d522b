"""The memory that holds every layer's K and V pages."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8, as_bytes, gather
from slotwise.kernels.paging.fork import copy_if_shared
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache.attention.selector import BackendSelector
from slotwise.kvcache.attention.spec import (
    PlanParams,
    Pools,
    check_new_values,
    page_shapes,
    token_major,
)
from slotwise.kvcache.checks import check_queries, check_tensor, whole_number
from slotwise.kvcache.config import CacheConfig

_ALIGNMENT = 256  # elements, as torch aligns a tensor of its own


class Pool:
    """One tensor, each layer's views of it, and the selector of the backends that read them."""

    def __init__(self, config: CacheConfig) -> None:
        self.config, self.groups = config, config.groups
        specs, device = self.groups.specs, config.device
        self.selector = BackendSelector(device, config.decode, config.kernels, config.cascade)

        # Views are made once, since indexing a tensor costs as much as a small launch.
        self._planes: list[list[torch.Tensor]] = [[] for _ in self.groups.reaches]
        self.tensor, self.pages = self._allocate()
        self.token_major_pages = [token_major(pools, config.layout) for pools in self.pages]
        self.saturated = torch.zeros(len(specs), dtype=torch.int32, device=device)
        self.fp8_flags = [flag if config.kv_dtype == FP8 else None for flag in self.saturated]
        self._attention_specs = [spec.for_attention() for spec in specs]

    def checked_layer(self, layer: int) -> int:
        return whole_number("layer", layer, 0, len(self.pages) - 1)

    def group_of(self, layer: int) -> int:
        return self.groups.group_of[self.checked_layer(layer)]

    def check_inputs(
        self,
        layer: int,
        tokens: int,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
    ) -> None:
        spec, dtype, device = self.groups.specs[layer], self.config.dtype, self.config.device
        check_queries(q, tokens, self.token_major_pages[layer][0], (dtype,))
        if spec.shares_kv_with is None:
            check_tensor("k", k, (tokens, spec.num_kv_heads, spec.head_dim), (dtype,), device)
            check_new_values(spec, v, tokens, dtype, device)
        elif k is not None or v is not None:
            raise ValueError(f"layer {layer} shares K and V, so k and v must be None")

    def plan_params(
        self,
        layer: int,
        num_qo_heads: int,
        window: int | None = None,
        soft_cap: float | None = None,
        has_sinks: bool = False,
    ) -> PlanParams:
        """What attention is told about a layer: its spec, with what one call adds to it."""
        spec, config, groups = self._attention_specs[layer], self.config, self.groups
        if soft_cap is not None:
            spec = replace(spec, soft_cap=soft_cap)
        if has_sinks and not spec.sinks:
            spec = replace(spec, sinks=True)
        if window is not None:
            spec = replace(spec, window=window)
            if not groups.keeps_pages_for(layer, spec):
                raise ValueError(f"layer {layer} keeps too few pages for a window of {window:,}")
        storage = groups.page_size, config.dtype, config.kv_dtype, config.layout
        return PlanParams(spec, num_qo_heads, *storage)

    def read(self, layer: int, pages: torch.Tensor, length: int) -> Pools:
        k, v = (gather(pool, pages, length) for pool in self.token_major_pages[layer])
        if self.config.kv_dtype != FP8:
            return k, v
        k_scale, v_scale = self.config.scales[layer]
        return k.to(self.config.dtype) * k_scale, v.to(self.config.dtype) * v_scale

    def copy_if_shared(self, group: int, table: SlotTable, slot: int, column: int) -> None:
        """If the slot's page in that column is shared, copy its contents to the next free page."""
        for planes in self._planes[group]:
            copy_if_shared.using(self.config.kernels)(table, slot, column, planes)

    def copy_from(
        self, source: Self, group: int, old_pages: torch.Tensor, new_pages: torch.Tensor
    ) -> None:
        for planes, source_planes in zip(self._planes[group], source._planes[group], strict=True):
            for plane, source_plane in zip(as_bytes(planes), as_bytes(source_planes), strict=True):
                plane[new_pages] = source_plane[old_pages]

    def _allocate(self) -> tuple[torch.Tensor, list[Pools]]:
        """A group's pools of one shape adjoin, so that one launch copies a page in all of them."""
        config, groups = self.config, self.groups
        users = defaultdict(list)
        for layer in dict.fromkeys(groups.sources):
            parts = page_shapes(groups.specs[layer], groups.page_size, config.layout)
            for part, page in enumerate(parts):
                users[groups.group_of[layer], page].append((layer, part))
        pages = groups.pages(config.num_pages)
        shapes = [(len(each), pages[group], *page) for (group, page), each in users.items()]
        starts = [0]
        for shape in shapes[:-1]:
            starts.append(starts[-1] + ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT)
        tensor = _zeros(starts[-1] + math.prod(shapes[-1]), config.kv_dtype, config.device)

        found: dict[tuple[int, int], torch.Tensor] = {}
        for ((group, _), each), shape, start in zip(users.items(), shapes, starts, strict=True):
            block = tensor[start : start + math.prod(shape)].view(shape)
            self._planes[group].append(block.flatten(2))
            found.update(zip(each, block, strict=True))
        return tensor, [
            (k := found[source, 0], k[..., : spec.v_dim] if spec.latent else found[source, 1])
            for spec, source in zip(groups.specs, groups.sources, strict=True)
        ]


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The pool is zeroed because some attention kernels load a page's unused end."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # NumPy leaves the zeroing to the operating system, so unused pages take no memory.
    return torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype)
