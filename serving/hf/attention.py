"""Routes a transformers model's attention to one step of the paged cache.

`run_paged` makes the model's layers call `_attention`, which calls `StepAttention.attend`, which
calls `Step.attend`. Outside `run_paged`, and in other threads, the model is the stock model.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import Cache, LinearAttentionCacheLayerMixin, LinearAttentionLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from slotwise.kvcache import LayerSpec, Step
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.cpu_linear import linear_patches
from slotwise.serving.hf.masks import CausalMask, MaskCheck, MaskKind, mask_kind
from slotwise.serving.hf.mla import Expansion, absorb_into_queries, expand_output
from slotwise.serving.hf.modules import Patch, Result, is_from_transformers, run_patched

# With these arguments, a model asks its attention function for something that we cannot do.
_REFUSED_ARGUMENTS = {
    "sinks": "attention sinks that are not given as s_aux",
    "position_bias": "a position bias on attention scores",
    "alibi": "ALiBi",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class AttentionArgs(NamedTuple):
    """Holds what a layer passes to its attention function, besides Q, K and V."""

    scale: float | None
    masks: tuple[CausalMask, ...]  # Each of them equals the layer's mask.
    soft_cap: float | None
    sinks: Tensor | None
    call: tuple[nn.Module, dict[str, Any]] | None  # the layer and its kwargs, unless it is compiled


class Attention:
    """Serves the layers of one forward pass. This base returns zeros, for a pass of padding."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        """Takes a layer's call of `Cache.update`, if the model was given a cache."""
        return keys, values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        """Q, K, V and the result are `[batch, tokens, heads, head_dim]`."""
        return v.new_zeros(*q.shape[:-1], v.shape[-1])


