"""How a Triton kernel is launched, and how it is paired with its torch twin."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def interpreting() -> bool:
    """Whether Triton was first imported with TRITON_INTERPRET=1, the only time that it checks."""
    return not isinstance(tl.cumsum, triton.JITFunction)


IS_COMPILED = tl.constexpr(not interpreting())  # The interpreter has no target to ask about.


def choose(kernels: str, device: torch.device) -> str:
    """Resolve `kernels` to "triton" or "torch" for tensors on `device`."""
    if kernels not in ("auto", "triton", "torch"):
        raise ValueError(f"kernels must be 'auto', 'triton' or 'torch', not {kernels!r}")
    if kernels == "auto":
        return "triton" if device.type == "cuda" else "torch"
    if kernels == "triton" and device.type != "cuda" and not interpreting():
        raise RuntimeError(
            "kernels='triton' on the CPU needs Triton's interpreter: set TRITON_INTERPRET=1 "
            "before triton or transformers is first imported"
        )
    return kernels


class Launcher(Generic[Arguments, Result]):
    """Pairs a function that launches Triton kernels with its twin, which does the same in torch.

    Calling it runs the kernels. `append.using(kernels)` is whichever of the two `choose` named.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        update_wrapper(self, function)
        self._function = function
        self.functions = {"triton": function}

    def twin(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        self.functions["torch"] = function
        return function

    def using(self, kernels: str) -> Callable[Arguments, Result]:
        return self.functions[kernels]

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._function(*args, **kwargs)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the current stream of the device that holds its first argument."""
    device = args[0].device
    # Inductor would copy the whole pool around a kernel that writes a view, and read past its end.
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(launch)(kernel, grid, *args, **constants)
    # Triton launches on the current device, wherever the tensors are.
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*args, **constants)
    else:
        kernel[grid](*args, **constants)


def ceil_div(count: Any, size: Any) -> Any:
    """For ints, arrays and tensors alike."""
    return (count + size - 1) // size


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def lanes_per_row(rows: int, longest: int, block: int) -> int:
    """How many programs share a row. They stride over it, so the number affects only speed."""
    programs_to_fill_a_gpu = 2048
    return max(1, min(ceil_div(longest, block), programs_to_fill_a_gpu // rows))
