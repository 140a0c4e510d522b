"""Attention over an engine's own page table, lengths and pool."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels import ops
from slotwise.kernels.launch import ceil_div, choose
from slotwise.kernels.paging.append import append
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW, DenseRows, empty_csr, write_csr
from slotwise.kernels.paging.locate import locate
from slotwise.kvcache import transfer
from slotwise.kvcache.attention.batch import Batch, check_query_counts
from slotwise.kvcache.attention.csr_attention import CsrAttention, runs_flashinfer
from slotwise.kvcache.attention.decode_buffers import DecodeBuffers
from slotwise.kvcache.attention.first_layer import FirstLayer
from slotwise.kvcache.attention.pools import Pages, layer_pools, token_major
from slotwise.kvcache.attention.spec import (
    Layer,
    LayerSpec,
    Scales,
    check_new_values,
    check_pool_scales,
    check_storage,
    checked_qo_heads,
)
from slotwise.kvcache.checks import (
    INDEX_DTYPES,
    MAX_PAGE_SIZE,
    MAX_ROWS,
    MAX_SEQ_LEN,
    check_tensor,
    checked_device,
    true_or_false,
    whole_number,
)
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.metadata import FlashInferKvMetadata

HostArray = torch.Tensor | np.ndarray | Sequence[int]


class _Part(NamedTuple):
    """A step's decoding rows, or the rest of them."""

    batch: Batch
    slot_mapping: torch.Tensor


class _RaggedStep:
    """A step whose tokens only the device can count. Its first layer sizes it to fit Q or K."""

    def __init__(self, planned: Batch, kernels: str) -> None:
        self._planned = self._batch = planned
        self._slot_mapping, self._kernels = planned.qo_indptr[:0], kernels
        device = planned.qo_indptr.device
        self._first_append, self._first_run = FirstLayer(device), FirstLayer(device)

    def batch(self, tokens: int, pool: torch.Tensor) -> Batch:
        if self._first_run.is_first(tokens, pool):
            longest = min(self._planned.max_query_len, tokens)
            self._batch = self._planned.unplanned(num_tokens=tokens, max_query_len=longest)
        return self._batch

    def slot_mapping(self, tokens: int, pool: torch.Tensor) -> torch.Tensor:
        if self._first_append.is_first(tokens, pool):
            qo_indptr, metadata = self._planned.qo_indptr, self._planned.metadata
            arguments = *metadata.arrays, metadata.page_size, tokens, self._kernels
            self._slot_mapping = ops.locate(qo_indptr, *arguments)
        return self._slot_mapping


