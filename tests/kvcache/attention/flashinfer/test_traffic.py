"""What a step costs the host: uploads, read-backs, plans and waits. On the stand-in."""

import gc
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from slotwise.kvcache import transfer
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.flashinfer import choice
from slotwise.kvcache.attention.flashinfer.base import load_flashinfer
from slotwise.kvcache.attention.layer import Layer, LayerSpec
from tests.kvcache.flashinfer_harness import Layers, flashinfer_cache, load
from tests.kvcache.flashinfer_stand_in import stand_in
from tests.kvcache.own_engine import Engine
from tests.kvcache.replay import Traffic

__all__ = ["stand_in"]


def cost(stand_in, work):
    plans, waits = stand_in.plans, stand_in.waits
    with Traffic() as traffic:
        work()
    return +(traffic.counts + Counter(plans=stand_in.plans - plans, waits=stand_in.waits - waits))


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_decode_step_is_launches_alone(stand_in, drafts):
    options = [{}, {"window": 40}, {"scale": 0.2}, {"window": 40, "scale": 0.3}]
    cache = flashinfer_cache("cpu", num_layers=4)
    layers = Layers(cache, options)
    load(cache, {1: 127, 2: 900})
    layers(cache.decode_step(drafts))
    counts = cost(stand_in, lambda: layers(cache.decode_step(drafts)))
    del counts["ops"]
    assert counts == {"launches": 2 + 2 + len(options)}  # two kinds of layer; the appends


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize(("rows", "launches"), [(3, 2), (17, 1)])
def test_a_plan_from_a_page_table_allocates_nothing(stand_in, rows, launches, drafts):
    engine = Engine("cpu", [40] * rows, kernels="triton")
    engine.attention.reserve(rows, drafts)
    before = stand_in.plans, stand_in.waits
    with Traffic() as traffic:
        engine.attention.plan(engine.page_table, engine.lengths, drafts)
    assert (stand_in.plans, stand_in.waits) == before
    assert traffic.counts["launches"] == launches
    assert traffic.counts.keys() <= {"launches", "ops"}
    assert all(op.is_view for op in traffic.ops)


@pytest.mark.parametrize("known", [{}, {"lengths_cpu": [40, 9, 30]}])
def test_a_mixed_batch_is_one_upload_and_no_plan_on_the_host(stand_in, monkeypatch, known):
    engine, upload, uploads = Engine("cpu", [40, 9, 30], kernels="triton"), transfer.upload, []
    monkeypatch.setattr(transfer, "upload", lambda *args: uploads.append(args) or upload(*args))
    monkeypatch.setattr(transfer, "read_back", None)
    engine.attention.plan(engine.page_table, engine.lengths, qo_indptr_cpu=[0, 1, 2, 32], **known)
    engine.layer(*engine.inputs(32))
    assert (len(uploads), stand_in.plans, stand_in.waits) == (1, 0, 0)


def test_new_numbers_of_decoding_rows_build_and_keep_nothing(stand_in, monkeypatch):
    engine = Engine("cpu", [40] * 30, width=3, kernels="torch")
    engine.attention.reserve(30)

    def mixed_step(decoding):
        starts = [*range(decoding + 1), decoding + 20]
        rows = engine.page_table[: decoding + 1], engine.lengths[: decoding + 1]
        engine.attention.plan(*rows, qo_indptr_cpu=starts)

    def bytes_kept():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(
            {
                each.untyped_storage().data_ptr(): each.untyped_storage().nbytes()
                for each in tensors
            }.values()
        )

    mixed_step(1)
    before = bytes_kept()
    monkeypatch.setattr(choice.BackendChoice, "_setting_up", None)
    for decoding in *range(2, 30), 1:
        mixed_step(decoding)
    assert (bytes_kept(), stand_in.plans) == (before, 0)


def test_a_plan_waits_for_the_upload_before_it(stand_in):
    """https://github.com/sgl-project/mini-sglang/pull/103"""
    cache = flashinfer_cache("cpu", "each", "torch")
    layers = Layers(cache)
    load(cache, {1: 5})
    for _ in range(3):
        layers(cache.step({1: 2}))
    assert (stand_in.plans, stand_in.waits) == (3, 2)


def test_a_plan_outlives_its_upload(stand_in):
    cache = flashinfer_cache("cpu", "each", "torch")
    load(cache, {1: 5})
    Layers(cache)(cache.decode_step())
    del cache
    gc.collect()
    assert (stand_in.waits, stand_in.freed_while_uploading) == (1, 0)


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "reason"),
    [(4096, 1, 2**20 - 15, "keys"), (1, 2**20, 2**20, "numbers in a batch's queries")],
)
def test_a_batch_past_32_bits_is_kept_from_flashinfer(rows, queries, keys, reason):
    layer = Layer(LayerSpec(8, 128), 32, 16, torch.bfloat16, torch.bfloat16, "NHD")
    batch = Batch(None, None, np.arange(rows + 1) * queries, np.full(rows, keys))
    assert reason in choice.refusal(layer, batch)


def test_ninja_is_found_in_an_environment_that_was_not_activated(monkeypatch, tmp_path):
    load_flashinfer()
    (tmp_path / "ninja").touch(0o755)
    monkeypatch.setattr("sysconfig.get_path", {"scripts": str(tmp_path)}.get)
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    load_flashinfer.__wrapped__()
    assert shutil.which("ninja") == str(tmp_path / "ninja")
