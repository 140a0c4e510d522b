"""Attention on FlashInfer's FA2 kernel, which is where a token's path ends.

FA2 reads a schedule: a list of work items, each of which is one tile of a request's queries on one
chunk of its keys. FlashInfer's `plan()` computes that on the host, from lengths that it must wait
for. `Fa2Backend` has one Triton kernel write it on the device instead.

The selector calls a backend's `run`, which aligns the tensors and calls two methods here. In a
step's first layer, `_plan` writes the schedule. In every layer, `_forward` launches FlashInfer's
kernel, `paged_run`, on the step's CSR arrays.
"""

import weakref

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kernels.paging.padding import zero_padding
from slotwise.kernels.planning.schedule import (
    PlanInfo,
    Schedule,
    write_schedule,
    write_schedule_torch,
)
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import plan_layout
from slotwise.kvcache.attention.backend import (
    FlashInferBackend,
    Resources,
    Workspace,
    host_csr,
    load_flashinfer,
    window_left,
)
from slotwise.kvcache.attention.batch import AttentionMetadata, refuse_setup_in_capture
from slotwise.kvcache.attention.spec import LAYOUTS, LayerSpec, PlanParams, RunParams
from slotwise.kvcache.checks import INT32_MAX

_HEAD_DIMS = (64, 128, 256, 512)
_UNEQUAL_DIMS = 192, 128  # K and V may differ in size only like this.
# A tile's size counts queries * GQA group size.
_SMALLEST_TILE, _LARGEST_DECODE_TILE, _LARGEST_TILE = 16, 64, 128
_UNSPLIT_ROWS = 1024  # An unsplit decode schedule has room for at least this many requests.


def refusal(spec: LayerSpec) -> str | None:
    """Why FA2 cannot serve heads of this size."""
    if spec.v_head_dim is not None:
        is_built = (spec.head_dim, spec.v_dim) == _UNEQUAL_DIMS
        sizes = f"keys of {spec.head_dim} with values of {spec.v_dim}"
        return None if is_built else f"FlashInfer takes no {sizes}"
    if spec.head_dim not in _HEAD_DIMS:
        return f"FlashInfer takes head sizes {_HEAD_DIMS}, not {spec.head_dim}"
    return None


def fills_gpu(batch: AttentionMetadata, layer: PlanParams, num_sms: int) -> bool:
    """Whether a decode batch has so many query tiles that split-KV would gain nothing."""
    _, tiles = plan_layout.decode_tiles(layer, batch.num_rows, batch.max_query_len)
    return tiles > plan_layout.work_item_budget(layer, num_sms)


def schedule_in(
    workspace: torch.Tensor, info: PlanInfo, layer: PlanParams, budget: int, num_tokens: int
) -> Schedule:
    """Describe a schedule that `write_schedule` will write into `workspace`."""
    sizes = layer.group_size, layer.page_size, budget
    return Schedule(workspace, info, num_tokens, *sizes, window_left(layer), layer.causal)


