"""Chunked local attention, run as plain causal attention on rows that are cut at chunk edges."""

from typing import cast

import numpy as np
import torch
from torch.nn.functional import pad

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.chunk_csr import write_chunk_csr
from slotwise.kernels.paging.csr import last_page_length_torch
from slotwise.kernels.paging.padding import live_requests_torch
from slotwise.kvcache import transfer
from slotwise.kvcache.attention.backend import Backend, FlashInferBackend, Resources
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import PlanParams, RunParams
from slotwise.kvcache.metadata import FlashInferKvMetadata


def cut_at_chunks(
    batch: AttentionMetadata, layer: PlanParams, resources: Resources
) -> AttentionMetadata:
    """The same queries, in rows that each lie within one chunk."""
    chunk = cast(int, layer.spec.chunk)
    return _cut_decode(batch, chunk, resources) if batch.is_decode else _cut_ragged(batch, chunk)


def _cut_ragged(batch: AttentionMetadata, chunk: int) -> AttentionMetadata:
    """Each request becomes one row without queries for its past chunks, and one a later chunk.

    So `paged_kv_indices` is unchanged. The other arrays are computed on the host if it knows the
    lengths, because FlashInfer's `plan()` may need them there.
    """
    page_size, is_known = batch.csr.page_size, batch.is_prefill and batch.exact
    if is_known:
        starts, lengths = map(torch.from_numpy, batch.on_host())
    else:
        _, starts = live_requests_torch(batch.qo_indptr, batch.num_tokens)
        lengths = batch.csr.lengths().long()
    most_queries = batch.max_query_len if batch.is_prefill else batch.num_tokens
    nth = torch.arange(2 + ceil_div(max(most_queries, 1) - 1, chunk), device=starts.device)
    past = (lengths - starts.diff()).clamp(min=0)[:, None] // chunk * chunk
    ends = torch.minimum(past + nth * chunk, lengths[:, None])
    keys = pad(ends, (1, 0)).diff().flatten()
    end_queries = starts[1:, None] - (lengths[:, None] - ends)
    qo_indptr = pad(torch.maximum(end_queries, starts[:-1, None]).flatten(), (1, 0))
    indptr = pad(ceil_div(keys, page_size).cumsum(0), (1, 0))
    arrays = torch.cat([qo_indptr, indptr, last_page_length_torch(keys, page_size)]).int()

    known: dict[str, np.ndarray | None]
    if is_known:
        arrays = transfer.upload(arrays.numpy(), batch.qo_indptr.device)
        known = {"qo_indptr_cpu": qo_indptr.numpy(), "lengths_cpu": keys.numpy()}
    else:  # Only the sum of these bounds matters.
        bounds = np.pad(batch.lengths_cpu, (0, len(keys) - batch.num_rows))
        known = {"qo_indptr_cpu": None, "lengths_cpu": bounds}
    qo_indptr, indptr, last_page_len = arrays.split(len(qo_indptr))
    csr = FlashInferKvMetadata(indptr, batch.csr.paged_kv_indices, last_page_len, page_size)
    return batch.unplanned(csr=csr, qo_indptr=qo_indptr, **known)


def _cut_decode(batch: AttentionMetadata, chunk: int, resources: Resources) -> AttentionMetadata:
    """Each query gets a row, since a request's drafts may span two chunks. `_plan` fills it."""
    page_size, queries = batch.csr.page_size, batch.num_tokens
    indices = batch.csr.paged_kv_indices
    pages = min(queries * (chunk // page_size), batch.max_query_len * len(indices))
    sizes = [queries + 1, queries + 1, queries, pages]
    # Batches that share their CSR buffers never overlap in time, so they share these too.
    memory = resources.workspaces[chunk, indices.data_ptr()].at_least(4 * sum(sizes))
    qo_indptr, indptr, last_page_len, indices = memory.view(torch.int32)[: sum(sizes)].split(sizes)
    return batch.unplanned(
        csr=FlashInferKvMetadata(indptr, indices, last_page_len, page_size),
        qo_indptr=qo_indptr,
        qo_indptr_cpu=np.arange(queries + 1),
        lengths_cpu=np.minimum(batch.lengths_cpu, chunk).repeat(batch.max_query_len),
        exact=False,
        max_kv_len=batch.max_kv_len and min(batch.max_kv_len, chunk),
    )


class ChunkedBackend(FlashInferBackend):
    """It serves one batch, through the backend that was selected for the cut rows."""

    def __init__(
        self, layer: PlanParams, resources: Resources, cut: AttentionMetadata, inner: Backend
    ) -> None:
        super().__init__(layer, resources)
        self._cut, self._inner = cut, inner

    def _plan(self, batch: AttentionMetadata) -> None:
        if batch.is_decode:
            layer, cut = self._layer, self._cut
            assert layer.spec.chunk is not None
            write = write_chunk_csr.using(self._resources.kernels)
            arguments = layer.page_size, layer.spec.chunk, cut.csr.arrays, cut.qo_indptr
            write(batch.csr.arrays, *arguments)
        self._inner.plan(self._cut)

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        self._inner.run(self._cut, params._replace(sinks=None), out)
