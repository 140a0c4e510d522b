"""FlashInfer's FA2 kernel, with its schedule written on the device or by FlashInfer's `plan()`."""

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
from slotwise.kvcache.attention.backend import (
    Backend,
    Resources,
    Workspace,
    host_csr,
    load_flashinfer,
    window_left,
)
from slotwise.kvcache.attention.batch import Batch, refuse_setup_in_capture
from slotwise.kvcache.attention.plan_layout import (
    Fa2Kernel,
    cta_tile_q,
    fa2_plan_info,
    most_qo_tiles,
    partial_bytes,
)
from slotwise.kvcache.attention.pools import Pools
from slotwise.kvcache.attention.spec import Layer, LayerSpec, Scales
from slotwise.kvcache.checks import INT32_MAX

_HEAD_DIMS = (64, 128, 256, 512)
_UNEQUAL_DIMS = 192, 128  # of K and V
# These count queries times the heads of a GQA group.
_SMALLEST_TILE, _LARGEST_DECODE_TILE, _LARGEST_TILE = 16, 64, 128
_UNSPLIT_ROWS = 1024  # that an unsplit decode schedule has room for, at least


def refusal(spec: LayerSpec) -> str | None:
    """Why FA2 cannot serve heads of this size."""
    if spec.v_head_dim is not None:
        is_built = (spec.head_dim, spec.v_dim) == _UNEQUAL_DIMS
        sizes = f"keys of {spec.head_dim} with values of {spec.v_dim}"
        return None if is_built else f"FlashInfer takes no {sizes}"
    if spec.head_dim not in _HEAD_DIMS:
        return f"FlashInfer takes head sizes {_HEAD_DIMS}, not {spec.head_dim}"
    return None


def fills_gpu(batch: Batch, layer: Layer, resources: Resources) -> bool:
    """Whether a decode batch leaves the GPU no room to work on several chunks of one row."""
    packed = batch.max_query_len * layer.group_size
    return batch.num_rows * ceil_div(packed, cta_tile_q(layer, packed)) > resources.budget(layer)


def schedule_in(
    workspace: torch.Tensor, info: PlanInfo, layer: Layer, budget: int, num_tokens: int
) -> Schedule:
    sizes = layer.group_size, layer.page_size, budget
    return Schedule(workspace, info, num_tokens, *sizes, window_left(layer), layer.causal)


