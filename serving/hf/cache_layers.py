"""The layers of a `PagedCache`: they count columns, and keep any recurrent state."""

from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from slotwise.serving.hf.pass_cache import empty_layers, keeps_state


class Columns:
    """The batch as transformers counts it, with its padding."""

    def __init__(self, rows: int) -> None:
        self.real = torch.ones(rows, 0, dtype=torch.bool, device="cpu")  # [rows, columns]

    def __len__(self) -> int:
        return self.real.shape[1]


class ColumnLayer(CacheLayerMixin):
    """Stores nothing: the attention function appends keys and values as it attends."""

    is_croppable = True
    is_sliding = False

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self._columns = columns

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return len(self._columns) + query_length, 0

    def get_seq_length(self) -> int:
        return len(self._columns)

    def get_max_length(self) -> int:
        return -1


class StateLayer(LinearAttentionLayer, ColumnLayer):
    """Keeps state by row as stock does. The model's layer may attend as well."""

    is_compileable = False
    get_seq_length = ColumnLayer.get_seq_length

    def __init__(self, columns: Columns, number_of_states: int) -> None:
        ColumnLayer.__init__(self, columns)
        LinearAttentionLayer.__init__(self, number_of_states)


def new_layers(config: PreTrainedConfig, columns: Columns) -> list[Any]:
    return [
        StateLayer(columns, layer.number_of_states) if keeps_state(layer) else ColumnLayer(columns)
        for layer in empty_layers(config)
    ]
