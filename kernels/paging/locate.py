"""The slot mapping of each request's newest tokens, from CSR arrays that already count them."""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.csr import Csr

_BLOCK = 256


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def _locate(
    qo_indptr, indptr, indices, last_page_len, slot_mapping,
    num_rows, num_tokens,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # Bisect for the last row that starts at or before the token.
    row = tl.zeros((BLOCK,), tl.int32)
    candidates = num_rows + tl.zeros((), tl.int32)
    while candidates > 1:
        half = candidates // 2
        row = tl.where(tl.load(qo_indptr + row + half) <= token, row + half, row)
        candidates -= half

    end_token = tl.load(qo_indptr + row + 1)
    first_index = tl.load(indptr + row)
    num_pages = tl.load(indptr + row + 1) - first_index
    length = (num_pages - 1) * PAGE_SIZE + tl.load(last_page_len + row)
    position = length - (end_token - token)
    stored = (token >= tl.load(qo_indptr)) & (token < end_token) & (position >= 0)
    page = tl.load(indices + first_index + position // PAGE_SIZE, stored, other=-1)
    kv_slot = tl.where(page >= 0, page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE, -1)
    tl.store(slot_mapping + token, kv_slot, token < num_tokens)


@Launcher
def locate(qo_indptr: torch.Tensor, csr: Csr, page_size: int, num_tokens: int) -> torch.Tensor:
    """Each token's `page * page_size + offset`; -1 if it is in no row, or an empty one."""
    slot_mapping = qo_indptr.new_empty(num_tokens, dtype=torch.int64)
    launch(
        _locate, (ceil_div(num_tokens, _BLOCK),),
        qo_indptr, *csr, slot_mapping, csr[2].shape[0], num_tokens,
        PAGE_SIZE=page_size, BLOCK=_BLOCK,
    )  # fmt: skip
    return slot_mapping


@locate.twin
def locate_torch(
    qo_indptr: torch.Tensor, csr: Csr, page_size: int, num_tokens: int
) -> torch.Tensor:
    indptr, indices, last_page_len = csr
    token = torch.arange(num_tokens, device=indices.device)
    row = torch.searchsorted(qo_indptr[1:-1], token, right=True)
    lengths = (indptr.diff() - 1) * page_size + last_page_len
    position = lengths[row] - (qo_indptr[row + 1] - token)
    stored = (token >= qo_indptr[0]) & (token < qo_indptr[-1]) & (position >= 0)
    pages = torch.full_like(token, -1)
    pages[stored] = indices[(indptr[row] + position // page_size)[stored]].long()
    return torch.where(pages >= 0, pages * page_size + position % page_size, -1)
