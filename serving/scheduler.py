"""Who runs next: admission, chunked prefill, prefix sharing and preemption.

Requests are served in order of arrival. When pages run short the youngest gives up its own and is
recomputed later, so the oldest always advances.
"""

from collections import deque

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache, PrefixIndex
from slotwise.serving.request import Request
from slotwise.serving.stats import Stats

Plan = dict[Request, int]  # how many tokens each row of a step computes


class Scheduler:
    def __init__(
        self, cache: PagedKvCache, prefill_tokens: int, share_prefixes: bool, stats: Stats
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._cache = cache
        self._prefill_tokens = prefill_tokens
        self._prefixes = PrefixIndex(cache) if share_prefixes else None
        self._stats = stats
        self._weights: object = None
        self._pool_is_full = False  # spares us trying again until someone leaves

    def plan(self) -> Plan:
        """The next step, for which the pool has room: all who decode, and chunks of prompts."""
        self._admit()
        while True:
            plan, budget = {}, self._prefill_tokens
            for request in self.running:
                if request.is_decoding:
                    plan[request] = 1
                elif budget:
                    plan[request] = min(request.uncached, budget)
                    budget -= plan[request]
            if self.make_room(plan):
                return plan
            self.preempt(self.running[-1])
            self._stats.preemptions += 1
            self._pool_is_full = True

    def make_room(self, plan: Plan, spare_pages: int = 0) -> bool:
        """Evicts cached prefixes, if it must, until the plan fits."""
        size = self._cache.page_size
        pages = spare_pages + sum(
            ceil_div(request.cached + count, size) - ceil_div(request.cached, size)
            for request, count in plan.items()
        )
        if self._cache.has_room(pages):
            return True
        return self._prefixes is not None and self._prefixes.evict(pages)

    def publish(self, request: Request) -> None:
        if self._prefixes is not None:
            tokens = request.tokens[: request.cached]
            self._prefixes.publish(request.id, tokens, self._namespace(request))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self._cache.release(request.id)
        else:
            self.waiting.remove(request)
        request.cached = 0
        self._pool_is_full = False

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)

    def restart_all(self) -> None:
        """Drops what the running requests have cached. They lose time, and no token."""
        for request in self.running[::-1]:
            if request.done:
                self.remove(request)
            else:
                self.preempt(request)

    def use_weights(self, weights: object) -> None:
        """From now on, share only prefixes that these weights computed."""
        self.restart_all()
        self._weights = weights

    def clear_prefixes(self) -> None:
        if self._prefixes is not None:
            self._prefixes.clear()

    def _namespace(self, request: Request) -> tuple:
        return self._weights, request.namespace

    def _admit(self) -> None:
        prefilling = {r: r.uncached for r in self.running if not r.is_decoding}
        while (
            self.waiting
            and not (self._pool_is_full and self.running)
            and len(self.running) < self._cache.max_slots
            and sum(prefilling.values()) < self._prefill_tokens
        ):
            request = self.waiting[0]
            if any(self._is_about_to_share(other, request) for other in prefilling):
                return
            self._cache.acquire(request.id)
            self.running.append(self.waiting.popleft())
            if self._prefixes is not None:
                namespace = self._namespace(request)
                request.cached = self._prefixes.reuse(request.id, request.tokens, namespace)
            prefilling[request] = request.uncached
            # A page in hand for each of the others, or this one would soon be preempted.
            if not self.make_room(prefilling, spare_pages=len(self.running) - 1):
                self.preempt(request)
                self._pool_is_full = True
                return
            self._cache.stop_when(
                request.id, length=request.final_length, tokens=tuple(request.stop_tokens)
            )
            self._stats.prefix_hit_tokens += request.cached

    def _is_about_to_share(self, computing: Request, request: Request) -> bool:
        """Whether the next page of `computing` would serve `request`, which had better wait."""
        if self._prefixes is None or computing.namespace != request.namespace:
            return False
        size = self._cache.page_size
        end = (computing.cached // size + 1) * size
        return end < len(request.prompt) and computing.prompt[:end] == request.prompt[:end]
