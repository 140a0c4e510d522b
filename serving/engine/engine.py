"""A continuous-batching engine for transformers models."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.serving.engine import arguments
from slotwise.serving.engine.generation_config import GenerationDefaults, generation_defaults
from slotwise.serving.engine.invalidation import Invalidator
from slotwise.serving.engine.limits import Limits, usual_length
from slotwise.serving.engine.loop import StepLoop
from slotwise.serving.engine.memory import pool_for
from slotwise.serving.engine.model_runner import Runner
from slotwise.serving.engine.packed import PackedModel
from slotwise.serving.engine.request import Request, RequestFailed
from slotwise.serving.engine.scheduler import Scheduler
from slotwise.serving.engine.stats import Stats
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.inspection import kv_shape, unwrap
from slotwise.serving.hf.packing import find_packing

Result = TypeVar("Result")

_CACHE_OPTIONS = (
    "num_pages", "memory", "kernels", "decode", "cascade", "layout",
    "kv_dtype", "k_scale", "v_scale",
)  # fmt: skip


class Engine:
    """Serves requests that come and go, with their tokens packed and no padding.

    The engine has no thread of its own: `step`, `stream` and `generate` do the work. After an
    exception at any point, Ctrl-C included, the next call recomputes what was in progress.

    max_batch:      how many requests run at once.
    max_seq_len:    the most tokens a request may cache; by default the model's context.
    prefill_tokens: how many prompt tokens one step takes.
    burst:          decode steps before the host looks; by default 8 in a graph, else 1.
    draft_tokens:   guesses, taken from a request's own text, that a decode step may verify.
    compile:        fuse the layers' kernels with torch.compile, which is done here and now.
    cache_options:  for PagedKvCache: num_pages or memory, kv_dtype, cascade and so on.
                    memory="auto" takes what the largest steps are measured to leave free.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        max_batch: int = 64,
        max_seq_len: int | None = None,
        page_size: int = 16,
        prefill_tokens: int = 2048,
        share_prefixes: bool = True,
        capture: bool = True,
        burst: int | None = None,
        draft_tokens: int = 0,
        compile: bool = False,
        **cache_options: Any,
    ) -> None:
        if unknown := cache_options.keys() - _CACHE_OPTIONS:
            raise TypeError(f"Engine() got an unexpected keyword argument {min(unknown)!r}")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnsupportedFeature("prompt-learning adapters in the engine")
        if not true_or_false("compile", compile) and hasattr(model, "_orig_mod"):
            warnings.warn("Engine looks through torch.compile: pass compile=True", stacklevel=2)
        self._model = model = unwrap(model)
        capture = true_or_false("capture", capture)
        burst = None if burst is None else whole_number("burst", burst, 1)
        length = usual_length(model) if max_seq_len is None else max_seq_len
        limits = Limits(max_batch, length, page_size, prefill_tokens, draft_tokens, share_prefixes)
        kv_shape(model)  # its refusals name the cause best
        limits.fit_rope(model)
        generation_defaults(model)  # It refuses before a pool is built.
        packing = find_packing(model)
        if packing.mixers:
            limits.fit_recurrent_layers()

        self.cache = pool_for(model, packing, limits, cache_options)
        self.stats = Stats()
        with inference():
            self._packed = PackedModel(model, self.cache, packing)
            if compile:
                self._packed.compile()
            self._runner = Runner(self._packed, self.cache, capture, limits.draft_tokens)
            self._scheduler = Scheduler(
                self.cache, limits.prefill_tokens, limits.share_prefixes, self.stats
            )
        self._loop = StepLoop(self._scheduler, self._runner, self.stats, burst, limits.rope_switch)
        self._invalidator = Invalidator(self._packed, self._runner, self._scheduler, self._loop)

        if capture and self.eager_reason:
            warnings.warn(f"decoding eagerly: {self.eager_reason}", stacklevel=2)
        self._has_told_of_saturation = False
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._needs_recovery = False

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests)

    @property
    def eager_reason(self) -> str | None:
        """Why decode steps cannot be captured in a graph, if they cannot."""
        return self._runner.eager_reason

    def warm_up(self) -> None:
        """Builds kernels and captures every graph now, so that no request has to wait for that."""
        self._safely(self._warm_up)

    def submit(
        self,
        prompt: Sequence[int] | torch.Tensor,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        namespace: str | None = None,
        top_k: int | None = None,
        logprobs: bool = False,
        repetition_penalty: float | None = None,
    ) -> Request:
        """Queues a prompt of token ids. Raises ValueError at once if it could never be served.

        Temperature 0 is greedy. `seed` is by default drawn from torch's generator.
        `stop_tokens` and `repetition_penalty` are by default those of the generation config. Only
        requests of one `namespace` share prefixes. With `logprobs`, the request gets that of each
        token, before the penalty, temperature and filters.
        """
        temperature, top_p = arguments.checked_sampling(temperature, top_p)
        if not isinstance(namespace, str | None):
            raise TypeError(f"namespace must be a string, not {namespace!r}")
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1)
        self._check_fits(arguments.prompt_length(prompt), max_new_tokens)
        defaults = generation_defaults(self._model)
        if stop_tokens is None:
            stop_tokens = defaults.stop_tokens
        if repetition_penalty is None:
            repetition_penalty = defaults.repetition_penalty
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        request = Request(
            id=next(self._ids),
            prompt=arguments.checked_prompt(prompt, vocabulary),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            stop_tokens=arguments.checked_stop_tokens(stop_tokens),
            namespace=namespace,
            top_k=arguments.checked_top_k(top_k, vocabulary),
            logprobs=[] if true_or_false("logprobs", logprobs) else None,
            repetition_penalty=arguments.checked_repetition_penalty(repetition_penalty),
            seed=arguments.checked_seed(seed, temperature),  # last: a refusal draws nothing
        )
        with self._lock:
            if self.busy and defaults.suppress_tokens != self._runner.suppress_tokens:
                raise ValueError("suppress_tokens holds for all requests: let the others finish")
            try:
                self._safely(self._enqueue, request, defaults)
            except BaseException:
                request.finish_reason = "cancelled"  # nobody will get to see it
                self._needs_recovery = True
                raise
        return request

    def cancel(self, request: Request) -> None:
        """Frees the request's pages. It keeps the tokens it has."""
        with self._lock:
            self._check_is_ours(request)
            self._safely(self._cancel, [request])

    def step(self) -> list[Request]:
        """Runs a step with prompts, or a burst of decode steps. Returns who advanced or failed."""
        advanced = self._safely(self._step)
        if (layers := self._runner.saturated_layers) and not self._has_told_of_saturation:
            self._has_told_of_saturation = True
            warnings.warn(
                f"the FP8 cache saturated in layers {layers}, so tokens may be wrong: "
                "raise k_scale and v_scale, or do without FP8",
                stacklevel=2,
            )
        return advanced

    def stream(self, request: Request) -> Iterator[int]:
        """The request's tokens as they come. Other requests advance meanwhile."""
        for position in itertools.count():
            while position == len(request.output):
                with self._lock:
                    if position < len(request.output):
                        break
                    if request.done:
                        return
                    self._check_is_ours(request)
                    self.step()
            yield request.output[position]

    def generate(
        self, prompts: Iterable[Sequence[int]], max_new_tokens: int = 128, **options: Any
    ) -> list[list[int]]:
        """The new tokens for each prompt. Takes the options of `submit`.

        If a request fails, the others finish, and then a RuntimeError holds all the `requests`.
        """
        if options.get("stop_tokens") is not None:  # an iterator would serve only one prompt
            options["stop_tokens"] = arguments.checked_stop_tokens(options["stop_tokens"])
        requests: list[Request] = []
        try:
            for prompt in prompts:
                requests.append(self.submit(prompt, max_new_tokens, **options))
            outputs = [list(self.stream(request)) for request in requests]
        except BaseException:
            self._safely(self._cancel, requests)
            raise
        if causes := [f"prompt {i}: {r.error}" for i, r in enumerate(requests) if r.error]:
            failure = RequestFailed(f"{len(causes)} of {len(requests)} failed; {causes[0]}")
            failure.requests = requests
            raise failure
        return outputs

    def clear_prefixes(self) -> None:
        """Forgets every cached prefix, and frees the pages that no running request holds."""
        self._safely(self._scheduler.clear_prefixes)

    def _safely(self, change: Callable[..., Result], *args: Any) -> Result:
        """Every change of state goes through here, so one recovery serves them all."""
        with self._lock, inference():
            self._recover()  # in case the last recovery was itself interrupted
            try:
                return change(*args)
            except BaseException:
                self._needs_recovery = True
                self._recover()
                raise

    def _recover(self) -> None:
        if self._needs_recovery:
            self._loop.restart()
            self._needs_recovery = False

    def _warm_up(self) -> None:
        if not self.busy:
            self._runner.configure(generation_defaults(self._model))
        self._invalidator.note_new_call()
        self._invalidator.follow_model()
        cache = self.cache
        if not cache.request_ids and self._scheduler.make_room(1):
            self._runner.rehearse([min(2, cache.page_size, cache.max_seq_len)])
        self._runner.capture_all()

    def _enqueue(self, request: Request, defaults: GenerationDefaults) -> None:
        if not self.busy:
            self._runner.configure(defaults)
        self._invalidator.note_new_call()
        self._scheduler.add(request)

    def _cancel(self, requests: list[Request]) -> None:
        unfinished = [request for request in requests if not request.done]
        for request in unfinished:
            request.finish_reason = "cancelled"
        self._scheduler.remove(unfinished)

    def _step(self) -> list[Request]:
        return self._invalidator.step() if self.busy else []

    def _check_is_ours(self, request: Request) -> None:
        if not request.done and request not in self._scheduler.requests:
            raise ValueError("this request belongs to another engine")

    def _check_fits(self, prompt_length: int, max_new_tokens: int) -> None:
        cache, length = self.cache, prompt_length + max_new_tokens - 1
        asked = f"a prompt of {prompt_length:,} tokens and {max_new_tokens:,} new ones"
        if length > cache.max_seq_len:
            raise ValueError(f"{asked} exceed the maximum length of {cache.max_seq_len:,}")
        pages = self._scheduler.at_once(ceil_div(length, cache.page_size))
        if pages > cache.num_pages:
            raise ValueError(f"{asked} need {pages:,} pages, and the pool has {cache.num_pages:,}")
        self._packed.check_length(length)
