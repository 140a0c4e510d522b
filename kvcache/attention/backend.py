"""What FlashInfer's backends share: its import, memory for plans and an interface."""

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
from slotwise.kvcache.attention.batch import Batch, refuse_setup_in_capture
from slotwise.kvcache.attention.pools import Pools
from slotwise.kvcache.attention.spec import Layer, Scales

OFFSET_LIMIT = 1 << 32  # FlashInfer counts a batch's keys, and offsets into Q, in uint32
_LONGEST_WINDOW = 1 << 30  # FA2 adds lengths to it in 32 bits
_SMALLEST_WORKSPACE = 1 << 17  # bytes; enough for the plan of some thousands of requests


@cache
def load_flashinfer() -> ModuleType:
    """Import FlashInfer, without the deprecation notices of kernels that we never call."""
    # Its builds call `ninja`, which is not on the PATH of an environment that was not activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    with warnings.catch_warnings(record=True, action="ignore"):
        import flashinfer
    return flashinfer


def window_left(layer: Layer) -> int:
    """The keys that a query sees before its own; -1 for all."""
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


def work_item_budget(layer: Layer, multiprocessors: int) -> int:
    """FA2's work items that run at once: it counts on two thread blocks a multiprocessor."""
    return 2 * multiprocessors // layer.spec.num_kv_heads


class Workspace:
    """Memory for plans that take turns. Graphs hold its addresses, so none of it is ever freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[torch.Tensor] = []
        self.at_least(_SMALLEST_WORKSPACE)

    def at_least(self, size: int) -> torch.Tensor:
        """The first buffer that is large enough, so a size keeps its address for good."""
        for buffer in self._buffers:
            if size <= buffer.shape[0]:
                return buffer
        self._buffers.append(_zeros(power_of_two(size), self._device))
        return self._buffers[-1]


class Resources:
    """The device, and the memory that one owner's backends take turns with."""

    def __init__(self, device: torch.device, kernels: str, multiprocessors: int = 0) -> None:
        self.device, self.kernels = device, kernels
        self.multiprocessors = multiprocessors or count_multiprocessors(device)
        self.workspaces: dict[Any, Workspace] = defaultdict(lambda: Workspace(device))
        self._scratch: dict[int, torch.Tensor] = {}

    def budget(self, layer: Layer) -> int:
        return work_item_budget(layer, self.multiprocessors)

    def scratch(self, size: int) -> torch.Tensor:
        """A float workspace for FlashInfer's own wrappers, which keep the one that they get."""
        if size not in self._scratch:
            self._scratch[size] = _zeros(size, self.device)
        return self._scratch[size]


@torch.inference_mode(False)  # or it could be written only in inference mode
def _zeros(size: int, device: torch.device) -> torch.Tensor:
    refuse_setup_in_capture(device)
    return torch.zeros(size, dtype=torch.uint8, device=device)


class Backend(ABC):
    """Attention for one kind of layer. It is prepared once a step, and runs once a layer."""

    plans_on_host = False  # then a graph cannot hold it

    def __init__(self, layer: Layer, resources: Resources) -> None:
        self._layer = layer
        self._resources = resources
        self._prepared_for: weakref.ref[Batch] | None = None
        self._just_prepared = False

    def reserve(self, batch: Batch) -> None:  # noqa: B027
        """Allocate what this batch needs, which a capture cannot."""

    def prepare(self, batch: Batch) -> None:
        self._prepared_for = None  # a failure must not leave it claiming the last batch
        with torch.cuda.device_of(batch.qo_indptr):
            self._prepare(batch)
        self._just_prepared = True
        self._prepared_for = weakref.ref(batch)

    def run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Pools are in their own layout. `lse` is contiguous, and leaves the sinks out."""
        shape = *q.shape[:2], self._layer.spec.v_dim
        if not q.shape[0]:
            return q.new_empty(shape) if out is None else out
        if self._prepared_for is None or self._prepared_for() is not batch:
            self.prepare(batch)
        q = q.detach()
        if not is_aligned(q) or q.shape[0] * q.stride(0) >= OFFSET_LIMIT:
            q = q.clone(memory_format=torch.contiguous_format)
        is_usable = out is not None and out.is_contiguous() and is_aligned(out)
        result = out if out is not None and is_usable else q.new_empty(shape)
        if scales.sinks is not None and lse is None:
            lse = q.new_empty(shape[:2], dtype=torch.float32)
        with torch.cuda.device_of(q):
            self._run(batch, q, pools, scales, result, lse)
        if scales.sinks is not None:
            assert lse is not None
            apply_sinks.using(self._resources.kernels)(result, lse, scales.sinks)
        self._just_prepared = False
        return result if out is None or is_usable else out.copy_(result)

    @property
    def _enable_pdl(self) -> bool | None:
        """A dependent launch reads its schedule before the previous kernel has ended.

        In a step's first layer, that kernel may be the one that writes it. None leaves the choice.
        """
        return False if self._just_prepared else None

    @abstractmethod
    def _prepare(self, batch: Batch) -> None:
        """Do what all layers of the step can share."""

    @abstractmethod
    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        """Attend as if the layer had no sinks."""
