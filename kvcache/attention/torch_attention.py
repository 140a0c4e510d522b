"""Paged attention in plain torch, for the CPU and for what FlashInfer refuses.

Rows of similar length are gathered into one dense batch, aligned on their last key. The padding
before a row repeats its first visible key, so a NaN in an unused or expired KV slot is never read.
Shapes come from the host's bounds and lengths from the device, so decode reads nothing back.
In a graph, that means reading `max_seq_len` keys for every row. Outside one, a `qo_indptr` that
only the device knows costs a sync.
"""

import math
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from slotwise.kernels.paging.append import FP8, as_bytes
from slotwise.kernels.paging.padding import live_requests_torch
from slotwise.kvcache.attention.backend import Backend, add_sinks_to_lse
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams, Pools, RunParams, token_major
from slotwise.kvcache.metadata import FlashInferKvMetadata
from slotwise.kvcache.transfer import capturing, upload

# These two bound the memory that one call to the dense kernel takes.
_QUERIES_AT_ONCE = 256
_KEYS_AT_ONCE = 1 << 18
# Gathering this many keys of padding costs about as much as the small ops of one more group.
_CHEAP_PADDING = 512
# cuDNN builds a plan for each new length, which in decoding is every step.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Group(NamedTuple):
    """Rows with the same number of queries."""

    tokens: slice | torch.Tensor  # their queries in the step
    queries: int
    slot_mapping: torch.Tensor  # [rows, keys] page * page_size + offset
    is_key: torch.Tensor | None  # [rows, 1, 1, keys] False for padding; None if there is none
    is_empty: torch.Tensor | None  # [rows, 1, 1, 1]
    chunks: torch.Tensor | None  # [rows, 1, keys] each key's chunk, if the layer has chunks


_Result = tuple[torch.Tensor, torch.Tensor | None]  # the output, and its log-sum-exp if wanted


