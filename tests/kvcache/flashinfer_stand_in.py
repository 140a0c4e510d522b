"""FlashInfer's real Python wrappers on CPU tensors, with stand-ins for its compiled modules.

A stand-in knows only the buffers that it is handed. It follows the schedule as FA2 does, so it
drops the keys that no work item covers, and it leaves NaN wherever nothing was written.
"""

import contextlib
import functools
import importlib
import weakref
from types import SimpleNamespace

import pytest
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import attention, own_pool, transfer
from slotwise.kvcache.flashinfer_base import load_flashinfer
from slotwise.kvcache.flashinfer_private import PlanInfo
from tests.conftest import HAS_GPU
from tests.kernels.planners import PlanRequest, model_plan

MULTIPROCESSORS = 16
FP8 = torch.float8_e4m3fn
_read = torch.Tensor.tolist  # a kernel's own reads, which `Traffic` must not count as read-backs


@pytest.fixture
def flashinfer(device, monkeypatch):
    """FlashInfer itself on a GPU. On the CPU, caches use it through the stand-ins."""
    if device == "cuda":
        yield load_flashinfer()
    else:
        with StandIn().installed(monkeypatch):
            yield load_flashinfer()


@pytest.fixture
def stand_in(monkeypatch):
    """For tests that count or break what the compiled modules do. They stay on the CPU."""
    if HAS_GPU:
        pytest.skip("FlashInfer would keep the stand-in's answers for the real GPU")
    with StandIn().installed(monkeypatch) as installed:
        yield installed


