"""Looks at the torch modules of a user's model, and patches them for the length of one call."""

import site
import sys
import sysconfig
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from itertools import chain, starmap
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

Result = TypeVar("Result")
Patch = tuple[dict[str, Any], str, Any]  # an object's `vars`, an attribute's name and its value

# A checkpoint's own code is imported under the second name.
_TRANSFORMERS = ("transformers", "transformers_modules")
# These count as libraries even when they are installed from a checkout.
_LIBRARIES = (*_TRANSFORMERS, "torch", "peft", "accelerate", "slotwise", "builtins")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

# Other threads see the same patches, and must get the stock behaviour from them.
is_patching: ContextVar[bool] = ContextVar("is_patching", default=False)


def run_patched(patches: Sequence[Patch], work: Callable[[], Result]) -> Result:
    """Calls `work` with these attributes set, and then puts back what was there.

    This is not a context manager, because Ctrl-C can land on the way into an `__exit__`.
    """
    added = [(each, name, None) for each, name, _ in patches if name not in each]
    replaced = [(each, name, each[name]) for each, name, _ in patches if name in each]
    restore = chain(starmap(dict.pop, added), starmap(dict.__setitem__, replaced))
    context = copy_context()
    context.run(is_patching.set, True)
    try:
        for attributes, name, value in patches:
            attributes[name] = value
        return context.run(work)
    finally:
        list(restore)  # This calls no Python, so no signal handler can run first.


def forward_patches(forwards: Mapping[Any, Callable]) -> list[Patch]:
    """Gives each module another `forward`. Its class stays, because hooks may look at that."""
    return [(vars(module), "forward", MethodType(new, module)) for module, new in forwards.items()]


def has_own_forward(module: Module) -> bool:
    """Tells whether the object overrides its class's method, as accelerate and users make it do."""
    return "forward" in vars(module)


def is_from_transformers(code: Any) -> bool:
    return _package(_namespace_of(code)) in _TRANSFORMERS


def is_from_a_library(code: Any) -> bool:
    """A library's layers keep their state in attributes. A program's own code may read anything."""
    namespace = _namespace_of(code)
    is_installed = (namespace.get("__file__") or "").startswith(_INSTALLED)
    return is_installed or _package(namespace) in (*_LIBRARIES, *sys.builtin_module_names)


def _namespace_of(code: Any) -> dict[str, Any]:
    """A function is judged by its globals, because `functools.wraps` copies `__module__`."""
    if isinstance(code, type):
        return getattr(sys.modules.get(code.__module__), "__dict__", {})
    return getattr(code, "__globals__", {})


def _package(namespace: dict[str, Any]) -> str:
    return namespace.get("__name__", "").partition(".")[0]


class DropoutWarning:
    """Warns once of active dropout. The mode is left alone: the user may train between calls."""

    _has_warned = False

    def check(self, model: Module) -> None:
        if not self._has_warned and any(m.training and _has_dropout(m) for m in model.modules()):
            self._has_warned = True
            message = "the model is in training mode, and dropout makes its tokens random"
            warnings.warn(f"{message}: call model.eval()", stacklevel=3)


def _has_dropout(module: Module) -> bool:
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    # Many layers keep only a rate, and call the functional form.
    rates = (rate for name, rate in vars(module).items() if "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def hook_ids(module: Module) -> list[int]:
    """Returns the ids of all the hooks that a call of this module runs."""
    own = *module._forward_pre_hooks, *module._forward_hooks
    return [*_global_forward_pre_hooks, *_global_forward_hooks, *own]
