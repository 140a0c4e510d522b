"""`PagedAttention` over a caller's page table and pool: on FlashInfer, and on torch attention."""

import numpy as np
import pytest
import torch

from slotwise.kvcache import KvCacheError, LayerSpec, PagedAttention
from slotwise.kvcache.attention import paged
from tests.conftest import HAS_GPU
from tests.kvcache.flashinfer_harness import FP8, capture_own_graph, capturing
from tests.kvcache.own_engine import Engine, decode_in_a_graph

LAYERS = [
    {},
    {"layout": "HND", "page_size": 3, "width": 220},
    {"kv_dtype": FP8},
    {"dtype": torch.float16, "window": 150, "soft_cap": 2.0},
]
STEPS = [300, 0, 17, 5], [4, 640, 0, 129], [0, 0, 0, 0], [128, 257, 16, 639]


class Scenes:
    """Run once for each of the two subclasses below."""

    @pytest.mark.parametrize("layer", LAYERS)
    @pytest.mark.parametrize("tokens_per_row", [1, 4])
    def test_a_graph_follows_the_table_and_lengths(self, device, layer, tokens_per_row):
        engine = Engine(device, STEPS[0], **layer)
        inputs = engine.inputs(4 * tokens_per_row)
        out = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)

        def step():
            engine.attention.plan(engine.page_table, engine.lengths, tokens_per_row)
            assert engine.layer(*inputs, out) is out

        engine.attention.reserve(4, tokens_per_row)
        replay, _ = capture_own_graph(device, step)
        for lengths in STEPS:
            engine.arrange(lengths)
            replay()
            engine.check(out, inputs, tokens_per_row)
        assert engine.attention.backends == self.names("device")

    def test_the_plan_may_come_just_before_the_replay(self, device):
        engine = Engine(device, STEPS[0])
        inputs = engine.inputs(4)
        engine.attention.plan(engine.page_table, engine.lengths)
        engine.layer(*inputs)
        replay, out = capture_own_graph(device, lambda: engine.layer(*inputs))
        for lengths in STEPS[1:]:
            engine.arrange(lengths)
            engine.attention.plan(engine.page_table[:3], engine.lengths[:3], 2)
            engine.attention.plan(engine.page_table, engine.lengths)
            replay()
            engine.check(out, inputs, 1)

    @pytest.mark.parametrize("layer", LAYERS)
    @pytest.mark.parametrize(
        ("counts", "tokens_per_row", "names"),
        [
            ([1, 1, 40, 1, 0, 2], 1, ["device", "prefill"]),
            ([3, 3, 3, 1, 20, 2], 3, ["device", "prefill"]),
            ([9, 1, 1, 1, 1, 1], 1, ["prefill"]),
        ],
    )
    def test_mixed_batches(self, device, layer, counts, tokens_per_row, names):
        engine = Engine(device, [300, 0, 40, 130, 200, 0], **layer)
        starts, inputs = np.cumsum([0, *counts]), engine.inputs(sum(counts) + 2)
        known = engine.lengths.cpu().clone()
        known[0] += 100 * (counts[0] == tokens_per_row)  # a decoding row's may be only a bound
        host = {"qo_indptr_cpu": starts, "lengths_cpu": known}
        engine.attention.plan(engine.page_table, engine.lengths, tokens_per_row, **host)
        known.zero_()
        out = torch.full_like(inputs[0], torch.nan).mT.contiguous().mT
        engine.check(engine.layer(*inputs, out), inputs, counts)
        assert engine.attention.backends == self.names(*names)

    @pytest.mark.parametrize("host", [{}, {"qo_indptr_cpu": [0, 2, 4, 9]}], ids=["decode", "mixed"])
    def test_a_table_with_an_entry_for_each_token(self, device, host):
        engine = Engine(device, [300, 0, 17], page_size=4, width=80)
        offsets, row_ids = torch.arange(4, device=device), torch.tensor([5, 0, 2], device=device)
        table = torch.full((6, 318), -1, dtype=torch.int32, device=device)
        table[row_ids] = (engine.own_pages[:, :, None] * 4 + offsets).flatten(1)[:, :318].int()
        before = (engine.lengths.long() - 2).clamp(min=0)
        inputs, counts = engine.inputs(9 if host else 6), [2, 2, 5 if host else 2]
        engine.attention.plan(table, before, 2, row_ids=row_ids, divisor=4, length_offset=2, **host)
        engine.check(engine.layer(*inputs), inputs, counts)

    @pytest.mark.parametrize("kind", ["decode", "ragged", "mixed"])
    def test_a_table_whose_entries_are_mapped(self, device, kind):
        engine = Engine(device, [300, 0, 17])
        counts = [2, 2, 2 if kind == "decode" else 5]
        starts, inputs = np.cumsum([0, *counts]), engine.inputs(sum(counts))
        step = {
            "decode": {"tokens_per_row": 2},
            "ragged": {"qo_indptr": torch.tensor(starts, device=device), "max_query_len": 5},
            "mixed": {"tokens_per_row": 2, "qo_indptr_cpu": starts},
        }[kind]
        mapping = engine.page_table.flatten().flip(0)
        table = torch.arange(len(mapping), device=device).flip(0).view(engine.page_table.shape)
        engine.attention.plan(table, engine.lengths, index_mapping=mapping, **step)
        engine.check(engine.layer(*inputs), inputs, counts)

    @pytest.mark.parametrize(("max_seq_len", "longest"), [(4096, 64), (50, 50)])
    def test_impossible_lengths_are_clamped(self, device, max_seq_len, longest):
        engine = Engine(device, [longest, 0, 0, longest], width=4, max_seq_len=max_seq_len)
        inputs = engine.inputs(8)
        given = torch.tensor([2**40, -5, 1, longest + 1], device=device)
        engine.attention.plan(engine.page_table, given, tokens_per_row=2)
        engine.check(engine.layer(*inputs), inputs, 2)

    def test_a_graph_keeps_its_buffers_when_more_rows_come(self, device, monkeypatch):
        monkeypatch.setattr(paged, "_INDICES_UP_FRONT", 40)
        engine = Engine(device, STEPS[0])
        attention, inputs = engine.attention, engine.inputs(4)

        def step(rows):
            attention.plan(engine.page_table[:rows], engine.lengths[:rows])
            return engine.layer(*(each[:rows] for each in inputs))

        attention.reserve(1)
        replay, out = capture_own_graph(device, lambda: step(1))
        engine.arrange(STEPS[3])
        engine.check(step(4), inputs, 1)
        replay()
        engine.check(out, inputs, 1, STEPS[3][:1])

    def test_host_arrays_stay_there_whatever_the_default_device(self, device):
        engine = Engine(device, [300, 17])
        inputs = engine.inputs(6)
        with torch.device("cuda" if HAS_GPU else "meta"):
            engine.attention.plan(engine.page_table, engine.lengths, qo_indptr_cpu=[0, 1, 6])
            out = engine.layer(*inputs)
        engine.check(out, inputs, [1, 5])


