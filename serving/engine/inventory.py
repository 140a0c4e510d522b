"""Lists all that decides what a model computes: its modules' code, settings, tensors and hooks."""

import hashlib
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from logging import Logger
from numbers import Number
from operator import attrgetter
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers import PreTrainedModel

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.origin import is_from_a_library, is_from_transformers

# Each of these is told by its repr.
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


class Inventory:
    """PEFT's adapters count by their contents, and only while they are active.

    description: a digest of everything but the hooks and the tensors' contents.
    opaque:      the first thing, other than a hook, whose effect we cannot know.
    hooks:       the hook dictionaries that hold a caller's hook, by the path of their module.
    containers:  live views of all that was listed. If their items stay the same, so does the list.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.modules = list(model.modules())
        self.adapted: list[Any] = [m for m in self.modules if hasattr(m, "adapter_layer_names")]
        self.tensors: list[torch.Tensor] = []
        self.opaque: str | None = None
        self.hooks: list[tuple[str, dict]] = []
        self._containers: dict[int, Collection] = {}
        self._adapters = getattr(model, "peft_config", {})
        self._words: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}  # It holds each object, to keep its id.
        if attachment := vars(model).get("_slotwise"):  # Its pools decide nothing.
            self._seen[id(attachment)] = 0, attachment

        self._add_hooks("every module", _global_forward_pre_hooks, _global_forward_hooks)
        for path, module in model.named_modules():
            self._add_hooks(path or "the model", module._forward_pre_hooks, module._forward_hooks)
            self._watch(vars(module))
            self._watch(module._modules)
        self._add(model, "model")
        self._add_functions(vars(torch.nn.functional), "torch.nn.functional")
        held = self._containers.values()
        self.containers = [each.values() if isinstance(each, Mapping) else each for each in held]
        self.weights = [each for each in self.tensors if is_weight(each)]
        self.buffers = [each for each in self.tensors if not is_weight(each)]
        self.description = hashlib.sha256(repr(self._words).encode()).digest()

    def _watch(self, container: Any) -> None:
        self._containers[id(container)] = container

    def _note_opaque(self, cause: str) -> None:
        self.opaque = self.opaque or cause

    def _add_hooks(self, path: str, *dictionaries: dict) -> None:
        for hooks in dictionaries:
            self._watch(hooks)
            if not all(map(is_from_transformers, hooks.values())):
                self.hooks.append((path, hooks))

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


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a quantised tensor's subclass."""
    return type(tensor) is not torch.Tensor