@dataclass(eq=False)
class StepAttention(Attention):
    """Serves one forward pass from one step. It tells the layers apart by the order of their calls.

    `real_tokens` indexes the flattened batch if that holds padding. Padding is neither stored nor
    attended from, and its output is zero.
    """

    step: Step
    layers: Sequence[LayerSpec]
    expansions: Sequence[Expansion | None]
    dtype: torch.dtype
    real_tokens: Tensor | None = None

    def __post_init__(self) -> None:
        self._layer = 0
        self._is_partly_mla = None in self.expansions and any(self.expansions)
        self._latent: Tensor  # `update` sets it for the `attend` that follows.

    def update(self, keys: Tensor, values: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        # A compiled layer that read its own index could not share its code with the others.
        if self.expansions[self._layer if self._is_partly_mla else 0] is None:
            return keys, values
        latent = torch.cat([keys, values], -1).transpose(1, 2)
        if torch.compiler.is_compiling():
            _set_latent_op(latent, _ORDER)
        else:
            self._latent = latent
        # The layer expands what it gets back, which we do not need, so it gets a single token.
        return keys[:1, :, :1], values[:1, :, :1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        layer, scale = self._layer, args.scale
        spec, expansion = self.layers[layer], self.expansions[layer]
        if (spec.window, spec.chunk) not in args.masks or spec.soft_cap != args.soft_cap:
            raise UnsupportedFeature("a window, chunk or soft cap that changes between passes")
        stores = spec.shares_kv_with is None
        if not stores and (dropped := k.shape[1] - q.shape[1]):
            # The layer kept only its last queries, but the step is planned for all of them.
            q = nn.functional.pad(q, (0, 0, 0, 0, dropped, 0))
            return self.attend(q, k, v, args)[:, dropped:]
        queries = self._pack(q)
        if expansion is None:
            keys, values = (self._pack(k), self._pack(v)) if stores else (None, None)
            out = self.step.attend(layer, queries, keys, values, scale, sinks=args.sinks)
        else:
            w_uk, w_uv = expansion.matrices(queries.shape[1], like=queries)
            scale = q.shape[-1] ** -0.5 if scale is None else scale
            queries = absorb_into_queries(queries, w_uk).to(self.dtype)
            latent = self._pack(self._latent)
            out = self.step.attend(layer, queries, latent, None, scale, sinks=args.sinks)
            out = expand_output(out, w_uv)
        self._layer += 1
        rows, tokens = q.shape[:2]
        if self.real_tokens is not None:
            padded = out.new_zeros(rows * tokens, *out.shape[1:])
            out = padded.index_copy_(0, self.real_tokens, out)
        return out.view(rows, tokens, *out.shape[1:]).to(v.dtype)

    def _pack(self, states: Tensor) -> Tensor:
        # Under autocast, states come in another dtype than the model's.
        states = states.flatten(0, 1).to(self.dtype)
        return states if self.real_tokens is None else states[self.real_tokens]


_attention_of_pass: ContextVar[Attention | None] = ContextVar("attention", default=None)
_mask_check: ContextVar[MaskCheck | None] = ContextVar("mask check", default=None)
_locks: dict[int, threading.RLock] = {}  # by the id of a config, because configs compare by value
_stock_names: dict[str, str] = {}  # by the name of our implementation that wraps each


def run_paged(
    config: PreTrainedConfig,
    attention: Attention,
    forward: Callable[[], Result],
    *,
    mask_check: MaskCheck = MaskCheck.BLOCKS,
    experts: str | None = None,
    linears: Sequence[nn.Linear] = (),
) -> Result:
    """Calls `forward`, with `attention` serving the decoder that has this config.

    experts: an experts implementation of transformers, for this pass alone.
    linears: the result of `find_cpu_linears`.
    """
    context = copy_context()
    context.run(_attention_of_pass.set, attention)
    context.run(_mask_check.set, mask_check)
    with lock_of(config):
        name = _register(config.get_text_config(decoder=True)._attn_implementation)
        patches = implementation_patches(config, name, experts) + linear_patches(linears)
        return context.run(run_patched, patches, forward)


def implementation_patches(
    config: PreTrainedConfig, attention: str | None = None, experts: str | None = None
) -> list[Patch]:
    """Sets the decoder's implementations of attention and of experts, where they are given."""
    settings = vars(config.get_text_config(decoder=True))
    wanted = {"attn": attention, "experts": experts}.items()
    return [(settings, f"_{kind}_implementation_internal", name) for kind, name in wanted if name]


def current_attention() -> Attention | None:
    """Returns None outside `run_paged`."""
    return _attention_of_pass.get()


def lock_of(config: PreTrainedConfig) -> threading.RLock:
    """Forward passes take turns, because ours patch the config, which models may share."""
    config = config.get_text_config(decoder=True)
    if id(config) not in _locks:
        weakref.finalize(config, _locks.pop, id(config), None)
    return _locks.setdefault(id(config), threading.RLock())


@contextmanager
def inference() -> Iterator[None]:
    """Disables gradients, and inference tensors too, which a later call could not update."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def check_attention_function(model: PreTrainedModel) -> None:
    """Refuses a user's own function. We replace it, and no dummy run shows all that it does."""
    name = model.config.get_text_config(decoder=True)._attn_implementation or "eager"
    name = _stock_names.get(name, name).removeprefix("paged|")
    attention = ALL_ATTENTION_FUNCTIONS.get(name) or eager_attention_of(model.get_decoder())
    for function in attention, ALL_MASK_ATTENTION_FUNCTIONS.get(name):
        if function and not is_from_transformers(function):
            raise UnsupportedFeature(
                f"a custom function behind attn_implementation={name!r}, which may give other "
                "logits than softmax(QK)V does",
                'use one of transformers\' own, as with model.set_attn_implementation("sdpa")',
            )


def eager_attention_of(module: nn.Module) -> Any:
    """Each model's file defines its own `eager_attention_forward`."""
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(f, "eager_attention_forward", None) for f in files)), None)


def _register(implementation: str | None) -> str:
    """Registers an implementation that is paged inside `run_paged`, and stock elsewhere."""
    stock = _stock_names.get(implementation or "", implementation) or "eager"
    # The name is in hex, because models look for words such as "flash" in it.
    name = f"slotwise-{stock.encode().hex()}"
    if name not in _stock_names:
        AttentionInterface.register(name, partial(_attention, stock))
        AttentionMaskInterface.register(name, partial(_mask, stock))
        _stock_names[name] = stock
    return name


