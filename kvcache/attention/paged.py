"""Attention over an engine's own block table, lengths and pool.

`plan` turns the block table into CSR arrays and a slot mapping, as a step of `PagedKvCache` does.
From there both go the same way: `run` hands the query to the backend that selector.py picks.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from slotwise.kernels import ops
from slotwise.kernels.launch import ceil_div, choose, power_of_two
from slotwise.kernels.paging.append import append
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW, DenseRows, empty_csr, write_csr
from slotwise.kernels.paging.locate import locate
from slotwise.kvcache import transfer
from slotwise.kvcache.attention.batch import (
    AttentionMetadata,
    FirstLayer,
    check_query_counts,
    refuse_setup_in_capture,
)
from slotwise.kvcache.attention.selector import BackendSelector, runs_flashinfer
from slotwise.kvcache.attention.spec import (
    LayerSpec,
    Pages,
    PlanParams,
    RunParams,
    check_new_values,
    check_pool_scales,
    check_storage,
    checked_qo_heads,
    layer_pools,
    token_major,
)
from slotwise.kvcache.checks import (
    INDEX_DTYPES,
    INT32_MAX,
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

# Engines allow far more rows than they run, and with small pages each row's indices are many.
_INDICES_UP_FRONT = 1 << 24


class PagedAttention:
    """Attention for one kind of layer: `plan` once a step, `append` and `run` once a layer.

    With `cascade`, decoding rows whose leading pages are equal read those pages together. Without
    `causal`, a window limits only the earlier keys.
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
        self._layer = PlanParams(
            spec.for_attention(), heads, page_size, dtype, kv_dtype or dtype, layout, causal
        )
        self._device = checked_device(device)
        self._kernels = choose(kernels, self._device)
        self._selector = BackendSelector(self._device, decode, self._kernels, cascade)

        # The planned step: its decoding rows, its prompts, or both.
        self._batches: list[AttentionMetadata] | None = None
        # A step whose tokens only the device can count, until its first layer sizes it to fit Q.
        self._ragged: AttentionMetadata | None = None
        self._takes_padding = False

        # A graph may hold the arrays of decode and ragged steps, so those never move.
        self._width = ceil_div(self._max_seq_len, page_size)
        # FlashInfer counts a batch's pages in int32, and its keys in uint32.
        countable = min(INT32_MAX // self._width, (2**32 - 1) // (self._width * page_size))
        self._max_decode_rows = min(self._max_rows, countable)
        self._decode_batches: dict[tuple[int, int], AttentionMetadata] = {}
        self._uniform_qo_indptrs: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False):
            self._ragged_qo_indptr = self._uniform_qo_indptr(1).clone()
        self._allocate(max(_INDICES_UP_FRONT // self._width, 1))

    @property
    def backends(self) -> list[str]:
        """The attention backends that have really run."""
        return self._selector.backends

    @cached_property
    def gains_from_lengths_cpu(self) -> bool:
        """Whether FA3 or torch attention may serve prompts, which they plan on the host."""
        return self._selector.may_plan_on_host(self._layer)

    def reserve(self, rows: int, tokens_per_row: int = 1) -> None:
        """Build, self-test and allocate for steps of up to so many rows, ahead of a capture."""
        batch = self._decode_batch(self._checked_rows(rows), _checked_tokens(tokens_per_row))
        self._selector.reserve(batch, self._layer)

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
        Checking the device's values would be a sync, so a length past the table's width or
        `max_seq_len` is clamped. A row that is shorter than its new tokens, or whose id is outside
        the table, is padding.

        With `qo_indptr`, graphs that are captured after one captured plan must be replayed in
        order. If no graph holds the plan, every captured layer writes the schedule again.

        A host that knows the counts may give `qo_indptr_cpu` instead, outside a graph. Leading rows
        of `tokens_per_row` tokens then decode, and the rest go by `lengths_cpu` if that is given.

        Row i's page j is `page_table[row_ids[i], j * divisor] // divisor`, and `length_offset` is
        added to each length but padding's. With an `index_mapping`, each entry of the table is
        looked up there before it is divided. Only the entries of live pages are read, and it must
        have them all. A row may leave out leading pages that no query sees; with a chunk, the rest
        must begin at a chunk's edge.
        """
        self._batches = self._ragged = None  # A plan that fails must not leave the last in force.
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
            self._batches = [self._plan_ragged(rows, qo_indptr, max_query_len)]
        elif qo_indptr_cpu is None:
            self._batches = [self._plan_decode(rows, tokens_per_row)]
        else:
            if lengths_cpu is None and not runs_flashinfer(self._device):
                lengths_cpu = lengths  # On a CPU, reading them costs no wait.
            self._batches = self._plan_mixed(rows, tokens_per_row, qo_indptr_cpu, lengths_cpu)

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

        An MLA layer's `v` is None.
        """
        layer = self._layer
        self._check_tokens("k", k, layer.spec.num_kv_heads)
        check_new_values(layer.spec, v, k.shape[0], layer.dtype, self._device)
        check_pool_scales(layer.kv_dtype, k_scale, v_scale)
        k_pages, v_pages = token_major(layer_pools(pages, layer, self._device), layer.layout)
        end = 0
        for slot_mapping in self._slot_mappings(k.shape[0], k_pages):
            own = slice(end, end := end + slot_mapping.shape[0])
            new_v, v_pool = (None, None) if v is None else (v[own], v_pages)
            arguments = k[own], new_v, slot_mapping, k_pages, v_pool, k_scale, v_scale
            # `ops.append` also takes the operator under any dispatch mode, and one that records
            # launches would then see this one twice.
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
        params = RunParams.checked(layer, q, pools, scale, k_scale, v_scale, sinks)
        shape = *q.shape[:2], layer.spec.v_dim
        out = q.new_empty(shape) if out is None else out
        check_tensor("out", out, shape, (layer.dtype,), self._device)
        return_lse = true_or_false("return_lse", return_lse)
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
        end = 0
        for batch in self._sized_batches(q.shape[0], pools[0]):
            if batch.is_prefill:
                self._refuse_capture()
            own = slice(end, end := end + batch.num_tokens)
            part = params._replace(q=params.q[own], lse=None if lse is None else lse[own])
            self._selector.run(batch, layer, part, out[own])
        if end < len(out):
            out[end:].zero_()
            if lse is not None:
                lse[end:].fill_(-torch.inf)
        return out if lse is None else (out, lse)

    def _plan_decode(self, rows: DenseRows, tokens_per_row: int) -> AttentionMetadata:
        batch = self._decode_batch(rows.lengths.shape[0], tokens_per_row)
        write_csr.using(self._kernels)(rows, batch.csr.arrays, batch.slot_mapping)
        self._selector.plan(batch, self._layer)
        return batch

    def _plan_ragged(
        self, rows: DenseRows, qo_indptr: torch.Tensor | None, max_query_len: int | None
    ) -> AttentionMetadata:
        if qo_indptr is None or max_query_len is None:
            raise ValueError("qo_indptr and max_query_len must be given together")
        count = rows.lengths.shape[0]
        check_tensor("qo_indptr", qo_indptr, (count + 1,), INDEX_DTYPES, self._device)
        batch = self._decode_batch(count, 1).unplanned(
            qo_indptr=self._ragged_qo_indptr[: count + 1],
            qo_indptr_cpu=None,
            max_query_len=whole_number("max_query_len", max_query_len, 1),
        )
        write = write_csr.using(self._kernels)
        write(rows._replace(qo_indptr=qo_indptr), batch.csr.arrays, None, batch.qo_indptr)
        self._first_append, self._first_run = FirstLayer(self._device), FirstLayer(self._device)
        self._ragged = batch
        return batch

    def _plan_mixed(
        self, rows: DenseRows, tokens_per_row: int, qo_indptr: HostArray, known: HostArray | None
    ) -> list[AttentionMetadata]:
        self._refuse_capture()
        count = len(rows.lengths)
        starts = _on_host("qo_indptr_cpu", qo_indptr, count + 1)
        lengths = np.zeros(count, int) if known is None else _on_host("lengths_cpu", known, count)
        decoding = int(np.append(np.diff(starts) == tokens_per_row, False).argmin())
        lengths += rows.length_offset * (lengths > 0)
        lengths[:decoding] = 0  # Those rows go by the device's lengths.
        check_query_counts(starts, lengths, "qo_indptr_cpu")
        for length in lengths[(lengths < 0) | (lengths > rows.capacity)]:
            raise ValueError(f"a length is {length}, but a row holds 0 to {rows.capacity} tokens")

        batches = []
        if decoding:
            batches.append(self._plan_decode(_slice_rows(rows, slice(decoding)), tokens_per_row))
        if starts[-1] > starts[decoding]:
            rest = _slice_rows(rows, slice(decoding, None))
            exact = None if known is None else lengths[decoding:]
            batches.append(self._plan_prefill(rest, starts[decoding:] - starts[decoding], exact))
        return batches

    def _plan_prefill(
        self, rows: DenseRows, starts: np.ndarray, known: np.ndarray | None
    ) -> AttentionMetadata:
        kernels, page_size, count = self._kernels, rows.page_size, len(starts) - 1
        if known is None:
            lengths = np.full(count, rows.capacity)
            qo_indptr = transfer.upload(starts, self._device)
        else:  # FlashInfer may plan from these lengths, so the arrays must not follow any others.
            lengths, uploaded = known, transfer.upload(np.append(starts, known), self._device)
            qo_indptr = uploaded[: count + 1]
            rows = rows._replace(lengths=uploaded[count + 1 :], length_offset=0)
        if rows.row_ids is not None:  # Nor may they skip a row, so fail as torch's indexing does.
            outside = (rows.row_ids < 0) | (rows.row_ids >= len(rows.page_table))
            torch._assert_async(~(outside & (rows.lengths > 0)).any(), "row_ids names no such row")
        csr = empty_csr(count, int(ceil_div(lengths, page_size).sum()) + 1, self._device)
        write_csr.using(kernels)(rows._replace(qo_indptr=qo_indptr), csr)
        metadata = FlashInferKvMetadata(*csr, page_size)
        batch = AttentionMetadata(
            metadata, qo_indptr, starts, lengths, known is not None, is_prefill=True
        )
        self._selector.plan(batch, self._layer)
        batch.slot_mapping = locate.using(kernels)(qo_indptr, csr, page_size, batch.num_tokens)
        return batch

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

    def _sized_batches(self, tokens: int, pool: torch.Tensor) -> list[AttentionMetadata]:
        if self._ragged is not None:
            if not tokens:
                return []
            if self._first_run.is_first(tokens, pool):
                longest = min(self._ragged.max_query_len, tokens)
                self._batches = [self._ragged.unplanned(num_tokens=tokens, max_query_len=longest)]
        return self._planned()

    def _slot_mappings(self, tokens: int, pool: torch.Tensor) -> list[torch.Tensor]:
        if (batch := self._ragged) is None:
            return [each.slot_mapping for each in self._planned()]
        if tokens and self._first_append.is_first(tokens, pool):
            arguments = *batch.csr.arrays, self._layer.page_size, tokens, self._kernels
            batch.slot_mapping = ops.locate(batch.qo_indptr, *arguments)
        return [batch.slot_mapping] if tokens else []

    def _planned(self) -> list[AttentionMetadata]:
        if self._batches is None:
            raise KvCacheError("there is no plan: call plan() before append() and run()")
        return self._batches

    def _decode_batch(self, rows: int, tokens_per_row: int) -> AttentionMetadata:
        """Each size has one batch, whose plan is right for any lengths."""
        if (rows, tokens_per_row) not in self._decode_batches:
            if rows > self._max_decode_rows:
                raise ValueError(
                    f"{rows:,} rows of up to {self._max_seq_len:,} tokens are more than 32 bits "
                    "count: lower max_seq_len, or plan fewer rows"
                )
            if rows > len(self._buffers[2]):
                self._allocate(power_of_two(rows))  # The sizes made so far keep the old buffers.
            indptr, indices, last_page_len, slot_mapping = self._buffers
            csr = indptr[: rows + 1], indices, last_page_len[:rows]
            self._decode_batches[rows, tokens_per_row] = AttentionMetadata(
                FlashInferKvMetadata(*csr, self._layer.page_size),
                self._uniform_qo_indptr(tokens_per_row)[: rows + 1],
                np.arange(rows + 1) * tokens_per_row,
                np.full(rows, self._max_seq_len),
                exact=False,
                replayed_by="caller",
                max_kv_len=self._max_seq_len,
                slot_mapping=slot_mapping[: rows * tokens_per_row],
            )
        return self._decode_batches[rows, tokens_per_row]

    def _uniform_qo_indptr(self, tokens_per_row: int) -> torch.Tensor:
        if tokens_per_row not in self._uniform_qo_indptrs:
            refuse_setup_in_capture(self._device)  # Only a replay would fill it.
            rows = torch.arange(self._max_decode_rows + 1, dtype=torch.int32, device=self._device)
            self._uniform_qo_indptrs[tokens_per_row] = rows * tokens_per_row
        return self._uniform_qo_indptrs[tokens_per_row]

    @torch.inference_mode(False)  # Otherwise the buffers could be written only in inference mode.
    def _allocate(self, rows: int) -> None:
        rows, device = min(rows, self._max_decode_rows), self._device
        slot_mapping = torch.empty(rows * MAX_TOKENS_PER_ROW, dtype=torch.int64, device=device)
        sizes = rows + 1, rows * self._width, rows
        csr = (torch.empty(size, dtype=torch.int32, device=device) for size in sizes)
        self._buffers = *csr, slot_mapping

    def _checked_rows(self, rows: int) -> int:
        return whole_number("the number of rows (see max_rows)", rows, 1, self._max_rows)

    def _check_tokens(self, name: str, tensor: torch.Tensor, heads: int) -> None:
        tokens, batches = None, self._planned()
        if self._ragged is None:
            planned = sum(batch.num_tokens for batch in batches)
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
    """The values are copied, since engines reuse their buffers."""
    given = torch.as_tensor(values, device="cpu")
    check_tensor(name, given, (count,), INDEX_DTYPES, None)
    return np.array(given.tolist())


def _slice_rows(rows: DenseRows, which: slice) -> DenseRows:
    if rows.row_ids is None:
        return rows._replace(page_table=rows.page_table[which], lengths=rows.lengths[which])
    return rows._replace(row_ids=rows.row_ids[which], lengths=rows.lengths[which])
