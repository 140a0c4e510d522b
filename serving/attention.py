"""The attention and mask functions through which a transformers model reaches a step.

A model uses them only inside `paged_attention`. Outside, it is the stock model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from slotwise.kvcache import Step

IMPLEMENTATION = "slotwise"

# Arguments by which a model asks its attention function for something that we cannot do.
_REFUSED_ARGUMENTS = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias on attention scores",
    "alibi": "ALiBi",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}

# Takes q, k, v as [batch, tokens, heads, head_dim], then scale, window and soft_cap by name.
Attend = Callable[..., torch.Tensor]

_attend: ContextVar[Attend] = ContextVar("attend")


class UnsupportedFeature(ValueError):
    """The model, or this call of it, needs something that paged attention does not do."""

    def __init__(self, feature: str, advice: str = "") -> None:
        super().__init__(f"slotwise does not support {feature}" + (advice and f": {advice}"))


@dataclass(frozen=True)
class MaskKind:
    """Travels from the mask function to each layer, in place of a mask tensor."""

    causal: bool
    window: int | None


class StepAttention:
    """Serves one forward pass from one step, a layer a call.

    `real_tokens` indexes the flattened batch where it holds padding. Padding is neither stored nor
    attended from, and its output is zero.
    """

    def __init__(
        self, step: Step, dtype: torch.dtype, real_tokens: torch.Tensor | None = None
    ) -> None:
        self._step = step
        self._dtype = dtype
        self._real_tokens = real_tokens
        self._layer = 0

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        out = self._step.attend(self._layer, self._pack(q), self._pack(k), self._pack(v), **options)
        self._layer += 1
        if self._real_tokens is not None:
            padded = out.new_zeros(q.shape[0] * q.shape[1], *out.shape[1:])
            out = padded.index_copy_(0, self._real_tokens, out)
        return out.view_as(q).to(v.dtype)

    def _pack(self, states: torch.Tensor) -> torch.Tensor:
        # Under autocast, states come in another dtype than the model's.
        states = states.flatten(0, 1).to(self._dtype)
        return states if self._real_tokens is None else states[self._real_tokens]


@contextmanager
def paged_attention(config: PreTrainedConfig, attend: Attend) -> Iterator[None]:
    """Sends the attention of the decoder that has this config to `attend`."""
    config = config.get_text_config(decoder=True)
    stock = config._attn_implementation
    token = _attend.set(attend)
    config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = stock
        _attend.reset(token)


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no inference tensors, which a later call could not update in place."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _current_attend() -> Attend:
    attend = _attend.get(None)
    if attend is None:
        raise RuntimeError("another thread is running this model on a slotwise cache")
    return attend


def _mask(
    mask_function: Callable, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskKind:
    _current_attend()
    # The window is read here because not every windowed model tells its attention function.
    plain = sliding_window_causal_mask_function(local_size) if local_size else causal_mask_function
    # Some models ask for masks that no layer uses, so none is refused yet.
    return MaskKind(not use_vmap and mask_function.__code__ is plain.__code__, local_size)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    attend = _current_attend()
    for name in arguments.keys() & _REFUSED_ARGUMENTS:
        if arguments[name] is not None:
            raise UnsupportedFeature(_REFUSED_ARGUMENTS[name])
    if not isinstance(attention_mask, MaskKind):
        raise UnsupportedFeature("a custom attention mask")
    if not attention_mask.causal:
        raise UnsupportedFeature("an attention mask that is not causal")
    if dropout:
        raise UnsupportedFeature("attention dropout", "call model.eval()")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attend(q, k, v, scale=scaling, window=attention_mask.window, soft_cap=softcap), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
