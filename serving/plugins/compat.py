"""What the engines' compat modules share: the tested versions, and checked private names.

Every process of an engine imports this, so it needs only the standard library.
"""

import contextlib
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

from slotwise.serving import UnsupportedFeature

# The engines' plug-in interfaces change with each release. The tests install the last of each.
TESTED = {"sglang": ("1.0.1",), "vllm": ("0.35.0", "0.36.0")}


@functools.cache
def warn_if_untested(engine: str) -> None:
    installed = metadata.version(engine).partition("+")[0]
    if installed not in TESTED[engine]:
        tested = " and ".join(TESTED[engine])
        warnings.warn(
            f"slotwise is tested with {engine} {tested}, and this is {installed}", stacklevel=2
        )


class PrivateName(NamedTuple):
    """A name that is no part of an engine's plug-in interface, and that one feature relies on."""

    feature: str  # This feature is refused if the name has changed.
    path: str  # "package.module:Class.attribute"
    parameters: tuple[str, ...] | None = None  # A function must have exactly these.

    def checked(self) -> Any:
        """Resolves the name, and refuses the feature if it is missing or has other parameters."""
        try:
            value = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            raise self._refusal(f"has no {self.path}") from error
        if self.parameters is not None:
            found = tuple(inspect.signature(value).parameters)
            if found != self.parameters:
                raise self._refusal(f"has {self.path} take {found}, and not {self.parameters}")
        return value

    def wrap(self, around: Callable[..., Any]) -> None:
        """From now on, a call of the function or method goes to `around(original, ...)`.

        A name is wrapped only once, however many backends ask.
        """
        original = self.checked()
        if hasattr(original, "wrapped_by_slotwise"):
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        vars(wrapped)["wrapped_by_slotwise"] = True
        setattr(*self._place(), wrapped)

    @contextlib.contextmanager
    def replaced(self, value: Any) -> Iterator[None]:
        original, place = self.checked(), self._place()
        try:
            setattr(*place, value)
            yield
        finally:
            setattr(*place, original)

    def _place(self) -> tuple[Any, str]:
        module, _, qualified = self.path.partition(":")
        owner, _, attribute = qualified.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), attribute

    def _refusal(self, mismatch: str) -> UnsupportedFeature:
        engine = self.path.partition(":")[0].partition(".")[0]
        return UnsupportedFeature(self.feature, f"{engine} {metadata.version(engine)} {mismatch}")
