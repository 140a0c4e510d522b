"""Runs the prompts of `slotwise generate` on `Engine`, or else through `model.generate`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor

from slotwise.kernels.sampling.penalty import Penalties
from slotwise.serving.cli.output import Job, Printer
from slotwise.serving.cli.signals import DeferredSignals
from slotwise.serving.engine.config import GenerationDefaults, generation_defaults
from slotwise.serving.engine.engine import Engine
from slotwise.serving.engine.request import Request, Stats, checked_request, counting_experts
from slotwise.serving.engine.sampling import sample_tokens
from slotwise.serving.hf.attach import detach
from slotwise.serving.hf.rope import dynamic_rope, longest_context


def run_engine(engine: Engine, jobs: Sequence[Job], as_json: bool) -> None:
    for job in jobs:
        job.submit(engine.submit)
    # The engine knows no text, so we cancel a request that meets a stop string.
    watched = {job.request: job for job in jobs if job.answer.stops}
    cache, free_pages = engine.cache, None
    printer = Printer(jobs, as_json, engine.stats, builds=cache.device.type == "cuda")
    with DeferredSignals() as signals:
        try:
            printer.update()
            while engine.busy:
                with signals.interruptible():
                    advanced = engine.step()
                for request in advanced:
                    if request in watched and watched[request].read().has_stopped:
                        engine.cancel(request)
                printer.update()
            # Only a complete run asks the device, which a fault may have left unable to answer.
            engine.clear_prefixes()
            free_pages = cache.free_pages
        finally:
            printer.finish(
                device=str(cache.device),
                kernels=cache.kernels,
                attention=list(cache.attention_backends),
                num_pages=cache.num_pages,
                free_pages=free_pages,
            )


def run_transformers(model: Any, jobs: Sequence[Job], as_json: bool) -> None:
    """Runs one prompt at a time on transformers' own cache, for a model that `Engine` refuses."""
    detach(model)
    defaults, counts = generation_defaults(model), Stats()
    model.generation_config = GenerationConfig()  # `RequestSampler` applies its settings.
    for job in jobs:
        job.submit(partial(_make_request, model, defaults))
    printer = Printer(jobs, as_json, counts, builds=False)
    rope = dynamic_rope(model)
    rope_switch = rope.constant_length if rope and rope.switches else None

    def generate(job: Job, request: Request) -> None:
        """Returns early at LongRoPE's switch, where most models would keep their stale keys."""

        def should_stop(*_: Any) -> bool:
            with signals.deferred():
                counting.close()  # Experts are counted in decode steps only, as in `Engine`.
                counting.enter_context(counting_experts(model, counts))
                job.read()
                printer.update()
            return job.done or request.num_tokens - 1 == rope_switch

        counts.prefill_tokens += request.num_tokens
        with signals.interruptible(), ExitStack() as counting:
            model.generate(
                torch.tensor([request.tokens], device=model.device),
                # A compiled `generate` would sample one more token after it was told to stop.
                GenerationConfig(max_new_tokens=request.tokens_to_go, disable_compile=True),
                logits_processor=[RequestSampler(request, defaults, counts)],
                stopping_criteria=[should_stop],
            )

    with DeferredSignals() as signals:
        try:
            printer.update()
            for job in jobs:
                while job.request and not job.done:
                    generate(job, job.request)
        finally:
            printer.finish(
                device=str(model.device),
                kernels="torch",
                attention=["transformers"],
                num_pages=0,
                free_pages=0,
            )


class RequestSampler(LogitsProcessor):
    """Samples as `Engine` does, so a seed keeps its tokens, and masks every other token."""

    def __init__(self, request: Request, defaults: GenerationDefaults, stats: Stats) -> None:
        self._request, self._defaults, self._stats = request, defaults, stats

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        request, length = self._request, input_ids.shape[1]
        floats = [request.temperature, request.top_p, request.repetition_penalty]
        temperature, top_p, penalty = scores.new_tensor(floats)[:, None]
        integers = [request.top_k, request.seed, length - 1]
        top_k, seed, position = input_ids.new_tensor(integers)[:, None]
        row = torch.zeros_like(seed)
        penalties = Penalties(penalty, input_ids, row, position + 1, input_ids[:, -1:])
        suppressed = input_ids.new_tensor(self._defaults.suppressed_in(scores.shape[1]))
        settings = request.sampling_mode, temperature, top_p, top_k, seed, position
        tokens, logprobs = sample_tokens(scores, *settings, "torch", penalties, suppressed)
        self._stats.generated_tokens += request.append_output(tokens.tolist(), logprobs.tolist())
        request.finish_if_due()
        # A request whose logits are not finite has just failed, so any token will do for it.
        return torch.full_like(scores, -torch.inf).index_fill_(1, tokens.clamp(min=0).long(), 0)


def _make_request(
    model: Any, defaults: GenerationDefaults, prompt: list[int], **options: Any
) -> Request:
    new_tokens, longest = options["max_new_tokens"], longest_context(model)
    if len(prompt) + new_tokens - 1 > longest:
        asked = f"a prompt of {len(prompt):,} tokens and {new_tokens:,} new ones"
        raise ValueError(f"{asked} exceed the maximum length of {longest:,}")
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    request = checked_request(vocab_size, id=0, prompt=prompt, **options)
    request.stop_tokens = frozenset(defaults.stop_tokens)
    request.repetition_penalty = defaults.repetition_penalty
    return request
