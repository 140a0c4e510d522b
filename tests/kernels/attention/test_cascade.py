"""The plan against a plain model, and attention to the prefixes against fp64.

The interpreter sorts slowly, so there the requests are sorted in runs of 16.
"""

import contextlib
import itertools
import random

import pytest
import torch

from slotwise.kernels.attention.cascade import attend_to_prefixes, max_group, merge_prefixes
from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8
from slotwise.kernels.planning import cascade_plan
from slotwise.kernels.planning.cascade_plan import CascadePlan, array_sizes, write_cascade_plan
from slotwise.kvcache import FlashInferKvMetadata
from slotwise.kvcache.testing import dense_attention_and_lse
from tests.kernels.moe.test_fused_moe import COMPILED
from tests.kernels.paging.test_far_offsets import far_apart
from tests.kernels.programs import scheduled
from tests.kvcache.flashinfer_harness import assert_rows_close
from tests.kvcache.prefixes import lengths_of, page_lists

pytestmark = pytest.mark.compiled
compiled_only = pytest.mark.skipif(not COMPILED, reason="too slow or too large to interpret")


@pytest.fixture(autouse=True)
def _without_races(monkeypatch):
    torch.manual_seed(0)
    if not COMPILED:
        monkeypatch.setattr(cascade_plan, "SORTED", 16)
    with contextlib.nullcontext() if COMPILED else scheduled("shuffled"):
        yield


class Planned:
    """The plan's arrays start as rubbish, between guard bands."""

    def __init__(self, guards, device, lists, lengths, page_size, queries=None, **options):
        def ints(values):
            return guards.around(torch.tensor([*values], dtype=torch.int32, device=device))

        self.lists, self.lengths, self.page_size = lists, lengths, page_size
        self.queries = queries or [1] * len(lists)
        self.qo_indptr = ints(itertools.accumulate(self.queries, initial=0))
        self.csr = (
            ints(itertools.accumulate(map(len, lists), initial=0)),
            ints(itertools.chain(*lists, [0])),
            ints((length - 1) % page_size + 1 for length in lengths),
        )
        tokens = options.pop("num_tokens", sum(self.queries))
        options = {"tokens_per_request": 1, "max_group": 16, "budget": 8} | options
        arrays = (ints([12345] * size) for size in array_sizes(len(lists), options["budget"]))
        self.plan = plan = CascadePlan(*arrays, **options)
        write_cascade_plan(self.qo_indptr, self.csr, tokens, page_size, plan)
        self.prefixes = (plan.suffix_indptr - self.csr[0])[:-1].tolist()
        self.items = plan.items.view(-1, 5)[: int(plan.num_items)].tolist()

    def shareable(self, request):
        """Its whole pages before its first query."""
        pages = (self.lengths[request] - self.queries[request]) // self.page_size
        fits = 0 < self.queries[request] <= self.plan.tokens_per_request
        return self.lists[request][: pages if fits and pages * self.page_size >= 128 else 0]

    def check(self):
        """Each key of each request is read once: by one of its work items, or as its suffix."""
        plan, order = self.plan, self.plan.order.tolist()
        assert sorted(order) == list(range(len(order)))
        arrays = plan.suffix_indptr, self.csr[1], plan.suffix_last_page_len
        suffixes = FlashInferKvMetadata(*arrays, self.page_size).lengths().tolist()
        work = {}
        for position, size, first_key, keys, first_partial in self.items:
            assert 1 < size <= plan.max_group
            for partial, request in enumerate(order[position : position + size], first_partial):
                work[partial] = request, order[position], range(first_key, first_key + keys)
        assert len(work) == sum(item[1] for item in self.items)
        assert max(work, default=0) < plan.most_partials

        for request, prefix in enumerate(self.prefixes):
            assert prefix * self.page_size + suffixes[request] == self.lengths[request]
            _, _, size, _, first = plan.requests.view(-1, 5)[request].tolist()
            keys = []
            for nth in range(plan.num_partials[request]):
                owner, reader, chunk = work[first + nth * size]
                assert owner == request
                assert self.lists[reader][:prefix] == self.shareable(request)[:prefix]
                keys += chunk
            assert keys == list(range(prefix * self.page_size))
        return self

    def saved_pages(self):
        return sum(self.prefixes) - sum(item[3] for item in self.items) // self.page_size


@pytest.fixture
def planned(guards, device):
    def planned(paths, page_size=16, **options):
        lists = page_lists(paths, page_size)
        return Planned(guards, device, lists, lengths_of(paths), page_size, **options).check()

    return planned


def random_paths(chance, rows, page_size):
    """Paths down a random tree, some of them empty."""
    sizes, paths = {}, []
    for _ in range(rows):
        names = itertools.accumulate(chance.choices("aab", k=chance.randrange(5)))
        pages = ceil_div(chance.choice([1, 50, 200, 900]), page_size)
        shared = [(name, sizes.setdefault(name, pages * page_size)) for name in names]
        paths.append([*shared, (None, chance.randrange(4, 200))] if chance.random() < 0.9 else [])
    return paths


