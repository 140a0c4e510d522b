"""What a model's folder says of its tensors, read without transformers."""

import re
from pathlib import Path
from typing import Any

from slotwise.rdma.pack.checkpoint import MODELOPT_CONFIG, read_optional_json

LAYER = r"(?:^|\.)(?:layers|blocks)\.(?P<layer>\d+)\."
_DRAFT_HEAD = re.compile(r"(?:^|\.)mtp(?:_\w+)?\.")


def layer_number(name: str) -> int | None:
    """Of a tensor or a module. A draft head's layers are none of the model's."""
    match = re.search(LAYER, name)
    return int(match["layer"]) if match and not _DRAFT_HEAD.search(name) else None


class ModelConfig:
    """`config.json`, with the language model's keys on top. It may be absent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        whole = read_optional_json(folder / "config.json", dict[str, Any]) or {}
        text = whole.get("text_config")
        text = text if isinstance(text, dict) else {}
        self._keys = whole | {key: value for key, value in text.items() if value is not None}

    @property
    def quantization(self) -> dict[str, Any] | None:
        if not (stated := self._keys.get("quantization_config")):
            return read_optional_json(self._folder / MODELOPT_CONFIG, dict[str, Any])
        if not isinstance(stated, dict):
            raise ValueError(f"{self._folder / 'config.json'}: quantization_config is no object")
        return stated

    def loads(self, expert_tensor: str) -> bool:
        """A multi-token-prediction block is saved as one layer more, or under `mtp`."""
        if self._keys and _DRAFT_HEAD.search(expert_tensor):
            return False
        layer, depth = layer_number(expert_tensor), self._keys.get("num_hidden_layers")
        return layer is None or not isinstance(depth, int) or layer < depth
