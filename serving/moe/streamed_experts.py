"""Runs a transformers model's MoE layers on the slots of an expert cache."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from slotwise.kernels.moe.activation import Activation
from slotwise.rdma import ExpertClient, PeerError
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.moe.cached_experts import CachedExperts, Guess, guess_width
from slotwise.serving.moe.expert_activation import known_activation, own_activation
from slotwise.serving.moe.expert_layers import MoeLayer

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


def stream_experts(
    model: PreTrainedModel, layers: list[MoeLayer], experts: StreamedExperts
) -> None:
    """Takes the experts' parameters out of the model, and has it compute on the cache."""
    for layer, following in zip(layers, [*layers[1:], None], strict=True):
        module: Any = model.get_submodule(layer.path)
        for name in dict(module.named_parameters(recurse=False)):
            delattr(module, name)
        next_router = None
        if following and following.router:
            next_router = following.store_layer, model.get_submodule(following.router)
        vars(module)["_slotwise"] = _StreamedLayer(
            experts, layer.store_layer, known_activation(module), next_router
        )
        module.config._experts_implementation = IMPLEMENTATION
    vars(model)["streamed_experts"] = experts


@dataclass(frozen=True)
class _StreamedLayer:
    experts: StreamedExperts
    index: int
    activation: Activation | None
    next_router: tuple[int, Any] | None  # the next MoE layer's index, and its router

    def run(
        self, module: Any, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """`states` is [tokens, hidden]; `chosen` and `weights` are [tokens, top_k]."""
        if not self.experts._close.alive:
            raise PeerError("the model's connection to its experts is closed")
        activation = self.activation or own_activation(module)
        guess = self._guess(states, chosen.shape[1])
        return self.experts.run(self.index, states, chosen, weights, activation, guess)

    def _guess(self, states: torch.Tensor, top_k: int) -> Guess | None:
        """The residual stream changes slowly, so our input can stand in for the next layer's."""
        if not self.next_router:
            return None
        next_layer, router = self.next_router
        scores = linear(states.to(router.weight.dtype), router.weight)
        return Guess(next_layer, scores.topk(guess_width(top_k, scores.shape[1])).indices)


class _ForwardOnly(torch.autograd.Function):
    """Autograd would keep views of slots, which hold other experts by the backward pass."""

    @staticmethod
    def forward(ctx: Any, module: Any, *routed: torch.Tensor) -> torch.Tensor:
        return module._slotwise.run(module, *routed)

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
