"""Latent attention's self-test, its fall-back, and what a step costs the host."""

import pytest
import torch

from slotwise.kernels.planning.work_list import write_work_list
from slotwise.kvcache import LayerSpec
from slotwise.kvcache.attention import mla, selector, self_test
from slotwise.kvcache.attention.backend import Resources, load_flashinfer
from slotwise.kvcache.attention.spec import PlanParams
from tests.kvcache.own_engine import LATENT, Engine, decode_in_a_graph, run_mixed_batch

pytestmark = pytest.mark.usefixtures("flashinfer")


def merges_nothing(qo_indptr, indptr, last_page_len, work, page_size):
    write_work_list(qo_indptr, indptr, last_page_len, work, page_size)
    blocks = work.info.num_clusters * work.info.cluster_size
    for offset in work.info.merge_offsets:
        work.ints(offset, blocks).zero_()


def loses_a_block_of_long_rows(qo_indptr, indptr, last_page_len, work, page_size):
    write_work_list(qo_indptr, indptr, last_page_len, work, page_size)
    offsets = work.info.kv_start_offset, work.info.kv_end_offset
    first_key, end_key = (work.ints(offset, work.info.num_clusters) for offset in offsets)
    end_key.masked_fill_(first_key == 512, 512)


@pytest.mark.parametrize("write", [merges_nothing, loses_a_block_of_long_rows])
def test_a_wrong_work_list_leaves_a_graph_to_torch(device, monkeypatch, write):
    monkeypatch.setitem(write_work_list.functions, "triton", write)
    engine = Engine(device, [40, 3], width=4, **LATENT)
    warning = r"using torch .* flashinfer-latent-device \(it differs from torch attention"
    with pytest.warns(UserWarning, match=warning):
        decode_in_a_graph(engine, 1, [[0, 64]])
    assert engine.attention.backends == ["torch"]


def test_an_unknown_release_is_planned_through_public_calls(device, monkeypatch):
    """With 20 heads, FlashInfer's own plan would lose a key of the row of 130, or refuse it."""
    monkeypatch.setattr(load_flashinfer(), "__version__", "0.8.0")
    engine = Engine(device, [130, 0, 20], **LATENT | {"heads": 20})
    with pytest.warns(UserWarning, match="prefilling with flashinfer-latent-each.*not for 0.8.0"):
        run_mixed_batch(engine, [8, 2, 20])
    assert engine.attention.backends == ["flashinfer-latent-each"]


@pytest.mark.parametrize("backend_type", [mla.MlaBackend, mla.HostMlaBackend])
def test_a_sound_backend_uses_at_most_half_its_tolerance(device, backend_type):
    spec = LayerSpec(1, 576, v_head_dim=512, latent=True)
    layer = PlanParams(spec, 4, 16, torch.bfloat16, torch.bfloat16, "NHD")
    resources = Resources(torch.empty(0, device=device).device, "triton")
    _, errors = zip(*self_test.errors(backend_type, layer, resources), strict=True)
    print(f"latent {backend_type.__name__}: {max(errors):.4f}")
    assert all(error <= self_test.TOLERANCE / 2 for error in errors)


def test_a_decode_plan_allocates_and_copies_nothing(device, strict_cuda, monkeypatch):
    monkeypatch.setattr(selector, "failure", lambda *_: None)
    engine = Engine(device, [40, 3], width=4, **LATENT)
    engine.attention.reserve(2, 3)
    with strict_cuda.counting() as counts:
        engine.attention.plan(engine.page_table, engine.lengths, 3)
    assert counts.keys() == {"launches"}
