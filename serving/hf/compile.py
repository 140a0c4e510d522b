"""Compiles a decoder's layers, with paged attention as an operator between the fused kernels.

Layers are compiled one by one, and those that are alike share their code. So a deep model compiles
as quickly as a shallow one, and masks, pages and sampling stay out of the compiler's sight.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import MethodType
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from slotwise.kvcache import LayerSpec
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import in_paged_pass
from slotwise.serving.hf.patch_classes import has_own_forward, run_with_forwards

Result = TypeVar("Result")

# The compiler keeps code for one token apart from that for many. It tunes the second for the count
# that it sees first, and would tie a count to any size of the model's that equals it.
TOKEN_COUNTS = (61, 1)

_SETTINGS = {
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,  # or a layer with a hook would run the code of one without
    "recompile_limit": 64,  # kinds of layer, over all the models of one class
}
# On a CPU, RoPE's swapped halves would otherwise be written out and read again.
_OPTIONS: dict[str, Any] = {"force_pointwise_cat": True}


class CompiledLayers:
    def __init__(self, model: PreTrainedModel) -> None:
        modules: list[Any] = list(model.get_decoder().modules())
        layers: list[Any] = [
            module for module in modules if isinstance(module, GradientCheckpointingLayer)
        ]
        if not layers:
            raise UnsupportedFeature("compiling a model that does not mark its decoder layers")
        experts = [module for module in modules if hasattr(module, "is_transposed")]
        self._stand_ins = dict.fromkeys(layers, _compiled) | dict.fromkeys(experts, _never_compiled)

    def run(self, forward: Callable[[], Result]) -> Result:
        """The caller holds the model's lock."""
        methods = {
            module: MethodType(stand_in(type(module).forward), module)
            for module, stand_in in self._stand_ins.items()
            if not has_own_forward(module)
        }
        with torch._dynamo.config.patch(_SETTINGS):
            return run_with_forwards(methods, forward)


class IdleStep:
    """Passes for a decode step whose rows are all padding, and needs no room in a cache."""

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
        return (compiled if in_paged_pass() else stock)(self, *args, **kwargs)

    return forward


@cache
def _never_compiled(stock: Callable) -> Callable:
    """For experts, whose shapes follow the routing."""
    return torch.compiler.disable(stock)
