"""Finds what a transformers experts module does between its matrices, by trying it."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from slotwise.kernels.moe.activation import FUNCTIONS, Activate, Activation


def own_activation(module: Any) -> Activate:
    """The module's own code, which is right for any model but is not fused into a kernel."""
    return partial(_call, module)


def known_activation(module: Any) -> Activation | None:
    """The one that the kernel has and that gives the module's results, if there is one."""
    if any(child.state_dict() for child in module.children()):
        return None  # it is learned
    numbers = sorted({x for x in vars(module).values() if type(x) in (int, float) and 0 < x < 1e30})
    # Near zero the functions differ, and past each of the module's numbers a limit would show.
    points = torch.tensor([0.1, 0.5, 1, 2, 3, 5, 1e6, *(2 * x for x in numbers)], device="cpu")
    points = torch.cat([-points, points]).float()
    gate, up = (each.contiguous() for each in torch.meshgrid(points, points, indexing="ij"))
    inputs = gate if module.has_gate else None, up
    try:
        expected = _call(module, *inputs)
    except RuntimeError:  # it depends on the width
        return None
    # Where a function's tail vanishes, formulas differ by rounding, which `up` then multiplies.
    tolerance = 1e-5 * expected.abs() + 1e-6 * up.abs().clamp(min=1)
    matches = (
        c for c in _candidates(numbers) if ((c(*inputs) - expected).abs() <= tolerance).all()
    )
    return next(matches, None) if expected.shape == up.shape else None


def _candidates(numbers: list[float]) -> Iterator[Activation]:
    """Simplest first. A limit or an alpha is one of the numbers that the module keeps."""
    functions = [*((name, 1.0) for name in FUNCTIONS), *(("silu", x) for x in numbers)]
    limits = [(math.inf, False), *itertools.product(numbers, (False, True))]
    for (limit, after), (name, alpha), offset in itertools.product(limits, functions, (0.0, 1.0)):
        yield Activation(name, alpha, limit, offset, after)


def _call(module: Any, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    if gate is None:
        return module.act_fn(up)
    joined = torch.stack([gate, up], dim=-2 if module.is_concatenated else -1)
    return module._apply_gate(joined.flatten(-2))
