"""Choose how FlashInfer serves each step and layer, and fall back when a way fails its trial."""

import warnings
from collections.abc import Hashable

import numpy as np
import torch

from slotwise.kvcache import transfer
from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.flashinfer_base import Layer, Plan, Resources
from slotwise.kvcache.flashinfer_fa2 import (
    BoundedPlan,
    DevicePlan,
    EachReplayPlan,
    EachStepPlan,
    PrefillPlan,
    UnsplitPlan,
    worth_splitting,
)
from slotwise.kvcache.flashinfer_trial import failure
from slotwise.kvcache.flashinfer_xqa import XqaPlan

MAX_IDLE_PLANS = 64  # plans that a graph uses are kept besides these
_FALL_BACKS = ("xqa", "device", "once", "each")
_HEAD_DIMS = (64, 128, 256, 512)
_LONGEST_WINDOW = 1 << 30  # FA2 adds lengths to it in 32 bits


class FlashInferAttention:
    """Attention over one device's pools, for one stream at a time."""

    def __init__(self, device: torch.device, layout: str, decode: str, kernels: str) -> None:
        self.ran: set[str] = set()
        self._layout = layout
        self._backends = _FALL_BACKS[_FALL_BACKS.index("device" if decode == "auto" else decode) :]
        self._resources = Resources(device, kernels)
        self._failures: dict[tuple[type[Plan], Layer], str | None] = {}
        self._warnings_given: set[str] = set()
        self._recent: dict[Hashable, Plan] = {}  # least recently used first
        # We never learn that a caller's own graph is gone.
        self._in_callers_graphs: dict[Hashable, Plan] = {}

    def refusal(
        self, batch: Batch, q: torch.Tensor, k_pages: torch.Tensor, options: AttentionOptions
    ) -> str | None:
        """Why FlashInfer cannot serve this layer, or None if it can."""
        if not batch.steady and not _is_aligned(k_pages):  # a steady batch has the cache's own pool
            return "FlashInfer needs each head's keys to be contiguous and 16-byte aligned"
        chosen = self._chosen(batch, q, k_pages, options)
        return chosen if isinstance(chosen, str) else None

    def attend(
        self,
        batch: Batch,
        q: torch.Tensor,
        k_pages: torch.Tensor,
        v_pages: torch.Tensor,
        options: AttentionOptions,
    ) -> torch.Tensor:
        """Pools are in their own layout. An empty row's output is zero."""
        plan = self._chosen(batch, q, k_pages, options)
        if isinstance(plan, str):
            raise ValueError(plan)
        if len(q) == 0:
            return q.new_empty(q.shape)
        q = q.detach()
        if not _is_aligned(q):
            q = q.clone(memory_format=torch.contiguous_format)
        self.ran.add(plan.name)
        with torch.cuda.device_of(q):
            return plan.attend(batch, q, (k_pages, v_pages), options)

    def before_replay(self, captured: Batch, lengths_cpu: np.ndarray) -> None:
        """Make the captured batch's plans good for one step with these upper bounds."""
        for plan in captured.plans.values():
            if isinstance(plan, BoundedPlan):
                plan.cover(lengths_cpu)

    def _chosen(
        self, batch: Batch, q: torch.Tensor, k_pages: torch.Tensor, options: AttentionOptions
    ) -> Plan | str:
        """The plan for this step and kind of layer, or the reason that there is none."""
        layer = Layer(
            q.dtype,
            k_pages.dtype,
            q.shape[1],
            k_pages.shape[2 if self._layout == "NHD" else 1],
            q.shape[2],
            batch.metadata.page_size,
            self._layout,
            -1 if options.window is None else min(options.window, _LONGEST_WINDOW) - 1,
            options.soft_cap,
        )
        if layer not in batch.plans:
            batch.plans[layer] = _unsupported(layer, batch) or self._choose(layer, batch)
        return batch.plans[layer]

    def _choose(self, layer: Layer, batch: Batch) -> Plan | str:
        if reason := self._failure(PrefillPlan, layer):
            return f"FlashInfer could not be imported, built or run ({reason})"
        if not batch.steady:
            return self._plan(PrefillPlan, layer, batch)
        passed_over = []
        for backend in self._backends:
            kind = self._kind(backend, layer, batch)
            if reason := self._failure(kind, layer):
                passed_over.append(f"{kind.name} ({reason})")
                continue
            reasons = " or ".join(dict.fromkeys(passed_over))
            if reasons and reasons not in self._warnings_given:
                self._warnings_given.add(reasons)
                warnings.warn(f"decoding with {kind.name}, not {reasons}", stacklevel=2)
            # This step may be the warm-up for a caller's own graph, in which nothing can plan.
            needs_host = kind in (BoundedPlan, EachStepPlan) and batch.ceiling is None
            if needs_host and not self._failure(UnsplitPlan, layer):
                batch.plans["spare", layer] = self._plan(UnsplitPlan, layer, batch)
            return self._plan(kind, layer, batch)
        return f"a graph cannot decode with {' or '.join(dict.fromkeys(passed_over))}"

    def _kind(self, backend: str, layer: Layer, batch: Batch) -> type[Plan]:
        if backend == "xqa":
            return XqaPlan
        if backend == "each" and batch.ceiling is None:
            return EachStepPlan
        if not worth_splitting(len(batch.lengths_cpu), layer, self._resources):
            return UnsplitPlan
        if backend == "device":
            return DevicePlan
        if batch.ceiling is not None and not batch.supervised:
            return UnsplitPlan  # its replays go unseen, so no row may ever outgrow the plan
        return BoundedPlan if backend == "once" else EachReplayPlan

    def _failure(self, kind: type[Plan], layer: Layer) -> str | None:
        if (kind, layer) not in self._failures:
            self._refuse_capture()
            with torch.inference_mode(False), torch.cuda.device(self._resources.device):
                self._failures[kind, layer] = failure(kind, layer, self._resources)
        return self._failures[kind, layer]

    def _plan(self, kind: type[Plan], layer: Layer, batch: Batch) -> Plan:
        buffers = batch.metadata.arrays if kind.holds_buffers else ()
        key = kind, layer, *((buffer.data_ptr(), len(buffer)) for buffer in buffers)
        plan = self._recent.pop(key, None) or self._in_callers_graphs.get(key)
        if plan is None:
            self._refuse_capture()
            self._make_room(batch)
            # Buffers made in inference mode could not be rewritten outside it.
            with torch.inference_mode(False), torch.cuda.device(self._resources.device):
                plan = kind(layer, self._resources, batch)
        if batch.ceiling is not None and not batch.supervised:
            self._in_callers_graphs[key] = plan
        self._recent[key] = plan
        return plan

    def _make_room(self, batch: Batch) -> None:
        """Forget the oldest plans. A `DecodeGraph` that uses one holds it through its batch."""
        while len(self._recent) >= MAX_IDLE_PLANS:
            oldest = next(iter(self._recent))
            if self._recent[oldest] in batch.plans.values():
                return  # a capture of this step may follow, and must find all its plans
            del self._recent[oldest]

    def _refuse_capture(self) -> None:
        if transfer.capturing(self._resources.device):
            raise RuntimeError(
                "FlashInfer cannot be set up during a capture: run one step of the same size, "
                "with the same layers, just before it"
            )


def _unsupported(layer: Layer, batch: Batch) -> str | None:
    if layer.dtype not in (torch.float16, torch.bfloat16):
        return f"FlashInfer takes float16 and bfloat16, not {layer.dtype}"
    if layer.head_dim not in _HEAD_DIMS:
        return f"FlashInfer takes head sizes {_HEAD_DIMS}, not {layer.head_dim}"
    # The cache keeps its own steps below this.
    if not batch.steady and (batch.lengths_cpu + layer.page_size).sum() >= 1 << 32:
        return "FlashInfer counts a batch's keys in 32 bits"
    return None


def _is_aligned(vectors: torch.Tensor) -> bool:
    """Whether each head's vector can be fetched 16 bytes at a time."""
    *outer, inner = vectors.stride()
    offsets = vectors.data_ptr(), *(stride * vectors.itemsize for stride in outer)
    return inner == 1 and not any(offset % 16 for offset in offsets)
