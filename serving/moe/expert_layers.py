"""Finds a model's MoE layers, and each one's place in an expert store."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import use_experts_implementation

from slotwise.rdma.pack.model_config import layer_number
from slotwise.rdma.store.manifest import ExpertManifest, FieldsManifest
from slotwise.serving.errors import UnsupportedFeature

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


class MoeLayer(NamedTuple):
    path: str  # of the experts module
    store_layer: int
    router: str | None  # the path of a module whose `weight` is [experts, hidden]


class _Form(NamedTuple):
    """What a model's experts and a store's must agree on."""

    shape: list[int]  # experts, hidden, inter
    gate: bool
    biases: bool
    interleaving: bool


def experts_modules(model: PreTrainedModel) -> dict[str, Any]:
    """The modules that hold a layer's experts as stacks, by path."""
    found = {path: module for path, module in model.named_modules() if holds_experts(module)}
    if not found:
        raise ValueError(
            f"{model.name_or_path} has no experts to stream: it is not a mixture-of-experts "
            "model that transformers runs through its ExpertsInterface"
        )
    for module in found.values():
        _check_streamable(module)
    return found


def holds_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, "is_transposed") or is_unrouted(module)


def _check_streamable(module: Any) -> None:
    matrices = EXPERT_WEIGHTS if getattr(module, "has_gate", True) else ("up_proj", "down_proj")
    biases = [f"{name}_bias" for name in matrices if getattr(module, "has_bias", False)]
    if odd := dict(module.named_parameters()).keys() ^ {*matrices, *biases}:
        raise UnsupportedFeature(f"streaming experts that have a {min(odd)}")
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedFeature("streaming experts that have norms")
    if "up_proj" in matrices and module.is_transposed:  # `pack` cannot tell that from the shapes
        raise UnsupportedFeature("streaming experts that are transposed and have no gate")


def place_layers(model: PreTrainedModel, store: ExpertManifest) -> list[MoeLayer]:
    """Raises ValueError if the store does not have experts of this model's layers and form.

    A quantised store lacks the layers that are in another scheme, and they get no place.
    """
    layers: list[MoeLayer] = []
    stored = _stored_form(store)
    source = getattr(store, "model", "some model")
    mismatch = f"the store holds the experts of {source}, not of {model.name_or_path}"
    for path, module in experts_modules(model).items():
        form = _module_form(module)
        if form.shape != stored.shape:
            raise ValueError(f"{mismatch}: its shape is {stored.shape}, not {form.shape}")
        for trait, ours, theirs in zip(_Form._fields, form, stored, strict=True):
            if ours != theirs:
                raise ValueError(f"{mismatch}: only the {'model' if ours else 'store'} has {trait}")
        if (number := layer_number(path)) not in store.moe_layer_to_model_layer:
            if isinstance(store, FieldsManifest) and store.scheme.block:
                continue
            raise ValueError(f"{mismatch}: it has nothing for {path}")
        index = store.moe_layer_to_model_layer.index(number)
        if any(layer.store_layer == index for layer in layers):
            raise UnsupportedFeature(f"streaming two sets of experts in layer {number}")
        layers.append(MoeLayer(path, index, _router_beside(model, path, form.shape[:2])))
    if not layers:
        raise ValueError(f"{mismatch}: it has none of the model's layers")
    return layers


def _module_form(module: Any) -> _Form:
    down = module.down_proj.mT if getattr(module, "is_transposed", True) else module.down_proj
    gate, biases = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
    return _Form(list(down.shape), gate, biases, not getattr(module, "is_concatenated", True))


def _stored_form(store: ExpertManifest) -> _Form:
    fields = store.layout.fields
    return _Form(
        [store.num_experts, store.hidden, store.inter],
        gate=any(name.startswith("gate") for name in fields),
        biases=any(name.endswith("_bias") for name in fields),
        interleaving=getattr(store, "source_interleaved", False),
    )


def _router_beside(model: PreTrainedModel, experts_path: str, shape: list[int]) -> str | None:
    block = experts_path.rpartition(".")[0]
    weights = dict(model.get_submodule(block).named_parameters())
    for name in ("gate", "router"):
        if f"{name}.weight" in weights and list(weights[f"{name}.weight"].shape) == shape:
            return f"{block}.{name}"
    return None


def is_unrouted(module: torch.nn.Module) -> bool:
    """As Llama 4's: every expert is given every token, as zeros unless it was chosen."""
    stacks = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return (
        tuple(stacks) == EXPERT_WEIGHTS
        and hasattr(module, "act_fn")
        and len(inspect.signature(module.forward).parameters) == 1
    )


def ready_to_stream(model: PreTrainedModel, layers: list[MoeLayer]) -> list[MoeLayer]:
    """Puts these layers' experts behind the ExpertsInterface, and says where they are now."""
    for path, module in experts_modules(model).items():
        if hasattr(module, "config") and all(layer.path != path for layer in layers):
            module.config = copy.copy(module.config)  # so that it keeps its implementation
    routed = []
    for layer in layers:
        if is_unrouted(module := model.get_submodule(layer.path)):
            model.set_submodule(layer.path, _SkipZeroRows(model.config.get_text_config(), module))
            layer = layer._replace(path=f"{layer.path}.routed")
        routed.append(layer)
    return routed


@use_experts_implementation(is_transposed=True)
class _Routed(torch.nn.Module):
    def __init__(self, config: Any, unrouted: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(unrouted.down_proj), unrouted.act_fn
        self.gate_up_proj, self.down_proj = unrouted.gate_up_proj, unrouted.down_proj


class _SkipZeroRows(torch.nn.Module):
    """Experts with no bias turn zeros into zeros, so only the other rows need an expert."""

    def __init__(self, config: Any, unrouted: torch.nn.Module) -> None:
        super().__init__()
        self.routed = _Routed(config, unrouted)
        self.train(unrouted.training)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """`[experts * tokens, hidden]`, in and out."""
        live, out = rows.any(dim=-1).nonzero(), torch.zeros_like(rows)
        if len(live):
            chosen = live // (len(rows) // self.routed.num_experts)
            out[live[:, 0]] = self.routed(rows[live[:, 0]], chosen, rows.new_ones(live.shape))
        return out
