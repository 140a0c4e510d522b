"""Which layers share a page table, and how many pages each such group gets."""

import bisect
import math
from collections.abc import Iterable

import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.slot_table import EVERY_PAGE, Reach, SlotTable
from slotwise.kvcache.attention.spec import LayerSpec
from slotwise.kvcache.checks import (
    INT32_MAX,
    MAX_PAGE_SIZE,
    MAX_ROWS,
    MAX_SEQ_LEN,
    true_or_false,
    whole_number,
)

MAX_LAYERS = 1 << 14


class LayerGroups:
    """Layers with one reach form a group. The group that sees furthest is first, and leads.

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
            reach = EVERY_PAGE if keep_every_page else reach_of(spec, self.page_size)
            kept[source] = covering(kept.get(source, reach), reach)
        self.reaches = sorted(set(kept.values()), key=lambda r: (r.most_behind, r), reverse=True)
        self.group_of = [self.reaches.index(kept[source]) for source in self.sources]

    def pages(self, num_pages: int) -> list[int]:
        """Each group's pages."""
        usable = (self.most_pages(reach, self.max_slots) for reach in self.reaches[1:])
        return [num_pages, *(min(num_pages, pages) for pages in usable)]

    def most_pages(self, reach: Reach, slots: int) -> int:
        """What so many slots can use in a group: the reach of each, and two steps' worth.

        A step's pages are given up only as the next begins, and `has_room` does not count on that.
        """
        return slots * (reach.most_behind + 1) + 2 * self.step_pages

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


def reach_of(spec: LayerSpec, page_size: int) -> Reach:
    if spec.chunk:  # attention finds the chunks' edges by counting from the first listed key
        return Reach(0, math.lcm(spec.chunk, page_size) // page_size)
    return Reach(ceil_div(spec.window - 1, page_size)) if spec.window else EVERY_PAGE


def covering(one: Reach, other: Reach) -> Reach:
    """What serves two layers that read the same pages."""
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