@pytest.mark.cuda
@pytest.mark.usefixtures("flashinfer")
class TestOnFlashInfer(Scenes):
    def names(self, *backends):
        return [f"flashinfer-{name}" for name in backends]

    @pytest.mark.parametrize("tokens_per_row", [1, 3])
    def test_each_decodes_unsplit(self, device, tokens_per_row):
        engine = Engine(device, STEPS[0], decode="each")
        decode_in_a_graph(engine, tokens_per_row, [STEPS[1]])
        assert engine.attention.backends == self.names("unsplit")

    @pytest.mark.parametrize("tokens_per_row", [6, 22, 64])
    def test_drafts_that_span_several_query_tiles(self, device, tokens_per_row):
        engine = Engine(device, [640, 64, 0, 290], window=140)
        inputs = engine.inputs(4 * tokens_per_row)
        engine.attention.plan(engine.page_table, engine.lengths, tokens_per_row)
        engine.check(engine.layer(*inputs), inputs, tokens_per_row)
        assert engine.attention.backends == self.names("device")

    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_a_capture_needs_a_reserve(self, device):
        engine = Engine(device, STEPS[0])
        with pytest.raises(KvCacheError, match=r"PagedAttention\.reserve"):
            capture_own_graph(
                device, lambda: engine.attention.plan(engine.page_table, engine.lengths)
            )

    @pytest.mark.parametrize("rows", [1, 3, 140])
    def test_one_reserve_serves_every_smaller_batch(self, device, rows):
        engine = Engine(device, [40] * rows, width=4)
        inputs = engine.inputs(rows)

        def step():
            engine.attention.plan(engine.page_table, engine.lengths)
            return engine.layer(*inputs)

        engine.attention.reserve(256)
        engine.check(capture_own_graph(device, step)[1], inputs, 1)


@pytest.mark.cpu  # A GPU runs these shapes on FlashInfer.
class TestOnTorch(Scenes):
    def names(self, *_):
        return ["torch"]


@pytest.mark.cuda
@pytest.mark.usefixtures("flashinfer")
def test_torch_attention_on_a_gpu_keeps_nothing_between_replays(device):
    engine = Engine(device, STEPS[0], dtype=torch.float32)
    inputs = engine.inputs(8)
    engine.attention.plan(engine.page_table, engine.lengths, 2)
    with pytest.warns(UserWarning, match="using torch attention"):
        engine.layer(*inputs)
    replay, out = capture_own_graph(device, lambda: engine.layer(*inputs))
    engine.arrange(STEPS[1])
    engine.attention.plan(engine.page_table, engine.lengths, 2)
    replay()
    engine.check(out, inputs, 2)


def plan(engine, table=None, lengths=None, **options):
    table = engine.page_table if table is None else table
    engine.attention.plan(table, engine.lengths if lengths is None else lengths, **options)


