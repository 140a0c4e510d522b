"""One step's bookkeeping in two launches: take pages, advance slots, write FlashInfer's arrays.

The first launch is one program, which decides by prefix sums what each row gets. The second
carries that out in parallel, and reads only what the first wrote or what it leaves alone itself.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from slotwise.kernels.csr import last_page_length, last_page_length_torch, ragged_arange
from slotwise.kernels.launch import ceil_div, lanes_per_row, launch
from slotwise.kernels.slot_table import SlotTable

_ROW_BLOCK = 1024
_PAGE_BLOCK = 512


class StepArrays(NamedTuple):
    """A step's inputs and outputs.

    A row is one slot. It has `fan` consecutive entries in the CSR arrays, each ending at its own
    last token: one entry normally, k to verify k draft tokens. A row is idle if it is padding,
    has finished or finds no room. Then its entries are empty and its places -1.
    """

    slots: torch.Tensor  # in: [rows] distinct, or -1 for padding
    qo_indptr: torch.Tensor  # in: [rows * fan + 1] where each entry's new tokens start
    indptr: torch.Tensor  # [rows * fan + 1]
    indices: torch.Tensor  # [at least indptr[-1]]
    last_page_len: torch.Tensor  # [rows * fan]
    positions: torch.Tensor  # [tokens] each new token's position in its sequence
    places: torch.Tensor  # [tokens] int64: page * page_size + offset
    active: torch.Tensor  # [rows] bool
    starts: torch.Tensor  # [rows] the slot's position before the step, or -1 if idle
    stack_tops: torch.Tensor  # [rows] the row's new pages lie just below this in the free stack

    @classmethod
    def empty(cls, slots: torch.Tensor, qo_indptr: torch.Tensor, tokens: int, pages: int) -> Self:
        rows, entries = len(slots), len(qo_indptr) - 1
        return cls(
            slots,
            qo_indptr,
            indptr=slots.new_empty(entries + 1),
            indices=slots.new_empty(pages),
            last_page_len=slots.new_empty(entries),
            positions=slots.new_empty(tokens),
            places=slots.new_empty(tokens, dtype=torch.int64),
            active=slots.new_empty(rows, dtype=torch.bool),
            starts=slots.new_empty(rows),
            stack_tops=slots.new_empty(rows),
        )

    @property
    def fan(self) -> int:
        return self.last_page_len.shape[0] // self.slots.shape[0]


@triton.jit(do_not_specialize=["num_rows", "fan", "max_seq_len"])
def _reserve(
    slots, qo_indptr, slot_positions, finished,
    stalled, free_count, indptr, last_page_len, active, starts, stack_tops,
    num_rows, fan, max_seq_len,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    free = tl.load(free_count)
    asked = tl.zeros((), tl.int32)  # pages wanted by earlier blocks
    taken = tl.zeros((), tl.int32)
    listed = tl.zeros((), tl.int32)  # indices written by earlier blocks
    first_row = tl.zeros((), tl.int32)
    while first_row < num_rows:
        row = first_row + tl.arange(0, BLOCK)
        in_batch = row < num_rows
        entry = row * fan
        slot = tl.load(slots + row, in_batch, other=-1)
        first_token = tl.load(qo_indptr + entry, in_batch, other=0)
        count = tl.load(qo_indptr + entry + fan, in_batch, other=0) - first_token
        start = tl.load(slot_positions + slot, slot >= 0, other=0)
        running = tl.load(finished + slot, slot >= 0, other=1) == 0

        eligible = running & (count <= max_seq_len - start)
        need = tl.cdiv(start + count, PAGE_SIZE) - tl.cdiv(start, PAGE_SIZE)
        need = tl.where(eligible, need, 0)
        # Rows are served in order: once one is refused, so is every later row that needs a page.
        asked_through = asked + tl.cumsum(need, 0)
        fits = eligible & ((need == 0) | (asked_through <= free))
        tl.store(active + row, fits, in_batch)
        tl.store(stalled + slot, (running & ~fits).to(tl.int32), slot >= 0)
        tl.store(starts + row, tl.where(fits, start, -1), in_batch)
        tl.store(stack_tops + row, free - (asked_through - need), in_batch)

        row_pages = tl.zeros((BLOCK,), tl.int32)
        branch = tl.zeros((), tl.int32)
        while branch < fan:
            last_token = tl.load(qo_indptr + entry + branch + 1, in_batch, other=0)
            length = tl.where(fits, start + last_token - first_token, 0)
            tl.store(last_page_len + entry + branch, last_page_length(length, PAGE_SIZE), in_batch)
            row_pages += tl.cdiv(length, PAGE_SIZE)
            branch += 1

        end = listed + tl.cumsum(row_pages, 0) - row_pages
        branch = tl.zeros((), tl.int32)
        while branch < fan:
            last_token = tl.load(qo_indptr + entry + branch + 1, in_batch, other=0)
            end += tl.where(fits, tl.cdiv(start + last_token - first_token, PAGE_SIZE), 0)
            tl.store(indptr + entry + branch + 1, end, in_batch)
            branch += 1

        asked += tl.sum(need, 0)
        taken += tl.sum(tl.where(fits, need, 0), 0)
        listed += tl.sum(row_pages, 0)
        first_row += BLOCK

    tl.store(indptr, 0)
    tl.debug_barrier()  # every warp has read the old count
    tl.store(free_count, free - taken)


@triton.jit
def _page_at(index, mask, held, row_pages, stack_top):
    """A row's page. New ones are read from the stack: the table's are being written."""
    is_new = index >= held
    return tl.load(tl.where(is_new, stack_top - 1 - (index - held), row_pages + index), mask)


@triton.jit(do_not_specialize=["fan", "table_width"])
def _assign(
    slots, qo_indptr, indptr, starts, stack_tops, free_stack,
    page_table, ref_counts, slot_positions, indices, positions, places,
    fan, table_width,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    entry, lane = tl.program_id(0), tl.program_id(1)
    stride = tl.num_programs(1) * BLOCK
    row = entry // fan
    slot = tl.load(slots + row)
    start = tl.load(starts + row)
    is_active = start >= 0
    # A row's last entry covers all its pages, so that one alone updates the slot.
    owns_slot = is_active & (entry % fan == fan - 1)
    held = tl.cdiv(start, PAGE_SIZE)
    row_pages = page_table + slot.to(tl.int64) * table_width
    stack_top = free_stack + tl.load(stack_tops + row)
    first_index = tl.load(indptr + entry)
    num_pages = tl.load(indptr + entry + 1) - first_index
    row_first_token = tl.load(qo_indptr + row * fan)
    first_token = tl.load(qo_indptr + entry)
    end_token = tl.load(qo_indptr + entry + 1)

    offset = lane * BLOCK
    while offset < num_pages:
        index = offset + tl.arange(0, BLOCK)
        listed = index < num_pages
        page = _page_at(index, listed, held, row_pages, stack_top)
        tl.store(indices + first_index + index, page, listed)
        if owns_slot:
            tl.store(row_pages + index, page, listed & (index >= held))
            tl.store(ref_counts + page, 1, listed & (index >= held))
        offset += stride

    offset = first_token + lane * BLOCK
    while offset < end_token:
        token = offset + tl.arange(0, BLOCK)
        is_new = token < end_token
        position = tl.where(is_active, start + token - row_first_token, 0)
        stored = token < tl.where(is_active, end_token, 0)
        page = _page_at(position // PAGE_SIZE, stored, held, row_pages, stack_top)
        place = page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
        tl.store(positions + token, position, is_new)
        tl.store(places + token, tl.where(stored, place, -1), is_new)
        offset += stride

    tl.store(slot_positions + slot, start + end_token - row_first_token, owns_slot & (lane == 0))


def step(table: SlotTable, arrays: StepArrays, longest: int) -> None:
    """Advance the slots of `arrays` and fill in its outputs.

    `longest` estimates the most pages or new tokens in a row. It only sizes the grid.
    """
    rows, fan = arrays.slots.shape[0], arrays.fan
    launch(
        _reserve, (1,),
        arrays.slots, arrays.qo_indptr, table.positions, table.finished,
        table.stalled, table.free_count, arrays.indptr, arrays.last_page_len,
        arrays.active, arrays.starts, arrays.stack_tops,
        rows, fan, table.max_seq_len,
        PAGE_SIZE=table.page_size, BLOCK=_ROW_BLOCK, num_warps=8,
    )  # fmt: skip
    launch(
        _assign, (rows * fan, lanes_per_row(rows * fan, longest, _PAGE_BLOCK)),
        arrays.slots, arrays.qo_indptr, arrays.indptr, arrays.starts, arrays.stack_tops,
        table.free_stack,
        table.page_table, table.ref_counts, table.positions,
        arrays.indices, arrays.positions, arrays.places,
        fan, table.page_table.shape[1],
        PAGE_SIZE=table.page_size, BLOCK=_PAGE_BLOCK,
    )  # fmt: skip


def step_torch(table: SlotTable, arrays: StepArrays, longest: int) -> None:
    fan, page_size = arrays.fan, table.page_size
    slots, is_slot = arrays.slots.clamp(min=0), arrays.slots >= 0
    first_tokens = arrays.qo_indptr[::fan]
    counts, starts = first_tokens.diff(), table.positions[slots]
    running = is_slot & (table.finished[slots] == 0)

    eligible = running & (counts <= table.max_seq_len - starts)
    held = ceil_div(starts, page_size)
    need = (ceil_div(starts + counts, page_size) - held) * eligible
    fits = eligible & ((need == 0) | (need.cumsum(0) <= table.free_count))
    arrays.active.copy_(fits)
    arrays.starts.copy_(torch.where(fits, starts, -1))
    arrays.stack_tops.copy_(table.free_count - (need.cumsum(0) - need))
    table.stalled[slots[is_slot]] = (running & ~fits)[is_slot].int()
    table.positions[slots[fits]] = (starts + counts)[fits]

    row, nth = ragged_arange(need * fits)
    pages = table.free_stack[arrays.stack_tops[row] - 1 - nth]
    table.page_table[slots[row], held[row] + nth] = pages
    table.ref_counts[pages] = 1
    table.free_count.sub_(len(pages))

    tokens_so_far = arrays.qo_indptr[1:].view(-1, fan) - first_tokens[:-1, None]
    lengths = ((starts[:, None] + tokens_so_far) * fits[:, None]).flatten()
    entry, index = ragged_arange(ceil_div(lengths, page_size))
    arrays.indptr[0] = 0
    arrays.indptr[1:] = ceil_div(lengths, page_size).cumsum(0)
    arrays.indices[: len(index)] = table.page_table[slots[entry // fan], index]
    arrays.last_page_len.copy_(last_page_length_torch(lengths, page_size))

    row, nth = ragged_arange(counts)
    positions = (starts[row] + nth) * fits[row]
    pages = table.page_table[slots[row], positions // page_size].long()
    arrays.positions.copy_(positions)
    arrays.places.copy_(torch.where(fits[row], pages * page_size + positions % page_size, -1))
