"""Drops the prefixes, graphs and running work that a change to the model has made stale.

Each step compares object identities and version counters, which shows every change but a write
through `.data`. Checksums show those too. They are taken after a request is submitted and again
when the last one ends, so a prefix is trusted only if the checksums on both sides of it agree.
In between, running requests go on after such a write, as they would in `model.generate`.
"""

import hashlib
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from enum import Enum
from functools import partial
from itertools import chain, compress
from logging import Logger
from numbers import Number
from operator import attrgetter, is_
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from zlib_ng.zlib_ng import crc32

from slotwise.kernels.checksum import checksum
from slotwise.kvcache.transfer import capturing
from slotwise.serving.engine.model_runner import ModelRunner
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.scheduler import Scheduler
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import lock_of
from slotwise.serving.hf.modules import (
    DropoutWarning,
    Result,
    is_from_a_library,
    is_from_transformers,
)

# Values of these types are compared by their repr.
_VALUES = (
    NoneType, Number, str, bytes, Enum, slice, range, PurePath, Logger, torch.dtype, torch.device,
)  # fmt: skip
_CODE = (FunctionType, MethodType, partial)
# A forward pass reads none of these, or reads it only to pick hooks or the active adapters.
_IGNORED = vars(Module()).keys() - {"training", "_parameters", "_buffers", "_modules"} | {
    "generation_config", "prepare_inputs_for_generation", "_output_capturing_hooks_installed",
    "peft_config", "_hf_peft_config_loaded", "_active_adapter", "_adapters", "_is_hf_initialized",
    "_weight_conversions", "hf_quantizer", "_require_grads_hook", "_require_grads_hooks",
    "streamed_experts", "_slotwise", "_slotwise_order", "_slotwise_files",
}  # fmt: skip
# It is None in other threads, whose forward passes call the same hooks.
_compares_values: ContextVar[bool | None] = ContextVar("compares_values", default=None)


class _Fingerprint(NamedTuple):
    inventory: "Inventory"
    digest: bytes  # It identifies the function that the model computes, unless it has a blind spot.
    weights: bytes  # This is the part of the digest that no forward pass changes.