def _mask(stock: str, /, **arguments: Any) -> object:
    if check := _mask_check.get():
        return mask_kind(arguments, check)
    stock_mask = AttentionMaskInterface().get(stock)
    return stock_mask and stock_mask(**arguments)


def _attention(stock: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple:
    # The compiler cannot read a context variable, but only a paged pass makes such a mask.
    if torch.compiler.is_compiling() and any(
        isinstance(each, MaskKind) for each in (*args, *kwargs.values())
    ):
        q, k, v, (scale, masks, soft_cap, sinks, _) = _parse_call(None, *args, **kwargs)
        windows, chunks = [m.window or 0 for m in masks], [m.chunk or 0 for m in masks]
        return _attend_op(q, k, v, scale, windows, chunks, soft_cap, sinks, _ORDER), None
    if attention := current_attention():
        return attention.attend(*_parse_call((module, kwargs), *args, **kwargs)), None
    return ALL_ATTENTION_FUNCTIONS.get(stock, eager_attention_of(module))(module, *args, **kwargs)


def _parse_call(
    call: tuple[nn.Module, dict[str, Any]] | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor, Tensor, AttentionArgs]:
    """Turns the arguments of transformers' attention functions into those of `attend`."""
    # torch 2.11 traces only this form. Sorting makes every run name the same feature.
    for name in sorted(others.keys() & _REFUSED_ARGUMENTS.keys()):
        if others[name] is not None:
            raise UnsupportedFeature(_REFUSED_ARGUMENTS[name])
    if not isinstance(attention_mask, MaskKind):
        raise UnsupportedFeature("a custom attention mask")
    if not attention_mask.equals:
        raise UnsupportedFeature("an attention mask that is not causal")
    if dropout:
        raise UnsupportedFeature("attention dropout", "call model.eval()")
    args = AttentionArgs(scaling, attention_mask.equals, softcap or None, s_aux, call)
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), args


# This dummy mutated argument stops torch.compile from reordering the two operators' calls.
with torch.inference_mode(False):
    _ORDER = torch.zeros((), device="cpu")


@torch.library.custom_op("slotwise_internal::attend", mutates_args=("order",))
def _attend_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    windows: list[int],
    chunks: list[int],
    soft_cap: float | None,
    sinks: Tensor | None,
    order: Tensor,
) -> Tensor:
    attention = current_attention()
    assert attention is not None
    masks = tuple(CausalMask(w or None, c or None) for w, c in zip(windows, chunks, strict=True))
    args = AttentionArgs(scale, masks, soft_cap, sinks, call=None)
    return attention.attend(q, k, v, args).contiguous()


@_attend_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
    return v.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("slotwise_internal::set_latent", mutates_args=("order",))
def _set_latent_op(latent: Tensor, order: Tensor) -> None:
    """Compiled code would set an attribute only at its end, and it reuses its tensors' memory."""
    attention = current_attention()
    assert isinstance(attention, StepAttention)
    attention._latent = latent.clone()


class PassThroughCache(Cache):
    """A transformers cache that hands keys and values to `attention`, for a single forward pass.

    Its `layers` serve only recurrent layers. It claims to hold `past` tokens already, and a model
    that counts positions from there may be given the result of `offsets_of`.
    """

    def __init__(self, attention: Attention, layers: list[Any], past: int | Tensor = 0) -> None:
        super().__init__(layers=layers)
        self._attention = attention
        self._past = past

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._attention.update(key_states, value_states, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


def offsets_of(positions: Tensor) -> Tensor:
    """Returns the `past` for which `arange(tokens) + past` is each packed token's position."""
    return positions - torch.arange(len(positions), device=positions.device)


def empty_layers(config: PreTrainedConfig) -> list[Any]:
    """Returns the layers of transformers' own cache. A recurrent one keeps only its state."""
    return [
        LinearAttentionLayer(layer.number_of_states) if is_recurrent(layer) else layer
        for layer in DynamicCache(config=config).layers
    ]


def is_recurrent(cache_layer: Any) -> TypeGuard[LinearAttentionCacheLayerMixin]:
    return isinstance(cache_layer, LinearAttentionCacheLayerMixin)
