"""Inspects the modules in which transformers holds a layer's experts as stacks of weights."""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from slotwise.kernels.moe.activation import FUNCTIONS, Activation
from slotwise.serving.errors import UnsupportedFeature

_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


def experts_modules(model: PreTrainedModel) -> dict[str, Any]:
    """The modules that hold experts, by path. transformers gives its own `is_transposed`."""
    modules = model.named_modules()
    return {path: m for path, m in modules if hasattr(m, "is_transposed") or is_unrouted(m)}


def is_unrouted(module: torch.nn.Module) -> bool:
    """Whether every expert is given every token, as zeros unless it was chosen, as in Llama 4."""
    stacks = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return (
        tuple(stacks) == _EXPERT_WEIGHTS
        and hasattr(module, "act_fn")
        and len(inspect.signature(module.forward).parameters) == 1
    )


def as_linear(module: Any, name: str) -> torch.Tensor:
    """A view of the stack `name` as `[experts, out_features, in_features]`."""
    stack = getattr(module, name)
    return stack.mT if getattr(module, "is_transposed", True) else stack


def check_streamable(model: PreTrainedModel) -> None:
    if not (modules := experts_modules(model)):
        raise ValueError(
            f"{model.name_or_path} has no experts to stream: it is not a mixture-of-experts "
            "model that transformers runs through its ExpertsInterface"
        )
    for module in modules.values():
        gated, biased = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
        matrices = _EXPERT_WEIGHTS if gated else ("up_proj", "down_proj")
        biases = [f"{name}_bias" for name in matrices if biased]
        if odd := dict(module.named_parameters()).keys() ^ {*matrices, *biases}:
            raise UnsupportedFeature(f"streaming experts that have a {min(odd)}")
        if getattr(module, "has_post_expert_norm", False):
            raise UnsupportedFeature("streaming experts that have norms")
        if not gated and module.is_transposed:  # `pack` cannot see that in the shapes.
            raise UnsupportedFeature("streaming experts that are transposed and have no gate")


def known_activation(module: Any) -> Activation | None:
    """Tries the module's activation on sample inputs, to find a fused one that equals it."""
    if any(child.state_dict() for child in module.children()):
        return None  # The activation is learned.
    numbers = sorted({x for x in vars(module).values() if type(x) in (int, float) and 0 < x < 1e30})
    # Near zero the functions differ, and past each of the module's numbers a limit would show.
    points = torch.tensor([0.1, 0.5, 1, 2, 3, 5, 1e6, *(2 * x for x in numbers)], device="cpu")
    points = torch.cat([-points, points]).float()
    gate, up = (each.contiguous() for each in torch.meshgrid(points, points, indexing="ij"))
    inputs = gate if module.has_gate else None, up
    try:
        expected = own_activation(module, *inputs)
    except RuntimeError:  # The activation depends on the width.
        return None
    # Where a function's tail vanishes, formulas differ by rounding, which `up` then multiplies.
    tolerance = 1e-5 * expected.abs() + 1e-6 * up.abs().clamp(min=1)
    matches = (
        c for c in _candidates(numbers) if ((c(*inputs) - expected).abs() <= tolerance).all()
    )
    return next(matches, None) if expected.shape == up.shape else None


def _candidates(numbers: list[float]) -> Iterator[Activation]:
    """Yields the simplest first. A limit or an alpha is one of the module's `numbers`."""
    functions = [*((name, 1.0) for name in FUNCTIONS), *(("silu", x) for x in numbers)]
    limits = [(math.inf, False), *itertools.product(numbers, (False, True))]
    for (limit, after), (name, alpha), offset in itertools.product(limits, functions, (0.0, 1.0)):
        yield Activation(name, alpha, limit, offset, after)


def own_activation(module: Any, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    """Runs the module's own code, which is right for any model but is not fused into a kernel."""
    if gate is None:
        return module.act_fn(up)
    joined = torch.stack([gate, up], dim=-2 if module.is_concatenated else -1)
    return module._apply_gate(joined.flatten(-2))
