"""Notices when a model's weights change, so that no prefix or graph outlives them."""

import hashlib
from typing import Any

import torch
from transformers import PreTrainedModel

from slotwise.serving.attention import UnsupportedFeature


class WeightWatch:
    """`name` stands for the function that the model computes.

    PEFT adapters go by their contents, since new weights often come under an old name, and so an
    adapter that returns finds its prefixes again. Base weights are too large to read: they go by
    their addresses and torch's version counters.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.name = 0, b""
        self._model = model
        self._adapted: dict[str, Any] = {}
        self._seen_at_a_glance: list[object] = []
        self._base: list[tuple[int, int]] = []
        self._storage: list[torch.Tensor] = []
        self._configs: list[object] = []

    def changed(self, look_closely: bool) -> bool:
        """A glance sees an adapter loaded, chosen or disabled. A close look reads its weights."""
        if not look_closely and self._glance() == self._seen_at_a_glance:
            return False
        before = self.name, [tensor.data_ptr() for tensor in self._storage]
        modules = self._model.named_modules()
        self._adapted = {path: m for path, m in modules if hasattr(m, "adapter_layer_names")}
        self._seen_at_a_glance = self._glance()
        parameters = dict(self._model.named_parameters())
        base = [
            (parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version)
            for path, parameter in parameters.items()
            if self._adapters().keys().isdisjoint(path.split("."))
        ]
        self.name = self.name[0] + (base != self._base), self._adapter_digest(parameters)
        self._base = base
        # Held so that their addresses are not reused, nor freed under a captured graph.
        self._storage = [parameter.detach() for parameter in parameters.values()]
        self._configs = list(self._adapters().values())
        return before != (self.name, [tensor.data_ptr() for tensor in self._storage])

    def _adapters(self) -> dict:
        return getattr(self._model, "peft_config", {})

    def _active_adapters(self) -> list[str]:
        layer = next(iter(self._adapted.values()), None)
        return [] if layer is None or layer.disable_adapters else list(layer.active_adapters)

    def _glance(self) -> list[object]:
        return [*map(id, self._adapters().values()), *self._active_adapters()]

    def _adapter_digest(self, parameters: dict[str, torch.nn.Parameter]) -> bytes:
        digest = hashlib.sha256()
        for adapter in self._active_adapters():
            if getattr(self._adapters().get(adapter), "alora_invocation_tokens", None):
                raise UnsupportedFeature("activated LoRA in the engine")
            for path, layer in self._adapted.items():
                digest.update(repr((path, getattr(layer, "scaling", {}).get(adapter))).encode())
            for path, parameter in parameters.items():
                if adapter in path.split("."):
                    digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.digest()
