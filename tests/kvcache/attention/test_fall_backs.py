"""What happens when FlashInfer refuses or misbehaves."""

import importlib
import sys

import pytest
import torch

from slotwise.kernels.planning.schedule import write_schedule
from slotwise.kvcache import DecodeGraph, FlashInferKvMetadata, LayerSpec, paged_attention
from slotwise.kvcache.attention import fa2, selector, self_test
from slotwise.kvcache.attention.backend import FlashInferBackend, Resources, load_flashinfer
from slotwise.kvcache.attention.spec import PlanParams
from tests.kvcache.flashinfer_harness import FP8, Layers, flashinfer_cache, load
from tests.kvcache.reference import assert_attends

pytestmark = pytest.mark.usefixtures("flashinfer")


def schedule_with(monkeypatch, write):
    monkeypatch.setitem(write_schedule.functions, "triton", write)


def decode_twice(cache, warning, backend, options=({}, {})):
    """The first step warns once, the second not at all, and both are right."""
    layers = Layers(cache, options)
    load(cache, {1: 700, 2: 3})
    with pytest.warns(UserWarning, match=warning) as given:
        layers.check(layers(cache.decode_step()), [1, 2])
    assert [each.category for each in given].count(UserWarning) == 1
    layers.check(layers(cache.decode_step()), [1, 2])
    assert cache.attention_backends == backend


def write_nothing(*_):
    pass


def drop_second_chunks(qo_indptr, csr, schedule):
    write_schedule(qo_indptr, csr, schedule)
    keep_only(schedule, schedule.info.kv_tile_indices_offset, lambda chunk: chunk != 1)


def drop_second_tiles(qo_indptr, csr, schedule):
    write_schedule(qo_indptr, csr, schedule)
    keep_only(schedule, schedule.info.qo_tile_indices_offset, lambda tile: tile != 1)


def keep_only(schedule, offset, is_kept):
    count = schedule.info.padded_batch_size
    valid = schedule.workspace[schedule.info.block_valid_mask_offset :][:count]
    valid *= is_kept(schedule.ints(offset, count))


def halve_the_chunks(qo_indptr, csr, schedule):
    write_schedule(qo_indptr, csr, schedule)
    schedule.ints(schedule.info.kv_chunk_size_ptr_offset, 1).floor_divide_(2)


def leave_padding_unwritten(qo_indptr, csr, schedule):
    write_schedule(qo_indptr, csr, schedule._replace(merges_padding=False))


def drop_long_rows_of_two_schedules(qo_indptr, csr, schedule):
    write_schedule(qo_indptr, csr, schedule._replace(min_query_len=100 * schedule.min_query_len))


@pytest.mark.parametrize(
    "write",
    [
        write_nothing, drop_second_chunks, drop_second_tiles, halve_the_chunks,
        leave_padding_unwritten, drop_long_rows_of_two_schedules,
    ],
)  # fmt: skip
def test_a_wrong_schedule_falls_back_to_flashinfers_plan(device, monkeypatch, write):
    schedule_with(monkeypatch, write)
    warning = r"flashinfer-each, not flashinfer-device \(it differs from torch attention"
    decode_twice(flashinfer_cache(device), warning, ["flashinfer-each"])


def test_a_wrong_schedule_leaves_a_graph_unsplit(device, monkeypatch):
    schedule_with(monkeypatch, drop_second_chunks)
    cache = flashinfer_cache(device)
    graph = DecodeGraph(cache, layers := Layers(cache))
    load(cache, {1: 5})
    with pytest.warns(UserWarning, match="flashinfer-unsplit, not flashinfer-device"):
        layers.check(graph.replay(), [1])
    load(cache, {1: 700})
    layers.check(graph.replay(), [1])
    assert cache.attention_backends == ["flashinfer-unsplit"]


def test_a_graph_uses_torch_when_no_schedule_is_right(device, monkeypatch):
    schedule_with(monkeypatch, write_nothing)
    cache = flashinfer_cache(device)
    layers = Layers(cache)
    load(cache, {1: 700})
    with pytest.warns(UserWarning, match="a graph cannot decode with .* or flashinfer-unsplit"):
        layers.check(DecodeGraph(cache, layers).replay(), [1])
    assert cache.attention_backends == ["torch"]


def test_an_unknown_release_is_not_reached_into(device, monkeypatch):
    monkeypatch.setattr(load_flashinfer(), "__version__", "0.8.0")
    decode_twice(flashinfer_cache(device), "not for 0.8.0", ["flashinfer-each"])


@pytest.mark.parametrize("removed", ["once", "xqa"])
def test_a_removed_backend_is_refused_by_name(device, removed):
    with pytest.raises(ValueError, match=f"'auto', 'device', 'each', not '{removed}'"):
        flashinfer_cache(device, removed)


