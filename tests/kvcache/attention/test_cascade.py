"""`cascade=True`, beside FA2. A step was grouped if its bits differ from `cascade=False`'s."""

import itertools

import pytest
import torch

from slotwise.kvcache import DecodeGraph, LayerSpec, PagedAttention
from slotwise.kvcache.attention import backend, cascade, selector, self_test
from slotwise.kvcache.attention.spec import PlanParams
from tests.kvcache.attention.test_fall_backs import decode_twice
from tests.kvcache.flashinfer_harness import FP8, Layers, capture_own_graph, flashinfer_cache, load
from tests.kvcache.own_engine import LATENT, Engine, run_mixed_batch

# Each row's length, and the earlier row whose first so many tokens it shares.
GROUPS = [(1400, None, 0), (90, None, 0), (0, None, 0), (1290, 0, 1280), (1500, 0, 1280)]
NESTED = [(1500, None, 0), (1400, 0, 1280), (1450, 0, 256), (1300, 2, 1280), (300, 0, 256)]
UNSHARED = [(1400, None, 0), (5, None, 0), (1300, None, 0), (0, None, 0), (700, None, 0)]
TOO_LITTLE = [(1400, None, 0), (1400, 0, 256), *UNSHARED[2:]]
LONGEST = 1536


@pytest.fixture(autouse=True)
def _small_gpu(monkeypatch):
    """So that short prefixes are worth sharing, on any card."""
    monkeypatch.setattr(backend, "count_multiprocessors", lambda _: 8)


class Pair:
    """An engine that cascades, and one that does not, on the same pool."""

    def __init__(self, device, page_size=16, **options):
        sizes = device, [0] * len(GROUPS), -(-LONGEST // page_size), page_size
        self.plain = Engine(*sizes, **options).attention
        self.engine = Engine(*sizes, cascade=True, **options)

    def arrange(self, rows):
        engine = self.engine
        engine.arrange([length for length, _, _ in rows])
        for row, (_, source, tokens) in enumerate(rows):
            for table in (engine.page_table, engine.own_pages) if tokens else ():
                shared = slice(tokens // engine.page_size)
                table[row, shared] = table[source, shared]

    def step(self, inputs, **plan):
        engine = self.engine
        engine.attention.plan(engine.page_table, engine.lengths, **plan)
        return engine.layer(*inputs, return_lse=True)

    def grouped(self, result, inputs, counts, **plan):
        """Checks the result, and tells whether it differs from the plain engine's."""
        engine = self.engine
        engine.check(result, inputs, counts)
        self.plain.plan(engine.page_table, engine.lengths, **plan)
        options = {"sinks": engine.sinks, "return_lse": True} | engine.scales
        return not all(map(torch.equal, result, self.plain.run(inputs[0], engine.pages, **options)))


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"sinks": True, "layout": "HND"},
        {"kv_dtype": FP8, "page_size": 1},
        {"page_size": 5, "heads": 2},
        {"page_size": 256, "heads": 16, "causal": False},
        pytest.param({"soft_cap": 2.0, "dtype": torch.float16}, marks=pytest.mark.rare),
    ],
    ids=str,
)
def test_kinds_of_layer(device, options, tokens):
    pair, plan = Pair(device, **options), {"tokens_per_row": tokens}
    inputs = pair.engine.inputs(len(GROUPS) * tokens)
    for rows, is_grouped in (GROUPS, True), (UNSHARED, False):
        pair.arrange(rows)
        assert pair.grouped(pair.step(inputs, **plan), inputs, tokens, **plan) == is_grouped
    assert pair.engine.attention.backends == ["flashinfer-cascade"]


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(
    "options", [{"window": 1450}, {"chunk": 2048}, LATENT, {"decode": "each"}, {"kernels": "torch"}]
)
def test_what_runs_as_before(device, options):
    pair = Pair(device, **options)
    pair.arrange(GROUPS)
    inputs = pair.engine.inputs(len(GROUPS))
    assert not pair.grouped(pair.step(inputs), inputs, 1)
    assert pair.engine.attention.backends == pair.plain.backends


@pytest.mark.cpu
def test_torch_attention_accepts_the_option(device):
    pair = Pair(device)
    pair.arrange(GROUPS)
    inputs = pair.engine.inputs(len(GROUPS))
    assert not pair.grouped(pair.step(inputs), inputs, 1)
    assert pair.engine.attention.backends == ["torch"]


def test_the_option_is_true_or_false(device):
    with pytest.raises(TypeError, match="cascade"):
        PagedAttention(LayerSpec(2, 64), 6, device=device, cascade="no")


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("multiprocessors", [8, 2])
@pytest.mark.parametrize("counts", [[1, 1, 1, 1, 40], [1, 70, 0, 1, 1]])
@pytest.mark.parametrize("on_host", [True, False])
def test_the_decoding_rows_of_a_mixed_batch(device, monkeypatch, on_host, counts, multiprocessors):
    monkeypatch.setattr(backend, "count_multiprocessors", lambda _: multiprocessors)
    pair, starts = Pair(device), torch.tensor([0, *itertools.accumulate(counts)])
    pair.arrange(GROUPS)
    inputs, plan = pair.engine.inputs(sum(counts) + 2), {"qo_indptr_cpu": starts}
    if not on_host:
        plan = {"qo_indptr": starts.to(device), "max_query_len": max(counts)}
    assert pair.grouped(pair.step(inputs, **plan), inputs, counts, **plan)


