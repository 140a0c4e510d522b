"""FlashInfer's FA2 kernel, and the ways of giving it a schedule."""

import weakref
from typing import Any

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.schedule import write_schedule, write_schedule_torch
from slotwise.kvcache import transfer
from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.flashinfer_base import Layer, Plan, Resources, load_flashinfer
from slotwise.kvcache.flashinfer_private import check_version, schedule_of


def worth_splitting(rows: int, layer: Layer, resources: Resources) -> bool:
    """Whether a decode batch leaves the GPU room to work on several chunks of one row."""
    return rows * ceil_div(layer.group_size, 64) <= resources.budget(layer)


class _Fa2Plan(Plan):
    _wrapper: Any

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        super().__init__(layer, resources, batch)
        # A split plan has at most 128 query rows for each work item of the budget, and keeps a
        # partial output and a sum for each, in fp32. Plans that split nothing need none of it.
        partials = 128 * resources.budget(layer) * layer.qo_heads * (layer.head_dim + 1)
        self._scratch = resources.scratch("fa2", 4 * partials + 256)
        self._uploaded = torch.cuda.Event()
        # torch does not know of FlashInfer's upload, and would hand its source to a new owner.
        weakref.finalize(self, _await_upload, self._uploaded, resources.device)

    def _plan(self, *arrays: torch.Tensor, **options: Any) -> None:
        """`plan()` fills one pinned buffer and queues a copy of it, so the last must have run."""
        layer = self._layer
        self._uploaded.synchronize()
        self._wrapper.plan(
            *arrays,
            layer.qo_heads,
            layer.kv_heads,
            layer.head_dim,
            layer.page_size,
            sm_scale=1.0,
            window_left=layer.window_left,
            logits_soft_cap=layer.soft_cap,
            q_data_type=layer.dtype,
            kv_data_type=layer.kv_dtype,
            **options,
        )
        self._uploaded.record(torch.cuda.current_stream(self._resources.device))

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: tuple[torch.Tensor, torch.Tensor],
        options: AttentionOptions,
        enable_pdl: bool | None,
    ) -> torch.Tensor:
        return self._wrapper.run(
            q,
            pools,
            q_scale=options.scale,  # multiplies the planned 1, so layers can share a plan
            k_scale=options.k_scale,
            v_scale=options.v_scale,
            out=q.new_empty(q.shape),
            enable_pdl=enable_pdl,
        )


class PrefillPlan(_Fa2Plan):
    """Planned at every step, from the host's exact lengths. Page ids stay on the device."""

    name = "flashinfer-prefill"

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        super().__init__(layer, resources, batch)
        self._wrapper = load_flashinfer().BatchPrefillWithPagedKVCacheWrapper(
            self._scratch, layer.layout, backend="fa2"
        )

    def prepare(self, batch: Batch) -> None:
        lengths = batch.lengths_cpu
        if not batch.exact:
            (lengths,) = transfer.read_back(batch.metadata.lengths())
        indptr, last_page_len = host_csr(lengths, self._layer.page_size)
        qo_indptr = torch.from_numpy(batch.qo_indptr_cpu.astype(np.int32))
        self._plan(qo_indptr, indptr, batch.metadata.paged_kv_indices, last_page_len, causal=True)


class EachStepPlan(PrefillPlan):
    """Decode as a prefill of one token a row, which is all that FlashInfer promises."""

    name = "flashinfer-each"


