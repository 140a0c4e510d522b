"""Stands in for the engine in `slotwise generate`, for a model that only transformers can run."""

import warnings
from collections import deque
from contextlib import nullcontext
from typing import Any

import torch

from slotwise.kernels.sampling.penalty import Penalties
from slotwise.serving.engine import arguments
from slotwise.serving.engine.generation_config import generation_defaults
from slotwise.serving.engine.request import Request, give_tokens
from slotwise.serving.engine.sampling import sample_tokens
from slotwise.serving.engine.stats import Stats, counting_experts
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attachment import is_attached
from slotwise.serving.hf.rope import dynamic_rope, longest_context
from slotwise.serving.hf.trial import cache_argument, takes


class UnpagedEngine:
    """One request at a time, on transformers' own cache. A seed draws as it does in `Engine`."""

    def __init__(self, model: Any, refusal: UnsupportedFeature) -> None:
        # `load_model` has given the cause already, unless `attach` takes what the engine does not.
        cause = f"{refusal}. " if is_attached(model) else ""
        warnings.warn(f"{cause}Prompts run one at a time, with no pages or drafts", stacklevel=2)
        self.stats = Stats()
        self.device: torch.device = model.device
        self._model, self._defaults = model, generation_defaults(model)
        self._requests: deque[Request] = deque()
        self._cache: Any = None  # the first request's
        rope = dynamic_rope(model)
        self._rope_switch = rope.constant_length if rope and rope.switches else None

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def submit(
        self,
        prompt: list[int],
        max_new_tokens: int,
        *,
        temperature: float,
        top_p: float,
        top_k: int | None,
        seed: int | None,
        logprobs: bool,
    ) -> Request:
        if len(prompt) + max_new_tokens - 1 > (longest := longest_context(self._model)):
            asked = f"a prompt of {len(prompt):,} tokens and {max_new_tokens:,} new ones"
            raise ValueError(f"{asked} exceed the maximum length of {longest:,}")
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        request = Request(
            id=len(self._requests),
            prompt=arguments.checked_prompt(prompt, vocabulary),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=arguments.checked_top_k(top_k, vocabulary),
            seed=arguments.checked_seed(seed, temperature),
            stop_tokens=frozenset(self._defaults.stop_tokens),
            namespace=None,
            logprobs=[] if logprobs else None,
            repetition_penalty=self._defaults.repetition_penalty,
        )
        self._requests.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """Only for a request that `step` has just returned."""
        if not request.done:
            request.finish_reason = "cancelled"
            self._requests.popleft()

    def step(self) -> list[Request]:
        request = self._requests[0]
        token, logprob = self._draw(request, self._logits(request))
        self.stats.generated_tokens += give_tokens(request, [token], [logprob])
        request.finish_if_due()
        if request.done:
            self._requests.popleft()
        return [request]

    @torch.no_grad()
    def _logits(self, request: Request) -> torch.Tensor:
        if request.cached in (0, self._rope_switch):
            self._cache, request.cached = None, 0
            self.stats.prefill_tokens += request.length
        model, cache = self._model, cache_argument(self._model)
        tokens = torch.tensor([request.tokens[request.cached :]], device=self.device)
        last = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
        with counting_experts(model, self.stats) if request.cached else nullcontext():
            output = model(input_ids=tokens, use_cache=True, **{cache: self._cache}, **last)
        self._cache = output.get(cache)
        request.cached = 0 if self._cache is None else request.length
        return output.logits[:, -1]

    def _draw(self, request: Request, logits: torch.Tensor) -> tuple[int, float]:
        floats = (request.temperature, request.top_p, request.repetition_penalty)
        integers = (request.top_k, request.seed, request.length - 1)
        temperature, top_p, penalty = torch.tensor(floats, dtype=torch.float32, device=self.device)[
            :, None
        ]
        top_k, seed, position = torch.tensor(integers, device=self.device)[:, None]
        text = torch.tensor([request.tokens], device=self.device)
        penalties = Penalties(penalty, text, torch.zeros_like(seed), position + 1, text[:, -1:])
        banned = self._defaults.suppressed_in(logits.shape[1])
        suppressed = torch.tensor(banned, dtype=torch.int64, device=self.device)
        settings = temperature, top_p, top_k, seed, position
        token, logprob = sample_tokens(
            logits, request.sampling_mode, *settings, "torch", penalties, suppressed
        )
        return int(token), float(logprob)
