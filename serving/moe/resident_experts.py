"""Runs a model's own experts through `fused_moe`, so that a CUDA graph can hold them.

Of transformers' implementations, `batched_mm` copies each chosen expert's weights for each token,
and the others read the routing back to the host.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import Experts, fused_moe
from slotwise.kernels.moe.unpack import Matrices
from slotwise.serving.moe.experts_modules import (
    as_linear,
    is_unrouted,
    known_activation,
    own_activation,
)

IMPLEMENTATION = "slotwise_resident"
_STOCK = ("auto", "eager", "grouped_mm")
_activations: WeakKeyDictionary[torch.nn.Module, Activation | None] = WeakKeyDictionary()


def reads_routing_back(model: PreTrainedModel) -> bool:
    """Whether the model picks experts in code of its own, which no graph can hold."""
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "num_experts_per_tok", None):
        return False
    return not (model._can_set_experts_implementation() or any(map(is_unrouted, model.modules())))


def experts_for_graphs(model: PreTrainedModel) -> str | None:
    """The experts implementation to capture, or None for the model's own. Call it before that."""
    if model.config.get_text_config(decoder=True)._experts_implementation not in _STOCK:
        return None
    modules = [module for module in model.modules() if hasattr(module, "has_gate")]
    if not modules:
        return None
    dtypes = {getattr(getattr(module, "down_proj", None), "dtype", None) for module in modules}
    if not dtypes <= {torch.bfloat16, torch.float16, torch.float32}:
        return "batched_mm"  # transformers' quantised experts support this too.
    for module in modules:
        _activations[module] = known_activation(module)
    return IMPLEMENTATION


def _stacks(module: Any) -> Experts:
    """Views of the module's weights. A transposed or interleaved layout only changes strides."""

    def matrices(name: str, rows: slice = slice(None)) -> Matrices:
        bias = getattr(module, f"{name}_bias")[:, rows] if module.has_bias else None
        return Matrices(as_linear(module, name)[:, rows], bias=bias)

    down = matrices("down_proj")
    if not module.has_gate:
        return Experts(None, matrices("up_proj"), down)
    inter = down.shape[1]
    halves = slice(inter), slice(inter, None)
    gate, up = halves if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    return Experts(matrices("gate_up_proj", gate), matrices("gate_up_proj", up), down)


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    activation = _activations.get(module) or partial(own_activation, module)
    experts = _stacks(module), len(module.down_proj), activation
    if not getattr(module, "has_post_expert_norm", False):
        return fused_moe(hidden_states, top_k_index, top_k_weights, *experts)
    # The norm comes before the weighted sum, so each (token, expert) pair is a token of its own.
    pairs = top_k_index.reshape(-1, 1)
    inputs = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0)
    rows = fused_moe(inputs, pairs, inputs.new_ones(pairs.shape), *experts)
    rows = module._apply_post_expert_norm(rows, pairs[:, 0]).view(*top_k_index.shape, -1)
    return (rows * top_k_weights[..., None]).sum(dim=1).to(inputs.dtype)


ExpertsInterface.register(IMPLEMENTATION, _forward)
