"""Runs a model on a few tokens."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import Cache, PreTrainedModel

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import current_attention, inference, run_paged
from slotwise.serving.hf.masks import READS_MASK, MaskKind
from slotwise.serving.hf.pass_cache import PassCache, empty_layers
from slotwise.serving.hf.witness import Call, Reference

Result = TypeVar("Result")

_TOKENS = 4


def cache_argument(model: PreTrainedModel) -> str:
    """The name of the forward pass's cache argument, which changed within transformers 5."""
    return "cache" if takes(model, "cache") else "past_key_values"


def takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def in_order(model: PreTrainedModel) -> torch.Tensor:
    return torch.arange(_TOKENS, device=model.device)


def new_cache(
    model: PreTrainedModel, attention: Reference, past: int | torch.Tensor = 0
) -> PassCache:
    return PassCache(attention, empty_layers(model.config), past)


def trace(model: PreTrainedModel, attention: Reference, cache: Cache | None) -> list[torch.Tensor]:
    """The logits, and then what each layer attended with."""
    forward = partial(logits, model, attention.positions, cache)
    try:
        return [run_paged(model.config, attention, forward), *attention.trace]
    except (AttributeError, TypeError) as error:
        if MaskKind.__name__ not in str(error):
            raise
        raise UnsupportedFeature(READS_MASK) from error


def watched_trace(
    model: PreTrainedModel, attention: Reference, cache: Cache, see: Callable[[Call], None]
) -> list[torch.Tensor]:
    """`see` is told of each module as it returns."""

    def hook(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], _: Any) -> None:
        if current_attention() is attention:
            see(Call(module, args, kwargs))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        return trace(model, attention, cache)


def logits(model: PreTrainedModel, positions: torch.Tensor, cache: Cache | None) -> torch.Tensor:
    """In order of position. The tokens avoid the vocabulary's ends, where special ones lie."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    inputs: dict[str, Any] = {"input_ids": (vocabulary // 3 + positions[None]) % vocabulary}
    if takes(model, "position_ids"):
        inputs["position_ids"] = positions[None]
    if cache is None:
        inputs |= {"use_cache": False, "attention_mask": torch.ones_like(positions[None])}
    else:
        inputs |= {"use_cache": True, cache_argument(model): cache}
    return evaluate(model, partial(model, **inputs)).logits[:, positions.argsort()]


def evaluate(model: PreTrainedModel, forward: Callable[[], Result]) -> Result:
    """With no dropout, gradients or autocast, whatever the caller has switched on."""
    training = [vars(module) for module in model.modules() if module.training]
    try:
        for module in training:
            module["training"] = False
        with inference(), torch.autocast(model.device.type, enabled=False):
            return forward()
    finally:
        for module in training:
            module["training"] = True
