"""An expert's activation function, as data that the MoE kernel can be compiled for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional

# Takes the gate's output, or None if there is no gate, and the up projection's.
Activate = Callable[[torch.Tensor | None, torch.Tensor], torch.Tensor]

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """`function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `function(up)`.

    alpha:       makes "silu" `x * sigmoid(alpha * x)`.
    limit_after: the limit is on the function's result, and not on its argument.

    gpt-oss has `Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    function: str = "silu"
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    limit_after: bool = False

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"function is one of {', '.join(FUNCTIONS)}, not {self.function!r}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"{self.function} has no alpha")

    def __call__(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        """The torch twin of `activate`."""
        if gate is None:
            return self._function(up)
        if self.limit == math.inf:
            gate = self._function(gate)
        else:
            up = up.clamp(-self.limit, self.limit)
            if self.limit_after:
                gate = self._function(gate).clamp(max=self.limit)
            else:
                gate = self._function(gate.clamp(max=self.limit))
        return gate * (up + self.up_offset if self.up_offset else up)

    def constants(self) -> tuple[str, float, float | None, float, bool]:
        limit = None if self.limit == math.inf else float(self.limit)
        return self.function, float(self.alpha), limit, float(self.up_offset), self.limit_after

    def _function(self, x: torch.Tensor) -> torch.Tensor:
        return FUNCTIONS[self.function](x) if self.alpha == 1 else x * (x * self.alpha).sigmoid()


@triton.jit
def activate(
    gate, up,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    LIMIT_AFTER: tl.constexpr,
):  # fmt: skip
    if gate is None:
        result = _function(up, FUNCTION, ALPHA)
    else:
        if LIMIT is None:
            gate = _function(gate, FUNCTION, ALPHA)
        else:
            up = _at_most(-_at_most(-up, LIMIT), LIMIT)
            if LIMIT_AFTER:
                gate = _at_most(_function(gate, FUNCTION, ALPHA), LIMIT)
            else:
                gate = _function(_at_most(gate, LIMIT), FUNCTION, ALPHA)
        result = gate * (up + UP_OFFSET)
    return result


@triton.jit
def _at_most(x, limit):
    return tl.where(x > limit, limit, x)  # Unlike tl.minimum, this keeps a NaN.


@triton.jit
def _function(x, FUNCTION: tl.constexpr, ALPHA: tl.constexpr):
    if FUNCTION == "silu":
        y = x * tl.sigmoid(ALPHA * x)
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2 z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = tl.where(x < 0, 0.0, x)
        if FUNCTION == "relu2":
            y *= y
    return y
