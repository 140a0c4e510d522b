"""Free the pages that leave a window, and those of a truncated, rolled back or retired slot.

Slots may share pages, so reference counts change by atomics. Which pages end up free is fixed, and
only their order on the free stack depends on scheduling. No program reads the stack.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.csr import ragged_arange
from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS, SlotTable, first_page
from slotwise.kernels.paging.step import StepArrays

_BLOCK = 256  # At 512, Triton 3.6 spills registers in `_retire`.


@triton.jit
def _drop_span(pages, begin, end, ref_counts, free_stack, free_count, BLOCK: tl.constexpr):
    offset = begin + tl.zeros((), tl.int32)
    while offset < end:
        index = offset + tl.arange(0, BLOCK)
        page = tl.load(pages + index, index < end, other=0)
        holders = tl.atomic_add(ref_counts + page, -1, index < end, sem="relaxed")
        freed = ((index < end) & (holders == 1)).to(tl.int32)
        top = tl.atomic_add(free_count, tl.sum(freed, 0), sem="relaxed")
        tl.store(free_stack + top + tl.cumsum(freed, 0) - 1, page, freed == 1)
        offset += BLOCK


@triton.jit
def _shorten(
    slot, length,
    positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width, leads,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    kept = tl.maximum(tl.cdiv(length, PAGE_SIZE), tl.load(first_pages + slot))
    held = tl.cdiv(tl.load(positions + slot), PAGE_SIZE)
    pages = page_table + slot.to(tl.int64) * table_width
    _drop_span(pages, kept, held, ref_counts, free_stack, free_count, BLOCK)
    tl.debug_barrier()  # Every warp has read the old position.
    tl.store(positions + slot, length, leads != 0)


def _table_arguments(table: SlotTable) -> tuple:
    pool = table.ref_counts, table.free_stack, table.free_count
    return table.positions, table.first_pages, table.page_table, *pool, table.page_table.shape[1]


def _shorten_arguments(table: SlotTable) -> tuple:
    return *_table_arguments(table), int(table.leads)


@triton.jit(do_not_specialize=["count"])
def _drop_pages(pages, ref_counts, free_stack, free_count, count, BLOCK: tl.constexpr):
    _drop_span(pages, 0, count, ref_counts, free_stack, free_count, BLOCK)


@Launcher
def drop_pages(table: SlotTable, pages: torch.Tensor) -> None:
    """Drop one reference for each entry of `pages`."""
    pool = table.ref_counts, table.free_stack, table.free_count
    launch(_drop_pages, (1,), pages, *pool, len(pages), BLOCK=_BLOCK)


@drop_pages.twin
def drop_pages_torch(table: SlotTable, pages: torch.Tensor) -> None:
    table.ref_counts.index_add_(0, pages, torch.full_like(pages, -1))
    freed, top = pages[table.ref_counts[pages] == 0].unique(), int(table.free_count)
    table.free_stack[top : top + len(freed)] = freed
    table.free_count.add_(len(freed))


@triton.jit(do_not_specialize=["table_width", "behind", "alignment"])
def _expire(
    positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width,
    slots, behind, alignment,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    if slot >= 0:
        old = tl.load(first_pages + slot)  # In an emptied slot, this may exceed `new`.
        new = first_page(tl.load(positions + slot), behind, alignment, PAGE_SIZE)
        pages = page_table + slot.to(tl.int64) * table_width
        _drop_span(pages, old, new, ref_counts, free_stack, free_count, BLOCK)
        tl.debug_barrier()  # Every warp has read the old first page.
        tl.store(first_pages + slot, new)


@Launcher
def expire(table: SlotTable, slots: torch.Tensor) -> None:
    """Drop the pages that the slots' next tokens cannot see. A slot of -1 is skipped.

    It runs before a step and not after one, so a rollback finds all that it needs.
    """
    launch(
        _expire, (slots.shape[0],),
        *_table_arguments(table), slots, *table.reach,
        PAGE_SIZE=table.page_size, BLOCK=_BLOCK,
    )  # fmt: skip


@expire.twin
def expire_torch(table: SlotTable, slots: torch.Tensor) -> None:
    slots = slots[slots >= 0]
    drop_pages_torch(table, out_of_reach(table, slots))
    table.first_pages[slots] = table.reach.first_page(table.positions[slots], table.page_size)


def out_of_reach(table: SlotTable, slots: torch.Tensor) -> torch.Tensor:
    """The pages that `expire` would drop. This syncs with the device."""
    old = table.first_pages[slots]
    new = table.reach.first_page(table.positions[slots], table.page_size)
    row, nth = ragged_arange((new - old).clamp(min=0))
    return table.page_table[slots[row], old[row] + nth]


@triton.jit(do_not_specialize=["table_width", "leads", "length"])
def _truncate(
    positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width, leads,
    slots, length,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _shorten(
        tl.load(slots + tl.program_id(0)), length,
        positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width, leads,
        PAGE_SIZE, BLOCK,
    )  # fmt: skip


@Launcher
def truncate(table: SlotTable, slots: torch.Tensor, length: int) -> None:
    """Shorten each slot to `length` tokens, which it must have. Zero frees all its pages."""
    arguments = *_shorten_arguments(table), slots, length
    launch(_truncate, (slots.shape[0],), *arguments, PAGE_SIZE=table.page_size, BLOCK=_BLOCK)


@truncate.twin
def truncate_torch(table: SlotTable, slots: torch.Tensor, length: int) -> None:
    for slot in slots.tolist():
        _shorten_torch(table, slot, length)


def _shorten_torch(table: SlotTable, slot: int, length: int) -> None:
    kept, held = (ceil_div(n, table.page_size) for n in (length, int(table.positions[slot])))
    drop_pages_torch(table, table.page_table[slot, max(kept, int(table.first_pages[slot])) : held])
    if table.leads:
        table.positions[slot] = length


@triton.jit(do_not_specialize=["table_width", "leads"])
def _rollback(
    positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width, leads,
    slots, starts, qo_indptr, accepted,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    start = tl.load(starts + row)
    if start >= 0:
        count = tl.load(qo_indptr + row + 1) - tl.load(qo_indptr + row)
        kept = tl.minimum(tl.maximum(tl.load(accepted + row), 0), count).to(tl.int32)
        _shorten(
            tl.load(slots + row), start + kept,
            positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width,
            leads, PAGE_SIZE, BLOCK,
        )  # fmt: skip


@Launcher
def rollback(table: SlotTable, arrays: StepArrays, accepted: torch.Tensor) -> None:
    """Keep `accepted[row]` of the tokens that the latest step gave each active row.

    Counts are clamped to the step's own tokens, which never lie in a shared page.
    """
    launch(
        _rollback, (len(accepted),),
        *_shorten_arguments(table),
        arrays.slots, arrays.starts, arrays.qo_indptr, accepted,
        PAGE_SIZE=table.page_size, BLOCK=_BLOCK,
    )  # fmt: skip


@rollback.twin
def rollback_torch(table: SlotTable, arrays: StepArrays, accepted: torch.Tensor) -> None:
    counts = arrays.qo_indptr.diff()
    lengths = arrays.starts + accepted.clamp(min=0).minimum(counts)
    for slot, length in zip(arrays.slots[arrays.active], lengths[arrays.active], strict=True):
        _shorten_torch(table, int(slot), int(length))


@triton.jit(do_not_specialize=["table_width", "leads"])
def _retire(
    positions, first_pages, page_table, ref_counts, free_stack, free_count, table_width, leads,
    slots, starts, sampled, stop_lengths, stop_tokens, keeps_pages, finished,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr, STOPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if tl.load(starts + row) >= 0:
        slot = tl.load(slots + row)
        stops = tl.load(stop_tokens + slot * STOPS + tl.arange(0, STOPS))
        matches = (stops >= 0) & (stops == tl.load(sampled + row))
        at_limit = tl.load(positions + slot) >= tl.load(stop_lengths + slot)
        if at_limit | (tl.max(matches.to(tl.int32), 0) > 0):
            tl.store(finished + slot, 1)
            if tl.load(keeps_pages + slot) == 0:
                _shorten(
                    slot, tl.zeros((), tl.int32),
                    positions, first_pages, page_table, ref_counts, free_stack, free_count,
                    table_width, leads, PAGE_SIZE, BLOCK,
                )  # fmt: skip


@Launcher
def retire(table: SlotTable, arrays: StepArrays, sampled: torch.Tensor) -> None:
    """Finish each active row that sampled a stop token or is at its stop length."""
    launch(
        _retire, (len(sampled),),
        *_shorten_arguments(table),
        arrays.slots, arrays.starts, sampled,
        table.stop_lengths, table.stop_tokens, table.keeps_pages, table.finished,
        PAGE_SIZE=table.page_size, BLOCK=_BLOCK, STOPS=MAX_STOP_TOKENS,
    )  # fmt: skip


@retire.twin
def retire_torch(table: SlotTable, arrays: StepArrays, sampled: torch.Tensor) -> None:
    slots, sampled = arrays.slots[arrays.active], sampled[arrays.active]
    stopped = (table.stop_tokens[slots] == sampled[:, None]).any(1) & (sampled >= 0)
    for slot in slots[stopped | (table.positions[slots] >= table.stop_lengths[slots])].tolist():
        table.finished[slot] = 1
        if not table.keeps_pages[slot]:
            _shorten_torch(table, slot, 0)