class PagedAttention:
    """Attention for one kind of layer: `plan` once a step, `append` and `run` once a layer.

    With `cascade`, decoding rows whose leading pages are equal read those pages together.
    Use it from one thread and one stream at a time.
    """

    def __init__(
        self,
        spec: LayerSpec,
        num_qo_heads: int,
        page_size: int = 16,
        max_rows: int = 256,
        max_seq_len: int = 8192,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
        *,
        kv_dtype: torch.dtype | None = None,
        layout: str = "NHD",
        decode: str = "auto",
        kernels: str = "auto",
        causal: bool = True,
        cascade: bool = False,
    ) -> None:
        if not isinstance(spec, LayerSpec):
            raise TypeError(f"spec must be a LayerSpec, not {type(spec).__name__}")
        heads = checked_qo_heads(num_qo_heads, spec)
        page_size = whole_number("page_size", page_size, 1, MAX_PAGE_SIZE)
        self._max_rows = whole_number("max_rows", max_rows, 1, MAX_ROWS)
        self._max_seq_len = whole_number("max_seq_len", max_seq_len, 1, MAX_SEQ_LEN)
        check_storage(dtype, kv_dtype, layout)
        causal = true_or_false("causal", causal)
        if spec.chunk and not causal:
            raise ValueError("a layer with a chunk attends causally, so causal must be True")
        self._layer = Layer(
            spec.for_attention(), heads, page_size, dtype, kv_dtype or dtype, layout, causal
        )
        self._device = checked_device(device)
        self._kernels = choose(kernels, self._device)
        self._attention = CsrAttention(self._device, decode, self._kernels, cascade)
        self._buffers = DecodeBuffers(self._max_rows, self._max_seq_len, page_size, self._device)
        self._planned: list[_Part] | _RaggedStep | None = None
        self._takes_padding = False

    @property
    def backends(self) -> list[str]:
        """The attention backends that have really run."""
        return self._attention.backends

    @cached_property
    def gains_from_lengths_cpu(self) -> bool:
        """Whether FA3 or torch attention may serve prompts, which they plan on the host."""
        return self._attention.may_plan_on_host(self._layer)

    def reserve(self, rows: int, tokens_per_row: int = 1) -> None:
        """Build, self-test and allocate for steps of up to so many rows, ahead of a capture."""
        batch, _ = self._buffers.for_size(self._checked_rows(rows), _checked_tokens(tokens_per_row))
        self._attention.reserve(batch, self._layer)

    def plan(
        self,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
        tokens_per_row: int = 1,
        *,
        qo_indptr: torch.Tensor | None = None,
        max_query_len: int | None = None,
        qo_indptr_cpu: HostArray | None = None,
        lengths_cpu: HostArray | None = None,
        row_ids: torch.Tensor | None = None,
        divisor: int = 1,
        length_offset: int = 0,
        index_mapping: torch.Tensor | None = None,
    ) -> None:
        """Describe a step. `lengths` count its own tokens, and a row of length 0 is padding.

        Rows have `tokens_per_row` tokens each, or those that `qo_indptr` gives them on the device.
        Either way this only launches kernels, so it may run inside a graph or just before a
        replay. `max_query_len`, the most tokens that a row is expected to have, sizes the tiles.

        A host that knows the counts may give `qo_indptr_cpu` instead, outside a graph. Leading rows
        of `tokens_per_row` tokens then decode, and the rest go by `lengths_cpu` if that is given.

        Row i's page j is `page_table[row_ids[i], j * divisor] // divisor`, and `length_offset` is
        added to each length but padding's. With an `index_mapping`, each entry of the table is
        looked up there before it is divided. Only the entries of live pages are read, and it must
        have them all.
        """
        self._planned = None  # a plan that fails must not leave the last one in force
        tokens_per_row = _checked_tokens(tokens_per_row)
        rows = self._dense_rows(page_table, lengths, row_ids, divisor, length_offset)
        if index_mapping is not None:
            check_tensor("index_mapping", index_mapping, (None,), INDEX_DTYPES, self._device)
            whole_number("the length of index_mapping", index_mapping.shape[0], 1)
            rows = rows._replace(index_mapping=index_mapping)
        self._takes_padding = qo_indptr_cpu is not None
        if qo_indptr is not None or max_query_len is not None:
            if qo_indptr_cpu is not None or tokens_per_row != 1:
                raise ValueError("give only one of tokens_per_row, qo_indptr and qo_indptr_cpu")
            self._planned = self._plan_ragged(rows, qo_indptr, max_query_len)
        elif qo_indptr_cpu is None:
            self._planned = [self._plan_decode(rows, tokens_per_row)]
        else:
            if lengths_cpu is None and not runs_flashinfer(self._device):
                lengths_cpu = lengths  # a CPU's cost no wait
            self._planned = self._plan_mixed(rows, tokens_per_row, qo_indptr_cpu, lengths_cpu)

    @torch.no_grad()
    def append(
        self,
        k: torch.Tensor,
        v: torch.Tensor | None,
        pages: Pages,
        *,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> None:
        """Store the step's `k` and `v`, `[tokens, kv heads, head_dim]`, at their rows' ends.

        A latent layer's `v` is None.
        """
        layer = self._layer
        self._check_tokens("k", k, layer.spec.num_kv_heads)
        check_new_values(layer.spec, v, k.shape[0], layer.dtype, self._device)
        check_pool_scales(layer.kv_dtype, k_scale, v_scale)
        k_pages, v_pages = token_major(layer_pools(pages, layer, self._device), layer.layout)
        for tokens, places in self._slot_mappings(k.shape[0], k_pages):
            new_v, v_pool = (None, None) if v is None else (v[tokens], v_pages)
            arguments = k[tokens], new_v, places, k_pages, v_pool, k_scale, v_scale
            if self._kernels == "triton" and not torch.compiler.is_compiling():
                append(*arguments)
            else:  # Only an operator keeps a kernel or its twin out of a trace.
                ops.append(*arguments, self._kernels)

    @torch.compiler.disable
    @torch.no_grad()
    def run(
        self,
        q: torch.Tensor,
        pages: Pages,
        scale: float | None = None,
        out: torch.Tensor | None = None,
        *,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        sinks: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Attend with `q`, `[tokens, query heads, head_dim]`, into `out`. Padding gets zeros.

        `sinks` holds a logit for each query head, if the layer has them. `return_lse` adds the
        log-sum-exp of each head's logits in base 2, `[tokens, query heads]`, with -inf for padding.
        """
        layer = self._layer
        self._check_tokens("q", q, layer.num_qo_heads)
        pools = layer_pools(pages, layer, self._device)
        scales = Scales.checked(layer, scale, k_scale, v_scale)
        shape = *q.shape[:2], layer.spec.v_dim
        out = q.new_empty(shape) if out is None else out
        check_tensor("out", out, shape, (layer.dtype,), self._device)
        return_lse = true_or_false("return_lse", return_lse)
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
        end = 0
        for batch in self._batches(q.shape[0], pools[0]):
            if batch.is_prefill:
                self._refuse_capture()
            own = slice(end, end := end + batch.num_tokens)
            own_lse = None if lse is None else lse[own]
            self._attention.run(batch, layer, q[own], pools, scales, out[own], sinks, own_lse)
        if end < len(out):
            out[end:].zero_()
            if lse is not None:
                lse[end:].fill_(-torch.inf)
        return out if lse is None else (out, lse)

    def _plan_decode(self, rows: DenseRows, tokens_per_row: int) -> _Part:
        batch, places = self._buffers.for_size(rows.lengths.shape[0], tokens_per_row)
        write_csr.using(self._kernels)(rows, batch.metadata.arrays, places)
        self._attention.prepare(batch, self._layer)
        return _Part(batch, places)

    def _plan_ragged(
        self, rows: DenseRows, qo_indptr: torch.Tensor | None, max_query_len: int | None
    ) -> _RaggedStep:
        if qo_indptr is None or max_query_len is None:
            raise ValueError("qo_indptr and max_query_len must be given together")
        count = rows.lengths.shape[0]
        check_tensor("qo_indptr", qo_indptr, (count + 1,), INDEX_DTYPES, self._device)
        batch = self._buffers.for_size(count, 1)[0].unplanned(
            qo_indptr=self._buffers.ragged_qo_indptr[: count + 1],
            qo_indptr_cpu=None,
            max_query_len=whole_number("max_query_len", max_query_len, 1),
        )
        write = write_csr.using(self._kernels)
        write(rows._replace(qo_indptr=qo_indptr), batch.metadata.arrays, None, batch.qo_indptr)
        return _RaggedStep(batch, self._kernels)

    def _plan_mixed(
        self, rows: DenseRows, tokens_per_row: int, qo_indptr: HostArray, known: HostArray | None
    ) -> list[_Part]:
        self._refuse_capture()
        count = len(rows.lengths)
        starts = _on_host("qo_indptr_cpu", qo_indptr, count + 1)
        lengths = np.zeros(count, int) if known is None else _on_host("lengths_cpu", known, count)
        decoding = int(np.append(np.diff(starts) == tokens_per_row, False).argmin())
        lengths += rows.length_offset * (lengths > 0)
        lengths[:decoding] = 0  # the device's count for those rows
        check_query_counts(starts, lengths, "qo_indptr_cpu")
        for length in lengths[(lengths < 0) | (lengths > rows.capacity)]:
            raise ValueError(f"a length is {length}, but a row holds 0 to {rows.capacity} tokens")

        parts = []
        if decoding:
            parts.append(self._plan_decode(_some(rows, slice(decoding)), tokens_per_row))
        if starts[-1] > starts[decoding]:
            rest, starts = _some(rows, slice(decoding, None)), starts[decoding:] - starts[decoding]
            exact_lengths = None if known is None else lengths[decoding:]
            parts.append(self._plan_prefill(rest, starts, exact_lengths))
        return parts

    def _plan_prefill(self, rows: DenseRows, starts: np.ndarray, known: np.ndarray | None) -> _Part:
        kernels, page_size, count = self._kernels, rows.page_size, len(starts) - 1
        if known is None:
            lengths, qo_indptr = (
                np.full(count, rows.capacity),
                transfer.upload(starts, self._device),
            )
        else:  # FlashInfer may plan from these lengths, so the arrays must not follow any others
            lengths, uploaded = known, transfer.upload(np.append(starts, known), self._device)
            qo_indptr = uploaded[: count + 1]
            rows = rows._replace(lengths=uploaded[count + 1 :], length_offset=0)
        if rows.row_ids is not None:  # nor leave a row out. This fails as torch's own indexing does
            outside = (rows.row_ids < 0) | (rows.row_ids >= len(rows.page_table))
            torch._assert_async(~(outside & (rows.lengths > 0)).any(), "row_ids names no such row")
        csr = empty_csr(count, int(ceil_div(lengths, page_size).sum()) + 1, self._device)
        write_csr.using(kernels)(rows._replace(qo_indptr=qo_indptr), csr)
        metadata = FlashInferKvMetadata(*csr, page_size)
        batch = Batch(metadata, qo_indptr, starts, lengths, known is not None, is_prefill=True)
        self._attention.prepare(batch, self._layer)
        return _Part(batch, locate.using(kernels)(qo_indptr, *csr, page_size, batch.num_tokens))

    def _dense_rows(
        self,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
        row_ids: torch.Tensor | None,
        divisor: int,
        length_offset: int,
    ) -> DenseRows:
        check_tensor("page_table", page_table, (None, None), INDEX_DTYPES, self._device)
        if row_ids is not None:
            check_tensor("row_ids", row_ids, (None,), INDEX_DTYPES, self._device)
        count = self._checked_rows((page_table if row_ids is None else row_ids).shape[0])
        check_tensor("lengths", lengths, (count,), INDEX_DTYPES, self._device)
        if not page_table.numel():
            raise ValueError(f"page_table has shape {list(page_table.shape)}: it lists no pages")
        divisor = whole_number("divisor", divisor, 1, MAX_PAGE_SIZE)
        length_offset = whole_number("length_offset", length_offset, 0, MAX_SEQ_LEN)
        page_size = self._layer.page_size
        capacity = min(ceil_div(page_table.shape[1], divisor) * page_size, self._max_seq_len)
        return DenseRows(page_table, lengths, page_size, capacity, row_ids, divisor, length_offset)

    def _step(self) -> list[_Part] | _RaggedStep:
        if self._planned is None:
            raise KvCacheError("there is no plan: call plan() before append() and run()")
        return self._planned

    def _batches(self, tokens: int, pool: torch.Tensor) -> list[Batch]:
        if isinstance(step := self._step(), _RaggedStep):
            return [step.batch(tokens, pool)] if tokens else []
        return [part.batch for part in step]

    def _slot_mappings(self, tokens: int, pool: torch.Tensor) -> list[tuple[slice, torch.Tensor]]:
        if isinstance(step := self._step(), _RaggedStep):
            return [(slice(tokens), step.slot_mapping(tokens, pool))] if tokens else []
        end = 0
        return [(slice(end, end := end + batch.num_tokens), places) for batch, places in step]

    def _checked_rows(self, rows: int) -> int:
        return whole_number("the number of rows (see max_rows)", rows, 1, self._max_rows)

    def _check_tokens(self, name: str, tensor: torch.Tensor, heads: int) -> None:
        tokens = None
        if not isinstance(step := self._step(), _RaggedStep):
            planned = sum(part.batch.num_tokens for part in step)
            tokens = max(planned, len(tensor)) if self._takes_padding else planned
        shape = tokens, heads, self._layer.spec.head_dim
        check_tensor(name, tensor, shape, (self._layer.dtype,), self._device)

    def _refuse_capture(self) -> None:
        if transfer.capturing(self._device):
            raise KvCacheError(
                "qo_indptr_cpu is uploaded, so a graph cannot hold it: give qo_indptr"
            )


def _checked_tokens(tokens_per_row: int) -> int:
    return whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)


def _on_host(name: str, values: HostArray, count: int) -> np.ndarray:
    """A copy, since engines reuse their buffers."""
    given = torch.as_tensor(values, device="cpu")
    check_tensor(name, given, (count,), INDEX_DTYPES, None)
    return np.array(given.tolist())


def _some(rows: DenseRows, which: slice) -> DenseRows:
    if rows.row_ids is None:
        return rows._replace(page_table=rows.page_table[which], lengths=rows.lengths[which])
    return rows._replace(row_ids=rows.row_ids[which], lengths=rows.lengths[which])
