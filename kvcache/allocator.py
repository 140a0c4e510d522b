"""The page allocator, which gives each request a slot and each new token a place in a page.

A page is vLLM's block, and a slot is one request's row of the page table, which is vLLM's block
table. The slot mapping means what it does in vLLM: `page * page_size + offset` for each token.

A decode token starts at `PageAllocator.decode`. The host checks its own bounds to see that the
step has room, and launches `advance`, which takes the pages on the device. The token goes next to
that kernel, in kernels/paging/step.py.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.fork import replace_if_shared, share_pages
from slotwise.kernels.paging.release import expire, retire, rollback, truncate
from slotwise.kernels.paging.slot_table import SlotTable, widened
from slotwise.kernels.paging.step import StepArrays, advance
from slotwise.kvcache import transfer
from slotwise.kvcache.attention.batch import AttentionMetadata, ReplayedBy
from slotwise.kvcache.checks import INT32_MAX, whole_number
from slotwise.kvcache.config import CacheConfig
from slotwise.kvcache.errors import KvCacheError, OutOfSlots, UnknownRequest
from slotwise.kvcache.host_bounds import HostBounds
from slotwise.kvcache.metadata import FlashInferKvMetadata
from slotwise.kvcache.pool import Pool

# For each layer group: the arrays that a step's kernels write, and what attention is told.
StepOutputs = tuple[list[StepArrays], list[AttentionMetadata]]


@dataclass(frozen=True)
class KvSlot:
    """A request's row of the page table, like vLLM's `req_index`. It is no slot mapping entry."""

    request_id: int
    kv_cache_idx: int
    position: int  # tokens committed


class PageHolder(Protocol):
    """Holds pages of one layer group outside any slot, as prefix caching does."""

    def rebuild(self) -> torch.Tensor:
        """Mend what an interrupt left half done, and return the pages that it holds."""

    def fork(self, parent: int, slot: int) -> None:
        """`slot` has come to share the pages of `parent`."""

    def unpin(self, slot: int, kept: range) -> None:
        """`slot` is about to drop its pages, but for these columns of the page table."""


class PageAllocator:
    """Whatever can be refused is refused before any change.

    Every change is made inside `with allocator:`, which sets `_dirty` meanwhile and does not nest.
    After an interrupt, the next call rebuilds from the source of truth: which request has which
    slot, the slots' positions, their rows of the page tables, and the pages of other holders. Each
    change writes those in an order that leaves them meaningful at every point.
    """

    def __init__(self, config: CacheConfig, pool: Pool) -> None:
        self.pool, self.device, self.kernels = pool, config.device, config.kernels
        self.page_size = config.groups.page_size
        self.tables = config.groups.tables(config.num_pages, config.device)  # by layer group
        self.holders: list[list[PageHolder]] = [[] for _ in self.tables]
        self.slots: dict[int, int] = {}  # by request id, oldest first
        self.bounds = HostBounds(self.tables, self.slots, config.groups.step_pages)
        self.epoch = 0  # Steps of earlier epochs are stale.
        self._vacant = list(range(config.groups.max_slots))  # a heap of slots
        self._rows = _DecodeRows(self.tables)
        self._decodes_all, self._rows_outdated, self._decode_epoch = True, False, -1
        self._step_slots = np.empty(0, int)  # the rows of the latest step
        self._dirty = False

    @property
    def table(self) -> SlotTable:
        """The table of the first layer group, whose launches move the positions."""
        return self.tables[0]

    # Steps

    def decode(self, tokens_per_row: int, stall: bool = False) -> StepOutputs:
        """Advance the rows of `set_decoding`. With `stall`, a row without room is left idle.

        `PagedKvCache.decode_step` wraps the result in a `Step`. A graph makes the same launches
        through `decode_for_graph` and `replay`.
        """
        rows, bounds = self.num_decode_rows(), self.bounds
        arrays, slots = self._rows.arrays(rows, tokens_per_row), self._rows.slots_cpu[:rows]
        # If the bounds say that the step may not fit, this syncs, and raises if it really does not.
        lengths = bounds.lengths_after(slots, tokens_per_row, stall)
        with self:
            bounds.charge(slots, lengths, tokens_per_row, stall)
            self._advance(slots, arrays, ceil_div(int(lengths.max()), self.page_size))
            self._decode_epoch = self.epoch
        starts, exact = np.arange(rows + 1) * tokens_per_row, bool(bounds.exact[slots].all())
        return arrays, self._describe(arrays, starts, lengths * bounds.running[slots], exact)

    def step(self, new_tokens: Mapping[int, int]) -> StepOutputs:
        """Advance any requests by any counts. This uploads them, where `decode` uploads nothing."""
        if transfer.capturing(self.device):
            raise KvCacheError(
                "step() uploads its batch, so a graph cannot hold it: decode_step can"
            )
        if not new_tokens:
            raise ValueError("a step needs at least one request")
        slots = np.array(self.slots_of(new_tokens))
        counts = np.array([whole_number("new tokens", count, 1) for count in new_tokens.values()])
        self.bounds.settle(slots)
        lengths = self.bounds.lengths_after(slots, counts)

        starts = np.concatenate([[0], counts.cumsum()])
        inputs = transfer.upload(slots, self.device), transfer.upload(starts, self.device)
        listed = (np.minimum(lengths, table.most_listed(counts)) for table in self.tables)
        arrays = [StepArrays.empty(*inputs, int(starts[-1]), self.bounds.pages(n)) for n in listed]
        longest = max(counts.max(), ceil_div(lengths.max(), self.page_size))
        with self:
            self.bounds.charge(slots, lengths, counts)
            self._advance(slots, arrays, int(longest))
        return arrays, self._describe(arrays, starts, lengths, exact=True, is_prefill=True)

    def _advance(self, slots: np.ndarray, arrays: list[StepArrays], longest: int) -> None:
        self.epoch, self._step_slots = self.epoch + 1, slots
        for table in self.tables:
            if table.expires:
                expire.using(self.kernels)(table, arrays[0].slots)
        room = reduce(torch.minimum, (table.free_count for table in self.tables))
        self._in_each_group(advance.using(self.kernels), arrays, room, longest)

    def _in_each_group(self, launcher: Callable, arrays: list[StepArrays], *args: object) -> None:
        """The first group's launch moves the positions that all groups read, so it comes last."""
        for table, own in zip(self.tables[::-1], arrays[::-1], strict=True):
            launcher(table, own, *args)

    def _describe(
        self,
        arrays: list[StepArrays],
        qo_indptr_cpu: np.ndarray,
        lengths: np.ndarray,
        exact: bool,
        is_prefill: bool = False,
    ) -> list[AttentionMetadata]:
        return [
            AttentionMetadata(
                FlashInferKvMetadata(*own.csr, self.page_size),
                own.qo_indptr,
                qo_indptr_cpu,
                _listed_keys(table, lengths, qo_indptr_cpu, exact),
                exact,
                is_prefill,
                slot_mapping=own.slot_mapping,
            )
            for table, own in zip(self.tables, arrays, strict=True)
        ]

    def rollback(self, arrays: list[StepArrays], accepted: torch.Tensor) -> None:
        """Keep only the accepted tokens of the latest step."""
        with self:
            self.bounds.exact[self._step_slots] = False
            self._in_each_group(rollback.using(self.kernels), arrays, accepted)

    def retire(self, arrays: list[StepArrays], sampled: torch.Tensor) -> None:
        """Finish those rows of the latest step that meet their stop conditions."""
        with self:
            self.epoch += 1
            self.bounds.exact[self._step_slots] = False
            self._in_each_group(retire.using(self.kernels), arrays, sampled)

    def set_decoding(self, request_ids: Iterable[int] | None, num_rows: int | None = None) -> None:
        slots = self.slots_of(self.slots if request_ids is None else request_ids)
        if len(set(slots)) < len(slots):
            repeated = self.bounds.request_in(int(np.bincount(slots).argmax()))
            raise ValueError(f"request {repeated} is repeated")
        if request_ids is None and num_rows is not None:
            raise ValueError("num_rows needs a list of requests")
        num_rows = len(slots) if num_rows is None else num_rows
        num_rows = whole_number("num_rows", num_rows, len(slots), len(self.table.positions))
        with self:
            if self.epoch == self._decode_epoch:  # That step's rows are being overwritten.
                self.epoch += 1
            self._rows_outdated = self._decodes_all = request_ids is None
            self._rows.assign(slots, num_rows)
            self._rows_outdated = False

    def num_decode_rows(self) -> int:
        """Bring the rows up to date, and count them, padding included."""
        self.recover_if_dirty()
        if self._rows_outdated:
            if transfer.capturing(self.device):
                raise KvCacheError("call set_decoding before capturing decode_step")
            self.set_decoding(None)
        if not self._rows.count:
            raise ValueError("there is no request to decode")
        self._rows.update_device()
        return self._rows.count

    # Steps in CUDA graphs

    def decode_for_graph(
        self, lengths: np.ndarray, tokens_per_row: int, max_kv_len: int, replayed_by: ReplayedBy
    ) -> StepOutputs:
        """Make the launches of `decode`, but charge no pages: that is left to each replay."""
        self.recover_if_dirty()
        rows = len(lengths)
        arrays = self._rows.arrays(rows, tokens_per_row)
        with self:
            self._advance(self._rows.slots_cpu[:rows], arrays, ceil_div(max_kv_len, self.page_size))
            self._decode_epoch = self.epoch
        self.bounds.caller_replays |= replayed_by == "caller"
        batches = self._describe(arrays, np.arange(rows + 1) * tokens_per_row, lengths, exact=False)
        for table, batch in zip(self.tables, batches, strict=True):
            batch.replayed_by = replayed_by
            batch.max_kv_len = min(max_kv_len, table.most_listed(tokens_per_row))
        return arrays, batches

    def lengths_after_replay(self, rows: int, tokens_per_row: int) -> np.ndarray:
        self.recover_if_dirty()
        return self.bounds.lengths_after(self._rows.slots_cpu[:rows], tokens_per_row, stall=True)

    def replay(self, graph: Callable[[], None], rows: int, tokens_per_row: int) -> None:
        """Replay a graph that holds `decode_for_graph`, and charge the pages that it may take."""
        lengths = self.lengths_after_replay(rows, tokens_per_row)
        with self:
            self.epoch += 1
            self.bounds.charge(self._rows.slots_cpu[:rows], lengths, tokens_per_row, stall=True)
            graph()

    def idle_rows(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the device takes every row for padding, so a dummy run advances no request."""
        return self._rows.idle()

    # Requests

    def acquire(self, request_id: int) -> KvSlot:
        request_id, slot = self._next_slot(request_id)
        with self:
            self._reset(slot)
            self.slots[request_id] = heapq.heappop(self._vacant)
        return KvSlot(request_id, slot, 0)

    def fork(self, request_id: int, new_id: int) -> KvSlot:
        parent, length = self.running_slot(request_id)
        new_id, slot = self._next_slot(new_id)
        if length % self.page_size and not self.bounds.has_room(1):
            raise min(self.bounds.groups, key=lambda g: g.free_pages).out_of_pages(1, "the fork")
        pages = self.pages_of(parent)
        with self:
            self._reset(slot)
            self.bounds.share(parent, length // self.page_size)
            self.fill(slot, pages, length)
            # The id is added only now, so that an interrupted fork has not happened.
            self.slots[new_id] = heapq.heappop(self._vacant)
            for holders in self.holders:
                for holder in holders:
                    holder.fork(parent, slot)
        return KvSlot(new_id, slot, length)

    def release(self, request_ids: Iterable[int]) -> None:
        request_ids = list(dict.fromkeys(request_ids))
        if not (slots := self.slots_of(request_ids)):
            return
        with self:
            self._rows_outdated = self._decodes_all
            for slot, request_id in zip(slots, request_ids, strict=True):
                self._unpin(slot, 0)
                heapq.heappush(self._vacant, self.slots.pop(request_id))
            self._rows.remove(slots)
            self._shrink(slots, 0)

    def truncate(self, request_id: int, length: int) -> KvSlot:
        slot, position = self.running_slot(request_id)
        length = whole_number(f"length (request {request_id} has {position})", length, 0, position)
        if 0 < length < (shortest := self.bounds.shortest_cut(slot)):
            raise ValueError(
                f"request {request_id} cannot be cut to {length:,} tokens, but to {shortest:,} at "
                "the least: it has given up pages behind its window or chunk (see keep_every_page)"
            )
        last, remainder = divmod(length, self.page_size)
        if cuts_shared_page := remainder and last < self.bounds.shared_pages[slot]:
            self.bounds.require_room_for_cut(slot, last)
        with self:
            self._unpin(slot, length)
            self._shrink([slot], length)
            if cuts_shared_page:
                self._copy_on_write(slot, last)
        return KvSlot(int(request_id), slot, length)

    @torch.inference_mode(False)
    def widen(self, max_slots: int, max_seq_len: int) -> None:
        self.recover_if_dirty()
        if self.bounds.caller_replays:
            raise KvCacheError("your own graph holds the slot table, so it cannot be widened")
        wider = widened(self.tables, max_slots, max_seq_len)
        with self:
            self.tables = wider
            self._rebuild()

    def slots_of(self, request_ids: Iterable[int]) -> list[int]:
        self.recover_if_dirty()
        slots = []
        for request_id in request_ids:
            if request_id not in self.slots:
                raise UnknownRequest(f"unknown request id {request_id!r}")
            slots.append(self.slots[request_id])
        return slots

    def running_slot(self, request_id: int, or_kept: bool = False) -> tuple[int, int]:
        """The request's slot and exact length. With `or_kept`, one that kept its pages will do."""
        (slot,) = self.slots_of([request_id])
        self.bounds.settle(np.array([slot]), or_kept)
        return slot, int(self.bounds.lengths[slot])

    def empty_slot(self, request_id: int) -> int:
        """The slot of a request that must have no tokens yet."""
        slot, position = self.running_slot(request_id)
        if position:
            raise ValueError(f"request {request_id} already has {position} tokens")
        return slot

    def _next_slot(self, request_id: int) -> tuple[int, int]:
        """A new request's id as a plain int, and the lowest vacant slot."""
        self.recover_if_dirty()
        request_id = whole_number("a request id", request_id, 0, 2**64 - 1)
        if request_id in self.slots:
            raise ValueError(f"request {request_id} already has a slot")
        if not self._vacant:
            raise OutOfSlots(f"out of slots: all {len(self.slots):,} are in use (max_slots)")
        return request_id, self._vacant[0]

    def _reset(self, slot: int) -> None:
        self.table.reset(slot)
        self.bounds.running[slot] = self.bounds.exact[slot] = True
        self._rows_outdated = self._decodes_all

    # Pages

    def pages_of(self, slot: int) -> list[torch.Tensor]:
        """The pages that a slot holds in each group. Its bounds must be exact."""
        end = ceil_div(int(self.bounds.lengths[slot]), self.page_size)
        groups = zip(self.tables, self.bounds.groups, strict=True)
        return [table.page_table[slot, group.first_pages[slot] : end] for table, group in groups]

    def fill(self, slot: int, pages: list[torch.Tensor], length: int) -> None:
        """Give an empty slot these as its last pages in each group. Call it inside a change."""
        self.epoch += 1
        for table, group, own in zip(self.tables, self.bounds.groups, pages, strict=True):
            first = group.first_pages[slot] = ceil_div(length, self.page_size) - len(own)
            share_pages.using(self.kernels)(table, own, table.page_table[slot, first:])
            if table.expires:
                table.first_pages[slot].fill_(first)
        self.table.positions[slot].fill_(length)
        self.bounds.lengths[slot] = length
        self.bounds.share(slot, length // self.page_size)
        if length % self.page_size:
            self._copy_on_write(slot, length // self.page_size)

    def fill_with_free_pages(self, slot: int, counts: list[int], length: int) -> None:
        """Give an empty slot `counts[group]` new pages, which stand for its last ones."""
        self.bounds.catch_up()
        pages = []
        for table, group, count in zip(self.tables, self.bounds.groups, counts, strict=True):
            if count > group.free_pages:
                raise group.out_of_pages(count, "the copy")
            pages.append(table.free_stack[group.free_pages - count : group.free_pages])
        with self:
            for table, count in zip(self.tables, counts, strict=True):
                table.free_count.sub_(count)
            self.fill(slot, pages, length)
            self.bounds.catch_up()

    def mark_shared(self, slot: int, pages: int) -> None:
        """Note, inside a change, that a holder is about to share the slot's leading pages."""
        self.epoch += 1  # A rollback must not enter these pages.
        self.bounds.share(slot, pages)

    def free_expired_pages(self) -> None:
        with self:
            self.epoch += 1
            slots = transfer.upload(list(self.slots.values()), self.device)
            for table in self.tables:
                if table.expires:
                    expire.using(self.kernels)(table, slots)
            self.bounds.catch_up()

    def has_room(self, pages: int) -> bool:
        self.recover_if_dirty()
        return self.bounds.has_room(pages)

    def _copy_on_write(self, slot: int, column: int) -> None:
        """Only full pages stay shared, so that a step never has to copy."""
        for group, table in enumerate(self.tables):
            self.pool.copy_if_shared(group, table, slot, column)
            replace_if_shared.using(self.kernels)(table, slot, column)
            self.bounds.groups[group].free_pages -= 1

    def _unpin(self, slot: int, length: int) -> None:
        for holders in self.holders:
            for holder in holders:
                holder.unpin(slot, range(length // self.page_size))

    def _shrink(self, slots: list[int], length: int) -> None:
        self.epoch += 1
        if len(slots) == 1:  # This spares an upload.
            on_device = torch.full((1,), slots[0], dtype=torch.int32, device=self.device)
        else:
            on_device = transfer.upload(slots, self.device)
        for table in reversed(self.tables):
            truncate.using(self.kernels)(table, on_device, length)
        for slot in slots:
            self.bounds.shrink(slot, length)

    # Recovery from an interrupt

    def __enter__(self) -> None:
        self.recover_if_dirty()
        self._dirty = True

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._dirty = error_type is not None
        # A caller's own graph may be replayed before any call gives us the chance.
        if self.bounds.caller_replays and not transfer.capturing(self.device):
            self.recover_if_dirty()

    def recover_if_dirty(self) -> None:
        if self._dirty:
            self._rebuild()
            self._dirty = False

    @torch.inference_mode(False)
    def _rebuild(self) -> None:
        table, live = self.table, set(self.slots.values())
        self.epoch += 1
        self._vacant = sorted(set(range(len(table.positions))) - live)
        holds_pages = torch.zeros_like(table.finished)
        holds_pages[list(live)] = 1
        table.positions.mul_(holds_pages * ((table.finished == 0) | (table.keeps_pages == 1)))
        for each, holders in zip(self.tables, self.holders, strict=True):
            _recount_pages(each, [holder.rebuild() for holder in holders])
        for slot, length in enumerate(table.positions.tolist()):
            if length % self.page_size:
                self._copy_on_write(slot, length // self.page_size)

        old = self.bounds
        self.bounds = HostBounds(self.tables, self.slots, old.step_pages, old.caller_replays)
        self.bounds.shared_pages[:] = table.page_table.shape[1]  # Any page might be shared.
        self.bounds.catch_up()
        slots = [slot if slot in live else -1 for slot in self._rows.slots_cpu.tolist()]
        rows = self._rows if self._rows.tables is self.tables else _DecodeRows(self.tables)
        rows.assign(slots, self._rows.count)
        rows.update_device(force=True)
        self._rows = rows


class _DecodeRows:
    """The rows of a decode step, in buffers that never move, so that a graph can hold them."""

    def __init__(self, tables: list[SlotTable]) -> None:
        self.tables = tables
        self._max_rows = len(tables[0].positions)
        self.slots = torch.full_like(tables[0].positions, -1)
        self.slots_cpu = np.full(self._max_rows, -1)
        self.count = 0  # padding included
        self._device_lags = False
        self._buffers: dict[int, list[StepArrays]] = {}
        self._views: dict[tuple[int, int], list[StepArrays]] = {}

    def assign(self, slots: list[int], count: int) -> None:
        """Every later row becomes padding, so that a graph of any size may run."""
        padded = slots + [-1] * (self._max_rows - len(slots))
        self._device_lags |= self.slots_cpu.tolist() != padded
        self.count, self.slots_cpu = count, np.array(padded)
        self.update_device()

    def update_device(self, force: bool = False) -> None:
        if self._device_lags or force:
            self.slots.copy_(transfer.upload(self.slots_cpu, self.slots.device))
            self._device_lags = False

    def remove(self, slots: list[int]) -> None:
        """Turn these slots' rows into padding. The other rows do not move."""
        stays = np.ones(self._max_rows, bool)
        stays[slots] = False
        before, self.slots_cpu = self.slots_cpu, np.where(stays[self.slots_cpu], self.slots_cpu, -1)
        rows = np.flatnonzero(before != self.slots_cpu)
        if len(rows) == 1:
            self.slots[rows[0]].fill_(-1)
        elif len(rows):
            self.update_device(force=True)

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        self._device_lags = True
        self.slots.fill_(-1)
        try:
            yield
        finally:
            self.update_device(force=True)

    def arrays(self, rows: int, tokens_per_row: int) -> list[StepArrays]:
        if (rows, tokens_per_row) not in self._views:
            if tokens_per_row not in self._buffers:
                buffers = [self._allocate(table, tokens_per_row) for table in self.tables]
                self._buffers[tokens_per_row] = buffers
            views = [buffer.first_rows(rows) for buffer in self._buffers[tokens_per_row]]
            self._views[rows, tokens_per_row] = views
        return self._views[rows, tokens_per_row]

    @torch.inference_mode(False)
    def _allocate(self, table: SlotTable, tokens_per_row: int) -> StepArrays:
        if transfer.capturing(self.slots.device):  # Only a replay would fill the buffers.
            raise KvCacheError("run one decode_step like it before capturing one")
        tokens = self._max_rows * tokens_per_row
        width = ceil_div(min(table.longest, table.most_listed(tokens_per_row)), table.page_size)
        if (listed := self._max_rows * width) > INT32_MAX:
            raise ValueError(
                f"a decode step could list {listed:,} pages, more than int32 counts: "
                "lower max_slots or max_seq_len, or raise page_size"
            )
        qo_indptr = torch.arange(0, tokens + 1, tokens_per_row, device=self.slots.device).int()
        return StepArrays.empty(self.slots, qo_indptr, tokens, listed)


def _listed_keys(
    table: SlotTable, lengths: np.ndarray, qo_indptr: np.ndarray, exact: bool
) -> np.ndarray:
    """Under a window or chunk, a row's length counts from the first page that it still holds."""
    if not table.expires:
        return lengths
    counts = np.diff(qo_indptr)
    if not exact:
        return np.minimum(lengths, table.most_listed(counts))
    return lengths - table.reach.first_page(lengths - counts, table.page_size) * table.page_size


def _recount_pages(table: SlotTable, held_elsewhere: list[torch.Tensor]) -> None:
    """Rebuild the reference counts and the free stack from the pages that are held."""
    columns = torch.arange(table.page_table.shape[1], device=table.page_table.device)
    ends = ceil_div(table.positions, table.page_size)
    held = table.page_table[(columns >= table.first_pages[:, None]) & (columns < ends[:, None])]
    table.ref_counts.copy_(torch.cat([held, *held_elsewhere]).bincount(minlength=table.num_pages))
    free = (table.ref_counts == 0).nonzero().flatten()
    table.free_stack[: len(free)] = free.flip(0)
    table.free_count.fill_(len(free))
