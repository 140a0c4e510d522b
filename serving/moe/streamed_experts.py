"""Makes a transformers model's MoE layers call `CachedExperts`, through its ExpertsInterface."""

import copy
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from slotwise.kernels.moe.activation import Activation
from slotwise.rdma import ExpertClient, PeerError
from slotwise.rdma.pack.checkpoint import layer_number
from slotwise.rdma.store.manifest import Manifest
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.moe.cached_experts import (
    CachedExperts,
    ExpertShape,
    check_store_fits,
    predict_next_experts,
)
from slotwise.serving.moe.experts_modules import (
    as_linear,
    experts_modules,
    is_unrouted,
    known_activation,
    own_activation,
)

IMPLEMENTATION = "slotwise"


class StreamedExperts(CachedExperts):
    """`model.streamed_experts`: the model's expert cache, and the connection behind it."""

    def __init__(
        self,
        client: ExpertClient,
        slots: int,
        device: torch.device,
        connection: ExitStack,
        dtype: torch.dtype,
    ) -> None:
        """Takes over `connection`, whose exit closes `client`."""
        self._close = weakref.finalize(self, connection.close)
        super().__init__(client, slots, device, dtype)
        self.transport = client.transport

    def close(self) -> None:
        """Ends the connection. So does dropping the model, which also frees the slots."""
        self._close()

    def __deepcopy__(self, memo: dict) -> Self:
        """The experts are read-only, so copies of a model share one cache and one connection."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a streamed model holds a connection, and cannot be pickled: "
            "call load_model in each process"
        )


def match_layers(model: PreTrainedModel, store: Manifest) -> dict[str, int]:
    """Maps the path of each experts module to its layer of the store, or raises ValueError."""
    layers: dict[str, int] = {}
    source = store.model or "some model"
    mismatch = f"the store holds the experts of {source}, not of {model.name_or_path}"
    for path, module in experts_modules(model).items():
        number = layer_number(path)
        if store.is_packed and store.scheme.block and number not in store.moe_layer_to_model_layer:
            continue  # A quantised store lacks the layers that are in another scheme.
        experts, hidden, inter = as_linear(module, "down_proj").shape
        gated, biased = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
        shape = ExpertShape(experts, hidden, inter, gated, biased)
        index = check_store_fits(store, number, shape, mismatch, path)
        if store.source_interleaved == getattr(module, "is_concatenated", True):
            which = "store" if store.source_interleaved else "model"
            raise ValueError(f"{mismatch}: only the {which} has interleaving")
        if index in layers.values():
            raise UnsupportedFeature(f"streaming two sets of experts in layer {number}")
        layers[path] = index
    if not layers:
        raise ValueError(f"{mismatch}: it has none of the model's layers")
    return layers


def stream_experts(
    model: PreTrainedModel, layers: dict[str, int], experts: StreamedExperts
) -> None:
    """Takes the weights of these layers' experts out of the model, which then uses the cache."""
    modules = experts_modules(model)
    for path, module in modules.items():
        if path not in layers and hasattr(module, "config"):
            module.config = copy.copy(module.config)  # This layer keeps its implementation.
    next_router = None
    for path, index in reversed(layers.items()):
        module, router = modules[path], _find_router(model, path)
        if is_unrouted(module):
            model.set_submodule(path, _SkipZeroRows(model.config.get_text_config(), module))
            module = model.get_submodule(f"{path}.routed")
        for name in dict(module.named_parameters(recurse=False)):
            delattr(module, name)
        activation = known_activation(module)
        vars(module)["_slotwise"] = _StreamedLayer(experts, index, activation, next_router)
        module.config._experts_implementation = IMPLEMENTATION
        next_router = None if router is None else (index, router)
    vars(model)["streamed_experts"] = experts


def _find_router(model: PreTrainedModel, experts_path: str) -> torch.nn.Module | None:
    """The sibling of an experts module whose `weight` is `[experts, hidden]`.

    Without one nothing is prefetched for this layer, so each read waits for the layer's routing.
    """
    block = model.get_submodule(experts_path.rpartition(".")[0])
    shape = as_linear(model.get_submodule(experts_path), "down_proj").shape[:2]
    shapes = {name: weight.shape for name, weight in block.named_parameters()}
    names = (name for name in ("gate", "router") if shapes.get(f"{name}.weight") == shape)
    return next(map(block.get_submodule, names), None)


class _StreamedLayer(NamedTuple):
    experts: StreamedExperts
    store_layer: int
    activation: Activation | None
    next_router: tuple[int, Any] | None  # the next MoE layer's index, and its router


class _ForwardOnly(torch.autograd.Function):
    """Autograd would keep views of slots, which hold other experts by the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, module: Any, states: torch.Tensor, topk_ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        experts, layer, activation, next_router = module._slotwise
        if not experts._close.alive:
            raise PeerError("the model's connection to its experts is closed")
        guess = None
        if next_router:
            next_layer, router = next_router
            guess = predict_next_experts(states, next_layer, router.weight, topk_ids.shape[1])
        activation = activation or partial(own_activation, module)
        return experts.run(layer, states, topk_ids, weights, activation, guess)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedFeature("gradients through streamed experts")


def _forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    return _ForwardOnly.apply(module, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(IMPLEMENTATION, _forward)


@use_experts_implementation(is_transposed=True)
class _Routed(torch.nn.Module):
    def __init__(self, config: Any, unrouted: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(unrouted.down_proj), unrouted.act_fn
        self.gate_up_proj, self.down_proj = unrouted.gate_up_proj, unrouted.down_proj


class _SkipZeroRows(torch.nn.Module):
    """Replaces unrouted experts. They have no bias, so a row of zeros needs no expert."""

    def __init__(self, config: Any, unrouted: torch.nn.Module) -> None:
        super().__init__()
        self.routed = _Routed(config, unrouted)
        self.train(unrouted.training)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` and the result are `[experts * tokens, hidden]`."""
        live, out = rows.any(dim=-1).nonzero(), torch.zeros_like(rows)
        if len(live):
            topk_ids = live // (len(rows) // self.routed.num_experts)
            out[live[:, 0]] = self.routed(rows[live[:, 0]], topk_ids, rows.new_ones(live.shape))
        return out