class ModelWatch:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler, share_prefixes: bool) -> None:
        self._model, self._runner, self._scheduler = runner.model, runner, scheduler
        self._share_prefixes = share_prefixes  # Without prefixes, no checksums are needed.
        self._dropout_warning = DropoutWarning()
        self._dropout_warning.check(self._model)
        self._has_warned_of_blind_spot = False
        self._known: _Fingerprint | None = None
        self._epoch = 0  # The prefixes of an earlier epoch are never found again.
        self._has_run = False  # A step has run since the last read.
        self._hooks_intervene = False  # A hook has changed its module's inputs or outputs.
        self.must_read = True

    def run_step(self, step: Callable[[], list[Request]]) -> list[Request]:
        """Watches hooks as they run, so that one which only records costs no restart."""
        compares_values = self.must_read
        inventory = self.follow_model()
        hooks = [] if self._hooks_intervene else inventory.hooks
        self._has_run = True
        # The compiler would trace each step's wrappers around the hooks anew.
        self._runner.skips_compiled_layers = bool(hooks and inventory.blind_spot)
        try:
            if hooks:
                with lock_of(self._model.config):
                    advanced = _run_watching_hooks(hooks, step, compares_values)
            else:
                advanced = step()
        except _HookIntervened:
            self._restart()
            self._hooks_intervene = self.must_read = True
            return self.run_step(step)
        inventory.accept_own_changes()
        if self._share_prefixes and not self._scheduler.requests:
            self._invalidate(self._read(), was_touched=False)
        return advanced

    def follow_model(self) -> "Inventory":
        """Reads the model if there is a reason to, and refuses it as a new engine would."""
        old = self._known.inventory if self._known else None
        was_touched = not old or old.was_touched()
        if old and not (self.must_read or was_touched):
            return old
        self.must_read = True  # We may be interrupted, or refuse the model.
        now = self._read()
        new = now.inventory
        is_rebuilt = not old or new.description != old.description
        if is_rebuilt:
            self._dropout_warning.check(self._model)
        if old and new.hook_ids != old.hook_ids and self._hooks_intervene:
            self._restart()
            self._hooks_intervene = False
        self._runner.inspect_again(self._hooks_intervene or (is_rebuilt and bool(new.opaque)))
        if new.blind_spot and self._share_prefixes and not self._has_warned_of_blind_spot:
            self._has_warned_of_blind_spot = True
            warnings.warn(f"no prefix is kept between calls: {new.blind_spot}", stacklevel=2)
        if new.hooks or new.opaque:  # A graph holds whatever their Python did at its capture.
            self._runner.graphs.clear()
        self._invalidate(now, was_touched)
        self.must_read = False
        return new

    def _invalidate(self, now: _Fingerprint, was_touched: bool) -> None:
        known = self._known or now
        new, old, has_changed = now.inventory, known.inventory, now.digest != known.digest
        # What a model changes in itself as it runs must not restart its requests for ever.
        is_own_doing = old.has_own_changes and not was_touched and now.weights == known.weights
        if new.blind_spot or old.blind_spot or (has_changed and (self._has_run or is_own_doing)):
            self._epoch += 1
        if has_changed and not is_own_doing:
            self._restart()
        if has_changed or (new.addresses, new.hook_ids) != (old.addresses, old.hook_ids):
            self._runner.graphs.clear()
        self._scheduler.model_id = self._epoch, now.digest
        self._known, self._has_run = now, False

    def _restart(self) -> None:
        self._runner.restart()
        self._scheduler.restart()

    def _read(self) -> _Fingerprint:
        inventory = self._known.inventory if self._known else None
        with lock_of(self._model.config):
            if not inventory or inventory.has_own_changes or inventory.was_touched():
                inventory = Inventory(self._model)
        tensors = inventory.tensors
        values: list[Any] = self._checksums(tensors) if self._share_prefixes else _counters(tensors)
        values = [(v, t.dtype, t.shape, t.stride()) for v, t in zip(values, tensors, strict=True)]
        digest = _digest(inventory.description, _precision(self._model), values)
        return _Fingerprint(inventory, digest, _digest(*compress(values, map(_is_weight, tensors))))

    def _checksums(self, tensors: list[torch.Tensor]) -> list[int]:
        """The checksums that are made on a device come back in one copy."""
        raws, launch = list(map(_raw_bytes, tensors)), checksum.using(self._runner.cache.kernels)
        on_device = [launch(raw).to(self._model.device) for raw in raws if not raw.is_cpu]
        fetched = iter(torch.cat(on_device).tolist() if on_device else ())
        return [crc32(raw.numpy().data) if raw.is_cpu else next(fetched) for raw in raws]


class _Versions(NamedTuple):
    """Holds what can be compared without waiting for a device."""

    objects: list[object]  # These are compared by identity.
    counters: list[object]
    weights: list[object]

    def differs_from(self, other: "_Versions") -> bool:
        return self[1:] != other[1:] or not all(map(is_, self.objects, other.objects))


