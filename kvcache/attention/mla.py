"""FlashInfer's MLA kernel, with a work list written on the device or by FlashInfer's `plan()`."""

from typing import cast

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kernels.paging.append import FP8
from slotwise.kernels.planning.work_list import BLOCK_HEADS, WorkList, write_work_list
from slotwise.kvcache.attention.backend import (
    Backend,
    Resources,
    Workspace,
    host_csr,
    load_flashinfer,
)
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.plan_layout import (
    MLA_WORK_ITEMS,
    MlaKernel,
    has_fa3,
    mla_cluster_size,
    mla_partial_bytes,
    mla_plan_info,
)
from slotwise.kvcache.attention.pools import Pools
from slotwise.kvcache.attention.spec import Layer, Scales

MAX_HEADS = 2 * BLOCK_HEADS  # a cluster must hold a whole query
LATENT_DIMS = (128, 256, 512)
ROTARY_DIM = 64


def refusal(layer: Layer) -> str | None:
    """Why the MLA kernel cannot serve such a layer."""
    spec, rotary = layer.spec, layer.spec.head_dim - layer.spec.v_dim
    if spec.v_dim not in LATENT_DIMS or rotary != ROTARY_DIM:
        return (
            f"FlashInfer takes latents of {LATENT_DIMS} with a rotary key of {ROTARY_DIM}, "
            f"not {spec.v_dim} with {rotary}"
        )
    if spec.reach or spec.soft_cap or spec.sinks:
        return "FlashInfer's latent attention has no window, chunk, soft cap or sinks"
    if layer.num_qo_heads > MAX_HEADS:
        return f"FlashInfer's latent attention takes {MAX_HEADS} heads, not {layer.num_qo_heads}"
    return None


def takes_fa3(layer: Layer, device: torch.device) -> bool:
    # With a smaller latent, we have seen FA3 step past its values in shared memory.
    return layer.spec.v_dim == 512 and has_fa3(device)


def can_plan_on_host(batch: Batch, layer: Layer, resources: Resources) -> bool:
    """Whether FlashInfer's own `plan()` is right for this batch."""
    heads, counts = power_of_two(layer.num_qo_heads), np.diff(cast(np.ndarray, batch.qo_indptr_cpu))
    # It chooses its clusters by the mean row, and loses keys if one cannot hold a whole query.
    cluster_heads = BLOCK_HEADS * (
        2 if batch.num_tokens * heads // len(counts) > BLOCK_HEADS else 1
    )
    tiles = ceil_div(counts * heads, cluster_heads).sum()
    return heads <= cluster_heads and tiles + resources.multiprocessors <= MLA_WORK_ITEMS


class _Mla(Backend):
    def _latent_and_rotary(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        size = self._layer.spec.v_dim
        return vectors[..., :size], vectors[..., size:]

    def _stored(self, pools: Pools) -> tuple[torch.Tensor, torch.Tensor]:
        return self._latent_and_rotary(pools[0].squeeze(self._layer.layout.index("H") + 1))


class DevicePlanned(_Mla):
    """One launch a step writes the list. Tiles hold whole queries, so any head count is right."""

    kernel = "fa2"

    def __init__(self, layer: Layer, resources: Resources) -> None:
        super().__init__(layer, resources)
        self._kernel = MlaKernel(self.kernel, layer, resources.device)
        self._workspace = Workspace(resources.device)

    def reserve(self, batch: Batch) -> None:
        self._work_list(batch)

    def _prepare(self, batch: Batch) -> None:
        (indptr, _, last_page_len), work = batch.metadata.arrays, self._work_list(batch)
        write = write_work_list.using(self._resources.kernels)
        write(batch.qo_indptr, indptr, last_page_len, work, self._layer.page_size)

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        parts = *self._latent_and_rotary(q), *self._stored(pools)
        indices = batch.metadata.paged_kv_indices
        self._kernel.run(self._work_list(batch), parts, indices, scales, out, lse)

    def _work_list(self, batch: Batch) -> WorkList:
        if self not in batch.plans:
            layer, heads, sizes = (
                self._layer,
                self._layer.num_qo_heads,
                (batch.num_rows, batch.num_tokens),
            )
            cluster_size = mla_cluster_size(heads, *sizes)
            info, size = mla_plan_info(layer, *sizes, cluster_size, self._resources.multiprocessors)
            workspace = self._workspace.at_least(size)
            batch.plans[self] = WorkList(workspace, info, batch.num_tokens, heads, layer.causal)
        return batch.plans[self]


class Fa3DevicePlanned(DevicePlanned):
    """Hopper's kernel, which reads the same list."""

    kernel = "fa3"


class HostPlanned(_Mla):
    """Through FlashInfer's public calls alone. It reads page numbers back."""

    plans_on_host = True

    def __init__(self, layer: Layer, resources: Resources) -> None:
        super().__init__(layer, resources)
        self._mla = load_flashinfer().mla
        scratch = resources.scratch(mla_partial_bytes(layer.spec.v_dim, resources.multiprocessors))
        self._wrapper = self._mla.BatchMLAPagedAttentionWrapper(scratch, backend="fa2")
        # The kernel loses a key where a tile ends inside a query, so heads are padded to fit.
        self._heads = power_of_two(layer.num_qo_heads)
        self._planned_for: tuple[float, bool] | None = None

    def _prepare(self, batch: Batch) -> None:
        starts, lengths = batch.on_host()
        self._metadata = self._mla.MLAPlanMetadata.csr(
            qo_indptr=torch.from_numpy(starts.astype(np.int32)),
            kv_indptr=host_csr(lengths, self._layer.page_size)[0],
            kv_indices=batch.metadata.paged_kv_indices,
            kv_len_arr=torch.from_numpy(lengths.astype(np.int32)),
        )
        self._planned_for = None  # the plan fixes what only a run is given

    def _plan(self, scale: float, return_lse: bool) -> None:
        layer, self._planned_for = self._layer, None
        self._wrapper.plan(
            metadata=self._metadata,
            num_heads=self._heads,
            head_dim_ckv=layer.spec.v_dim,
            head_dim_kpe=layer.spec.head_dim - layer.spec.v_dim,
            page_size=layer.page_size,
            causal=layer.causal,
            sm_scale=scale,
            q_data_type=layer.dtype,
            kv_data_type=layer.kv_dtype,
            query_layout="split",
            kv_cache_layout="split",
            lse_mode="base2" if return_lse else "none",
        )
        self._planned_for = scale, return_lse

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        if (scales.softmax, lse is not None) != self._planned_for:
            self._plan(scales.softmax, lse is not None)
        heads = q.shape[1]
        q = torch.nn.functional.pad(q, (0, 0, 0, self._heads - heads))
        fp8 = {"ckv_scale": scales.k, "kpe_scale": scales.k} if self._layer.kv_dtype == FP8 else {}
        padded = self._wrapper.run(
            query=self._latent_and_rotary(q),
            kv_cache=self._stored(pools),
            return_lse=lse is not None,
            **fp8,
        )
        if lse is not None:
            padded, padded_lse = padded
            lse.copy_(padded_lse[:, :heads])
        out.copy_(padded[:, :heads])