class Fa2Backend(FlashInferBackend):
    """FA2, on a schedule that is written on the device from the live lengths and query counts."""

    split_kv = True

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        super().__init__(layer, resources)
        plan_layout.check_version()
        flashinfer, spec, device = load_flashinfer(), layer.spec, resources.device
        dtypes = layer.dtype, layer.kv_dtype, layer.dtype, torch.int32
        no_rope, in_fp16 = 0, False
        variant = no_rope, spec.window is not None, spec.soft_cap is not None, in_fp16
        # This is the compiled kernel alone, without the wrapper that would plan for it. Decode runs
        # on the prefill kernel too, as with FlashInfer's `use_tensor_cores=True`.
        self._module = flashinfer.prefill.get_batch_prefill_module(
            "fa2", *dtypes, spec.head_dim, spec.v_dim, *variant
        )
        self._has_pdl = flashinfer.utils.device_support_pdl(device)
        self._budget = plan_layout.work_item_budget(layer, resources.num_sms) * self.split_kv
        partials = ceil_div(self._budget * _LARGEST_TILE, layer.group_size)
        self._max_float_bytes = plan_layout.partial_bytes(layer, partials)
        self._workspaces = Workspace(device), Workspace(device)  # A step has up to two schedules.
        self._unsplit_decodes: list[tuple[int, int, Schedule]] = []  # query length, rows, schedule

    def reserve(self, batch: AttentionMetadata) -> None:
        self._schedules(batch)

    def _plan(self, batch: AttentionMetadata) -> None:
        for schedule in self._schedules(batch):
            if not schedule.is_prewritten:
                write = write_schedule.using(self._resources.kernels)
                write(batch.qo_indptr, batch.csr.arrays, schedule)

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        layer, (q, pools, sm_scale, k_scale, v_scale, _, lse) = self._layer, params
        # A lone query sees every key, so it needs no mask, as in FlashInfer's decode wrapper.
        is_masked = layer.causal and not (batch.is_decode and batch.max_query_len == 1)
        no_masks_or_alibi, no_fp8_queries = [None] * 6, [None] * 3
        no_rope, no_multi_item_scoring = [1.0, 1e4], 0
        for schedule in self._schedules(batch):
            info = schedule.info
            scratch = plan_layout.float_workspace(layer, info.s_offset, self._resources.device)
            self._module.paged_run(
                scratch, schedule.workspace, plan_layout.for_launch(info, scratch),
                q, *pools, batch.qo_indptr, *batch.csr.arrays, out, lse,
                int(is_masked), LAYOUTS.index(layer.layout), window_left(layer),
                self._has_pdl and self._allows_pdl,
                *no_masks_or_alibi, layer.spec.soft_cap or 0.0, sm_scale * k_scale,
                *no_fp8_queries, *no_rope, no_multi_item_scoring, scratch.nbytes,
            )  # fmt: skip
            del scratch  # The next launch can reuse its memory.
        if batch.qo_indptr_cpu is None and not info.split_kv:  # No merge has zeroed the padding.
            live_tokens = schedule.ints(info.total_num_rows_offset, 1)
            zero_padding.using(self._resources.kernels)(out, lse, live_tokens)
        if v_scale != 1:
            out *= v_scale

    def _schedules(self, batch: AttentionMetadata) -> list[Schedule]:
        """Where the batch's schedules lie. That depends only on sizes that the host knows."""
        if self not in batch.plans:
            is_full = batch.is_decode and fills_gpu(batch, self._layer, self._resources.num_sms)
            if is_full or (batch.is_decode and not self.split_kv):
                batch.plans[self] = [self._unsplit_decode(batch)]
            else:
                batch.plans[self] = self._lay_out(batch)
        return batch.plans[self]

    def _lay_out(self, batch: AttentionMetadata) -> list[Schedule]:
        """A step has one schedule, unless it mixes decodes with prefills and fills the GPU.

        Then the decodes get their own, so that they keep a small tile and may still be split.
        """
        group_size, longest = self._layer.group_size, batch.max_query_len
        short = max(_SMALLEST_TILE // group_size, 1)
        may_mix = longest > max(_LARGEST_DECODE_TILE // group_size, short)
        if may_mix and batch.qo_indptr_cpu is not None:
            counts = np.diff(batch.qo_indptr_cpu)
            may_mix = bool(((counts > 0) & (counts <= short)).any())
        single = self._schedule(batch, 0, longest, not may_mix or batch.num_rows <= self._budget)
        if single.info.split_kv or not may_mix:
            return [single._replace(merges_padding=batch.qo_indptr_cpu is None)]
        # The short rows' merge writes zeros for the rows between them, so the long ones go last.
        return [
            self._schedule(batch, 0, short, may_split=True, max_query_len=short),
            self._schedule(batch, 1, longest, may_split=False, min_query_len=short + 1),
        ]

    def _schedule(
        self,
        batch: AttentionMetadata,
        nth: int,
        tile_queries: int,
        may_split: bool,
        min_query_len: int = 0,
        max_query_len: int = INT32_MAX,
    ) -> Schedule:
        """The step's `nth` schedule, for the requests whose query lengths are in the range."""
        layer, rows, tokens = self._layer, batch.num_rows, batch.num_tokens
        tile = plan_layout.cta_tile_q(layer, tile_queries * layer.group_size)
        if batch.qo_indptr_cpu is None:
            tiles = plan_layout.most_qo_tiles(layer, rows, tokens, tile)
            tiles = min(tiles, rows * ceil_div(max_query_len * layer.group_size, tile))
        else:
            counts = np.diff(batch.qo_indptr_cpu)
            counts = counts[(counts >= min_query_len) & (counts <= max_query_len)]
            tiles = int(ceil_div(counts * layer.group_size, tile).sum())
            may_split &= tiles <= self._budget
        budget = self._budget if may_split else 0
        info, size = plan_layout.fa2_plan_info(
            layer, rows, tokens, tile, tiles, budget, self._max_float_bytes
        )
        schedule = schedule_in(self._workspaces[nth].at_least(size), info, layer, budget, tokens)
        return schedule._replace(min_query_len=min_query_len, max_query_len=max_query_len)

    def _unsplit_decode(self, batch: AttentionMetadata) -> Schedule:
        """With one chunk a request, a schedule suits any KV lengths, so a step needs no launch.

        It is written once for many requests, and a batch runs the first of its work items.
        """
        queries, rows = batch.max_query_len, batch.num_rows
        fitting = (each for q, most, each in self._unsplit_decodes if q == queries and rows <= most)
        if (schedule := next(fitting, None)) is None:
            most = max(power_of_two(rows), _UNSPLIT_ROWS)
            schedule = self._write_unsplit_decode(queries, most)
            self._unsplit_decodes.append((queries, most, schedule))
        _, tiles = plan_layout.decode_tiles(self._layer, rows, queries)
        info = schedule.info._replace(padded_batch_size=tiles, enable_cuda_graph=0)
        return schedule._replace(info=info, is_prewritten=True)

    def _write_unsplit_decode(self, queries: int, rows: int) -> Schedule:
        layer, device, tokens = self._layer, self._resources.device, rows * queries
        refuse_setup_in_capture(device)
        tile, tiles = plan_layout.decode_tiles(layer, rows, queries)
        info, size = plan_layout.fa2_plan_info(layer, rows, tokens, tile, tiles, budget=0)
        workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        schedule = schedule_in(workspace, info, layer, 0, tokens)
        zeros = torch.zeros(rows + 1, dtype=torch.int32, device=device)
        qo_indptr = torch.arange(rows + 1, device=device) * queries
        write_schedule_torch(qo_indptr, (zeros, zeros, zeros[1:]), schedule)
        return schedule


class UnsplitFa2Backend(Fa2Backend):
    """The fallback inside a graph. It never splits KV, so a decode step runs no kernel of ours."""

    split_kv = False


class HostFa2Backend(FlashInferBackend):
    """The fallback outside a graph: FlashInfer's own `plan()` and `run()`, on exact lengths."""

    plans_on_host = True
    kernel, split_kv = "fa2", True

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        super().__init__(layer, resources)
        # FlashInfer asks for fp32 outputs, and in 0.7.0 for as many tokens as a tile has heads.
        budget = plan_layout.work_item_budget(layer, resources.num_sms) * self.split_kv
        size = 2 * plan_layout.partial_bytes(layer, _LARGEST_TILE * budget) + 256
        self._wrapper = load_flashinfer().BatchPrefillWithPagedKVCacheWrapper(
            resources.wrapper_workspace(size), layer.layout, backend=self.kernel
        )
        self._uploaded = torch.cuda.Event()
        # torch does not know of FlashInfer's upload, and could reuse its pinned source too soon.
        weakref.finalize(self, _await_upload, self._uploaded, resources.device)

    def _plan(self, batch: AttentionMetadata) -> None:
        layer, (starts, lengths) = self._layer, batch.on_host()
        indptr, last_page_len = host_csr(lengths, layer.page_size)
        # `plan()` reuses one pinned staging buffer and copies it to the device asynchronously.
        # The last plan's copy must end before this plan overwrites the buffer.
        self._uploaded.synchronize()
        try:
            self._wrapper.plan(
                torch.from_numpy(starts.astype(np.int32)),
                indptr,
                batch.csr.paged_kv_indices,
                last_page_len,
                layer.num_qo_heads,
                layer.spec.num_kv_heads,
                layer.spec.head_dim,
                layer.page_size,
                head_dim_vo=layer.spec.v_dim,
                causal=layer.causal,
                sm_scale=1.0,
                window_left=window_left(layer),
                logits_soft_cap=layer.spec.soft_cap,
                q_data_type=layer.dtype,
                kv_data_type=layer.kv_dtype,
                # FlashInfer's KV chunks would miss the keys that lie ahead of a tile's window.
                disable_split_kv=layer.spec.window is not None and not layer.causal,
            )
        finally:
            self._uploaded.record(torch.cuda.current_stream(self._resources.device))

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        self._wrapper.run(
            params.q,
            params.pools,
            q_scale=params.sm_scale,  # It multiplies the planned 1, so layers can share a plan.
            k_scale=params.k_scale,
            v_scale=params.v_scale,
            out=out,
            lse=params.lse,
            return_lse=params.lse is not None,
            enable_pdl=None if self._allows_pdl else False,
        )


class Fa3Backend(HostFa2Backend):
    """FlashInfer's prefill kernel for Hopper, behind the same wrapper.

    Unlike FA2, it loads whole tiles, so a NaN just before a window may reach its output.
    """

    kernel, split_kv = "fa3", False


def _await_upload(uploaded: torch.cuda.Event, device: torch.device) -> None:
    # A wait would invalidate a capture, and the device was drained when the capture began.
    if not transfer.capturing(device):
        uploaded.synchronize()
