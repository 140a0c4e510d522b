"""One forward pass's view of the cache."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from slotwise.kernels.step import StepArrays
from slotwise.kvcache import transfer
from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.checks import INDEX_DTYPES, check_queries, check_tensor
from slotwise.kvcache.errors import KvCacheError, StaleStep

if TYPE_CHECKING:
    from slotwise.kvcache.cache import PagedKvCache


class Step:
    """Made by `PagedKvCache.step` and `decode_step`, and stale once the cache changes again.

    A row that is padding, has finished or has stalled is idle: it stores nothing, and attention
    gives it zeros. The tensors of a decode step are overwritten by the next decode step.
    """

    def __init__(
        self, cache: "PagedKvCache", arrays: StepArrays, batch: Batch, slots_cpu: np.ndarray
    ) -> None:
        self.metadata = batch.metadata
        self.slots = arrays.slots  # [rows] -1 for padding
        self.active = arrays.active  # [rows] False if idle
        self.positions = arrays.positions  # [tokens] 0 if idle
        self.places = arrays.places  # [tokens] page * page_size + offset; -1 if idle
        self.num_rows: int = arrays.slots.shape[0]
        self.num_tokens: int = arrays.positions.shape[0]
        self._cache, self._arrays, self._batch, self._slots_cpu = cache, arrays, batch, slots_cpu
        self._epoch = cache._epoch
        self._rolled_back = False

    @torch.no_grad()
    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> torch.Tensor:
        """Append `k` and `v`, then attend causally. All are `[tokens, heads, head_dim]`.

        `window` counts the keys that a query sees, its own included.
        """
        self._check_current()
        _ = self.metadata.arrays  # closed metadata is refused before anything is written
        pool = self._cache._pool
        if self._batch.ceiling is None and transfer.capturing(pool.device):
            raise KvCacheError("attention can be captured only together with its `decode_step`")
        layer = pool.checked_layer(layer)
        check_queries(q, self.num_tokens, pool.tokens[layer][0], (pool.dtype,))
        shape = self.num_tokens, pool.heads, pool.head_dim
        check_tensor("k", k, shape, (pool.dtype,), pool.device)
        check_tensor("v", v, shape, (pool.dtype,), pool.device)
        scales = pool.scales[layer]
        options = AttentionOptions.checked(pool.head_dim, scale, window, soft_cap, *scales)
        pool.kernels.append(k, v, self.places, *pool.tokens[layer], *scales)
        return pool.attention.attend(self._batch, q, *pool.pages[layer], options)

    def rollback(self, accepted: torch.Tensor) -> None:
        """Keep only the first `accepted[row]` of this step's tokens, without waiting.

        Counts are clamped to the tokens that the row was given. Only `retire` may follow.
        """
        self._check_current()
        accepted = self._one_a_row("accepted", accepted)
        self._cache._pool.kernels.rollback(self._cache._table, self._arrays, accepted)
        self._cache._ledger.exact[self._slots_cpu] = False
        self._rolled_back = True

    def retire(self, sampled: torch.Tensor) -> None:
        """Finish the rows that meet their `stop_when`, and free their pages, without waiting.

        A finished request keeps its slot, at position 0, until it is released.
        """
        self._check_current(after_rollback=True)
        sampled = self._one_a_row("sampled", sampled)
        self._cache._pool.kernels.retire(self._cache._table, self._arrays, sampled)
        self._cache._ledger.exact[self._slots_cpu] = False
        self._cache._epoch += 1

    def _one_a_row(self, name: str, values: torch.Tensor) -> torch.Tensor:
        check_tensor(name, values, (self.num_rows,), INDEX_DTYPES, self.slots.device)
        return values.contiguous()

    def _check_current(self, after_rollback: bool = False) -> None:
        if self._epoch != self._cache._epoch or (self._rolled_back and not after_rollback):
            raise StaleStep("this step is stale: the cache has changed since it was taken")
