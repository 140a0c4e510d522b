"""FlashInfer's XQA decode kernel, which takes a dense page table and needs no plan."""

import torch

from slotwise.kernels.append import FP8
from slotwise.kernels.block_table import block_table, block_table_torch
from slotwise.kernels.launch import ceil_div
from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.flashinfer_base import Layer, Plan, Resources, load_flashinfer

# 8 MiB of semaphores, then partial outputs. XQA splits rows only until the GPU is full.
_SCRATCH_BYTES = 32 << 20
_TABLE = "xqa table"


class XqaPlan(Plan):
    name = "flashinfer-xqa"

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        if layer.soft_cap is not None:
            raise NotImplementedError("XQA has no soft cap")
        super().__init__(layer, resources, batch)
        self._scratch = resources.scratch("xqa", _SCRATCH_BYTES)
        self._spread = block_table if resources.kernels == "triton" else block_table_torch
        if layer.kv_dtype == FP8:
            self.tolerance = 0.15  # on Hopper, queries and weights are rounded to fp8 too

    def prepare(self, batch: Batch) -> None:
        if _TABLE not in batch.plans:
            page_size = self._layer.page_size
            longest = batch.ceiling or max(int(batch.lengths_cpu.max()), 1)
            width = ceil_div(longest, page_size)
            batch.plans[_TABLE] = self._spread(*batch.metadata.arrays, page_size, width)

    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: tuple[torch.Tensor, torch.Tensor],
        options: AttentionOptions,
        enable_pdl: bool | None,
    ) -> torch.Tensor:
        table, lengths, empty = batch.plans[_TABLE]
        out = load_flashinfer().decode.xqa_batch_decode_with_kv_cache(
            q.contiguous(),
            pools,
            self._scratch,
            table,
            lengths,
            table.shape[1] * self._layer.page_size,
            bmm1_scale=options.scale * options.k_scale,
            bmm2_scale=options.v_scale,
            window_left=self._layer.window_left,
            kv_layout=self._layer.layout,
            enable_pdl=enable_pdl,
        )
        return out.masked_fill_(empty[:, None, None], 0)
