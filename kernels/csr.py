"""FlashInfer's three CSR arrays from a dense page table and lengths."""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import ceil_div, lanes_per_row, launch

_ROW_BLOCK = 1024
_PAGE_BLOCK = 512

Csr = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@triton.jit
def last_page_length(length, PAGE_SIZE: tl.constexpr):
    """In 1..PAGE_SIZE, such that length = (pages - 1) * PAGE_SIZE + this, for an empty row too."""
    return (length + PAGE_SIZE - 1) % PAGE_SIZE + 1


def last_page_length_torch(lengths: torch.Tensor, page_size: int) -> torch.Tensor:
    return (lengths + page_size - 1) % page_size + 1


def ragged_arange(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows of `counts` items each: every item's row, and its index within that row.

    >>> [part.tolist() for part in ragged_arange(torch.tensor([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    row = torch.repeat_interleave(counts.long())
    return row, torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]


@triton.jit(do_not_specialize=["num_rows", "length_stride", "capacity"])
def _count_pages(
    lengths, indptr, last_page_len,
    num_rows, length_stride, capacity,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    listed = tl.zeros((), tl.int32)
    first_row = tl.zeros((), tl.int32)
    while first_row < num_rows:
        row = first_row + tl.arange(0, BLOCK)
        in_batch = row < num_rows
        length = tl.load(lengths + row.to(tl.int64) * length_stride, in_batch, other=0)
        length = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
        pages = tl.cdiv(length, PAGE_SIZE)
        tl.store(indptr + row + 1, listed + tl.cumsum(pages, 0), in_batch)
        tl.store(last_page_len + row, last_page_length(length, PAGE_SIZE), in_batch)
        listed += tl.sum(pages, 0)
        first_row += BLOCK
    tl.store(indptr, 0)


@triton.jit(do_not_specialize=["row_stride"])
def _list_pages(page_table, indptr, indices, row_stride, page_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    first_index = tl.load(indptr + row)
    num_pages = tl.load(indptr + row + 1) - first_index
    row_pages = page_table + row.to(tl.int64) * row_stride
    offset = tl.program_id(1) * BLOCK
    while offset < num_pages:
        index = offset + tl.arange(0, BLOCK)
        page = tl.load(row_pages + index.to(tl.int64) * page_stride, index < num_pages)
        tl.store(indices + first_index + index, page.to(tl.int32), index < num_pages)
        offset += tl.num_programs(1) * BLOCK


def empty_csr(page_table: torch.Tensor) -> Csr:
    """Room for any lengths. The indices are zeroed so that their unused end is reproducible."""
    rows, width = page_table.shape
    return (
        page_table.new_empty(rows + 1, dtype=torch.int32),
        page_table.new_zeros(rows * width, dtype=torch.int32),
        page_table.new_empty(rows, dtype=torch.int32),
    )


def build_csr(page_table: torch.Tensor, lengths: torch.Tensor, page_size: int) -> Csr:
    """Return indptr, indices and last_page_len. Lengths are clamped to what a row can hold."""
    rows, width = page_table.shape
    indptr, indices, last_page_len = empty_csr(page_table)
    launch(
        _count_pages, (1,),
        lengths, indptr, last_page_len,
        rows, lengths.stride(0), width * page_size,
        PAGE_SIZE=page_size, BLOCK=_ROW_BLOCK, num_warps=8,
    )  # fmt: skip
    grid = (rows, lanes_per_row(rows, width, _PAGE_BLOCK))
    launch(_list_pages, grid, page_table, indptr, indices, *page_table.stride(), BLOCK=_PAGE_BLOCK)
    return indptr, indices, last_page_len


def build_csr_torch(page_table: torch.Tensor, lengths: torch.Tensor, page_size: int) -> Csr:
    indptr, indices, last_page_len = empty_csr(page_table)
    lengths = lengths.clamp(0, page_table.shape[1] * page_size)
    row, index = ragged_arange(ceil_div(lengths, page_size))
    indptr[0] = 0
    indptr[1:] = ceil_div(lengths, page_size).cumsum(0)
    indices[: len(row)] = page_table[row, index]
    last_page_len.copy_(last_page_length_torch(lengths, page_size))
    return indptr, indices, last_page_len