class Inventory:
    """Lists all that decides what a model computes: its modules' code, settings, tensors and hooks.

    PEFT's adapters count by their contents, and only while they are active.

    description: a digest of everything but the hooks and the tensors' contents.
    hooks:       the hook dictionaries that hold a caller's hook.
    opaque:      the first thing, other than a hook, whose effect we cannot know.
    blind_spot:  that, or a hook that could change keys and values.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.tensors: list[torch.Tensor] = []
        self.hooks: list[dict] = []
        self.opaque: str | None = None
        self.blind_spot: str | None = None
        self._model, self._modules = model, list(model.modules())
        self._adapters = getattr(model, "peft_config", {})
        self._containers: dict[int, Collection] = {}
        self._words: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}  # It holds each object, to keep its id.
        if attachment := vars(model).get("_slotwise"):  # The pools of `attach` decide nothing.
            self._seen[id(attachment)] = 0, attachment

        self._add_hooks("every module", _global_forward_pre_hooks, _global_forward_hooks)
        for path, module in model.named_modules():
            self._add_hooks(path or "the model", module._forward_pre_hooks, module._forward_hooks)
            self._watch(vars(module))
            self._watch(module._modules)
        self._add(model, "model")
        self._add_functions(vars(torch.nn.functional), "torch.nn.functional")

        self.description = _digest(self._words)
        self.blind_spot = self.opaque or self.blind_spot
        self.hook_ids = list(chain.from_iterable(self.hooks))
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]  # Graphs hold these.
        # These views are live. While their items stay the same, so does the inventory.
        held = self._containers.values()
        self._views = [each.values() if isinstance(each, Mapping) else each for each in held]
        self._weights = [each for each in self.tensors if _is_weight(each)]
        self._buffers = [each for each in self.tensors if not _is_weight(each)]
        self._adapted: list[Any] = [m for m in self._modules if hasattr(m, "adapter_layer_names")]
        self._versions = self._current_versions()
        self.has_own_changes = False

    def was_touched(self) -> bool:
        return self._current_versions().differs_from(self._versions)

    def accept_own_changes(self) -> None:
        """Some models change their own attributes in a step. That does not count as a touch."""
        versions = self._current_versions()
        if versions.differs_from(self._versions) and versions.weights == self._versions.weights:
            self.has_own_changes, self._versions = True, versions

    def _current_versions(self) -> _Versions:
        with lock_of(self._model.config):  # Another thread's pass changes the model while it runs.
            adapters = [(m.disable_adapters, *m.active_adapters) for m in self._adapted[:1]]
            sizes = list(map(len, self._views))
            return _Versions(
                [*chain.from_iterable(compress(self._views, sizes)), *map(type, self._modules)],
                [sizes, _counters(self._buffers), _precision(self._model)],
                [_counters(self._weights), adapters],
            )

    def _watch(self, container: Any) -> None:
        self._containers[id(container)] = container

    def _note_opaque(self, cause: str) -> None:
        self.opaque = self.opaque or cause

    def _add_hooks(self, path: str, *dictionaries: dict) -> None:
        for hooks in dictionaries:
            self._watch(hooks)
            if not all(map(is_from_transformers, hooks.values())):
                self.hooks.append(hooks)
                if hooks is not self._model._forward_hooks:  # Those run after every key is cached.
                    self.blind_spot = self.blind_spot or f"{path} has a hook"

    def _add(self, value: Any, path: str) -> None:
        if isinstance(value, _VALUES):
            self._words.append(value)
        elif isinstance(value, tuple | frozenset):
            self._add_each(value, path)
        elif id(value) in self._seen:
            self._words.append(self._seen[id(value)][0])
        elif isinstance(value, Module) and hasattr(value, "adapter_layer_names"):
            self._add_adapted(value, path)
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value, path)

    def _add_each(self, items: Collection, path: str) -> None:
        self._words.append(len(items))
        for item in items:
            self._add(item, path)

    def _add_items(self, items: Mapping, path: str) -> None:
        self._words.append(len(items))
        for key, item in items.items():
            self._words.append(key)
            self._add(item, path if key in ("_modules", "_parameters") else f"{path}.{key}")

    def _add_object(self, value: Any, path: str) -> None:
        if isinstance(value, list | set):
            self._watch(value)
            self._add_each(value, path)
        elif isinstance(value, dict):
            self._watch(value)
            self._add_items(value, path)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value, path)
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            self._words.append(value.__name__)
        elif isinstance(value, MethodType):
            self._add((value.__func__, value.__self__), path)
        elif isinstance(value, partial):
            self._add((value.func, value.args, value.keywords), path)
        elif isinstance(value, FunctionType | type):
            self._add_code(value, path)
        elif hasattr(value, "__dict__"):
            self._add_attributes(value, vars(value), path)
        else:
            self._note_opaque(f"{path} is a {type(value).__name__}")

    def _add_attributes(self, owner: object, attributes: dict[str, Any], path: str) -> None:
        self._add(type(owner), path)
        self._watch(vars(owner))
        self._add_items({k: v for k, v in attributes.items() if k not in _IGNORED}, path)

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # It may hold scales or codes.
            self._add_attributes(tensor, vars(tensor), path)
        if tensor.is_meta or tensor.layout != torch.strided:
            self._note_opaque(f"{path} is offloaded or sparse")
        elif tensor.numel() and not hasattr(tensor, "__tensor_flatten__"):
            self.tensors.append(tensor)

    def _add_code(self, code: Any, path: str) -> None:
        self._words.append((code.__module__, code.__qualname__))
        if not is_from_a_library(code):
            self._note_opaque(f"{path} runs {code.__qualname__}, which is not a library's")
        elif isinstance(code, FunctionType):
            for cell in code.__closure__ or ():  # A decorator holds the function that it wraps.
                with suppress(ValueError):  # The cell is empty.
                    if isinstance(held := cell.cell_contents, _CODE):
                        self._add(held, path)
        elif issubclass(code, Module) and code is not Module:
            # People patch a layer's methods, and the functions in its file.
            self._add(tuple(each for each in code.__bases__ if issubclass(each, Module)), path)
            self._add_functions(vars(code), code.__name__)
            if is_from_transformers(code):
                self._add_functions(vars(sys.modules[code.__module__]), code.__module__)

    def _add_functions(self, namespace: Mapping[str, Any], path: str) -> None:
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = len(self._seen), namespace
            self._watch(namespace)
            self._add_items({k: v for k, v in namespace.items() if _may_be_a_patch(k, v)}, path)

    def _add_adapted(self, layer: Any, path: str) -> None:
        """A layer with no active adapter stands for the layer that it wraps."""
        by_adapter = [attrgetter(name)(layer) for name in layer.adapter_layer_names]
        active = [] if layer.disable_adapters else layer.active_adapters
        active = [name for name in active if any(name in each for each in by_adapter)]
        if not active:
            self._add(getattr(layer, "original_module", None) or layer.base_layer, path)
            return
        if any(getattr(self._adapters.get(a), "alora_invocation_tokens", None) for a in active):
            raise UnsupportedFeature("activated LoRA in the engine")
        self._seen[id(layer)] = len(self._seen), layer
        attributes = {k: v for k, v in vars(layer).items() if k != "_modules"} | layer._modules
        for name, value in attributes.items():
            if hasattr(value, "keys") and any(adapter in value for adapter in active):
                self._watch(getattr(value, "_parameters", value))  # A ParameterDict has its own.
                attributes[name] = tuple(a in value and value[a] for a in active)
        self._add_attributes(layer, attributes, path)


def _may_be_a_patch(name: str, value: object) -> bool:
    if name.startswith("__") and not name.endswith("__"):  # torch.compile keeps its code there.
        return False
    if name == "forward" or isinstance(value, (*_CODE, BuiltinFunctionType)):
        return True
    return callable(value) and not is_from_a_library(type(value))


def _is_weight(tensor: torch.Tensor) -> bool:
    """Parameters and quantised tensors are subclasses, and buffers are not."""
    return type(tensor) is not torch.Tensor


def _precision(model: PreTrainedModel) -> object:
    kind = model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    return autocast, [backend.matmul.fp32_precision for backend in backends]


def _counters(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]


def _raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views the bytes from the tensor's first element to its last, whatever its strides."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset() * tensor.itemsize, (last + 1) * tensor.itemsize
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (size,), (1,))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


# Hooks


class _HookIntervened(Exception):
    """A hook has changed its module's inputs or outputs."""


