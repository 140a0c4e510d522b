"""The K and V pages of every layer, and the kernels and attention that work on them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8, append, as_bytes
from slotwise.kernels.paging.fork import copy_if_shared
from slotwise.kernels.paging.gather import gather
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.csr_attention import CsrAttention
from slotwise.kvcache.attention.pools import Pools, token_major
from slotwise.kvcache.attention.spec import (
    Layer,
    LayerSpec,
    Scales,
    check_new_values,
    check_sinks,
    page_shapes,
)
from slotwise.kvcache.checks import check_queries, check_tensor, positive_number, whole_number
from slotwise.kvcache.groups import LayerGroups, covering, reach_of

Scale = float | Sequence[float]

_ALIGNMENT = 256  # numbers; as torch aligns a tensor of its own


class Pool:
    def __init__(
        self,
        groups: LayerGroups,
        num_pages: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        scales: tuple[Scale, Scale],
        device: torch.device,
        layout: str,
        decode: str,
        cascade: bool,
        kernels: str,
    ) -> None:
        self.groups, self.specs, self.page_size = groups, groups.specs, groups.page_size
        self.num_layers = len(self.specs)
        self.dtype, self.device, self.layout = dtype, device, layout
        self.kernels = kernels
        self.attention = CsrAttention(device, decode, kernels, cascade)
        k_scales = _per_layer("k_scale", scales[0], self.num_layers, kv_dtype)
        v_scales = _per_layer("v_scale", scales[1], self.num_layers, kv_dtype)
        self.scales = [
            (k_scales[source], (k_scales if self.specs[source].latent else v_scales)[source])
            for source in groups.sources
        ]

        # Views are made once: indexing a tensor costs as much as a small launch.
        self._planes: list[list[torch.Tensor]] = [[] for _ in groups.reaches]
        self.tensor, self.pages = self._allocate(groups.pages(num_pages), kv_dtype)
        self.saturated = torch.zeros(self.num_layers, dtype=torch.int32, device=device)
        self._tokens = [token_major(pools, layout) for pools in self.pages]
        self._flags = [flag if kv_dtype == FP8 else None for flag in self.saturated]
        self._attended = [spec.for_attention() for spec in self.specs]

    def checked_layer(self, layer: int) -> int:
        return whole_number("layer", layer, 0, self.num_layers - 1)

    def attend(
        self,
        index: int,
        batch: Batch,
        places: torch.Tensor,
        qkv: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
        scale: float | None,
        window: int | None,
        soft_cap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        (q, k, v), (k_pages, v_pages) = qkv, self._tokens[index]
        check_queries(q, places.shape[0], k_pages, (self.dtype,))
        self._check_new(index, places.shape[0], k, v)
        spec = self._as_called(index, window, soft_cap, sinks is not None)
        layer = Layer(spec, q.shape[1], self.page_size, self.dtype, self.tensor.dtype, self.layout)
        scales = Scales.checked(layer, scale, *self.scales[index])
        check_sinks(layer, sinks, self.device)
        if k is not None:
            pools = k_pages, None if v is None else v_pages
            append.using(self.kernels)(k, v, places, *pools, scales.k, scales.v, self._flags[index])
        return self.attention.run(batch, layer, q, self.pages[index], scales, sinks=sinks)

    def read(self, layer: int, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, ...]:
        stored = gather.using(self.kernels)(*self._tokens[layer], pages, length)
        if self.tensor.dtype != FP8:
            return stored
        return tuple(x.to(self.dtype) * s for x, s in zip(stored, self.scales[layer], strict=True))

    def copy_if_shared(self, group: int, table: SlotTable, slot: int, index: int) -> None:
        for planes in self._planes[group]:
            copy_if_shared.using(self.kernels)(table, slot, index, planes)

    def copy_from(
        self, source: "Pool", group: int, old_pages: torch.Tensor, new_pages: torch.Tensor
    ) -> None:
        for planes, source_planes in zip(self._planes[group], source._planes[group], strict=True):
            for plane, source_plane in zip(as_bytes(planes), as_bytes(source_planes), strict=True):
                plane[new_pages] = source_plane[old_pages]

    def _allocate(self, pages: list[int], dtype: torch.dtype) -> tuple[torch.Tensor, list[Pools]]:
        """One tensor, in which a group's pools of one shape adjoin, for one launch to copy."""
        users = defaultdict(list)
        for layer in dict.fromkeys(self.groups.sources):
            group = self.groups.group_of[layer]
            parts = page_shapes(self.specs[layer], self.page_size, self.layout)
            for part, page in enumerate(parts):
                users[group, page].append((layer, part))
        shapes = [(len(each), pages[group], *page) for (group, page), each in users.items()]
        starts = [0]
        for shape in shapes[:-1]:
            starts.append(starts[-1] + ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT)
        tensor = _zeros(starts[-1] + math.prod(shapes[-1]), dtype, self.device)

        found: dict[tuple[int, int], torch.Tensor] = {}
        for ((group, _), each), shape, start in zip(users.items(), shapes, starts, strict=True):
            block = tensor[start : start + math.prod(shape)].view(shape)
            self._planes[group].append(block.flatten(2))
            found.update(zip(each, block, strict=True))
        return tensor, [
            (k := found[source, 0], k[..., : spec.v_dim] if spec.latent else found[source, 1])
            for spec, source in zip(self.specs, self.groups.sources, strict=True)
        ]

    def _check_new(
        self, index: int, tokens: int, k: torch.Tensor | None, v: torch.Tensor | None
    ) -> None:
        spec = self.specs[index]
        if spec.shares_kv_with is not None:
            if k is not None or v is not None:
                raise ValueError(f"layer {index} shares K and V, so k and v must be None")
            return
        check_tensor("k", k, (tokens, spec.num_kv_heads, spec.head_dim), (self.dtype,), self.device)
        check_new_values(spec, v, tokens, self.dtype, self.device)

    def _as_called(
        self, index: int, window: int | None, soft_cap: float | None, has_sinks: bool
    ) -> LayerSpec:
        """The layer's spec, with what one call adds to it."""
        spec = self._attended[index]
        if soft_cap is not None:
            spec = replace(spec, soft_cap=soft_cap)
        if has_sinks and not spec.sinks:
            spec = replace(spec, sinks=True)
        if window is not None:
            spec = replace(spec, window=window)
            kept = self.groups.reaches[self.groups.group_of[index]]
            if covering(kept, reach_of(spec, self.page_size)) != kept:
                raise ValueError(f"layer {index} keeps too few pages for a window of {window:,}")
        return spec


def _per_layer(name: str, scale: Scale, num_layers: int, kv_dtype: torch.dtype) -> list[float]:
    given = np.full(num_layers, scale) if isinstance(scale, Real) else np.asarray(scale)
    if given.shape != (num_layers,):
        raise ValueError(f"{name} must be one number, or one for each of {num_layers} layers")
    if kv_dtype != FP8 and (given != 1).any():
        raise ValueError(f"{name} applies only with kv_dtype={FP8}")
    return [positive_number(name, value) for value in given.tolist()]


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeroed, because some attention kernels load a page's unused end."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # NumPy leaves the zeroing to the operating system, so unused pages take no memory.
    return torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype)