@pytest.mark.parametrize(
    ("changes", "reason"), [({"dtype": torch.float32}, "float32"), ({"head_dim": 80}, "not 80")]
)
def test_torch_serves_what_flashinfer_refuses(device, changes, reason):
    decode_twice(flashinfer_cache(device, **changes), f"using torch .*{reason}", ["torch"])


def test_torch_serves_when_flashinfer_cannot_be_imported(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(selector, "load_flashinfer", load_flashinfer.__wrapped__)
    decode_twice(flashinfer_cache(device), "using torch .*ModuleNotFoundError", ["torch"])


def test_a_failed_build_keeps_the_compilers_message(device, monkeypatch):
    command = "/usr/local/bin/nvcc -isystem /usr/local/include -O3 -c a.cu -o a.cuda.o"
    complaint = "a.cu:3:10: fatal error: cuda_runtime.h: No such file or directory"

    def build(*_):
        lines = "Ninja build failed.", f"[1/9] {command}", "FAILED: a.cuda.o", command, complaint
        raise RuntimeError("\n".join(lines))

    monkeypatch.setattr(
        importlib.import_module("flashinfer.prefill"), "get_batch_prefill_module", build
    )
    warning = rf"\(RuntimeError: Ninja build failed.\nFAILED: a.cuda.o\n{complaint}\)$"
    decode_twice(flashinfer_cache(device), warning, ["torch"])


def test_flashinfers_own_plan_is_checked_too(device, monkeypatch):
    run = FlashInferBackend.run

    def run_with_larger_queries(self, batch, params, out):
        return run(self, batch, params._replace(q=params.q * 1.1), out)

    monkeypatch.setattr(FlashInferBackend, "run", run_with_larger_queries)
    decode_twice(flashinfer_cache(device), r"flashinfer-each \(it differs from torch", ["torch"])


@pytest.mark.parametrize(
    "backend_type", [fa2.Fa2Backend, fa2.UnsplitFa2Backend, fa2.HostFa2Backend]
)
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "window", "soft_cap"),
    [
        (torch.bfloat16, torch.bfloat16, None, None),
        (torch.bfloat16, torch.bfloat16, 300, None),
        (torch.bfloat16, FP8, None, None),
        (torch.float16, torch.float16, 300, 2.0),
    ],
    ids=str,
)
def test_a_sound_backend_uses_at_most_half_its_tolerance(
    device, backend_type, dtype, kv_dtype, window, soft_cap
):
    """Run with -s to see the errors."""
    layer = PlanParams(LayerSpec(2, 64, window, soft_cap), 6, 16, dtype, kv_dtype, "NHD")
    resources = Resources(torch.empty(0, device=device).device, "triton")
    _, errors = zip(*self_test.errors(backend_type, layer, resources), strict=True)
    print(f"{backend_type.__name__}, {dtype}, {kv_dtype}, {window=}: {max(errors):.4f}")
    assert all(error <= self_test.TOLERANCE / 2 for error in errors)


def test_torch_serves_an_unaligned_pool(device):
    pools = torch.randn(2, 3, 4, 1, 65, device=device).bfloat16()[..., :64]
    table = torch.tensor([[1, 2]], device=device)
    metadata = FlashInferKvMetadata.from_page_table(table, torch.tensor([7]), 4)
    q = torch.randn(1, 2, 64, device=device).bfloat16()
    with pytest.warns(UserWarning, match="16-byte aligned"):
        out = paged_attention(q, tuple(pools), metadata)
    assert_attends(out, q, *pools[:, 1:].flatten(1, 2)[:, :7])


def test_running_out_of_memory_condemns_no_backend(device, monkeypatch):
    cache = flashinfer_cache(device)
    layers = Layers(cache)
    load(cache, {1: 5})
    step = cache.decode_step()

    def prepare(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(fa2.Fa2Backend, "_plan", prepare)
        with pytest.raises(torch.OutOfMemoryError):
            layers(step)
    layers.check(layers(step), [1])
    assert cache.attention_backends == ["flashinfer-device"]


def test_the_self_test_leaves_the_callers_random_numbers_alone(device):
    cache = flashinfer_cache(device)
    layers = Layers(cache)
    load(cache, {1: 5})
    state = torch.get_rng_state()
    layers(cache.decode_step())
    assert torch.equal(torch.get_rng_state(), state)


def test_fa2_loses_keys_beyond_its_schedule(device, monkeypatch):
    """Or the tests above could not fail."""
    cache = flashinfer_cache(device)
    layers = Layers(cache)
    load(cache, {1: 10})
    layers(cache.decode_step())
    monkeypatch.setattr(fa2.Fa2Backend, "_plan", write_nothing)
    load(cache, {1: 116})
    layers.check(layers(cache.decode_step()), [1])
    with pytest.raises(AssertionError, match="exceed"):
        layers.check(layers(cache.decode_step()), [1])
