"""One forward pass's view of the cache."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch

from slotwise.kernels.paging.release import retire, rollback
from slotwise.kernels.paging.slot_table import SlotTable
from slotwise.kvcache import transfer
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.checks import INDEX_DTYPES, check_tensor
from slotwise.kvcache.errors import KvCacheError, StaleStep
from slotwise.kvcache.metadata import DraftMetadata, FlashInferKvMetadata, check_open
from slotwise.kvcache.pool import Pool
from slotwise.kvcache.state import PageState
from slotwise.kvcache.stepper import Advance, Stepper


def batches_of(
    advance: Advance,
    is_prefill: bool = False,
    replayed_by: Literal["DecodeGraph", "caller"] | None = None,
    max_kv_len: int | None = None,
) -> list[Batch]:
    """What attention is told about the step in each layer group. It counts only listed keys."""
    tables, group_arrays, _, starts, lengths, exact = advance
    batches = []
    for table, arrays in zip(tables, group_arrays, strict=True):
        listed = _listed_keys(table, lengths, starts, exact)
        longest = max_kv_len and min(max_kv_len, table.most_listed(int(starts[1])))
        metadata = FlashInferKvMetadata(*arrays.csr, table.page_size)
        batches.append(
            Batch(
                metadata, arrays.qo_indptr, starts, listed, exact, is_prefill, replayed_by, longest
            )
        )
    return batches


def _listed_keys(
    table: SlotTable, lengths: np.ndarray, qo_indptr: np.ndarray, exact: bool
) -> np.ndarray:
    if not table.expires:
        return lengths
    counts = np.diff(qo_indptr)
    if not exact:
        return np.minimum(lengths, table.most_listed(counts))
    return lengths - table.reach.first_page(lengths - counts, table.page_size) * table.page_size


def _for_callers(batch: Batch, table: SlotTable, kernels: str) -> FlashInferKvMetadata:
    """Attention takes a request's drafts as one row. Callers see a row for each."""
    if batch.is_prefill or batch.max_query_len == 1:
        return batch.metadata
    # Later steps overwrite the arrays, so this step's lengths are no bound.
    longest = min(table.longest, table.most_listed(batch.max_query_len))
    return DraftMetadata(batch.metadata, batch.max_query_len, longest, kernels)


class Step:
    """Made by `PagedKvCache.step` and `decode_step`, and stale once the cache changes again.

    A row that is padding, has finished or has stalled is idle: it stores nothing, and attention
    gives it zeros. The tensors of a decode step are overwritten by the next decode step.

    `metadata` and `places` are those of the layers that see furthest; `for_layer` has any layer's.
    """

    def __init__(
        self, stepper: Stepper, pool: Pool, advance: Advance, batches: list[Batch]
    ) -> None:
        arrays = advance.arrays[0]
        groups = zip(batches, advance.tables, strict=True)
        self._metadata = [_for_callers(*group, stepper.kernels) for group in groups]
        self.metadata = self._metadata[0]
        self.slots = arrays.slots  # [rows] -1 for padding
        self.active = arrays.active  # [rows] False if idle
        self.positions = arrays.positions  # [tokens] 0 if idle
        self.places = arrays.places  # [tokens] slot mapping: page * page_size + offset; -1 if idle
        self.num_rows: int = arrays.slots.shape[0]
        self.num_tokens: int = arrays.positions.shape[0]
        self._stepper, self._pool = stepper, pool
        self._advance, self._batches = advance, batches
        self._epoch = stepper.state.epoch
        self._rolled_back = False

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

        `v` is None for a latent layer, and `k` too for one that shares K and V. `window` counts the
        keys that a query sees, its own included; it and `soft_cap` are by default the layer's own.
        `sinks` holds a logit for each query head.
        """
        self._current_state()
        check_open(self.metadata)  # before anything is written
        if not self._batches[0].replayed_by and transfer.capturing(self._pool.device):
            raise KvCacheError("attention can be captured only together with its `decode_step`")
        layer = self._pool.checked_layer(layer)
        group = self._pool.groups.group_of[layer]
        batch, places = self._batches[group], self._advance.arrays[group].places
        return self._pool.attend(layer, batch, places, (q, k, v), scale, window, soft_cap, sinks)

    def for_layer(self, layer: int) -> tuple[FlashInferKvMetadata, torch.Tensor]:
        """`metadata` and `places` in that layer's pool. A row lists only the pages in its reach."""
        group = self._pool.groups.group_of[self._pool.checked_layer(layer)]
        return self._metadata[group], self._advance.arrays[group].places

    def rollback(self, accepted: torch.Tensor) -> None:
        """Keep only the first `accepted[row]` of this step's tokens, without waiting.

        Counts are clamped to the tokens that the row was given. Only `retire` may follow.
        """
        state = self._current_state()
        accepted = self._one_a_row("accepted", accepted)
        with state:
            state.bounds.exact[self._advance.slots] = False
            self._in_each_group(rollback.using(self._stepper.kernels), accepted)
            self._rolled_back = True

    def retire(self, sampled: torch.Tensor) -> None:
        """Finish the rows that meet their `stop_when`, and free their pages, without waiting.

        A finished request keeps its slot until it is released, at position 0 unless `keep_pages`.
        """
        state = self._current_state(after_rollback=True)
        sampled = self._one_a_row("sampled", sampled)
        with state:
            state.epoch += 1
            state.bounds.exact[self._advance.slots] = False
            self._in_each_group(retire.using(self._stepper.kernels), sampled)

    def _in_each_group(self, kernel: Callable[..., None], values: torch.Tensor) -> None:
        advance = self._advance
        for table, arrays in zip(advance.tables[::-1], advance.arrays[::-1], strict=True):
            kernel(table, arrays, values)

    def _one_a_row(self, name: str, values: torch.Tensor) -> torch.Tensor:
        check_tensor(name, values, (self.num_rows,), INDEX_DTYPES, self.slots.device)
        return values.contiguous()

    def _current_state(self, after_rollback: bool = False) -> PageState:
        state = self._stepper.state
        if self._epoch != state.epoch or (self._rolled_back and not after_rollback):
            raise StaleStep("this step is stale: the cache has changed since it was taken")
        return state
