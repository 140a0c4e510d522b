"""What `slotwise generate` prints. Answers go to stdout, and all else to stderr."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Console

from slotwise.serving.cli.answer import Answer
from slotwise.serving.cli.prompts import Prompt
from slotwise.serving.engine.request import Request, Stats

_SECONDS_BETWEEN_LOG_LINES = 10


@dataclass
class Job:
    """A prompt, with its request or the reason that it was refused."""

    prompt: Prompt
    token_ids: list[int]
    answer: Answer
    options: dict[str, Any]  # These are the other arguments of `Engine.submit`.
    request: Request | None = None
    refusal: str | None = None

    @property
    def done(self) -> bool:
        return self.request is None or self.request.done or self.answer.has_stopped

    @property
    def error(self) -> str | None:
        """A burst may run on past a stop string, and what fails there is no part of the answer."""
        if self.request is None:
            return self.refusal
        return None if self.answer.has_stopped else self.request.error

    def submit(self, submit: Callable[..., Request]) -> None:
        try:
            self.request = submit(self.token_ids, **self.options)
        except ValueError as error:
            self.refusal = str(error)
            _warn(f"refused {self.prompt.text[:40]!r}: {error}")

    def read(self, is_last: bool = False) -> Answer:
        if self.request:
            self.answer.follow(self.request.output, is_last or self.request.done)
        return self.answer

    def as_json(self) -> dict[str, Any]:
        answer, request = self.read(is_last=True), self.request
        output: dict = {"prompt": self.prompt.text, "text": answer.text}
        output["token_ids"] = request.output[: answer.num_tokens] if request else []
        reason = (request.finish_reason or "cancelled") if request else "error"
        output["finish_reason"] = "stop" if answer.has_stopped else reason
        if self.prompt.messages:
            output["messages"] = self.prompt.messages
        if request and request.logprobs is not None:
            output["logprobs"] = request.logprobs[: answer.num_tokens]
        return output | {"error": self.error} if self.error else output


class Printer:
    """Streams the answers in order, while later ones are computed, or prints JSON at the end."""

    def __init__(self, jobs: Sequence[Job], as_json: bool, stats: Stats, builds: bool) -> None:
        self._jobs, self._as_json, self._stats = jobs, as_json, stats
        self._builds_kernels = builds
        self._unprinted = deque(job for job in jobs if job.request and not as_json)
        self._num_printed: int | None = None  # Characters of the first of those, once it has begun.
        self._status = Console(stderr=True).status("")
        self._started = self._logged = time.monotonic()

    def update(self) -> None:
        """Prints what is new. With nothing to stream, it shows progress."""
        while self._unprinted and (self._unprinted[0].read().num_tokens or self._unprinted[0].done):
            job = self._unprinted[0]
            self._print_more(job, is_last=job.done)
            if not job.done:
                return
            self._unprinted.popleft()
        if self._status.console.is_terminal:
            self._status.update(self._progress())
            self._status.start()
        elif time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            print(self._progress(), file=sys.stderr)
            self._logged = time.monotonic()

    def finish(self, **details: Any) -> None:
        """Prints the finished answers, whatever ended the run. `details` join the statistics."""
        seconds = time.monotonic() - self._started
        speed = {"seconds": seconds, "tokens_per_second": self._stats.generated_tokens / seconds}
        stats = asdict(self._stats) | speed | details
        self._status.stop()
        for job in self._unprinted:
            job.read()  # It may have met a stop string in the step that was interrupted.
            if job.done or self._num_printed is not None:
                self._print_more(job, is_last=True)
        if self._as_json:
            outputs = [job.as_json() for job in self._jobs]
            print(json.dumps({"outputs": outputs, "stats": stats}), flush=True)
        for job in self._jobs:
            if job.request and job.error:
                _warn(f"{job.prompt.text[:40]!r} failed: {job.error}")
        if unfinished := sum(not job.done for job in self._jobs):
            _warn(f"ended with {unfinished} of {len(self._jobs)} unfinished")
        elif self._stats.generated_tokens:
            print(_summary(stats), file=sys.stderr)

    def _progress(self) -> str:
        if self._builds_kernels and not self._stats.prefill_tokens:
            return "starting: FlashInfer builds its kernels at first use, which takes minutes"
        return (
            f"{sum(job.done for job in self._jobs)} of {len(self._jobs)} prompts done, "
            f"{self._stats.prefill_tokens} tokens read, {self._stats.generated_tokens} generated"
        )

    def _print_more(self, job: Job, is_last: bool) -> None:
        self._status.stop()
        if self._num_printed is None and len(self._jobs) > 1:
            print(f"> {job.prompt.text}")
        text = job.read(is_last).text
        print(text[self._num_printed :], end="\n" if is_last else "", flush=True)
        self._num_printed = None if is_last else len(text)
        self._logged = time.monotonic()


def _warn(message: str) -> None:
    print(f"slotwise: {message}", file=sys.stderr)


def _summary(stats: dict[str, Any]) -> str:
    parts = [
        f"{stats['generated_tokens']} tokens in {stats['seconds']:.1f} s, "
        f"{stats['tokens_per_second']:.1f} tokens/s",
        f"kernels: {stats['kernels']} on {stats['device']}",
        f"attention: {', '.join(stats['attention'])}",
    ]
    if stats["prefix_hit_tokens"]:
        parts.append(f"{stats['prefix_hit_tokens']} prompt tokens reused")
    if stats["accepted_draft_tokens"]:
        parts.append(f"{stats['accepted_draft_tokens']} draft tokens accepted")
    if stats["preemptions"]:
        parts.append(f"preemptions: {stats['preemptions']}")
    if uses := stats["expert_uses"]:
        parts.append(
            f"experts: {uses} uses, {stats['expert_demand_misses'] / uses:.1%} demand misses, "
            f"{stats['expert_reads'] / uses:.2f} reads a use"
        )
    return "; ".join(parts)
