"""Drives the engine for `slotwise generate`. Text goes to stdout, and all else to stderr."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console
from transformers import PreTrainedTokenizerBase, TextStreamer

from slotwise.serving.engine import Engine
from slotwise.serving.request import Request

_SECONDS_BETWEEN_LOG_LINES = 10


@dataclass
class Job:
    """A prompt, and its request or the reason it was refused."""

    prompt: str
    token_ids: list[int]
    request: Request | None = None
    error: str | None = None

    def submit(self, engine: Engine, max_new_tokens: int, **sampling: Any) -> None:
        try:
            self.request = engine.submit(self.token_ids, max_new_tokens, **sampling)
        except ValueError as error:
            self.error = str(error)
            print(f"slotwise: refused {self.prompt[:40]!r}: {error}", file=sys.stderr)


def print_text(engine: Engine, tokenizer: PreTrainedTokenizerBase, jobs: list[Job]) -> dict:
    """Streams the answers in order. Later ones are computed while the first are printed."""
    start = time.perf_counter()
    for job in jobs:
        if (request := job.request) is None:
            continue
        _run_until(lambda request=request: bool(request.output), engine, jobs)  # type: ignore[misc]
        if len(jobs) > 1:
            print(f"> {job.prompt}")
        streamer = TextStreamer(tokenizer, skip_special_tokens=True)
        for token in engine.stream(request):
            streamer.put(torch.tensor([token]))
        streamer.end()
    return _stats(engine, time.perf_counter() - start)


def print_json(engine: Engine, tokenizer: PreTrainedTokenizerBase, jobs: list[Job]) -> dict:
    start = time.perf_counter()
    _run_until(lambda: not engine.busy, engine, jobs)
    stats = _stats(engine, time.perf_counter() - start)
    outputs = []
    for job in jobs:
        token_ids = job.request.output if job.request else []
        text = tokenizer.decode(token_ids, skip_special_tokens=True)
        output = {"prompt": job.prompt, "text": text, "token_ids": token_ids}
        outputs.append(output | {"error": job.error} if job.error else output)
    print(json.dumps({"outputs": outputs, "stats": stats}))
    return stats


def print_summary(stats: dict) -> None:
    if not stats["generated_tokens"]:
        return
    parts = [
        f"{stats['generated_tokens']} tokens in {stats['seconds']:.1f} s, "
        f"{stats['tokens_per_second']:.1f} tokens/s",
        f"kernels: {stats['kernels']} on {stats['device']}",
        f"attention: {', '.join(stats['attention'])}",
    ]
    if stats["prefix_hit_tokens"]:
        parts.append(f"{stats['prefix_hit_tokens']} prompt tokens reused")
    if stats["preemptions"]:
        parts.append(f"preemptions: {stats['preemptions']}")
    if uses := stats["expert_uses"]:
        parts.append(
            f"experts: {uses} uses, {stats['expert_demand_misses'] / uses:.1%} demand misses, "
            f"{stats['expert_reads'] / uses:.2f} reads a use"
        )
    print("; ".join(parts), file=sys.stderr)


def _run_until(done: Callable[[], bool], engine: Engine, jobs: list[Job]) -> None:
    """Shows progress: a live line on a terminal, and now and then a line in a log."""
    if done():
        return
    console = Console(stderr=True)
    logged = time.monotonic()
    with console.status(_progress(engine, jobs)) as status:
        while not done():
            engine.step()
            if console.is_terminal:
                status.update(_progress(engine, jobs))
            elif time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
                print(_progress(engine, jobs), file=sys.stderr)
                logged = time.monotonic()


def _progress(engine: Engine, jobs: list[Job]) -> str:
    stats = engine.stats
    if engine.cache.device.type == "cuda" and not stats.prefill_tokens:
        return "starting: FlashInfer builds its kernels at first use, which takes minutes"
    finished = sum(job.request is None or job.request.done for job in jobs)
    return (
        f"{finished} of {len(jobs)} prompts done, {stats.prefill_tokens} tokens read, "
        f"{stats.generated_tokens} generated"
    )


def _stats(engine: Engine, seconds: float) -> dict:
    engine.clear_prefixes()
    return asdict(engine.stats) | {
        "seconds": seconds,
        "tokens_per_second": engine.stats.generated_tokens / seconds,
        "device": str(engine.cache.device),
        "kernels": engine.cache.kernels,
        "attention": list(engine.cache.attention_backends),
        "num_pages": engine.cache.num_pages,
        "free_pages": engine.cache.free_pages,
    }
