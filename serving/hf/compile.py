"""Compiles a decoder's layers, with paged attention as an operator between the fused kernels.

Layers are compiled one by one, and those that are alike share their code. So a deep model compiles
as quickly as a shallow one, and masks, pages and sampling stay out of the compiler's sight.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from slotwise.kvcache import LayerSpec
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.modules import (
    Result,
    forward_patches,
    has_own_forward,
    is_patching,
    run_patched,
)

# The compiler specialises on one token. It tunes the code for more tokens to the first count that
# it sees, and would tie that count to any size of the model's that equals it, hence the odd 61.
TOKEN_COUNTS = (61, 1)

_SETTINGS = {
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,  # Otherwise a hook on one layer would be skipped.
    "recompile_limit": 64,  # This counts kinds of layer, over all the models of one class.
}
# On a CPU, RoPE's swapped halves would otherwise be written out and read again.
_OPTIONS: dict[str, Any] = {"force_pointwise_cat": True}


class CompiledLayers:
    def __init__(self, model: PreTrainedModel) -> None:
        modules: list[Any] = list(model.get_decoder().modules())
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise UnsupportedFeature("compiling a model that does not mark its decoder layers")
        experts = [module for module in modules if hasattr(module, "is_transposed")]
        self._wrappers: dict[Any, Callable] = dict.fromkeys(layers, _compiled)
        self._wrappers |= dict.fromkeys(experts, _never_compiled)

    def run(self, forward: Callable[[], Result]) -> Result:
        """The caller holds the model's lock."""
        forwards = {
            module: wrap(type(module).forward)
            for module, wrap in self._wrappers.items()
            if not has_own_forward(module)
        }
        with torch._dynamo.config.patch(_SETTINGS):
            return run_patched(forward_patches(forwards), forward)


class IdleStep:
    """Imitates a decode step whose rows are all padding, so that compiling needs no pages."""

    def __init__(self, rows: int, layers: Sequence[LayerSpec], device: torch.device) -> None:
        self.slots = self.positions = torch.zeros(rows, dtype=torch.int32, device=device)
        self.active = self.slots.bool()
        self._layers = layers

    def attend(self, layer: int, q: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return q.new_zeros(*q.shape[:-1], self._layers[layer].v_dim)


@cache
def _compiled(stock: Callable) -> Callable:
    compiled = torch.compile(stock, dynamic=True, options=_OPTIONS)

    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (compiled if is_patching.get() else stock)(self, *args, **kwargs)

    return forward


@cache
def _never_compiled(stock: Callable) -> Callable:
    """Experts are not compiled, because their shapes follow the routing."""
    return torch.compiler.disable(stock)