@dataclass
class TorchBackend(Backend):
    layer: PlanParams
    reason: str | None = None  # why FlashInfer does not serve the layer; None on a CPU

    def run(
        self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        start_cublas(params.q.device)
        if batch.replayed_by == "caller" and params.q.is_cpu:
            result = _attend_as_operator(batch, self.layer, params)
        else:
            result = _attend(batch, self.layer, params)
        add_sinks_to_lse(params.lse, params.sinks)
        return result if out is None else out.copy_(result)


def start_cublas(device: torch.device) -> None:
    """A capture cannot start cuBLAS, and may need it even if the warm-up before it did not."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.current_blas_handle()


def _attend(batch: AttentionMetadata, layer: PlanParams, params: RunParams) -> torch.Tensor:
    """The log-sum-exp leaves the sinks out."""
    q, lse = params.q, params.lse
    key = "torch", layer.spec.window, layer.spec.chunk, layer.causal
    # A caller may refill the arrays and replay this layer alone, so then nothing can be kept.
    if key not in batch.plans or batch.replayed_by == "caller":
        batch.plans[key] = _groups(batch, layer.spec, layer.causal)
    groups = batch.plans[key]
    is_one_group = len(groups) == 1 and len(groups[0].slot_mapping) * groups[0].queries == len(q)
    if is_one_group and lse is None:
        return _attend_group(layer, params, groups[0], q)[0].contiguous()
    out = q.new_zeros(*q.shape[:2], layer.spec.v_dim)
    if lse is not None:
        lse.fill_(-torch.inf)
    for group in groups:
        out[group.tokens], group_lse = _attend_group(layer, params, group, q[group.tokens])
        if lse is not None and group_lse is not None:
            lse[group.tokens] = group_lse
    return out


def _attend_as_operator(
    batch: AttentionMetadata, layer: PlanParams, params: RunParams
) -> torch.Tensor:
    (q, pools, *scales_and_sinks, lse), spec = params, layer.spec
    arrays = None if batch.is_decode else batch.qo_indptr, *batch.csr.arrays
    options = spec.window, spec.soft_cap, spec.chunk, spec.latent, layer.causal, *scales_and_sinks
    pools = token_major(pools, layer.layout)
    out, sums = _replayed_on_cpu(q, *pools, *arrays, *options, lse is not None)
    if lse is not None:
        lse.copy_(sums)
    return out


@torch.library.custom_op("slotwise_internal::replayed_on_cpu", mutates_args=())
def _replayed_on_cpu(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    qo_indptr: torch.Tensor | None,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    window: int | None,
    soft_cap: float | None,
    chunk: int | None,
    latent: bool,
    causal: bool,
    scale: float,
    k_scale: float,
    v_scale: float,
    sinks: torch.Tensor | None,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Reading lengths costs a CPU no sync, so it pads to the longest row, not to `max_seq_len`.

    It is an operator so that a trace of the step cannot freeze the lengths that it saw.
    """
    _, page_size, heads, head_dim = k_pages.shape
    metadata = FlashInferKvMetadata(indptr, indices, last_page_len, page_size)
    rows, starts = len(last_page_len), None
    if qo_indptr is None:
        starts = np.arange(rows + 1) * (len(q) // rows)
        qo_indptr = torch.arange(rows + 1) * (len(q) // rows)
    bounds = np.full(rows, int(metadata.lengths().max()))
    batch = AttentionMetadata(metadata, qo_indptr, starts, bounds, exact=False, num_tokens=len(q))
    v_dim = v_pages.shape[3]
    spec = LayerSpec(heads, head_dim, window, soft_cap, v_dim, sinks is not None, chunk, latent)
    layer = PlanParams(spec, q.shape[1], page_size, q.dtype, k_pages.dtype, "NHD", causal)
    lse = q.new_empty(q.shape[:2], dtype=torch.float)
    pools, wanted = (k_pages, v_pages), lse if return_lse else None
    return _attend(batch, layer, RunParams(q, pools, scale, k_scale, v_scale, sinks, wanted)), lse


def _attend_group(layer: PlanParams, params: RunParams, group: _Group, q: torch.Tensor) -> _Result:
    spec, (k_pages, v_pages) = layer.spec, token_major(params.pools, layer.layout)
    k = _fetch(k_pages, group.slot_mapping, q.dtype, params.k_scale)
    # The fused kernels want V as wide as K, so a latent's output is cut to size afterwards.
    v = k if spec.latent else _fetch(v_pages, group.slot_mapping, q.dtype, params.v_scale)
    rows, kv_heads, _, head_dim = k.shape
    if group.queries == 1:
        # The heads that share a KV head pose as its queries, so that K and V are read once.
        grouped = q.reshape(rows, kv_heads, -1, head_dim)
        out, lse = _dense(layer, params, grouped, (k, v), group.is_key)
    else:
        out, lse = _prefill(layer, params, q.unflatten(0, (rows, -1)), (k, v), group)
    if spec.latent:
        out = out[..., : spec.v_dim]
    if group.is_empty is not None:
        out = out.masked_fill(group.is_empty, 0)
        lse = None if lse is None else lse.masked_fill(group.is_empty, -torch.inf)
    return out.reshape(*q.shape[:2], spec.v_dim), None if lse is None else lse.reshape(q.shape[:2])


def _groups(batch: AttentionMetadata, spec: LayerSpec, causal: bool) -> list[_Group]:
    if batch.qo_indptr_cpu is None and capturing(batch.qo_indptr.device):
        return _group_by_query(batch, spec, causal)
    if not batch.is_decode:  # Bounds would be far too loose for prefills, so this may sync.
        starts, lengths = batch.on_host()
        batch = AttentionMetadata(batch.csr, batch.qo_indptr, starts, lengths, is_prefill=True)
    return _group_by_length(batch, cast(np.ndarray, batch.qo_indptr_cpu), spec)


def _group_by_length(batch: AttentionMetadata, starts: np.ndarray, spec: LayerSpec) -> list[_Group]:
    counts = np.diff(starts).astype(np.int64)
    spans = np.full_like(counts, batch.max_kv_len) if batch.replayed_by else batch.lengths_cpu
    spans = np.where(spans > 0, np.maximum(spans, counts), 0)
    if spec.reach is not None:
        spans = np.minimum(spans, spec.reach + counts - 1)
    longest = int(spans.max(initial=0))
    shortest_class = longest if (longest - spans).sum() <= _CHEAP_PADDING else 64
    alike = defaultdict(list)
    for row, (count, span) in enumerate(zip(counts.tolist(), spans.tolist(), strict=True)):
        if count and span:
            alike[count, (max(span, shortest_class) - 1).bit_length()].append(row)
    groups = []
    for (count, bits), rows in alike.items():
        rows_at_once = max(1, (_KEYS_AT_ONCE >> bits) // min(count, 16))
        for first in range(0, len(rows), rows_at_once):
            some = np.array(rows[first : first + rows_at_once])
            groups.append(_group(batch, some, starts[some], count, spans[some], spec.chunk))
    return groups


def _group(
    batch: AttentionMetadata,
    rows: np.ndarray,
    starts: np.ndarray,
    queries: int,
    spans: np.ndarray,
    chunk: int | None,
) -> _Group:
    device, span = batch.qo_indptr.device, int(spans.max())
    selected = _index(rows, device)
    lengths = batch.csr.lengths()[selected, None]
    first = (lengths - queries).clamp(min=0) // chunk * chunk if chunk else 0
    slot_mapping, positions, is_key = _last_keys(batch.csr, selected, first, lengths, span)
    known = batch.exact and not batch.replayed_by
    return _Group(
        _index((starts[:, None] + np.arange(queries)).ravel(), device),
        queries,
        slot_mapping,
        is_key=None if known and spans.min() == span and not chunk else is_key[:, None, None],
        is_empty=None if known else (lengths == 0)[:, None, None],
        chunks=positions[:, None] // chunk if chunk else None,
    )


def _group_by_query(batch: AttentionMetadata, spec: LayerSpec, causal: bool) -> list[_Group]:
    """In a graph no shape may follow the query counts, so each query is a row of its own."""
    _, starts = live_requests_torch(batch.qo_indptr, batch.num_tokens)
    token = torch.arange(batch.num_tokens, device=starts.device)
    row = torch.searchsorted(starts[1:-1], token, right=True)
    lengths = batch.csr.lengths()[row] * (token < starts[-1])
    position = lengths - (starts[row + 1] - token)
    ends = (position + 1) * (lengths > 0) if causal else lengths
    first = position // spec.chunk * spec.chunk if spec.chunk else torch.zeros_like(position)
    first = (position + 1 - spec.window if spec.window else first).clamp(min=0)
    span = cast(int, batch.max_kv_len)
    span = min(span, spec.reach) if spec.reach and causal else span

    groups, at_once = [], max(_KEYS_AT_ONCE // span, 1)
    for begin in range(0, batch.num_tokens, at_once):
        some = slice(begin, begin + at_once)
        own_ends = ends[some, None]
        slots, _, is_key = _last_keys(batch.csr, row[some], first[some, None], own_ends, span)
        is_empty = (own_ends == 0)[:, None, None]
        groups.append(_Group(some, 1, slots, is_key[:, None, None], is_empty, None))
    return groups


def _last_keys(
    metadata: FlashInferKvMetadata,
    rows: slice | torch.Tensor,
    first: torch.Tensor | int,
    ends: torch.Tensor,
    span: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The slot mapping and positions of the `span` keys before `ends`; a mask from `first` on."""
    (indptr, indices, _), page_size = metadata.arrays, metadata.page_size
    positions, is_empty = ends + torch.arange(-span, 0, device=indptr.device), ends == 0
    is_key = positions >= first
    positions = positions.clamp(min=first)
    listed_at = (indptr[:-1][rows, None] + positions // page_size).masked_fill(is_empty, 0)
    pages = indices[listed_at].masked_fill(is_empty, 0).long()
    return pages * page_size + positions % page_size, positions, is_key


def _index(ascending: np.ndarray, device: torch.device) -> slice | torch.Tensor:
    """It returns a slice if it can, since a graph could not hold the upload of a tensor."""
    first, last = int(ascending[0]), int(ascending[-1])
    is_run = last - first + 1 == len(ascending)
    return slice(first, last + 1) if is_run else upload(ascending, device)


def _fetch(
    pages: torch.Tensor, slot_mapping: torch.Tensor, dtype: torch.dtype, scale: float
) -> torch.Tensor:
    """The tokens at `slot_mapping` as `[rows, heads, keys, dim]`."""
    _, page_size, heads, head_dim = pages.shape
    stored = as_bytes(pages)
    if pages.is_contiguous():  # Whole tokens copy several times faster than indexed elements.
        found = torch.embedding(stored.view(-1, heads * head_dim), slot_mapping)
        found = found.view(*slot_mapping.shape, heads, head_dim)
    else:
        found = stored[slot_mapping // page_size, slot_mapping % page_size]
    if pages.dtype == FP8:
        found = found.view(FP8).to(dtype) * scale
    return found.transpose(1, 2)


def _prefill(
    layer: PlanParams, params: RunParams, q: torch.Tensor, kv: Pools, group: _Group
) -> _Result:
    (k, v), causal = kv, layer.causal
    reach = layer.spec.reach or k.shape[2]
    columns = torch.arange(k.shape[2], device=q.device)
    end, results = k.shape[2] - q.shape[1], []
    for some in q.transpose(1, 2).split(_QUERIES_AT_ONCE, dim=2):
        begin, end = end, end + some.shape[2]
        seen = slice(max(0, begin - reach + 1), end if causal else None)
        age = columns[begin:end, None] - columns[seen]
        visible = (age >= 0) & (age < reach) if causal else age < reach
        if group.is_key is not None:
            visible = visible & group.is_key[..., seen]
        if (chunks := group.chunks) is not None:
            visible = visible & (chunks[..., begin:end, None] == chunks[..., None, seen])
        results.append(_dense(layer, params, some, (k[:, :, seen], v[:, :, seen]), visible))
    outs, sums = zip(*results, strict=True)
    lse = None if params.lse is None else torch.cat(sums, dim=2).transpose(1, 2)
    return torch.cat(outs, dim=2).transpose(1, 2), lse


def _dense(
    layer: PlanParams, params: RunParams, q: torch.Tensor, kv: Pools, visible: torch.Tensor | None
) -> _Result:
    """Q, K and V are `[rows, heads, tokens, dim]`."""
    (k, v), scale, soft_cap = kv, params.sm_scale, layer.spec.soft_cap
    sinks, returns_lse = params.sinks, params.lse is not None
    group = q.shape[1] // k.shape[1]
    if soft_cap is None and sinks is None and not returns_lse:
        with sdpa_kernel(_WITHOUT_CUDNN) if q.is_cuda else nullcontext():
            out = scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=group > 1)
        return out, None

    def shared(per_head: torch.Tensor, per_kv_head: torch.Tensor) -> torch.Tensor:
        """Their product, without a copy of K or V for each head."""
        product = per_head.reshape(*k.shape[:2], -1, per_head.shape[3]) @ per_kv_head.float()
        return product.view(*q.shape[:3], -1)

    scores = shared(q.float(), k.mT) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    out = shared(scores.softmax(-1), v)
    if sinks is None and not returns_lse:
        return out.to(q.dtype), None
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks.reshape(q.shape[1], -1, 1))
    return out.to(q.dtype), lse * math.log2(math.e) if returns_lse else None
