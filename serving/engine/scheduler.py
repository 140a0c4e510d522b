"""Who runs next: admission, chunked prefill, prefix sharing and preemption.

Requests are served in order of arrival. When pages run short the youngest gives up its own and is
recomputed later, so the oldest always advances.
"""

from collections import OrderedDict
from collections.abc import Hashable

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache, PrefixIndex
from slotwise.kvcache.cache import parts_of
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.stats import Stats

ScheduledBatch = dict[Request, int]  # how many tokens each row of a step computes


class Scheduler:
    """`requests` and their tokens are the truth. `restart` rebuilds all else from them."""

    def __init__(
        self,
        cache: PagedKvCache,
        prefill_tokens: int,
        share_prefixes: bool,
        stats: Stats,
    ) -> None:
        # These three are ordered sets, oldest first.
        self.requests: dict[Request, bool] = {}  # and whether each has ever been admitted
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._running: dict[Request, Hashable] = {}  # and the namespace that each started in
        # Done, and holding pages to be indexed. That waits for the device, which may be ahead.
        self._answered: dict[Request, Hashable] = {}
        self.shares_prefixes = share_prefixes
        self.model_name: Hashable = None  # Only prefixes that this model computed are shared.
        self._cache = cache
        groups = parts_of(cache)[1].groups
        self._most_pages_a_request = groups.most_pages(groups.reaches[0], slots=1)
        self._prefill_tokens = prefill_tokens
        self._prefixes = PrefixIndex(cache) if share_prefixes else None
        self._stats = stats
        self._pool_is_full = False  # spares us trying again until someone leaves

    def add(self, request: Request) -> None:
        self.requests[request] = False
        self._waiting[request] = None

    def remove(self, requests: list[Request]) -> None:
        """What they generated is indexed, for a chat's next turn."""
        if not requests:
            return
        released = []
        for request in requests:
            if self._has_pages_to_add(request):
                self._answered[request] = self._running.pop(request)
            elif request in self._running:
                del self._running[request]
                released.append(request)
            else:
                del self._waiting[request]
            del self.requests[request]
        self._release(released)
        self._pool_is_full = False
        # The device would go on with a cancelled request.
        if any(each.finish_reason == "cancelled" for each in requests) or not self._running:
            self._index_answers()

    def preempt(self, request: Request) -> None:
        del self._running[request]
        self._release([request])
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)
        self._pool_is_full = False

    def restart(self) -> None:
        """Drops what the requests have cached, from any state. They lose time, and no token."""
        self._answered = {}
        self._cache.release_many(self._cache.request_ids)
        for request in list(self.requests):
            request.cached = 0
            request.finish_if_due()
            if request.done:
                del self.requests[request]
        self._waiting, self._running = OrderedDict.fromkeys(self.requests), {}
        self._pool_is_full = False

    def schedule(self) -> ScheduledBatch:
        """The next step, for which the pool has room: all who decode, and chunks of prompts."""
        self._index_answers()
        self._admit()
        batch, budget = {}, self._prefill_tokens
        for request in self._running:
            if request.is_decoding:
                batch[request] = 1
            elif budget:
                batch[request] = min(request.uncached, budget)
                budget -= batch[request]
        pages = self.new_pages(batch)
        while not self.make_room(pages):
            youngest = next(reversed(self._running))
            pages -= self.new_pages({youngest: batch.pop(youngest, 0)})
            self.preempt(youngest)
            self._stats.preemptions += 1
            self._pool_is_full = True
        return batch

    def new_pages(self, batch: ScheduledBatch) -> int:
        size = self._cache.page_size
        return sum(
            ceil_div(request.cached + count, size) - ceil_div(request.cached, size)
            for request, count in batch.items()
        )

    def at_once(self, pages: int) -> int:
        """How many of a request's pages it needs at once: all, unless every layer gives some up."""
        return min(pages, self._most_pages_a_request)

    def make_room(self, pages: int) -> bool:
        """Evicts cached prefixes, if it must, until so many pages are free."""
        if self._cache.has_room(pages):
            return True
        self._index_answers()
        return self._prefixes is not None and self._prefixes.evict(pages)

    def publish(self, request: Request) -> None:
        if self._prefixes is not None:
            namespace = self._running.get(request) or self._answered[request]
            self._prefixes.publish(request.id, request.tokens[: request.cached], namespace)

    def clear_prefixes(self) -> None:
        if self._prefixes is not None:
            self._release_answered()
            self._prefixes.clear()

    def _has_pages_to_add(self, request: Request) -> bool:
        """Only if its last logits were finite: a NaN may have spread to the tokens before it."""
        size = self._cache.page_size
        is_sound = request.is_decoding and not request.error
        has_new_page = request.cached // size > len(request.prompt) // size
        return self._prefixes is not None and is_sound and has_new_page

    def _index_answers(self) -> None:
        for request in self._answered:
            self.publish(request)
        self._release_answered()

    def _release_answered(self) -> None:
        answered, self._answered = self._answered, {}
        self._release(list(reversed(answered)))

    def _release(self, requests: list[Request]) -> None:
        self._cache.release_many(request.id for request in requests)
        for request in requests:
            request.cached = 0

    def _admit(self) -> None:
        if not self._has_candidate():
            return
        prefilling = {r: r.uncached for r in self._running if not r.is_decoding}
        tokens, pages = sum(prefilling.values()), sum(map(self._pages_to_prefill, prefilling))
        next_pages = set(map(self._next_page, prefilling))
        while self._has_candidate() and tokens < self._prefill_tokens:
            request = self._start(next(iter(self._waiting)))
            next_page = self._next_page(request)
            if next_page is not None and next_page in next_pages:
                self.preempt(request)  # it had better wait, and share what another computes
                return
            pages += self._pages_to_prefill(request)
            # A page in hand for each of the others, or this one would soon be preempted.
            if not self.make_room(pages + len(self._running) - 1):
                self.preempt(request)
                self._pool_is_full = True
                return
            stops = request.final_length, request.stop_tokens
            self._cache.stop_when(request.id, *stops, keep_pages=self._prefixes is not None)
            tokens += request.uncached
            next_pages.add(next_page)
            if not self.requests[request]:  # later it would only find what it left behind
                self.requests[request] = True
                self._stats.prefix_hit_tokens += request.cached

    def _pages_to_prefill(self, request: Request) -> int:
        return self.at_once(self.new_pages({request: request.uncached}))

    def _has_candidate(self) -> bool:
        has_slot = len(self._running) < self._cache.max_slots
        return bool(self._waiting) and has_slot and not (self._pool_is_full and self._running)

    def _start(self, request: Request) -> Request:
        self._cache.acquire(request.id)
        del self._waiting[request]
        self._running[request] = namespace = self.model_name, request.namespace
        if self._prefixes is not None:
            request.cached = self._prefixes.reuse(request.id, request.tokens, namespace)
        return request

    def _next_page(self, request: Request) -> Hashable:
        """Names the page of its prompt that the request computes next, if it could be shared."""
        size = self._cache.page_size
        end = (request.cached // size + 1) * size
        if self._prefixes is None or end >= len(request.prompt):
            return None
        return request.namespace, *request.prompt[:end]
