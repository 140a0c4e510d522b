"""FlashInfer inside captured steps: real CUDA graphs on a GPU, recordings on the emulator."""

import gc

import pytest
import torch

from slotwise.kvcache import DecodeGraph
from tests.kvcache.flashinfer_harness import (
    DECODE_BACKENDS,
    Layers,
    capture_own_graph,
    flashinfer_cache,
    load,
)

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("flashinfer")]
every_backend = pytest.mark.parametrize("decode", DECODE_BACKENDS)
FULL_AND_WINDOWED = {}, {"window": 1024}


@every_backend
def test_a_replay_does_not_keep_the_schedule_of_its_capture(device, decode):
    """https://github.com/NVIDIA/TensorRT-LLM/pull/18769"""
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache, FULL_AND_WINDOWED)
    graph = DecodeGraph(cache, layers)
    load(cache, {1: 4095, 3: 9, 4: 2999})
    cache.acquire(2)
    for ids in [1, 2], [3, 4]:
        cache.set_decoding(ids)
        layers.check(graph.replay(), ids)
    assert len(graph._captures) == 1
    assert cache.attention_backends == [
        "flashinfer-unsplit" if decode == "each" else "flashinfer-device"
    ]


@every_backend
def test_a_row_that_becomes_padding_reads_no_stale_page(device, decode):
    """https://github.com/vllm-project/vllm/pull/35969"""
    cache = flashinfer_cache(device, decode, page_size=4)
    layers = Layers(cache)
    graph = DecodeGraph(cache, layers)
    load(cache, {1: 3, 2: 2, 3: 1, 4: 9})
    layers.check(graph.replay(), [1, 2, 3, 4])
    cache.release(4)
    cache.truncate(3, 0)
    layers.check(graph.replay(), [1, 2, 3, None])
    assert [cache.slot(i).position for i in (1, 2, 3)] == [5, 4, 1]


@every_backend
def test_one_recording_serves_rows_that_grow_stop_and_leave(device, decode):
    cache = flashinfer_cache(device, decode)
    layers, sampled = Layers(cache, FULL_AND_WINDOWED), torch.zeros(4, device=device).long()
    load(cache, {0: 300, 1: 30, 2: 126})
    cache.stop_when(1, length=33)
    cache.stop_when(2, tokens=[9])
    graph = DecodeGraph(cache, lambda step: (layers(step), step.retire(sampled))[0])
    for _ in range(2):
        layers.check(graph.replay(), [0, 1, 2])
    graph.replay()
    layers.check(graph.replay(), [0, None, 2])
    sampled[2] = 9
    graph.replay()
    layers.check(graph.replay(), [0, None, None])
    cache.release(1)
    load(cache, {3: 500})
    layers.check(graph.replay(), [0, None, 3])
    assert (len(graph._captures), cache.finished()) == (1, [2])


@every_backend
def test_few_requests_after_many_leave_no_stray_work_items(device, decode):
    """https://github.com/flashinfer-ai/flashinfer/issues/4002"""
    cache = flashinfer_cache(device, decode, max_slots=16, num_layers=1)
    layers = Layers(cache, [{}], tokens=16)
    load(cache, dict.fromkeys(range(16), 140))
    graph = DecodeGraph(cache, layers)
    layers.check(graph.replay(), range(16))
    for num_rows in 16, 2:
        cache.set_decoding([5, 9], num_rows)
        layers.check(graph.replay(), [5, 9])


@every_backend
def test_a_row_never_outgrows_its_plan_between_replays(device, decode):
    cache = flashinfer_cache(device, decode, num_layers=1)
    layers = Layers(cache, [{}], tokens=16)
    load(cache, {1: 40})
    graph = DecodeGraph(cache, layers, tokens_per_row=8)
    for _ in range(14):  # through the first chunk's end at 128
        layers.check(graph.replay(), {1: 8})
    assert len(graph._captures) == 1


@every_backend
def test_a_callers_own_graph_holds_for_any_length(device, decode):
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache, FULL_AND_WINDOWED)
    load(cache, {1: 5, 2: 100})
    layers(cache.decode_step())
    replay, outs = capture_own_graph(device, lambda: layers(cache.decode_step()))
    layers.check(outs, [1, 2])

    for num_rows in 3, 4, 5:  # their plans take the graph's place in memory
        cache.set_decoding([1, 2], num_rows)
        layers(cache.decode_step())

    load(cache, {1: 5000})
    cache.set_decoding([1, 2])
    replay()
    layers.check(outs, [1, 2])
    layers.check(layers(cache.decode_step()), [1, 2])


def test_a_graph_outlives_the_steps_between_its_replays(device):
    cache = flashinfer_cache(device)
    layers = Layers(cache, FULL_AND_WINDOWED)
    load(cache, {1: 520, 2: 5})
    graph = DecodeGraph(cache, layers)
    graph.replay()
    layers(cache.step({1: 1}))
    gc.collect()
    load(cache, {2: 900})
    layers.check(graph.replay(), [1, 2])
    assert len(graph._captures) == 1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused(device):
    cache = flashinfer_cache(device)
    layers = Layers(cache)
    load(cache, {1: 5})
    step = cache.decode_step()
    layers(step)
    with pytest.raises(RuntimeError, match="only together with its `decode_step`"):
        capture_own_graph(device, lambda: layers(step))
    windowed = Layers(cache, [{"window": 9}])
    with pytest.raises(RuntimeError, match="same size through the same layers"):
        capture_own_graph(device, lambda: windowed(cache.decode_step()))


def test_no_step_waits_for_the_gpu(device):
    cache = flashinfer_cache(device)
    layers = Layers(cache, FULL_AND_WINDOWED)
    load(cache, {1: 5, 2: 3000})
    layers(cache.decode_step())
    torch.cuda.set_sync_debug_mode("error")
    try:
        layers(cache.step({1: 5, 2: 1}))
        outs = layers(cache.decode_step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    layers.check(outs, [1, 2])
