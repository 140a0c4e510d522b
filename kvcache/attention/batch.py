"""What attention is told about one step."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch

from slotwise.kernels.paging.padding import live_requests_torch
from slotwise.kvcache import transfer
from slotwise.kvcache.errors import KvCacheError
from slotwise.kvcache.metadata import FlashInferKvMetadata

ReplayedBy = Literal["DecodeGraph", "caller"]
_NO_TOKENS = torch.empty(0, dtype=torch.int64, device="cpu")


@dataclass(eq=False)
class AttentionMetadata:
    """One step, shared by all its layers. A row is one request's CSR row, and may be empty."""

    csr: FlashInferKvMetadata  # each row's pages
    qo_indptr: torch.Tensor  # int32 [rows + 1] where each row's queries start
    qo_indptr_cpu: np.ndarray | None  # None if only the device knows
    lengths_cpu: np.ndarray  # [rows] keys in each row, this step's included
    exact: bool = True  # False: `lengths_cpu` are upper bounds
    # The host describes each such step anew, so no graph holds it. Other steps reuse their arrays,
    # and where the host knows their query counts, those are equal.
    is_prefill: bool = False
    # Who replays the graph that holds, or may come to hold, these launches.
    replayed_by: ReplayedBy | None = None
    max_kv_len: int | None = None  # set with `replayed_by`: no replay has a longer row
    # These two follow from `qo_indptr_cpu`, if there is one.
    num_tokens: int = 0  # Q has so many rows, of which the last may be padding.
    max_query_len: int = 0  # It sizes tiles. A row with more queries is still right.
    # [tokens] where the new K and V go. It is empty if the caller has stored them already.
    slot_mapping: torch.Tensor = _NO_TOKENS
    # The selector's choice for each kind of layer, and each backend's plan. A graph keeps its batch
    # alive, and so these too.
    backends: dict[Any, Any] = field(default_factory=dict)
    plans: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (starts := self.qo_indptr_cpu) is not None:
            self.num_tokens = int(starts[-1])
            self.max_query_len = int(np.diff(starts).max() if self.is_prefill else starts[1])

    @property
    def num_rows(self) -> int:
        return len(self.lengths_cpu)

    @property
    def is_decode(self) -> bool:
        """Whether every row has `max_query_len` queries."""
        return self.qo_indptr_cpu is not None and not self.is_prefill

    def on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """`qo_indptr` and the exact lengths. It waits for the device if the host lacks either."""
        if self.qo_indptr_cpu is None:
            _, live = live_requests_torch(self.qo_indptr, self.num_tokens)
            starts, lengths = transfer.read_back(live, self.csr.lengths())
            return starts, lengths
        if self.exact:
            return self.qo_indptr_cpu, self.lengths_cpu
        return self.qo_indptr_cpu, transfer.read_back(self.csr.lengths())[0]

    def unplanned(self, **changes: Any) -> Self:
        return replace(self, backends={}, plans={}, **changes)


class FirstLayer:
    """Tells a forward pass's first layer from the others, without being told where passes begin.

    The first layer finishes a plan for ragged queries, since only Q bounds the number of tokens.
    One plan may see several passes, as a warm-up and then a capture are, and a graph must hold the
    launch for itself. So a pass also begins with a capture, and when its first pool comes again.
    Nothing tells one capture from the next, so each layer is first in a graph that lacks the plan.
    """

    def __init__(self, device: torch.device) -> None:
        self._plan_is_captured = transfer.capturing(device)
        self._pass: tuple[int, bool] | None = None
        self._first_pool = 0

    def is_first(self, tokens: int, pool: torch.Tensor) -> bool:
        is_captured = transfer.capturing(pool.device)
        is_same_pass = (tokens, is_captured) == self._pass and pool.data_ptr() != self._first_pool
        if is_same_pass and (self._plan_is_captured or not is_captured):
            return False
        self._pass, self._first_pool = (tokens, is_captured), pool.data_ptr()
        return True


def refuse_setup_in_capture(device: torch.device) -> None:
    if transfer.capturing(device):
        raise KvCacheError(
            "attention cannot be set up during a capture: just before it, run one step of "
            "the same size through the same layers, or call PagedAttention.reserve"
        )


def check_query_counts(qo_indptr: np.ndarray, lengths: np.ndarray, name: str) -> None:
    counts = np.diff(qo_indptr)
    if qo_indptr[0] != 0 or counts.min() < 0:
        raise ValueError(f"{name} must start at 0 and never fall")
    for row in np.flatnonzero((counts > lengths) & (lengths > 0)):
        raise ValueError(f"row {row} has {counts[row]} queries but only {lengths[row]} keys")
