"""FlashInfer's MLA wrapper, with our work list."""

import functools
from typing import Any, ClassVar

import torch

from slotwise.kernels.paging.append import FP8
from slotwise.kernels.planning.work_list import BLOCK_HEADS, WorkList, write_work_list
from slotwise.kvcache.attention import mla
from slotwise.kvcache.attention.backend import Resources, load_flashinfer
from slotwise.kvcache.attention.plan_layout import MLA_WORK_ITEMS, mla_cluster_size, mla_plan_info
from slotwise.kvcache.attention.self_test import failure
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams
from slotwise.kvcache.checks import whole_number
from slotwise.kvcache.flashinfer.base import (
    HALF_DTYPES,
    Arrays,
    Options,
    RaggedDevicePlanMixin,
    defaults_of,
)

flashinfer = load_flashinfer()
_Mla: Any = flashinfer.mla.BatchMLAPagedAttentionWrapper
_Metadata: Any = flashinfer.mla.MLAPlanMetadata

_DENSE = "cum_seq_lens_q", "block_tables", "seq_lens", "max_q_len"


@functools.cache
def _runs_on_fa3(layer: PlanParams, device: torch.device) -> bool:
    if not mla.takes_fa3(layer, device):
        return False
    with torch.cuda.device(device):
        return not failure(mla.Fa3MlaBackend, layer, Resources(device, "triton"))


