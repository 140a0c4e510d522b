"""A cache beside a plain Python model of it, with one method for each operation."""

from collections import Counter

import pytest
import torch

from slotwise.kernels.paging.append import append
from slotwise.kvcache import DecodeGraph, LayerSpec, OutOfPages, OutOfSlots, PrefixIndex
from tests.kvcache.reference import assert_pages_accounted, make_cache

REACHES = [
    [{}],
    [{"window": 3}, {}],
    [{"window": 2}],
    [{"chunk": 4}, {"window": 5}],
    [{}, {"chunk": 3}, {"window": 1}],
]


def first_key(spec, position):
    """That the query at `position` sees."""
    if spec.chunk:
        return position - position % spec.chunk
    return max(position - spec.window + 1, 0) if spec.window else 0


class Modelled:
    """Every token's K is its own value and its V the negative, so a misplaced one shows."""

    def __init__(
        self, device, kernels, page_size, num_pages=10, max_slots=4, max_seq_len=14,
        reaches=({},), max_step_tokens=None,
    ):  # fmt: skip
        self.cache = make_cache(
            device, kernels, [LayerSpec(1, 1, **reach) for reach in reaches], page_size=page_size,
            num_pages=num_pages, max_slots=max_slots, max_seq_len=max_seq_len,
            max_step_tokens=max_step_tokens,
        )  # fmt: skip
        self.prefixes = PrefixIndex(self.cache)
        self.tokens = {}
        self.published = []
        self.finished = set()
        self.count = 0

    @property
    def tables(self):
        self.cache.allocator.recover_if_dirty()
        return self.cache.allocator.tables

    def running(self):
        return [request for request in self.tokens if request not in self.finished]

    def fresh(self, count):
        self.count += count
        return list(range(self.count - count, self.count))

    def pages(self, length):
        return -(-length // self.cache.page_size)

    def held(self, table, request):
        """The request's pages by their index in its row. Reading them teaches the host nothing."""
        slot = self.cache.allocator.slots[request]
        indices = range(int(table.first_pages[slot]), self.pages(len(self.tokens[request])))
        return {index: int(table.page_table[slot, index]) for index in indices}

    def room(self, table, rows=()):
        """The free pages, once a step's rows have given up what is out of their reach."""
        given_up = Counter(
            page
            for request in rows
            for index, page in self.held(table, request).items()
            if index < table.reach.first_page(len(self.tokens[request]), table.page_size)
        )
        freed = [page for page, count in given_up.items() if table.ref_counts[page] == count]
        return int(table.free_count) + len(freed)

    def store(self, step, values):
        k = torch.tensor(values, dtype=torch.float32, device=self.cache.device).view(-1, 1, 1)
        for layer in range(len(self.cache.layers)):
            _, slot_mapping = step.for_layer(layer)
            append.using(self.cache.kernels)(k, -k, slot_mapping, *self.cache.layer_pages(layer))

    def assert_lists(self, step, entries):
        """Each entry is a row's tokens and its first query's position. It must list their keys."""
        for layer, spec in enumerate(self.cache.layers):
            metadata, _ = step.for_layer(layer)
            indptr, indices, _ = metadata.arrays
            lengths, (keys, _) = metadata.lengths().tolist(), self.cache.layer_pages(layer)
            for entry, (tokens, start) in enumerate(entries):
                listed = keys[indices[indptr[entry] : indptr[entry + 1]]].flatten()
                skipped = len(tokens) - lengths[entry]
                assert listed[: lengths[entry]].tolist() == tokens[skipped:]
                assert skipped <= first_key(spec, start)
                assert skipped % (spec.chunk or 1) == 0
        for batch in step._batches:
            lengths = batch.csr.lengths().cpu().numpy()
            assert (
                lengths == batch.lengths_cpu if batch.exact else lengths <= batch.lengths_cpu
            ).all()

    def acquire(self, prompt=None):
        (request,) = self.fresh(1)
        if len(self.tokens) == self.cache.max_slots:
            with pytest.raises(OutOfSlots):
                self.cache.acquire(request)
            return
        self.cache.acquire(request)
        self.tokens[request] = prompt[: self.prefixes.reuse(request, prompt)] if prompt else []

    def release(self, *requests):
        self.cache.release_many(requests)
        for request in requests:
            del self.tokens[request]
            self.finished.discard(request)

    def refusal(self, counts):
        before = [len(self.tokens[request]) for request in counts]
        after = [length + count for length, count in zip(before, counts.values(), strict=True)]
        if max(after, default=0) > self.cache.max_seq_len:
            return ValueError
        wanted = sum(map(self.pages, after)) - sum(map(self.pages, before))
        return OutOfPages if any(wanted > self.room(t, counts) for t in self.tables) else None

    def step(self, counts):
        if error := self.refusal(counts):
            with pytest.raises(error):
                self.cache.step(counts)
            return
        step, new = self.cache.step(counts), {key: self.fresh(n) for key, n in counts.items()}
        self.store(step, [value for values in new.values() for value in values])
        self.assert_lists(step, [(self.tokens[r] + new[r], len(self.tokens[r])) for r in counts])
        for request, values in new.items():
            self.tokens[request] += values

    def decode(self, drafts, stall, accepted, stopping, keep_pages=False):
        """One decode step of every request, then a rollback and a retirement on the device."""
        rows, cache = list(self.tokens), self.cache
        error = self.refusal({request: drafts * (request not in self.finished) for request in rows})
        if error and not stall:
            with pytest.raises(error):
                cache.decode_step(drafts)
            return
        eager = DecodeGraph(cache, lambda step: step, capture=False, tokens_per_row=drafts)
        step = eager.replay() if stall else cache.decode_step(drafts)
        new, active = [self.fresh(drafts) for _ in rows], step.active.tolist()
        self.store(step, [value for values in new for value in values])
        assert (active == [request not in self.finished for request in rows]) == (not error)
        entries = [
            ((self.tokens[request] + values[:count]) * is_active, len(self.tokens[request]))
            for request, values, is_active in zip(rows, new, active, strict=True)
            for count in range(1, drafts + 1)
        ]
        self.assert_lists(step, entries)
        if accepted is not None:
            step.rollback(torch.full((len(rows),), accepted, device=cache.device))
        for request, values, is_active in zip(rows, new, active, strict=True):
            self.tokens[request] += values[:accepted] * is_active
        if stopping in rows:
            self.retire(step, stopping, keep_pages)

    def retire(self, step, stopping, keep_pages):
        rows, cache = list(self.tokens), self.cache
        for request in self.running():
            cache.stop_when(request, tokens=[5], keep_pages=keep_pages)
        step.retire(torch.tensor([5 if r == stopping else 6 for r in rows], device=cache.device))
        for request, is_active in zip(rows, step.active.tolist(), strict=True):
            if is_active and (
                request == stopping or len(self.tokens[request]) == cache.max_seq_len
            ):
                self.tokens[request] *= keep_pages
                self.finished.add(request)

    def tighten(self, slack):
        self.cache.tighten_bounds({r: len(values) + slack for r, values in self.tokens.items()})

    def fork(self, request):
        (child,) = self.fresh(1)
        is_full = not all(map(self.room, self.tables))
        if len(self.tokens) == self.cache.max_slots:
            error = OutOfSlots
        elif len(self.tokens[request]) % self.cache.page_size and is_full:
            error = OutOfPages
        else:
            self.cache.fork(request, child)
            self.tokens[child] = list(self.tokens[request])
            return
        with pytest.raises(error):
            self.cache.fork(request, child)

    def truncate(self, request, length):
        last, remainder = divmod(length, self.cache.page_size)
        errors = set()
        for table in self.tables:
            held = self.held(table, request)
            first = min(held, default=self.pages(len(self.tokens[request])))
            all_shared = all(table.ref_counts[page] > 1 for at, page in held.items() if at >= last)
            if length and first > table.reach.first_page(length, table.page_size):
                errors.add(ValueError)
            elif remainder and all_shared and not self.room(table):
                errors.add(OutOfPages)
        if errors:
            with pytest.raises(tuple(errors)):
                self.cache.truncate(request, length)
        else:
            self.cache.truncate(request, length)
            del self.tokens[request][length:]

    def publishable(self):
        return [request for request, values in self.tokens.items() if values]

    def publish(self, request):
        self.prefixes.publish(request, self.tokens[request])
        self.published = [*self.published[-7:], [*self.tokens[request], -1]]

    def evict(self, pages):
        a_step = min(pages, self.cache.pool.groups.step_pages)

        def is_enough(leader, *others):
            return leader >= pages and all(free >= a_step for free in others)

        possible = is_enough(*(table.num_pages - len(self.in_use(table)) for table in self.tables))
        assert self.prefixes.evict(pages) == possible == is_enough(*map(self.room, self.tables))

    def in_use(self, table):
        return {page for request in self.tokens for page in self.held(table, request).values()}

    def index_counts(self):
        """What the index keeps up as it goes, and works out afresh when its pages are counted."""
        tree, groups = self.prefixes._tree, self.prefixes._groups
        queues = [(list(held._lru), dict(held._pin_counts)) for held in groups]
        own_counts = [held._own_counts.tolist() for held in groups]
        return dict(tree._keys), dict(tree._num_children), queues, own_counts

    def check(self):
        self.cache.allocator.recover_if_dirty()
        kept_up = self.index_counts()
        assert_pages_accounted(self.cache)
        assert kept_up == self.index_counts()
        for request, values in self.tokens.items():
            slot = self.cache.allocator.slots[request]
            assert int(self.tables[0].positions[slot]) == len(values)
            assert bool(self.tables[0].finished[slot]) == (request in self.finished)
            for layer, spec in enumerate(self.cache.layers):
                held = self.held(self.tables[self.cache.pool.groups.group_of[layer]], request)
                skipped = min(held, default=len(values)) * self.cache.page_size
                assert min(skipped, len(values)) <= first_key(spec, len(values))
                kept, pages = values[skipped:], list(held.values())
                k, v = (
                    pool[pages].flatten()[: len(kept)] for pool in self.cache.layer_pages(layer)
                )
                assert k.tolist() == (-v).tolist() == kept

    def drain(self):
        for request in list(self.tokens):
            self.release(request)
        self.prefixes.clear()
        assert [self.room(table) for table in self.tables] == [t.num_pages for t in self.tables]
        assert (self.cache.free_pages, self.prefixes._tree._nodes) == (self.cache.num_pages, {})
