"""One step's bookkeeping on the device: allocate pages, advance slots, write FlashInfer's arrays.

A slot holds one request: its length, `table.positions[slot]`, and its block table,
`table.page_table[slot]`. Each row of a batch names a slot and brings some new tokens. `advance`,
which `PageAllocator` calls, makes two launches:

1. `_reserve` is one program. Prefix sums decide which rows find room, which entries of the free
   stack each row gets, and where its pages begin in the CSR arrays.
2. `_assign` runs for all rows in parallel. It enters the new pages in the block table, copies each
   row's pages into `indices`, and writes `slot_mapping = page * page_size + position % page_size`.
   It reads only what `_reserve` wrote or what it does not change itself.

The results, `StepArrays`, go next to `Step` in kvcache/step.py. That stores K and V at
`slot_mapping`, and gives the CSR arrays to attention.

Like every `Launcher`, `advance` has a twin in plain torch. `advance.using(kernels)` is the Triton
version for "triton", and the twin for "torch", which is the default on a CPU.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, lanes_per_row, launch
from slotwise.kernels.paging.csr import Csr, last_page_length, last_page_length_torch, ragged_arange
from slotwise.kernels.paging.slot_table import SlotTable, first_page

_ROW_BLOCK = 1024
_PAGE_BLOCK = 512


class StepArrays(NamedTuple):
    """A step's inputs and outputs.

    With a sliding window, a row lists only the pages that its new tokens can see. A row is idle if
    it is padding, has finished or finds no room. Then it lists no pages, and its tokens map to -1.
    """

    slots: torch.Tensor  # in: [rows] distinct, or -1 for padding
    qo_indptr: torch.Tensor  # in: [rows + 1] where each row's new tokens start
    indptr: torch.Tensor  # [rows + 1] FlashInfer's paged_kv_indptr
    indices: torch.Tensor  # [at least indptr[-1]] paged_kv_indices
    last_page_len: torch.Tensor  # [rows] paged_kv_last_page_len
    positions: torch.Tensor  # [tokens] each new token's position in its sequence
    slot_mapping: torch.Tensor  # [tokens] int64: page * page_size + offset
    active: torch.Tensor  # [rows] bool, False if idle
    starts: torch.Tensor  # [rows] the slot's position before the step, or -1 if idle
    stack_tops: torch.Tensor  # [rows] the row's new pages lie just below this in the free stack

    @classmethod
    def empty(cls, slots: torch.Tensor, qo_indptr: torch.Tensor, tokens: int, pages: int) -> Self:
        """`pages` is the most that the rows hold in all."""
        rows = len(slots)
        return cls(
            slots,
            qo_indptr,
            indptr=slots.new_empty(rows + 1),
            indices=slots.new_empty(pages),
            last_page_len=slots.new_empty(rows),
            positions=slots.new_empty(tokens),
            slot_mapping=slots.new_empty(tokens, dtype=torch.int64),
            active=slots.new_empty(rows, dtype=torch.bool),
            starts=slots.new_empty(rows),
            stack_tops=slots.new_empty(rows),
        )

    def first_rows(self, rows: int) -> Self:
        """Views for a smaller batch. Every row must have the same number of new tokens."""
        tokens = rows * len(self.positions) // len(self.slots)
        return self._replace(
            slots=self.slots[:rows],
            qo_indptr=self.qo_indptr[: rows + 1],
            indptr=self.indptr[: rows + 1],
            last_page_len=self.last_page_len[:rows],
            positions=self.positions[:tokens],
            slot_mapping=self.slot_mapping[:tokens],
            active=self.active[:rows],
            starts=self.starts[:rows],
            stack_tops=self.stack_tops[:rows],
        )

    @property
    def csr(self) -> Csr:
        return self.indptr, self.indices, self.last_page_len


@triton.jit(do_not_specialize=["num_rows", "max_seq_len", "behind", "alignment"])
def _reserve(
    slots, qo_indptr, slot_positions, finished,
    stalled, room, free_count, indptr, last_page_len, active, starts, stack_tops,
    num_rows, max_seq_len, behind, alignment,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    available, free = tl.load(room), tl.load(free_count)
    asked = tl.zeros((), tl.int32)  # pages that earlier blocks of rows need
    taken = tl.zeros((), tl.int32)  # pages that they get
    listed = tl.zeros((), tl.int32)  # pages that they list in `indices`
    first_row = tl.zeros((), tl.int32)
    while first_row < num_rows:
        row = first_row + tl.arange(0, BLOCK)
        in_batch = row < num_rows
        slot = tl.load(slots + row, in_batch, other=-1)
        first_token = tl.load(qo_indptr + row, in_batch, other=0)
        count = tl.load(qo_indptr + row + 1, in_batch, other=0) - first_token
        start = tl.load(slot_positions + slot, slot >= 0, other=0)
        running = tl.load(finished + slot, slot >= 0, other=1) == 0

        eligible = running & (count <= max_seq_len - start)
        need = tl.cdiv(start + count, PAGE_SIZE) - tl.cdiv(start, PAGE_SIZE)
        need = tl.where(eligible, need, 0)
        # Rows are served in order: once one is refused, so is every later row that needs a page.
        asked_through = asked + tl.cumsum(need, 0)
        fits = eligible & ((need == 0) | (asked_through <= available))
        tl.store(active + row, fits, in_batch)
        tl.store(stalled + slot, (running & ~fits).to(tl.int32), slot >= 0)
        tl.store(starts + row, tl.where(fits, start, -1), in_batch)
        tl.store(stack_tops + row, free - (asked_through - need), in_batch)

        # `behind` and `alignment` describe a window. Without one, the first page is 0.
        start -= first_page(start, behind, alignment, PAGE_SIZE) * PAGE_SIZE
        row_length = tl.where(fits, start + count, 0)
        row_pages = tl.cdiv(row_length, PAGE_SIZE)
        tl.store(indptr + row + 1, listed + tl.cumsum(row_pages, 0), in_batch)
        tl.store(last_page_len + row, last_page_length(row_length, PAGE_SIZE), in_batch)

        asked += tl.sum(need, 0)
        taken += tl.sum(tl.where(fits, need, 0), 0)
        listed += tl.sum(row_pages, 0)
        first_row += BLOCK

    tl.store(indptr, 0)
    tl.debug_barrier()  # Every warp has read the old count.
    tl.store(free_count, free - taken)


@triton.jit
def _page_at(index, mask, held, row_pages, stack_top):
    """A row's page. A new one is read from the free stack, since the table is being written."""
    is_new = index >= held
    return tl.load(tl.where(is_new, stack_top - 1 - (index - held), row_pages + index), mask)