def common(*lists):
    columns = zip(*lists, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pages: len(set(pages)) == 1, columns))


def most_saved(lists, plan, page_size):
    """By cutting this order into groups."""
    best = [0]
    for end in range(1, len(lists) + 1):
        options = [best[-1]]
        for size in range(2, min(plan.max_group, end) + 1):
            prefix = common(*lists[end - size : end])
            if prefix * page_size >= max(128, 1024 / (size - 1)):
                options.append(best[end - size] + prefix * (size - 1))
        best.append(max(options))
    return best[-1]


@pytest.mark.parametrize("seed", range(40 if COMPILED else 3))
def test_random_trees_are_sorted_and_cut_where_most_is_saved(planned, seed):
    chance = random.Random(seed)
    rows, page_size = chance.randint(2, 150 if COMPILED else 16), chance.choice([1, 5, 16, 256])
    paths = random_paths(chance, rows, page_size)
    queries = [chance.choice([0, 1, 1, 1, 2, 3, 3, 4]) for _ in paths]
    sizes = {"max_group": chance.choice([2, 7, 32]), "budget": chance.choice([1, 8, 33])}
    found = planned(paths, page_size, queries=queries, tokens_per_request=3, **sizes)

    lists = [found.shareable(request) for request in found.plan.order.tolist()]
    in_common = [
        sum(itertools.starmap(common, itertools.pairwise(each))) for each in (lists, sorted(lists))
    ]
    assert in_common[0] == in_common[1]
    best = most_saved(lists, found.plan, page_size)
    assert found.saved_pages() == best * (best * page_size >= 128 * sizes["budget"])