class BatchMLAPagedAttentionWrapper(RaggedDevicePlanMixin, _Mla):
    """FlashInfer's class of this name. Given device tensors, `plan` never waits for the device.

    Q may then have more rows than `qo_indptr` counts, and their outputs are zeros.
    """

    _DEFAULTS = defaults_of(_Mla.plan)
    _POSITIONAL = tuple(_DEFAULTS)[: list(_DEFAULTS).index("metadata")]
    _ARRAYS = _POSITIONAL[:4]
    _BUFFERS = tuple(f"_{name}_buf" for name in _ARRAYS)
    _SUPPORTED: ClassVar = {
        "metadata", "num_heads", "head_dim_ckv", "head_dim_kpe", "page_size", "causal", "sm_scale",
        "q_data_type", "kv_data_type", "output_dtype", "query_layout", "kv_cache_layout",
        "lse_mode", "scale_mode", "enable_pdl",
    }  # fmt: skip

    @functools.wraps(_Mla.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @functools.wraps(_Mla.plan)
    def plan(self, *args: Any, **kwargs: Any) -> None:
        self._plan(super().plan, args, kwargs)

    @functools.wraps(_Mla.run)
    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("q_nope", "q_pe", "ckv_cache"), args, strict=False)) | kwargs
        q = _first_tensor(given.get("query"), given.get("q_nope"))
        pool = _first_tensor(given.get("kv_cache"), given.get("ckv_cache"))
        if q is not None and pool is not None:  # Otherwise FlashInfer raises.
            self._before_run(q, pool)
        return super().run(*args, **kwargs)

    def _pop_arrays(self, options: Options) -> Arrays:
        """The arrays come one by one or as `metadata`, and the form decides some defaults."""
        arrays, metadata = super()._pop_arrays(options), options["metadata"]
        dense = [options.pop(name) for name in _DENSE]
        options["metadata"] = metadata is not None
        if isinstance(metadata, _Metadata) and all(each is None for each in (*arrays, *dense)):
            arrays = [getattr(metadata, name) for name in self._ARRAYS]
            dense = [getattr(metadata, name) for name in _DENSE]
        elif metadata is not None:
            return [None]
        return arrays if all(each is None for each in dense) else [None]

    def _accepts_arrays(self, arrays: Arrays) -> bool:
        return super()._accepts_arrays(arrays) and all(array.is_contiguous() for array in arrays)

    def _layer_of(self, options: Options) -> PlanParams | None:
        latent, rotary = options["head_dim_ckv"], options["head_dim_kpe"]
        heads = whole_number("num_heads", options["num_heads"], 1, mla.MAX_HEADS)
        page_size = whole_number("page_size", options["page_size"], 1)
        dtype, kv_dtype = options["q_data_type"], options["kv_data_type"]
        # On other cards, FlashInfer has other kernels for FP8.
        is_fp8 = kv_dtype == FP8 and torch.cuda.get_device_capability(self.device)[0] == 9
        is_ours = (
            latent in mla.LATENT_DIMS
            and rotary in (0, mla.ROTARY_DIM)
            and dtype in HALF_DTYPES
            and (kv_dtype == dtype or is_fp8)
            and options["output_dtype"] in (None, dtype)
            and options["scale_mode"] in ("default", "kv-per-tensor")
            and not options.get("enable_pdl")
        )
        spec = LayerSpec(1, latent + rotary, v_head_dim=latent, latent=True)
        layer = PlanParams(spec, heads, page_size, dtype, kv_dtype, "NHD", bool(options["causal"]))
        return layer if is_ours else None

    def _kernel_fields(self, layer: PlanParams) -> Options:
        is_fa3 = self._user_backend == "auto" and _runs_on_fa3(layer, self.device)
        named = vars(_Mla(self._float_workspace_buffer, backend="fa3" if is_fa3 else "fa2"))
        return {name: named[name] for name in ("_backend", "_backend_type") if name in named}

    def _dummy_arguments(self, options: Options, layer: PlanParams) -> Options:
        values = [0, 1], [0, 1], [0], [1]
        arrays = [torch.tensor(each, dtype=torch.int32, device="cpu") for each in values]
        if options["metadata"]:
            return options | {"metadata": _Metadata.csr(*arrays)}
        return options | {"metadata": None} | dict(zip(self._ARRAYS, arrays, strict=True))

    def _record_plan(self, options: Options) -> None:
        if self._use_cuda_graph and not self._capacity:  # A graph has fixed its clusters.
            self._capacity = int(self._qo_indptr_buf[-1])

    def _can_replace_plan(self) -> bool:
        if self._captured_unbounded:  # FlashInfer's clusters may not hold a whole query.
            heads, rows = self._layer.num_qo_heads, len(self._kv_len_arr_buf)
            if self._capacity * heads // rows <= BLOCK_HEADS < heads:
                return False
        return super()._can_replace_plan()

    def _store_arrays(self, arrays: Arrays) -> None:
        if not self._use_cuda_graph:  # FlashInfer lets callers reuse these three after `plan`.
            qo_indptr, kv_indptr, indices, lengths = arrays
            copies = torch.cat([qo_indptr, kv_indptr, lengths]).split(len(qo_indptr))
            arrays = *copies[:2], indices, copies[2]
        super()._store_arrays(arrays)

    def _write(self, num_tokens: int) -> None:
        layer, backend, rows = self._layer, self._planned_backend, len(self._kv_len_arr_buf)
        planned_tokens = self._capacity if self._use_cuda_graph else num_tokens
        clusters = mla_cluster_size(layer.num_qo_heads, rows, planned_tokens), self._num_sms
        info, size = mla_plan_info(layer, rows, planned_tokens, *clusters, MLA_WORK_ITEMS)
        if num_tokens != planned_tokens:  # A graph captured at the capacity keeps its own list.
            info, size = mla_plan_info(layer, rows, num_tokens, *clusters, start=size)
        workspace = backend._int_workspace_buffer.view(torch.uint8)
        if size > len(workspace):
            raise ValueError(f"the MLA work list of {num_tokens:,} queries needs {size:,} bytes")
        work = WorkList(workspace, info, num_tokens, layer.num_qo_heads, layer.causal)
        write_work_list(self._qo_indptr_buf, self._kv_indptr_buf, self._kv_len_arr_buf, work)
        backend._plan_info = self._plan_info = self._own_plan_info = list(info)
        backend._kv_indices_buf = self._kv_indices_buf
        # FlashInfer's `run` checks Q and the pool against these. Page ids cannot be known.
        backend._planned_query_shape = num_tokens, layer.num_qo_heads
        backend._planned_kv_page_range = 0, 0


def _first_tensor(*values: Any) -> torch.Tensor | None:
    """FlashInfer takes queries and pools whole, as a pair of parts, or as both."""
    for value in values:
        found = _first_tensor(*value) if isinstance(value, tuple) else value
        if isinstance(found, torch.Tensor):
            return found
    return None