class DevicePlanned(Backend):
    """One launch a step writes the schedule for the live lengths and query counts.

    A mixed step that fills the GPU gets two schedules, so that its decoding rows keep a small tile
    and may still be split. A decode step that fills it needs no launch: each row is one chunk.
    """

    splits = True

    def __init__(self, layer: Layer, resources: Resources) -> None:
        super().__init__(layer, resources)
        self._budget = resources.budget(layer) if self.splits else 0
        partials = ceil_div(self._budget * _LARGEST_TILE, layer.group_size)
        self._most_scratch = partial_bytes(layer, partials)
        self._kernel = Fa2Kernel(layer, resources.device)
        self._workspaces = Workspace(resources.device), Workspace(resources.device)
        self._unsplit_decodes: list[tuple[int, int, Schedule]] = []  # by queries a row, and rows

    def reserve(self, batch: Batch) -> None:
        self._schedules(batch)

    def _prepare(self, batch: Batch) -> None:
        for schedule in self._schedules(batch):
            if schedule.info.enable_cuda_graph:  # the others hold for any lengths
                write = write_schedule.using(self._resources.kernels)
                write(batch.qo_indptr, batch.metadata.arrays, schedule)

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        softmax_scale = scales.softmax * scales.k
        for schedule in self._schedules(batch):
            self._kernel.run(schedule, batch, q, pools, softmax_scale, out, lse, self._enable_pdl)
        if batch.qo_indptr_cpu is None and not schedule.info.split_kv:
            live_tokens = schedule.ints(schedule.info.total_num_rows_offset, 1)
            zero_padding.using(self._resources.kernels)(out, lse, live_tokens)
        if scales.v != 1:
            out *= scales.v

    def _schedules(self, batch: Batch) -> list[Schedule]:
        if self not in batch.plans:
            batch.plans[self] = self._lay_out(batch)
        return batch.plans[self]

    def _lay_out(self, batch: Batch) -> list[Schedule]:
        if batch.is_decode and (fills_gpu(batch, self._layer, self._resources) or not self.splits):
            return [self._unsplit_decode(batch)]
        group_size, longest = self._layer.group_size, batch.max_query_len
        short = max(_SMALLEST_TILE // group_size, 1)
        may_mix = longest > max(_LARGEST_DECODE_TILE // group_size, short)
        if may_mix and batch.qo_indptr_cpu is not None:
            counts = np.diff(batch.qo_indptr_cpu)
            may_mix = bool(((counts > 0) & (counts <= short)).any())
        whole = self._schedule(batch, 0, longest, not may_mix or batch.num_rows <= self._budget)
        if whole.info.split_kv or not may_mix:
            return [whole._replace(merges_padding=batch.qo_indptr_cpu is None)]
        # The short rows' merge writes zeros for the rows between them, so the long ones go last.
        return [
            self._schedule(batch, 0, short, may_split=True, max_query_len=short),
            self._schedule(batch, 1, longest, may_split=False, min_query_len=short + 1),
        ]

    def _schedule(
        self,
        batch: Batch,
        nth: int,
        tile_queries: int,
        may_split: bool,
        min_query_len: int = 0,
        max_query_len: int = INT32_MAX,
    ) -> Schedule:
        """For the rows whose numbers of queries are in this range, in a tile for so many."""
        layer, rows, tokens = self._layer, batch.num_rows, batch.num_tokens
        tile = cta_tile_q(layer, tile_queries * layer.group_size)
        if batch.qo_indptr_cpu is None:
            tiles = most_qo_tiles(layer, rows, tokens, tile)
            tiles = min(tiles, rows * ceil_div(max_query_len * layer.group_size, tile))
        else:
            counts = np.diff(batch.qo_indptr_cpu)
            counts = counts[(counts >= min_query_len) & (counts <= max_query_len)]
            tiles = int(ceil_div(counts * layer.group_size, tile).sum())
            may_split &= tiles <= self._budget
        budget = self._budget if may_split else 0
        info, size, scratch_size = fa2_plan_info(layer, rows, tokens, tile, tiles, budget)
        if scratch_size > self._most_scratch:  # so many tokens fill the GPU
            info, size, _ = fa2_plan_info(layer, rows, tokens, tile, tiles, budget=0)
        schedule = schedule_in(self._workspaces[nth].at_least(size), info, layer, budget, tokens)
        return schedule._replace(min_query_len=min_query_len, max_query_len=max_query_len)

    def _unsplit_decode(self, batch: Batch) -> Schedule:
        """The start of a schedule for more rows, which is written once and never changes."""
        queries, rows = batch.max_query_len, batch.num_rows
        fitting = (each for q, most, each in self._unsplit_decodes if q == queries and rows <= most)
        if (schedule := next(fitting, None)) is None:
            most = max(power_of_two(rows), _UNSPLIT_ROWS)
            schedule = self._write_unsplit_decode(queries, most)
            self._unsplit_decodes.append((queries, most, schedule))
        tiles = rows * ceil_div(queries * self._layer.group_size, schedule.info.cta_tile_q)
        info = schedule.info._replace(padded_batch_size=tiles, enable_cuda_graph=0)
        return schedule._replace(info=info)

    def _write_unsplit_decode(self, queries: int, rows: int) -> Schedule:
        layer, device, packed = (
            self._layer,
            self._resources.device,
            queries * self._layer.group_size,
        )
        refuse_setup_in_capture(device)
        tile, tokens = cta_tile_q(layer, packed), rows * queries
        info, size, _ = fa2_plan_info(layer, rows, tokens, tile, rows * ceil_div(packed, tile), 0)
        workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        schedule = schedule_in(workspace, info, layer, 0, tokens)
        zeros = torch.zeros(rows + 1, dtype=torch.int32, device=device)
        qo_indptr = torch.arange(rows + 1, device=device) * queries
        write_schedule_torch(qo_indptr, (zeros, zeros, zeros[1:]), schedule)
        return schedule


class Unsplit(DevicePlanned):
    """Each row is one chunk. Decode steps then need no kernel of ours."""

    splits = False


class HostPlanned(Backend):
    """Planned at every step from exact lengths, through FlashInfer's public calls alone."""

    plans_on_host = True
    kernel, splits = "fa2", True

    def __init__(self, layer: Layer, resources: Resources) -> None:
        super().__init__(layer, resources)
        # FlashInfer asks for fp32 outputs, and in 0.7.0 for as many tokens as a tile has heads.
        partials = _LARGEST_TILE * resources.budget(layer) if self.splits else 0
        self._wrapper = load_flashinfer().BatchPrefillWithPagedKVCacheWrapper(
            resources.scratch(2 * partial_bytes(layer, partials) + 256),
            layer.layout,
            backend=self.kernel,
        )
        self._uploaded = torch.cuda.Event()
        # torch does not know of FlashInfer's upload, and would hand its source to a new owner.
        weakref.finalize(self, _await_upload, self._uploaded, resources.device)

    def _prepare(self, batch: Batch) -> None:
        layer, (starts, lengths) = self._layer, batch.on_host()
        indptr, last_page_len = host_csr(lengths, layer.page_size)
        # `plan()` fills one pinned buffer and queues a copy of it, so the last must have run.
        self._uploaded.synchronize()
        try:
            self._wrapper.plan(
                torch.from_numpy(starts.astype(np.int32)),
                indptr,
                batch.metadata.paged_kv_indices,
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
                # Its chunks would miss the keys that lie ahead of a tile's window.
                disable_split_kv=layer.spec.window is not None and not layer.causal,
            )
        finally:
            self._uploaded.record(torch.cuda.current_stream(self._resources.device))

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        self._wrapper.run(
            q,
            pools,
            q_scale=scales.softmax,  # multiplies the planned 1, so layers can share a plan
            k_scale=scales.k,
            v_scale=scales.v,
            out=out,
            lse=lse,
            return_lse=lse is not None,
            enable_pdl=self._enable_pdl,
        )


class Fa3(HostPlanned):
    """Hopper's kernel, behind the same wrapper."""

    kernel, splits = "fa3", False


def _await_upload(uploaded: torch.cuda.Event, device: torch.device) -> None:
    # Waiting would spoil a capture, and the device was drained when that began.
    if not transfer.capturing(device):
        uploaded.synchronize()
