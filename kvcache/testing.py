"""Inputs that expose a paged attention kernel's mistakes, and the answer that it should give.

>>> from slotwise.kvcache import paged_attention
>>> heads = {"num_qo_heads": 6, "num_kv_heads": 2, "head_dim": 64}
>>> batch = random_batch([5, 1], [37, 16], **heads, device="cpu")
>>> torch.allclose(paged_attention(*batch).double(), reference_attention(*batch), atol=0.02)
True
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache.attention.batch import check_query_counts
from slotwise.kvcache.attention.spec import (
    LAYOUTS,
    LayerSpec,
    Pages,
    check_storage,
    checked_qo_heads,
)
from slotwise.kvcache.checks import (
    FLOAT_DTYPES,
    check_tensor,
    checked_device,
    one_of,
    whole_number,
)
from slotwise.kvcache.metadata import FlashInferKvMetadata

__all__ = ["RandomBatch", "random_batch", "reference_attention"]

_UNUSED_PAGES = 2


class RandomBatch(NamedTuple):
    """The arguments of `paged_attention`, in its order."""

    q: torch.Tensor
    pages: torch.Tensor
    metadata: FlashInferKvMetadata
    qo_indptr: torch.Tensor


def random_batch(
    queries: Sequence[int],
    keys: Sequence[int],
    *,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    layout: str = "NHD",
    device: torch.device | str = "cuda",
    seed: int = 0,
) -> RandomBatch:
    """Request i has `keys[i]` tokens, and queries for the last `queries[i]` of them.

    `pages` has K and V on axis 1. The requests' pages are shuffled, and every unused slot is NaN.
    A seed gives the same batch on devices of one kind, and torch's own generator is left alone.
    """
    qo_lens, kv_lens = _checked_lengths(queries, keys)
    checked_qo_heads(num_qo_heads, LayerSpec(num_kv_heads, head_dim))
    whole_number("page_size", page_size, 1)
    check_storage(dtype, kv_dtype, layout)
    device = checked_device(device)
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, head_dim, generator=generator, dtype=dtype, device=device)

    def int32(values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    counts = [ceil_div(length, page_size) for length in kv_lens]
    num_pages = sum(counts) + _UNUSED_PAGES
    indices = torch.randperm(num_pages, generator=generator, device=device)[_UNUSED_PAGES:]
    filled = [min(page_size, n - first) for n in kv_lens for first in range(0, n, page_size)]
    page_lens = int32([0] * num_pages).index_copy_(0, indices, int32(filled))
    is_unused = torch.arange(page_size, device=device) >= page_lens[:, None]
    pages = normal(num_pages, 2, page_size, num_kv_heads)
    pages = pages.masked_fill_(is_unused[:, None, :, None, None], torch.nan).to(kv_dtype or dtype)
    last_page_len = [(length - 1) % page_size + 1 for length in kv_lens]
    indptr, qo_indptr = (int32([0, *itertools.accumulate(each)]) for each in (counts, qo_lens))
    return RandomBatch(
        normal(sum(qo_lens), num_qo_heads),
        pages if layout == "NHD" else pages.transpose(2, 3).contiguous(),
        FlashInferKvMetadata(indptr, indices.int(), int32(last_page_len), page_size),
        qo_indptr,
    )


def _checked_lengths(queries: Sequence[int], keys: Sequence[int]) -> tuple[list[int], list[int]]:
    if len(queries) != len(keys):
        raise ValueError(f"there are {len(queries)} counts of queries, but {len(keys)} of keys")
    qo_lens = [whole_number(f"queries[{row}]", count, 0) for row, count in enumerate(queries)]
    kv_lens = [whole_number(f"keys[{row}]", count, 0) for row, count in enumerate(keys)]
    for row, (qo_len, kv_len) in enumerate(zip(qo_lens, kv_lens, strict=True)):
        if qo_len > kv_len:
            raise ValueError(f"row {row} has {qo_len} queries but only {kv_len} keys")
    return qo_lens, kv_lens


def reference_attention(
    q: torch.Tensor,
    pages: Pages,
    metadata: FlashInferKvMetadata,
    qo_indptr: torch.Tensor | None = None,
    *,
    layout: str = "NHD",
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> torch.Tensor:
    """What `paged_attention` should give, in float64, from each row's whole matrix of scores."""
    one_of("layout", layout, LAYOUTS)
    pools = pages.unbind(1) if isinstance(pages, torch.Tensor) else pages
    k_pages, v_pages = (pool if layout == "NHD" else pool.transpose(1, 2) for pool in pools)
    if k_pages.shape[1] != metadata.page_size:
        raise ValueError(
            f"in layout {layout} a page holds {k_pages.shape[1]} tokens, "
            f"but the metadata says {metadata.page_size}"
        )
    spec = LayerSpec(k_pages.shape[2], k_pages.shape[3], window, soft_cap)
    kv_lens, indptr = metadata.lengths().tolist(), metadata.paged_kv_indptr.tolist()
    starts = list(range(len(kv_lens) + 1)) if qo_indptr is None else qo_indptr.tolist()
    check_query_counts(np.array(starts), np.array(kv_lens), "qo_indptr")
    shape = max(starts[-1], len(q)), None, spec.head_dim
    check_tensor("q", q, shape, (*FLOAT_DTYPES, torch.float64), k_pages.device)

    out = q.new_zeros(*q.shape[:2], v_pages.shape[3], dtype=torch.float64)
    for row, kv_len in enumerate(kv_lens):
        own = slice(starts[row], starts[row + 1])
        if kv_len and own.start < own.stop:  # The queries of an empty row are padding.
            indices = metadata.paged_kv_indices[indptr[row] : indptr[row + 1]]
            k, v = (pool[indices].flatten(0, 1)[:kv_len].double() for pool in (k_pages, v_pages))
            k, v = k * k_scale, v * v_scale
            out[own], _ = dense_attention_and_lse(q[own], k, v, scale, spec.window, spec.soft_cap)
    return out


def dense_attention_and_lse(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    chunk: int | None = None,
    sinks: torch.Tensor | None = None,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """All are `[tokens, heads, dim]`, and `q` holds the sequence's last tokens.

    The log-sum-exp is in base 2, and counts the sinks.
    """
    q, k, v = q.double().unflatten(1, (k.shape[1], -1)), k.double(), v.double()
    scores = torch.einsum("qhgd,khd->hgqk", q, k)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    keys = torch.arange(len(k), device=q.device)
    queries = keys[len(k) - len(q) :, None]
    hidden = ((queries < keys) & causal) | (queries - keys >= (window or len(k)))
    if chunk:
        hidden |= queries // chunk != keys // chunk
    scores = scores.masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        sinks = sinks.double().view(*q.shape[1:3], 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    out = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(k)], v)
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(0, 1).T / math.log(2)
