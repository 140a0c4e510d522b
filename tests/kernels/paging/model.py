"""The slot table in plain Python lists."""

import itertools
import random
from collections import Counter

import torch

from slotwise.kernels.paging.slot_table import EVERY_PAGE, SlotTable
from slotwise.kernels.paging.step import StepArrays, advance

POISON = 2**30


class Model:
    def __init__(self, lengths, page_size, spare_pages, max_seq_len=1 << 21, reach=EVERY_PAGE):
        self.lengths, self.page_size, self.max_seq_len = list(lengths), page_size, max_seq_len
        self.num_pages = sum(map(self.pages_for, lengths)) + spare_pages
        self.free = random.Random(0).sample(range(self.num_pages), self.num_pages)
        self.pages = [[self.free.pop() for _ in range(self.pages_for(n))] for n in lengths]
        self.finished, self.stalled = set(), set()
        self.reach, self.first = reach, [0] * len(lengths)

    def pages_for(self, length):
        return -(-length // self.page_size)

    def ref_counts(self):
        holders = Counter(
            itertools.chain(*(p[n:] for p, n in zip(self.pages, self.first, strict=True)))
        )
        return [holders[page] for page in range(self.num_pages)]

    def table(self, device, guards):
        sizes = len(self.lengths), self.num_pages, self.page_size, self.max_seq_len
        table = SlotTable.empty(*sizes, "cpu", self.reach)
        table.page_table.fill_(POISON)
        for slot, pages in enumerate(self.pages):
            table.page_table[slot, : len(pages)] = torch.tensor(pages)
        table.positions.copy_(torch.tensor(self.lengths))
        table.finished[list(self.finished)] = 1
        table.ref_counts.copy_(torch.tensor(self.ref_counts()))
        table.free_stack.fill_(POISON)[: len(self.free)] = torch.tensor(self.free)
        table.free_count.fill_(len(self.free))
        moved = (x.to(device) if isinstance(x, torch.Tensor) else x for x in table)
        return guards.around_all(SlotTable(*moved))

    def step(self, slots, counts):
        """Returns the outputs by name. `counts` are each row's new tokens."""
        out = {
            name: [] for name in ("indices", "last_page_len", "positions", "slot_mapping", "active")
        }
        out["indptr"], size, refused = [0], self.page_size, False
        for slot, count in zip(slots, counts, strict=True):
            start, pages = self.lengths[slot], self.pages[slot]
            running = slot >= 0 and slot not in self.finished
            need = self.pages_for(start + count) - len(pages)
            active = running and start + count <= self.max_seq_len
            if active and need and (refused or need > len(self.free)):
                active, refused = False, True
            if active:
                pages += [self.free.pop() for _ in range(need)]
                self.lengths[slot] += count
            elif running:
                self.stalled.add(slot)
            out["active"].append(active)
            length = start + count if active else 0
            out["indices"] += pages[self.first[slot] : self.pages_for(length)]
            out["indptr"].append(len(out["indices"]))
            out["last_page_len"].append(length % size or size)
            for at in range(start, start + count):
                out["positions"].append(at if active else 0)
                out["slot_mapping"].append(pages[at // size] * size + at % size if active else -1)
        return out

    def expire(self, slots):
        for slot in set(slots) - {-1}:
            old, (behind, alignment) = self.first[slot], self.reach
            seen = max(self.lengths[slot] // self.page_size - behind, 0)
            self.first[slot] = seen - seen % alignment
            counts = self.ref_counts()
            self.free += [p for p in self.pages[slot][old : self.first[slot]] if not counts[p]]

    def truncate(self, slot, length):
        dropped = self.pages[slot][max(self.pages_for(length), self.first[slot]) :]
        del self.pages[slot][self.pages_for(length) :]
        self.lengths[slot] = length
        counts = self.ref_counts()
        self.free += [page for page in dropped if not counts[page]]

    def assert_matches(self, table):
        assert table.positions.tolist() == self.lengths
        assert table.first_pages.tolist() == self.first
        assert table.ref_counts.tolist() == self.ref_counts()
        assert sorted(table.free_stack[: int(table.free_count)].tolist()) == sorted(self.free)
        assert set(table.finished.nonzero().flatten().tolist()) == self.finished
        assert set(table.stalled.nonzero().flatten().tolist()) == self.stalled
        for row, pages in zip(table.page_table.cpu(), self.pages, strict=True):
            assert row[: len(pages)].tolist() == pages


def take_step(torch_or_triton, model, table, guards, slots, counts, longest=1):
    """Step both, and demand the same outputs."""
    expected = model.step(slots, counts)
    inputs = (table.positions.new_tensor(x) for x in (slots, [0, *itertools.accumulate(counts)]))
    arrays = guards.around_all(StepArrays.empty(*inputs, sum(counts), len(expected["indices"])))
    advance.using(torch_or_triton)(table, arrays, table.free_count, longest)
    for name, values in expected.items():
        assert getattr(arrays, name).tolist() == values, name
    model.assert_matches(table)
    return arrays
