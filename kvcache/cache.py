"""The paged KV cache: an allocator that hands out pages, and a pool that holds their contents."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
import torch

from slotwise.kernels.launch import choose
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.allocator import KvSlot, PageAllocator
from slotwise.kvcache.attention.spec import LayerSpec, check_storage
from slotwise.kvcache.checks import (
    MAX_ROWS,
    MAX_SEQ_LEN,
    checked_device,
    whole_number,
)
from slotwise.kvcache.groups import MAX_LAYERS, LayerGroups
from slotwise.kvcache.pool import Pool, Scale
from slotwise.kvcache.sizes import bytes_in
from slotwise.kvcache.step import Step, batches_of
from slotwise.kvcache.transfer import capturing, read_back


class PagedKvCache:
    """K and V for many requests, in pages that the device itself hands out.

    Size the pool with `num_pages`, or with `memory`: bytes, "2GiB", or "25%" of what is free.
    Use a cache from one thread and one stream at a time.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        num_pages: int | None = None,
        page_size: int = 16,
        max_slots: int = 64,
        max_seq_len: int = 8192,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
        layout: str = "NHD",
        kernels: str = "auto",
        *,
        memory: int | str | None = None,
        kv_dtype: torch.dtype | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        decode: str = "auto",
        cascade: bool = False,
    ) -> None:
        layers = whole_number("num_layers", num_layers, 1, MAX_LAYERS)
        specs = [LayerSpec(num_kv_heads, head_dim)] * layers
        self._allocate(
            LayerGroups(specs, page_size, max_slots, max_seq_len), num_pages, memory,
            dtype, kv_dtype, (k_scale, v_scale), device, layout, decode, cascade, kernels,
        )  # fmt: skip

    @classmethod
    def for_layers(
        cls,
        specs: Iterable[LayerSpec],
        num_pages: int | None = None,
        page_size: int = 16,
        max_slots: int = 64,
        max_seq_len: int = 8192,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
        layout: str = "NHD",
        kernels: str = "auto",
        *,
        memory: int | str | None = None,
        kv_dtype: torch.dtype | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        decode: str = "auto",
        cascade: bool = False,
        keep_every_page: bool = False,
        max_step_tokens: int | None = None,
    ) -> Self:
        """A cache for layers that differ. Pages behind a window or chunk go back to the pool.

        `num_pages` is what the layers that see furthest get. So do the others, unless they are told
        `max_step_tokens`, the most new tokens in one step: then they get only what they can use.
        """
        groups = LayerGroups(
            specs, page_size, max_slots, max_seq_len, keep_every_page, max_step_tokens
        )
        cache = cls.__new__(cls)
        cache._allocate(
            groups, num_pages, memory,
            dtype, kv_dtype, (k_scale, v_scale), device, layout, decode, cascade, kernels,
        )  # fmt: skip
        return cache

    @torch.inference_mode(False)  # or the tensors could be written only in inference mode
    def _allocate(
        self, groups: LayerGroups, num_pages: int | None, memory: int | str | None,
        dtype: torch.dtype, kv_dtype: torch.dtype | None, scales: tuple[Scale, Scale],
        device: torch.device | str, layout: str, decode: str, cascade: bool, kernels: str,
    ) -> None:  # fmt: skip
        check_storage(dtype, kv_dtype, layout)
        kv_dtype = kv_dtype or dtype
        self.layers, self.page_size = groups.specs, groups.page_size
        self.dtype, self.device = dtype, checked_device(device)
        self.kernels = choose(kernels, self.device)
        if (num_pages is None) == (memory is None):
            raise ValueError("size the pool with one of num_pages and memory")
        if memory is not None:
            num_pages = groups.pages_in(bytes_in(memory, self.device), kv_dtype.itemsize)
            if not num_pages:
                one = groups.pool_bytes(1, kv_dtype.itemsize)
                raise ValueError(f"memory={memory!r} holds no page: one takes {one:,} bytes")
        self.num_pages = whole_number("num_pages", num_pages, 1)

        self._pool = pool = Pool(
            groups, self.num_pages, dtype, kv_dtype, scales,
            self.device, layout, decode, cascade, self.kernels,
        )  # fmt: skip
        tables = groups.tables(self.num_pages, self.device)
        self._allocator = PageAllocator(
            tables, groups.step_pages, pool.kernels, pool.copy_if_shared
        )

    # Requests

    def acquire(self, request_id: int) -> KvSlot:
        """Give a new request the lowest vacant slot. Any u64 is an id."""
        return self._allocator.acquire(request_id)

    def release(self, request_id: int) -> None:
        """Free the request's slot, and those of its pages that nothing else holds."""
        self._allocator.release([request_id])

    def release_many(self, request_ids: Iterable[int]) -> None:
        """Release these requests together, in as many launches as one takes."""
        self._allocator.release(request_ids)

    def fork(self, request_id: int, new_id: int) -> KvSlot:
        """Start `new_id` with the same tokens. Full pages are shared; a partial one is copied."""
        return self._allocator.fork(request_id, new_id)

    def truncate(self, request_id: int, length: int) -> KvSlot:
        """Keep the first `length` tokens. A cut inside a shared page copies that page."""
        return self._allocator.truncate(request_id, length)

    def shortest_cut(self, request_id: int) -> int:
        """`truncate` takes 0, or any length from this on. It always takes the last step's start."""
        slot, _ = self._allocator.running_slot(request_id)
        return self._allocator.state.bounds.shortest_cut(slot)

    def stop_when(
        self,
        request_id: int,
        length: int | None = None,
        tokens: Iterable[int] = (),
        *,
        keep_pages: bool = False,
    ) -> None:
        """Have `Step.retire` finish the request at position `length`, or on one of `tokens`.

        With `keep_pages` it holds its pages until it is released, so that they can be published.
        """
        self._allocator.stop_when(request_id, length, tokens, keep_pages)

    def widen(self, max_slots: int, max_seq_len: int) -> None:
        """Raise the two limits to at least these. Requests keep their slots and pages."""
        limits = (
            max(whole_number("max_slots", max_slots, 1, MAX_ROWS), self.max_slots),
            max(whole_number("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN), self.max_seq_len),
        )
        if limits != (self.max_slots, self.max_seq_len):
            self._allocator.widen(*limits)

    # Steps

    def step(self, new_tokens: Mapping[int, int]) -> Step:
        """Commit `new_tokens[id]` more tokens for each request, in that order."""
        stepper = self._allocator.stepper
        advance = stepper.step(new_tokens)
        return Step(stepper, self._pool, advance, batches_of(advance, is_prefill=True))

    def set_decoding(self, request_ids: Iterable[int] | None, num_rows: int | None = None) -> None:
        """Choose the rows of `decode_step`, padded to `num_rows`. A released one becomes padding.

        None restores the default: every live request, oldest first.
        """
        self._allocator.stepper.set_decoding(request_ids, num_rows)

    def decode_step(self, tokens_per_row: int = 1) -> Step:
        """Commit one more token a row, or a few drafts to verify. Nothing crosses to the device.

        In a CUDA graph, a row that finds no room stalls instead of raising.
        """
        tokens_per_row = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        stepper = self._allocator.stepper
        rows = stepper.count_decode_rows()
        if capturing(self.device):
            longest = stepper.state.table.longest
            advance = stepper.decode_for_graph(np.full(rows, longest), tokens_per_row, longest)
            stepper.state.bounds.caller_replays = True
            batches = batches_of(advance, replayed_by="caller", max_kv_len=longest)
        else:
            advance = stepper.decode(rows, tokens_per_row, stall=False)
            batches = batches_of(advance)
        return Step(stepper, self._pool, advance, batches)

    # Look-ups, which may wait for the device

    def slot(self, request_id: int) -> KvSlot:
        state = self._allocator.state
        slot = state.ids.slot_of(request_id)
        state.bounds.catch_up()
        return KvSlot(int(request_id), slot, int(state.bounds.lengths[slot]))

    def read(self, request_id: int, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy of the request's K and V, each `[position, heads, head_dim]`.

        A layer that has given up pages has only the last tokens.
        """
        layer, slot = self._pool.checked_layer(layer), self.slot(request_id)
        pages = self._allocator.pages_of(slot.kv_cache_idx)[self._pool.groups.group_of[layer]]
        unused = -slot.position % self.page_size
        k, v = self._pool.read(layer, pages, len(pages) * self.page_size - unused)
        return k, v

    def layer_pages(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's K and V pools themselves, in the cache's layout, for other kernels."""
        return self._pool.pages[self._pool.checked_layer(layer)]

    @property
    def free_pages(self) -> int:
        """Of `num_pages`: those of the layers that see furthest."""
        bounds = self._allocator.state.bounds
        bounds.catch_up()
        return bounds.groups[0].free_pages

    def has_room(self, pages: int) -> bool:
        """Whether requests can grow by so many pages. Waits only if the host's count is short."""
        return self._allocator.state.bounds.has_room(pages)

    def finished(self) -> list[int]:
        """The requests that `Step.retire` has finished."""
        return self._flagged(self._allocator.state.table.finished)

    def stalled(self) -> list[int]:
        """The requests that found no room in their latest step."""
        return self._flagged(self._allocator.state.table.stalled)

    @property
    def request_ids(self) -> list[int]:
        return self._allocator.request_ids

    @property
    def max_slots(self) -> int:
        return self._allocator.max_slots

    @property
    def max_seq_len(self) -> int:
        return self._allocator.max_seq_len

    @property
    def saturated(self) -> torch.Tensor:
        """`[num_layers]` on the device: 1 once the layer has clamped a K or V to fit FP8."""
        return self._pool.saturated

    @property
    def attention_backends(self) -> list[str]:
        """The attention backends that have really run."""
        return self._pool.attention.backends

    def _flagged(self, flags: torch.Tensor) -> list[int]:
        (flags_cpu,), slots = read_back(flags), self._allocator.state.ids.slots
        return [request_id for request_id, slot in slots.items() if flags_cpu[slot]]


def parts_of(cache: PagedKvCache) -> tuple[PageAllocator, Pool]:
    """For what is built on a cache. Not attributes, which would make them public."""
    return cache._allocator, cache._pool
