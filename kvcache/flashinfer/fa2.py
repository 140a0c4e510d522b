"""FlashInfer's decode and paged prefill wrappers, on FA2 with our schedule."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kernels.paging.padding import zero_padding
from slotwise.kernels.planning.schedule import PlanInfo, write_schedule
from slotwise.kvcache.attention import fa2, plan_layout
from slotwise.kvcache.attention.backend import host_csr, load_flashinfer
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams
from slotwise.kvcache.checks import whole_number
from slotwise.kvcache.flashinfer.base import (
    HALF_DTYPES,
    DevicePlanMixin,
    Options,
    RaggedDevicePlanMixin,
    defaults_of,
)

flashinfer = load_flashinfer()
_Decode: Any = flashinfer.BatchDecodeWithPagedKVCacheWrapper
_Prefill: Any = flashinfer.BatchPrefillWithPagedKVCacheWrapper

_KV_DTYPES = (*HALF_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2)
_CSR_BUFFERS = "_paged_kv_indptr_buf", "_paged_kv_indices_buf", "_paged_kv_last_page_len_buf"
_SUPPORTED_BY_BOTH = {
    "num_qo_heads", "num_kv_heads", "page_size", "window_left", "logits_soft_cap", "sm_scale",
    "q_data_type", "kv_data_type", "o_data_type", "rope_scale", "rope_theta",
    "fixed_split_size", "disable_split_kv",
}  # fmt: skip
# `forward` and `fast_decode_plan` overwrite these, and each of FlashInfer's plans sets them again.
_OPTION_FIELDS = (
    "_causal", "_pos_encoding_mode", "_use_fp16_qk_reduction", "_window_left", "_logits_soft_cap",
    "_sm_scale", "_rope_scale", "_rope_theta", "_q_len_per_req",
)  # fmt: skip


class _Fa2PlanMixin(DevicePlanMixin):
    _kv_layout: str
    _qo_indptr_buf: torch.Tensor
    reset_workspace_buffer: Any

    _just_written = False

    def _fa2_layer(
        self, options: Options, head_dim: int, v_head_dim: int | None, causal: bool
    ) -> PlanParams | None:
        dtype_of = flashinfer.utils.canonicalize_torch_dtype
        dtype = dtype_of(options["q_data_type"] or options.get("data_type"))
        kv_dtype = dtype_of(options["kv_data_type"] or options.get("data_type") or dtype)
        window = whole_number("window_left", options["window_left"], -1) + 1
        spec = LayerSpec(options["num_kv_heads"], head_dim, window or None, v_head_dim=v_head_dim)
        heads = whole_number("num_qo_heads", options["num_qo_heads"], 1)
        page_size = whole_number("page_size", options["page_size"], 1)
        is_ours = (
            {dtype, dtype_of(options["o_data_type"] or dtype)} <= set(HALF_DTYPES)
            and kv_dtype in _KV_DTYPES
            and options["fixed_split_size"] in (None, -1)
            and not fa2.refusal(spec)
        )
        layer = PlanParams(spec, heads, page_size, dtype, kv_dtype, self._kv_layout, bool(causal))
        return layer if is_ours else None

    def _kernel_fields(self, layer: PlanParams) -> Options:
        return {"_backend": "fa2", "_requested_backend": "fa2"}

    def _dummy_arguments(self, options: Options, layer: PlanParams) -> Options:
        queries = options.get("q_len_per_req", 1)
        indptr, last_page_len = host_csr(np.array([queries]), layer.page_size)
        arrays = torch.tensor([0, 1]).to(indptr), indptr, indptr.new_zeros(queries), last_page_len
        return options | dict(zip(self._ARRAYS, arrays[-len(self._ARRAYS) :], strict=True))

    def _record_plan(self, options: Options) -> None:
        fields, info = vars(self), PlanInfo._make(map(int, self._plan_info))
        self._option_fields = {name: fields[name] for name in _OPTION_FIELDS if name in fields}
        self._budget = plan_layout.work_item_budget(self._layer, self._num_sms)
        self._may_split = not options["disable_split_kv"]
        if not info.block_valid_mask_offset:  # 0.7.0 makes no room for it in an unsplit plan.
            info = info._replace(block_valid_mask_offset=info.total_num_rows_offset + 16)
        self._info = info  # Outside graph mode, each plan lays out its own.

    def _has_room_for_graph(self) -> bool:
        """Whether a graph's layout still fits the workspaces, which callers may swap."""
        info = self._info
        partial_bytes = info.s_offset + info.s_offset // self._layer.spec.v_dim
        return not self._use_cuda_graph or (
            info.block_valid_mask_offset + info.padded_batch_size
            <= self._int_workspace_buffer.nbytes
            and partial_bytes <= self._float_workspace_buffer.nbytes
        )

    def _lay_out(self, num_tokens: int, tile: int, tiles: int, fewest_tiles: int) -> None:
        """Lay out a plan outside graph mode. Like FlashInfer, split KV only if the GPU has room."""
        splits = self._may_split and 0 < fewest_tiles <= self._budget
        sizes = self._layer, len(self._buffers()[-1]), num_tokens, tile, tiles
        limits = self._budget if splits else 0, self._float_workspace_buffer.nbytes
        self._info, size = plan_layout.fa2_plan_info(*sizes, *limits)
        if size > self._int_workspace_buffer.nbytes:
            larger = torch.empty(power_of_two(size), dtype=torch.uint8, device=self.device)
            self.reset_workspace_buffer(self._float_workspace_buffer, larger)

    def _write_schedule(self, num_tokens: int) -> None:
        workspace = self._int_workspace_buffer.view(torch.uint8)
        self._schedule = fa2.schedule_in(
            workspace, self._info, self._layer, self._budget, num_tokens
        )
        indptr, indices, last_page_len = self._buffers()[-3:]
        write_schedule(self._qo_indptr_buf, (indptr, indices, last_page_len), self._schedule)
        self._own_plan_info = plan_layout.for_launch(self._info, self._float_workspace_buffer)
        self._plan_info, self._just_written = self._own_plan_info, True

    def _safe_pdl(self, kwargs: Options) -> Options:
        """With PDL, the first run would read its schedule while our kernel still writes it."""
        just_written, self._just_written = self._just_written, False
        return kwargs | {"enable_pdl": False} if just_written else kwargs


