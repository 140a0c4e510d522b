"""Keep the pages of requests, so that a later prompt which starts alike need not compute them."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from slotwise.kernels.paging.fork import share_pages
from slotwise.kernels.paging.release import drop_pages
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache.cache import PagedKvCache, parts_of
from slotwise.kvcache.eviction_queue import EvictionQueue
from slotwise.kvcache.prefix_tree import PrefixTree
from slotwise.kvcache.state import PageState
from slotwise.kvcache.transfer import read_back, upload


class _HeldPages:
    """One layer group's pages in the index. A table on the device maps their handles to pages.

    A handle's page is written before its entry is made, and an entry goes before its page.
    """

    @torch.inference_mode(False)
    def __init__(self, table: SlotTable, tree: PrefixTree) -> None:
        self.handles: dict[int, int] = {}  # by serial
        self.page_of = torch.zeros_like(table.ref_counts)
        self.own_counts = torch.zeros_like(table.ref_counts)  # the index's part of `ref_counts`
        self.vacant_handles = list(range(table.num_pages))
        self.queue = EvictionQueue(table.expires)
        self._reach, self._page_size, self._tree = table.reach, table.page_size, tree

    def pages(self, serials: list[int]) -> torch.Tensor:
        handles = [self.handles[serial] for serial in serials]
        return self.page_of[upload(handles, self.page_of.device)]

    def in_reach(self, serials: list[int]) -> dict[int, int]:
        """Of a prefix's pages, those that the tokens after it see, by column."""
        first = self._reach.first_page(len(serials) * self._page_size, self._page_size)
        return dict(enumerate(serials[first:], first))

    def can_follow(self, serials: list[int]) -> np.ndarray:
        """For each number of leading pages from 0 on, whether all in its reach are here."""
        gaps = np.cumsum([0, *(serial not in self.handles for serial in serials)])
        lengths = np.arange(len(gaps)) * self._page_size
        return gaps == gaps[self._reach.first_page(lengths, self._page_size)]

    def unused(self, ref_counts: torch.Tensor, count: int) -> list[int]:
        """The serials of up to `count` pages that nothing else holds, least recently used first."""
        found: list[int] = []
        candidates, batch = iter(self.queue), count
        while len(found) < count and (serials := list(itertools.islice(candidates, batch))):
            pages = self.pages(serials)
            (others,) = read_back(ref_counts[pages] - self.own_counts[pages])
            found += itertools.compress(serials, others == 0)
            batch *= 2
        return found[:count]

    def recount(self) -> torch.Tensor:
        self.vacant_handles = sorted(set(range(len(self.page_of))) - set(self.handles.values()))
        self.queue.rebuild(self.handles)
        self._tree.rebuild()
        pages = self.pages(list(self.handles))
        self.own_counts.copy_(pages.bincount(minlength=len(self.own_counts)))
        return pages


