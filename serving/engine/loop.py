"""One turn of the engine: choose the next work, queue it, and hand its tokens to the requests."""

from typing import NamedTuple

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.serving.engine.model_runner import Runner
from slotwise.serving.engine.report import Progress, Report
from slotwise.serving.engine.request import Request, give_tokens
from slotwise.serving.engine.sampling import NOT_FINITE
from slotwise.serving.engine.scheduler import ScheduledBatch, Scheduler
from slotwise.serving.engine.spec_decode import DraftPolicy, cost_on_a_cpu, cost_on_a_gpu
from slotwise.serving.engine.stats import Stats, counting_experts

_STEPS_A_BURST_IN_A_GRAPH = 8


class _Burst(NamedTuple):
    """Decode steps that the device has been given."""

    rows: list[Request]  # one that is done by now is padding
    steps: int
    draws: int  # a row, in each step
    report: Report

    @property
    def live(self) -> list[Request]:
        return [request for request in self.rows if not request.done]

    @property
    def most_tokens(self) -> int:
        return self.steps * self.draws


class StepLoop:
    """While rows decode in a graph, the device is a burst ahead of the requests' tokens."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        stats: Stats,
        burst: int | None,
        rope_switch: int | None,
    ) -> None:
        self._scheduler, self._runner, self._stats = scheduler, runner, stats
        self._cache, self._burst, self._rope_switch = runner.cache, burst, rope_switch
        on_gpu = runner.captures or self._cache.device.type == "cuda"
        cost = cost_on_a_gpu if on_gpu else cost_on_a_cpu(runner.model, len(self._cache.layers))
        self._policy = DraftPolicy(runner.draft_tokens, cost)
        self._ahead: _Burst | None = None
        self._is_decoders_turn = False

    def restart(self) -> None:
        """From any state. What was in progress is computed again."""
        self._ahead = None
        self._runner.forget_rows()
        for request in self._scheduler.requests:
            if request.logprobs:
                del request.logprobs[len(request.output) :]
        self._scheduler.restart()

    def step(self) -> list[Request]:
        burst, self._ahead = self._ahead, None
        if not (burst and burst.live):
            batch = self._scheduler.schedule()
            decoding = [request for request in batch if request.is_decoding]
            if len(decoding) < len(batch) and not (decoding and self._is_decoders_turn):
                return self._settle(self._prefill(batch))
            burst, self._is_decoders_turn = self._queue(decoding), False
        self._ahead = self._queue_behind(burst)
        return self._settle(self._collect(burst))

    def _prefill(self, batch: ScheduledBatch) -> list[Request]:
        advanced, decoding = [], sum(request.is_decoding for request in batch)
        rows = self._runner.collect(self._runner.prefill(batch))
        for (request, count), progress in zip(batch.items(), rows, strict=True):
            was_decoding = request.is_decoding
            request.cached += count
            if not was_decoding:
                self._stats.prefill_tokens += count
                if progress.tokens != [NOT_FINITE]:  # a NaN may have spread to its sound pages
                    self._scheduler.publish(request)
            if request.uncached == 0:
                self._give(request, progress)
                advanced.append(request)
        # Between the chunks of a long prompt the others get a burst in their graph, unless more
        # requests would wait for that than gain by it.
        is_long, others = len(advanced) == decoding, len(self._scheduler.requests) - decoding
        self._is_decoders_turn = self._runner.captures and is_long and decoding >= others
        return advanced

    def _queue(self, requests: list[Request]) -> _Burst:
        """The first step is sure to fit. A row that finds no page in a later one sits it out."""
        draws = self._draws(requests)
        if draws > 1 and not self._make_room(dict.fromkeys(requests, draws)):
            draws = 1
        steps = self._steps(max(request.tokens_to_go for request in requests), draws)
        if self._rope_switch and requests[0].cached < self._rope_switch:
            steps = min(steps, self._rope_switch - requests[0].cached)
        if steps > 1:
            self._make_room({r: min(steps * draws, r.tokens_to_go + draws - 1) for r in requests})
        with counting_experts(self._runner.model, self._stats):
            return _Burst(requests, steps, draws, self._runner.decode(requests, steps, draws))

    def _queue_behind(self, burst: _Burst) -> _Burst | None:
        """Keeps the device busy while the host collects `burst`, if the same rows should go on."""
        live = burst.live
        to_go = max(request.tokens_to_go for request in live) - burst.most_tokens
        others_wait = len(live) < len(self._scheduler.requests)
        fits_smaller_graph = power_of_two(len(live)) < power_of_two(len(burst.rows))
        if not self._runner.captures or to_go <= 0 or others_wait or fits_smaller_graph:
            return None
        draws, page_size = self._draws(live), self._cache.page_size
        steps = self._steps(to_go, draws)
        # In whole pages, since we do not know where in a page a row will start.
        growth = ceil_div(steps * draws, page_size) * page_size
        if not self._make_room({r: growth for r in live if r.tokens_to_go > burst.steps}):
            return None
        return _Burst(burst.rows, steps, draws, self._runner.decode(burst.rows, steps, draws))

    def _draws(self, requests: list[Request]) -> int:
        draws = 1 + self._runner.draft_tokens
        fits = max(request.cached for request in requests) + draws <= self._cache.max_seq_len
        return draws if fits and self._policy.pays(requests) else 1

    def _steps(self, tokens_to_go: int, draws: int) -> int:
        in_graph = self._runner.captures and self._cache.device.type == "cuda"
        burst = self._burst or (_STEPS_A_BURST_IN_A_GRAPH if in_graph else 1)
        return min(burst, ceil_div(tokens_to_go, draws))

    def _make_room(self, tokens: ScheduledBatch) -> bool:
        return self._scheduler.make_room(self._scheduler.new_pages(tokens))

    def _collect(self, burst: _Burst) -> list[Request]:
        advanced = []
        for request, progress in zip(burst.rows, self._runner.collect(burst.report), strict=True):
            if progress.tokens and not request.done:
                request.cached += len(progress.tokens)
                self._give(request, progress)
                self._stats.accepted_draft_tokens += progress.accepted_drafts
                self._policy.learn(request, progress)
                advanced.append(request)
        if burst.draws > 1:
            queued = self._ahead.most_tokens if self._ahead else 0
            self._runner.bound_lengths({r.id: r.cached + queued for r in burst.live})
        return advanced

    def _give(self, request: Request, progress: Progress) -> None:
        self._stats.generated_tokens += give_tokens(request, progress.tokens, progress.logprobs)

    def _settle(self, advanced: list[Request]) -> list[Request]:
        for request in advanced:
            request.finish_if_due()
            if not request.done and request.cached == self._rope_switch:
                self._scheduler.preempt(request)
        self._scheduler.remove([request for request in advanced if request.done])
        return advanced
