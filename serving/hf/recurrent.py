"""Linear-attention, state-space and convolution layers, run on packed tokens.

The model's own code computes them. We hand it each request's tokens as a row, with that request's
state in place in the cache.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from slotwise.kvcache import Step
from slotwise.serving.hf.patch_classes import run_with_forwards

Result = TypeVar("Result")

_KINDS = ("conv_states", "recurrent_states")


class Mixer(NamedTuple):
    """A module that carries state from token to token."""

    module: torch.nn.Module
    number: int  # of its cache layer
    sample: Any  # that layer, after a pass over one row
    resumes: bool  # if not, it heeds earlier state only when it is given a single token

    @property
    def state_bytes(self) -> int:
        """What one request's state takes."""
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
    """Every mixer's state for every slot. A request's first token overwrites what its slot held."""

    def __init__(self, mixers: Sequence[Mixer], slots: int) -> None:
        self._spare_slot = slots  # takes what idle rows write
        self._stores = {mixer.module: _Store(mixer, slots + 1) for mixer in mixers}

    def spans(self, step: Step, counts: Sequence[int] | None) -> list[Span]:
        """`counts` is None in a decode step, which reads nothing back."""
        source = step.slots.clamp(min=0).long()
        target = torch.where(step.active, source, self._spare_slot)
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
        calls = {module: partial(store.run, cache, spans) for module, store in self._stores.items()}
        return _run_mixers_through(calls, forward)


def run_token_by_token(
    mixers: Sequence[Mixer], forward: Callable[[], Result], tokens: int
) -> Result:
    """As stock decodes one request: each mixer finds its state in the cache where it left it."""
    spans = [Span(start, 1, None, torch.zeros(1, device="cpu")) for start in range(tokens)]

    def call(stock: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        return _pack([_call_on(span, tokens, stock, args, kwargs) for span in spans])

    return _run_mixers_through({mixer.module: call for mixer in mixers}, forward)


_calls: ContextVar[dict[torch.nn.Module, Callable]] = ContextVar("calls of mixers")


def _run_mixers_through(calls: Mapping[Any, Callable], forward: Callable[[], Result]) -> Result:
    """Each of `calls` gets its module's own `forward`, and the arguments that were meant for it."""
    context = copy_context()
    context.run(_calls.set, {mixer: partial(call, mixer.forward) for mixer, call in calls.items()})
    forwards = {mixer: MethodType(_stand_in_for(mixer.forward), mixer) for mixer in calls}
    return context.run(run_with_forwards, forwards, forward)


def _stand_in_for(stock: Callable) -> Callable:
    @torch.compiler.disable
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = _calls.get({}).get(self)  # Another thread finds none.
        return call(args, kwargs) if call else stock(*args, **kwargs)

    return forward


class _Store:
    def __init__(self, mixer: Mixer, slots: int) -> None:
        self._mixer = mixer
        self._states = {
            key: state.new_zeros(slots, *state.shape[1:])
            for key, state in states_in(mixer.sample).items()
        }

    def run(
        self, cache: Cache, spans: list[Span], stock: Callable, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if not self._mixer.resumes:
            spans = [single for span in spans for single in span.token_by_token()]
        tokens = sum(len(span.target) * span.length for span in spans)
        parts = {}
        for span in spans:
            cache.layers[self._mixer.number] = layer = self._load(span.source)
            parts[span.start] = _call_on(span, tokens, stock, args, kwargs)
            self._save(layer, span.target)
        cache.layers[self._mixer.number] = self._mixer.sample  # which frees the gathered copy
        return _pack([parts[start] for start in sorted(parts)])

    def _load(self, slots: torch.Tensor | None) -> Any:
        if slots is None:
            return LinearAttentionLayer(self._mixer.sample.number_of_states)
        gathered = {key: states.index_select(0, slots) for key, states in self._states.items()}
        return with_states(self._mixer.sample, gathered)

    def _save(self, layer: LinearAttentionLayer, slots: torch.Tensor) -> None:
        for key, state in states_in(layer).items():
            self._states[key].index_copy_(0, slots, state.to(self._states[key].dtype))


def _call_on(span: Span, tokens: int, stock: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    def take(argument: Any) -> Any:
        is_by_token = isinstance(argument, torch.Tensor) and argument.shape[:2] == (1, tokens)
        return span.take(argument) if is_by_token else argument

    return stock(*map(take, args), **{name: take(value) for name, value in kwargs.items()})


def _pack(parts: Sequence[Any]) -> Any:
    """A mixer returns a tensor, or a tuple of them."""
    if isinstance(parts[0], tuple):
        return tuple(map(_pack, zip(*parts, strict=True)))
    if parts[0] is None:
        return None
    flat = [part.flatten(0, 1) for part in parts]
    # Detached, or the compiled code that follows would depend on the shape of the view's base.
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[None].detach()
