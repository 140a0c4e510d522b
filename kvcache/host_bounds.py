"""What the host knows about lengths and free pages, so that a step need not wait to ask."""

import contextlib

import numpy as np

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.release import out_of_reach
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache.errors import OutOfPages
from slotwise.kvcache.transfer import read_back, upload

# FlashInfer counts a batch's keys in int32. This leaves the kernels' loops room to overshoot.
MAX_BATCH_TOKENS = 2_000_000_000


class GroupBounds:
    """The part of the bounds that differs from one layer group to the next."""

    def __init__(self, table: SlotTable) -> None:
        self.table = table
        self.free_pages = table.num_pages  # at least
        self.first_pages = np.zeros(len(table.positions) + 1, np.int64)  # at least
        self.charged = np.zeros_like(self.first_pages)  # at most so many pages are a slot's alone

    def freed_by_sharers(self, slots: np.ndarray, shared_pages: np.ndarray) -> int:
        """Count the pages that a step's rows give up, and that come free though marked shared."""
        table, slots = self.table, slots[slots >= 0]
        pages = out_of_reach(table, upload(slots, table.positions.device))
        pages, holders = pages.unique(return_counts=True)
        freed = int((table.ref_counts[pages] == holders).sum())
        firsts = table.reach.first_page(read_back(table.positions)[0][slots], table.page_size)
        own = firsts - np.maximum(self.first_pages[slots], shared_pages[slots])
        return freed - int(own.clip(0).sum())

    def out_of_pages(self, pages: int, what: str) -> OutOfPages:
        free = f"{self.free_pages:,} of {self.table.num_pages:,}"
        where = "" if self.table.leads else " for the layers with a window or chunk"
        return OutOfPages(f"out of pages{where}: {what} needs {pages:,} more, and {free} are free")


