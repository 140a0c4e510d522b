"""Copy one sequence's K and V out of the pool, which is laid out as `append` describes."""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.append import as_bytes, tile


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["pages"])
def _gather(
    pool, pages, found,
    length, page_stride, offset_stride, head_stride,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    token, head = vector // HEADS, vector % HEADS
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    page = tl.load(pages + token // PAGE_SIZE, token < length, other=0).to(tl.int64)
    source = page * page_stride + token % PAGE_SIZE * offset_stride + head * head_stride + dim
    wanted = (token < length) & (dim < HEAD_DIM)
    tl.store(found + vector * HEAD_DIM + dim, tl.load(pool + source, wanted), wanted)


@Launcher
def gather(
    k_pages: torch.Tensor, v_pages: torch.Tensor, pages: torch.Tensor, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `length` tokens of `pages`, as two `[length, heads, dim]` tensors."""
    return _gather_one(k_pages, pages, length), _gather_one(v_pages, pages, length)


def _gather_one(pool: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
    _, page_size, heads, head_dim = pool.shape
    found = pool.new_empty(length, heads, head_dim)
    vectors, block_dim = tile(head_dim)
    launch(
        _gather, (ceil_div(length * heads, vectors),),
        as_bytes(pool), pages, as_bytes(found), length, *pool.stride()[:3],
        PAGE_SIZE=page_size, HEADS=heads, HEAD_DIM=head_dim, VECTORS=vectors, BLOCK_DIM=block_dim,
    )  # fmt: skip
    return found


@gather.twin
def gather_torch(
    k_pages: torch.Tensor, v_pages: torch.Tensor, pages: torch.Tensor, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    page_size = k_pages.shape[1]
    token = torch.arange(length, device=pages.device)
    source = pages[token // page_size], token % page_size
    k, v = (as_bytes(pool)[source].view(pool.dtype) for pool in (k_pages, v_pages))
    return k, v