@pytest.mark.cuda
@pytest.mark.usefixtures("flashinfer")
class TestReplays:
    @pytest.mark.parametrize(("tokens", "multiprocessors"), [(1, 8), (3, 8), (1, 2)])
    def test_groups_form_and_break(self, device, monkeypatch, tokens, multiprocessors):
        """Five rows fill the smaller GPU, where FA2 has no schedule to follow the suffixes."""
        monkeypatch.setattr(backend, "count_multiprocessors", lambda _: multiprocessors)
        pair, plan = Pair(device), {"tokens_per_row": tokens}
        inputs = pair.engine.inputs(len(GROUPS) * tokens)
        pair.engine.attention.reserve(len(GROUPS), tokens)
        replay, result = capture_own_graph(device, lambda: pair.step(inputs, **plan))
        for rows in GROUPS, UNSHARED, NESTED, TOO_LITTLE, GROUPS:
            pair.arrange(rows)
            replay()
            assert pair.grouped(result, inputs, tokens, **plan) == (rows in (GROUPS, NESTED))

    def test_ragged_verification(self, device):
        """It is reserved with more drafts than could be grouped, and one row has too many."""
        pair, qo_indptr = Pair(device), torch.zeros(6, dtype=torch.int32, device=device)
        inputs, plan = pair.engine.inputs(20), {"qo_indptr": qo_indptr, "max_query_len": 4}
        pair.engine.attention.reserve(len(GROUPS), 40)
        replay, result = capture_own_graph(device, lambda: pair.step(inputs, **plan))
        for rows, counts, is_grouped in (
            (GROUPS, [4, 1, 2, 1, 3], True),
            (GROUPS, [2, 0, 0, 7, 4], True),
            (GROUPS, [0, 4, 0, 7, 4], False),
            (NESTED, [1, 2, 3, 4, 1], True),
        ):
            pair.arrange(rows)
            qo_indptr[1:] = torch.tensor(counts).cumsum(0)
            replay()
            assert pair.grouped(result, inputs, counts, **plan) == is_grouped

    def test_forks_of_a_cache(self, device, monkeypatch):
        merge, plans = cascade.merge_prefixes, []
        monkeypatch.setattr(cascade, "merge_prefixes", lambda *a: (merge(*a), plans.append(a[4])))
        cache = flashinfer_cache(device, cascade=True)
        graph = DecodeGraph(cache, layers := Layers(cache, [{}, {"window": 1024}]))
        load(cache, {1: 1300, 2: 40})
        cache.fork(1, 3)
        cache.fork(1, 4)
        layers.check(graph.replay(), [1, 2, 3, 4])
        assert plans[-1].num_partials.bool().tolist() == [True, False, True, True]
        cache.set_decoding([1, 2, 3, 4])
        cache.release(1)
        cache.truncate(3, 100)
        layers.check(graph.replay(), [None, 2, 3, 4])
        assert not plans[-1].num_partials.any()
        assert cache.attention_backends == ["flashinfer-cascade", "flashinfer-device"]

    def test_two_more_launches_a_step_and_a_layer_and_no_traffic(self, device, strict_cuda):
        counts = {}
        for option in False, True:
            engine = Engine(device, [1300] * 3, width=96, cascade=option)
            engine.page_table[:, :80] = engine.own_pages[0, :80]
            q, _, _ = engine.inputs(3)
            engine.attention.reserve(3)
            with strict_cuda.counting() as step:
                engine.attention.plan(engine.page_table, engine.lengths)
            with strict_cuda.counting() as layer:
                engine.attention.run(q, engine.pages)
            assert (step.keys(), layer.keys()) == ({"launches"}, {"launches", "allocations"})
            counts[option] = step["launches"], layer["launches"]
        assert counts[True] == tuple(count + 2 for count in counts[False])


@pytest.mark.usefixtures("flashinfer")
def test_no_self_test_is_left_for_the_first_prompt(device, monkeypatch):
    engine = Engine(device, [40, 9, 30], cascade=True)
    engine.attention.reserve(3)
    monkeypatch.setattr(selector, "failure", None)
    run_mixed_batch(engine, [1, 9, 30])
    assert engine.attention.backends == ["flashinfer-cascade", "flashinfer-prefill"]


def skip_the_merge(_, *arguments):
    pass


def merge_one_chunk(merge, out, lse, partials, qo_indptr, plan, v_scale):
    plan.num_partials.clamp_(max=1)
    merge(out, lse, partials, qo_indptr, plan, v_scale)


def merge_first_tokens(merge, out, lse, partials, qo_indptr, plan, v_scale):
    merge(out, lse, partials, qo_indptr, plan._replace(tokens_per_request=1), v_scale)


def fail_to_launch(*_):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(
    "fault", [skip_the_merge, merge_one_chunk, merge_first_tokens, fail_to_launch]
)
def test_a_fault_falls_back_to_plain_decoding(device, monkeypatch, fault):
    merge = cascade.merge_prefixes
    monkeypatch.setattr(cascade, "merge_prefixes", lambda *arguments: fault(merge, *arguments))
    reason = "RuntimeError: out of" if fault is fail_to_launch else "it differs"
    warning = rf"decoding with flashinfer-device, not flashinfer-cascade \({reason}"
    decode_twice(flashinfer_cache(device, cascade=True), warning, ["flashinfer-device"])


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
def test_it_uses_at_most_half_the_self_tests_tolerance(device, kv_dtype):
    layer = PlanParams(LayerSpec(2, 64), 6, 16, torch.bfloat16, kv_dtype, "NHD")
    resources = backend.Resources(torch.empty(0, device=device).device, "triton")
    _, errors = zip(*self_test.errors(cascade.CascadeBackend, layer, resources), strict=True)
    print(f"Cascade, {kv_dtype}: {max(errors):.4f}")
    assert all(error <= self_test.TOLERANCE / 2 for error in errors)
