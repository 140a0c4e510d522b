"""What an attention backend is told about one step, and about one layer."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from slotwise.kvcache.checks import positive_number, whole_number
from slotwise.kvcache.metadata import FlashInferKvMetadata


@dataclass(eq=False)
class Batch:
    """One step, shared by all its layers. A row here is one CSR row; it may be empty."""

    metadata: FlashInferKvMetadata
    qo_indptr_cpu: np.ndarray  # [rows + 1] where each row's queries start
    lengths_cpu: np.ndarray  # [rows] keys in each row, this step's included
    # False: `lengths_cpu` are upper bounds. That happens only with `steady`.
    exact: bool = True
    # From `decode_step`: one query a row, in CSR buffers that every such step of this size reuses.
    steady: bool = False
    # Set if these launches are, or are about to be, captured: no replay has a longer row.
    ceiling: int | None = None
    # Whether `Attention.before_replay` is called ahead of every replay. It is not in a graph that
    # the caller captured without `DecodeGraph`, where a plan must hold up to the ceiling.
    supervised: bool = False
    # Backends keep here what they prepare for later layers. A graph keeps its batch alive.
    plans: dict[Any, Any] = field(default_factory=dict)


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None  # keys seen, the query's own included
    soft_cap: float | None
    k_scale: float = 1.0  # the pool holds k / k_scale
    v_scale: float = 1.0

    @classmethod
    def checked(
        cls,
        head_dim: int,
        scale: float | None,
        window: int | None,
        soft_cap: float | None,
        k_scale: float,
        v_scale: float,
    ) -> Self:
        return cls(
            1 / math.sqrt(head_dim) if scale is None else positive_number("scale", scale),
            None if window is None else whole_number("window", window, 1),
            None if soft_cap is None else positive_number("soft_cap", soft_cap),
            k_scale,
            v_scale,
        )
