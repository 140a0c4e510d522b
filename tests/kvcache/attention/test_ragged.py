"""`PagedAttention` with a `qo_indptr` that only the device knows, against fp64."""

import contextlib

import pytest
import torch

from ptx_emulator import launches
from slotwise.kvcache import LayerSpec, PagedAttention
from slotwise.kvcache.attention import selector
from tests.kernels.planning.planners import running_total
from tests.kvcache.flashinfer_harness import FP8, capture_own_graph, capturing
from tests.kvcache.own_engine import LATENT, Engine

KINDS = {
    "plain": {},
    "odd pages": {"layout": "HND", "page_size": 3, "width": 220},
    "fp8": {"kv_dtype": FP8},
    "capped window": {"dtype": torch.float16, "window": 150, "soft_cap": 2.0},
    "sinks": {"sinks": True},
    "chunk": {"chunk": 32, "sinks": True},
    "two-way": {"causal": False},
    "two-way window": {"causal": False, "window": 20},
    "latent": LATENT,
    "two-way latent": LATENT | {"heads": 20, "causal": False},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
# Each step's lengths and query counts. A row of length 0 is padding, whatever its queries.
DRAFTS = (
    ([300, 0, 17, 5], [4, 0, 1, 5]),
    ([4, 640, 0, 129], [1, 3, 2, 0]),
    ([0, 0, 0, 0], [0, 0, 0, 0]),
    ([128, 257, 66, 639], [5, 2, 4, 1]),
)
MIXED = (
    ([400, 0, 70, 130], [1, 0, 70, 1]),
    ([33, 500, 0, 290], [1, 1, 3, 1]),
    ([300, 9, 640, 40], [50, 9, 1, 12]),
)


class Steps:
    """One capture of a plan and a layer, replayed on other lengths and query counts."""

    def __init__(self, engine, tokens, max_query_len, **run_options):
        self.engine, self.max_query_len, self.run_options = engine, max_query_len, run_options
        self.starts = torch.zeros(len(engine.lengths) + 1, dtype=torch.int64, device=engine.device)
        self.inputs = engine.inputs(tokens)

    def plan(self):
        engine, ragged = (
            self.engine,
            {"qo_indptr": self.starts, "max_query_len": self.max_query_len},
        )
        engine.attention.plan(engine.page_table, engine.lengths, **ragged)

    def layer(self):
        return self.engine.layer(*self.inputs, **self.run_options)

    def __call__(self):
        self.plan()
        return self.layer()

    def arrange(self, lengths, counts):
        self.engine.arrange(lengths)
        self.starts.copy_(running_total(counts))

    def replay_and_check(self, steps):
        self.engine.attention.reserve(len(self.engine.lengths))
        replay, result = capture_own_graph(self.engine.device, self)
        for lengths, counts in steps:
            self.arrange(lengths, counts)
            for each in result if isinstance(result, tuple) else [result]:
                each.fill_(torch.nan)
            replay()
            self.engine.check(result, self.inputs, counts)


class Scenes:
    """Run once for each of the subclasses below."""

    @every_kind
    @pytest.mark.parametrize(
        ("steps", "tokens", "longest"), [(DRAFTS, 12, 5), (MIXED, 75, 70)], ids=["drafts", "mixed"]
    )
    def test_one_capture_follows_the_query_counts(self, device, kind, steps, tokens, longest):
        engine = Engine(device, steps[0][0], **kind)
        Steps(engine, tokens, longest, return_lse=True).replay_and_check(steps)
        self.assert_served(engine)

    @pytest.mark.parametrize("kind", [{}, {"chunk": 32}, LATENT], ids=["plain", "chunk", "latent"])
    def test_rows_may_have_more_queries_than_expected(self, device, kind):
        engine = Engine(device, MIXED[0][0], **kind)
        Steps(engine, 72, max_query_len=2).replay_and_check(MIXED[::2])

    @pytest.mark.parametrize("kind", [{}, {"chunk": 32}, LATENT], ids=["plain", "chunk", "latent"])
    @pytest.mark.parametrize(
        ("starts", "served"),
        [
            ([0, 2, 5, 30, 31], [2, 3, 0, 0]),
            ([0, 8, 9, 10, 2**40], [8, 0, 0, 0]),
            ([0, 3, 1, 4, 8], [3, 0, 0, 0]),
            ([0, 3, 5, 0, 0], [3, 2, 0, 0]),
            ([-9, 0, 1, 2, 3], [0, 0, 0, 0]),
        ],
    )
    def test_rows_that_do_not_fit_in_q_get_zeros(self, device, kind, starts, served):
        """The emulator faults on an access outside a call's tensors."""
        steps = Steps(Engine(device, [300, 40, 200, 17], **kind), 8, max_query_len=4)
        steps.starts.copy_(torch.tensor(starts))
        shape = 8, steps.engine.heads, steps.engine.spec.v_dim
        steps.run_options["out"] = torch.full(shape, torch.nan, device=device).bfloat16()
        steps.engine.check(steps(), steps.inputs, served)

    def test_the_plan_may_come_just_before_the_replay_of_either_of_two_graphs(self, device):
        engine = Engine(device, DRAFTS[0][0])
        graphs = []
        for steps in Steps(engine, 12, 5), Steps(engine, 6, 5):
            steps()
            graphs.append((steps, *capture_own_graph(device, steps.layer)))
        for (lengths, counts), which in zip(DRAFTS, [0, 1, 1, 0], strict=True):
            steps, replay, out = graphs[which]
            steps.arrange(lengths, counts)
            steps.plan()
            replay()
            engine.check(out, steps.inputs, counts)

    def test_a_graph_may_hold_the_plan_alone(self, device):
        steps = Steps(Engine(device, DRAFTS[0][0]), 12, 5)
        steps()
        replay, _ = capture_own_graph(device, steps.plan)
        for lengths, counts in DRAFTS[:2]:
            steps.arrange(lengths, counts)
            replay()
            steps.engine.check(steps.layer(), steps.inputs, counts)

    @pytest.mark.parametrize("causal", [True, False])
    @pytest.mark.parametrize("kind", [{"sinks": True, "window": 20}, LATENT], ids=["fa2", "latent"])
    @pytest.mark.parametrize("decode", ["auto", "each"])
    def test_other_steps_give_the_log_sum_exp_too(self, device, kind, causal, decode):
        engine = Engine(device, [300, 0, 200, 9], causal=causal, decode=decode, **kind)
        engine.attention.plan(engine.page_table, engine.lengths, 3)
        inputs = engine.inputs(12)
        engine.check(engine.layer(*inputs, return_lse=True), inputs, 3)
        counts, inputs = [1, 1, 150, 2], engine.inputs(156)
        engine.attention.plan(
            engine.page_table, engine.lengths, qo_indptr_cpu=running_total(counts)
        )
        engine.check(engine.layer(*inputs, return_lse=True), inputs, counts)


@pytest.mark.cuda
@pytest.mark.usefixtures("flashinfer")
class TestOnFlashInfer(Scenes):
    def assert_served(self, engine):
        latent = "latent-" if engine.spec.latent else ""
        assert engine.attention.backends == [f"flashinfer-{latent}device"]

    def schedules(self, engine):
        (batch,), attention = engine.attention._batches, engine.attention
        return batch.plans[attention._selector.select(batch, attention._layer)[1]]

    @pytest.mark.parametrize(("longest", "tile"), [(1, 16), (5, 16), (6, 64), (21, 64), (22, 128)])
    def test_the_tile_follows_max_query_len(self, device, longest, tile):
        steps = Steps(Engine(device, [300, 40]), 2 * longest, longest)
        steps.arrange([300, 40], [1, longest])
        steps.engine.check(steps(), steps.inputs, [1, longest])
        assert [each.info.cta_tile_q for each in self.schedules(steps.engine)] == [tile]

    @pytest.mark.parametrize("kind", [{}, {"window": 40, "causal": False, "sinks": True}])
    def test_decoding_rows_do_not_pay_for_a_prefill_tile_when_the_gpu_is_full(self, device, kind):
        kv_heads = torch.cuda.get_device_properties(device).multi_processor_count // 2
        engine = Engine(device, [0] * 5, 20, num_kv_heads=kv_heads, heads=kv_heads, **kind)
        steps = [([320, 0, 80, 1, 17], [1, 1, 70, 1, 17]), ([9, 320, 0, 0, 0], [0, 1, 0, 0, 0])]
        Steps(engine, 95, 70, return_lse=True).replay_and_check(steps)
        short, long = self.schedules(engine)
        assert (short.info.cta_tile_q, long.info.cta_tile_q) == (16, 128)
        assert short.ints(short.info.kv_chunk_size_ptr_offset, 1) < 320

    def test_graphs_of_two_models_may_follow_one_plan(self, device):
        first, second = (Steps(Engine(device, DRAFTS[0][0]), 12, 5) for _ in range(2))
        second.engine.attention = first.engine.attention
        first()
        graphs = [capture_own_graph(device, steps.layer) for steps in (first, second)]
        replay, out = graphs[1]
        second.arrange(*DRAFTS[1])
        second.plan()
        replay()
        second.engine.check(out, second.inputs, DRAFTS[1][1])

    def test_each_leaves_a_graph_unsplit(self, device):
        engine = Engine(device, MIXED[0][0], decode="each")
        Steps(engine, 75, 70, return_lse=True).replay_and_check(MIXED)
        assert engine.attention.backends == ["flashinfer-unsplit"]

    @pytest.mark.parametrize("mode", [contextlib.nullcontext, capturing])
    def test_only_the_first_layer_writes_the_schedule(self, device, strict_cuda, mode):
        steps = Steps(Engine(device, DRAFTS[0][0]), 12, 5)
        steps()
        (q, k, v), attention = steps.inputs, steps.engine.attention
        pools = [torch.zeros(160, 2, 16, 2, 64, device=device).bfloat16() for _ in range(3)]
        counts = [launches()]
        with mode(device):
            with strict_cuda.counting() as planning:
                steps.plan()
            for pool in pools:
                counts.append(launches())
                attention.append(k, v, pool)
                attention.run(q, pool)
        assert torch.tensor([*counts, launches()]).diff().tolist() == [1, 2 + 3, 3, 3]
        assert planning == {"launches": 1}


@pytest.mark.cpu  # a GPU runs these shapes on FlashInfer
class TestOnTorch(Scenes):
    def assert_served(self, engine):
        assert engine.attention.backends == ["torch"]


@pytest.mark.cuda
@every_kind
@pytest.mark.integration
def test_torch_attention_in_a_gpus_graph_takes_each_query_by_itself(device, monkeypatch, kind):
    monkeypatch.setattr(selector, "runs_flashinfer", lambda device: False)
    engine = Engine(device, MIXED[0][0], kernels="triton", **kind)
    Steps(engine, 75, 70, return_lse=True).replay_and_check(MIXED)
    assert engine.attention.backends == ["torch"]


@pytest.mark.cuda
@every_kind
@pytest.mark.integration
def test_one_eager_step_readies_torch_attention_for_a_capture(device, monkeypatch, kind):
    monkeypatch.setattr(selector, "runs_flashinfer", lambda device: False)
    steps = Steps(Engine(device, MIXED[0][0], kernels="triton", **kind), 75, 70)
    monkeypatch.setattr(steps.engine.attention, "reserve", lambda rows: steps())
    steps.replay_and_check(MIXED[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qo_indptr": [0, 1, 2]}, "must be given together"),
        ({"max_query_len": 4}, "must be given together"),
        ({"qo_indptr": [0, 1], "max_query_len": 4}, "qo_indptr has shape"),
        ({"qo_indptr": [0.0, 1, 2], "max_query_len": 4}, "qo_indptr has dtype"),
        ({"qo_indptr": [0, 1, 2], "max_query_len": 0}, "max_query_len must be from 1"),
        ({"qo_indptr": [0, 1, 2], "max_query_len": 4, "tokens_per_row": 2}, "only one of"),
        ({"qo_indptr": [0, 1, 2], "max_query_len": 4, "qo_indptr_cpu": [0, 1, 2]}, "only one of"),
    ],
)
def test_bad_arguments_are_refused_by_name(device, options, message):
    engine = Engine(device, [20, 5], dtype=torch.float32)
    if "qo_indptr" in options:
        options = options | {"qo_indptr": torch.tensor(options["qo_indptr"], device=device)}
    with pytest.raises(ValueError, match=message):
        engine.attention.plan(engine.page_table, engine.lengths, **options)


def test_a_chunk_needs_a_causal_mask(device):
    with pytest.raises(ValueError, match="causal must be True"):
        PagedAttention(LayerSpec(2, 64, chunk=16), 4, device=device, causal=False)
