"""A request, the checks of its arguments, and the engine's totals over all requests.

The checks return plain Python values, so that no step can fail on an argument later.
"""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.serving.engine.sampling import NOT_FINITE, SamplingMode

FinishReason = Literal["stop", "length", "cancelled", "error"]

_MAX_SEED = 2**63 - 1


@dataclass(eq=False)
class Request:
    """`Engine.submit` returns this. The engine fills in `output`, `finish_reason` and `error`."""

    id: int
    prompt: list[int] = field(repr=False)
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    namespace: str | None = None
    output: list[int] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    num_computed_tokens: int = 0  # These have keys and values in the cache.
    error: str | None = None  # This gives the cause, if the request finished with "error".
    top_k: int = 0  # 0 keeps every token.
    logprobs: list[float] | None = field(default=None, repr=False)  # None unless asked for.
    repetition_penalty: float = 1.0

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return bool(self.output) and self.num_uncomputed_tokens == 1

    @property
    def tokens_to_go(self) -> int:
        return self.max_new_tokens - len(self.output)

    @property
    def sampling_mode(self) -> SamplingMode:
        if self.temperature == 0:
            return SamplingMode.GREEDY
        return SamplingMode.FILTERED if self.top_k or self.top_p < 1 else SamplingMode.TEMPERATURE

    def append_output(self, tokens: list[int], logprobs: list[float]) -> int:
        """Returns how many tokens it took. NOT_FINITE fails the request, and ends the list."""
        count = tokens.index(NOT_FINITE) if NOT_FINITE in tokens else len(tokens)
        if self.logprobs is not None:  # These come first, so that no token is seen without one.
            self.logprobs += logprobs[:count]
        self.output += tokens[:count]
        if count < len(tokens):
            self.error = f"the logits after {self.num_tokens:,} tokens are NaN or infinite"
        return count

    def finish_if_due(self) -> None:
        """Only the last token can end the request, since the device retires a row at once."""
        if self.done:
            return
        if self.error:
            self.finish_reason = "error"
        elif self.output and self.output[-1] in self.stop_tokens:
            self.finish_reason = "stop"
        elif self.tokens_to_go == 0:
            self.finish_reason = "length"


class RequestFailed(RuntimeError):
    """`Engine.generate` raises this. `requests` has every prompt's, with the tokens that it got."""

    requests: list[Request]


@dataclass
class Stats:
    """The expert counts cover steps in which every row decodes."""

    prefill_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    expert_uses: int = 0
    expert_reads: int = 0
    expert_demand_misses: int = 0
    accepted_draft_tokens: int = 0


@contextmanager
def counting_experts(model: torch.nn.Module, stats: Stats) -> Iterator[None]:
    experts = getattr(model, "streamed_experts", None)
    if experts is None:
        yield
        return
    before = experts.counters()
    yield
    after = experts.counters()
    stats.expert_uses += after.uses - before.uses
    stats.expert_reads += after.reads - before.reads
    stats.expert_demand_misses += after.demand_misses - before.demand_misses


def checked_request(vocab_size: int, logprobs: bool, **fields: Any) -> Request:
    """Makes a request from a caller's values. `top_k` and `seed` may be None."""
    r = Request(**fields, logprobs=[] if true_or_false("logprobs", logprobs) else None)
    r.prompt = _token_ids(r.prompt, vocab_size)
    r.temperature, r.top_p = checked_sampling(r.temperature, r.top_p)
    r.repetition_penalty = checked_repetition_penalty(r.repetition_penalty)
    r.stop_tokens = checked_stop_tokens(r.stop_tokens)
    top_k = 0 if r.top_k is None else whole_number("top_k", r.top_k, 0)
    r.top_k = top_k if top_k < vocab_size else 0
    if not isinstance(r.namespace, str | None):
        raise TypeError(f"namespace must be a string, not {r.namespace!r}")
    # The default seed follows `torch.manual_seed`. It comes last, so that a refusal draws nothing.
    if r.seed is None:
        r.seed = int(torch.randint(_MAX_SEED, (), device="cpu")) if r.temperature else 0
    r.seed = whole_number("seed", r.seed, 0, _MAX_SEED)
    return r


def checked_sampling(temperature: Any, top_p: Any) -> tuple[float, float]:
    temperature, top_p = _number("temperature", temperature), _number("top_p", top_p)
    if not 0 <= temperature <= torch.finfo(torch.float32).max:
        raise ValueError(f"temperature must be finite and 0 or more, not {temperature!r}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    return temperature, top_p


def checked_repetition_penalty(penalty: Any) -> float:
    penalty, limits = _number("repetition_penalty", penalty), torch.finfo(torch.float32)
    if not limits.tiny <= penalty <= limits.max:
        raise ValueError(f"repetition_penalty must be finite and above 0, not {penalty!r}")
    return penalty


def prompt_length(prompt: Any) -> int:
    if isinstance(prompt, str | bytes):
        raise TypeError("a prompt is a list of token ids: tokenize the text first")
    try:
        return len(prompt)
    except TypeError:
        raise TypeError(f"a prompt is a list of token ids, not {prompt!r}") from None


def _token_ids(prompt: Any, vocab_size: int) -> list[int]:
    try:
        ids = list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise ValueError("a prompt is a flat list of integer token ids") from None
    if not ids:
        raise ValueError("the prompt is empty")
    # On a GPU, an id out of range would end every request with a device assertion.
    for extreme in min(ids), max(ids):
        whole_number("a token id", extreme, 0, vocab_size - 1)
    return ids


def checked_stop_tokens(tokens: Iterable[int]) -> frozenset[int]:
    if not isinstance(tokens, Iterable):
        raise TypeError(f"stop_tokens must be a list of token ids, not {tokens!r}")
    stops = set()
    for token in tokens:
        stops.add(whole_number("a stop token", token, 0))
        if len(stops) > MAX_STOP_TOKENS:
            raise ValueError(f"a request has at most {MAX_STOP_TOKENS} stop tokens")
    return frozenset(stops)


def _number(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be one number, not {value!r}")
    return float(value)
