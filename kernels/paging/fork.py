"""Copy-on-write: share pages between slots, and give a slot its own copy of a shared last page.

The page is copied into the next free page before the slot moves there, so an interrupt between the
two launches leaves the slot valid.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.append import as_bytes
from slotwise.kernels.paging.slot_table import SlotTable

_PAGE_BLOCK = 512
_COPY_BLOCK = 4096


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["pages", "holder"])
def _share_pages(pages, holder, ref_counts, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(pages + index, index < count, other=0)
    tl.store(holder + index, page, index < count)
    tl.atomic_add(ref_counts + page, 1, index < count, sem="relaxed")


@Launcher
def share_pages(table: SlotTable, pages: torch.Tensor, holder: torch.Tensor) -> None:
    """Copy the distinct ids in `pages` to the start of `holder`, with one more reference each."""
    grid = (ceil_div(len(pages), _PAGE_BLOCK),)
    launch(_share_pages, grid, pages, holder, table.ref_counts, len(pages), BLOCK=_PAGE_BLOCK)


@share_pages.twin
def share_pages_torch(table: SlotTable, pages: torch.Tensor, holder: torch.Tensor) -> None:
    holder[: len(pages)] = pages
    table.ref_counts[pages] += 1


@triton.jit(do_not_specialize_on_alignment=["entry"])
def _copy_if_shared(
    entry, ref_counts, free_stack, free_count, planes, plane_stride,
    PAGE_ELEMENTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    old = tl.load(entry).to(tl.int64)
    plane = planes + tl.program_id(1).to(tl.int64) * plane_stride
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if tl.load(ref_counts + old) > 1:
        new = tl.load(free_stack + tl.load(free_count) - 1).to(tl.int64)
        contents = tl.load(plane + old * PAGE_ELEMENTS + index, index < PAGE_ELEMENTS)
        tl.store(plane + new * PAGE_ELEMENTS + index, contents, index < PAGE_ELEMENTS)


@Launcher
def copy_if_shared(table: SlotTable, slot: int, index: int, planes: torch.Tensor) -> None:
    """If the slot's page `index` is shared, copy it to the next free page, which must exist.

    `planes` holds pools of one shape, as a contiguous `[pools, pages, elements a page]`.
    """
    launch(
        _copy_if_shared, (ceil_div(planes.shape[2], _COPY_BLOCK), planes.shape[0]),
        table.page_table[slot, index:], table.ref_counts, table.free_stack, table.free_count,
        as_bytes(planes), planes.stride(0),
        PAGE_ELEMENTS=planes.shape[2], BLOCK=_COPY_BLOCK,
    )  # fmt: skip


@copy_if_shared.twin
def copy_if_shared_torch(table: SlotTable, slot: int, index: int, planes: torch.Tensor) -> None:
    old = int(table.page_table[slot, index])
    if table.ref_counts[old] > 1:
        planes[:, int(table.free_stack[table.free_count - 1])] = planes[:, old]


@triton.jit(do_not_specialize_on_alignment=["entry"])
def _replace_if_shared(entry, ref_counts, free_stack, free_count):
    old = tl.load(entry)
    holders = tl.load(ref_counts + old)
    top = tl.load(free_count) - 1
    shared = holders > 1
    new = tl.load(free_stack + top, shared, other=old)
    tl.debug_barrier()  # Every thread has read what is overwritten below.
    if shared:
        tl.store(entry, new)
        tl.store(ref_counts + old, holders - 1)
        tl.store(ref_counts + new, 1)
        tl.store(free_count, top)


@Launcher
def replace_if_shared(table: SlotTable, slot: int, index: int) -> None:
    """Move the slot to the page that `copy_if_shared` has filled, if it filled one."""
    pool = table.ref_counts, table.free_stack, table.free_count
    launch(_replace_if_shared, (1,), table.page_table[slot, index:], *pool, num_warps=1)


@replace_if_shared.twin
def replace_if_shared_torch(table: SlotTable, slot: int, index: int) -> None:
    old = int(table.page_table[slot, index])
    if table.ref_counts[old] > 1:
        new = int(table.free_stack[table.free_count.sub_(1)])
        table.page_table[slot, index] = new
        table.ref_counts[old] -= 1
        table.ref_counts[new] = 1