class HostBounds:
    """Upper bounds on the slots' lengths, and a lower bound on each group's free pages.

    Every slot is charged for the most pages that it may hold alone. So whatever the device does on
    its own (retiring, stalling, rolling back) can only leave more pages free than the bound says.

    The arrays have one extra entry, for slot -1: a padding row looks like a finished slot.
    """

    def __init__(
        self,
        tables: list[SlotTable],
        slots: dict[int, int],
        step_pages: int,
        caller_replays: bool = False,
    ) -> None:
        self._table, self._slots = tables[0], slots
        size = len(self._table.positions) + 1
        self.lengths = np.zeros(size, np.int64)
        self.exact = np.ones(size, bool)  # whether a slot's length and first pages are exact
        self.running = np.arange(size) < size - 1
        self.shared_pages = np.zeros(size, np.int64)  # how many leading pages may be shared
        self.groups = [GroupBounds(table) for table in tables]
        self.step_pages = step_pages  # the most that one step is expected to take
        # Set once a caller's own graph holds a step: its replays move slots behind our back.
        self.caller_replays = caller_replays

    def catch_up(self) -> None:
        """Wait for the device, and make every bound exact."""
        table = self._table
        own = (
            x for group in self.groups for x in (group.table.free_count, group.table.first_pages)
        )
        lengths, finished, *rest = read_back(table.positions, table.finished, *own)
        self.lengths[:-1] = lengths
        self.running[:-1] = finished == 0
        self.shared_pages = np.minimum(self.shared_pages, self.lengths // table.page_size)
        for group, free, first_pages in zip(self.groups, rest[::2], rest[1::2], strict=True):
            group.first_pages[:-1] = first_pages * (lengths > 0)
            group.charged = self._own_pages(group, slice(None), self.lengths)
            group.free_pages = int(free[0])
        self.exact[:] = True

    def settle(self, slots: np.ndarray, or_kept: bool = False) -> None:
        """Make these slots' lengths exact, and refuse one that has finished."""
        if self.caller_replays or not self.exact[slots].all():
            self.catch_up()
        for slot in slots[~self.running[slots]]:
            if not (or_kept and self.lengths[slot]):
                raise ValueError(f"request {self.request_in(slot)} has finished: release it")

    def missing(self, pages: int) -> list[int]:
        """How many more each group needs free, as far as the host knows, for slots to grow so much.

        Every group but the first frees pages as it goes, so it needs no more than one step's.
        """
        wanted = [pages] + [min(pages, self.step_pages)] * (len(self.groups) - 1)
        return [max(n - group.free_pages, 0) for n, group in zip(wanted, self.groups, strict=True)]

    def has_room(self, pages: int) -> bool:
        if self.caller_replays or any(self.missing(pages)):
            self.catch_up()
        return not any(self.missing(pages))

    def require_room_for_cut(self, slot: int, column: int) -> None:
        """Refuse to cut a slot inside a shared page, if there would be no page to copy that to."""
        if self.has_room(1):
            return
        end = ceil_div(int(self.lengths[slot]), self._table.page_size)
        for group in self.groups:
            pages = group.table.page_table[slot, column:end]
            # A page of its own will do: the cut one needs no copy, or a later one comes free.
            if group.free_pages < 1 and read_back(group.table.ref_counts[pages])[0].min() > 1:
                raise group.out_of_pages(1, "a cut inside a shared page")

    def full_pages(self, group: int, slot: int) -> range:
        """The page table columns in which a slot holds full pages. The slot must be exact."""
        end = self.lengths[slot] // self._table.page_size
        return range(self.groups[group].first_pages[slot], end)

    def request_in(self, slot: int) -> int:
        """This searches, so it is only for error messages."""
        return next(request_id for request_id, own in self._slots.items() if own == slot)

    def pages(self, lengths: np.ndarray) -> int:
        return int(ceil_div(lengths, self._table.page_size).sum())

    def shortest_cut(self, slot: int) -> int:
        """The least length above 0 whose next query finds all its keys. The slot must be exact."""
        firsts = ((int(group.first_pages[slot]), group.table.reach) for group in self.groups)
        pages = max((first + reach.behind for first, reach in firsts if first), default=0)
        return pages * self._table.page_size

    def lengths_after(
        self, slots: np.ndarray, counts: np.ndarray | int, stall: bool = False
    ) -> np.ndarray:
        """The rows' lengths after a step, unless it is refused. A decode step has one count.

        With `stall`, the device is left to find out which rows have no room.
        """
        if not self.caller_replays:
            with contextlib.suppress(OutOfPages, ValueError):
                return self._checked_lengths(slots, counts, stall, may_wait=False)
        self.catch_up()  # Only exact figures may refuse a step.
        return self._checked_lengths(slots, counts, stall, may_wait=True)

    def charge(
        self, slots: np.ndarray, lengths: np.ndarray, counts: np.ndarray | int, stall: bool = False
    ) -> None:
        """Record a step, and take the most pages that it may need off the free counts."""
        for group in self.groups:
            group.first_pages[slots], charged = self._after_step(group, slots, lengths, counts)
            group.free_pages -= int((charged - group.charged[slots]).sum())
            group.charged[slots] = charged
        self.lengths[slots] = lengths
        if stall:
            self.exact[slots] = False

    def tighten(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        """Learn that these slots are no longer than this."""
        self.lengths[slots] = lengths = np.minimum(self.lengths[slots], lengths)
        for group in self.groups:
            charged = np.minimum(group.charged[slots], self._own_pages(group, slots, lengths))
            group.free_pages += int((group.charged[slots] - charged).sum())
            group.charged[slots] = charged

    def shrink(self, slot: int, length: int) -> None:
        for group in self.groups:
            group.free_pages += int(group.charged[slot] - self._own_pages(group, slot, length))
            group.first_pages[slot] *= length > 0
        self.lengths[slot] = length
        self._set_shared(slot, min(self.shared_pages[slot], length // self._table.page_size))

    def share(self, slot: int, pages: int) -> None:
        self._set_shared(slot, max(self.shared_pages[slot], pages))

    def _set_shared(self, slot: int, pages: int) -> None:
        self.shared_pages[slot] = pages
        for group in self.groups:
            group.charged[slot] = self._own_pages(group, slot, self.lengths[slot])

    def _own_pages(
        self, group: GroupBounds, slots: np.ndarray | slice | int, lengths: np.ndarray | int
    ) -> np.ndarray:
        others = np.maximum(group.first_pages[slots], self.shared_pages[slots])
        return np.maximum(ceil_div(lengths, self._table.page_size) - others, 0)

    def _after_step(
        self, group: GroupBounds, slots: np.ndarray, lengths: np.ndarray, counts: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows' first pages after a step, and the most pages that each then holds alone."""
        table, first = group.table, group.first_pages[slots]
        charged = self._own_pages(group, slots, lengths)
        if table.expires:
            known = table.reach.first_page(self.lengths[slots], table.page_size)
            first = np.where(self.exact[slots], known, first)
            # A retired slot's length may have been tightened to before its old first page.
            held = np.maximum(lengths - first * table.page_size, 0)
            held = np.minimum(held, table.most_listed(counts))
            charged = np.minimum(charged, ceil_div(held, table.page_size))
        return first, charged

    def _checked_lengths(
        self, slots: np.ndarray, counts: np.ndarray | int, stall: bool, may_wait: bool
    ) -> np.ndarray:
        table = self._table
        lengths = self.lengths[slots] + counts * self.running[slots]
        if stall:
            lengths = np.minimum(lengths, table.longest)
        elif lengths.max() > table.max_seq_len:
            raise ValueError(
                f"request {self.request_in(slots[lengths.argmax()])} would have "
                f"{lengths.max():,} tokens, past max_seq_len ({table.max_seq_len:,})"
            )
        for group in [] if stall else self.groups:
            _, charged = self._after_step(group, slots, lengths, counts)
            new_pages = int((charged - group.charged[slots]).sum())
            if new_pages > group.free_pages and may_wait and group.table.expires:
                new_pages -= group.freed_by_sharers(slots, self.shared_pages)
            if new_pages > group.free_pages:
                raise group.out_of_pages(new_pages, "the step")
        if self.pages(lengths) * table.page_size > MAX_BATCH_TOKENS:
            raise ValueError(f"a step's rows may hold {MAX_BATCH_TOKENS:,} tokens in all: split it")
        return lengths
