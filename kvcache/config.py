"""A cache's settings, and which of its layers share a page table."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, choose
from slotwise.kernels.paging.append import FP8
from slotwise.kernels.paging.slot_table import EVERY_PAGE, Reach, SlotTable
from slotwise.kvcache.attention.spec import LayerSpec, check_storage
from slotwise.kvcache.checks import (
    INT32_MAX,
    MAX_PAGE_SIZE,
    MAX_ROWS,
    MAX_SEQ_LEN,
    checked_device,
    positive_number,
    true_or_false,
    whole_number,
)
from slotwise.kvcache.sizes import bytes_in

Scale = float | Sequence[float]  # one number, or one for each layer

MAX_LAYERS = 1 << 14


class LayerGroups:
    """Layers with the same window or chunk form a group, like vLLM's KV cache groups.

    Each group has its own pages and page table. The group that sees furthest comes first.

    >>> specs = [LayerSpec(8, 128, window=1024)] * 5 + [LayerSpec(8, 128)]
    >>> groups = LayerGroups(specs, 16, max_slots=8, max_seq_len=32768, max_step_tokens=2048)
    >>> groups.group_of, groups.pages(16384)
    ([1, 1, 1, 1, 1, 0], [16384, 792])
    """

    def __init__(
        self,
        specs: Iterable[LayerSpec],
        page_size: int,
        max_slots: int,
        max_seq_len: int,
        keep_every_page: bool = False,
        max_step_tokens: int | None = None,
    ) -> None:
        self.specs = tuple(specs)
        whole_number("the number of layers", len(self.specs), 1, MAX_LAYERS)
        self.page_size = whole_number("page_size", page_size, 1, MAX_PAGE_SIZE)
        self.max_slots = whole_number("max_slots", max_slots, 1, MAX_ROWS)
        self.max_seq_len = whole_number("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN)
        self.step_pages = INT32_MAX  # the most that one step takes
        if max_step_tokens is not None:
            tokens = whole_number("max_step_tokens", max_step_tokens, 1)
            self.step_pages = ceil_div(tokens, self.page_size) + self.max_slots

        self.sources = _sources(self.specs)  # the layer that stores each one's K and V
        keep_every_page = true_or_false("keep_every_page", keep_every_page)
        kept: dict[int, Reach] = {}
        for spec, source in zip(self.specs, self.sources, strict=True):
            reach = EVERY_PAGE if keep_every_page else _reach_of(spec, self.page_size)
            kept[source] = _covering(kept.get(source, reach), reach)
        self.reaches = sorted(set(kept.values()), key=lambda r: (r.most_behind, r), reverse=True)
        self.group_of = [self.reaches.index(kept[source]) for source in self.sources]

    def pages(self, num_pages: int) -> list[int]:
        """Each group's pages."""
        usable = (self.max_pages(self.max_slots, group) for group in range(1, len(self.reaches)))
        return [num_pages, *(min(num_pages, pages) for pages in usable)]

    def max_pages(self, slots: int, group: int = 0) -> int:
        """The pages that so many slots can use: the reach of each, and two steps' worth.

        A step's pages are given up only as the next begins, and `has_room` does not count on that.
        """
        return slots * (self.reaches[group].most_behind + 1) + 2 * self.step_pages

    def keeps_pages_for(self, layer: int, spec: LayerSpec) -> bool:
        """Whether the layer's group keeps every page that a query would see under `spec`."""
        kept = self.reaches[self.group_of[layer]]
        return _covering(kept, _reach_of(spec, self.page_size)) == kept

    def tables(self, num_pages: int, device: torch.device) -> list[SlotTable]:
        sizes = self.max_slots, num_pages, self.page_size, self.max_seq_len
        leader = SlotTable.empty(*sizes, device, self.reaches[0])
        return [leader, *map(leader.follower, self.pages(num_pages)[1:], self.reaches[1:])]

    def pool_bytes(self, num_pages: int, itemsize: int) -> int:
        pages, layers = self.pages(num_pages), zip(self.specs, self.group_of, strict=True)
        numbers = sum(spec.numbers_per_token * pages[group] for spec, group in layers)
        return numbers * self.page_size * itemsize

    def pages_in(self, budget: int, itemsize: int) -> int:
        """The largest `num_pages` whose pool takes no more than `budget` bytes; perhaps 0."""
        sizes = range(1, INT32_MAX + 1)
        return bisect.bisect(sizes, budget, key=lambda pages: self.pool_bytes(pages, itemsize))


