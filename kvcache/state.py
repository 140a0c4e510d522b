"""The allocator's state, and how all of it is rebuilt after an interrupt.

Four things are the truth: which request has which slot, the slots' positions, their rows of the
page tables from their first pages on, and the pages that other holders keep. Every change writes
these in an order that leaves them meaningful at each point. The rest follows from them.
"""

from collections.abc import Callable

import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.fork import replace_if_shared
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache.decode_rows import DecodeRows
from slotwise.kvcache.eviction_queue import EvictionQueue
from slotwise.kvcache.host_bounds import HostBounds
from slotwise.kvcache.slot_ids import SlotIds
from slotwise.kvcache.transfer import capturing

# Given a layer group, its table, a slot and the index of a page there: if that page is shared,
# copies its contents to the next free page.
CopyIfShared = Callable[[int, SlotTable, int, int], None]
# Mends what an interrupt may have left half done, and returns the pages held in one layer group.
Recount = Callable[[], torch.Tensor]


class PageState:
    """Change it only inside `with state:`, which does not nest, and read it through `whole()`."""

    def __init__(
        self,
        tables: list[SlotTable],
        step_pages: int,
        kernels: str,
        copy_if_shared: CopyIfShared,
    ) -> None:
        self.tables = tables  # one for each layer group
        self.ids = SlotIds(len(self.table.positions), {})
        self.bounds = HostBounds(tables, self.ids, step_pages)
        self.rows = DecodeRows(tables)
        self.holders: list[list[Recount]] = []  # of each other holder of pages, by group
        self.eviction_queues: list[EvictionQueue] = []  # told when a slot shares or drops pages
        self.epoch = 0  # steps of earlier epochs are stale
        self._kernels, self._copy_if_shared = kernels, copy_if_shared
        self._half_changed = False

    @property
    def table(self) -> SlotTable:
        """The one that leads."""
        return self.tables[0]

    def __enter__(self) -> None:
        self.whole()
        self._half_changed = True

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._half_changed = error_type is not None
        # A caller's own graph may be replayed before any call gives us the chance.
        if self.bounds.caller_replays and not capturing(self.table.positions.device):
            self.whole()

    def whole(self) -> "PageState":
        if self._half_changed:
            self.rebuild()
            self._half_changed = False
        return self

    def unshare(self, slot: int, index: int) -> None:
        """Only full pages stay shared, so that a step never has to copy."""
        for group, table in enumerate(self.tables):
            self._copy_if_shared(group, table, slot, index)
            replace_if_shared.using(self._kernels)(table, slot, index)

    @torch.inference_mode(False)
    def rebuild(self) -> None:
        table, live = self.table, set(self.ids.slots.values())
        self.epoch += 1
        self.ids = SlotIds(len(table.positions), self.ids.slots)
        holds_pages = torch.zeros_like(table.finished)
        holds_pages[list(live)] = 1
        table.positions.mul_(holds_pages * ((table.finished == 0) | (table.keeps_pages == 1)))
        for group in range(len(self.tables)):
            self._recount_pages(group)
        for slot, length in enumerate(table.positions.tolist()):
            if length % table.page_size:
                self.unshare(slot, length // table.page_size)

        known = self.bounds
        self.bounds = HostBounds(self.tables, self.ids, known.step_pages, known.caller_replays)
        self.bounds.shared_pages[:] = table.page_table.shape[1]  # any might be
        self.bounds.catch_up()
        slots = [slot if slot in live else -1 for slot in self.rows.slots_cpu.tolist()]
        rows = self.rows if self.rows.tables is self.tables else DecodeRows(self.tables)
        rows.assign(slots, self.rows.count)
        rows.update_device(force=True)
        self.rows = rows

    def _recount_pages(self, group: int) -> None:
        table = self.tables[group]
        columns = torch.arange(table.page_table.shape[1], device=table.page_table.device)
        ends = ceil_div(table.positions, table.page_size)
        held = [
            table.page_table[(columns >= table.first_pages[:, None]) & (columns < ends[:, None])]
        ]
        held += [holder[group]() for holder in self.holders]
        table.ref_counts.copy_(torch.cat(held).bincount(minlength=table.num_pages))
        free = (table.ref_counts == 0).nonzero().flatten()
        table.free_stack[: len(free)] = free.flip(0)
        table.free_count.fill_(len(free))
