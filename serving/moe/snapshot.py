"""Undoes whatever was done to a model's structure, wherever that was cut short."""

import copy
from typing import Any

import torch


class Snapshot:
    """Each module's attributes, children and parameters, by reference. No tensor is copied."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._contents: list[tuple[Any, Any]] = [
            (container, copy.copy(container))
            for module in model.modules()
            for container in (vars(module), *vars(module).values())
            if isinstance(container, dict | set | list)
        ]
        self._trainable = [(weight, weight.requires_grad) for weight in model.parameters()]

    def restore(self) -> None:
        # In place, since a hook's handle refers to the very dict that holds the hook.
        for container, contents in self._contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for weight, trainable in self._trainable:
            weight.requires_grad = trainable
