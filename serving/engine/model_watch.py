"""Notices when a model comes to compute something else, so that no prefix or graph outlives it."""

import hashlib
from collections.abc import Iterable
from itertools import chain, compress
from operator import is_
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from zlib_ng.zlib_ng import crc32

from slotwise.kernels.checksum import checksum
from slotwise.serving.engine.inventory import Inventory, is_weight
from slotwise.serving.hf.attention import lock_of


class Fingerprint(NamedTuple):
    name: bytes  # It stands for the function that the model computes, unless it has a blind spot.
    weights: bytes  # The part of that which no forward pass changes.
    has_changed_itself: bool  # A pass has changed its attributes since the last read.
    description: bytes  # All but the tensors' contents.
    addresses: list[int]  # Graphs hold these.
    hooks: list[dict]  # The dictionaries that hold the caller's hooks.
    hook_ids: list[int]
    opaque: str | None  # Something other than a hook whose effect we cannot know.
    blind_spot: str | None  # That, or a hook that could change keys and values.


class _Glance(NamedTuple):
    """What can be seen without asking a device."""

    objects: list[object]  # These are compared by identity.
    counters: list[object]
    weights: list[object]

    def differs_from(self, other: "_Glance") -> bool:
        return self[1:] != other[1:] or not all(map(is_, self.objects, other.objects))


class ModelWatch:
    """`was_touched` is cheap, and sees every change but a write through `.data`. `read` sees all.

    Without `reads_values`, a tensor is known by its address and version counter.
    """

    def __init__(self, model: PreTrainedModel, reads_values: bool, kernels: str) -> None:
        self._model, self._reads_values = model, reads_values
        self._checksum = checksum.using(kernels)
        self._inventory: Inventory | None = None
        self._is_outdated = False
        self._seen = _Glance([], [], [])

    def was_touched(self) -> bool:
        return self._inventory is None or self._glance(self._inventory).differs_from(self._seen)

    def after_passes(self) -> None:
        """Some models change their own attributes as they run, which is no doing of the caller."""
        if self._inventory is not None:
            glance = self._glance(self._inventory)
            if glance.differs_from(self._seen) and glance.weights == self._seen.weights:
                self._is_outdated = True
                self._seen = glance

    def read(self) -> Fingerprint:
        with lock_of(self._model.config):
            inventory, has_changed_itself = self._inventory, self._is_outdated
            if inventory is None or self._is_outdated or self.was_touched():
                self._inventory, self._is_outdated = None, False  # We may be interrupted.
                inventory = Inventory(self._model)
                self._seen = self._glance(inventory)
                self._inventory = inventory
        tensors = inventory.tensors
        values: list[Any] = self._checksums(tensors) if self._reads_values else _counters(tensors)
        values = [(v, t.dtype, t.shape, t.stride()) for v, t in zip(values, tensors, strict=True)]
        weights = [value for value, t in zip(values, tensors, strict=True) if is_weight(t)]
        # The model's own forward hooks run after every key is cached.
        inner = (path for path, each in inventory.hooks if each is not self._model._forward_hooks)
        return Fingerprint(
            name=_digest(inventory.description, self._precision(), values),
            weights=_digest(weights),
            has_changed_itself=has_changed_itself,
            description=inventory.description,
            addresses=[tensor.data_ptr() for tensor in tensors],
            hooks=[each for _, each in inventory.hooks],
            hook_ids=[key for _, each in inventory.hooks for key in each],
            opaque=inventory.opaque,
            blind_spot=inventory.opaque or next((f"{path} has a hook" for path in inner), None),
        )

    def _glance(self, inventory: Inventory) -> _Glance:
        containers, layers = inventory.containers, inventory.adapted[:1]
        with lock_of(self._model.config):  # Another thread's pass changes the model while it runs.
            adapters = [(layer.disable_adapters, *layer.active_adapters) for layer in layers]
            sizes = list(map(len, containers))
            return _Glance(
                [*chain.from_iterable(compress(containers, sizes)), *map(type, inventory.modules)],
                [sizes, _counters(inventory.buffers), self._precision()],
                [_counters(inventory.weights), adapters],
            )

    def _precision(self) -> object:
        kind = self._model.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
        return autocast, [backend.matmul.fp32_precision for backend in backends]

    def _checksums(self, tensors: list[torch.Tensor]) -> list[int]:
        """Those that are made on a device come back in one copy."""
        raws = list(map(_raw_bytes, tensors))
        on_device = [self._checksum(raw).to(self._model.device) for raw in raws if not raw.is_cpu]
        fetched = iter(torch.cat(on_device).tolist() if on_device else ())
        return [crc32(raw.numpy().data) if raw.is_cpu else next(fetched) for raw in raws]


def _counters(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]


def _raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view from its first element to its last, whatever its strides."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start, size = tensor.storage_offset() * tensor.itemsize, (last + 1) * tensor.itemsize
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (size,), (1,))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
