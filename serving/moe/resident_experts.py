"""A model's own experts inside a CUDA graph, with no read-back and no copy of their weights.

transformers' `batched_mm` copies each chosen expert for each row, and its other ways read the
routing back.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import Experts, LayerPass
from slotwise.kernels.moe.unpack import Matrices
from slotwise.serving.moe.expert_activation import known_activation, own_activation
from slotwise.serving.moe.expert_layers import is_unrouted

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
    """The experts implementation to capture, or None for the model's own. Call it beforehand."""
    if model.config.get_text_config(decoder=True)._experts_implementation not in _STOCK:
        return None
    modules = [module for module in model.modules() if hasattr(module, "has_gate")]
    if not modules:
        return None
    if not all(map(_is_plain, modules)):
        return "batched_mm"  # which transformers' quantised experts have too
    for module in modules:
        _activations[module] = known_activation(module)
    return IMPLEMENTATION


def _is_plain(module: Any) -> bool:
    weight = getattr(module, "down_proj", None)
    return getattr(weight, "dtype", None) in (torch.bfloat16, torch.float16, torch.float32)


def _stacks(module: Any) -> Experts:
    """Views: a transposed or interleaved layout is only a matter of strides."""

    def matrices(name: str, rows: slice = slice(None)) -> Matrices:
        weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        bias = getattr(module, f"{name}_bias")[:, rows] if module.has_bias else None
        return Matrices(weight[:, rows], bias=bias)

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
    states, chosen, weights = hidden_states, top_k_index, top_k_weights
    if not getattr(module, "has_post_expert_norm", False):
        return _run(module, states, chosen, weights)
    # The norm comes before the sum, so each pair goes as a token of its own.
    pairs, inputs = chosen.reshape(-1, 1), states.repeat_interleave(chosen.shape[1], dim=0)
    rows = _run(module, inputs, pairs, states.new_ones(pairs.shape))
    rows = module._apply_post_expert_norm(rows, pairs[:, 0]).view(*chosen.shape, -1)
    return (rows * weights[..., None]).sum(dim=1).to(states.dtype)


def _run(
    module: Any, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    activation = _activations.get(module) or own_activation(module)
    layer = LayerPass(states, chosen, len(module.down_proj), _stacks(module), activation)
    layer.run()
    return layer.sum(weights)


ExpertsInterface.register(IMPLEMENTATION, _forward)
