"""Cascade attention: our kernel attends to the prefixes that requests share, FA2 to the rest."""

from typing import NamedTuple, cast

import numpy as np
import torch

from slotwise.kernels.attention.cascade import attend_to_prefixes, max_group, merge_prefixes
from slotwise.kernels.planning.cascade_plan import CascadePlan, array_sizes, write_cascade_plan
from slotwise.kvcache.attention.backend import Resources, Workspace
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.fa2 import Fa2Backend
from slotwise.kvcache.attention.plan_layout import work_item_budget
from slotwise.kvcache.attention.spec import PlanParams, RunParams, token_major
from slotwise.kvcache.metadata import FlashInferKvMetadata


class _CascadeStep(NamedTuple):
    prefixes: CascadePlan | None  # None if the host can tell that no two requests fit a tile
    suffixes: AttentionMetadata


def can_cascade(layer: PlanParams, batch: AttentionMetadata, resources: Resources) -> bool:
    """Whether every query sees the whole prefix, and a query tile can hold two requests.

    It accepts all steps that a graph may hold, so that one warm-up sets it up for all of them.
    """
    if batch.is_prefill and (np.diff(cast(np.ndarray, batch.qo_indptr_cpu)) == 1).sum() < 2:
        return False
    budget = work_item_budget(layer, resources.num_sms)
    has_room = max_group(layer.spec.head_dim, layer.group_size) > 1 and budget > 0
    return has_room and layer.spec.reach is None and resources.kernels == "triton"


class CascadeBackend(Fa2Backend):
    """It adds two launches a step to find the shared prefixes, and two a layer to use them."""

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        super().__init__(layer, resources)
        self._plans = Workspace(resources.device)

    def reserve(self, batch: AttentionMetadata) -> None:
        super().reserve(self._cascade_step(batch).suffixes)

    def _plan(self, batch: AttentionMetadata) -> None:
        prefixes, suffixes = self._cascade_step(batch)
        if prefixes:
            sizes = batch.num_tokens, self._layer.page_size
            write_cascade_plan(batch.qo_indptr, batch.csr.arrays, *sizes, prefixes)
        super()._plan(suffixes)

    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        layer, (prefixes, suffixes) = self._layer, self._cascade_step(batch)
        if not prefixes:
            super()._forward(suffixes, params, out)
            return
        q, pools, sm_scale, k_scale, v_scale, _, lse = params
        indptr, indices, _ = batch.csr.arrays
        partials = attend_to_prefixes(
            q, *token_major(pools, layer.layout), batch.qo_indptr, indptr, indices, prefixes,
            sm_scale * k_scale, layer.spec.soft_cap,
        )  # fmt: skip
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if lse is None else lse
        super()._forward(suffixes, params._replace(lse=lse), out)
        merge_prefixes(out, lse, partials, batch.qo_indptr, prefixes, v_scale)

    def _cascade_step(self, batch: AttentionMetadata) -> _CascadeStep:
        if self not in batch.plans:
            batch.plans[self] = self._lay_out_cascade(batch)
        return batch.plans[self]

    def _lay_out_cascade(self, batch: AttentionMetadata) -> _CascadeStep:
        # This allocates even with no groups, since a later batch of this size may be captured.
        sizes = array_sizes(batch.num_rows, self._budget)
        memory = self._plans.at_least(4 * sum(sizes))
        queries = max(batch.max_query_len, 1)
        if not batch.is_decode and self._max_group(queries) < 2:
            queries = 1  # The step has prefills, and the decodes beside them may be grouped.
        if min(fitting := self._max_group(queries), batch.num_rows) < 2:
            return _CascadeStep(None, batch.unplanned())

        arrays = memory.view(torch.int32)[: sum(sizes)].split(sizes)
        plan = CascadePlan._make([*arrays, queries, fitting, self._budget])
        csr = plan.suffix_indptr, batch.csr.paged_kv_indices, plan.suffix_last_page_len
        suffixes = batch.unplanned(csr=FlashInferKvMetadata(*csr, self._layer.page_size))
        return _CascadeStep(plan, suffixes)

    def _max_group(self, queries: int) -> int:
        return max_group(self._layer.spec.head_dim, queries * self._layer.group_size)
