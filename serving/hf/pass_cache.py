"""The transformers `Cache` that a model gets for a single pass over one row of tokens."""

from typing import Any, TypeGuard

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache, LinearAttentionCacheLayerMixin, LinearAttentionLayer

from slotwise.serving.hf.attention import Attention


class PassCache(Cache):
    """Stores no keys. Its `layers` serve only layers that keep recurrent state.

    It claims to hold `past` tokens already. A model that counts positions from there may be given
    a tensor instead: see `offsets_of`.
    """

    def __init__(
        self, attention: Attention, layers: list[Any], past: int | torch.Tensor = 0
    ) -> None:
        super().__init__(layers=layers)
        self._attention = attention
        self._past = past

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._attention.update(key_states, value_states, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


def offsets_of(positions: torch.Tensor) -> torch.Tensor:
    """The `past` with which `arange(tokens) + past` gives each packed token its own position."""
    return positions - torch.arange(len(positions), device=positions.device)


def empty_layers(config: PreTrainedConfig) -> list[Any]:
    """Stock's cache layers, but those with state have nothing else."""
    return [
        LinearAttentionLayer(layer.number_of_states) if keeps_state(layer) else layer
        for layer in DynamicCache(config=config).layers
    ]


def keeps_state(layer: Any) -> TypeGuard[LinearAttentionCacheLayerMixin]:
    return isinstance(layer, LinearAttentionCacheLayerMixin)
