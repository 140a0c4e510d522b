"""Write new tokens' K and V into the pool, in one launch.

Pools are indexed `[page, offset, head, dim]` with any strides, so an HND pool is passed as
`pages.transpose(1, 2)`. K's and V's pools have the same shape and strides.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import ceil_div, launch

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0


def tile(head_dim: int) -> tuple[int, int]:
    """Head vectors a program, and their padded size: two 16-byte accesses a thread in fp16."""
    padded = 1 << (head_dim - 1).bit_length()
    return max(1, 2048 // padded), padded


@triton.jit
def _e4m3_bits(values):
    """Round fp32 to the nearest e4m3, ties to even, saturating at 448.

    Triton's own cast does not compile below sm_89, and rounds otherwise in its interpreter.
    """
    magnitude = tl.minimum(tl.abs(values), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drop 20 of the 23 mantissa bits, then move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats next to 2**14 lie 2**-9 apart, as e4m3's subnormals do, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(values != values, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit(do_not_specialize=["num_tokens", "num_pages"])
def _append(
    k, v, places, k_pages, v_pages,
    num_tokens, num_pages, k_inverse_scale, v_inverse_scale,
    k_token_stride, k_head_stride, k_dim_stride,
    v_token_stride, v_head_stride, v_dim_stride,
    page_stride, offset_stride, head_stride,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, QUANTISE: tl.constexpr,
    VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    token, head = vector // HEADS, vector % HEADS
    dim = tl.arange(0, BLOCK_DIM)[None, :].to(tl.int64)
    # K and V are fetched without waiting to learn their places.
    given = (token < num_tokens) & (dim < HEAD_DIM)
    keys = tl.load(k + token * k_token_stride + head * k_head_stride + dim * k_dim_stride, given)
    values = tl.load(v + token * v_token_stride + head * v_head_stride + dim * v_dim_stride, given)
    place = tl.load(places + token, token < num_tokens, other=-1).to(tl.int64)
    if QUANTISE:
        keys = _e4m3_bits(keys.to(tl.float32) * k_inverse_scale)
        values = _e4m3_bits(values.to(tl.float32) * v_inverse_scale)

    page = place // PAGE_SIZE
    target = page * page_stride + place % PAGE_SIZE * offset_stride + head * head_stride + dim
    stored = given & (place >= 0) & (page < num_pages)
    tl.store(k_pages + target, keys, stored)
    tl.store(v_pages + target, values, stored)


def as_bytes(pages: torch.Tensor) -> torch.Tensor:
    """An fp8 tensor as uint8, which every GPU can move; any other tensor as it is."""
    return pages.view(torch.uint8) if pages.dtype == FP8 else pages


def append(
    k: torch.Tensor,
    v: torch.Tensor,
    places: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Store `k` and `v`, `[tokens, heads, dim]`, at `places`; one outside the pool is skipped.

    An fp8 pool stores `k / k_scale` and `v / v_scale`.
    """
    num_pages, page_size, heads, head_dim = k_pages.shape
    vectors, block_dim = tile(head_dim)
    launch(
        _append, (ceil_div(k.shape[0] * heads, vectors),),
        k, v, places, as_bytes(k_pages), as_bytes(v_pages),
        k.shape[0], num_pages, 1 / k_scale, 1 / v_scale,
        *k.stride(), *v.stride(), *k_pages.stride()[:3],
        PAGE_SIZE=page_size, HEADS=heads, HEAD_DIM=head_dim, QUANTISE=k_pages.dtype == FP8,
        VECTORS=vectors, BLOCK_DIM=block_dim,
    )  # fmt: skip


def append_torch(
    k: torch.Tensor,
    v: torch.Tensor,
    places: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    num_pages, page_size, heads, head_dim = k_pages.shape
    size = num_pages * page_size
    if not torch.equal(places.clamp(0, size - 1), places):
        stored = (places >= 0) & (places < size)
        k, v, places = k[stored], v[stored], places[stored]
    for new, pages, scale in (k, k_pages, k_scale), (v, v_pages, v_scale):
        if pages.dtype == FP8:
            new = (new.float() * (1 / scale)).clamp(-_FP8_MAX, _FP8_MAX).to(FP8)
            new, pages = as_bytes(new), as_bytes(pages)
        if pages.is_contiguous():  # the CPU's hot path, where each small op counts
            pages.view(size, heads, head_dim).index_copy_(0, places.long(), new)
        else:
            pages[places // page_size, places % page_size] = new
