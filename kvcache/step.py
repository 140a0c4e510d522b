"""One forward pass's view of the cache.

The kernels of kernels/paging/step.py have written each new token's position and slot mapping, and
the CSR arrays. In each layer, `Step.attend` stores the token's K and V by that slot mapping. Its
query goes next to attention/selector.py, which picks the attention backend.
"""

import torch

from slotwise.kernels.paging.append import append
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kernels.paging.step import StepArrays
from slotwise.kvcache import transfer
from slotwise.kvcache.allocator import PageAllocator
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import RunParams, checked_qo_heads
from slotwise.kvcache.checks import INDEX_DTYPES, check_tensor
from slotwise.kvcache.errors import KvCacheError, StaleStep
from slotwise.kvcache.metadata import DraftMetadata, FlashInferKvMetadata, check_open


class Step:
    """`PagedKvCache.step` and `decode_step` make one. It is stale once the cache changes again.

    A row that is padding, has finished or has stalled is idle: it stores nothing, and attention
    gives it zeros. The tensors of a decode step are overwritten by the next decode step.

    `metadata` and `places` are those of the layers that see furthest; `for_layer` has any layer's.
    """

    def __init__(
        self, allocator: PageAllocator, arrays: list[StepArrays], batches: list[AttentionMetadata]
    ) -> None:
        groups = zip(batches, allocator.tables, strict=True)
        self._metadata = [_public_metadata(*group, allocator.kernels) for group in groups]
        self.metadata = self._metadata[0]
        self.slots = arrays[0].slots  # [rows] -1 for padding
        self.active = arrays[0].active  # [rows] False if idle
        self.positions = arrays[0].positions  # [tokens] 0 if idle
        self.places = arrays[0].slot_mapping  # [tokens] vLLM's slot mapping; -1 if idle
        self.num_rows: int = self.slots.shape[0]
        self.num_tokens: int = self.positions.shape[0]
        self._allocator, self._pool = allocator, allocator.pool
        self._arrays, self._batches = arrays, batches  # by layer group
        self._epoch, self._rolled_back = allocator.epoch, False

    @torch.compiler.disable
    @torch.no_grad()
    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Append `k` and `v`, then attend causally. All are `[tokens, heads, head_dim]`.

        `v` is None for an MLA layer, and `k` too for one that shares K and V. `window` counts the
        keys that a query sees, its own included; it and `soft_cap` are by default the layer's own.
        `sinks` holds a logit for each query head.
        """
        pool, batch = self._pool, self._batch_for_attention(layer)
        pool.check_inputs(layer, self.num_tokens, q, k, v)
        kind = pool.plan_params(layer, q.shape[1], window, soft_cap, sinks is not None)
        scales = pool.config.scales[layer]  # for an FP8 pool's K and V
        params = RunParams.checked(kind, q, pool.pages[layer], scale, *scales, sinks)

        if k is not None:  # This is vLLM's `reshape_and_cache`.
            k_pages, v_pages = pool.token_major_pages[layer]
            targets = batch.slot_mapping, k_pages, None if v is None else v_pages
            append.using(pool.config.kernels)(k, v, *targets, *scales, pool.fp8_flags[layer])
        return pool.selector.run(batch, kind, params)

    def plan(self, layer: int, num_qo_heads: int) -> None:
        """Plan attention for layers like this one now. Otherwise their first `attend` does."""
        pool, batch = self._pool, self._batch_for_attention(layer)
        heads = checked_qo_heads(num_qo_heads, pool.groups.specs[layer])
        pool.selector.plan(batch, pool.plan_params(layer, heads))

    def for_layer(self, layer: int) -> tuple[FlashInferKvMetadata, torch.Tensor]:
        """`metadata` and `places` in that layer's pool. A row lists only the pages in its reach."""
        group = self._pool.group_of(layer)
        return self._metadata[group], self._batches[group].slot_mapping

    def rollback(self, accepted: torch.Tensor) -> None:
        """Keep only the first `accepted[row]` of this step's tokens, without waiting.

        Counts are clamped to the tokens that the row was given. Only `retire` may follow.
        """
        self._refuse_if_stale()
        accepted = self._checked_per_row("accepted", accepted)
        self._rolled_back = True
        self._allocator.rollback(self._arrays, accepted)

    def retire(self, sampled: torch.Tensor) -> None:
        """Finish the rows that meet their `stop_when`, and free their pages, without waiting.

        A finished request keeps its slot until it is released, at position 0 unless `keep_pages`.
        """
        self._refuse_if_stale(allows_rollback=True)
        self._allocator.retire(self._arrays, self._checked_per_row("sampled", sampled))

    def _batch_for_attention(self, layer: int) -> AttentionMetadata:
        self._refuse_if_stale()
        check_open(self.metadata)
        if not self._batches[0].replayed_by and transfer.capturing(self._allocator.device):
            raise KvCacheError("attention can be captured only together with its `decode_step`")
        return self._batches[self._pool.group_of(layer)]

    def _checked_per_row(self, name: str, values: torch.Tensor) -> torch.Tensor:
        check_tensor(name, values, (self.num_rows,), INDEX_DTYPES, self.slots.device)
        return values.contiguous()

    def _refuse_if_stale(self, allows_rollback: bool = False) -> None:
        self._allocator.recover_if_dirty()
        if self._epoch != self._allocator.epoch or (self._rolled_back and not allows_rollback):
            raise StaleStep("this step is stale: the cache has changed since it was taken")


def _public_metadata(
    batch: AttentionMetadata, table: SlotTable, kernels: str
) -> FlashInferKvMetadata:
    """Attention takes a request's draft tokens as one row, but callers see a row for each."""
    if batch.is_prefill or batch.max_query_len == 1:
        return batch.csr
    # Later steps overwrite the arrays, so this step's lengths are no bound.
    longest = min(table.longest, table.most_listed(batch.max_query_len))
    return DraftMetadata(batch.csr, batch.max_query_len, longest, kernels)
