"""The interface of an attention backend, and what the backends that run FlashInfer share."""

import math
import os
import shutil
import sysconfig
import warnings
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from slotwise.kernels.attention.sinks import apply_sinks
from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kvcache.attention.batch import AttentionMetadata, refuse_setup_in_capture
from slotwise.kvcache.attention.spec import PlanParams, RunParams

OFFSET_LIMIT = 1 << 32  # FlashInfer counts a batch's keys, and offsets into Q, in uint32.
_LONGEST_WINDOW = 1 << 30  # FA2 adds lengths to the window in 32 bits.
_SMALLEST_WORKSPACE = 1 << 17  # These bytes hold the plan of some thousands of requests.


@cache
def load_flashinfer() -> ModuleType:
    """Import FlashInfer, without the deprecation notices of kernels that we never call."""
    # Its builds call `ninja`, which is not on the PATH of an environment that was not activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    with warnings.catch_warnings(record=True, action="ignore"):
        import flashinfer
    return flashinfer


def window_left(layer: PlanParams) -> int:
    """FlashInfer's `window_left`: how many keys a query sees before its own, or -1 for all."""
    return -1 if layer.spec.window is None else min(layer.spec.window, _LONGEST_WINDOW) - 1


def is_aligned(vectors: torch.Tensor) -> bool:
    """Whether each head's vector can be fetched 16 bytes at a time."""
    *outer, inner = vectors.stride()
    offsets = vectors.data_ptr(), *(stride * vectors.itemsize for stride in outer)
    return inner == 1 and not any(offset % 16 for offset in offsets)


def host_csr(lengths: np.ndarray, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`paged_kv_indptr` and `paged_kv_last_page_len` for these lengths, on the host."""
    indptr = np.zeros(len(lengths) + 1, dtype=np.int32)
    np.cumsum(ceil_div(lengths, page_size), out=indptr[1:])
    last_page_len = (lengths - 1) % page_size + 1
    return torch.from_numpy(indptr), torch.from_numpy(last_page_len.astype(np.int32))


def count_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class Workspace:
    """Memory for one plan at a time. It grows but never frees, since graphs hold its addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[torch.Tensor] = []
        self.at_least(_SMALLEST_WORKSPACE)

    def at_least(self, size: int) -> torch.Tensor:
        """It returns the first buffer that is large enough, so a size never changes address."""
        for buffer in self._buffers:
            if size <= buffer.shape[0]:
                return buffer
        self._buffers.append(_zeros(power_of_two(size), self._device))
        return self._buffers[-1]


class Resources:
    """The device of one selector's backends, and the memory that they share on their one stream."""

    def __init__(self, device: torch.device, kernels: str, num_sms: int | None = None) -> None:
        self.device, self.kernels = device, kernels
        self.num_sms = count_multiprocessors(device) if num_sms is None else num_sms
        self.workspaces: dict[Any, Workspace] = defaultdict(lambda: Workspace(device))
        # FlashInfer's own wrappers keep the float workspace that they are built with.
        self.wrapper_workspace = cache(lambda size: _zeros(size, device))


@torch.inference_mode(False)  # Otherwise it could be written only in inference mode.
def _zeros(size: int, device: torch.device) -> torch.Tensor:
    refuse_setup_in_capture(device)
    return torch.zeros(size, dtype=torch.uint8, device=device)


class Backend(ABC):
    """Attention for one kind of layer. It plans once a step, and runs once a layer."""

    def plan(self, batch: AttentionMetadata) -> None:  # noqa: B027
        """Plan the step now. Otherwise the step's first `run` does."""

    @abstractmethod
    def run(
        self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`out` is `[tokens, heads, dim]`, with any strides. An empty row gets zeros."""


def add_sinks_to_lse(lse: torch.Tensor | None, sinks: torch.Tensor | None) -> None:
    if lse is not None and sinks is not None:
        with_sinks = torch.logaddexp2(lse, sinks.float() * math.log2(math.e))
        lse.copy_(torch.where(lse.isneginf(), lse, with_sinks))


class FlashInferBackend(Backend):
    """Subclasses write `_plan` and `_forward`. This adds aligned tensors, sinks and lazy plans."""

    plans_on_host = False  # A CUDA graph cannot hold a backend that does.

    def __init__(self, layer: PlanParams, resources: Resources) -> None:
        self._layer = layer
        self._resources = resources
        self._planned_for: weakref.ref[AttentionMetadata] | None = None
        # With programmatic dependent launch, a kernel reads its schedule before the previous kernel
        # has ended. In a step's first layer, that may be the kernel that writes the schedule.
        self._allows_pdl = True

    def reserve(self, batch: AttentionMetadata) -> None:
        """Allocate what this batch needs, which a capture cannot do."""

    def plan(self, batch: AttentionMetadata) -> None:
        self._planned_for = None  # After a failure, no batch may count as planned.
        with torch.cuda.device_of(batch.qo_indptr):
            self._plan(batch)
        self._allows_pdl = False
        self._planned_for = weakref.ref(batch)

    def run(
        self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        q, sinks, lse = params.q, params.sinks, params.lse
        shape = *q.shape[:2], self._layer.spec.v_dim
        if not q.shape[0]:
            return q.new_empty(shape) if out is None else out
        if self._planned_for is None or self._planned_for() is not batch:
            self.plan(batch)
        if not is_aligned(q) or q.shape[0] * q.stride(0) >= OFFSET_LIMIT:
            params = params._replace(q=q.clone(memory_format=torch.contiguous_format))
        is_usable = out is not None and out.is_contiguous() and is_aligned(out)
        result = out if out is not None and is_usable else q.new_empty(shape)
        if sinks is not None and lse is None:
            params = params._replace(lse=q.new_empty(shape[:2], dtype=torch.float32))
        with torch.cuda.device_of(q):
            self._forward(batch, params, result)
        if sinks is not None and params.lse is not None:
            apply_sinks.using(self._resources.kernels)(result, params.lse, sinks)
            add_sinks_to_lse(lse, sinks)
        self._allows_pdl = True
        return result if out is None or is_usable else out.copy_(result)

    @abstractmethod
    def _plan(self, batch: AttentionMetadata) -> None:
        """Do the work that all layers of the step share."""

    @abstractmethod
    def _forward(self, batch: AttentionMetadata, params: RunParams, out: torch.Tensor) -> None:
        """Attend as if the layer had no sinks."""