class PrefixIndex:
    """Maps whole pages of tokens to the pages that hold their K and V.

    Tokens are compared, not only their hashes. K and V also depend on the weights, so give each
    set of weights, such as each version of an adapter, its own `namespace`.

    Indexed pages are out of the pool until evicted, so `clear` an index before you drop it.
    """

    def __init__(self, cache: PagedKvCache) -> None:
        self._allocator, _ = parts_of(cache)
        state = self._allocator.state
        self._tree = PrefixTree(self._allocator.page_size, self._is_held)
        self._groups = [_HeldPages(table, self._tree) for table in state.tables]
        state.holders.append([held.recount for held in self._groups])
        state.eviction_queues += [held.queue for held in self._groups]

    def __len__(self) -> int:
        """The number of pages indexed, of the cache's `num_pages`."""
        return len(self._groups[0].handles)

    def reuse(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> int:
        """Start an empty request from the indexed pages of `tokens`, and return its position.

        The last token is always left to compute, since its logits are not kept.
        """
        allocator = self._allocator
        slot, position = allocator.running_slot(request_id)
        if position:
            raise ValueError(f"request {request_id} already has {position} tokens")
        blocks = self._tree.blocks(tokens[: min(len(tokens) - 1, allocator.max_seq_len)])
        serials = self._tree.find(blocks, namespace)
        is_usable = np.all([held.can_follow(serials) for held in self._groups], axis=0)
        del serials[is_usable.nonzero()[0][-1] :]
        if serials:
            needed = {held: held.in_reach(serials) for held in self._groups}
            pages = [held.pages(list(needed[held].values())) for held in self._groups]
            allocator.start_from(slot, pages, len(serials) * allocator.page_size)
            with allocator.state:
                for held in self._groups:
                    held.queue.pin(slot, needed[held])
        return len(serials) * allocator.page_size

    def publish(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> None:
        """Index the whole pages of `tokens`, whose K and V the request has stored in every layer.

        It may have finished, if it was told to `keep_pages`.
        """
        slot, position = self._allocator.running_slot(request_id, or_kept=True)
        if len(tokens) > position:
            raise ValueError(f"request {request_id} has {position} tokens, not {len(tokens)}")
        blocks = self._tree.blocks(tokens)
        hash(namespace)  # a TypeError must come before any change
        with (state := self._allocator.state):
            serials = self._tree.find(blocks, namespace, add=True)
            for group, held in enumerate(self._groups):
                first = int(state.bounds.groups[group].first_pages[slot])
                own = enumerate(serials[first:], first)
                new = ((column, serial) for column, serial in own if serial not in held.handles)
                if fitting := dict(itertools.islice(new, len(held.vacant_handles))):
                    self._hold(state, group, slot, fitting)
                held.queue.touch(slot, serials[first:])
            if serials:
                self._tree.prune(serials[-1])

    def evict(self, pages: int) -> bool:
        """Drop pages that no request uses, least recently used first, until there is room.

        Returns whether `has_room(pages)` holds. If it cannot, nothing is dropped.
        """
        state = self._allocator.state
        while not state.bounds.has_room(pages):
            with state:
                ends = state.bounds.lengths // self._allocator.page_size
                for held, bounds in zip(self._groups, state.bounds.groups, strict=True):
                    held.queue.catch_up(bounds.first_pages, ends)
            chosen = []
            groups = zip(self._groups, state.tables, state.bounds.missing(pages), strict=True)
            for held, table, missing in groups:
                if len(held.queue) < missing:
                    return False
                chosen.append(held.unused(table.ref_counts, missing))
                if len(chosen[-1]) < missing:
                    return False
            self._drop(chosen)
        return True

    def clear(self) -> None:
        with self._allocator.state:
            for held in self._groups:
                held.queue.unpin_all()
        self._drop([list(held.handles) for held in self._groups])

    def _is_held(self, serial: int) -> bool:
        return any(serial in held.handles for held in self._groups)

    def _hold(self, state: PageState, group: int, slot: int, serials: dict[int, int]) -> None:
        """`serials` are keyed by their pages' columns in the slot."""
        allocator, held = self._allocator, self._groups[group]
        state.epoch += 1  # a rollback must not enter these pages
        state.bounds.share(slot, max(serials) + 1)
        table, handles = state.tables[group], [held.vacant_handles.pop() for _ in serials]
        columns, targets = upload([list(serials), handles], allocator.device).long()
        pages = held.page_of.new_empty(len(serials))
        share_pages.using(allocator.kernels)(table, table.page_table[slot, columns], pages)
        held.page_of.index_copy_(0, targets, pages)
        held.own_counts.index_add_(0, pages, torch.ones_like(pages))
        held.handles.update(zip(serials.values(), handles, strict=True))
        held.queue.pin(slot, serials)

    def _drop(self, serials_by_group: list[list[int]]) -> None:
        with (state := self._allocator.state):
            for held, table, serials in zip(
                self._groups, state.tables, serials_by_group, strict=True
            ):
                if not serials:
                    continue
                pages = held.pages(serials)
                for serial in serials:
                    held.vacant_handles.append(held.handles.pop(serial))
                    held.queue.remove(serial)
                    self._tree.prune(serial)
                held.own_counts.index_add_(0, pages, torch.full_like(pages, -1))
                drop_pages.using(self._allocator.kernels)(table, pages)
