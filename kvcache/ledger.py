"""What the host knows about the slot table without asking the device."""

import numpy as np

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.slot_table import SlotTable
from slotwise.kvcache.transfer import read_back


class Ledger:
    """Upper bounds on the slots' lengths, and a lower bound on the free pages.

    Every slot is charged for the pages of its upper bound. So whatever the device does on its own
    (retiring, stalling, rolling back) can only leave more pages free than the ledger says.

    The arrays have one extra entry, for slot -1: a padding row looks like a finished slot.
    """

    def __init__(self, table: SlotTable) -> None:
        self._table = table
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

    def settle(self, slots: int | np.ndarray) -> None:
        """Make these slots' lengths exact."""
        if self.blind or not self.exact[slots].all():
            self.catch_up()

    def has_room(self, pages: int) -> bool:
        if self.blind or pages > self.free_pages:
            self.catch_up()
        return pages <= self.free_pages

    def pages(self, lengths: np.ndarray) -> int:
        return int(ceil_div(lengths, self._table.page_size).sum())

    def grow(self, slots: np.ndarray, lengths: np.ndarray, new_pages: int) -> None:
        self.lengths[slots] = lengths
        self.free_pages -= new_pages

    def shrink(self, slot: int, length: int) -> None:
        held, kept = (ceil_div(n, self._table.page_size) for n in (self.lengths[slot], length))
        self.free_pages += int(max(0, held - max(kept, self.shared_pages[slot])))
        self.lengths[slot] = length
        self.shared_pages[slot] = min(self.shared_pages[slot], length // self._table.page_size)

    def share(self, slot: int, pages: int) -> None:
        self.shared_pages[slot] = max(self.shared_pages[slot], pages)
