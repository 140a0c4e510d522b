"""What a step costs the host: uploads, read-backs, plans and waits."""

import gc
import shutil

import numpy as np
import pytest
import torch

from slotwise.kvcache.attention import selector
from slotwise.kvcache.attention.backend import load_flashinfer
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams
from tests.kvcache.flashinfer_harness import Layers, flashinfer_cache, load
from tests.kvcache.own_engine import Engine


@pytest.fixture
def counting(strict_cuda, flashinfer, monkeypatch):
    monkeypatch.setattr(
        selector, "failure", lambda *_: None
    )  # the self-test has traffic of its own
    return strict_cuda.counting


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_decode_step_is_launches_alone(device, counting, drafts):
    options = [{}, {"window": 40}, {"scale": 0.2}, {"window": 40, "scale": 0.3}]
    cache = flashinfer_cache(device, num_layers=4)
    layers = Layers(cache, options)
    load(cache, {1: 127, 2: 900})
    layers(cache.decode_step(drafts))
    with counting() as counts:
        layers(cache.decode_step(drafts))
    del counts["operators"], counts["allocations"]
    # A schedule for each kind of layer, and then an append and FlashInfer for each layer.
    assert counts == {"launches": 2 + 2 + 2 * len(options)}


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize(("rows", "launches"), [(3, 2), (140, 1)])
def test_a_plan_from_a_page_table_allocates_nothing(device, counting, rows, launches, drafts):
    engine = Engine(device, [40] * rows, width=3, kernels="triton")
    engine.attention.reserve(rows, drafts)
    with counting() as counts:
        engine.attention.plan(engine.page_table, engine.lengths, drafts)
    assert counts == {"launches": launches}


@pytest.mark.parametrize("known", [{}, {"lengths_cpu": [40, 9, 30]}])
def test_a_mixed_batch_is_one_upload_and_no_plan_on_the_host(device, counting, known):
    engine = Engine(device, [40, 9, 30], kernels="triton")
    rows, inputs = (engine.page_table, engine.lengths), engine.inputs(32)
    with counting() as counts:
        engine.attention.plan(*rows, qo_indptr_cpu=[0, 1, 2, 32], **known)
        engine.layer(*inputs)
    assert [counts[kind] for kind in ("uploads", "read_backs", "plans", "waits")] == [1, 0, 0, 0]


def test_new_numbers_of_decoding_rows_build_and_keep_nothing(device, counting, monkeypatch):
    engine = Engine(device, [40] * 30, width=3, kernels="torch")
    engine.attention.reserve(30)

    def mixed_step(decoding):
        starts = [*range(decoding + 1), decoding + 20]
        rows = engine.page_table[: decoding + 1], engine.lengths[: decoding + 1]
        engine.attention.plan(*rows, qo_indptr_cpu=starts)

    def bytes_kept():
        gc.collect()
        return torch.cuda.memory_allocated(device)

    mixed_step(1)
    before = bytes_kept()
    monkeypatch.setattr(selector.BackendSelector, "_setting_up", None)
    with counting() as counts:
        for decoding in *range(2, 30), 1:
            mixed_step(decoding)
    assert (bytes_kept(), counts["plans"]) == (before, 0)


def test_a_plan_waits_for_the_upload_before_it(device, counting):
    """https://github.com/sgl-project/mini-sglang/pull/103"""
    cache = flashinfer_cache(device, "each")
    layers = Layers(cache)
    load(cache, {1: 5})
    with counting() as counts:
        for _ in range(3):
            layers(cache.step({1: 2}))
    assert (counts["plans"], counts["waits"]) == (3, 2)


def test_a_plan_outlives_its_upload(device, counting):
    cache = flashinfer_cache(device, "each")
    load(cache, {1: 5})
    Layers(cache)(cache.decode_step())
    with counting() as counts:
        del cache
        gc.collect()
    assert (counts["waits"], counts["freed_in_flight"]) == (1, 0)


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "reason"),
    [(4096, 1, 2**20 - 15, "keys"), (1, 2**20, 2**20, "numbers in a batch's queries")],
)
def test_a_batch_past_32_bits_is_kept_from_flashinfer(rows, queries, keys, reason):
    layer = PlanParams(LayerSpec(8, 128), 32, 16, torch.bfloat16, torch.bfloat16, "NHD")
    batch = AttentionMetadata(None, None, np.arange(rows + 1) * queries, np.full(rows, keys))
    assert reason in selector.refusal(layer, batch)


@pytest.mark.integration
def test_ninja_is_found_in_an_environment_that_was_not_activated(monkeypatch, tmp_path):
    load_flashinfer()
    (tmp_path / "ninja").touch(0o755)
    monkeypatch.setattr("sysconfig.get_path", {"scripts": str(tmp_path)}.get)
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    load_flashinfer.__wrapped__()
    assert shutil.which("ninja") == str(tmp_path / "ninja")
