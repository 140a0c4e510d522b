"""Append and attention as plain functions, for callers that have CSR arrays and a pool."""

import functools
import threading

import numpy as np
import torch

from slotwise.kernels import ops
from slotwise.kernels.launch import choose
from slotwise.kernels.paging.append import FP8
from slotwise.kvcache.attention.batch import AttentionMetadata, check_query_counts
from slotwise.kvcache.attention.selector import BackendSelector
from slotwise.kvcache.attention.spec import (
    LAYOUTS,
    LayerSpec,
    Pages,
    PlanParams,
    Pools,
    RunParams,
    check_pool_scales,
    checked_pools,
    token_major,
)
from slotwise.kvcache.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_queries,
    check_tensor,
    one_of,
)
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.metadata import FlashInferKvMetadata, notes_on
from slotwise.kvcache.transfer import capturing, read_back, upload


@torch.no_grad()
def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    pages: Pages,
    metadata: FlashInferKvMetadata,
    qo_indptr: torch.Tensor | None = None,
    *,
    layout: str = "NHD",
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kernels: str = "auto",
) -> None:
    """Store `k[qo_indptr[i] : qo_indptr[i + 1]]`, and `v` alike, as the last tokens of row i.

    `metadata` already counts them. By default a row has one. Tokens outside `qo_indptr`, and
    those of an empty row, are padding and write nothing. Nothing waits for the device.
    """
    k_pages, v_pages = token_major(_checked(pages, metadata, layout), layout)
    check_pool_scales(k_pages.dtype, k_scale, v_scale)
    device, rows = k_pages.device, len(metadata.paged_kv_last_page_len)
    shape = (rows if qo_indptr is None else None, *k_pages.shape[2:])
    check_tensor("k", k, shape, _compute_dtypes(k_pages), device)
    check_tensor("v", v, tuple(k.shape), (k.dtype,), device)
    if qo_indptr is None:
        qo_indptr = torch.arange(rows + 1, dtype=torch.int32, device=device)
    check_tensor("qo_indptr", qo_indptr, (rows + 1,), INDEX_DTYPES, None)
    if qo_indptr.device != device:
        qo_indptr = upload(qo_indptr.cpu().numpy(), device)
    csr, page_size = metadata.arrays, metadata.page_size
    slot_mapping = ops.locate(qo_indptr.int(), *csr, page_size, len(k), kernels)
    ops.append(k, v, slot_mapping, k_pages, v_pages, k_scale, v_scale, kernels)


@torch.compiler.disable
@torch.no_grad()
def paged_attention(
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
    """Causal attention of each row's last tokens, `q[qo_indptr[i] : qo_indptr[i + 1]]`.

    Padding, as `append_kv` has it, gets zeros. The lengths and `qo_indptr` are checked on the
    host, which waits for them if they are not there. The plan is kept with `metadata` for later
    layers, so make new metadata for each step instead of rewriting its arrays.
    """
    pools = _checked(pages, metadata, layout)
    k_pages, _ = token_major(pools, layout)
    if capturing(k_pages.device):
        raise KvCacheError(
            "paged_attention checks its batch on the host, so a graph cannot hold it"
        )
    stream = torch.cuda.current_stream(k_pages.device) if k_pages.is_cuda else None
    selector = _attention(k_pages.device, stream, threading.get_ident())
    batch = _batch(metadata, qo_indptr, selector)
    tokens = batch.num_tokens
    given = tokens if qo_indptr is None else max(tokens, len(q))
    check_queries(q, given, k_pages, _compute_dtypes(k_pages))
    spec = LayerSpec(k_pages.shape[2], k_pages.shape[3], window, soft_cap)
    layer = PlanParams(spec, q.shape[1], metadata.page_size, q.dtype, k_pages.dtype, layout)
    params = RunParams.checked(layer, q[:tokens], pools, scale, k_scale, v_scale)
    out = selector.run(batch, layer, params)
    return out if tokens == len(q) else torch.cat([out, torch.zeros_like(q[tokens:])])


@functools.cache
def _attention(device: torch.device, stream: object, thread: int) -> BackendSelector:
    """Calls that may run at once must not write their schedules in the same place."""
    return BackendSelector(device, "auto", choose("auto", device), cascade=False)


def _batch(
    metadata: FlashInferKvMetadata, qo_indptr: torch.Tensor | None, selector: BackendSelector
) -> AttentionMetadata:
    """The batch is kept with the metadata for each selector, since it holds that one's plans."""
    rows = len(metadata.paged_kv_last_page_len)
    if qo_indptr is None:
        starts = np.arange(rows + 1)
    else:
        check_tensor("qo_indptr", qo_indptr, (rows + 1,), INDEX_DTYPES, None)
        (starts,) = read_back(qo_indptr)
    notes = notes_on(metadata)
    batches = notes.setdefault("batches", {})
    if selector in batches and np.array_equal(batches[selector].qo_indptr_cpu, starts):
        return batches[selector]

    if "lengths_cpu" in notes:
        (lengths,) = read_back(notes["lengths_cpu"])
    else:
        lengths, first = read_back(metadata.lengths(), metadata.paged_kv_indptr[:1])
        if first[0] != 0:
            raise ValueError("paged_kv_indptr must start at 0")
    check_query_counts(starts, lengths, "qo_indptr")
    # The batch gets a copy of the metadata, or the two would keep each other's memory alive.
    copy = FlashInferKvMetadata(*metadata.arrays, metadata.page_size)
    on_device = upload(starts, copy.paged_kv_indptr.device)
    batches[selector] = AttentionMetadata(copy, on_device, starts, lengths, is_prefill=True)
    return batches[selector]


def _checked(pages: Pages, metadata: FlashInferKvMetadata, layout: str) -> Pools:
    one_of("layout", layout, LAYOUTS)
    page = (metadata.page_size, None) if layout == "NHD" else (None, metadata.page_size)
    device = metadata.paged_kv_indices.device
    return checked_pools(pages, (*page, None), (*FLOAT_DTYPES, FP8), device)


def _compute_dtypes(pages: torch.Tensor) -> tuple[torch.dtype, ...]:
    return FLOAT_DTYPES if pages.dtype == FP8 else (pages.dtype,)
