"""The rule on Hopper, and Hopper's own kernels against fp64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from slotwise.kvcache import LayerSpec
from slotwise.kvcache.attention import fa2, mla, plan_layout, selector
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import PlanParams
from tests.kvcache.flashinfer_harness import FP8
from tests.kvcache.own_engine import LATENT, Engine, decode_in_a_graph, run_mixed_batch

FA2, FA3 = "flashinfer-prefill", "flashinfer-prefill-fa3"


@pytest.fixture(autouse=True)
def _not_on_hopper():
    """In the place of the fixture that hides FA3."""


@pytest.fixture
def hopper(flashinfer, device, monkeypatch):
    if torch.cuda.get_device_properties(0).major != 9:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(flashinfer.utils, "is_sm90a_supported", lambda device: True)
    if not plan_layout.has_fa3(device):
        pytest.skip("this release's FA3 has a race")


@pytest.fixture
def fa2_for_fa3(hopper, monkeypatch):
    """The emulator cannot run FA3's prefill, and the rule does not mind what it selects."""
    monkeypatch.setattr(fa2.Fa3Backend, "kernel", "fa2")
    monkeypatch.setattr(fa2.Fa3Backend, "split_kv", True)
    monkeypatch.setattr(mla.Fa3MlaBackend, "kernel", "fa2")


def prefill(device, lengths=(130,), counts=(130,), **options):
    engine = Engine(device, lengths, **options)
    run_mixed_batch(engine, counts)
    return engine.attention.backends


@pytest.mark.usefixtures("fa2_for_fa3")
class TestTheRule:
    def test_fa3_gets_long_prompts_whose_lengths_the_host_has_given(self, device):
        assert prefill(device) == [FA3]
        assert prefill(device, [130], [20]) == [FA2]
        assert prefill(device, [300, 0], [300, 2]) == [FA2]
        assert prefill(device, decode="device") == [FA2]
        assert prefill(device, kv_dtype=FP8) == [FA2]
        engine = Engine(device, [130])
        engine.attention.plan(engine.page_table, engine.lengths, qo_indptr_cpu=[0, 130])
        engine.layer(*engine.inputs(130))
        assert engine.attention.backends == [FA2]

    def test_an_engine_is_told_when_its_lengths_would_gain(self, device, monkeypatch):
        def gains(**options):
            return Engine(device, [1], **options).attention.gains_from_lengths_cpu

        assert (gains(), gains(kv_dtype=FP8), gains(**LATENT)) == (True, False, False)
        monkeypatch.setattr(selector, "takes_fa3", lambda layer, device: False)
        assert (gains(), gains(dtype=torch.float32), gains(decode="each")) == (False, True, True)

    def test_fa3_gets_every_latent_step(self, device):
        engine = Engine(device, [100, 0], **LATENT)
        decode_in_a_graph(engine, 2, [[9, 70]])
        run_mixed_batch(engine, [3, 20])
        names = ["flashinfer-latent-device-fa3", "flashinfer-latent-prefill-fa3"]
        assert engine.attention.backends == names

    def test_an_older_release_keeps_fa2(self, device, monkeypatch):
        monkeypatch.setattr(plan_layout, "_FIRST_SOUND_FA3", "0.7.99")
        assert prefill(device) == [FA2]

    def test_reserve_leaves_no_self_test_for_a_prompt_to_await(self, device, monkeypatch):
        engine = Engine(device, [130, 20])
        engine.attention.reserve(2)
        monkeypatch.setattr(selector, "failure", None)
        run_mixed_batch(engine, [130, 0])
        run_mixed_batch(engine, [3, 20])
        assert engine.attention.backends == [FA2, FA3]

    def loses_later_queries(self, out, pools):
        out[128:130] = 0

    def reads_past_the_end(self, out, pools):
        out += 0 * pools[1].sum()

    def cannot_be_built(self, *_):
        raise RuntimeError("fatal error: curand_kernel.h")

    @pytest.mark.parametrize(
        ("fault", "reason"),
        [
            (loses_later_queries, "differs from torch attention"),
            (reads_past_the_end, "differs from torch attention"),
            (cannot_be_built, "curand_kernel.h"),
        ],
    )
    def test_fa3_never_serves_after_a_failed_self_test(self, device, monkeypatch, fault, reason):
        def run(backend, batch, params, out):
            fa2.HostFa2Backend._forward(backend, batch, params, out)
            fault(self, out, params.pools)

        monkeypatch.setattr(fa2.Fa3Backend, "_forward", run)
        with pytest.warns(UserWarning, match=f"with {FA2}, not {FA3} .*{reason}"):
            assert prefill(device) == [FA2]

    def test_fa3_is_tried_on_rows_longer_than_the_window(self, device, monkeypatch):
        def ignore_windows(backend, layer, resources):
            unbounded = layer._replace(spec=replace(layer.spec, window=None))
            fa2.HostFa2Backend.__init__(backend, unbounded, resources)

        monkeypatch.setattr(fa2.Fa3Backend, "__init__", ignore_windows)
        with pytest.warns(UserWarning, match=r"rows of \(1500, 257\)"):
            assert prefill(device, window=1200) == [FA2]


@pytest.mark.parametrize(("heads", "most_rows"), [(32, 2048), (128, 1024)])
def test_fa3_gets_no_batch_that_is_too_large_for_its_plan(heads, most_rows):
    def suits(rows):
        layer = PlanParams(LayerSpec(8, 128), heads, 16, torch.bfloat16, torch.bfloat16, "NHD")
        batch = AttentionMetadata(
            None, None, 128 * np.arange(rows + 1), np.full(rows, 128), is_prefill=True
        )
        return selector.has_long_prompts(batch, layer)

    assert (suits(most_rows), suits(most_rows + 1)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "tokens_per_row"), [(16, 1), (20, 8)])
def test_latent_attention_runs_from_our_work_list(hopper, device, heads, tokens_per_row):
    steps = [0, 640, 65, 0], [300, 0, 130, 9]
    engine = Engine(device, steps[0], **LATENT | {"heads": heads})
    decode_in_a_graph(engine, tokens_per_row, steps)
    run_mixed_batch(engine, [70, 2, 8, 9])
    names = ["flashinfer-latent-device-fa3", "flashinfer-latent-prefill-fa3"]
    assert engine.attention.backends == names


@pytest.mark.gpu  # the emulator has no TMA
@pytest.mark.parametrize(
    "kind", [{}, {"sinks": True, "layout": "HND"}, {"chunk": 256, "page_size": 1, "width": 640}]
)
def test_prefill(hopper, device, kind):
    engine = Engine(device, [640, 0, 300, 129], head_dim=128, **kind)
    run_mixed_batch(engine, [600, 0, 300, 2])
    assert engine.attention.backends == [FA3]
