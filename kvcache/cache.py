"""The paged KV cache: requests, their slots, and the steps that advance them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from slotwise.kernels.append import FP8
from slotwise.kernels.launch import ceil_div, choose
from slotwise.kernels.slot_table import MAX_STOP_TOKENS, SlotTable
from slotwise.kernels.step import StepArrays
from slotwise.kvcache.batch import Batch
from slotwise.kvcache.checks import FLOAT_DTYPES, one_of, whole_number
from slotwise.kvcache.decode_rows import DecodeRows
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.ledger import Ledger
from slotwise.kvcache.metadata import FlashInferKvMetadata
from slotwise.kvcache.pool import Pool, Scale
from slotwise.kvcache.roster import Roster
from slotwise.kvcache.sizes import pages_in_budget
from slotwise.kvcache.step import Step
from slotwise.kvcache.transfer import capturing, read_back, upload

MAX_SLOTS = 1 << 16
MAX_SEQ_LEN = 1 << 30
MAX_PAGE_SIZE = 1 << 24
MAX_TOKENS_PER_ROW = 64


@dataclass(frozen=True)
class KvSlot:
    request_id: int
    kv_cache_idx: int
    position: int  # tokens committed


class PagedKvCache:
    """K and V for many requests, in pages that the device itself hands out.

    Size the pool with `num_pages`, or with `memory`: bytes, "2GiB", or "25%" of what is free.
    Use a cache from one thread and one stream at a time.
    """

    @torch.inference_mode(False)  # or the tensors could be written only in inference mode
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
    ) -> None:
        layers = whole_number("num_layers", num_layers, 1, 1 << 14)
        heads = whole_number("num_kv_heads", num_kv_heads, 1, 1 << 14)
        head_dim = whole_number("head_dim", head_dim, 1, 1 << 14)
        self.page_size = whole_number("page_size", page_size, 1, MAX_PAGE_SIZE)
        self.max_slots = whole_number("max_slots", max_slots, 1, MAX_SLOTS)
        self.max_seq_len = whole_number("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN)
        one_of("dtype", dtype, FLOAT_DTYPES)
        one_of("kv_dtype", kv_dtype, (None, dtype, FP8))
        kv_dtype = kv_dtype or dtype
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError("device is 'cuda', but torch sees no GPU: pass device='cpu'")
        self.dtype, self.device = dtype, torch.empty(0, device=device).device  # with its index
        self.kernels = choose(kernels, self.device)
        if (num_pages is None) == (memory is None):
            raise ValueError("size the pool with one of num_pages and memory")
        if memory is not None:
            page_bytes = layers * 2 * self.page_size * heads * head_dim * kv_dtype.itemsize
            num_pages = pages_in_budget(memory, page_bytes, self.device)
        self.num_pages = whole_number("num_pages", num_pages, 1)

        self._pool = Pool(
            (layers, self.num_pages, self.page_size, heads, head_dim),
            dtype, kv_dtype, (k_scale, v_scale), self.device, layout, decode, self.kernels,
        )  # fmt: skip
        self._table = SlotTable.empty(
            self.max_slots, self.num_pages, self.page_size, self.max_seq_len, self.device
        )
        self._kernels = self._pool.kernels
        self._roster = Roster(self.max_slots)
        self._ledger = Ledger(self._table, self._roster)
        self._rows = DecodeRows(self._table)
        self._decodes_all, self._rows_outdated = True, False
        self._epoch = 0  # steps of earlier epochs are stale
        self._decode_epoch = -1

    # Requests

    def acquire(self, request_id: int) -> KvSlot:
        """Give a new request the lowest vacant slot. Any u64 is an id."""
        request_id, slot = self._roster.add(request_id)
        self._table.reset(slot, request_id)
        self._ledger.running[slot] = self._ledger.exact[slot] = True
        self._rows_outdated = self._decodes_all
        return KvSlot(request_id, slot, 0)

    def release(self, request_id: int) -> None:
        """Free the request's slot, and those of its pages that nothing else holds."""
        slot = self._roster.slot_of(request_id)
        self._shrink(slot, 0)
        self._rows.remove(slot)
        self._rows_outdated = self._decodes_all
        self._roster.remove(request_id)

    def fork(self, request_id: int, new_id: int) -> KvSlot:
        """Start `new_id` with the same tokens. Full pages are shared; a partial one is copied."""
        parent, length = self._running_slot(request_id)
        full_pages, remainder = divmod(length, self.page_size)
        self._roster.check_admits(new_id)
        if remainder:
            self._ledger.require_pages(1, "the fork")
        child = self.acquire(new_id)
        self._ledger.share(parent, full_pages)
        pages = self._table.page_table[parent, : ceil_div(length, self.page_size)]
        self._start_from(child.kv_cache_idx, pages, length)
        return KvSlot(child.request_id, child.kv_cache_idx, length)

    def truncate(self, request_id: int, length: int) -> KvSlot:
        """Keep the first `length` tokens. A cut inside a shared page copies that page."""
        slot, position = self._running_slot(request_id)
        length = whole_number(f"length (request {request_id} has {position})", length, 0, position)
        last, remainder = divmod(length, self.page_size)
        cuts_shared_page = remainder and last < self._ledger.shared_pages[slot]
        if cuts_shared_page and not self._ledger.has_room(1):
            pages = self._table.page_table[slot, last : ceil_div(position, self.page_size)]
            # A page of its own will do: the cut one needs no copy, and a later one becomes free.
            if read_back(self._table.ref_counts[pages])[0].min() > 1:
                self._ledger.require_pages(1, "a cut inside a shared page")
        self._shrink(slot, length)
        if cuts_shared_page:
            self._unshare(slot, last)
        return KvSlot(int(request_id), slot, length)

    def stop_when(
        self, request_id: int, length: int | None = None, tokens: Iterable[int] = ()
    ) -> None:
        """Have `Step.retire` finish the request at position `length`, or on one of `tokens`."""
        slot = self._roster.slot_of(request_id)
        length = self.max_seq_len if length is None else length
        length = whole_number("length", length, 1, self.max_seq_len)
        stops = [whole_number("a stop token", token, 0) for token in set(tokens)]
        if len(stops) > MAX_STOP_TOKENS:
            raise ValueError(
                f"{len(stops)} stop tokens are too many: the limit is {MAX_STOP_TOKENS}"
            )
        stops += [-1] * (MAX_STOP_TOKENS - len(stops))
        self._table.stop_lengths[slot].fill_(length)
        self._table.stop_tokens[slot].copy_(upload(stops, self.device))

    # Steps

    def step(self, new_tokens: Mapping[int, int]) -> Step:
        """Commit `new_tokens[id]` more tokens for each request, in that order."""
        if capturing(self.device):
            raise KvCacheError(
                "step() uploads its batch, so a graph cannot hold it: decode_step can"
            )
        if not new_tokens:
            raise ValueError("a step needs at least one request")
        slots = np.array([self._roster.slot_of(request_id) for request_id in new_tokens])
        counts = np.array([whole_number("new tokens", count, 1) for count in new_tokens.values()])
        self._ledger.settle(slots)
        lengths = self._ledger.reserve(slots, counts)

        qo_indptr = np.concatenate([[0], counts.cumsum()])
        longest = max(counts.max(), ceil_div(lengths.max(), self.page_size))
        with self._ledger.launching(slots):
            inputs = upload(slots, self.device), upload(qo_indptr, self.device)
            arrays = StepArrays.empty(*inputs, int(qo_indptr[-1]), self._ledger.pages(lengths))
            self._kernels.step(self._table, arrays, int(longest))
        self._epoch += 1
        return Step(self, arrays, Batch(self._metadata(arrays), qo_indptr, lengths), slots)

    def set_decoding(self, request_ids: Iterable[int] | None, num_rows: int | None = None) -> None:
        """Choose the rows of `decode_step`, padded to `num_rows`. A released one becomes padding.

        None restores the default: every live request, oldest first.
        """
        slots = [
            self._roster.slot_of(each)
            for each in (self._roster.slots if request_ids is None else request_ids)
        ]
        if len(set(slots)) < len(slots):
            repeated = self._roster.request_in(int(np.bincount(slots).argmax()))
            raise ValueError(f"request {repeated} is repeated")
        if request_ids is None and num_rows is not None:
            raise ValueError("num_rows needs a list of requests")
        num_rows = len(slots) if num_rows is None else num_rows
        self._rows.assign(slots, whole_number("num_rows", num_rows, len(slots), self.max_slots))
        self._decodes_all, self._rows_outdated = request_ids is None, False
        if self._epoch == self._decode_epoch:  # that step's rows have just been overwritten
            self._epoch += 1

    def decode_step(self, tokens_per_row: int = 1) -> Step:
        """Commit one more token a row, or a few drafts to verify. Nothing crosses to the device.

        In a CUDA graph, a row that finds no room stalls instead of raising.
        """
        fan = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        rows = self._count_decode_rows()
        self._rows.arrays(rows, fan)  # may be refused, so it comes before any change
        if capturing(self.device):
            self._ledger.blind = True
            return self._launch_decode(
                rows, fan, np.full(rows, self._table.longest), self._table.longest
            )
        return self._launch_decode(
            rows, fan, self._ledger.reserve(self._rows.slots_cpu[:rows], fan)
        )

    # Look-ups, which may wait for the device

    def slot(self, request_id: int) -> KvSlot:
        slot = self._roster.slot_of(request_id)
        self._ledger.catch_up()
        return KvSlot(int(request_id), slot, int(self._ledger.lengths[slot]))

    def read(self, request_id: int, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy of the request's K and V, each `[position, heads, head_dim]`."""
        layer, slot = self._pool.checked_layer(layer), self.slot(request_id)
        k, v = self._pool.read(layer, self._table.page_table[slot.kv_cache_idx], slot.position)
        return k, v

    def layer_pages(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's K and V pools themselves, in the cache's layout, for other kernels."""
        return self._pool.pages[self._pool.checked_layer(layer)]

    @property
    def free_pages(self) -> int:
        self._ledger.catch_up()
        return self._ledger.free_pages

    def has_room(self, pages: int) -> bool:
        """Whether so many pages are free. Waits only if the host's own count falls short."""
        return self._ledger.has_room(pages)

    def finished(self) -> list[int]:
        """The requests that `Step.retire` has finished."""
        return self._flagged(self._table.finished)

    def stalled(self) -> list[int]:
        """The requests that found no room in their latest step."""
        return self._flagged(self._table.stalled)

    @property
    def request_ids(self) -> list[int]:
        return list(self._roster.slots)

    @property
    def attention_backends(self) -> list[str]:
        """The attention backends that have really run."""
        return self._pool.attention.backends

    # The rest is shared with DecodeGraph and PrefixIndex

    def _count_decode_rows(self) -> int:
        if self._rows_outdated:
            if capturing(self.device):
                raise KvCacheError("call set_decoding before capturing decode_step")
            self.set_decoding(None)
        if not self._rows.count:
            raise ValueError("there is no request to decode")
        return self._rows.count

    def _launch_decode(
        self,
        rows: int,
        fan: int,
        lengths: np.ndarray,
        ceiling: int | None = None,
        supervised: bool = False,
    ) -> Step:
        arrays, slots = self._rows.arrays(rows, fan), self._rows.slots_cpu[:rows]
        longest = ceil_div(ceiling or int(lengths.max()), self.page_size)
        with self._ledger.launching(slots):
            self._kernels.step(self._table, arrays, longest)
        self._epoch = self._decode_epoch = self._epoch + 1
        exact = ceiling is None and bool(self._ledger.exact[slots].all())
        if exact and fan > 1:
            lengths = np.maximum(lengths[:, None] + np.arange(1 - fan, 1), 0).ravel()
        elif fan > 1:
            lengths = lengths.repeat(fan)
        queries = np.arange(rows * fan + 1)
        batch = Batch(self._metadata(arrays), queries, lengths, exact, True, ceiling, supervised)
        return Step(self, arrays, batch, slots)

    def _metadata(self, arrays: StepArrays) -> FlashInferKvMetadata:
        csr = arrays.indptr, arrays.indices, arrays.last_page_len
        return FlashInferKvMetadata(*csr, self.page_size)

    def _start_from(self, slot: int, pages: torch.Tensor, length: int) -> None:
        """Fill an empty slot with pages that others hold."""
        self._kernels.share_pages(self._table, pages, self._table.page_table[slot])
        self._table.positions[slot].fill_(length)
        self._ledger.lengths[slot] = length
        self._ledger.share(slot, length // self.page_size)
        self._epoch += 1
        if length % self.page_size:
            self._unshare(slot, length // self.page_size)

    def _unshare(self, slot: int, index: int) -> None:
        """Only full pages stay shared, so that a step never has to copy."""
        self._kernels.unshare_page(self._table, slot, index, self._pool.planes)
        self._ledger.free_pages -= 1

    def _shrink(self, slot: int, length: int) -> None:
        self._kernels.truncate(self._table, slot, length)
        self._ledger.shrink(slot, length)
        self._epoch += 1

    def _running_slot(self, request_id: int) -> tuple[int, int]:
        """The request's slot and exact length."""
        slot = self._roster.slot_of(request_id)
        self._ledger.settle(np.array([slot]))
        return slot, int(self._ledger.lengths[slot])

    def _flagged(self, flags: torch.Tensor) -> list[int]:
        (flags_cpu,) = read_back(flags)
        return [request_id for request_id, slot in self._roster.slots.items() if flags_cpu[slot]]
