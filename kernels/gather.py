"""Copy one sequence's K and V out of the pool, which is laid out as `append` describes."""

import torch
import triton
import triton.language as tl

from slotwise.kernels.append import as_bytes, tile
from slotwise.kernels.launch import ceil_div, launch


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["pages"])
def _gather(
    k_pages, v_pages, pages, k, v,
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
    tl.store(k + vector * HEAD_DIM + dim, tl.load(k_pages + source, wanted), wanted)
    tl.store(v + vector * HEAD_DIM + dim, tl.load(v_pages + source, wanted), wanted)


def gather(
    k_pages: torch.Tensor, v_pages: torch.Tensor, pages: torch.Tensor, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `length` tokens of `pages`, as two `[length, heads, dim]` tensors."""
    _, page_size, heads, head_dim = k_pages.shape
    k, v = (k_pages.new_empty(length, heads, head_dim) for _ in range(2))
    vectors, block_dim = tile(head_dim)
    launch(
        _gather, (ceil_div(length * heads, vectors),),
        as_bytes(k_pages), as_bytes(v_pages), pages, as_bytes(k), as_bytes(v),
        length, *k_pages.stride()[:3],
        PAGE_SIZE=page_size, HEADS=heads, HEAD_DIM=head_dim, VECTORS=vectors, BLOCK_DIM=block_dim,
    )  # fmt: skip
    return k, v


def gather_torch(
    k_pages: torch.Tensor, v_pages: torch.Tensor, pages: torch.Tensor, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    page_size = k_pages.shape[1]
    token = torch.arange(length, device=pages.device)
    source = pages[token // page_size], token % page_size
    k, v = (as_bytes(pool)[source].view(pool.dtype) for pool in (k_pages, v_pages))
    return k, v
