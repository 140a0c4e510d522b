"""Drives the engine for `slotwise generate`. Text goes to stdout, and all else to stderr."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

from rich.console import Console

from slotwise.serving.cli.jobs import AnyEngine, Job, Jobs
from slotwise.serving.engine.engine import Engine

_SECONDS_BETWEEN_LOG_LINES = 10


def print_answers(jobs: Jobs, as_json: bool) -> None:
    """Whatever ends the run, a signal or a fault, the finished answers are printed."""
    with jobs.signals:
        try:
            stats = (_print_json if as_json else _print_text)(jobs)
        finally:
            _print_failures(jobs.all)
        _print_summary(stats)


def _print_text(jobs: Jobs) -> dict:
    """Streams the answers in order. Later ones are computed while the first are printed."""
    start = time.perf_counter()
    unprinted = deque(job for job in jobs.all if job.request)
    try:
        while unprinted:
            _run_until(partial(_has_answered, unprinted[0]), jobs)
            _stream(unprinted.popleft(), jobs)
    finally:
        for job in unprinted:
            job.read()  # it may have met a stop string in the step that was cut short
            if job.done:
                _stream(job, jobs)
    return _stats(jobs.engine, time.perf_counter() - start, is_complete=True)


def _stream(job: Job, jobs: Jobs) -> None:
    if len(jobs.all) > 1:
        print(f"> {job.prompt.text}")
    printed = 0
    try:
        while not job.done:
            print(job.read().text[printed:], end="", flush=True)
            printed = len(job.answer.text)
            jobs.step()
    finally:
        print(job.read(is_last=True).text[printed:], flush=True)


def _print_json(jobs: Jobs) -> dict:
    start, is_complete = time.perf_counter(), False
    try:
        _run_until(lambda: not jobs.engine.busy, jobs)
        is_complete = True
    finally:
        stats = _stats(jobs.engine, time.perf_counter() - start, is_complete)
        print(json.dumps({"outputs": list(map(_as_json, jobs.all)), "stats": stats}), flush=True)
    return stats


def _print_failures(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.request and job.error:
            print(f"slotwise: {job.prompt.text[:40]!r} failed: {job.error}", file=sys.stderr)
    if unfinished := sum(not job.done for job in jobs):
        print(f"slotwise: ended with {unfinished} of {len(jobs)} unfinished", file=sys.stderr)


def _print_summary(stats: dict) -> None:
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
    if stats["accepted_draft_tokens"]:
        parts.append(f"{stats['accepted_draft_tokens']} draft tokens accepted")
    if stats["preemptions"]:
        parts.append(f"preemptions: {stats['preemptions']}")
    if uses := stats["expert_uses"]:
        parts.append(
            f"experts: {uses} uses, {stats['expert_demand_misses'] / uses:.1%} demand misses, "
            f"{stats['expert_reads'] / uses:.2f} reads a use"
        )
    print("; ".join(parts), file=sys.stderr)


def _as_json(job: Job) -> dict:
    answer, request = job.read(is_last=True), job.request
    token_ids = request.output[: answer.num_tokens] if request else []
    output: dict = {"prompt": job.prompt.text, "text": answer.text, "token_ids": token_ids}
    output["finish_reason"] = job.finish_reason
    if job.prompt.messages:
        output["messages"] = job.prompt.messages
    if request and request.logprobs is not None:
        output["logprobs"] = request.logprobs[: answer.num_tokens]
    return output | {"error": job.error} if job.error else output


def _has_answered(job: Job) -> bool:
    return job.done or bool(job.read().num_tokens)


def _run_until(done: Callable[[], bool], jobs: Jobs) -> None:
    """Shows progress: a live line on a terminal, and now and then a line in a log."""
    if done():
        return
    console = Console(stderr=True)
    logged = time.monotonic()
    with console.status(_progress(jobs)) as status:
        while not done():
            jobs.step()
            if console.is_terminal:
                status.update(_progress(jobs))
            elif time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
                print(_progress(jobs), file=sys.stderr)
                logged = time.monotonic()


def _progress(jobs: Jobs) -> str:
    engine, stats = jobs.engine, jobs.engine.stats
    if (
        isinstance(engine, Engine)
        and engine.cache.device.type == "cuda"
        and not stats.prefill_tokens
    ):
        return "starting: FlashInfer builds its kernels at first use, which takes minutes"
    finished = sum(job.done for job in jobs.all)
    return (
        f"{finished} of {len(jobs.all)} prompts done, {stats.prefill_tokens} tokens read, "
        f"{stats.generated_tokens} generated"
    )


def _stats(engine: AnyEngine, seconds: float, is_complete: bool) -> dict:
    """Only a complete run asks the device, which a fault may have left unable to answer."""
    stats = asdict(engine.stats)
    stats |= {"seconds": seconds, "tokens_per_second": engine.stats.generated_tokens / seconds}
    if not isinstance(engine, Engine):
        unpaged = {
            "kernels": "torch",
            "attention": ["transformers"],
            "num_pages": 0,
            "free_pages": 0,
        }
        return stats | {"device": str(engine.device)} | unpaged
    if is_complete:
        engine.clear_prefixes()
    return stats | {
        "device": str(engine.cache.device),
        "kernels": engine.cache.kernels,
        "attention": list(engine.cache.attention_backends),
        "num_pages": engine.cache.num_pages,
        "free_pages": engine.cache.free_pages if is_complete else None,
    }