def _run_watching_hooks(
    dictionaries: Iterable[dict], work: Callable[[], Result], compares_values: bool
) -> Result:
    """Calls `work`, and raises _HookIntervened as soon as one of these hooks changes a tensor.

    Comparing values waits for the device, but it also shows a write through `.data`.
    """
    watched = [
        (each, key, _WatchedHook(hook.hook if isinstance(hook, _WatchedHook) else hook))
        for each in dictionaries
        for key, hook in each.items()
    ]
    context = copy_context()
    context.run(_compares_values.set, compares_values)
    try:
        for dictionary, key, wrapper in watched:
            dictionary[key] = wrapper
        return context.run(work)
    finally:
        for dictionary, key, wrapper in watched:
            if dictionary.get(key) is wrapper:  # A hook may remove itself.
                dictionary[key] = wrapper.hook


class _WatchedHook(NamedTuple):
    hook: Callable

    def __call__(self, module: Module, *arguments: Any) -> Any:
        if (compares_values := _compares_values.get()) is None:
            return self.hook(module, *arguments)
        tensors = _tensors_in(arguments)
        copies = [(t, t.clone()) for t in tensors if compares_values and not capturing(t.device)]
        versions = _write_counts(tensors)
        result = self.hook(module, *arguments)
        is_replaced = result is not None and result is not arguments[-1]
        is_written = _write_counts(_tensors_in(arguments)) != versions
        if is_replaced or is_written or not all(torch.equal(*pair) for pair in copies):
            raise _HookIntervened
        return result


def _tensors_in(arguments: tuple) -> list[torch.Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]


def _write_counts(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
