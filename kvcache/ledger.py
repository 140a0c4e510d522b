"""What the host knows about the slot table without asking the device."""

import contextlib
from collections.abc import Iterator

import numpy as np

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.slot_table import SlotTable
from slotwise.kvcache.errors import OutOfPages
from slotwise.kvcache.roster import Roster
from slotwise.kvcache.transfer import read_back

# FlashInfer counts a batch's keys in int32. This leaves the kernels' loops room to overshoot.
MAX_BATCH_TOKENS = 2_000_000_000


class Ledger:
    """Upper bounds on the slots' lengths, and a lower bound on the free pages.

    Every slot is charged for the pages of its upper bound. So whatever the device does on its own
    (retiring, stalling, rolling back) can only leave more pages free than the ledger says.

    The arrays have one extra entry, for slot -1: a padding row looks like a finished slot.
    """

    def __init__(self, table: SlotTable, roster: Roster) -> None:
        self._table, self._roster = table, roster
        size = len(table.positions) + 1
        self.lengths = np.zeros(size, np.int64)
        self.exact = np.ones(size, bool)
        self.running = np.arange(size) < size - 1
        self.shared_pages = np.zeros(size, np.int64)  # how many leading pages may be shared
        self.free_pages = len(table.free_stack)
        # Set once a caller's own graph holds a step: its replays move slots behind our back.
        self.blind = False

    def catch_up(self) -> None:
        """Wait for the device, and make every bound exact."""
        table = self._table
        lengths, finished, free = read_back(table.positions, table.finished, table.free_count)
        self.lengths[:-1] = lengths
        self.running[:-1] = finished == 0
        self.exact[:] = True
        self.shared_pages = np.minimum(self.shared_pages, self.lengths // table.page_size)
        self.free_pages = int(free[0])

    def settle(self, slots: np.ndarray) -> None:
        """Make these slots' lengths exact, and refuse one that has finished."""
        if self.blind or not self.exact[slots].all():
            self.catch_up()
        for slot in slots[~self.running[slots]]:
            raise ValueError(f"request {self._roster.request_in(slot)} has finished: release it")

    def has_room(self, pages: int) -> bool:
        if self.blind or pages > self.free_pages:
            self.catch_up()
        return pages <= self.free_pages

    def require_pages(self, pages: int, what: str) -> None:
        if not self.has_room(pages):
            raise self._out_of_pages(pages, what)

    def pages(self, lengths: np.ndarray) -> int:
        return int(ceil_div(lengths, self._table.page_size).sum())

    def reserve(
        self, slots: np.ndarray, counts: np.ndarray | int, stall: bool = False
    ) -> np.ndarray:
        """Charge for a step, and return the rows' new lengths.

        A decode step gives one count for all rows.
        With `stall`, the device is left to find out which rows have no room.
        """
        if not self.blind:
            with contextlib.suppress(OutOfPages, ValueError):
                return self._charge(slots, counts, stall)
        self.catch_up()  # only exact figures may refuse a step
        return self._charge(slots, counts, stall)

    @contextlib.contextmanager
    def launching(self, slots: np.ndarray) -> Iterator[None]:
        """If a step that was charged fails to launch, its lengths are only upper bounds."""
        try:
            yield
        except BaseException:
            self.exact[slots] = False
            raise

    def shrink(self, slot: int, length: int) -> None:
        held, kept = (ceil_div(n, self._table.page_size) for n in (self.lengths[slot], length))
        self.free_pages += int(max(0, held - max(kept, self.shared_pages[slot])))
        self.lengths[slot] = length
        self.shared_pages[slot] = min(self.shared_pages[slot], length // self._table.page_size)

    def share(self, slot: int, pages: int) -> None:
        self.shared_pages[slot] = max(self.shared_pages[slot], pages)

    def _charge(self, slots: np.ndarray, counts: np.ndarray | int, stall: bool) -> np.ndarray:
        table, before = self._table, self.lengths[slots]
        lengths = before + counts * self.running[slots]
        if stall:
            lengths = np.minimum(lengths, table.longest)
        elif lengths.max() > table.max_seq_len:
            raise ValueError(
                f"request {self._roster.request_in(slots[lengths.argmax()])} would have "
                f"{lengths.max():,} tokens, past max_seq_len ({table.max_seq_len:,})"
            )
        pages = self.pages(lengths)
        new_pages = pages - self.pages(before)
        if new_pages > self.free_pages and not stall:
            raise self._out_of_pages(new_pages, "the step")
        entries_a_row = counts if isinstance(counts, int) else 1
        if pages * table.page_size * entries_a_row > MAX_BATCH_TOKENS:
            raise ValueError(f"a step's rows may hold {MAX_BATCH_TOKENS:,} tokens in all: split it")
        self.lengths[slots] = lengths
        self.free_pages -= new_pages
        if stall:
            self.exact[slots] = False
        return lengths

    def _out_of_pages(self, pages: int, what: str) -> OutOfPages:
        free = f"{self.free_pages:,} of {len(self._table.free_stack):,}"
        return OutOfPages(f"out of pages: {what} needs {pages:,} more, and {free} are free")