class BatchDecodeWithPagedKVCacheWrapper(_Fa2PlanMixin, _Decode):
    """FlashInfer's class of this name. Given device tensors, `plan` never waits for the device."""

    _DEFAULTS = defaults_of(_Decode._plan_impl)
    _POSITIONAL = *list(_DEFAULTS)[:7], *flashinfer.decode._BATCH_DECODE_PLAN_LEGACY_POS_ARGS
    _ARRAYS, _BUFFERS = _POSITIONAL[:3], _CSR_BUFFERS
    _SUPPORTED = _SUPPORTED_BY_BOTH | {"head_dim", "data_type", "q_len_per_req", "is_causal"}
    _IGNORED: ClassVar = {"non_blocking", "seq_lens", "block_tables"}

    @functools.wraps(_Decode.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._user_tensor_cores = self.use_tensor_cores
        if self._use_cuda_graph and not hasattr(self, "_qo_indptr_buf"):
            self._qo_indptr_buf = self._count_to(self._fixed_batch_size + 1)

    @functools.wraps(_Decode.plan)
    def plan(self, *args: Any, **kwargs: Any) -> None:
        self._plan(super().plan, args, kwargs)

    @functools.wraps(_Decode.run)
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return super().run(*args, **self._safe_pdl(kwargs))

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)

    def _layer_of(self, options: Options) -> PlanParams | None:
        needs_tensor_cores = (
            whole_number("q_len_per_req", options["q_len_per_req"], 1) > 1
            or options["disable_split_kv"]
            or options["fixed_split_size"] is not None
        )
        if needs_tensor_cores and not self._user_tensor_cores:
            return None  # FlashInfer refuses it.
        return self._fa2_layer(options, options["head_dim"], None, causal=True)

    def _kernel_fields(self, layer: PlanParams) -> Options:
        # The CUDA-core kernel has a schedule of another kind.
        return super()._kernel_fields(layer) | {"_use_tensor_cores": True}

    def _record_plan(self, options: Options) -> None:
        super()._record_plan(options)
        self._queries, self._qo_indptr = options["q_len_per_req"], self._count_to(0)

    def _can_replace_plan(self) -> bool:
        return self._has_room_for_graph()

    def _plan_on_device(self) -> None:
        self.__dict__.update(self._option_fields)
        self._batch_size = rows = len(self._paged_kv_last_page_len_buf)
        if not self._use_cuda_graph:
            if len(self._qo_indptr) <= rows:
                self._qo_indptr = self._count_to(power_of_two(rows + 1)) * self._queries
            self._qo_indptr_buf = self._qo_indptr[: rows + 1]
            tile, tiles = plan_layout.decode_tiles(self._layer, rows, self._queries)
            self._lay_out(rows * self._queries, tile, tiles, tiles)
        self._write_schedule(rows * self._queries)

    def _count_to(self, end: int) -> torch.Tensor:
        return torch.arange(end, dtype=torch.int32, device=self.device)