@dataclass(frozen=True)
class CacheConfig:
    """The arguments of `PagedKvCache`, checked, with each default and each "auto" resolved."""

    groups: LayerGroups
    num_pages: int  # of the first group
    dtype: torch.dtype
    kv_dtype: torch.dtype
    scales: list[tuple[float, float]]  # each layer's for K and for V
    device: torch.device
    layout: str
    kernels: str
    decode: str
    cascade: bool

    @classmethod
    def checked(
        cls,
        groups: LayerGroups,
        num_pages: int | None,
        memory: int | str | None,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None,
        k_scale: Scale,
        v_scale: Scale,
        layout: str,
        device: torch.device | str,
        kernels: str,
        decode: str,
        cascade: bool,
    ) -> Self:
        check_storage(dtype, kv_dtype, layout)
        kv_dtype, device = kv_dtype or dtype, checked_device(device)
        kernels = choose(kernels, device)
        if (num_pages is None) == (memory is None):
            raise ValueError("size the pool with one of num_pages and memory")
        if memory is not None:
            num_pages = groups.pages_in(bytes_in(memory, device), kv_dtype.itemsize)
            if not num_pages:
                one = groups.pool_bytes(1, kv_dtype.itemsize)
                raise ValueError(f"memory={memory!r} holds no page: one takes {one:,} bytes")
        pages = whole_number("num_pages", num_pages, 1)
        scales = _scales(groups, k_scale, v_scale, kv_dtype)
        return cls(groups, pages, dtype, kv_dtype, scales, device, layout, kernels, decode, cascade)

    @property
    def page_format(self) -> tuple:
        """Pages can be copied between two caches for which this is equal."""
        layers = self.groups.specs, self.groups.reaches, self.groups.page_size
        return *layers, self.layout, self.kv_dtype, self.scales, self.device


def _scales(
    groups: LayerGroups, k_scale: Scale, v_scale: Scale, kv_dtype: torch.dtype
) -> list[tuple[float, float]]:
    def per_layer(name: str, scale: Scale) -> list[float]:
        count = len(groups.specs)
        given = np.full(count, scale) if isinstance(scale, Real) else np.asarray(scale)
        if given.shape != (count,):
            raise ValueError(f"{name} must be one number, or one for each of {count} layers")
        if kv_dtype != FP8 and (given != 1).any():
            raise ValueError(f"{name} applies only with kv_dtype={FP8}")
        return [positive_number(name, value) for value in given.tolist()]

    k, v = per_layer("k_scale", k_scale), per_layer("v_scale", v_scale)
    return [(k[n], k[n] if groups.specs[n].latent else v[n]) for n in groups.sources]


def _reach_of(spec: LayerSpec, page_size: int) -> Reach:
    if spec.chunk:  # Attention finds the chunks' edges by counting from the first listed key.
        return Reach(0, math.lcm(spec.chunk, page_size) // page_size)
    return Reach(ceil_div(spec.window - 1, page_size)) if spec.window else EVERY_PAGE


def _covering(one: Reach, other: Reach) -> Reach:
    """The reach that serves two layers which read the same pages."""
    if one.alignment == other.alignment == 1:
        return max(one, other)
    return one if one == other else EVERY_PAGE


def _sources(specs: tuple[LayerSpec, ...]) -> list[int]:
    def stored(spec: LayerSpec) -> tuple:
        return spec.num_kv_heads, spec.head_dim, spec.v_dim, spec.latent

    sources: list[int] = []
    for layer, spec in enumerate(specs):
        if not isinstance(spec, LayerSpec):
            raise TypeError(f"layer {layer} must be a LayerSpec, not {type(spec).__name__}")
        source = spec.shares_kv_with
        if source is not None and source >= layer:
            raise ValueError(f"layer {layer} shares K and V with {source}, which is not before it")
        if source is not None and stored(spec) != stored(specs[source]):
            raise ValueError(f"layer {layer} shares K and V with {source}, whose shape differs")
        sources.append(layer if source is None else sources[source])
    return sources
