"""Finds what a model needs from a cache, and refuses what we lack by its name.

Configs spell head counts and sizes in many ways, so we watch the model run on a few tokens instead.
Its logits must then be stock's, which catches features that nobody here has heard of.
"""

import sys
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from transformers import DynamicCache, PreTrainedModel

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf import trial
from slotwise.serving.hf.attention import check_attention_function, lock_of, run_with
from slotwise.serving.hf.hooks import hook_ids
from slotwise.serving.hf.rounding import Pair, agree
from slotwise.serving.hf.shape import KvShape
from slotwise.serving.hf.witness import Witness

_ATTENDING = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "hybrid",
    "hybrid_sliding",
}
_NOT_ATTENDING = {"linear_attention", "conv", "mlp", "moe"}
_SPARSE = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}
_BYPASS = "attention that bypasses transformers' AttentionInterface"

_shapes: WeakKeyDictionary[PreTrainedModel, tuple[object, KvShape]] = WeakKeyDictionary()


def unwrap(model: torch.nn.Module) -> PreTrainedModel:
    """The transformers model itself, which PEFT or torch.compile may have wrapped."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a loaded transformers model, not a {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.can_generate():
            return module
    raise ValueError(f"{type(model).__name__} is not a transformers model that can generate")


def kv_shape(model: PreTrainedModel) -> KvShape:
    """Raises UnsupportedFeature for a model that cannot run on the paged cache."""
    _check_config(model)
    check_attention_function(model)
    with lock_of(model.config):
        signature, shape = _shapes.get(model, (None, None))
        if shape is None or signature != _signature(model, shape):
            shape = _probe(model)
            _shapes[model] = _signature(model, shape), shape
    return shape


def _signature(model: PreTrainedModel, shape: KvShape) -> object:
    """What people change in a loaded model that calls for a new probe, such as its window."""
    config = vars(model.config.get_text_config(decoder=True)).copy()
    layers = [module for module in model.modules() if "layer_idx" in vars(module)]
    maps = [each.module for each in shape.expansions if each]
    in_its_file = vars(sys.modules[type(model.get_decoder()).__module__])
    return (
        [id(each) for each in in_its_file.values() if callable(each)],
        {name: value for name, value in config.items() if not name.startswith("_")},
        [(ref(m), id(vars(m).get("forward", type(m).forward))) for m in layers + maps],
        list(map(hook_ids, maps)),
    )


def _probe(model: PreTrainedModel) -> KvShape:
    shape, pairs = _run_beside_stock(model)
    if not agree(model, pairs, lambda: _run_beside_stock(model)[1]):
        raise UnsupportedFeature("attention that gives other logits than softmax(QK)V does")
    return shape


def _run_beside_stock(model: PreTrainedModel) -> tuple[KvShape, list[Pair]]:
    witness = Witness(model, trial.in_order(model))
    cache = trial.new_cache(model, witness)
    (ours,) = trial.watched_trace(model, witness, cache, witness.calls.append)
    if witness.pending or not witness.layers:
        raise UnsupportedFeature(_BYPASS)
    stock_cache = DynamicCache(config=model.config)
    forward = partial(trial.logits, model, witness.positions, stock_cache)
    pairs = [*witness.outputs, (ours, run_with(model.config, forward, "eager"))]
    numbers = tuple(cached.number for cached in witness.cached)
    unmasked = [
        kept
        for number, layer in zip(numbers, witness.layers, strict=True)
        if (kept := getattr(stock_cache.layers[number], "sliding_window", None))
        and (not layer.reach or layer.reach > kept)
    ]
    shortest = min(unmasked, default=None)
    return KvShape(tuple(witness.layers), tuple(witness.expansions), numbers, shortest), pairs


def _check_config(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedFeature("cross-attention (encoder-decoder models)")
    generator: Any = model  # GenerationMixin is not among its declared bases
    if not generator._supports_default_dynamic_cache():
        raise UnsupportedFeature("recurrent state in a cache of the model's own")
    _check_layer_types(set(getattr(config, "layer_types", None) or ()))
    if getattr(config, "alibi", False):
        raise UnsupportedFeature("ALiBi")
    if not model._can_set_attn_implementation():
        raise UnsupportedFeature(_BYPASS)
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise UnsupportedFeature("a model spread over several devices")


def _check_layer_types(kinds: set[str]) -> None:
    if kinds & _SPARSE:
        raise UnsupportedFeature("sparse attention (layers with an indexer)")
    if others := kinds - _ATTENDING - _NOT_ATTENDING:
        raise UnsupportedFeature(f"{' or '.join(sorted(others))} layers")
    if kinds and not kinds & _ATTENDING:
        raise UnsupportedFeature("recurrent state with no attention", "there is nothing to page")
