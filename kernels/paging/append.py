"""Write new tokens' K and V into the pool in one launch, as vLLM's `reshape_and_cache` does.

`slot_mapping` holds each token's `page * page_size + offset`. Pools are indexed
`[page, offset, head, dim]` with any strides, so an HND pool is passed as `pages.transpose(1, 2)`.
V's head size may differ from K's. An MLA layer has no V of its own, and passes None.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import IS_COMPILED, Launcher, ceil_div, launch, power_of_two

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_SATURATES_ABOVE = tl.constexpr(464.0)  # Up to here, a value rounds to 448 anyway.


def tile(head_dim: int) -> tuple[int, int]:
    """A program's number of head vectors, and their padded size. A thread moves 32 fp16 bytes."""
    padded = power_of_two(head_dim)
    return max(1, 2048 // padded), padded


@triton.jit
def _e4m3_bits(values):
    """Round fp32 to the nearest e4m3, ties to even, saturating at 448.

    Triton's own cast does not compile below sm_89. It rounds otherwise in the interpreter, and
    Triton 3.6 rounds twice on sm_89.
    """
    if IS_COMPILED and tl.target_info.cuda_capability_geq(8, 9):
        code = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; "
            "cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }",
            "=r,r,r,r,r", [values], tl.uint8, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        magnitude = tl.minimum(tl.abs(values), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Drop 20 of the 23 mantissa bits, then move the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Floats next to 2**14 lie 2**-9 apart, as e4m3's subnormals do, so the addition rounds.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
        code |= (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return code.to(tl.uint8)


@triton.jit
def _stored_form(numbers, inverse_scale, stored, saturated, QUANTISE: tl.constexpr):
    if QUANTISE:
        scaled = numbers.to(tl.float32) * inverse_scale
        if saturated is not None:  # noqa: SIM102 - This condition is resolved at compile time.
            if tl.max(((tl.abs(scaled) > _SATURATES_ABOVE) & stored).to(tl.int32)) > 0:
                tl.atomic_or(saturated, 1, sem="relaxed")
        numbers = _e4m3_bits(scaled)
    return numbers


@triton.jit(
    do_not_specialize=["num_tokens", "num_pages"], do_not_specialize_on_alignment=["saturated"]
)
def _append(
    k, v, slot_mapping, k_pages, v_pages, saturated,
    num_tokens, num_pages, k_inverse_scale, v_inverse_scale,
    k_token_stride, k_head_stride, k_dim_stride, k_page_stride, k_offset_stride, k_pool_head_stride,
    v_token_stride, v_head_stride, v_dim_stride, v_page_stride, v_offset_stride, v_pool_head_stride,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr,
    QUANTISE: tl.constexpr, VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    token, head = vector // HEADS, vector % HEADS
    dim = tl.arange(0, BLOCK_DIM)[None, :].to(tl.int64)
    # K and V are fetched without waiting for the slot mapping.
    given = token < num_tokens
    k += token * k_token_stride + head * k_head_stride + dim * k_dim_stride
    keys = tl.load(k, given & (dim < K_DIM))
    if v is not None:
        v += token * v_token_stride + head * v_head_stride + dim * v_dim_stride
        values = tl.load(v, given & (dim < V_DIM))
    kv_slot = tl.load(slot_mapping + token, given, other=-1).to(tl.int64)
    page, offset = kv_slot // PAGE_SIZE, kv_slot % PAGE_SIZE
    in_pool = (kv_slot >= 0) & (page < num_pages)

    stored = in_pool & (dim < K_DIM)
    k_pages += page * k_page_stride + offset * k_offset_stride + head * k_pool_head_stride + dim
    tl.store(k_pages, _stored_form(keys, k_inverse_scale, stored, saturated, QUANTISE), stored)
    if v is not None:
        stored = in_pool & (dim < V_DIM)
        v_pages += page * v_page_stride + offset * v_offset_stride + head * v_pool_head_stride + dim
        values = _stored_form(values, v_inverse_scale, stored, saturated, QUANTISE)
        tl.store(v_pages, values, stored)


def as_bytes(pages: torch.Tensor) -> torch.Tensor:
    """An fp8 tensor as uint8, which every GPU can move; any other tensor as it is."""
    return pages.view(torch.uint8) if pages.dtype == FP8 else pages


@Launcher
def append(
    k: torch.Tensor,
    v: torch.Tensor | None,
    slot_mapping: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    saturated: torch.Tensor | None = None,
) -> None:
    """Store `k` and `v`, `[tokens, heads, dim]`, and skip a token that maps outside the pool.

    An fp8 pool stores `k / k_scale` and `v / v_scale`, and sets `saturated` if one is too large.
    """
    v_strides: tuple[int, ...]
    if v is None or v_pages is None:
        k, k_pages = _in_even_pieces(k), _in_even_pieces(k_pages)
        v, v_pages, v_dim, v_strides = None, None, 0, (0,) * 6
    else:
        v_pages, v_dim = as_bytes(v_pages), v.shape[2]
        v_strides = *v.stride(), *v_pages.stride()[:3]
    num_pages, page_size, heads, k_dim = k_pages.shape
    vectors, block_dim = tile(max(k_dim, v_dim))
    launch(
        _append, (ceil_div(k.shape[0] * heads, vectors),),
        k, v, slot_mapping, as_bytes(k_pages), v_pages, saturated,
        k.shape[0], num_pages, 1 / k_scale, 1 / v_scale,
        *k.stride(), *k_pages.stride()[:3], *v_strides,
        PAGE_SIZE=page_size, HEADS=heads, K_DIM=k_dim, V_DIM=v_dim,
        QUANTISE=k_pages.dtype == FP8, VECTORS=vectors, BLOCK_DIM=block_dim,
    )  # fmt: skip


def _in_even_pieces(latents: torch.Tensor) -> torch.Tensor:
    """View one head of 576 as nine of 64. Padded to 1,024, it would leave many threads idle."""
    *outer, _, size = latents.shape
    piece = size & -size  # the largest power of two that divides it
    return latents.view(*outer, size // piece, piece)


@append.twin
def append_torch(
    k: torch.Tensor,
    v: torch.Tensor | None,
    slot_mapping: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    saturated: torch.Tensor | None = None,
) -> None:
    num_pages, page_size, heads, _ = k_pages.shape
    size = num_pages * page_size
    if not torch.equal(slot_mapping.clamp(0, size - 1), slot_mapping):
        stored = (slot_mapping >= 0) & (slot_mapping < size)
        k, v, slot_mapping = k[stored], None if v is None else v[stored], slot_mapping[stored]
    for new, pages, scale in (k, k_pages, k_scale), (v, v_pages, v_scale):
        if new is None or pages is None:
            continue
        if pages.dtype == FP8:
            new = new.float() * (1 / scale)
            if saturated is not None:
                saturated |= (new.abs() > _SATURATES_ABOVE.value).any()
            new, pages = as_bytes(new.clamp(-_FP8_MAX, _FP8_MAX).to(FP8)), as_bytes(pages)
        if pages.is_contiguous():  # This is the CPU's hot path, where each small op counts.
            pages.view(size, heads, -1).index_copy_(0, slot_mapping.long(), new)
        else:
            pages[slot_mapping // page_size, slot_mapping % page_size] = new


def gather(pool: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
    """Read back the first `length` tokens of `pages`, as `[length, heads, dim]`."""
    return as_bytes(pool)[pages].flatten(0, 1)[:length].contiguous().view(pool.dtype)
