"""Finds what a model needs from the paged cache, and refuses by name what we do not support.

Configs spell head counts and sizes in many ways, so `inspect_model` watches dummy runs on a few
tokens instead. Their logits must be the stock model's, which also catches unknown features.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from transformers import Cache, DynamicCache, PreTrainedModel
from triton import TritonError

from slotwise.kvcache import LayerSpec
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import (
    Attention,
    AttentionArgs,
    PassThroughCache,
    check_attention_function,
    current_attention,
    eager_attention_of,
    empty_layers,
    implementation_patches,
    inference,
    is_recurrent,
    lock_of,
    offsets_of,
    run_paged,
)
from slotwise.serving.hf.masks import READS_MASK, MaskKind
from slotwise.serving.hf.mla import Expansion
from slotwise.serving.hf.modules import Result, hook_ids, run_patched
from slotwise.serving.hf.recurrent import (
    Mixer,
    SlotStates,
    Span,
    run_token_by_token,
    states_in,
    with_states,
)
from slotwise.serving.hf.rope import MAX_CONTEXT

_PAGED = {"full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding"}
_NOT_PAGED = {"linear_attention", "conv", "mlp", "moe"}
_SPARSE = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}
_BYPASS = "attention that bypasses transformers' AttentionInterface"
_TRANSFORMED = "keys or values that are transformed after they are cached"
_DUMMY_TOKENS = 4
_LONG_ROW = 64
_TOLERANCE = 1e-3

_Pairs = list[tuple[Tensor, Tensor]]  # Each holds our result and the expected one.


@dataclass(frozen=True, eq=False)
class ModelInfo:
    # These three have an entry for each call of attention, in the order of a forward pass.
    layers: tuple[LayerSpec, ...]
    expansions: tuple[Expansion | None, ...]  # None unless the layer uses MLA
    layer_indices: tuple[int, ...]  # the model's `layer_idx`, which also counts other layers
    # transformers' cache may drop keys that the mask keeps. Past this length, a token's result
    # then depends on whether it came in a prompt or was decoded.
    unmasked_window: int | None
    signature: object

    # The rest says how to run packed requests, and is found only with `packed=True`.
    needs_cache: bool = False  # to show us MLA latents, to keep recurrent state, or to count from
    counts_positions: bool = False  # from the cache's length, besides reading `position_ids`
    mixers: Sequence[Mixer] = ()

    def is_current(self, model: PreTrainedModel) -> bool:
        """Tells whether the model is unchanged since this inspection."""
        return inspect_model(model).signature is self.signature

    def check_length(self, length: int) -> None:
        if self.unmasked_window and length > self.unmasked_window:
            raise UnsupportedFeature(
                "a sliding window that the cache applies and the mask does not",
                f"stay within its {self.unmasked_window:,} tokens",
            )


_known: WeakKeyDictionary[PreTrainedModel, ModelInfo] = WeakKeyDictionary()


def inspect_model(
    model: PreTrainedModel, *, packed: bool = False, has_own_code: bool = False
) -> ModelInfo:
    """Raises UnsupportedFeature for a model that cannot run on the paged cache.

    packed:       also check that many requests' tokens can share one row, as they do in `Engine`.
                  Only this part is repeated at each call.
    has_own_code: the user's code runs in the model. It gets one more check of packing, because it
                  often tells prompts from decode steps by their length.
    """
    _check_config(model)
    check_attention_function(model)
    with lock_of(model.config):
        info = _known.get(model)
        if info is None or info.signature != _signature(model, info.expansions):
            info, pairs = _record_layers(model)
            if not _agree(model, pairs, lambda: _record_layers(model)[1]):
                raise UnsupportedFeature("attention that gives other logits than softmax(QK)V does")
            _known[model] = info
        if not packed:
            return info
        with inference():
            return _inspect_packing(model, info, has_own_code)


def unwrap(model: nn.Module) -> PreTrainedModel:
    """Returns the transformers model itself, which PEFT or torch.compile may have wrapped."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, not a {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.can_generate():
            return module
    raise ValueError(f"{type(model).__name__} is not a transformers model that can generate")


def takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def cache_argument(model: PreTrainedModel) -> str:
    """Names the forward pass's cache argument, which changed within transformers 5."""
    return "cache" if takes(model, "cache") else "past_key_values"


def _check_config(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedFeature("cross-attention (encoder-decoder models)")
    if not model._supports_default_dynamic_cache():
        raise UnsupportedFeature("recurrent state in a cache of the model's own")
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types & _SPARSE:
        raise UnsupportedFeature("sparse attention (layers with an indexer)")
    if others := layer_types - _PAGED - _NOT_PAGED:
        raise UnsupportedFeature(f"{' or '.join(sorted(others))} layers")
    if layer_types and not layer_types & _PAGED:
        raise UnsupportedFeature("recurrent state with no attention", "there is nothing to page")
    if getattr(config, "alibi", False):
        raise UnsupportedFeature("ALiBi")
    if not model._can_set_attn_implementation():
        raise UnsupportedFeature(_BYPASS)
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise UnsupportedFeature("a model spread over several devices")


def _signature(model: PreTrainedModel, expansions: Sequence[Expansion | None]) -> object:
    """Holds what people change in a loaded model that calls for a new inspection."""
    config = vars(model.config.get_text_config(decoder=True)).copy()
    layers = [module for module in model.modules() if "layer_idx" in vars(module)]
    projections = [each.module for each in expansions if each]
    in_its_file = vars(sys.modules[type(model.get_decoder()).__module__])
    return (
        [id(each) for each in in_its_file.values() if callable(each)],
        {name: value for name, value in config.items() if not name.startswith("_")},
        [(ref(m), id(vars(m).get("forward", type(m).forward))) for m in layers + projections],
        list(map(hook_ids, projections)),
    )


# Dummy runs


class _DummyAttention(Attention):
    """Attends in plain torch, over one row of tokens whose `positions` may be in any order."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.inputs: list[Tensor] = []  # each layer's queries and keys, in order of position

    def attend(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        # Tokens are sorted first, so that their order in the row changes no rounding.
        q, k, v = (states[:, self.positions.argsort()] for states in (q, k, v))
        self.inputs += q, k
        return _reference_attention(q, k, v, args)[:, self.positions].to(v.dtype).contiguous()


def _dummy_run(
    model: PreTrainedModel,
    attention: _DummyAttention,
    cache: Cache | None,
    on_return: Callable[[partial], None] | None = None,
) -> list[Tensor]:
    """Returns the logits, and then `attention.inputs`. `on_return` gets each module's call."""

    def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any], _: Any) -> None:
        if on_return and current_attention() is attention:
            on_return(partial(module, *args, **kwargs))

    forward = partial(_dummy_logits, model, attention.positions, cache)
    with ExitStack() as hooks:
        for module in model.modules() if on_return else ():
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        try:
            return [run_paged(model.config, attention, forward), *attention.inputs]
        except (AttributeError, TypeError) as error:
            if MaskKind.__name__ not in str(error):
                raise
            raise UnsupportedFeature(READS_MASK) from error


def _dummy_positions(model: PreTrainedModel) -> Tensor:
    return torch.arange(_DUMMY_TOKENS, device=model.device)


