"""Lets modules behave otherwise for one forward pass, and leaves the caller's model as it was."""

from collections.abc import Callable, Mapping
from itertools import chain, repeat
from typing import TypeVar

from torch.nn import Module

Result = TypeVar("Result")


def run_with_forwards(forwards: Mapping[Module, Callable], work: Callable[[], Result]) -> Result:
    """Calls `work` while these modules have these `forward` methods. Hooks see their own class."""
    attributes = [vars(module) for module in forwards]
    plain = [each for each in attributes if "forward" not in each]
    overridden = [each for each in attributes if "forward" in each]
    restore = chain(
        map(dict.pop, plain, repeat("forward"), repeat(None)),
        map(dict.update, overridden, [{"forward": each["forward"]} for each in overridden]),
    )
    try:
        list(map(dict.__setitem__, attributes, repeat("forward"), forwards.values()))
        return work()
    finally:
        list(restore)  # This calls no Python, so no signal handler can run first.


def has_own_forward(module: Module) -> bool:
    """Whether the object overrides its class's method, as accelerate and users make it do."""
    return "forward" in vars(module)
