"""The attention and mask functions through which a transformers model reaches a step.

A model uses them only inside `run_paged`. Outside, and in other threads, it is the stock model.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.masks import Evidence, MaskKind, Reach, mask_kind
from slotwise.serving.hf.origin import is_from_transformers

Result = TypeVar("Result")

# Arguments by which a model asks its attention function for something that we cannot do.
_REFUSED_ARGUMENTS = {
    "sinks": "attention sinks that are not given as s_aux",
    "position_bias": "a position bias on attention scores",
    "alibi": "ALiBi",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class Options(NamedTuple):
    """What a layer asks of attention."""

    scale: float | None
    reaches: tuple[Reach, ...]  # any of them gives its mask
    soft_cap: float | None
    sinks: torch.Tensor | None
    # The layer's eager attention, which takes Q, K and V by head, and a mask to add to the scores.
    eager: Callable[..., tuple] | None = None


class Attention(Protocol):
    """Serves the layers of one forward pass."""

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes a layer's call of `Cache.update`, if the model was given a cache."""

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        """All four tensors are `[batch, tokens, heads, head_dim]`."""


class _Pass(NamedTuple):
    attention: Attention
    masks: Evidence


_pass: ContextVar[_Pass | None] = ContextVar("paged forward pass", default=None)
_locks: dict[int, threading.RLock] = {}  # by the id of a config, since configs compare by value
_stock_behind: dict[str, str] = {}  # by the name under which we stand in for it
# Layers are told apart by their order. Operators claim to write this, so the compiler keeps it.
with torch.inference_mode(False):
    TURN = torch.zeros((), device="cpu")


def run_paged(
    config: PreTrainedConfig,
    attention: Attention,
    forward: Callable[[], Result],
    *,
    masks: Evidence = Evidence.BLOCKS,
    experts: str | None = None,
) -> Result:
    """Calls `forward`, with `attention` serving the decoder that has this config.

    masks:   what may be looked at to judge them.
    experts: an experts implementation of transformers, for this pass alone.
    """
    # This is no context manager, because Ctrl-C can land on the way into an `__exit__`.
    context = copy_context()
    context.run(_pass.set, _Pass(attention, masks))
    with lock_of(config):
        stock = config.get_text_config(decoder=True)._attn_implementation
        return context.run(run_with, config, forward, _stand_in_for(stock), experts)


def run_with(
    config: PreTrainedConfig,
    forward: Callable[[], Result],
    attention: str,
    experts: str | None = None,
) -> Result:
    """Calls `forward` with these implementations in the decoder's config."""
    wanted = {"_attn_implementation_internal": attention}
    if experts:
        wanted["_experts_implementation_internal"] = experts
    settings = vars(config.get_text_config(decoder=True))
    with lock_of(config):
        stock = {name: settings[name] for name in wanted}
        try:
            settings.update(wanted)
            return forward()
        finally:
            settings.update(stock)  # calls no Python, so no signal handler can run first


def check_attention_function(model: PreTrainedModel) -> None:
    """We replace it, and no trial on a few tokens could show all that a user's own one does."""
    name = model.config.get_text_config(decoder=True)._attn_implementation or "eager"
    name = _stock_behind.get(name, name).removeprefix("paged|")
    attention = ALL_ATTENTION_FUNCTIONS.get(name) or _eager_attention_of(model.get_decoder())
    for function in attention, ALL_MASK_ATTENTION_FUNCTIONS.get(name):
        if function and not is_from_transformers(function):
            raise UnsupportedFeature(
                f"a custom function behind attn_implementation={name!r}, which may give other "
                "logits than softmax(QK)V does",
                'use one of transformers\' own, as with model.set_attn_implementation("sdpa")',
            )


def lock_of(config: PreTrainedConfig) -> threading.RLock:
    """Forward passes take turns, since ours change the config, which models may share."""
    config = config.get_text_config(decoder=True)
    if id(config) not in _locks:
        weakref.finalize(config, _locks.pop, id(config), None)
    return _locks.setdefault(id(config), threading.RLock())


def in_paged_pass() -> bool:
    return _pass.get() is not None


def current_attention() -> Attention | None:
    """None outside a paged pass."""
    current = _pass.get()
    return current.attention if current else None


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no inference tensors, which a later call could not update in place."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _stand_in_for(implementation: str | None) -> str:
    """The name of an implementation that is ours in a paged pass, and the given one elsewhere."""
    stock = _stock_behind.get(implementation or "", implementation) or "eager"
    # In hex, because models look for words such as "flash" in the name.
    name = f"slotwise-{stock.encode().hex()}"
    if name not in _stock_behind:
        AttentionInterface.register(name, partial(_attention, stock))
        AttentionMaskInterface.register(name, partial(_mask, stock))
        _stock_behind[name] = stock
    return name


def _mask(stock: str, /, **arguments: Any) -> object:
    if current := _pass.get():
        return mask_kind(arguments, current.masks)
    stock_mask = AttentionMaskInterface().get(stock)
    return stock_mask and stock_mask(**arguments)


def _attention(stock: str, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> tuple:
    # The compiler cannot read a context variable, but only a paged pass makes such a mask.
    if torch.compiler.is_compiling() and any(
        isinstance(each, MaskKind) for each in (*args, *kwargs.values())
    ):
        return _paged_attention(_attend_as_operator, None, *args, **kwargs), None
    eager = _eager_attention_of(module)
    if current := _pass.get():
        others = {name: value for name, value in kwargs.items() if name != "attention_mask"}
        eager = eager and partial(eager, module, **others)
        return _paged_attention(current.attention.attend, eager, *args, **kwargs), None
    return ALL_ATTENTION_FUNCTIONS.get(stock, eager)(module, *args, **kwargs)


def _eager_attention_of(module: torch.nn.Module) -> Any:
    """Each model's file has its own."""
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(f, "eager_attention_forward", None) for f in files)), None)


def _paged_attention(
    attend: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Options], torch.Tensor],
    eager: Callable[..., tuple] | None,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **arguments: Any,
) -> torch.Tensor:
    for name in arguments.keys() & _REFUSED_ARGUMENTS.keys():  # torch 2.11 traces only this form.
        if arguments[name] is not None:
            raise UnsupportedFeature(_REFUSED_ARGUMENTS[name])
    if not isinstance(attention_mask, MaskKind):
        raise UnsupportedFeature("a custom attention mask")
    if not attention_mask.reaches:
        raise UnsupportedFeature("an attention mask that is not causal")
    if dropout:
        raise UnsupportedFeature("attention dropout", "call model.eval()")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = Options(scaling, attention_mask.reaches, softcap or None, s_aux, eager)
    return attend(q, k, v, options)


def _attend_as_operator(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
) -> torch.Tensor:
    scale, reaches, soft_cap, sinks, _ = options
    windows, chunks = [r.window or 0 for r in reaches], [r.chunk or 0 for r in reaches]
    return _attend(q, k, v, scale, windows, chunks, soft_cap, sinks, TURN)


@torch.library.custom_op("slotwise_internal::attend", mutates_args=("turn",))
def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    windows: list[int],
    chunks: list[int],
    soft_cap: float | None,
    sinks: torch.Tensor | None,
    turn: torch.Tensor,
) -> torch.Tensor:
    attention = current_attention()
    assert attention is not None
    reaches = tuple(Reach(w or None, c or None) for w, c in zip(windows, chunks, strict=True))
    return attention.attend(q, k, v, Options(scale, reaches, soft_cap, sinks)).contiguous()


@_attend.register_fake
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> torch.Tensor:
    return v.new_empty(*q.shape[:-1], v.shape[-1])
