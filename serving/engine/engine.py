"""A continuous-batching engine for transformers models."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.serving.engine.config import EngineConfig, default_max_seq_len, generation_defaults
from slotwise.serving.engine.memory import pool_for
from slotwise.serving.engine.model_runner import ModelRunner
from slotwise.serving.engine.model_watch import ModelWatch
from slotwise.serving.engine.request import (
    Request,
    RequestFailed,
    Stats,
    checked_request,
    checked_stop_tokens,
    prompt_length,
)
from slotwise.serving.engine.scheduler import Scheduler
from slotwise.serving.engine.spec_decode import DraftPolicy, cost_on_a_cpu, cost_on_a_gpu
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.inspection import inspect_model, unwrap
from slotwise.serving.hf.modules import Result


class Engine:
    """Serves requests that come and go, with their tokens packed and no padding.

    The engine has no thread of its own: `step`, `stream` and `generate` do the work. After an
    exception at any point, Ctrl-C included, the next call recomputes what was in progress.
    A hook or signal handler may call `submit`, `cancel` and `clear_prefixes` within a step. They
    take effect when that step ends.

    max_batch:      how many requests run at once. Windowed pools and recurrent state grow with it.
    max_seq_len:    the most tokens a request may cache; by default the model's context.
    prefill_tokens: how many prompt tokens one step takes.
    burst:          decode steps before the host reads their tokens; 8 in a graph, else 1.
    draft_tokens:   how many n-gram drafts a decode step may verify, for speculative decoding.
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
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnsupportedFeature("prompt-learning adapters in the engine")
        if not true_or_false("compile", compile) and hasattr(model, "_orig_mod"):
            warnings.warn("Engine looks through torch.compile: pass compile=True", stacklevel=2)
        self._model = model = unwrap(model)
        self._config = config = EngineConfig(
            max_batch=max_batch,
            max_seq_len=default_max_seq_len(model) if max_seq_len is None else max_seq_len,
            page_size=page_size,
            prefill_tokens=prefill_tokens,
            share_prefixes=share_prefixes,
            capture=capture,
            burst=burst,
            draft_tokens=draft_tokens,
            compile=compile,
            cache_options=cache_options,
        )
        info = inspect_model(model, packed=True)
        generation_defaults(model)  # This refuses a generation config before a pool is built.
        config.fit_model(model, info)

        self.cache = cache = pool_for(model, info, config)
        self.stats = Stats()
        with inference():
            self._runner = ModelRunner(model, info, config, cache, self.stats)
            on_gpu = self._runner.captures or cache.device.type == "cuda"
            cost = cost_on_a_gpu if on_gpu else cost_on_a_cpu(model, len(cache.layers))
            policy = DraftPolicy(config.draft_tokens, cost)
            self._scheduler = Scheduler(config, cache, policy, self.stats)
        self._model_watch = ModelWatch(self._runner, self._scheduler, config.share_prefixes)
        if config.capture and self.eager_reason:
            warnings.warn(f"decoding eagerly: {self.eager_reason}", stacklevel=2)

        self._saturated_layers: list[int] = []
        self._has_warned_of_saturation = False
        self._ids = itertools.count()
        self._lock = threading.RLock()
        # `_change` holds this. It is a lock and not a flag, so that Ctrl-C cannot leave it set.
        self._changing = threading.Lock()
        self._deferred: list[Callable[[], None]] = []  # These calls came within a step.
        self._dirty = False

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests)

    @property
    def eager_reason(self) -> str | None:
        """Says why decode steps cannot be captured in a graph, if they cannot."""
        return self._runner.eager_reason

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
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1)
        self._scheduler.check_fits(prompt_length(prompt), max_new_tokens)
        self._runner.info.check_length(len(prompt) + max_new_tokens - 1)
        defaults = generation_defaults(self._model)
        if repetition_penalty is None:
            repetition_penalty = defaults.repetition_penalty
        request = checked_request(
            self._runner.vocab_size,
            id=next(self._ids),
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_tokens=defaults.stop_tokens if stop_tokens is None else stop_tokens,
            namespace=namespace,
            top_k=top_k,
            logprobs=logprobs,
            repetition_penalty=repetition_penalty,
        )
        with self._lock, inference():  # Queueing needs no recovery, so it is safe within a step.
            if not self.busy:
                self._runner.configure(defaults)
            elif defaults.suppress_tokens != self._runner.suppress_tokens:
                raise ValueError("suppress_tokens holds for all requests: let the others finish")
            self._model_watch.must_read = True
            try:
                self._scheduler.add(request)
            except BaseException:
                request.finish_reason = "cancelled"  # The caller never gets to see it.
                self._dirty = True
                raise
        return request

    def step(self) -> list[Request]:
        """Runs a prefill step or a decode burst. Returns the requests that advanced or failed."""
        advanced = self._change(lambda: self._model_watch.run_step(self._step) if self.busy else [])
        if self._saturated_layers and not self._has_warned_of_saturation:
            self._has_warned_of_saturation = True
            warnings.warn(
                f"the FP8 cache saturated in layers {self._saturated_layers}, so tokens may be "
                "wrong: raise k_scale and v_scale, or do without FP8",
                stacklevel=2,
            )
        return advanced

    def _step(self) -> list[Request]:
        scheduler, runner = self._scheduler, self._runner
        if runner.in_flight and runner.in_flight[0].unfinished:
            scheduled, pending = runner.in_flight
        else:
            scheduled = scheduler.schedule(in_graph=runner.captures)
            pending = runner.execute_model(scheduled)
        # The next burst is queued before we wait for this one, so that the device is never idle.
        ahead = scheduler.schedule_ahead(scheduled) if runner.captures else None
        runner.in_flight = (ahead, runner.execute_model(ahead)) if ahead else None
        output = pending.get_output()
        self._saturated_layers = output.saturated_layers
        return scheduler.update_from_output(scheduled, output, ahead)

    def stream(self, request: Request) -> Iterator[int]:
        """Yields the request's tokens as they come. Other requests advance meanwhile."""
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
        """Returns the new tokens for each prompt. Takes the options of `submit`.

        If a request fails, the others finish, and then a RuntimeError holds all the `requests`.
        """
        if options.get("stop_tokens") is not None:  # An iterator would serve only one prompt.
            options["stop_tokens"] = checked_stop_tokens(options["stop_tokens"])
        requests: list[Request] = []
        try:
            for prompt in prompts:
                requests.append(self.submit(prompt, max_new_tokens, **options))
            outputs = [list(self.stream(request)) for request in requests]
        except BaseException:
            self._change_or_defer(partial(self._scheduler.cancel, requests))
            raise
        if causes := [f"prompt {i}: {r.error}" for i, r in enumerate(requests) if r.error]:
            failure = RequestFailed(f"{len(causes)} of {len(requests)} failed; {causes[0]}")
            failure.requests = requests
            raise failure
        return outputs

    def cancel(self, request: Request) -> None:
        """Frees the request's pages. It keeps the tokens it has."""
        with self._lock:
            self._check_is_ours(request)
            self._change_or_defer(partial(self._scheduler.cancel, [request]))

    def clear_prefixes(self) -> None:
        """Forgets every cached prefix, and frees the pages that no running request holds."""
        self._change_or_defer(self._scheduler.reset_prefix_cache)

    def warm_up(self) -> None:
        """Builds kernels and captures every graph now, so that no request has to wait for that."""
        self._change(self._warm_up)

    def _warm_up(self) -> None:
        if not self.busy:
            self._runner.configure(generation_defaults(self._model))
        self._model_watch.must_read = True
        self._model_watch.follow_model()
        if not self.cache.request_ids and self._scheduler.make_room(1):
            self._runner.dummy_run([min(2, self.cache.page_size, self.cache.max_seq_len)])
        self._runner.capture_model()

    def _change(self, change: Callable[[], Result]) -> Result:
        """Every change but `submit` goes through here, so that one recovery serves them all."""
        with self._lock:
            if self._changing.locked():
                raise RuntimeError("a hook or signal handler cannot run the engine within its step")
            with self._changing, inference():
                self._recover_if_dirty()
                try:
                    self._dirty = True
                    result = change()
                    while self._deferred:
                        self._deferred.pop(0)()
                    self._dirty = False
                    return result
                finally:
                    self._recover_if_dirty()  # The caller may look at its requests at once.

    def _change_or_defer(self, change: Callable[[], None]) -> None:
        with self._lock:
            if self._changing.locked():
                self._deferred.append(change)
            else:
                self._change(change)

    def _recover_if_dirty(self) -> None:
        """Drops all work in progress, from any state. The requests lose time, and no token."""
        if self._dirty:
            self._runner.restart()
            self._scheduler.restart()
            while self._deferred:
                self._deferred.pop(0)()
            self._dirty = False

    def _check_is_ours(self, request: Request) -> None:
        if not request.done and request not in self._scheduler.requests:
            raise ValueError("this request belongs to another engine")
