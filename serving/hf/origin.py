"""Whose code a function or a class is.

A library's layers keep their state in their attributes, where we can see it. A program's own code
may as well read a global, a closure or a file.
"""

import site
import sys
import sysconfig
from typing import Any

# A checkpoint's own code is imported under the second name.
_TRANSFORMERS = ("transformers", "transformers_modules")
# People also install these from a checkout.
_LIBRARIES = (*_TRANSFORMERS, "torch", "peft", "accelerate", "slotwise", "builtins")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_from_transformers(code: Any) -> bool:
    return _package(_namespace_of(code)) in _TRANSFORMERS


def is_from_a_library(code: Any) -> bool:
    namespace = _namespace_of(code)
    path = namespace.get("__file__") or ""
    return _package(namespace) in (*_LIBRARIES, *sys.builtin_module_names) or (
        path.startswith(_INSTALLED)
    )


def _namespace_of(code: Any) -> dict[str, Any]:
    """A function is judged by its globals, because `functools.wraps` copies `__module__`."""
    if isinstance(code, type):
        return getattr(sys.modules.get(code.__module__), "__dict__", {})
    return getattr(code, "__globals__", {})


def _package(namespace: dict[str, Any]) -> str:
    return namespace.get("__name__", "").partition(".")[0]