def _dummy_logits(model: PreTrainedModel, positions: Tensor, cache: Cache | None) -> Tensor:
    """Returns logits in order of position. The tokens avoid the vocabulary's reserved ends."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    inputs: dict[str, Any] = {"input_ids": (vocabulary // 3 + positions[None]) % vocabulary}
    if takes(model, "position_ids"):
        inputs["position_ids"] = positions[None]
    if cache is None:
        inputs |= {"use_cache": False, "attention_mask": torch.ones_like(positions[None])}
    else:
        inputs |= {"use_cache": True, cache_argument(model): cache}
    return _run_in_eval_mode(model, partial(model, **inputs)).logits[:, positions.argsort()]


def _run_in_eval_mode(model: PreTrainedModel, forward: Callable[[], Result]) -> Result:
    """Dropout, gradients and autocast are off, whatever the caller has switched on."""
    patches = [(vars(module), "training", False) for module in model.modules() if module.training]
    with inference(), torch.autocast(model.device.type, enabled=False):
        return run_patched(patches, forward)


def _reference_attention(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
    """Computes what the paged cache would for tokens in order, in a wider dtype than theirs."""
    dtype, heads = _wider(v.dtype, v.device), q.shape[2]
    queries, keys, values = (
        states.repeat_interleave(heads // states.shape[2], 2).transpose(1, 2).to(dtype)
        for states in (q, k, v)
    )
    scores = queries @ keys.mT * (q.shape[-1] ** -0.5 if args.scale is None else args.scale)
    if args.soft_cap:
        scores = torch.tanh(scores / args.soft_cap) * args.soft_cap
    scores = scores.masked_fill(args.masks[0].hidden(k.shape[1], k.device), -torch.inf)
    if args.sinks is not None:
        sinks = args.sinks.view(1, heads, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., : k.shape[1]] @ values).transpose(1, 2)


# What each layer caches


def _record_layers(model: PreTrainedModel) -> tuple[ModelInfo, _Pairs]:
    """Records each layer's spec, and pairs its output and the logits with the stock model's."""
    recorder = _LayerSpecRecorder(model)
    cache = PassThroughCache(recorder, empty_layers(model.config))
    (logits,) = _dummy_run(model, recorder, cache, recorder.calls.append)
    if recorder.pending or not recorder.layers:
        raise UnsupportedFeature(_BYPASS)
    stock_cache = DynamicCache(config=model.config)
    forward = partial(_dummy_logits, model, recorder.positions, stock_cache)
    stock_logits = run_patched(implementation_patches(model.config, "eager"), forward)
    layers, expansions = tuple(recorder.layers), tuple(recorder.expansions)
    indices = tuple(cached.layer_idx for cached in recorder.cached)
    unmasked = [
        kept
        for index, layer in zip(indices, layers, strict=True)
        if (kept := getattr(stock_cache.layers[index], "sliding_window", None))
        and (not layer.reach or layer.reach > kept)
    ]
    signature = _signature(model, expansions)
    info = ModelInfo(layers, expansions, indices, min(unmasked, default=None), signature)
    return info, [*recorder.outputs, (logits, stock_logits)]


class _CachedKv(NamedTuple):
    keys: Tensor
    values: Tensor
    layer_idx: int

    def is_same_memory(self, k: Tensor, v: Tensor) -> bool:
        pairs = (k, self.keys.transpose(1, 2)), (v, self.values.transpose(1, 2))
        return all((a.data_ptr(), a.shape) == (b.data_ptr(), b.shape) for a, b in pairs)


class _LayerSpecRecorder(_DummyAttention):
    """Derives each layer's spec from how the K and V that it attends to relate to what it cached.

    The model goes on with the output of its own eager attention, so that it rounds as usual.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(_dummy_positions(model))
        self._model = model
        self.calls: list[Any] = []  # the calls of modules that returned since the last `update`
        self.pending: list[_CachedKv] = []  # cached, and not yet attended to
        self.outputs: _Pairs = []
        self.cached: list[_CachedKv] = []  # These three have an entry for each layer.
        self.layers: list[LayerSpec] = []
        self.expansions: list[Expansion | None] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        keys, values = keys.contiguous(), values.contiguous()  # as transformers' cache returns them
        self.pending.append(_CachedKv(keys, values, layer_idx))
        self.calls.clear()
        return keys, values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        self._add_layer(k, v, args)
        ours = _reference_attention(q, k, v, args)
        if args.call is None or not (eager := eager_attention_of(args.call[0])):
            return ours.to(v.dtype).contiguous()
        module, kwargs = args.call
        kwargs = {name: value for name, value in kwargs.items() if name != "attention_mask"}
        hidden = args.masks[0].hidden(k.shape[1], k.device)[None, None]

        def stock(dtype: torch.dtype) -> Tensor:
            # Some models cast the mask to fp32.
            lowest = max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, lowest)
            by_head = (states.transpose(1, 2).to(dtype) for states in (q, k, v))
            return eager(module, *by_head, mask, **kwargs)[0]

        self.outputs.append((ours, stock(ours.dtype)))
        return stock(v.dtype)

    def _add_layer(self, k: Tensor, v: Tensor, args: AttentionArgs) -> None:
        if len(self.pending) > 1:
            raise UnsupportedFeature("a layer that caches more than its keys and values")
        (window, chunk), sinks = args.masks[0], args.sinks is not None
        spec = LayerSpec(k.shape[2], k.shape[3], window, args.soft_cap, v.shape[3], sinks, chunk)
        expansion = None
        if not self.pending:
            sources = [i for i, cached in enumerate(self.cached) if cached.is_same_memory(k, v)]
            if not sources:
                raise UnsupportedFeature("attention to keys and values that no layer caches")
            cached, spec = self.cached[sources[0]], replace(spec, shares_kv_with=sources[0])
        elif not (cached := self.pending.pop()).is_same_memory(k, v):
            expansion = self._find_expansion(cached, k, v)
            rank, rotary = cached.keys.shape[-1], cached.values.shape[-1]
            spec = replace(
                spec, num_kv_heads=1, head_dim=rank + rotary, v_head_dim=rank, latent=True
            )
        self.cached.append(cached)
        self.layers.append(spec)
        self.expansions.append(expansion)

    def _find_expansion(self, cached: _CachedKv, k: Tensor, v: Tensor) -> Expansion:
        """Finds the outermost module that was given the latent, and checks that it is linear."""
        latent, rotary, heads = cached.keys, cached.values, k.shape[2]
        readers = [call.func for call in self.calls if call.args and call.args[0] is latent]
        if not readers or (latent.shape[1], rotary.shape[1], v.shape[2]) != (1, 1, heads):
            raise UnsupportedFeature(_TRANSFORMED)
        module, v_dim = readers[-1], v.shape[-1]
        # Scaling by -2 rounds nothing, so a linear map commutes with it in any dtype.
        expanded, scaled = module(latent), module(-2 * latent)
        if not torch.is_tensor(expanded) or expanded.shape[-1] % heads:
            raise UnsupportedFeature(_TRANSFORMED)
        by_head = expanded.reshape(1, k.shape[1], heads, -1)
        rotary = rotary.transpose(1, 2).expand(-1, -1, heads, -1)
        keys = torch.cat([by_head[..., :-v_dim], rotary], -1)
        for ours, theirs in (keys, k), (by_head[..., -v_dim:], v), (-2 * expanded, scaled):
            if ours.shape != theirs.shape or _max_error([(ours, theirs)]) > _TOLERANCE:
                raise UnsupportedFeature(_TRANSFORMED)
        path = next(path for path, each in self._model.named_modules() if each is module)
        owner, _, name = path.rpartition(".")
        return Expansion(self._model.get_submodule(owner), name, latent.shape[-1], v_dim)


