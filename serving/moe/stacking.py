"""Stacks a checkpoint's experts where transformers has no rule for the way they were saved."""

import re

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from slotwise.rdma.pack.model_config import layer_number
from slotwise.serving.moe.expert_layers import holds_experts

_MATRIX = re.compile(r".*\.experts\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj\.weight")
_STACK = re.compile(r".*\.experts\.(?:gate_up|up|down)_proj\.weight")
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


def stack_in_place(tensors: dict[str, torch.Tensor], model: PreTrainedModel) -> None:
    """Quantisers know linear layers, so they save each stack, or each expert's part, as one."""
    for name in list(filter(_STACK.fullmatch, tensors)):
        tensors[name.removesuffix(".weight")] = tensors.pop(name)
    rules = get_model_conversion_mapping(model)
    if any("experts.*" in pattern for rule in rules for pattern in rule.source_patterns):
        return
    saved = {
        (layer_number(match[0]), int(match["expert"]), match["projection"]): match[0]
        for match in filter(None, map(_MATRIX.fullmatch, tensors))
    }
    for path, module in model.named_modules():
        if not (holds_experts(module) and getattr(module, "is_concatenated", True)):
            continue
        layer, transposed = layer_number(path), getattr(module, "is_transposed", True)
        for key in _PROJECTIONS.keys() & dict(module.named_parameters()):
            stack, projections = module.get_parameter(key), _PROJECTIONS[key]
            experts, rows, columns = (stack.mT if transposed else stack).shape
            names = [saved.get((layer, e, p), "") for e in range(experts) for p in projections]
            shape = (rows // len(projections), columns)
            if all(name in tensors and tensors[name].shape == shape for name in names):
                joined = torch.cat([tensors.pop(name) for name in names]).view(-1, rows, columns)
                tensors[f"{path}.{key}"] = joined.mT.contiguous() if transposed else joined
