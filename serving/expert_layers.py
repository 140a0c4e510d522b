"""Finds a model's MoE layers, and each one's place in an expert store."""

import re
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from slotwise.rdma.expert_manifest import DenseManifest
from slotwise.serving.attention import UnsupportedFeature

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class MoeLayer(NamedTuple):
    path: str  # of the experts module
    store_layer: int
    router: str | None  # the path of a module whose `weight` is [experts, hidden]


def experts_modules(model: PreTrainedModel) -> dict[str, Any]:
    """The modules that transformers runs through its ExpertsInterface, by path."""
    found = {path: m for path, m in model.named_modules() if hasattr(m, "is_transposed")}
    if not found:
        raise ValueError(
            f"{model.name_or_path} has no experts to stream: it is not a mixture-of-experts "
            "model that transformers runs through its ExpertsInterface"
        )
    for module in found.values():
        if {name for name, _ in module.named_parameters()} != set(EXPERT_WEIGHTS):
            raise UnsupportedFeature("streaming experts that have biases, norms or no gate")
        if module.is_transposed or not module.is_concatenated:
            raise UnsupportedFeature("streaming experts with transposed or interleaved weights")
    return found


def place_layers(model: PreTrainedModel, store: DenseManifest) -> list[MoeLayer]:
    """Raises ValueError if the store does not have experts of this model's layers and shapes."""
    layers = []
    stored_shape = [store.num_experts, store.hidden, store.inter]
    mismatch = f"the store holds the experts of {store.model}, not of {model.name_or_path}"
    for path, module in experts_modules(model).items():
        if (shape := list(module.down_proj.shape)) != stored_shape:
            raise ValueError(f"{mismatch}: its shape is {stored_shape}, not {shape}")
        number = _LAYER.search(path)
        if not number or int(number[1]) not in store.moe_layer_to_model_layer:
            raise ValueError(f"{mismatch}: it has nothing for {path}")
        index = store.moe_layer_to_model_layer.index(int(number[1]))
        layers.append(MoeLayer(path, index, _router_beside(model, path, shape[:2])))
    return layers


def _router_beside(model: PreTrainedModel, experts_path: str, shape: list[int]) -> str | None:
    block = experts_path.rpartition(".")[0]
    weights = dict(model.get_submodule(block).named_parameters())
    for name in ("gate", "router"):
        if f"{name}.weight" in weights and list(weights[f"{name}.weight"].shape) == shape:
            return f"{block}.{name}"
    return None
