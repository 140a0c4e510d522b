"""Finds what a model needs from a cache, and refuses what we lack by its name.

Configs spell head counts and sizes in many ways, so we watch the model run on one token instead.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache, PreTrainedModel

from slotwise.kvcache import PagedKvCache
from slotwise.serving.attention import MaskKind, UnsupportedFeature, inference, paged_attention

_PAGED_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class KvShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    shortest_window: int | None


_shapes: WeakKeyDictionary[PreTrainedModel, KvShape] = WeakKeyDictionary()


def unwrap(model: torch.nn.Module) -> PreTrainedModel:
    """The transformers model itself, which PEFT or torch.compile may have wrapped."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.can_generate():
            return module
    raise ValueError(f"{type(model).__name__} is not a transformers model that can generate")


def cache_argument(model: PreTrainedModel) -> str:
    """The name of the forward pass's cache argument, which changed within transformers 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def context_length(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)


def kv_shape(model: PreTrainedModel) -> KvShape:
    """Raises UnsupportedFeature for a model that cannot run on the paged cache."""
    if model not in _shapes:
        _check_config(model)
        _shapes[model] = _watch_one_token(model)
    return _shapes[model]


def new_pool(model: PreTrainedModel, **options: Any) -> PagedKvCache:
    """A cache that fits the model's layers, dtype and device."""
    shape = kv_shape(model)
    with inference():
        return PagedKvCache(
            num_layers=shape.num_layers,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            dtype=model.dtype,
            device=model.device,
            **options,
        )


def _check_config(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedFeature("cross-attention (encoder-decoder models)")
    generator: Any = model  # GenerationMixin is not among its declared bases
    if getattr(model, "_is_stateful", False) or not generator._supports_default_dynamic_cache():
        raise UnsupportedFeature("recurrent state (state-space and linear attention layers)")
    if others := set(getattr(config, "layer_types", None) or ()) - _PAGED_LAYER_TYPES:
        raise UnsupportedFeature(f"{' or '.join(sorted(others))} layers")
    if getattr(config, "kv_lora_rank", None):
        raise UnsupportedFeature("multi-head latent attention")
    if getattr(config, "alibi", False):
        raise UnsupportedFeature("ALiBi")
    if not model._can_set_attn_implementation():
        raise UnsupportedFeature("attention that bypasses transformers' AttentionInterface")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise UnsupportedFeature("a model spread over several devices")


class _Witness(DynamicCache):
    """Checks that each layer caches its keys and values once, then attends to just those."""

    def __init__(self) -> None:
        super().__init__()
        self.cached: list[torch.Tensor] = []
        self.shapes: list[torch.Size] = []
        self.windows: list[int] = []

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.cached += [keys, values]
        return keys, values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int | None, **_: Any
    ) -> torch.Tensor:
        if not self.cached:
            raise UnsupportedFeature("keys and values shared between layers")
        if [t.data_ptr() for t in self.cached] != [k.data_ptr(), v.data_ptr()]:
            raise UnsupportedFeature("keys or values that are transformed after they are cached")
        if k.shape != v.shape:
            raise UnsupportedFeature("keys and values of different head sizes")
        self.cached.clear()
        self.shapes.append(k.shape[2:])
        if window is not None:
            self.windows.append(window)
        return q.new_zeros(q.shape)


def _watch_one_token(model: PreTrainedModel) -> KvShape:
    witness = _Witness()
    with inference(), _evaluating(model), paged_attention(model.config, witness.attend):
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        try:
            model(input_ids=token, use_cache=True, **{cache_argument(model): witness})
        except (AttributeError, TypeError) as error:
            if MaskKind.__name__ not in str(error):
                raise
            raise UnsupportedFeature("layers that read the attention mask themselves") from error
    if witness.cached or not witness.shapes:
        raise UnsupportedFeature("attention that bypasses transformers' AttentionInterface")
    if len(set(witness.shapes)) > 1:
        raise UnsupportedFeature("layers that differ in their KV head count or size")
    heads, head_dim = witness.shapes[0]
    return KvShape(len(witness.shapes), heads, head_dim, min(witness.windows, default=None))


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
