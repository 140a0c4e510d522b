"""What every way of running FlashInfer shares: a kind of layer, scratch memory, an interface."""

import os
import shutil
import sysconfig
import warnings
import weakref
from abc import ABC, abstractmethod
from functools import cache, cached_property
from types import ModuleType
from typing import ClassVar, NamedTuple

import torch

from slotwise.kvcache.batch import AttentionOptions, Batch


@cache
def load_flashinfer() -> ModuleType:
    """Import FlashInfer, without the deprecation notices of kernels that we never call."""
    # Its builds call `ninja`, which is not on the PATH of an environment that was not activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    with warnings.catch_warnings(record=True, action="ignore"):
        import flashinfer
    return flashinfer


class Layer(NamedTuple):
    """What a plan fixes. Scales are not here: they are given to each run."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    qo_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    layout: str
    window_left: int  # keys seen before the query's own; -1 for all
    soft_cap: float | None

    @property
    def group_size(self) -> int:
        return self.qo_heads // self.kv_heads


class Resources:
    """The device, and the scratch memory that one cache's plans take turns with."""

    def __init__(self, device: torch.device, kernels: str) -> None:
        self.device = device
        self.kernels = kernels
        self._scratch: dict[tuple[str, int], torch.Tensor] = {}

    @cached_property
    def _multiprocessors(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def budget(self, layer: Layer) -> int:
        """FA2's work items that run at once: it counts on two thread blocks a multiprocessor."""
        return 2 * self._multiprocessors // layer.kv_heads

    def scratch(self, user: str, size: int) -> torch.Tensor:
        """Bytes that start as zeros and never move, since graphs hold their address."""
        if (user, size) not in self._scratch:
            self._scratch[user, size] = torch.zeros(size, dtype=torch.uint8, device=self.device)
        return self._scratch[user, size]


class Plan(ABC):
    """One way to attend for one kind of layer. It is prepared once a step, by its first layer."""

    name: ClassVar[str]
    # Whether it is tied to the CSR buffers of the batch that it was made with.
    holds_buffers: ClassVar[bool] = False
    # How far, as a share of a row's norm, rounding alone may take it from a fresh plan.
    tolerance = 0.03

    def __init__(self, layer: Layer, resources: Resources, batch: Batch) -> None:
        self._layer = layer
        self._resources = resources
        self._prepared_for: weakref.ref[Batch] | None = None

    def attend(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: tuple[torch.Tensor, torch.Tensor],
        options: AttentionOptions,
    ) -> torch.Tensor:
        prepared = self._prepared_for is not None and self._prepared_for() is batch
        if not prepared:
            self._prepared_for = None  # a failure must not leave it claiming the last batch
            self.prepare(batch)
            self._prepared_for = weakref.ref(batch)
        # A dependent launch reads lengths before the previous kernel has ended, and in a step's
        # first layer that kernel may be the one that writes them.
        return self._run(batch, q, pools, options, enable_pdl=None if prepared else False)

    @abstractmethod
    def prepare(self, batch: Batch) -> None:
        """Do what all layers of the step can share."""

    @abstractmethod
    def _run(
        self,
        batch: Batch,
        q: torch.Tensor,
        pools: tuple[torch.Tensor, torch.Tensor],
        options: AttentionOptions,
        enable_pdl: bool | None,
    ) -> torch.Tensor: ...
