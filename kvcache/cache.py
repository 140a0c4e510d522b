"""The paged KV cache: an allocator that hands out pages, and a pool that holds their contents.

This is the API. To follow a token through a step, start at allocator.py.
"""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
import torch

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS
from slotwise.kvcache.allocator import KvSlot, PageAllocator
from slotwise.kvcache.attention.spec import LayerSpec
from slotwise.kvcache.checks import MAX_ROWS, MAX_SEQ_LEN, true_or_false, whole_number
from slotwise.kvcache.config import MAX_LAYERS, CacheConfig, LayerGroups, Scale
from slotwise.kvcache.pool import Pool
from slotwise.kvcache.step import Step
from slotwise.kvcache.transfer import capturing, read_back, upload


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
        groups = LayerGroups(specs, page_size, max_slots, max_seq_len)
        storage = dtype, kv_dtype, k_scale, v_scale, layout
        config = CacheConfig.checked(
            groups, num_pages, memory, *storage, device, kernels, decode, cascade
        )
        self._allocate(config)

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
        That is two steps' worth beyond their windows, so requests that each take a long step and
        then sit idle can cause `OutOfPages`. Choose a page size that divides every chunk, since a
        request holds `lcm(chunk, page_size)` tokens of a chunked layer.
        """
        groups = LayerGroups(
            specs, page_size, max_slots, max_seq_len, keep_every_page, max_step_tokens
        )
        storage = dtype, kv_dtype, k_scale, v_scale, layout
        config = CacheConfig.checked(
            groups, num_pages, memory, *storage, device, kernels, decode, cascade
        )
        cache = cls.__new__(cls)
        cache._allocate(config)
        return cache

    @torch.inference_mode(False)  # Otherwise the tensors could be written only in inference mode.
    def _allocate(self, config: CacheConfig) -> None:
        self.layers, self.page_size = config.groups.specs, config.groups.page_size
        self.num_pages, self.dtype = config.num_pages, config.dtype
        self.device, self.kernels = config.device, config.kernels
        # `PrefixIndex` and `DecodeGraph` are built on these two. They are no part of the API.
        self.pool = Pool(config)
        self.allocator = PageAllocator(config, self.pool)

    # Requests

    def acquire(self, request_id: int) -> KvSlot:
        """Give a new request the lowest vacant slot. Any u64 is an id."""
        return self.allocator.acquire(request_id)

    def release(self, request_id: int) -> None:
        """Free the request's slot, and those of its pages that nothing else holds."""
        self.allocator.release([request_id])

    def release_many(self, request_ids: Iterable[int]) -> None:
        """Release these requests together, in as many launches as one takes."""
        self.allocator.release(request_ids)

    def fork(self, request_id: int, new_id: int) -> KvSlot:
        """Start `new_id` with the same tokens. Full pages are shared; a partial one is copied."""
        return self.allocator.fork(request_id, new_id)

    def truncate(self, request_id: int, length: int) -> KvSlot:
        """Keep the first `length` tokens. A cut inside a shared page copies that page."""
        return self.allocator.truncate(request_id, length)

    def shortest_cut(self, request_id: int) -> int:
        """`truncate` takes 0, or any length from this on. It always takes the last step's start."""
        slot, _ = self.allocator.running_slot(request_id)
        return self.allocator.bounds.shortest_cut(slot)

    def copy_request(self, source: Self, request_id: int, new_id: int) -> None:
        """Give the empty request `new_id` a copy of all that a request of another cache holds."""
        if source.pool.config.page_format != self.pool.config.page_format:
            raise ValueError("the two caches store their pages differently")
        old_slot, length = source.allocator.running_slot(request_id)
        new_slot = self.allocator.empty_slot(new_id)
        whole_number("the copy's length (see max_seq_len)", length, 0, self.max_seq_len)
        old_pages = source.allocator.pages_of(old_slot)
        self.allocator.fill_with_free_pages(new_slot, [len(pages) for pages in old_pages], length)
        for group, pages in enumerate(self.allocator.pages_of(new_slot)):
            self.pool.copy_from(source.pool, group, old_pages[group], pages)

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
        (slot,), table = self.allocator.slots_of([request_id]), self.allocator.table
        length = table.max_seq_len if length is None else length
        length = whole_number("length", length, 1, table.max_seq_len)
        stops = [whole_number("a stop token", token, 0) for token in set(tokens)]
        if len(stops) > MAX_STOP_TOKENS:
            raise ValueError(
                f"{len(stops)} stop tokens are too many: the limit is {MAX_STOP_TOKENS}"
            )
        stops += [-1] * (MAX_STOP_TOKENS - len(stops))
        table.keeps_pages[slot].fill_(true_or_false("keep_pages", keep_pages))
        table.stop_lengths[slot].fill_(length)
        table.stop_tokens[slot].copy_(upload(stops, self.device))

    def widen(self, max_slots: int, max_seq_len: int) -> None:
        """Raise the two limits to at least these. Requests keep their slots and pages."""
        limits = (
            max(whole_number("max_slots", max_slots, 1, MAX_ROWS), self.max_slots),
            max(whole_number("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN), self.max_seq_len),
        )
        if limits != (self.max_slots, self.max_seq_len):
            self.allocator.widen(*limits)

    def tighten_bounds(self, max_lengths: Mapping[int, int]) -> None:
        """Tell the host that these requests are no longer than this, without asking the device.

        After a rollback it counts every draft token as kept, and would wait to learn otherwise.
        """
        slots = np.array(self.allocator.slots_of(max_lengths), int)
        with self.allocator:
            self.allocator.bounds.tighten(slots, np.array(list(max_lengths.values()), int))

    def free_expired_pages(self) -> None:
        """Free the pages behind each request's window or chunk now, and not at its next step."""
        self.allocator.free_expired_pages()

    # Steps

    def step(self, new_tokens: Mapping[int, int]) -> Step:
        """Commit `new_tokens[id]` more tokens for each request, in that order."""
        return Step(self.allocator, *self.allocator.step(new_tokens))

    def set_decoding(self, request_ids: Iterable[int] | None, num_rows: int | None = None) -> None:
        """Choose the rows of `decode_step`, padded to `num_rows`. A released one becomes padding.

        None restores the default: every live request, oldest first.
        """
        self.allocator.set_decoding(request_ids, num_rows)

    def decode_step(self, tokens_per_row: int = 1) -> Step:
        """Commit one more token a row, or a few draft tokens to verify. Nothing is uploaded.

        In a CUDA graph, a row that finds no room stalls instead of raising. The host cannot count
        the replays of your own graph, so from then on each call that takes or counts pages waits.
        """
        tokens_per_row = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        allocator = self.allocator
        if not capturing(self.device):
            return Step(allocator, *allocator.decode(tokens_per_row))
        longest = allocator.table.longest
        lengths = np.full(allocator.num_decode_rows(), longest)
        outputs = allocator.decode_for_graph(lengths, tokens_per_row, longest, "caller")
        return Step(allocator, *outputs)

    # Look-ups, which may wait for the device

    def slot(self, request_id: int) -> KvSlot:
        (slot,), bounds = self.allocator.slots_of([request_id]), self.allocator.bounds
        bounds.catch_up()
        return KvSlot(int(request_id), slot, int(bounds.lengths[slot]))

    def read(self, request_id: int, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy of the request's K and V, each `[position, heads, head_dim]`.

        A layer that has given up pages has only the last tokens.
        """
        group, slot = self.pool.group_of(layer), self.slot(request_id)
        pages = self.allocator.pages_of(slot.kv_cache_idx)[group]
        unused = -slot.position % self.page_size
        return self.pool.read(layer, pages, len(pages) * self.page_size - unused)

    def layer_pages(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's K and V pools themselves, in the cache's layout, for other kernels."""
        return self.pool.pages[self.pool.checked_layer(layer)]

    @property
    def free_pages(self) -> int:
        """How many of `num_pages` are free. They are the pages of the layers that see furthest."""
        self.allocator.recover_if_dirty()
        self.allocator.bounds.catch_up()
        return self.allocator.bounds.groups[0].free_pages

    def has_room(self, pages: int) -> bool:
        """Whether requests can grow by so many pages. Waits only if the host's count is short."""
        return self.allocator.has_room(pages)

    def finished(self) -> list[int]:
        """The requests that `Step.retire` has finished."""
        return self._flagged(self.allocator.table.finished)

    def stalled(self) -> list[int]:
        """The requests that found no room in their latest step."""
        return self._flagged(self.allocator.table.stalled)

    # Another thread may read these. They must not call `recover_if_dirty`, which would take a
    # change in progress for an interrupted one.

    @property
    def request_ids(self) -> list[int]:
        return list(self.allocator.slots)

    @property
    def max_slots(self) -> int:
        return self.allocator.table.positions.shape[0]

    @property
    def max_seq_len(self) -> int:
        return self.allocator.table.max_seq_len

    @property
    def max_pages_per_request(self) -> int:
        """The most of `num_pages` that a request holds at once, if every layer frees old pages."""
        return self.pool.groups.max_pages(slots=1)

    @property
    def saturated(self) -> torch.Tensor:
        """`[num_layers]` on the device: 1 once the layer has clamped a K or V to fit FP8."""
        return self.pool.saturated

    @property
    def attention_backends(self) -> list[str]:
        """The attention backends that have really run."""
        return self.pool.selector.backends

    def _flagged(self, flags: torch.Tensor) -> list[int]:
        self.allocator.recover_if_dirty()
        (flags_cpu,) = read_back(flags)
        return [request_id for request_id, slot in self.allocator.slots.items() if flags_cpu[slot]]
