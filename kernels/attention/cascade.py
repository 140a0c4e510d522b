"""Attend to each group's prefix once, and merge that with each request's attention to its suffix.

A work item reads the queries of a whole group by index, as one tile, and leaves a partial output
and a log-sum-exp for each. As in FlashInfer, partial outputs are 16-bit and logarithms in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.attention.sinks import LOG2_E
from slotwise.kernels.launch import IS_COMPILED, launch, power_of_two
from slotwise.kernels.moe.unpack import e4m3_over_256
from slotwise.kernels.paging.append import as_bytes
from slotwise.kernels.planning.cascade_plan import MAX_GROUP, CascadePlan, load_fields

# Weights fill fp16's range, or the small ones would be lost beside a key that takes nearly all.
_LOG2_TOP_WEIGHT = tl.constexpr(15)
_MERGED_NUMBERS = 1024  # A warp merges this many numbers at once.


class PrefixTiling(NamedTuple):
    TILE: int  # query vectors: a group's tokens, times the query heads of one KV head
    num_warps: int
    num_stages: int  # With three, page ids are fetched ahead of the keys that they locate.


class Partials(NamedTuple):
    """Each has an entry for each of `[partials, tokens a request, query heads]`."""

    out: torch.Tensor
    lse: torch.Tensor


def _choose_tiling(head_dim: int, packed_queries: int) -> PrefixTiling:
    """`packed_queries` = a request's queries * GQA group size.

    The tiles keep their sums in registers, and fit the 99 KiB of shared memory that sm_86 has.
    """
    if head_dim > 256:
        return PrefixTiling(32, 8, 1)
    if head_dim > 128:
        return PrefixTiling(64, 8, 3)
    return PrefixTiling(128, 8, 3) if packed_queries > 8 else PrefixTiling(64, 4, 3)


def max_group(head_dim: int, packed_queries: int) -> int:
    """How many requests fit one tile."""
    return min(_choose_tiling(head_dim, packed_queries).TILE // packed_queries, MAX_GROUP)


@triton.constexpr_function
def _multiplies_from_shared() -> bool:
    """On other cards, tensor cores take K and V from registers, which have room for fewer keys."""
    return tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(12)


@triton.jit
def _tanh(x):
    """Near 0 the formula cancels, and a large soft cap would magnify that."""
    return tl.where(tl.abs(x) < 1 / 256, x, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _load_vectors(starts, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """FP8 comes as bytes, since Triton has no such type before sm_89, and leaves as fp16."""
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    vectors = tl.load(starts[:, None] + dim, dim < DIM, 0)
    if vectors.dtype == tl.uint8:
        if IS_COMPILED and tl.target_info.cuda_capability_geq(8, 9):
            vectors = vectors.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            vectors = e4m3_over_256(vectors) * 256
    return vectors


@triton.jit(
    do_not_specialize=["tokens_per_request"],
    do_not_specialize_on_alignment=[
        "items",
        "num_items",
        "order",
        "qo_indptr",
        "indptr",
        "indices",
    ],
)
def _attend_to_prefixes(
    partial_out, partial_lse, q, k_pages, v_pages,
    items, num_items, order, qo_indptr, indptr, indices, tokens_per_request, scale, soft_cap,
    q_token_stride, q_head_stride, k_page_stride, k_offset_stride, k_head_stride,
    v_page_stride, v_offset_stride, v_head_stride,
    PAGE_SIZE: tl.constexpr, QUERIES_PER_KV: tl.constexpr, TILE: tl.constexpr,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) >= tl.load(num_items):
        return
    position, size, first_key, keys, first_partial = load_fields(items, tl.program_id(0))
    members, kv_head = order + position, tl.program_id(1).to(tl.int64)
    pages = indices + tl.load(indptr + tl.load(members))

    vector = tl.arange(0, TILE)
    nth_token, head = vector // QUERIES_PER_KV, kv_head * QUERIES_PER_KV + vector % QUERIES_PER_KV
    member = nth_token // tokens_per_request
    request = tl.load(members + member, member < size, 0)
    token = tl.load(qo_indptr + request) + nth_token % tokens_per_request
    is_query = (member < size) & (token < tl.load(qo_indptr + request + 1))
    q += token.to(tl.int64) * q_token_stride + head * q_head_stride
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    queries = tl.load(q[:, None] + dim, is_query[:, None] & (dim < K_DIM), 0)

    KEYS: tl.constexpr = 64 if IS_COMPILED and K_DIM <= 128 and _multiplies_from_shared() else 32
    k_pages += kv_head * k_head_stride
    v_pages += kv_head * v_head_stride
    log2_scale = LOG2_E * (scale if soft_cap is None else soft_cap)
    top = tl.full((TILE,), -3e38, tl.float32)
    total, result = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, V_DIM), tl.float32)
    for done in range(0, keys, KEYS):
        # Past the end, the last key is read again. A mask would take more registers.
        nth = done + tl.arange(0, KEYS)
        key = (first_key + tl.minimum(nth, keys - 1)).to(tl.uint32)
        page = tl.load(pages + key // PAGE_SIZE).to(tl.int64)
        offset = (key % PAGE_SIZE).to(tl.int64)
        starts = page * k_page_stride + offset * k_offset_stride
        k = _load_vectors(k_pages + starts, K_DIM, BLOCK_DIM).to(queries.dtype)
        if K_DIM != V_DIM:
            starts = page * v_page_stride + offset * v_offset_stride
        v = _load_vectors(v_pages + starts, V_DIM, V_DIM)

        logits = tl.dot(queries, k.T)
        if soft_cap is not None:
            logits = _tanh(logits * (scale / soft_cap))
        if done + KEYS > keys:
            logits = tl.where(nth[None, :] < keys, logits, -math.inf)
        # Scaling comes after the subtraction, whose rounding would otherwise outgrow large logits.
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp2((logits - new_top[:, None]) * log2_scale + _LOG2_TOP_WEIGHT)
        kept = tl.exp2((top - new_top) * log2_scale)
        result = tl.dot(weights.to(v.dtype), v, result * kept[:, None])
        total, top = total * kept + tl.sum(weights, 1), new_top

    heads = tl.num_programs(1) * QUERIES_PER_KV
    partial = (first_partial.to(tl.int64) * tokens_per_request + nth_token) * heads + head
    result *= (1 / tl.maximum(total, 1))[:, None]  # It is 0 if every logit is -inf.
    partial_out += partial[:, None] * V_DIM + tl.arange(0, V_DIM)[None, :]
    tl.store(partial_out, result.to(partial_out.dtype.element_ty), is_query[:, None])
    log2_sum = top * log2_scale + (tl.log2(total) - _LOG2_TOP_WEIGHT)
    tl.store(partial_lse + partial, log2_sum, is_query)


@triton.jit(
    do_not_specialize=["tokens_per_request"],
    do_not_specialize_on_alignment=["lse", "num_partials", "requests", "qo_indptr"],
)
def _merge_prefixes(
    out, lse, partial_out, partial_lse, num_partials, requests, qo_indptr,
    tokens_per_request, v_scale, DIM: tl.constexpr, PARTIALS: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0) // tokens_per_request
    count = tl.load(num_partials + request)
    if count == 0:
        return
    nth_token = tl.program_id(0) % tokens_per_request
    token = tl.load(qo_indptr + request) + nth_token
    if token >= tl.load(qo_indptr + request + 1):
        return
    head, heads, dim = tl.program_id(1), tl.num_programs(1), tl.arange(0, DIM)
    _, _, size, _, first_partial = load_fields(requests, request)
    vector = token.to(tl.int64) * heads + head

    top, total = tl.load(lse + vector), 1.0
    result = tl.load(out + vector * DIM + dim).to(tl.float32)
    for first in range(0, count, PARTIALS):
        chunk = first + tl.arange(0, PARTIALS)
        partial = (first_partial + chunk * size).to(tl.int64) * tokens_per_request + nth_token
        partial = partial * heads + head
        sums = tl.load(partial_lse + partial, chunk < count, -math.inf)
        parts = tl.load(partial_out + partial[:, None] * DIM + dim, (chunk < count)[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(sums))
        weights, kept = tl.exp2(sums - new_top), tl.exp2(top - new_top)
        result = result * kept + tl.sum(weights[:, None] * parts.to(tl.float32), 0) * v_scale
        total, top = total * kept + tl.sum(weights), new_top
    tl.debug_barrier()  # Every thread has read the sum that one of them replaces.
    tl.store(out + vector * DIM + dim, (result / total).to(out.dtype.element_ty))
    tl.store(lse + vector, top + tl.log2(total))


def attend_to_prefixes(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    qo_indptr: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    plan: CascadePlan,
    scale: float,
    soft_cap: float | None,
) -> Partials:
    """Pools are indexed `[page, offset, head, dim]`, with equal strides if they are of one size.

    Every last stride is 1, and V's size is a power of two.
    """
    (_, heads, k_dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pages.shape
    vectors = plan.most_partials * plan.tokens_per_request * heads
    partials = Partials(q.new_empty(vectors, v_dim), q.new_empty(vectors, dtype=torch.float32))
    tiling = _choose_tiling(k_dim, plan.tokens_per_request * heads // kv_heads)
    launch(
        _attend_to_prefixes, (plan.most_items, kv_heads),
        *partials, q, as_bytes(k_pages), as_bytes(v_pages),
        plan.items, plan.num_items, plan.order, qo_indptr, indptr, indices,
        plan.tokens_per_request, scale, soft_cap,
        *q.stride()[:2], *k_pages.stride()[:3], *v_pages.stride()[:3],
        PAGE_SIZE=page_size, QUERIES_PER_KV=heads // kv_heads, K_DIM=k_dim, V_DIM=v_dim,
        BLOCK_DIM=power_of_two(k_dim), **tiling._asdict(),
    )  # fmt: skip
    return partials


def merge_prefixes(
    out: torch.Tensor,
    lse: torch.Tensor,
    partials: Partials,
    qo_indptr: torch.Tensor,
    plan: CascadePlan,
    v_scale: float,
) -> None:
    """`out` and `lse` are contiguous, and hold the suffixes'. Ungrouped requests keep theirs."""
    _, heads, head_dim = out.shape
    launch(
        _merge_prefixes, (len(plan.order) * plan.tokens_per_request, heads),
        out, lse, *partials, plan.num_partials, plan.requests, qo_indptr,
        plan.tokens_per_request, v_scale,
        DIM=head_dim, PARTIALS=_MERGED_NUMBERS // head_dim, num_warps=1,
    )  # fmt: skip
