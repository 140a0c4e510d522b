"""Chooses each step's requests: admission, chunked prefill, prefix caching and preemption.

Requests are served in order of arrival. When pages run short the youngest gives up its own and is
recomputed later, so the oldest always advances.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kvcache import PagedKvCache, PrefixIndex
from slotwise.serving.engine.config import EngineConfig
from slotwise.serving.engine.input_batch import ModelRunnerOutput
from slotwise.serving.engine.request import Request, Stats
from slotwise.serving.engine.sampling import NOT_FINITE
from slotwise.serving.engine.spec_decode import DraftPolicy

_DEFAULT_BURST_IN_A_GRAPH = 8


@dataclass
class SchedulerOutput:
    """Describes one step that holds prompt tokens, or a burst of decode steps."""

    # Each request is a row. In a burst, every row has 1 + the number of drafts in each step.
    num_scheduled_tokens: dict[Request, int]
    num_decode_steps: int = 0

    @property
    def unfinished(self) -> list[Request]:
        """Leaves out the rows that finished after the burst was scheduled, and now pad it."""
        return [request for request in self.num_scheduled_tokens if not request.done]

    @property
    def max_query_len(self) -> int:
        return max(self.num_scheduled_tokens.values())


class Scheduler:
    """`requests` and their tokens are the source of truth, from which `restart` rebuilds all."""

    def __init__(
        self, config: EngineConfig, cache: PagedKvCache, drafts: DraftPolicy, stats: Stats
    ) -> None:
        self._config, self._cache, self._drafts, self._stats = config, cache, drafts, stats
        self._prefixes = PrefixIndex(cache) if config.share_prefixes else None
        self.model_id: Hashable = None  # Only the prefixes that this model computed are reused.
        # These three are in order of arrival.
        self.requests: dict[Request, bool] = {}  # True once the request has been admitted.
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._running: dict[Request, Hashable] = {}  # Each maps to its namespace of prefixes.
        # Finished requests keep their pages, since publishing would wait for a burst in flight.
        self._finished: dict[Request, Hashable] = {}
        self._pool_is_full = False  # Admission is not tried again until a request leaves.
        self._decode_next = False  # A burst goes before the next chunk of a long prompt.

    def check_fits(self, prompt_length: int, max_new_tokens: int) -> None:
        """Raises ValueError for a request that could not run even alone."""
        cache, length = self._cache, prompt_length + max_new_tokens - 1
        asked = f"a prompt of {prompt_length:,} tokens and {max_new_tokens:,} new ones"
        if length > cache.max_seq_len:
            raise ValueError(f"{asked} exceed the maximum length of {cache.max_seq_len:,}")
        pages = min(ceil_div(length, cache.page_size), cache.max_pages_per_request)
        if pages > cache.num_pages:
            raise ValueError(f"{asked} need {pages:,} pages, and the pool has {cache.num_pages:,}")

    def add(self, request: Request) -> None:
        self.requests[request] = False
        self._waiting[request] = None

    def schedule(self, in_graph: bool) -> SchedulerOutput:
        """Takes every decoding request and chunks of prompts, and preempts until they fit."""
        self._publish_finished()
        self._admit()
        batch, budget = {}, self._config.prefill_tokens
        for request in self._running:
            if request.is_decoding:
                batch[request] = 1
            elif budget:
                batch[request] = min(request.num_uncomputed_tokens, budget)
                budget -= batch[request]
        pages = self._new_pages(batch)
        while not self.make_room(pages):
            youngest = next(reversed(self._running))
            pages -= self._new_pages({youngest: batch.pop(youngest, 0)})
            self._preempt(youngest)
            self._stats.preemptions += 1
            self._pool_is_full = True
        decoding = [request for request in batch if request.is_decoding]
        if len(decoding) < len(batch) and not (decoding and in_graph and self._decode_next):
            return SchedulerOutput(batch)
        self._decode_next = False
        return self._schedule_burst(decoding, in_graph)

    def schedule_ahead(self, last: SchedulerOutput) -> SchedulerOutput | None:
        """Schedules a burst behind `last`, whose tokens are not known yet, if its rows go on."""
        rows, live = last.num_scheduled_tokens, last.unfinished
        if not last.num_decode_steps or len(live) < len(self.requests):
            return None
        to_go = max(r.tokens_to_go for r in live) - last.num_decode_steps * last.max_query_len
        fits_smaller_graph = power_of_two(len(live)) < power_of_two(len(rows))
        if to_go <= 0 or fits_smaller_graph:
            return None
        query_len, page_size = self._query_len(live), self._cache.page_size
        steps = self._num_steps(to_go, query_len, in_graph=True)
        # We do not know where in a page a row will start, so it grows by whole pages.
        growth = ceil_div(steps * query_len, page_size) * page_size
        growing = {r: growth for r in live if r.tokens_to_go > last.num_decode_steps}
        if not self.make_room(self._new_pages(growing)):
            return None
        return SchedulerOutput(dict.fromkeys(rows, query_len), steps)

    def update_from_output(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput, ahead: SchedulerOutput | None
    ) -> list[Request]:
        """Gives the requests their tokens, and returns those that advanced or failed."""
        if scheduled.num_decode_steps:
            advanced = self._update_from_burst(scheduled, output, ahead)
        else:
            advanced = self._update_from_prefill(scheduled, output)
        for request in advanced:
            request.finish_if_due()
            if not request.done and request.num_computed_tokens == self._config.rope_switch:
                self._preempt(request)  # Its keys must be recomputed with the new frequencies.
        self._remove([request for request in advanced if request.done])
        return advanced

    def cancel(self, requests: list[Request]) -> None:
        unfinished = [request for request in requests if not request.done]
        for request in unfinished:
            request.finish_reason = "cancelled"
        self._remove(unfinished)

    def _remove(self, requests: list[Request]) -> None:
        """Removes finished requests, and caches their output as a prefix for a chat's next turn."""
        if not requests:
            return
        released = []
        for request in requests:
            if self._has_pages_to_publish(request):
                self._finished[request] = self._running.pop(request)
            elif request in self._running:
                del self._running[request]
                released.append(request)
            else:
                del self._waiting[request]
            del self.requests[request]
        self._release(released)
        self._pool_is_full = False
        # The device would go on decoding a cancelled request until it is released.
        if any(each.finish_reason == "cancelled" for each in requests) or not self._running:
            self._publish_finished()

    def make_room(self, pages: int) -> bool:
        """Evicts cached prefixes, if it must, until so many pages are free."""
        if self._cache.has_room(pages):
            return True
        self._publish_finished()
        return self._prefixes is not None and self._prefixes.evict(pages)

    def reset_prefix_cache(self) -> None:
        if self._prefixes is not None:
            self._publish_finished()
            self._prefixes.clear()

    def restart(self) -> None:
        """Puts every unfinished request back in the queue, from any state."""
        self._finished = {}
        self._cache.release_many(self._cache.request_ids)
        for request in list(self.requests):
            if request.logprobs:
                del request.logprobs[len(request.output) :]
            request.num_computed_tokens = 0
            request.finish_if_due()
            if request.done:
                del self.requests[request]
        self._waiting, self._running = OrderedDict.fromkeys(self.requests), {}
        self._pool_is_full = False

    # Admission and preemption

    def _admit(self) -> None:
        if not self._can_admit():
            return
        prefilling = {r: r.num_uncomputed_tokens for r in self._running if not r.is_decoding}
        tokens, pages = sum(prefilling.values()), sum(map(self._pages_to_prefill, prefilling))
        next_pages = set(map(self._next_page_key, prefilling))
        while self._can_admit() and tokens < self._config.prefill_tokens:
            request = next(iter(self._waiting))
            self._start(request)
            next_page = self._next_page_key(request)
            if next_page is not None and next_page in next_pages:
                self._preempt(request)  # It waits, to reuse the page that another is computing.
                return
            pages += self._pages_to_prefill(request)
            # Each of the others needs a spare page, or this request would soon be preempted.
            if not self.make_room(pages + len(self._running) - 1):
                self._preempt(request)
                self._pool_is_full = True
                return
            # The last token that is sampled is never fed to the model.
            stops = len(request.prompt) + request.max_new_tokens - 1, request.stop_tokens
            self._cache.stop_when(request.id, *stops, keep_pages=self._prefixes is not None)
            tokens += request.num_uncomputed_tokens
            next_pages.add(next_page)
            if not self.requests[request]:  # After a preemption it only finds its own pages.
                self.requests[request] = True
                self._stats.prefix_hit_tokens += request.num_computed_tokens

    def _can_admit(self) -> bool:
        has_slot = len(self._running) < self._cache.max_slots
        return bool(self._waiting) and has_slot and not (self._pool_is_full and self._running)

    def _start(self, request: Request) -> None:
        self._cache.acquire(request.id)
        del self._waiting[request]
        self._running[request] = space = self.model_id, request.namespace
        if self._prefixes is not None:
            request.num_computed_tokens = self._prefixes.reuse(request.id, request.tokens, space)

    def _preempt(self, request: Request) -> None:
        del self._running[request]
        self._release([request])
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)
        self._pool_is_full = False

    def _release(self, requests: list[Request]) -> None:
        self._cache.release_many(request.id for request in requests)
        for request in requests:
            request.num_computed_tokens = 0

    def _new_pages(self, new_tokens: dict[Request, int]) -> int:
        size = self._cache.page_size
        return sum(
            ceil_div(r.num_computed_tokens + count, size) - ceil_div(r.num_computed_tokens, size)
            for r, count in new_tokens.items()
        )

    def _pages_to_prefill(self, request: Request) -> int:
        """Where every layer has a window, a request gives up old pages as it takes new ones."""
        pages = self._new_pages({request: request.num_uncomputed_tokens})
        return min(pages, self._cache.max_pages_per_request)

    # Bursts of decode steps

    def _schedule_burst(self, requests: list[Request], in_graph: bool) -> SchedulerOutput:
        """The first step is sure to fit. A row that finds no page in a later one stalls."""
        query_len = self._query_len(requests)
        drafting = dict.fromkeys(requests, query_len)
        if query_len > 1 and not self.make_room(self._new_pages(drafting)):
            query_len = 1
        steps = self._num_steps(max(r.tokens_to_go for r in requests), query_len, in_graph)
        if (to_switch := (self._config.rope_switch or 0) - requests[0].num_computed_tokens) > 0:
            steps = min(steps, to_switch)
        if steps > 1:
            growth = {r: min(steps * query_len, r.tokens_to_go + query_len - 1) for r in requests}
            self.make_room(self._new_pages(growth))
        return SchedulerOutput(dict.fromkeys(requests, query_len), steps)

    def _query_len(self, requests: list[Request]) -> int:
        with_drafts = 1 + self._config.draft_tokens
        fits = max(r.num_computed_tokens for r in requests) + with_drafts <= self._cache.max_seq_len
        return with_drafts if fits and self._drafts.pays(requests) else 1

    def _num_steps(self, tokens_to_go: int, query_len: int, in_graph: bool) -> int:
        default = _DEFAULT_BURST_IN_A_GRAPH if in_graph and self._cache.device.type == "cuda" else 1
        return min(self._config.burst or default, ceil_div(tokens_to_go, query_len))

    # Outputs

    def _update_from_prefill(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> list[Request]:
        advanced, batch = [], scheduled.num_scheduled_tokens
        decoding = sum(request.is_decoding for request in batch)
        for row, (request, count) in enumerate(batch.items()):
            tokens, was_decoding = output.sampled_token_ids[row], request.is_decoding
            request.num_computed_tokens += count
            if not was_decoding:
                self._stats.prefill_tokens += count
                if tokens != [NOT_FINITE]:  # A NaN may have spread to the tokens before it.
                    self._publish(request)
            if request.num_uncomputed_tokens == 0:
                self._stats.generated_tokens += request.append_output(tokens, output.logprobs[row])
                advanced.append(request)
        # Between the chunks of a long prompt the others get a burst in their graph, unless more
        # requests would wait for that than gain by it.
        self._decode_next = len(advanced) == decoding and decoding >= len(self.requests) - decoding
        return advanced

    def _update_from_burst(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput, ahead: SchedulerOutput | None
    ) -> list[Request]:
        advanced = []
        for row, request in enumerate(scheduled.num_scheduled_tokens):
            tokens, accepted = output.sampled_token_ids[row], output.num_accepted_drafts[row]
            if tokens and not request.done:
                request.num_computed_tokens += len(tokens)
                self._stats.generated_tokens += request.append_output(tokens, output.logprobs[row])
                self._stats.accepted_draft_tokens += accepted
                self._drafts.learn(request, len(tokens), accepted, output.match_lengths[row])
                advanced.append(request)
        if scheduled.max_query_len > 1:
            # The cache assumes that every draft was accepted, and would wait to learn otherwise.
            queued = ahead.num_decode_steps * ahead.max_query_len if ahead else 0
            lengths = {r.id: r.num_computed_tokens + queued for r in scheduled.unfinished}
            self._cache.tighten_bounds(lengths)
        return advanced

    # Prefix caching

    def _next_page_key(self, request: Request) -> Hashable:
        """Identifies the page of its prompt that the request computes next, if it can be shared."""
        size = self._cache.page_size
        end = (request.num_computed_tokens // size + 1) * size
        if self._prefixes is None or end >= len(request.prompt):
            return None
        return request.namespace, *request.prompt[:end]

    def _has_pages_to_publish(self, request: Request) -> bool:
        """A request that failed has none, since a NaN may have spread to the tokens before it."""
        size = self._cache.page_size
        is_sound = request.is_decoding and not request.error
        has_new_page = request.num_computed_tokens // size > len(request.prompt) // size
        return self._prefixes is not None and is_sound and has_new_page

    def _publish(self, request: Request) -> None:
        if self._prefixes is not None:
            space = self._running.get(request) or self._finished[request]
            self._prefixes.publish(request.id, request.tokens[: request.num_computed_tokens], space)

    def _publish_finished(self) -> None:
        for request in self._finished:
            self._publish(request)
        finished, self._finished = self._finished, {}
        self._release(list(reversed(finished)))