def run(engine, change=lambda q: q, pages=None, **options):
    engine.attention.run(change(engine.inputs(2)[0]), pages or engine.pages, **options)


def mixed(starts, lengths):
    return lambda e: plan(e, qo_indptr_cpu=starts, lengths_cpu=lengths)


REFUSALS = [
    (lambda e: plan(e, e.page_table[0]), "page_table has shape"),
    (lambda e: plan(e, e.page_table[:, :0]), "lists no pages"),
    (lambda e: plan(e, e.page_table.float()), "page_table has dtype"),
    (lambda e: plan(e, e.page_table.repeat(2, 1), e.lengths.repeat(2)), "max_rows.* 3, not 4"),
    (lambda e: plan(e, lengths=e.lengths[:1]), "lengths has shape"),
    (lambda e: plan(e, lengths=e.lengths.to("meta")), "lengths is on device"),
    (lambda e: plan(e, row_ids=e.lengths[:1]), "lengths has shape"),
    (lambda e: plan(e, tokens_per_row=65), "tokens_per_row"),
    (lambda e: plan(e, divisor=0), "divisor"),
    (lambda e: plan(e, index_mapping=e.page_table), "index_mapping has shape"),
    (lambda e: plan(e, index_mapping=e.lengths[:0]), "length of index_mapping"),
    (lambda e: e.attention.reserve(4), "max_rows"),
    (mixed([0, 3], [20, 5]), "qo_indptr_cpu has shape"),
    (mixed([0, 3, 2], [20, 5]), "never fall"),
    (mixed([0, 3, 9], [20, 5]), "row 1 has 6 queries but only 5 keys"),
    (mixed([0, 3, 5], [20, 700]), "a length is 700, but a row holds 0 to 640"),
    (lambda e: run(e, lambda q: q[:1]), "q has shape"),
    (lambda e: run(e, lambda q: q.repeat(2, 1, 1)), "q has shape"),
    (lambda e: run(e, lambda q: q[:, :2]), "q has shape"),
    (lambda e: run(e, torch.Tensor.half), "q has dtype"),
    (lambda e: run(e, lambda q: q.to("meta")), "q is on device"),
    (lambda e: run(e, out=e.inputs(2)[1]), "out has shape"),
    (lambda e: run(e, pages=[x.transpose(1, 2) for x in e.pages]), "the K pool has shape"),
    (lambda e: run(e, pages=[x.half() for x in e.pages]), "the K pool has dtype"),
    (lambda e: run(e, k_scale=2.0), "k_scale applies only"),
    (lambda e: e.attention.append(*e.inputs(3)[1:], e.pages), "k has shape"),
]


@pytest.mark.parametrize(("action", "message"), REFUSALS)
def test_bad_arguments_are_refused_by_name(device, action, message):
    engine = Engine(device, [20, 5], max_rows=3, dtype=torch.float32)
    plan(engine)
    with pytest.raises(ValueError, match=message):
        action(engine)


@pytest.mark.skipif(HAS_GPU, reason="an assertion on the device ends the process's use of it")
def test_a_prompt_in_no_row_of_the_table_shifts_no_other_row():
    engine = Engine("cpu", [20, 20], dtype=torch.float32)
    with pytest.raises(RuntimeError, match="row_ids names no such row"):
        plan(engine, row_ids=torch.tensor([-1, 0]), qo_indptr_cpu=[0, 2, 4])
    plan(engine, row_ids=torch.tensor([-1, 0]), qo_indptr_cpu=[0, 2, 4], lengths_cpu=[0, 20])


@pytest.mark.cuda
def test_nothing_runs_without_a_plan(device):
    engine = Engine(device, [20, 5], dtype=torch.float32)
    with pytest.raises(KvCacheError, match=r"call plan\(\) before"):
        run(engine)
    plan(engine)
    with capturing(device), pytest.raises(KvCacheError, match="a graph cannot hold it"):
        plan(engine, qo_indptr_cpu=[0, 2, 4])
    with pytest.raises(KvCacheError, match=r"call plan\(\) before"):
        engine.layer(*engine.inputs(2))


def test_bad_settings_are_refused_by_name(device):
    with pytest.raises(ValueError, match="window"):
        LayerSpec(2, 64, window=0)
    with pytest.raises(ValueError, match=r"num_qo_heads \(5\) is no multiple"):
        PagedAttention(LayerSpec(2, 64), 5, device=device)
    with pytest.raises(TypeError, match="must be a LayerSpec"):
        PagedAttention((2, 64), 4, device=device)
    with pytest.raises(ValueError, match="lower max_seq_len"):
        PagedAttention(LayerSpec(2, 64), 4, 4096, max_seq_len=1 << 30, device=device).reserve(4)
    assert {LayerSpec(np.int64(2), 64, soft_cap=30), LayerSpec(2, 64, None, 30.0)} == {
        LayerSpec(2, 64, soft_cap=30.0)
    }
