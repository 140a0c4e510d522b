"""The rows of `decode_step`, in buffers that never move, so that a graph can hold them."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kernels.paging.step import StepArrays
from slotwise.kvcache import transfer
from slotwise.kvcache.checks import INT32_MAX
from slotwise.kvcache.errors import KvCacheError


class DecodeRows:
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
        """Every later row is padding, for a graph of any size."""
        padded = slots + [-1] * (self._max_rows - len(slots))
        self._device_lags |= self.slots_cpu.tolist() != padded
        self.count, self.slots_cpu = count, np.array(padded)
        self.update_device()

    def update_device(self, force: bool = False) -> None:
        if self._device_lags or force:
            self.slots.copy_(transfer.upload(self.slots_cpu, self.slots.device))
            self._device_lags = False

    def remove(self, slots: list[int]) -> None:
        """Turn these slots' rows into padding. The other rows keep their places."""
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
        """Inside, the device takes every row for padding."""
        self._device_lags = True
        self.slots.fill_(-1)
        try:
            yield
        finally:
            self.update_device(force=True)

    def arrays(self, rows: int, tokens_per_row: int) -> list[StepArrays]:
        """For each layer group."""
        if (rows, tokens_per_row) not in self._views:
            if tokens_per_row not in self._buffers:
                buffers = [self._allocate(table, tokens_per_row) for table in self.tables]
                self._buffers[tokens_per_row] = buffers
            views = [_first_rows(whole, rows) for whole in self._buffers[tokens_per_row]]
            self._views[rows, tokens_per_row] = views
        return self._views[rows, tokens_per_row]

    @torch.inference_mode(False)
    def _allocate(self, table: SlotTable, tokens_per_row: int) -> StepArrays:
        if transfer.capturing(self.slots.device):  # they would be filled only by a replay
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


def _first_rows(whole: StepArrays, rows: int) -> StepArrays:
    tokens = rows * len(whole.positions) // len(whole.slots)
    return whole._replace(
        slots=whole.slots[:rows],
        qo_indptr=whole.qo_indptr[: rows + 1],
        indptr=whole.indptr[: rows + 1],
        last_page_len=whole.last_page_len[:rows],
        positions=whole.positions[:tokens],
        places=whole.places[:tokens],
        active=whole.active[:rows],
        starts=whole.starts[:rows],
        stack_tops=whole.stack_tops[:rows],
    )