def test_a_pair_does_not_break_up_a_large_group(planned):
    paths = [[("a", 4096), (row // 2, 512), (None, 9)] for row in range(8)]
    assert planned(paths).prefixes == [4096 // 16] * 8


def test_long_nested_prefixes_are_groups_of_their_own(planned):
    paths = [[("a", 512), (row % 2, 4096), (None, 9)] for row in range(8)]
    assert planned(paths).prefixes == [4608 // 16] * 8


def test_no_request_is_left_over_from_a_full_tile(planned):
    assert planned([[("a", 2048), (None, 9)]] * 5, max_group=4).prefixes == [128] * 5


def test_a_page_with_a_query_is_not_shared(planned):
    found = planned([[("a", 2048)]] * 3, queries=[17, 1, 16], tokens_per_request=17, max_group=3)
    assert found.prefixes == [126] * 3


@pytest.mark.parametrize(("budget", "prefix"), [(16, 64), (17, 0)])
def test_a_step_must_spare_each_work_item_a_chunk(planned, budget, prefix):
    found = planned([[("a", 1024), (None, 9)]] * 3 + [[]], budget=budget)
    assert found.prefixes == [prefix] * 3 + [0]
    assert torch.equal(found.plan.suffix_last_page_len, found.csr[2]) == (prefix == 0)


def test_requests_that_end_past_q_are_not_grouped(planned):
    assert planned([[("a", 2048), (None, 9)]] * 4, num_tokens=2).prefixes == [128, 128, 0, 0]


@pytest.mark.parametrize(
    ("odd", "grouped"), [([0], [0, 0, 0]), ([1], [1, 0, 1]), ([2], [0, 1, 0]), ([1, 2], [0, 0, 0])]
)
def test_equal_pages_need_not_follow_equal_pages(guards, device, odd, grouped):
    """The bisection never looks at page 1."""
    lists = [[*range(128), 200 + row] for row in range(3)]
    for row in odd:
        lists[row][1] = 300 + row
    found = Planned(guards, device, lists, [2050] * 3, 16).check()
    assert found.prefixes == [128 * each for each in grouped]


def test_pages_whose_ids_the_sort_confuses(guards, device):
    firsts = [7 + row % 3 * (2**21 - 1) for row in range(9)]
    lists = [[*range(first, first + 128), 2**31 - 1 - row] for row, first in enumerate(firsts)]
    found = Planned(guards, device, [[5], *lists], [3] + [2050] * 9, 16).check()
    assert found.saved_pages() == 3 * 2 * 128


def test_requests_that_fork_one_after_another(planned):
    """They are nested more deeply than the sort follows, but are in order already."""
    paths = [[*((n, 1024) for n in range(row + 1)), (None, 9)] for row in range(12)]
    assert planned(paths, 256, max_group=2).prefixes == [
        4 * (row // 2 * 2 + 1) for row in range(12)
    ]


def test_more_requests_than_are_sorted_together(planned):
    rows = 2 * cascade_plan.SORTED + 6
    found = planned([[(row % 2, 1024), (None, 9)] for row in range(rows)], 512)
    assert found.prefixes == [2] * rows


def attend(found, q, pools, soft_cap=None, k_scale=1.0, v_scale=1.0):
    """The kernels merge the prefixes into a reference's attention to the suffixes."""

    def reference(skipped):
        parts = []
        for request, queries in enumerate(q.split(found.queries)):
            pages, keys = found.lists[request], slice(skipped[request], found.lengths[request])
            k, v = (torch.cat([pool[page].double() for page in pages])[keys] for pool in pools)
            parts.append(dense_attention_and_lse(queries, k * k_scale, v * v_scale, *settings))
        return [torch.cat(each).contiguous() for each in zip(*parts, strict=True)]

    settings = 0.1, None, soft_cap
    out, lse = reference([prefix * found.page_size for prefix in found.prefixes])
    out, lse, arrays = out.to(q.dtype), lse.float(), (found.qo_indptr, *found.csr[:2])
    partials = attend_to_prefixes(q, *pools, *arrays, found.plan, 0.1 * k_scale, soft_cap)
    merge_prefixes(out, lse, partials, found.qo_indptr, found.plan, v_scale)
    expected, expected_lse = reference([0] * len(found.lists))
    assert_rows_close(out.flatten(0, 1), expected.flatten(0, 1))
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.002, rtol=1e-6)


@pytest.mark.parametrize(
    ("group_size", "k_dim", "v_dim", "page_size", "tokens", "options"),
    [
        (3, 64, 64, 16, 1, {}),
        (4, 128, 128, 5, 3, {"soft_cap": 2.0}),
        (1, 64, 64, 1, 2, {"k_scale": 0.5, "v_scale": 3.0}),
        pytest.param(8, 192, 128, 16, 1, {}, marks=compiled_only),
        pytest.param(2, 256, 256, 16, 4, {"soft_cap": 50.0, "k_scale": 2.0}, marks=compiled_only),
        pytest.param(8, 512, 512, 16, 1, {}, marks=compiled_only),
    ],
)
def test_attention(planned, guards, device, group_size, k_dim, v_dim, page_size, tokens, options):
    paths = [[("a", 1120), (None, 70)], [(None, 9)], [("a", 1120), (None, 5)]] * 2
    sizes = {"tokens_per_request": tokens, "max_group": max_group(k_dim, tokens * group_size)}
    found = planned(paths, page_size, queries=[tokens, 1, 1, 1, 1, tokens], **sizes)
    assert found.plan.num_partials.tolist() == [5, 0, 5] * 2

    dtype = torch.bfloat16 if COMPILED else torch.float16  # The interpreter has no bf16 product.
    q = 2 * torch.randn(sum(found.queries), 2 * group_size + 1, k_dim, device=device).to(dtype)
    shape = max(map(max, found.lists)) + 1, 2, page_size
    pools = (torch.randn(*shape, dim, device=device) for dim in (k_dim, v_dim))
    pools = [guards.around(pool.to(FP8 if "k_scale" in options else dtype)) for pool in pools]
    attend(found, guards.around(q)[:, 1:], [pool.transpose(1, 2) for pool in pools], **options)


def with_a_sink_key(q, k, v):
    """It leads by 18 nats and has no value, so the output is made of the smallest weights."""
    q[..., 0], k[..., 0], k[0, 0, :, 0], v[0, 0] = 18, 0, 10, 0


def with_huge_logits(q, k, v):
    q *= 1e9


def with_a_chunk_that_has_no_weight(q, k, v):
    q[..., 0], k[0, :256, :, 0] = 1, -torch.inf


@compiled_only
@pytest.mark.parametrize(
    ("change", "kv_dtype", "soft_cap"),
    [
        (with_a_sink_key, FP8, None),
        (with_a_sink_key, torch.bfloat16, 1e7),
        (with_huge_logits, torch.bfloat16, None),
        (with_a_chunk_that_has_no_weight, torch.bfloat16, None),
    ],
)
def test_extreme_logits(guards, device, change, kv_dtype, soft_cap):
    found = Planned(guards, device, [[0, 1], [0, 2]], [1030] * 2, 1024).check()
    assert found.prefixes == [1, 1]
    q, pools = torch.randn(2, 4, 64, device=device), torch.randn(2, 3, 1024, 1, 64, device=device)
    change(q, *pools)
    attend(found, q.bfloat16(), pools.to(kv_dtype), soft_cap)


@compiled_only
def test_offsets_past_32_bits(planned, device):
    found = planned([[("a", 1024), (None, 9)]] * 3, 512)
    assert all(found.prefixes)
    q, pool = (torch.randn(*shape, 64, device=device).half() for shape in [(3, 4), (5, 512, 1)])
    attend(found, far_apart(q), [far_apart(pool)] * 2)
