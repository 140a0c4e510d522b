"""Requests, their slots and their pages. Whatever can be refused is refused before any change."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.fork import share_pages
from slotwise.kernels.paging.release import expire, truncate
from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS, SlotTable, widened
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.state import CopyIfShared, PageState
from slotwise.kvcache.stepper import Stepper
from slotwise.kvcache.transfer import read_back, upload


@dataclass(frozen=True)
class KvSlot:
    request_id: int
    kv_cache_idx: int
    position: int  # tokens committed


class PageAllocator:
    def __init__(
        self,
        tables: list[SlotTable],
        step_pages: int,
        kernels: str,
        copy_if_shared: CopyIfShared,
    ) -> None:
        self.device, self.page_size = tables[0].positions.device, tables[0].page_size
        self.kernels = kernels
        self._state = PageState(tables, step_pages, kernels, copy_if_shared)
        self.stepper = Stepper(self._state, kernels)

    @property
    def state(self) -> PageState:
        return self._state.whole()

    # These three are right in the middle of a change too, so another thread may read them. Going
    # through `state`, it would take that change for an interrupted one and rebuild under it.

    @property
    def max_slots(self) -> int:
        return self._state.table.positions.shape[0]

    @property
    def max_seq_len(self) -> int:
        return self._state.table.max_seq_len

    @property
    def request_ids(self) -> list[int]:
        return list(self._state.ids.slots)

    def acquire(self, request_id: int) -> KvSlot:
        state = self.state
        request_id, slot = state.ids.next_slot(request_id)
        with state:
            self._reset(state, slot, request_id)
            state.ids.add(request_id)
        return KvSlot(request_id, slot, 0)

    def fork(self, request_id: int, new_id: int) -> KvSlot:
        state, (parent, length) = self.state, self.running_slot(request_id)
        new_id, slot = state.ids.next_slot(new_id)
        if length % self.page_size:
            state.bounds.require_pages(1, "the fork")
        pages = self.pages_of(parent)
        with state:
            self._reset(state, slot, new_id)
            state.bounds.share(parent, length // self.page_size)
            self._fill(state, slot, pages, length)
            state.ids.add(new_id)  # only now, so that an interrupted fork has not happened
            for queue in state.eviction_queues:
                queue.fork(parent, slot)
        return KvSlot(new_id, slot, length)

    def start_from(self, slot: int, pages: list[torch.Tensor], length: int) -> None:
        """Fill an empty slot with whole pages that others hold: the last ones, in each group."""
        with (state := self.state):
            self._fill(state, slot, pages, length)

    def start_with(self, slot: int, counts: list[int], length: int) -> None:
        """Fill an empty slot with free pages, which stand for its last `counts[group]`."""
        state = self.state
        state.bounds.catch_up()
        pages = []
        for table, group, count in zip(state.tables, state.bounds.groups, counts, strict=True):
            if count > group.free_pages:
                raise group.out_of_pages(count, "the copy")
            pages.append(table.free_stack[group.free_pages - count : group.free_pages])
        with state:
            for table, count in zip(state.tables, counts, strict=True):
                table.free_count.sub_(count)
            self._fill(state, slot, pages, length)
            state.bounds.catch_up()

    def release(self, request_ids: Iterable[int]) -> None:
        state = self.state
        leaving = {state.ids.slot_of(request_id): request_id for request_id in request_ids}
        if not leaving:
            return
        with state:
            self.stepper.note_other_requests()
            for slot, request_id in leaving.items():
                self._unpin(state, slot, 0)
                state.ids.remove(request_id)
            state.rows.remove(list(leaving))
            self._shrink(state, list(leaving), 0)

    def truncate(self, request_id: int, length: int) -> KvSlot:
        state, (slot, position) = self.state, self.running_slot(request_id)
        length = whole_number(f"length (request {request_id} has {position})", length, 0, position)
        if 0 < length < (shortest := state.bounds.shortest_cut(slot)):
            raise ValueError(
                f"request {request_id} cannot be cut to {length:,} tokens, but to {shortest:,} at "
                "the least: it has given up pages behind its window or chunk (see keep_every_page)"
            )
        last, remainder = divmod(length, self.page_size)
        cuts_shared_page = remainder and last < state.bounds.shared_pages[slot]
        if cuts_shared_page and not state.bounds.has_room(1):
            for table, group in zip(state.tables, state.bounds.groups, strict=True):
                pages = table.page_table[slot, last : ceil_div(position, self.page_size)]
                # A page of its own will do: the cut one needs no copy, or a later one comes free.
                if group.free_pages < 1 and read_back(table.ref_counts[pages])[0].min() > 1:
                    raise group.out_of_pages(1, "a cut inside a shared page")
        with state:
            self._unpin(state, slot, length)
            self._shrink(state, [slot], length)
            if cuts_shared_page:
                state.unshare(slot, last)
                state.bounds.take_page()
        return KvSlot(int(request_id), slot, length)

    def expire(self) -> None:
        """Give up now what every request's next step would: the pages out of its reach."""
        with (state := self.state):
            state.epoch += 1
            slots = upload(list(state.ids.slots.values()), self.device)
            for table in state.tables:
                if table.expires:
                    expire.using(self.kernels)(table, slots)
            state.bounds.catch_up()

    def stop_when(
        self, request_id: int, length: int | None, tokens: Iterable[int], keep_pages: bool
    ) -> None:
        table, slot = self.state.table, self.state.ids.slot_of(request_id)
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

    def tighten(self, at_most: Mapping[int, int]) -> None:
        """For a caller that knows from their tokens how long requests can be. It asks no device."""
        state = self.state
        slots = np.array([state.ids.slot_of(request_id) for request_id in at_most], int)
        with state:
            state.bounds.tighten(slots, np.array(list(at_most.values()), int))

    def running_slot(self, request_id: int, or_kept: bool = False) -> tuple[int, int]:
        """The request's slot and exact length. With `or_kept`, one that kept its pages will do."""
        state = self.state
        slot = state.ids.slot_of(request_id)
        state.bounds.settle(np.array([slot]), or_kept)
        return slot, int(state.bounds.lengths[slot])

    def pages_of(self, slot: int) -> list[torch.Tensor]:
        """The pages that a slot holds in each group. Its bounds must be exact."""
        state = self.state
        end = ceil_div(int(state.bounds.lengths[slot]), self.page_size)
        groups = zip(state.tables, state.bounds.groups, strict=True)
        return [table.page_table[slot, group.first_pages[slot] : end] for table, group in groups]

    @torch.inference_mode(False)
    def widen(self, max_slots: int, max_seq_len: int) -> None:
        state = self.state
        if state.bounds.caller_replays:
            raise KvCacheError("your own graph holds the slot table, so it cannot be widened")
        wider = widened(state.tables, max_slots, max_seq_len)
        with state:
            state.tables = wider
            state.rebuild()

    def _reset(self, state: PageState, slot: int, request_id: int) -> None:
        state.table.reset(slot, request_id)
        state.bounds.running[slot] = state.bounds.exact[slot] = True
        self.stepper.note_other_requests()

    def _fill(self, state: PageState, slot: int, pages: list[torch.Tensor], length: int) -> None:
        state.epoch += 1
        for table, group, own in zip(state.tables, state.bounds.groups, pages, strict=True):
            first = group.first_pages[slot] = ceil_div(length, self.page_size) - len(own)
            share_pages.using(self.kernels)(table, own, table.page_table[slot, first:])
            if table.expires:
                table.first_pages[slot].fill_(first)
        state.table.positions[slot].fill_(length)
        state.bounds.lengths[slot] = length
        state.bounds.share(slot, length // self.page_size)
        if length % self.page_size:
            state.unshare(slot, length // self.page_size)
            state.bounds.take_page()

    def _unpin(self, state: PageState, slot: int, length: int) -> None:
        for queue in state.eviction_queues:
            queue.unpin(slot, range(length // self.page_size))

    def _shrink(self, state: PageState, slots: list[int], length: int) -> None:
        state.epoch += 1
        if len(slots) == 1:  # This spares an upload.
            on_device = torch.full((1,), slots[0], dtype=torch.int32, device=self.device)
        else:
            on_device = upload(slots, self.device)
        for table in reversed(state.tables):
            truncate.using(self.kernels)(table, on_device, length)
        for slot in slots:
            state.bounds.shrink(slot, length)
