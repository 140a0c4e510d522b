"""CSR arrays with a row for each query, which lists only the pages of that query's chunk.

Plain causal attention over these rows equals chunked local attention over the original rows. A
chunk is a whole number of pages, and each original row begins at a chunk's edge. If the chunk is
longer than any row, each query lists all the pages that it sees.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.csr import Csr, last_page_length, last_page_length_torch

_BLOCK = 1024


@triton.jit
def _in_chunk(query, wanted, indptr, last_page_len, tokens_per_row, chunk, PAGE_SIZE: tl.constexpr):
    """Where the query's chunk begins in the indices, and how many of its keys the query sees."""
    row = query // tokens_per_row
    start = tl.load(indptr + row, wanted, 0)
    pages = tl.load(indptr + row + 1, wanted, 0) - start
    length = (pages - 1) * PAGE_SIZE + tl.load(last_page_len + row, wanted, 0)
    position = length - tokens_per_row + query % tokens_per_row
    seen = tl.where(position >= 0, position % chunk + 1, 0)
    return start + (position + 1 - seen) // PAGE_SIZE, seen


@triton.jit(
    do_not_specialize=["tokens_per_row", "chunk", "capacity"],
    do_not_specialize_on_alignment=["new_indptr", "new_indices", "new_last_page_len"],
)
def _write_chunk_csr(
    new_indptr, new_indices, new_last_page_len, new_qo_indptr,
    indptr, indices, last_page_len, tokens_per_row, chunk, capacity,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0)
    # Each program sums the queries before its own, which spares a launch for the prefix sum.
    target = tl.zeros((), tl.int32)
    done = tl.zeros((), tl.int32)
    while done < query:
        some = done + tl.arange(0, BLOCK)
        found = _in_chunk(
            some, some < query, indptr, last_page_len, tokens_per_row, chunk, PAGE_SIZE
        )[1]
        target += tl.sum(tl.cdiv(found, PAGE_SIZE))
        done += BLOCK

    source, seen = _in_chunk(
        query, query >= 0, indptr, last_page_len, tokens_per_row, chunk, PAGE_SIZE
    )
    pages = tl.cdiv(seen, PAGE_SIZE)
    if new_qo_indptr is not None:
        tl.store(new_qo_indptr, 0, query == 0)
        tl.store(new_qo_indptr + query + 1, query + 1)
    tl.store(new_indptr, 0, query == 0)
    tl.store(new_indptr + query + 1, target + pages)
    tl.store(new_last_page_len + query, last_page_length(seen, PAGE_SIZE))
    # A stale step's rows may come from several later steps, and then need not fit.
    pages = tl.minimum(pages, capacity - target)
    done = tl.zeros((), tl.int32)
    while done < pages:
        index = done + tl.arange(0, BLOCK)
        page = tl.load(indices + source + index, index < pages)
        tl.store(new_indices + target + index, page, index < pages)
        done += BLOCK


@Launcher
def write_chunk_csr(
    csr: Csr, page_size: int, chunk: int, by_query: Csr, qo_indptr: torch.Tensor | None = None
) -> None:
    """`by_query` has equally many rows for each row of `csr`, and `qo_indptr` counts them."""
    queries = len(by_query[2])
    launch(
        _write_chunk_csr, (queries,),
        *by_query, qo_indptr, *csr, queries // len(csr[2]), chunk, len(by_query[1]),
        PAGE_SIZE=page_size, BLOCK=_BLOCK,
    )  # fmt: skip


@write_chunk_csr.twin
def write_chunk_csr_torch(
    csr: Csr, page_size: int, chunk: int, by_query: Csr, qo_indptr: torch.Tensor | None = None
) -> None:
    indptr, indices, last_page_len = csr
    new_indptr, new_indices, new_last_page_len = by_query
    tokens_per_row = len(new_last_page_len) // len(last_page_len)
    query = torch.arange(len(new_last_page_len), device=indptr.device)
    row = query // tokens_per_row
    lengths = (indptr.diff() - 1) * page_size + last_page_len
    position = lengths[row] - tokens_per_row + query % tokens_per_row
    seen = (position % chunk + 1) * (position >= 0)
    source = indptr[row] + (position + 1 - seen) // page_size
    if qo_indptr is not None:
        qo_indptr.copy_(torch.arange(len(qo_indptr), device=indptr.device))
    new_indptr[:1].zero_()
    new_indptr[1:] = ceil_div(seen, page_size).cumsum(0)
    new_last_page_len.copy_(last_page_length_torch(seen, page_size))

    index = torch.arange(len(new_indices), device=indptr.device)
    listed, owner = index < new_indptr[-1], torch.searchsorted(new_indptr[1:-1], index, right=True)
    pages = indices[(source[owner] + index - new_indptr[owner]) * listed]
    new_indices.copy_(torch.where(listed, pages, new_indices))