class _DecodePlan(_Fa2Plan):
    """Runs straight from the cache's CSR buffers, whatever they hold by then."""

    holds_buffers = True

    def __init__(self, layer: Layer, resources: Resources, batch: Batch, splits: bool) -> None:
        super().__init__(layer, resources, batch)
        self._csr = indptr, indices, last_page_len = batch.metadata.arrays
        self._wrapper = load_flashinfer().BatchDecodeWithPagedKVCacheWrapper(
            self._scratch,
            layer.layout,
            use_cuda_graph=splits,  # fixes the grid and the schedule's addresses across plans
            use_tensor_cores=True,  # the CUDA-core kernel does not clamp chunks to live lengths
            paged_kv_indptr_buffer=indptr,
            paged_kv_indices_buffer=indices,
            paged_kv_last_page_len_buffer=last_page_len,
            backend="fa2",
        )
        # Swap the wrapper's 8 MiB of schedule, and as much pinned, for what this size can need.
        items = resources.budget(layer) + len(last_page_len) * (ceil_div(layer.group_size, 16) + 1)
        workspace = torch.zeros(24 * items + 256, dtype=torch.uint8, device=resources.device)
        self._wrapper.reset_workspace_buffer(self._scratch, workspace)

    def _plan_for(self, lengths: np.ndarray) -> None:
        """Plan for made-up lengths. `plan()` copies them over the live ones, so put those back."""
        indptr, indices, last_page_len = self._csr
        live = indptr.clone(), last_page_len.clone()
        planned_indptr, planned_last_page_len = host_csr(lengths, self._layer.page_size)
        try:
            self._plan(planned_indptr, indices[:0], planned_last_page_len)
        finally:
            indptr.copy_(live[0])
            last_page_len.copy_(live[1])


class UnsplitPlan(_DecodePlan):
    """One work item a row, which holds for any lengths. The best plan once rows fill the GPU."""

    name = "flashinfer-unsplit"

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        # Graph mode would pad the grid, and FlashInfer 0.7.0 masks the padding only when it splits.
        super().__init__(layer, resources, batch, splits=False)
        self._plan(*self._csr, disable_split_kv=True)

    def prepare(self, batch: Batch) -> None:
        pass


class DevicePlan(_DecodePlan):
    """One launch a step writes the schedule that `plan()` would write for the live lengths."""

    name = "flashinfer-device"

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        check_version(load_flashinfer().__version__)
        super().__init__(layer, resources, batch, splits=True)
        self._plan_for(np.ones_like(batch.lengths_cpu))  # for the layout, which lengths do not move
        self._schedule = schedule_of(
            self._wrapper,
            budget=resources.budget(layer),
            group_size=layer.group_size,
            page_size=layer.page_size,
            window_left=layer.window_left,
        )
        self._write = write_schedule if resources.kernels == "triton" else write_schedule_torch

    def prepare(self, batch: Batch) -> None:
        if self._schedule is not None:
            self._write(self._csr[0], self._schedule)


class BoundedPlan(_DecodePlan):
    """Planned once, a little past each row's length, and again when a row is about to outgrow it.

    FA2 clamps chunks to the live lengths, but ignores keys past the planned chunks without a word.
    """

    name = "flashinfer-once"

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        super().__init__(layer, resources, batch, splits=True)
        self._planned = np.full_like(batch.lengths_cpu, -1)

    def prepare(self, batch: Batch) -> None:
        if not transfer.capturing(self._resources.device):
            self.cover(batch.lengths_cpu)

    def cover(self, bounds: np.ndarray) -> None:
        """Make the plan good for rows no longer than `bounds`."""
        wanted = self._wanted(bounds)
        if wanted is not None:
            self._plan_for(wanted)
            self._planned = wanted

    def _wanted(self, bounds: np.ndarray) -> np.ndarray | None:
        """The lengths to plan for, or None if the present plan will do."""
        roomy = bounds + np.maximum(bounds // 32, 64)
        # A plan left over from longer rows is right, but its chunks keep too few blocks busy.
        oversized = self._planned.sum() > 1.125 * roomy.sum()
        return roomy if oversized or (bounds > self._planned).any() else None


class EachReplayPlan(BoundedPlan):
    """Planning each step, as near as a graph allows: before every replay, for the host's bounds."""

    name = EachStepPlan.name

    def _wanted(self, bounds: np.ndarray) -> np.ndarray | None:
        return None if np.array_equal(bounds, self._planned) else bounds.copy()


def host_csr(lengths: np.ndarray, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`paged_kv_indptr` and `paged_kv_last_page_len` for these lengths, on the host."""
    indptr = np.zeros(len(lengths) + 1, dtype=np.int32)
    np.cumsum(ceil_div(lengths, page_size), out=indptr[1:])
    last_page_len = (lengths - 1) % page_size + 1
    return torch.from_numpy(indptr), torch.from_numpy(last_page_len.astype(np.int32))


def _await_upload(uploaded: torch.cuda.Event, device: torch.device) -> None:
    # Waiting would spoil a capture, and the device was drained when that began.
    if not transfer.capturing(device):
        uploaded.synchronize()
