"""Finds how a model must be run for the tokens of many requests to share one row."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf import trial
from slotwise.serving.hf.attention import current_attention, inference, lock_of
from slotwise.serving.hf.inspection import kv_shape
from slotwise.serving.hf.pass_cache import PassCache, keeps_state, offsets_of
from slotwise.serving.hf.recurrent import (
    Mixer,
    SlotStates,
    Span,
    run_token_by_token,
    states_in,
    with_states,
)
from slotwise.serving.hf.rope import MAX_CONTEXT
from slotwise.serving.hf.rounding import Pair, agree, gap
from slotwise.serving.hf.witness import Call, Isolated, Reference


class Packing(NamedTuple):
    needs_cache: bool  # to show us its latents, to keep state in, or to count from
    counts_positions: bool  # from the cache's length, besides reading `position_ids`
    mixers: Sequence[Mixer]


Trace = list[torch.Tensor]

_LONG_ROW = 64


def find_packing(model: PreTrainedModel, has_own_code: bool = False) -> Packing:
    """No token may reach another request's, or depend on its place in the row.

    The caller's own code gets one more trial, since it often tells prompts by their length.
    """
    is_latent = any(kv_shape(model).expansions)
    if not trial.takes(model, "position_ids"):
        raise UnsupportedFeature("packing tokens for a model that takes no position_ids")
    with lock_of(model.config), inference():
        mixers = _find_mixers(model)
        packing = _find_positions(model, Packing(is_latent or bool(mixers), False, mixers))
        is_packed = packing and _keeps_requests_apart(model, packing)
        if packing and is_packed and (not has_own_code or _ignores_the_row(model, packing)):
            return packing
    raise UnsupportedFeature(
        "packing tokens for a model that counts positions apart from position_ids, or mixes "
        "tokens outside its cache, in its own code or in a hook",
        "use attach",
    )


def _find_positions(model: PreTrainedModel, usual: Packing) -> Packing | None:
    """Tokens must give the same results in reverse order, and whatever the cache's length."""
    counting = usual._replace(needs_cache=True, counts_positions=True)
    in_order = partial(_in_order, model, usual.mixers)
    plain = in_order(past=0)
    # This comes first, so that a table of positions is never indexed by the long past.
    if not _packs(model, usual, plain, past=0):
        return counting if _packs(model, counting, plain, past=0) else None
    far = in_order(past=MAX_CONTEXT)
    if gap(_paired(plain, far)) and _packs(model, counting, far, past=MAX_CONTEXT):
        return counting
    is_same = agree(model, _paired(plain, far), lambda: _paired(in_order(0), in_order(MAX_CONTEXT)))
    return usual if is_same else None


def _packs(model: PreTrainedModel, packing: Packing, plain: Trace, past: int) -> bool:
    def again() -> list[Pair]:
        return _paired(_reversed(model, packing, past), _in_order(model, packing.mixers, past))

    try:
        packed = _reversed(model, packing, past)
    except (torch.OutOfMemoryError, UnsupportedFeature):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError):  # It cannot take what we gave it.
        return False
    return agree(model, _paired(packed, plain), again)


def _in_order(model: PreTrainedModel, mixers: Sequence[Mixer], past: int) -> Trace:
    attention = Reference(trial.in_order(model))
    forward = partial(trial.trace, model, attention, trial.new_cache(model, attention, past))
    return run_token_by_token(mixers, forward, len(attention.positions))


def _reversed(model: PreTrainedModel, packing: Packing, past: int) -> Trace:
    positions = trial.in_order(model).flip(0)
    slot = positions.new_zeros(1)
    *later, first = range(len(positions))
    spans = [Span(first, 1, None, slot), *(Span(start, 1, slot, slot) for start in later[::-1])]
    return _packed(model, packing, Reference(positions), spans, past)


def _keeps_requests_apart(model: PreTrainedModel, packing: Packing) -> bool:
    """Each token is a request, and all but one are NaN. The faintest leak makes that one NaN."""
    positions, sound = trial.in_order(model), 1
    attention, slot = Isolated(positions), positions.new_zeros(1)

    def poison(module: torch.nn.Module, args: tuple, embeddings: torch.Tensor) -> torch.Tensor:
        if current_attention() is not attention:  # Another thread may be running the model.
            return embeddings
        return embeddings.masked_fill(positions[:, None] != sound, torch.nan)

    spans = [Span(start, 1, None, slot) for start in range(len(positions))]
    with model.get_input_embeddings().register_forward_hook(poison):
        (logits,) = _packed(model, packing, attention, spans, past=0)
    return not logits[:, sound].isnan().any()


def _ignores_the_row(model: PreTrainedModel, packing: Packing) -> bool:
    """A token must give the same logits alone, and at every place in a row of its copies."""

    def logits(copies: int) -> torch.Tensor:
        positions = torch.zeros(copies, dtype=torch.int64, device=model.device)
        spans = [Span(start, 1, None, positions[:1]) for start in range(copies)]
        return _packed(model, packing, Isolated(positions), spans, past=0)[0][0]

    def pairs() -> list[Pair]:
        (alone,) = logits(1)
        return [(each, alone) for each in logits(_LONG_ROW)]

    # Products of one row and of many round differently, so only a wider run can tell.
    return agree(model, pairs(), pairs, if_unsure=True)


def _packed(
    model: PreTrainedModel, packing: Packing, attention: Reference, spans: list[Span], past: int
) -> Trace:
    """The pass as the engine would run it."""
    if not packing.needs_cache:
        return trial.trace(model, attention, None)
    offsets = offsets_of(attention.positions + past) if packing.counts_positions else 0
    cache = trial.new_cache(model, attention, offsets)
    forward = partial(trial.trace, model, attention, cache)
    return SlotStates(packing.mixers, 1).run(forward, cache, spans)


def _paired(ours: Trace, theirs: Trace) -> list[Pair]:
    return list(zip(ours, theirs, strict=True))


def _find_mixers(model: PreTrainedModel) -> list[Mixer]:
    """A mixer is the innermost module that was given the cache and left new state in it."""
    attention = Reference(trial.in_order(model))
    cache = trial.new_cache(model, attention)
    sizes = {number: 0 for number, layer in enumerate(cache.layers) if keeps_state(layer)}
    if not sizes:
        return []
    found: list[tuple[Call, int]] = []

    def see(call: Call) -> None:
        if any(each is cache for each in (*call.args, *call.kwargs.values())):
            for number, size in sizes.items():
                sizes[number] = len(states_in(cache.layers[number]))
                if sizes[number] > size:
                    found.append((call, number))

    trial.watched_trace(model, attention, cache, see)
    if len({call.module for call, _ in found}) < len(found):
        raise UnsupportedFeature("packing tokens for recurrent layers that share a module")
    return [
        Mixer(call.module, number, cache.layers[number], _resumes(model, call, cache, number))
        for call, number in found
    ]


def _resumes(model: PreTrainedModel, call: Call, cache: PassCache, number: int) -> bool:
    """Whether several tokens carry on from each earlier state. NaN shows that in any precision."""
    sample = cache.layers[number]
    heeded = []
    for poisoned in states_in(sample):
        states = {key: state.clone() for key, state in states_in(sample).items()}
        states[poisoned] = states[poisoned] * torch.nan
        cache.layers[number] = with_states(sample, states)
        out: Any = trial.evaluate(model, partial(call.module, *call.args, **call.kwargs))
        parts = out if isinstance(out, tuple) else (out,)
        heeded.append(any(part is not None and part.isnan().any() for part in parts))
    cache.layers[number] = sample
    return all(heeded)