@triton.jit(do_not_specialize=["table_width", "behind", "alignment", "leads"])
def _assign(
    slots, qo_indptr, indptr, starts, stack_tops, free_stack,
    page_table, ref_counts, slot_positions, indices, positions, slot_mapping,
    table_width, behind, alignment, leads,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0), tl.program_id(1)
    stride = tl.num_programs(1) * BLOCK
    slot = tl.load(slots + row)
    start = tl.load(starts + row)
    is_active = start >= 0
    first, held = first_page(start, behind, alignment, PAGE_SIZE), tl.cdiv(start, PAGE_SIZE)
    row_pages = page_table + slot.to(tl.int64) * table_width
    stack_top = free_stack + tl.load(stack_tops + row)
    first_index = tl.load(indptr + row)
    num_pages = tl.load(indptr + row + 1) - first_index
    first_token = tl.load(qo_indptr + row)
    end_token = tl.load(qo_indptr + row + 1)

    # List the row's pages, and enter the new ones in its block table.
    offset = lane * BLOCK
    while offset < num_pages:
        nth = offset + tl.arange(0, BLOCK)
        index, listed = first + nth, nth < num_pages
        page = _page_at(index, listed, held, row_pages, stack_top)
        tl.store(indices + first_index + nth, page, listed)
        tl.store(row_pages + index, page, listed & (index >= held))
        tl.store(ref_counts + page, 1, listed & (index >= held))
        offset += stride

    # Give each new token its position and its entry in the slot mapping.
    offset = first_token + lane * BLOCK
    while offset < end_token:
        token = offset + tl.arange(0, BLOCK)
        is_new = token < end_token
        position = tl.where(is_active, start + token - first_token, 0)
        stored = token < tl.where(is_active, end_token, 0)
        page = _page_at(position // PAGE_SIZE, stored, held, row_pages, stack_top)
        kv_slot = page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
        tl.store(positions + token, position, is_new)
        tl.store(slot_mapping + token, tl.where(stored, kv_slot, -1), is_new)
        offset += stride

    # Layer groups share the positions, so only the launch that comes last moves them.
    moves_slot = is_active & (lane == 0) & (leads != 0)
    tl.store(slot_positions + slot, start + end_token - first_token, moves_slot)


@Launcher
def advance(table: SlotTable, arrays: StepArrays, room: torch.Tensor, longest: int) -> None:
    """Advance the slots of `arrays` and fill in its outputs.

    `room` holds how many pages may be taken: the fewest that any layer group has free, so that all
    of them serve the same rows. `longest` estimates the most pages or new tokens in a row. It only
    sizes the grid.
    """
    rows = arrays.slots.shape[0]
    launch(
        _reserve, (1,),
        arrays.slots, arrays.qo_indptr, table.positions, table.finished,
        table.stalled, room, table.free_count, arrays.indptr, arrays.last_page_len,
        arrays.active, arrays.starts, arrays.stack_tops,
        rows, table.max_seq_len, *table.reach,
        PAGE_SIZE=table.page_size, BLOCK=_ROW_BLOCK, num_warps=8,
    )  # fmt: skip
    launch(
        _assign, (rows, lanes_per_row(rows, longest, _PAGE_BLOCK)),
        arrays.slots, arrays.qo_indptr, arrays.indptr, arrays.starts, arrays.stack_tops,
        table.free_stack, table.page_table, table.ref_counts, table.positions,
        arrays.indices, arrays.positions, arrays.slot_mapping,
        table.page_table.shape[1], *table.reach, int(table.leads),
        PAGE_SIZE=table.page_size, BLOCK=_PAGE_BLOCK,
    )  # fmt: skip


@advance.twin
def advance_torch(table: SlotTable, arrays: StepArrays, room: torch.Tensor, longest: int) -> None:
    page_size = table.page_size
    slots, is_slot = arrays.slots.clamp(min=0), arrays.slots >= 0
    counts, starts = arrays.qo_indptr.diff(), table.positions[slots]
    running = is_slot & (table.finished[slots] == 0)

    eligible = running & (counts <= table.max_seq_len - starts)
    held = ceil_div(starts, page_size)
    need = (ceil_div(starts + counts, page_size) - held) * eligible
    fits = eligible & ((need == 0) | (need.cumsum(0) <= room))
    arrays.active.copy_(fits)
    arrays.starts.copy_(torch.where(fits, starts, -1))
    arrays.stack_tops.copy_(table.free_count - (need.cumsum(0) - need))
    table.stalled[slots[is_slot]] = (running & ~fits)[is_slot].int()

    row, nth = ragged_arange(need * fits)
    pages = table.free_stack[arrays.stack_tops[row] - 1 - nth]
    table.page_table[slots[row], held[row] + nth] = pages
    table.ref_counts[pages] = 1
    table.free_count.sub_(len(pages))
    if table.leads:  # This is last, so an interrupt leaves no slot longer than its pages.
        table.positions[slots[fits]] = (starts + counts)[fits]

    lengths = (starts + counts) * fits
    listed = ceil_div(lengths, page_size)
    if table.expires:
        first = table.reach.first_page(starts, page_size) * (lengths > 0)
        listed -= first
    row, index = ragged_arange(listed)
    if table.expires:
        index += first[row]
    arrays.indptr[0] = 0
    arrays.indptr[1:] = listed.cumsum(0)
    arrays.indices[: len(index)] = table.page_table[slots[row], index]
    arrays.last_page_len.copy_(last_page_length_torch(lengths, page_size))

    row, nth = ragged_arange(counts)
    positions = (starts[row] + nth) * fits[row]
    pages = table.page_table[slots[row], positions // page_size].long()
    arrays.positions.copy_(positions)
    arrays.slot_mapping.copy_(torch.where(fits[row], pages * page_size + positions % page_size, -1))
