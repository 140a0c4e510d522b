"""Tells forward hooks that change a pass from those that only look at it."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_leaves

from slotwise.kvcache.transfer import capturing

Result = TypeVar("Result")

# It is None in other threads, whose passes call the same hooks.
_compares_values: ContextVar[bool | None] = ContextVar("how hooks are watched", default=None)


class HookIntervened(Exception):
    """A hook has changed what its module takes or gives."""


def hook_ids(module: torch.nn.Module) -> list[int]:
    """Of every hook that a call of this module runs."""
    own = *module._forward_pre_hooks, *module._forward_hooks
    return [*_global_forward_pre_hooks, *_global_forward_hooks, *own]


def run_watching_hooks(
    dictionaries: Iterable[dict], work: Callable[[], Result], compares_values: bool
) -> Result:
    """Calls `work`, and ends it with HookIntervened as soon as one of these hooks does so.

    Comparing values waits for the device, and also shows a write through `.data`.
    """
    watched = [
        (each, key, _Watched(hook.hook if isinstance(hook, _Watched) else hook))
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


class _Watched(NamedTuple):
    hook: Callable

    def __call__(self, module: torch.nn.Module, *arguments: Any) -> Any:
        if (compares_values := _compares_values.get()) is None:
            return self.hook(module, *arguments)
        tensors = _tensors_in(arguments)
        copies = [(t, t.clone()) for t in tensors if compares_values and not capturing(t.device)]
        writes = _writes(tensors)
        result = self.hook(module, *arguments)
        is_replaced = result is not None and result is not arguments[-1]
        is_written = _writes(_tensors_in(arguments)) != writes
        if is_replaced or is_written or not all(torch.equal(*pair) for pair in copies):
            raise HookIntervened
        return result


def _tensors_in(arguments: tuple) -> list[torch.Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]


def _writes(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
