"""A name in an engine that is no part of its plug-in interface, and that one feature relies on."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

from slotwise.serving import UnsupportedFeature


class PrivateName(NamedTuple):
    feature: str  # It is refused if the name does not fit.
    path: str  # "package.module:Class.attribute"
    parameters: tuple[str, ...] | None = None  # All of a function's, in order.

    def checked(self) -> Any:
        """What the name stands for, if that is still what we were written against."""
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
        """From now on, a call of the function or method goes to `around(original, ...)`."""
        original = self.checked()
        if getattr(original, "slotwise_around", None) is around:
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        vars(wrapped)["slotwise_around"] = around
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

    def _refusal(self, misfit: str) -> UnsupportedFeature:
        engine = self.path.partition(":")[0].partition(".")[0]
        return UnsupportedFeature(self.feature, f"{engine} {metadata.version(engine)} {misfit}")
