"""Tells whether two trial runs of a model differ by more than rounding.

The runs are arranged to round alike, so one tolerance serves every dtype. Where they still differ,
they are run again in a wider dtype, which shrinks rounding and leaves a real difference as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel
from triton import TritonError

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import run_with

TOLERANCE = 1e-3

Pair = tuple[torch.Tensor, torch.Tensor]


def agree(
    model: PreTrainedModel,
    pairs: list[Pair],
    run_again: Callable[[], list[Pair]],
    if_unsure: bool = False,
) -> bool:
    """Raises UnsupportedFeature if NaN leaves nothing to compare.

    `if_unsure` is the verdict on runs that differ, where the model cannot be run any wider.
    """
    found = gap(pairs)
    if not found <= TOLERANCE:
        # Eager experts take one matrix at a time, so no stack of them is copied whole.
        config = model.config.get_text_config(decoder=True)
        experts = "eager" if config._experts_implementation == "grouped_mm" else None
        try:
            with _Widened(wider(model.dtype, model.device)):
                found = gap(run_with(config, run_again, config._attn_implementation, experts))
        except UnsupportedFeature:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError, TritonError):
            if not math.isnan(found):  # Its kernels take no wider dtype, or memory is short.
                return if_unsure
    if math.isnan(found):
        raise UnsupportedFeature("a model that gives NaN on trial tokens", "it cannot be checked")
    return found <= TOLERANCE


def gap(pairs: list[Pair]) -> float:
    """The largest relative error, or NaN if there is one."""
    return torch.stack([relative_error(*pair) for pair in pairs]).max().item()


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Logits that a model masks with the lowest number must not drown the others."""
    is_masked = (ours == theirs) & (theirs <= torch.finfo(theirs.dtype).min)
    ours, theirs = (each.masked_fill(is_masked, 0).float() for each in (ours, theirs))
    return (ours - theirs).norm() / theirs.norm().clamp(min=torch.finfo(torch.float32).tiny)


def wider(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_float64 = device.type in ("cpu", "cuda")
    return torch.float64 if has_float64 and (dtype.itemsize >= 4 or is_tf32) else torch.float32


class _Widened(TorchDispatchMode):
    """Computes in `dtype`. Each weight is converted as it is used, so the model stays as it is."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **kwargs or {})
        kept = 1 if op._schema.is_mutable else 0  # It writes to its first argument.
        others, kwargs = tree_map(self._widen, (args[kept:], kwargs or {}))
        return op(*args[:kept], *others, **kwargs)

    def _widen(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not any(dtype is each for each in (torch.float16, torch.bfloat16, torch.float32)):
            return value
        return value.to(self._dtype) if isinstance(value, torch.Tensor) else self._dtype