# Whether requests can be packed into one row


def _inspect_packing(model: PreTrainedModel, info: ModelInfo, has_own_code: bool) -> ModelInfo:
    """No token may see another request's tokens, or depend on its own index in the row."""
    if not takes(model, "position_ids"):
        raise UnsupportedFeature("packing tokens for a model that takes no position_ids")
    mixers = _find_mixers(model)
    info = replace(info, needs_cache=any(info.expansions) or bool(mixers), mixers=mixers)
    found = _find_positions(model, info)
    is_packable = found and _keeps_requests_apart(model, found)
    if found and is_packable and (not has_own_code or _ignores_row_length(model, found)):
        return found
    raise UnsupportedFeature(
        "packing tokens for a model that counts positions apart from position_ids, or mixes "
        "tokens outside its cache, in its own code or in a hook",
        "use attach",
    )


def _find_positions(model: PreTrainedModel, usual: ModelInfo) -> ModelInfo | None:
    """Tokens must give the same results in reverse order, and whatever the cache's length is."""
    positions = _dummy_positions(model)

    def in_order(past: int) -> list[Tensor]:
        attention = _DummyAttention(positions)
        cache = PassThroughCache(attention, empty_layers(model.config), past)
        forward = partial(_dummy_run, model, attention, cache)
        return run_token_by_token(usual.mixers, forward, _DUMMY_TOKENS)

    def is_same_reversed(info: ModelInfo, expected: list[Tensor], past: int) -> bool:
        slot = positions.new_zeros(1)
        first, *later = reversed(range(_DUMMY_TOKENS))
        spans = [Span(first, 1, None, slot), *(Span(start, 1, slot, slot) for start in later)]

        def in_reverse() -> list[Tensor]:
            return _packed_run(model, info, _DummyAttention(positions.flip(0)), spans, past)

        try:
            ours = in_reverse()
        except (torch.OutOfMemoryError, UnsupportedFeature):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError):  # The model rejects our inputs.
            return False
        return _agree(model, _pairs(ours, expected), lambda: _pairs(in_reverse(), in_order(past)))

    counting = replace(usual, needs_cache=True, counts_positions=True)
    near = in_order(0)
    # This comes first, so that a table of positions is never indexed by the long past.
    if not is_same_reversed(usual, near, 0):
        return counting if is_same_reversed(counting, near, 0) else None
    far = in_order(MAX_CONTEXT)
    if _max_error(_pairs(near, far)) and is_same_reversed(counting, far, MAX_CONTEXT):
        return counting
    is_same = _agree(model, _pairs(near, far), lambda: _pairs(in_order(0), in_order(MAX_CONTEXT)))
    return usual if is_same else None


