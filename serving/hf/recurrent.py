"""Runs linear-attention, state-space and convolution layers on packed tokens.

The model's own code computes them. We give it each request's tokens as one row of a batch, and put
that request's state into the cache that it reads.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from slotwise.kvcache import Step
from slotwise.serving.hf.modules import Result, forward_patches, is_patching, run_patched

_KINDS = ("conv_states", "recurrent_states")


class Mixer(NamedTuple):
    """A module that carries state from token to token."""

    module: torch.nn.Module
    layer_idx: int
    sample: Any  # its cache layer, after a pass over one row
    # Some, such as Jamba's, read earlier state only when they are given a single token. They are
    # fed a prompt's later chunks token by token.
    resumes: bool

    @property
    def state_bytes(self) -> int:
        """Returns the size of one request's state."""
        return sum(state.nbytes for state in states_in(self.sample).values())


class Span(NamedTuple):
    """Adjacent rows of `length` tokens each, which a mixer takes as one batch."""

    start: int
    length: int
    source: torch.Tensor | None  # [rows] the slots that hold their state; None if they begin here
    target: torch.Tensor  # [rows] the slots that get their new state

    def take(self, packed: torch.Tensor) -> torch.Tensor:
        rows = len(self.target)
        return packed[0, self.start : self.start + rows * self.length].unflatten(0, (rows, -1))

    def token_by_token(self) -> Iterator["Span"]:
        if self.source is None or self.length == 1:
            yield self
            return
        for row, slot in enumerate(self.target[:, None]):
            first = self.start + row * self.length
            yield from (Span(start, 1, slot, slot) for start in range(first, first + self.length))


def states_in(layer: Any) -> dict[tuple[str, int], torch.Tensor]:
    return {
        (kind, index): state
        for kind in _KINDS
        for index, state in getattr(layer, kind).items()
        if state is not None
    }


def with_states(sample: Any, states: dict[tuple[str, int], torch.Tensor]) -> LinearAttentionLayer:
    layer = copy.copy(sample)
    for kind in _KINDS:
        setattr(layer, kind, {index: states.get((kind, index)) for index in getattr(sample, kind)})
    return layer


class SlotStates:
    """Holds each mixer's state for each slot. A request's first token overwrites what was there."""

    def __init__(self, mixers: Sequence[Mixer], slots: int) -> None:
        self._mixers = mixers
        self._idle_slot = slots  # Idle rows write their state to this extra slot.
        self._states = {
            mixer.module: {
                key: state.new_zeros(slots + 1, *state.shape[1:])
                for key, state in states_in(mixer.sample).items()
            }
            for mixer in mixers
        }

    def spans(self, step: Step, counts: Sequence[int] | None) -> list[Span]:
        """`counts` has each row's tokens. It is None in a decode step, which reads nothing back."""
        source = step.slots.clamp(min=0).long()
        target = torch.where(step.active, source, self._idle_slot)
        if counts is None:
            return [Span(0, 1, source, target)]
        positions, starts = step.positions.tolist(), list(itertools.accumulate(counts, initial=0))
        spans = []
        for (count, resumed), group in itertools.groupby(
            range(len(counts)), lambda row: (counts[row], positions[starts[row]] > 0)
        ):
            rows = list(group)
            these = slice(rows[0], rows[-1] + 1)
            spans.append(
                Span(starts[rows[0]], count, source[these] if resumed else None, target[these])
            )
        return spans

    def run(self, forward: Callable[[], Result], cache: Cache, spans: list[Span]) -> Result:
        """Calls `forward`, which must give the model `cache`. The caller holds the model's lock."""
        calls = {each.module: partial(self._run_mixer, each, cache, spans) for each in self._mixers}
        return _run_with_mixers(calls, forward)

    def _run_mixer(self, mixer: Mixer, cache: Cache, spans: list[Span], call: partial) -> Any:
        if not mixer.resumes:
            spans = [single for span in spans for single in span.token_by_token()]
        tokens = sum(len(span.target) * span.length for span in spans)
        stored, parts = self._states[mixer.module], {}
        for span in spans:
            if span.source is None:
                layer = LinearAttentionLayer(mixer.sample.number_of_states)
            else:
                gathered = {key: each.index_select(0, span.source) for key, each in stored.items()}
                layer = with_states(mixer.sample, gathered)
            cache.layers[mixer.layer_idx] = layer
            parts[span.start] = _call_on(span, tokens, call)
            for key, state in states_in(layer).items():
                stored[key].index_copy_(0, span.target, state.to(stored[key].dtype))
        cache.layers[mixer.layer_idx] = mixer.sample  # This frees the gathered copy.
        return _pack([parts[start] for start in sorted(parts)])


def run_token_by_token(
    mixers: Sequence[Mixer], forward: Callable[[], Result], tokens: int
) -> Result:
    """Runs the mixers as transformers does when it decodes: their state stays in the cache."""
    spans = [Span(start, 1, None, torch.zeros(1, device="cpu")) for start in range(tokens)]

    def run(call: partial) -> Any:
        return _pack([_call_on(span, tokens, call) for span in spans])

    return _run_with_mixers({mixer.module: run for mixer in mixers}, forward)


def _run_with_mixers(runs: Mapping[Any, Callable], forward: Callable[[], Result]) -> Result:
    """Calls `forward`. Each call of a mixer goes to its entry in `runs`, as a `partial`."""

    def intercept(stock: Callable, run: Callable) -> Callable:
        @torch.compiler.disable
        def new_forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = partial(stock, *args, **kwargs)
            return run(call) if is_patching.get() else call()

        return new_forward

    forwards = {mixer: intercept(mixer.forward, run) for mixer, run in runs.items()}
    return run_patched(forward_patches(forwards), forward)


def _call_on(span: Span, tokens: int, call: partial) -> Any:
    """Makes the call, with each argument that has an entry for every token cut to the span."""

    def cut(argument: Any) -> Any:
        is_by_token = isinstance(argument, torch.Tensor) and argument.shape[:2] == (1, tokens)
        return span.take(argument) if is_by_token else argument

    return call.func(*map(cut, call.args), **{k: cut(v) for k, v in call.keywords.items()})


def _pack(parts: Sequence[Any]) -> Any:
    """A mixer returns a tensor, or a tuple of them."""
    if isinstance(parts[0], tuple):
        return tuple(map(_pack, zip(*parts, strict=True)))
    if parts[0] is None:
        return None
    flat = [part.flatten(0, 1) for part in parts]
    # Without `detach`, the compiled code that follows would guard on the shape of the view's base.
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[None].detach()
