"""A cache beside a plain Python model of it, with one method for each operation."""

import pytest
import torch

from slotwise.kvcache import DecodeGraph, OutOfPages, OutOfSlots, PrefixIndex
from tests.kvcache.reference import assert_pages_accounted, make_cache


class Modelled:
    """Every token's K is its own value and its V the negative, so a misplaced one shows."""

    def __init__(self, device, kernels, page_size, num_pages=10, max_slots=4, max_seq_len=14):
        self.cache = make_cache(
            device, kernels, num_layers=1, num_kv_heads=1, head_dim=1, page_size=page_size,
            num_pages=num_pages, max_slots=max_slots, max_seq_len=max_seq_len,
        )  # fmt: skip
        self.prefixes = PrefixIndex(self.cache)
        self.tokens = {}
        self.published = []
        self.finished = set()
        self.count = 0

    def running(self):
        return [request for request in self.tokens if request not in self.finished]

    def fresh(self, count):
        self.count += count
        return list(range(self.count - count, self.count))

    def pages(self, length):
        return -(-length // self.cache.page_size)

    def free(self):
        """The truth, read without letting the host's ledger learn it."""
        return int(self.cache._table.free_count)

    def store(self, step, values):
        k = torch.tensor(values, dtype=torch.float32, device=self.cache.device).view(-1, 1, 1)
        self.cache._kernels.append(k, -k, step.places, *self.cache.layer_pages(0))

    def acquire(self, prompt=None):
        (request,) = self.fresh(1)
        if len(self.tokens) == self.cache.max_slots:
            with pytest.raises(OutOfSlots):
                self.cache.acquire(request)
            return
        self.cache.acquire(request)
        self.tokens[request] = prompt[: self.prefixes.reuse(request, prompt)] if prompt else []

    def release(self, request):
        self.cache.release(request)
        del self.tokens[request]
        self.finished.discard(request)

    def refusal(self, counts):
        before = [len(self.tokens[request]) for request in counts]
        after = [length + count for length, count in zip(before, counts.values(), strict=True)]
        if max(after, default=0) > self.cache.max_seq_len:
            return ValueError
        if sum(map(self.pages, after)) - sum(map(self.pages, before)) > self.free():
            return OutOfPages
        return None

    def step(self, counts):
        if error := self.refusal(counts):
            with pytest.raises(error):
                self.cache.step(counts)
            return
        step, new = self.cache.step(counts), {key: self.fresh(n) for key, n in counts.items()}
        self.store(step, [value for values in new.values() for value in values])
        for request, values in new.items():
            self.tokens[request] += values
        assert step.metadata.lengths().tolist() == [len(self.tokens[key]) for key in counts]

    def decode(self, fan, stall, accepted, stopping):
        """One decode step of every request, then a rollback and a retirement on the device."""
        rows, cache = list(self.tokens), self.cache
        error = self.refusal(dict.fromkeys(self.running(), fan))
        if error and not stall:
            with pytest.raises(error):
                cache.decode_step(fan)
            return
        eager = DecodeGraph(cache, lambda step: step, capture=False, tokens_per_row=fan)
        step = eager.replay() if stall else cache.decode_step(fan)
        values, active = self.fresh(len(rows) * fan), step.active.tolist()
        self.store(step, values)
        assert (active == [request not in self.finished for request in rows]) == (not error)
        if accepted is not None:
            step.rollback(torch.full((len(rows),), accepted, device=cache.device))
        for row, request in enumerate(rows):
            self.tokens[request] += values[row * fan :][:fan][:accepted] * active[row]
        if stopping in rows:
            cache.stop_when(stopping, tokens=[5])
            sampled = [5 if request == stopping else 6 for request in rows]
            step.retire(torch.tensor(sampled, device=cache.device))
            for row, request in enumerate(rows):
                at_limit = len(self.tokens[request]) == cache.max_seq_len
                if active[row] and (request == stopping or at_limit):
                    self.tokens[request] = []
                    self.finished.add(request)

    def fork(self, request):
        (child,) = self.fresh(1)
        if len(self.tokens) == self.cache.max_slots:
            error = OutOfSlots
        elif len(self.tokens[request]) % self.cache.page_size and not self.free():
            error = OutOfPages
        else:
            self.cache.fork(request, child)
            self.tokens[child] = list(self.tokens[request])
            return
        with pytest.raises(error):
            self.cache.fork(request, child)

    def truncate(self, request, length):
        last, remainder = divmod(length, self.cache.page_size)
        table = self.cache._table
        pages = table.page_table[
            self.cache._roster.slot_of(request), last : self.pages(len(self.tokens[request]))
        ]
        if remainder and not self.free() and table.ref_counts[pages].min() > 1:
            with pytest.raises(OutOfPages):
                self.cache.truncate(request, length)
        else:
            self.cache.truncate(request, length)
            del self.tokens[request][length:]

    def publish(self, request):
        self.prefixes.publish(request, self.tokens[request])
        self.published = [*self.published[-7:], [*self.tokens[request], -1]]

    def evict(self, pages):
        assert self.prefixes.evict(pages) == (self.free() >= pages)

    def check(self):
        handles = [entry.handle for entry in self.prefixes._entries.values()]
        assert_pages_accounted(self.cache, self.prefixes._page_of[handles].tolist())
        table = self.cache._table
        for request, values in self.tokens.items():
            slot = self.cache._roster.slot_of(request)
            assert int(table.positions[slot]) == len(values)
            assert bool(table.finished[slot]) == (request in self.finished)
            pages = table.page_table[slot, : self.pages(len(values))]
            k, v = (pool[pages].flatten()[: len(values)] for pool in self.cache.layer_pages(0))
            assert k.tolist() == (-v).tolist() == values

    def drain(self):
        for request in list(self.tokens):
            self.release(request)
        self.prefixes.clear()
        assert self.cache.free_pages == self.cache.num_pages
