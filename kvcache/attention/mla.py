"""MLA on FlashInfer's kernel, whose work list is written on the device or by `plan()`."""

from typing import cast

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kernels.paging.append import FP8
from slotwise.kernels.planning.work_list import BLOCK_HEADS, WorkList, write_work_list
from slotwise.kvcache.attention import plan_layout
from slotwise.kvcache.attention.backend import (
    FlashInferBackend,
    Resources,
    Workspace,
    host_csr,
    load_flashinfer,
)
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import PlanParams, Pools, RunParams

MAX_HEADS = 2 * BLOCK_HEADS  # A cluster must hold all the heads of a query.
LATENT_DIMS = (128, 256, 512)
ROTARY_DIM = 64


def refusal(layer: PlanParams) -> str | None:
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


def takes_fa3(layer: PlanParams, device: torch.device) -> bool:
    # With a smaller latent, FA3 reads past its values in shared memory.
    return layer.spec.v_dim == 512 and plan_layout.has_fa3(device)


def can_plan_on_host(batch: AttentionMetadata, layer: PlanParams, num_sms: int) -> bool:
    """Whether FlashInfer's own `plan()` is right for this batch, and has room for its tiles."""
    heads, counts = power_of_two(layer.num_qo_heads), np.diff(cast(np.ndarray, batch.qo_indptr_cpu))
    # It sizes clusters for the mean request, and loses keys if one cannot hold a whole query.
    cluster_size = 2 if batch.num_tokens * heads // len(counts) > BLOCK_HEADS else 1
    cluster_heads = cluster_size * BLOCK_HEADS
    tiles = ceil_div(counts * heads, cluster_heads).sum()
    return heads <= cluster_heads and tiles + num_sms <= plan_layout.MLA_WORK_ITEMS


def _split(layer: PlanParams, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The latent and the rotary part: `q_nope` and `q_pe` of Q, or `ckv` and `kpe` of a pool."""
    return vectors[..., : layer.spec.v_dim], vectors[..., layer.spec.v_dim :]


def _split_pool(layer: PlanParams, pools: Pools) -> tuple[torch.Tensor, torch.Tensor]:
    return _split(layer, pools[0].squeeze(layer.layout.index("H") + 1))


class MlaBackend(FlashInferBackend):
    """One launch a step writes the work list. Tiles hold whole queries, so any head count works."""

    kernel = "fa2"

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        super().__init__(layer, resources)
        plan_layout.check_version()
        dtypes = layer.dtype, layer.kv_dtype, layer.dtype, torch.int32
        sizes = layer.spec.v_dim, layer.spec.head_dim - layer.spec.v_dim
        # This is the compiled kernel alone, without the wrapper that would plan for it.
        get_module = load_flashinfer().mla._core.get_batch_mla_module
        self._module = get_module(self.kernel, *dtypes, *sizes, False)
        self._workspace = Workspace(resources.device)

    def reserve(self, batch: AttentionMetadata) -> None:
        self._work_list(batch)

    def _plan(self, batch: AttentionMetadata) -> None:
        (indptr, _, last_page_len), work = batch.csr.arrays, self._work_list(batch)
        write = write_work_list.using(self._resources.kernels)
        write(batch.qo_indptr, indptr, last_page_len, work, self._layer.page_size)

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        layer, work, device = self._layer, self._work_list(batch), self._resources.device
        in_base_e, no_block_scales = False, None
        scratch = plan_layout.float_workspace(layer, work.info.partial_lse_offset, device)
        self._module.run(
            scratch, work.workspace, list(work.info),
            *_split(layer, params.q), *_split_pool(layer, params.pools), batch.csr.paged_kv_indices,
            out, params.lse, int(layer.causal), layer.num_qo_heads, layer.page_size,
            params.sm_scale, in_base_e, params.k_scale, params.k_scale, no_block_scales,
        )  # fmt: skip

    def _work_list(self, batch: AttentionMetadata) -> WorkList:
        """Where the batch's work list lies. That depends only on sizes that the host knows."""
        if self not in batch.plans:
            layer, rows, tokens = self._layer, batch.num_rows, batch.num_tokens
            heads, num_sms = layer.num_qo_heads, self._resources.num_sms
            cluster_size = plan_layout.mla_cluster_size(heads, rows, tokens)
            info, size = plan_layout.mla_plan_info(layer, rows, tokens, cluster_size, num_sms)
            workspace = self._workspace.at_least(size)
            batch.plans[self] = WorkList(workspace, info, tokens, heads, layer.causal)
        return batch.plans[self]


class Fa3MlaBackend(MlaBackend):
    """FlashInfer's MLA kernel for Hopper, which reads the same work list."""

    kernel = "fa3"


class HostMlaBackend(FlashInferBackend):
    """The fallback outside a graph: FlashInfer's own `plan()`, which reads page ids back."""

    plans_on_host = True

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        super().__init__(layer, resources)
        self._mla = load_flashinfer().mla
        size = plan_layout.mla_partial_bytes(layer.spec.v_dim, resources.num_sms)
        scratch = resources.wrapper_workspace(size)
        self._wrapper = self._mla.BatchMLAPagedAttentionWrapper(scratch, backend="fa2")
        # The kernel loses a key where a tile ends inside a query, so heads are padded to fit.
        self._heads = power_of_two(layer.num_qo_heads)
        self._planned_options: tuple[float, bool] | None = None

    def _plan(self, batch: AttentionMetadata) -> None:
        starts, lengths = batch.on_host()
        self._metadata = self._mla.MLAPlanMetadata.csr(
            qo_indptr=torch.from_numpy(starts.astype(np.int32)),
            kv_indptr=host_csr(lengths, self._layer.page_size)[0],
            kv_indices=batch.csr.paged_kv_indices,
            kv_len_arr=torch.from_numpy(lengths.astype(np.int32)),
        )
        self._planned_options = None  # `plan()` needs the scale, so the first run calls it.

    def _plan_for_scale(self, scale: float, return_lse: bool) -> None:
        layer, self._planned_options = self._layer, None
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
        self._planned_options = scale, return_lse

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        q, pools, sm_scale, k_scale, _, _, lse = params
        if (sm_scale, lse is not None) != self._planned_options:
            self._plan_for_scale(sm_scale, lse is not None)
        heads = q.shape[1]
        q = torch.nn.functional.pad(q, (0, 0, 0, self._heads - heads))
        fp8 = {"ckv_scale": k_scale, "kpe_scale": k_scale} if self._layer.kv_dtype == FP8 else {}
        padded = self._wrapper.run(
            query=_split(self._layer, q),
            kv_cache=_split_pool(self._layer, pools),
            return_lse=lse is not None,
            **fp8,
        )
        if lse is not None:
            padded, padded_lse = padded
            lse.copy_(padded_lse[:, :heads])
        out.copy_(padded[:, :heads])
