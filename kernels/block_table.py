"""Spread CSR page lists into the dense table and the lengths that XQA takes.

XQA may answer a row of length 0 with NaN, so such a row is given one token on page 0. The caller
discards its output. Entries past a row's last page are left unwritten: XQA does not read them.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["width"])
def _block_table(
    # outputs
    table_ptr,
    lengths_ptr,
    empty_ptr,
    # inputs
    indptr_ptr,
    indices_ptr,
    last_page_len_ptr,
    width,
    # constants
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    start = tl.load(indptr_ptr + row)
    pages = tl.load(indptr_ptr + row + 1) - start
    length = (pages - 1) * PAGE_SIZE + tl.load(last_page_len_ptr + row)
    tl.store(lengths_ptr + row, tl.where(pages > 0, length, 1))
    tl.store(empty_ptr + row, pages == 0)

    table_ptr += row.to(tl.int64) * width
    entries = tl.maximum(pages, 1)
    done = 0
    while done < entries:
        column = done + tl.arange(0, BLOCK)
        page = tl.load(indices_ptr + start + column, column < pages, 0)
        tl.store(table_ptr + column, page, column < entries)
        done += BLOCK


def block_table(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    page_size: int,
    width: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the table `[batch, width]`, the lengths, and which rows are empty."""
    batch = len(last_page_len)
    table = indptr.new_empty((batch, width))
    lengths = indptr.new_empty(batch)
    empty = indptr.new_empty(batch, dtype=torch.bool)
    outputs, inputs = (table, lengths, empty), (indptr, indices, last_page_len, width)
    launch(_block_table, (batch,), *outputs, *inputs, PAGE_SIZE=page_size, BLOCK=_BLOCK)
    return table, lengths, empty


def block_table_torch(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    page_size: int,
    width: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The twin of `block_table`."""
    pages = indptr.diff()
    column = torch.arange(width, device=indptr.device)
    used = column < pages[:, None]
    table = indices[(indptr[:-1, None] + column) * used] * used
    lengths = torch.where(pages > 0, (pages - 1) * page_size + last_page_len, 1)
    return table, lengths, pages == 0
