"""The attention on which the probe runs a model. It needs no pool or kernel."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from slotwise.kvcache import LayerSpec
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import Options
from slotwise.serving.hf.mla import Expansion
from slotwise.serving.hf.rounding import TOLERANCE, Pair, relative_error, wider

_TRANSFORMED = "keys or values that are transformed after they are cached"


class Call(NamedTuple):
    """A module's forward pass, as a hook saw it."""

    module: torch.nn.Module
    args: tuple
    kwargs: dict[str, Any]


class Cached(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    number: int

    def are(self, k: torch.Tensor, v: torch.Tensor) -> bool:
        return _is_view(k, self.keys.transpose(1, 2)) and _is_view(v, self.values.transpose(1, 2))


class Reference:
    """Attends over one row of tokens that stand at `positions`, which count from 0 in any order."""

    def __init__(self, positions: torch.Tensor) -> None:
        self.positions = positions
        self.trace: list[torch.Tensor] = []  # each layer's queries and keys, in order of position

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        # Tokens are sorted first, so that their order in the row changes no rounding.
        q, k, v = (states[:, self.positions.argsort()] for states in (q, k, v))
        self.trace += q, k
        return _softmax_attention(q, k, v, options)[:, self.positions].to(v.dtype).contiguous()


class Isolated(Reference):
    """Each token is a request of its own, and so attends to its own value alone."""

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2).contiguous()


class Witness(Reference):
    """Tells each layer's kind, from how what it attends to relates to what was cached.

    The model goes on with its own eager attention's output, so that it rounds as stock does.
    `calls` must grow as the modules of `model` return.
    """

    def __init__(self, model: torch.nn.Module, positions: torch.Tensor) -> None:
        super().__init__(positions)
        self._model = model
        self.calls: list[Call] = []
        self.pending: list[Cached] = []  # cached, and not yet attended to
        self.outputs: list[Pair] = []  # our attention's and the model's, in a wider dtype
        self.cached: list[Cached] = []  # these three have an entry for each layer
        self.layers: list[LayerSpec] = []
        self.expansions: list[Expansion | None] = []

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = keys.contiguous(), values.contiguous()  # Stock's cache returns them so.
        self.pending.append(Cached(keys, values, number))
        self.calls.clear()
        return keys, values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        self._add_layer(k, v, options)
        ours = _softmax_attention(q, k, v, options)
        if options.eager is None:
            return ours.to(v.dtype).contiguous()
        self.outputs.append((ours, _eager_attention(q, k, v, options, ours.dtype)))
        return _eager_attention(q, k, v, options, v.dtype)

    def _add_layer(self, k: torch.Tensor, v: torch.Tensor, options: Options) -> None:
        if len(self.pending) > 1:
            raise UnsupportedFeature("a layer that caches more than its keys and values")
        (window, chunk), sinks = options.reaches[0], options.sinks is not None
        spec = LayerSpec(k.shape[2], k.shape[3], window, options.soft_cap, v.shape[3], sinks, chunk)
        expansion = None
        if not self.pending:
            source = self._source_of(k, v)
            cached, spec = self.cached[source], replace(spec, shares_kv_with=source)
        elif not (cached := self.pending.pop()).are(k, v):
            expansion = self._expansion(cached, k, v)
            latent, rotary = cached.keys.shape[-1], cached.values.shape[-1]
            sizes: dict[str, Any] = {"head_dim": latent + rotary, "v_head_dim": latent}
            spec = replace(spec, num_kv_heads=1, latent=True, **sizes)
        self.cached.append(cached)
        self.layers.append(spec)
        self.expansions.append(expansion)

    def _source_of(self, k: torch.Tensor, v: torch.Tensor) -> int:
        for layer, cached in enumerate(self.cached):
            if cached.are(k, v):
                return layer
        raise UnsupportedFeature("attention to keys and values that no layer caches")

    def _expansion(self, cached: Cached, k: torch.Tensor, v: torch.Tensor) -> Expansion:
        """The outermost module that was given the cached latent, if its map explains K and V."""
        latent, rotary, heads = cached.keys, cached.values, k.shape[2]
        readers = [call.module for call in self.calls if call.args and call.args[0] is latent]
        if not readers or (latent.shape[1], rotary.shape[1], v.shape[2]) != (1, 1, heads):
            raise UnsupportedFeature(_TRANSFORMED)
        module, v_dim = readers[-1], v.shape[-1]
        # Scaling by -2 rounds nothing, so a linear map commutes with it in any dtype.
        expanded, scaled = module(latent), module(-2 * latent)
        if not torch.is_tensor(expanded) or expanded.shape[-1] % heads:
            raise UnsupportedFeature(_TRANSFORMED)
        by_head = expanded.reshape(1, k.shape[1], heads, -1)
        keys = torch.cat(
            [by_head[..., :-v_dim], rotary.transpose(1, 2).expand(-1, -1, heads, -1)], -1
        )
        for ours, theirs in (keys, k), (by_head[..., -v_dim:], v), (-2 * expanded, scaled):
            if ours.shape != theirs.shape or relative_error(ours, theirs) > TOLERANCE:
                raise UnsupportedFeature(_TRANSFORMED)
        return Expansion(*self._place_of(module), latent.shape[-1], v_dim)

    def _place_of(self, module: torch.nn.Module) -> tuple[torch.nn.Module, str]:
        path = next(path for path, each in self._model.named_modules() if each is module)
        owner, _, name = path.rpartition(".")
        return self._model.get_submodule(owner), name


def _softmax_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
) -> torch.Tensor:
    """What the paged cache computes, for tokens in order, in a wider dtype than theirs."""
    dtype, heads = wider(v.dtype, v.device), q.shape[2]
    queries, keys, values = (
        states.repeat_interleave(heads // states.shape[2], 2).transpose(1, 2).to(dtype)
        for states in (q, k, v)
    )
    scores = queries @ keys.mT * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.soft_cap:
        scores = torch.tanh(scores / options.soft_cap) * options.soft_cap
    scores = scores.masked_fill(_hidden(k, options), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.view(1, heads, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., : k.shape[1]] @ values).transpose(1, 2)


def _eager_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options, dtype: torch.dtype
) -> torch.Tensor:
    assert options.eager
    hidden = _hidden(k, options)[None, None]
    lowest = max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)  # Some cast it to fp32.
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, lowest)
    return options.eager(*(states.transpose(1, 2).to(dtype) for states in (q, k, v)), mask)[0]


def _hidden(k: torch.Tensor, options: Options) -> torch.Tensor:
    (window, chunk), key = options.reaches[0], torch.arange(k.shape[1], device=k.device)
    query = key[:, None]
    hidden = (key > query) | (query - key >= (window or len(key)))
    return hidden | (query // chunk != key // chunk) if chunk else hidden


def _is_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape)
