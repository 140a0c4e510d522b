"""One prompt on its way through the engine."""

from dataclasses import dataclass, field
from typing import Literal

from slotwise.serving.engine.sampling import NOT_FINITE, SamplingMode

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Request:
    """What `submit` returns. The engine fills in `output`, `finish_reason` and `error`."""

    id: int
    prompt: list[int] = field(repr=False)
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop_tokens: frozenset[int]
    namespace: str | None
    output: list[int] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    cached: int = 0  # how many of its tokens have keys and values in the pool
    error: str | None = None  # the cause, if it finished with "error"
    top_k: int = 0  # 0 keeps every token
    logprobs: list[float] | None = field(default=None, repr=False)  # of `output`, if asked for
    repetition_penalty: float = 1.0

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def uncached(self) -> int:
        return self.length - self.cached

    @property
    def is_decoding(self) -> bool:
        return bool(self.output) and self.uncached == 1

    @property
    def tokens_to_go(self) -> int:
        return self.max_new_tokens - len(self.output)

    @property
    def final_length(self) -> int:
        """The most tokens it ever caches. The last one sampled is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    @property
    def sampling_mode(self) -> SamplingMode:
        if self.temperature == 0:
            return SamplingMode.GREEDY
        return SamplingMode.FILTERED if self.top_k or self.top_p < 1 else SamplingMode.TEMPERATURE

    def finish_if_due(self) -> None:
        """Only the last token can end the request: the device retires a row at once."""
        if self.done:
            return
        if self.error:
            self.finish_reason = "error"
        elif self.output and self.output[-1] in self.stop_tokens:
            self.finish_reason = "stop"
        elif self.tokens_to_go == 0:
            self.finish_reason = "length"


def give_tokens(request: Request, tokens: list[int], logprobs: list[float]) -> int:
    """Returns how many it took. One that is NOT_FINITE fails the request, and ends the list."""
    sound = tokens.index(NOT_FINITE) if NOT_FINITE in tokens else len(tokens)
    if request.logprobs is not None:  # first, so that a reader never finds a token without one
        request.logprobs += logprobs[:sound]
    request.output += tokens[:sound]
    if sound < len(tokens):
        request.error = f"the logits after {request.length:,} tokens are NaN or infinite"
    return sound


class RequestFailed(RuntimeError):
    """Raised by `Engine.generate`. `requests` has every prompt's, with the tokens that it got."""

    requests: list[Request]
