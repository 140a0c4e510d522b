"""Tells forward hooks that change a pass from those that only look at it."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")

_is_watching = ContextVar("whether hooks are watched", default=False)


class HookIntervened(Exception):
    """A hook has changed what its module takes or gives."""


def hook_ids(module: torch.nn.Module) -> list[int]:
    """Of every hook that a call of this module runs."""
    own = *module._forward_pre_hooks, *module._forward_hooks
    return [*_global_forward_pre_hooks, *_global_forward_hooks, *own]


def run_watching_hooks(dictionaries: Iterable[dict], work: Callable[[], Result]) -> Result:
    """Calls `work`, and ends it with HookIntervened as soon as one of these hooks does so."""
    hooks = [(each, key, hook) for each in dictionaries for key, hook in each.items()]
    context = copy_context()
    context.run(_is_watching.set, True)
    try:
        for dictionary, key, hook in hooks:
            dictionary[key] = partial(_call, hook)
        # Compiled layers would be compiled anew for each set of wrappers.
        with torch.compiler.set_stance("force_eager"):
            return context.run(work)
    finally:
        for dictionary, key, hook in hooks:
            if key in dictionary:  # A hook may remove itself.
                dictionary[key] = hook


def _call(hook: Callable, module: torch.nn.Module, *arguments: Any) -> Any:
    if not _is_watching.get():  # This is another thread's pass.
        return hook(module, *arguments)
    held = tree_leaves(arguments)  # It keeps their ids from being reused.
    before = _writes(held)
    result = hook(module, *arguments)
    is_replaced = result is not None and result is not arguments[-1]
    if is_replaced or _writes(tree_leaves(arguments)) != before:
        raise HookIntervened
    return result


def _writes(values: list[object]) -> list[tuple[int, int]]:
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