class StandIn:
    def __init__(self):
        self.plans = 0
        self.freed_while_uploading = 0
        self._uploads_done = 0  # the stream is stalled: an upload runs only when it is awaited
        self._latest_upload = {}

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        load_flashinfer()
        prefill, xqa, page = (
            importlib.import_module(f"flashinfer.{name}") for name in ("prefill", "xqa", "page")
        )
        card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS, major=9, minor=0)
        empty = torch.empty
        patch = monkeypatch.setattr
        patch(attention, "runs_flashinfer", lambda device: True)
        patch(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
        patch(torch.cuda, "Event", functools.partial(_Event, self))
        patch(torch.cuda, "device", lambda device: contextlib.nullcontext())
        patch(torch.cuda, "current_stream", lambda device=None: None)
        patch(torch.cuda, "get_device_properties", lambda device=None: card)
        patch(prefill, "_gen_batch_prefill_primary_module", self._fa2_module)
        patch(prefill, "_gen_batch_prefill_independent_paged_module", lambda *args: None)
        patch(xqa, "gen_xqa_module", _xqa_module)
        patch(page, "gen_page_module", _page_module)
        own_pool._attention.cache_clear()
        try:
            yield self
        finally:
            own_pool._attention.cache_clear()
            prefill.get_batch_prefill_module.cache_clear()
            xqa._get_xqa_module_cached.cache_clear()
            page.get_page_module.cache_clear()

    def _fa2_module(self, backend, dtype, kv_dtype, out_dtype, index_dtype, head_dim, *flags):
        _, _, has_window, has_cap, *_ = flags
        assert (backend, index_dtype) == ("fa2", torch.int32)

        def paged_run(scratch, workspace, info, q, k, v, *rest):
            *csr, out, _, mask_mode, layout, window_left, _ = rest[:10]
            soft_cap, scale = rest[-5:-3]
            assert (q.dtype, k.dtype, out.dtype, q.shape[2]) == (
                dtype,
                kv_dtype,
                out_dtype,
                head_dim,
            )
            assert (window_left >= 0, soft_cap > 0) == (has_window, has_cap)
            if layout == 1:
                k, v = k.transpose(1, 2), v.transpose(1, 2)
            _fa2(out, workspace, info, q, k, v, csr, mask_mode == 1, window_left, soft_cap, scale)

        return _built(plan=self._plan, paged_run=paged_run, ragged_run=None)

    def _plan(self, scratch, workspace, staging, qo_indptr, indptr, lengths, tokens, batch, *rest):
        qo_heads, kv_heads, page_size, graph, head_dim, _, _, window_left, _, no_split, _ = rest[
            :11
        ]
        assert not transfer.capturing(workspace.device), "plan() inside a capture"
        assert qo_indptr.dtype == indptr.dtype == torch.int32
        assert (tokens, batch) == (qo_indptr[-1], len(indptr) - 1)
        self._upload_from(staging)
        request = PlanRequest(
            qo_indptr.diff().tolist(), indptr.diff().tolist(), MULTIPROCESSORS, qo_heads, kv_heads,
            head_dim, page_size, graph, window_left, no_split, *rest[11:],
        )  # fmt: skip
        info, scratch_bytes = model_plan(request, workspace)
        if scratch_bytes > scratch.nbytes:
            raise RuntimeError("Buffer overflow when allocating the float workspace")
        return info

    def _upload_from(self, staging):
        if id(staging) not in self._latest_upload:
            weakref.finalize(staging, self._freed, id(staging))
        waiting = self._latest_upload.get(id(staging), 0) > self._uploads_done
        assert not waiting, "the staging buffer was rewritten before its upload had run"
        self.plans += 1
        self._latest_upload[id(staging)] = self.plans

    def _freed(self, staging_id):
        self.freed_while_uploading += self._latest_upload.pop(staging_id) > self._uploads_done


class _Event:
    def __init__(self, stand_in, **_):
        self._stand_in, self._follows = stand_in, 0

    def record(self, stream=None):
        self._follows = self._stand_in.plans

    def query(self):
        return self._follows <= self._stand_in._uploads_done

    def synchronize(self):
        self._stand_in._uploads_done = max(self._stand_in._uploads_done, self._follows)


def _built(**functions):
    return SimpleNamespace(name="stand_in", build_and_load=lambda: SimpleNamespace(**functions))


def _xqa_module(dtype, kv_dtype, page_size, head_dim, group_size, has_window, *_):
    if page_size not in (16, 32, 64, 128):
        raise ValueError(f"Invalid page_size: {page_size}")

    def xqa_wrapper(_, sms, kv_heads, window, q_scale, no_tensor, out, rcp_scale, q, *rest):
        _, k, v, _, _, table, longest, lengths, batch, kv_scale = rest[:10]
        assert (q.dtype, k.dtype, k.shape[1:]) == (dtype, kv_dtype, (page_size, kv_heads, head_dim))
        assert q.shape == (batch, 1, kv_heads * group_size, head_dim)
        assert (window > 0, longest) == (has_window, table.shape[1] * page_size)
        kv_scale = kv_scale if kv_dtype == FP8 else 1.0
        scale = q_scale * kv_scale * head_dim**-0.5
        _xqa(out, q, k, v, table, lengths, window, scale, kv_scale)

    return _built(xqa_wrapper=xqa_wrapper)


def _page_module(*_):
    from flashinfer.trace.templates.page import append_paged_kv_cache_trace as trace

    def append(k, v, rows, positions, k_pages, v_pages, indices, indptr, last_page_len, layout):
        csr = indices, indptr, last_page_len
        trace.reference(k, v, rows, positions, (k_pages, v_pages), *csr, ("NHD", "HND")[layout])

    return _built(append_paged_kv_cache=append)


# The kernels are operators, so that a recording of a step holds each as one opaque launch.


@torch.library.custom_op("flashinfer_stand_in::fa2", mutates_args=("out",))
def _fa2(
    out: torch.Tensor,
    workspace: torch.Tensor,
    plan_info: list[int],
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    csr: list[torch.Tensor],
    causal: bool,
    window_left: int,
    soft_cap: float,
    scale: float,
) -> None:
    assert all(array.dtype == torch.int32 and array.is_contiguous() for array in csr)
    assert out.is_contiguous()
    assert (q.stride(2), q.data_ptr() % 16, q.stride(0) % 8, q.stride(1) % 8) == (1, 0, 0, 0)
    info = PlanInfo(*plan_info)

    def ints(offset, count):
        return _read(workspace[offset : offset + 4 * count].view(torch.int32))

    qo_indptr, indptr, last_page_len = _read(csr[0]), _read(csr[1]), _read(csr[3])
    page_size, kv_heads, head_dim = k_pages.shape[1:]
    group, tile = q.shape[1] // kv_heads, info.query_tile
    offsets = info.rows_offset, info.query_tiles_offset, info.chunks_offset
    items = list(zip(*(ints(offset, info.capacity) for offset in offsets), strict=True))
    if info.for_graph and info.valid_offset:
        valid = _read(workspace[info.valid_offset :][: info.capacity])
        items = [item for item, is_valid in zip(items, valid, strict=True) if is_valid]
    output_indptr = ints(info.output_indptr_offset, len(indptr))
    (chunk_tokens,) = ints(info.chunk_tokens_offset, 1)
    partials = torch.full((output_indptr[-1], kv_heads, group, head_dim), torch.nan)
    log_sums = torch.full(partials.shape[:3], torch.nan)
    grouped = q.unflatten(1, (kv_heads, group))

    for row, query_tile, chunk in items:
        pages = indptr[row + 1] - indptr[row]
        length = pages and (pages - 1) * page_size + last_page_len[row]
        queries = qo_indptr[row + 1] - qo_indptr[row]
        reach = window_left if window_left >= 0 else length
        start, end = max(length + query_tile * tile // group - queries - reach, 0), length
        chunks = 1
        if info.splits:
            start, end = (min(start + c * chunk_tokens, length) for c in (chunk, chunk + 1))
            chunks = ceil_div(min(max(length, 1), reach + tile), chunk_tokens)
        packed = torch.arange(query_tile * tile, min((query_tile + 1) * tile, queries * group))
        token, head = packed // group, packed % group
        keys = torch.arange(start, end)
        k, v = _fetch(k_pages, v_pages, csr[2][indptr[row] : indptr[row + 1]], keys)
        scores = torch.einsum("qhd,khd->qhk", grouped[qo_indptr[row] + token, :, head].float(), k)
        scores = soft_cap * torch.tanh(scores * scale / soft_cap) if soft_cap else scores * scale
        age = (length - queries + token)[:, None, None] - keys
        scores = scores.masked_fill((age > reach) | (causal & (age < 0)), -torch.inf)
        target = output_indptr[row] + token * chunks + chunk
        partials[target, :, head] = torch.einsum("qhk,khd->qhd", _weights(scores, -1), v)
        log_sums[target, :, head] = scores.logsumexp(-1)

    if not info.splits:
        out.copy_(partials.flatten(1, 2))
        return
    merge_indptr = ints(info.merge_indptr_offset, info.num_tokens + 1)
    for token in range(info.num_tokens):
        own = slice(merge_indptr[token], merge_indptr[token + 1])
        out[token] = (_weights(log_sums[own], 0)[..., None] * partials[own]).sum(0).flatten(0, 1)


@torch.library.custom_op("flashinfer_stand_in::xqa", mutates_args=("out",))
def _xqa(
    out: torch.Tensor,
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    table: torch.Tensor,
    lengths: torch.Tensor,
    window: int,
    scale: float,
    v_scale: float,
) -> None:
    assert all(array.is_contiguous() for array in (out, q, table, lengths))
    assert table.dtype == lengths.dtype == torch.int32
    for row, length in enumerate(_read(lengths.flatten())):
        assert length > 0, "XQA may give NaN for an empty row"
        keys = torch.arange(max(length - window, 0) if window else 0, length)
        k, v = _fetch(k_pages, v_pages, table[row], keys)
        grouped = q[row, 0].float().unflatten(0, (k.shape[1], -1))
        weights = (torch.einsum("hgd,khd->hgk", grouped, k) * scale).softmax(-1)
        out[row, 0] = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1) * v_scale


def _fetch(k_pages, v_pages, page_ids, keys):
    pages, offsets = page_ids[keys // k_pages.shape[1]].long(), keys % k_pages.shape[1]
    assert (pages >= 0).all()
    return k_pages[pages, offsets].float(), v_pages[pages, offsets].float()


def _weights(scores, dim):
    """A softmax that gives zeros where everything is masked, and lets NaN through."""
    return scores.softmax(dim).masked_fill((scores == -torch.inf).all(dim, keepdim=True), 0)
