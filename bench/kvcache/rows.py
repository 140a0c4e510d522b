"""A batch as an engine with its own pool would hold it, and what attention must make of it."""

import itertools

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.compare import compare
from bench.kvcache.timing import RUNS, WARM_UPS, Repeated
from bench.rehearsal import sized
from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import FlashInferKvMetadata, LayerSpec, PagedAttention

HEADS, KV_HEADS, HEAD_DIM = sized((32, 8, 128), (6, 2, 64))
PAGE_SIZE, DTYPE = 16, torch.bfloat16
TOLERANCE = 0.02  # of a token's norm, since a long row's output is small


class Rows:
    """Random K and V on shuffled pages, and queries for each row's last `tokens_per_row`.

    That is one number, or one for each row.
    """

    def __init__(self, lengths, device, head_dim=HEAD_DIM, tokens_per_row=1, layers=1):
        torch.manual_seed(0)
        self.device, self.head_dim, self.tokens_per_row = device, head_dim, tokens_per_row
        self.lengths_cpu = np.array(lengths, np.int32)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        counts = ceil_div(self.lengths, PAGE_SIZE)
        used = torch.arange(int(counts.max()), device=device) < counts[:, None]
        pages = torch.randperm(int(counts.sum()), dtype=torch.int32, device=device)
        self.page_table = pages.new_zeros(used.shape).masked_scatter_(used, pages)
        self.metadata = FlashInferKvMetadata.from_page_table(
            self.page_table, self.lengths, PAGE_SIZE
        )
        self.starts = np.cumsum([0, *np.broadcast_to(tokens_per_row, len(lengths))]).tolist()
        self.qo_indptr = self.lengths.new_tensor(self.starts)
        self.q = self.noise(self.starts[-1], HEADS)
        self.pools = [tuple(self.noise(2, len(pages), PAGE_SIZE, KV_HEADS)) for _ in range(layers)]

    def noise(self, *shape):
        return torch.randn(*shape, self.head_dim, dtype=DTYPE, device=self.device)

    def slot_mapping(self, row, first=0):
        """Where the row's tokens lie in a flattened pool, from position `first` on."""
        positions = torch.arange(first, int(self.lengths_cpu[row]), device=self.device)
        return self.page_table[row, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def paged_attention(self, rows, tokens_per_row=1):
        spec, longest = LayerSpec(KV_HEADS, self.head_dim), int(self.lengths_cpu.max())
        attention = PagedAttention(spec, HEADS, PAGE_SIZE, rows, longest, DTYPE, self.device)
        attention.reserve(rows, tokens_per_row)
        return attention

    def checker(self):
        """A check that every side's output is the last layer's attention, as fp32 gives it."""
        expected = torch.cat([self._attend(row) for row in range(len(self.lengths))]).flatten(1)

        def is_right(out):
            errors = (out.flatten(1) - expected).norm(dim=1)
            return bool((errors <= TOLERANCE * expected.norm(dim=1)).all())

        return lambda results: all(map(is_right, results.values()))

    def _attend(self, row):
        queries, slots = self.q[self.starts[row] : self.starts[row + 1]], self.slot_mapping(row)
        k, v = (pool.flatten(0, 1)[slots] for pool in self.pools[-1])
        q, k, v = (x.float().transpose(0, 1) for x in (queries, k, v))
        causal = torch.ones(len(queries), len(slots), dtype=torch.bool, device=self.device)
        causal = causal.tril(len(slots) - len(queries))
        return scaled_dot_product_attention(q, k, v, causal, enable_gqa=True).transpose(0, 1)


def compare_attention(rows, attends, in_graph=True):
    """Each of `attends` takes q and one layer's pages. A run cycles through the layers."""
    cycles = sized(10, 1)

    def side(attend):
        layers = itertools.cycle(rows.pools)
        count = cycles * len(rows.pools)
        calls = Repeated(lambda: attend(rows.q, next(layers)), count, rows.device, in_graph)

        def run():
            if in_graph:
                calls.result.fill_(torch.nan)
            return calls.measure(), calls.result

        return run

    sides = {name: side(attend) for name, attend in attends.items()}
    return compare(sides, check=rows.checker(), runs=RUNS, warm_ups=WARM_UPS)