class BatchPrefillWithPagedKVCacheWrapper(_Fa2PlanMixin, RaggedDevicePlanMixin, _Prefill):
    """FlashInfer's class of this name. Given device tensors, `plan` never waits for the device.

    Q may then have more rows than `qo_indptr` counts. They get zeros, and a log-sum-exp of -inf.
    If `uniform_q_len` is exceeded so far that the work items do not fit, the whole output is zeros.
    """

    _DEFAULTS = defaults_of(_Prefill.plan)
    _POSITIONAL = tuple(_DEFAULTS)
    _ARRAYS, _BUFFERS = _POSITIONAL[:4], ("_qo_indptr_buf", *_CSR_BUFFERS)
    _SUPPORTED = _SUPPORTED_BY_BOTH | {"head_dim_qk", "head_dim_vo", "causal", "uniform_q_len"}
    _IGNORED: ClassVar = {
        "non_blocking", "seq_lens", "block_tables", "max_token_per_sequence", "max_sequence_kv",
    }  # fmt: skip

    @functools.wraps(_Prefill.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @functools.wraps(_Prefill.plan)
    def plan(self, *args: Any, **kwargs: Any) -> None:
        self._plan(super().plan, args, kwargs)

    @functools.wraps(_Prefill.run)
    def run(self, q: torch.Tensor, paged_kv_cache: Any, *args: Any, **kwargs: Any) -> Any:
        on_device = self.planned_on_device
        if on_device and self._use_cuda_graph and len(q) > self._capacity:
            raise ValueError(
                f"q.shape[0] ({len(q)}) does not match qo_indptr[-1], which cannot exceed the "
                f"number of rows set during initialization ({self._capacity})."
            )
        is_joint = isinstance(paged_kv_cache, torch.Tensor)
        self._before_run(q, paged_kv_cache if is_joint else paged_kv_cache[0])
        if on_device:
            self._qo_indptr_last = len(q)  # FlashInfer compares the two.
        result = super().run(q, paged_kv_cache, *args, **self._safe_pdl(kwargs))

        out, lse = result if isinstance(result, tuple) else (result, kwargs.get("lse"))
        # An output that FlashInfer makes starts as zeros.
        if on_device and (lse is not None or kwargs.get("out") is not None):
            by_token = lse.T if lse is not None and kwargs.get("lse_layout") == "HN" else lse
            zero_padding(out, by_token, self._schedule.ints(self._info.total_num_rows_offset, 1))
        return result

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)

    def _layer_of(self, options: Options) -> PlanParams | None:
        if self._use_cuda_graph and self._custom_mask_buf is not None:
            return None  # FlashInfer then applies it, even if the plan has no mask.
        sizes = options["head_dim_qk"], options["head_dim_vo"]
        return self._fa2_layer(options, *sizes, options["causal"])

    def _record_plan(self, options: Options) -> None:
        super()._record_plan(options)
        self._capacity = self._info.total_num_rows

    def _can_replace_plan(self) -> bool:
        return super()._can_replace_plan() and self._has_room_for_graph()

    def _plan_on_device(self) -> None:
        self.__dict__.update(self._option_fields)
        self._batch_size = len(self._paged_kv_last_page_len_buf)
        super()._plan_on_device()

    def _write(self, num_tokens: int) -> None:
        if not self._use_cuda_graph:
            layer, rows = self._layer, self._batch_size
            tile = plan_layout.cta_tile_q(layer, num_tokens * layer.group_size // rows)
            tiles = plan_layout.most_qo_tiles(layer, rows, num_tokens, tile)
            self._lay_out(num_tokens, tile, tiles, ceil_div(num_tokens * layer.group_size, tile))
        self._write_schedule(num_tokens)