class _IsolatedAttention(_DummyAttention):
    """Each token is a request of its own, and so attends to its own value alone."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2).contiguous()


def _keeps_requests_apart(model: PreTrainedModel, info: ModelInfo) -> bool:
    """Each token is a request, and all but one are NaN. The faintest leak makes that one NaN."""
    positions, clean = _dummy_positions(model), 1
    attention = _IsolatedAttention(positions)

    def poison(module: nn.Module, args: tuple, embeddings: Tensor) -> Tensor:
        if current_attention() is not attention:  # Another thread may be running the model.
            return embeddings
        return embeddings.masked_fill(positions[:, None] != clean, torch.nan)

    spans = [Span(start, 1, None, positions[:1]) for start in range(_DUMMY_TOKENS)]
    with model.get_input_embeddings().register_forward_hook(poison):
        (logits,) = _packed_run(model, info, attention, spans)
    return not logits[:, clean].isnan().any()


def _ignores_row_length(model: PreTrainedModel, info: ModelInfo) -> bool:
    """A token must give the same logits alone as at every index of a row of its copies."""

    def logits(copies: int) -> Tensor:
        positions = torch.zeros(copies, dtype=torch.int64, device=model.device)
        spans = [Span(start, 1, None, positions[:1]) for start in range(copies)]
        return _packed_run(model, info, _IsolatedAttention(positions), spans)[0][0]

    def pairs() -> _Pairs:
        (alone,) = logits(1)
        return [(each, alone) for each in logits(_LONG_ROW)]

    # Products of one row and of many round differently, so only a wider run can tell.
    return _agree(model, pairs(), pairs, if_unsure=True)


def _packed_run(
    model: PreTrainedModel,
    info: ModelInfo,
    attention: _DummyAttention,
    spans: list[Span],
    past: int = 0,
) -> list[Tensor]:
    """Makes a dummy run in the way that the engine would run the model."""
    if not info.needs_cache:
        return _dummy_run(model, attention, None)
    offsets = offsets_of(attention.positions + past) if info.counts_positions else 0
    cache = PassThroughCache(attention, empty_layers(model.config), offsets)
    forward = partial(_dummy_run, model, attention, cache)
    return SlotStates(info.mixers, 1).run(forward, cache, spans)


def _find_mixers(model: PreTrainedModel) -> list[Mixer]:
    """A mixer is the innermost module that was given the cache and left new state in it."""
    attention = _DummyAttention(_dummy_positions(model))
    cache = PassThroughCache(attention, empty_layers(model.config))
    counts = {index: 0 for index, layer in enumerate(cache.layers) if is_recurrent(layer)}
    if not counts:
        return []
    found: list[tuple[Any, int]] = []

    def note_new_state(call: partial) -> None:
        if any(each is cache for each in (*call.args, *call.keywords.values())):
            for index, before in counts.items():
                counts[index] = len(states_in(cache.layers[index]))
                if counts[index] > before:
                    found.append((call, index))

    _dummy_run(model, attention, cache, note_new_state)
    if len({call.func for call, _ in found}) < len(found):
        raise UnsupportedFeature("packing tokens for recurrent layers that share a module")
    return [
        Mixer(call.func, index, cache.layers[index], _resumes(model, call, cache, index))
        for call, index in found
    ]


def _resumes(model: PreTrainedModel, call: partial, cache: Cache, layer_idx: int) -> bool:
    """Tells whether a chunk of tokens reads every earlier state. NaN shows it in any dtype."""
    sample = cache.layers[layer_idx]
    is_read = []
    for poisoned in states_in(sample):
        states = {key: state.clone() for key, state in states_in(sample).items()}
        states[poisoned] = states[poisoned] * torch.nan
        cache.layers[layer_idx] = with_states(sample, states)
        out: Any = _run_in_eval_mode(model, call)
        parts = out if isinstance(out, tuple) else (out,)
        is_read.append(any(part is not None and part.isnan().any() for part in parts))
    cache.layers[layer_idx] = sample
    return all(is_read)


# Telling rounding from a real difference


def _agree(
    model: PreTrainedModel, pairs: _Pairs, run_again: Callable[[], _Pairs], if_unsure: bool = False
) -> bool:
    """Tells whether two runs differ by no more than rounding.

    The runs are arranged to round alike, so one tolerance serves every dtype. If they still differ,
    they are repeated in a wider dtype, which shrinks rounding and leaves a real difference as it
    is. `if_unsure` is the answer for a model that cannot be run any wider.
    """
    error = _max_error(pairs)
    if not error <= _TOLERANCE:
        # Eager experts take one matrix at a time, so no stack of them is copied whole.
        experts = model.config.get_text_config(decoder=True)._experts_implementation
        eager = "eager" if experts == "grouped_mm" else None
        try:
            with _Upcast(_wider(model.dtype, model.device)):
                patches = implementation_patches(model.config, experts=eager)
                error = _max_error(run_patched(patches, run_again))
        except UnsupportedFeature:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError, TritonError):
            if not math.isnan(error):  # Its kernels take no wider dtype, or memory is short.
                return if_unsure
    if math.isnan(error):
        raise UnsupportedFeature("a model that gives NaN on trial tokens", "it cannot be checked")
    return error <= _TOLERANCE


def _pairs(ours: list[Tensor], theirs: list[Tensor]) -> _Pairs:
    return list(zip(ours, theirs, strict=True))


def _max_error(pairs: _Pairs) -> float:
    """Returns the largest relative error, or NaN if there is one."""
    errors, tiny = [], torch.finfo(torch.float32).tiny
    for ours, theirs in pairs:
        # Logits that a model masks with the lowest number must not drown the others.
        is_masked = (ours == theirs) & (theirs <= torch.finfo(theirs.dtype).min)
        found, expected = (each.masked_fill(is_masked, 0).float() for each in (ours, theirs))
        errors.append((found - expected).norm() / expected.norm().clamp(min=tiny))
    return torch.stack(errors).max().item()


def _wider(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_float64 = device.type in ("cpu", "cuda")
    return torch.float64 if has_float64 and (dtype.itemsize >= 4 or is_tf32) else torch.float32


class _Upcast(TorchDispatchMode):
    """Computes in `dtype`. Each weight is converted as it is used, so the model stays as it is."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **kwargs or {})
        kept = 1 if op._schema.is_mutable else 0  # Such an operator writes to its first argument.
        others, kwargs = tree_map(self._upcast, (args[kept:], kwargs or {}))
        return op(*args[:kept], *others, **kwargs)

    def _upcast(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not any(dtype is each for each in (torch.float16, torch.bfloat16, torch.float32)):
            return value
        return value.to(self._dtype) if isinstance(value, Tensor) else self._dtype
