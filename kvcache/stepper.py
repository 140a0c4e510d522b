"""Steps: new tokens for the slots, and pages for those. One that is refused changes nothing."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.release import expire
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kernels.paging.step import StepArrays, advance
from slotwise.kvcache.checks import whole_number
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.state import PageState
from slotwise.kvcache.transfer import capturing, upload


class Advance(NamedTuple):
    """A step once it has its pages: its arrays, and what the host knows of its rows."""

    tables: list[SlotTable]
    arrays: list[StepArrays]  # one for each table
    slots: np.ndarray
    qo_indptr: np.ndarray
    lengths: np.ndarray
    exact: bool  # or the lengths are upper bounds


class Stepper:
    def __init__(self, state: PageState, kernels: str) -> None:
        self.device, self.page_size = state.table.positions.device, state.table.page_size
        self.kernels = kernels
        self._state = state
        self._decodes_all, self._rows_outdated = True, False
        self._decode_epoch = -1

    @property
    def state(self) -> PageState:
        return self._state.whole()

    def note_other_requests(self) -> None:
        """One has come or gone, and by default every live request is a row of `decode`."""
        self._rows_outdated = self._decodes_all

    def step(self, new_tokens: Mapping[int, int]) -> Advance:
        if capturing(self.device):
            raise KvCacheError(
                "step() uploads its batch, so a graph cannot hold it: decode_step can"
            )
        if not new_tokens:
            raise ValueError("a step needs at least one request")
        state = self.state
        slots = np.array([state.ids.slot_of(request_id) for request_id in new_tokens])
        counts = np.array([whole_number("new tokens", count, 1) for count in new_tokens.values()])
        state.bounds.settle(slots)
        lengths = state.bounds.lengths_after(slots, counts)

        qo_indptr = np.concatenate([[0], counts.cumsum()])
        inputs = upload(slots, self.device), upload(qo_indptr, self.device)
        listed = (np.minimum(lengths, table.most_listed(counts)) for table in state.tables)
        arrays = [
            StepArrays.empty(*inputs, int(qo_indptr[-1]), state.bounds.pages(n)) for n in listed
        ]
        longest = max(counts.max(), ceil_div(lengths.max(), self.page_size))
        with state:
            state.epoch += 1
            state.bounds.charge(slots, lengths, counts)
            self._launch_step(state.tables, arrays, int(longest))
        return Advance(state.tables, arrays, slots, qo_indptr, lengths, exact=True)

    def set_decoding(self, request_ids: Iterable[int] | None, num_rows: int | None = None) -> None:
        state = self.state
        chosen = state.ids.slots if request_ids is None else request_ids
        slots = [state.ids.slot_of(request_id) for request_id in chosen]
        if len(set(slots)) < len(slots):
            repeated = state.ids.request_in(int(np.bincount(slots).argmax()))
            raise ValueError(f"request {repeated} is repeated")
        if request_ids is None and num_rows is not None:
            raise ValueError("num_rows needs a list of requests")
        num_rows = len(slots) if num_rows is None else num_rows
        num_rows = whole_number("num_rows", num_rows, len(slots), len(state.table.positions))
        with state:
            if state.epoch == self._decode_epoch:  # that step's rows are being overwritten
                state.epoch += 1
            self._rows_outdated = self._decodes_all = request_ids is None
            state.rows.assign(slots, num_rows)
            self._rows_outdated = False

    def count_decode_rows(self) -> int:
        """Bring the rows up to date, and count them, padding included."""
        if self._rows_outdated:
            if capturing(self.device):
                raise KvCacheError("call set_decoding before capturing decode_step")
            self.set_decoding(None)
        rows = self.state.rows
        if not rows.count:
            raise ValueError("there is no request to decode")
        rows.update_device()
        return rows.count

    def decode(self, rows: int, tokens_per_row: int, stall: bool) -> Advance:
        """With `stall`, a row that finds no room is left idle instead of refusing the step."""
        state = self.state
        arrays, slots = state.rows.arrays(rows, tokens_per_row), state.rows.slots_cpu[:rows]
        lengths = state.bounds.lengths_after(slots, tokens_per_row, stall)
        with state:
            state.bounds.charge(slots, lengths, tokens_per_row, stall)
            self._launch_decode(state, arrays, int(lengths.max()))
        starts = np.arange(rows + 1) * tokens_per_row
        lengths, exact = lengths * state.bounds.running[slots], state.bounds.exact[slots].all()
        return Advance(state.tables, arrays, slots, starts, lengths, bool(exact))

    def decode_for_graph(self, bounds: np.ndarray, tokens_per_row: int, max_kv_len: int) -> Advance:
        """The launches alone. Whoever replays them accounts for the pages that they take."""
        state, rows = self.state, len(bounds)
        arrays = state.rows.arrays(rows, tokens_per_row)
        with state:
            self._launch_decode(state, arrays, max_kv_len)
        starts = np.arange(rows + 1) * tokens_per_row
        return Advance(
            state.tables, arrays, state.rows.slots_cpu[:rows], starts, bounds, exact=False
        )

    def _launch_decode(self, state: PageState, arrays: list[StepArrays], max_kv_len: int) -> None:
        state.epoch = self._decode_epoch = state.epoch + 1
        self._launch_step(state.tables, arrays, ceil_div(max_kv_len, self.page_size))

    def _launch_step(self, tables: list[SlotTable], arrays: list[StepArrays], longest: int) -> None:
        for table in tables:
            if table.expires:
                expire.using(self.kernels)(table, arrays[0].slots)
        room = reduce(torch.minimum, (table.free_count for table in tables))
        for table, own in zip(tables[::-1], arrays[::-1], strict=True):
            advance.using(self.kernels)(table, own, room, longest)
