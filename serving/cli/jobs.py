"""The prompts of one `slotwise generate`, and their answers so far."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slotwise.serving.cli.detokenize import Answer
from slotwise.serving.cli.prompts import Prompt
from slotwise.serving.cli.signals import DeferredSignals
from slotwise.serving.cli.unpaged import UnpagedEngine
from slotwise.serving.engine.engine import Engine
from slotwise.serving.engine.request import FinishReason, Request

AnyEngine = Engine | UnpagedEngine


@dataclass
class Job:
    """A prompt, and its request or the reason it was refused."""

    prompt: Prompt
    token_ids: list[int]
    answer: Answer
    request: Request | None = None
    refusal: str | None = None

    @property
    def done(self) -> bool:
        return self.request is None or self.request.done or self.answer.has_stopped

    @property
    def finish_reason(self) -> FinishReason:
        """For the end of the run, which cancels what has not finished."""
        if self.request is None:
            return "error"
        return "stop" if self.answer.has_stopped else self.request.finish_reason or "cancelled"

    @property
    def error(self) -> str | None:
        """A burst may run on past a stop string, and what fails there is no part of the answer."""
        if self.request is None:
            return self.refusal
        return None if self.answer.has_stopped else self.request.error

    def submit(self, engine: AnyEngine, max_new_tokens: int, **sampling: Any) -> None:
        try:
            self.request = engine.submit(self.token_ids, max_new_tokens, **sampling)
        except ValueError as error:
            self.refusal = str(error)
            print(f"slotwise: refused {self.prompt.text[:40]!r}: {error}", file=sys.stderr)

    def read(self, is_last: bool = False) -> Answer:
        if self.request:
            self.answer.follow(self.request.output, is_last or self.request.done)
        return self.answer


class Jobs:
    """Steps the engine. It knows no text, so a request that meets a stop string is cancelled."""

    def __init__(self, engine: AnyEngine, jobs: Sequence[Job], has_stops: bool) -> None:
        self.engine, self.all = engine, jobs
        self.signals = DeferredSignals()
        self._watched = {job.request: job for job in jobs} if has_stops else {}

    def step(self) -> None:
        with self.signals.interruptible():
            advanced = self.engine.step()
        for request in advanced:
            if request in self._watched and self._watched[request].read().has_stopped:
                self.engine.cancel(request)
