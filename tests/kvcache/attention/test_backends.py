"""Every FlashInfer backend against fp64. Modules take minutes to build, so few are used."""

import numpy as np
import pytest
import torch

from slotwise.kvcache import FlashInferKvMetadata, PrefixIndex, paged_attention
from tests.kvcache.flashinfer_harness import (
    DECODE_BACKENDS,
    FP8,
    HEADS,
    KV_HEADS,
    Layers,
    assert_rows_close,
    flashinfer_cache,
    load,
    noise,
)
from tests.kvcache.reference import dense_attention

pytestmark = pytest.mark.usefixtures("flashinfer")
every_backend = pytest.mark.parametrize("decode", DECODE_BACKENDS)

UNLIKE_LAYERS = {}, {"scale": 0.05}, {"window": 40}, {"window": 1}


@pytest.mark.parametrize(("layout", "page_size"), [("NHD", 1), ("HND", 3), ("NHD", 16)])
def test_prefill_chunks_and_decode_mix_in_one_step(device, layout, page_size):
    sizes = {"num_layers": len(UNLIKE_LAYERS), "page_size": page_size, "num_pages": 1024}
    cache = flashinfer_cache(device, layout=layout, **sizes)
    layers = Layers(cache, UNLIKE_LAYERS, tokens=80)
    load(cache, {1: 600, 2: 33})
    cache.acquire(3)
    for new_tokens in {3: 50, 1: 20, 2: 1}, {1: 2}:
        layers.check(layers(cache.step(new_tokens)), new_tokens)
    assert cache.attention_backends == ["flashinfer-prefill"]


@every_backend
@pytest.mark.parametrize(("layout", "kernels"), [("NHD", "triton"), ("HND", "torch")])
def test_decode_across_page_and_chunk_edges(device, decode, layout, kernels):
    cache = flashinfer_cache(device, decode, kernels, layout=layout, num_layers=len(UNLIKE_LAYERS))
    layers = Layers(cache, UNLIKE_LAYERS)
    load(cache, {1: 126, 2: 15, 3: 1023})
    cache.acquire(4)
    cache.set_decoding([3, 4, 1, 2], num_rows=5)
    for _ in range(3):
        layers.check(layers(cache.decode_step()), [3, 4, 1, 2, None])
    assert cache.attention_backends == [f"flashinfer-{decode}"]


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (9, 3), (7, 1), (24, 1), (71, 1)])
def test_head_counts(device, heads, kv_heads):
    cache = flashinfer_cache(device, num_layers=1, num_kv_heads=kv_heads)
    layers = Layers(cache, [{}], heads=heads)
    load(cache, {1: 700, 2: 5})
    layers.check(layers(cache.step({1: 5, 2: 3})), {1: 5, 2: 3})
    layers.check(layers(cache.decode_step()), [1, 2])
    layers.check(layers(cache.decode_step(3)), {1: 3, 2: 3})
    assert cache.attention_backends == ["flashinfer-device", "flashinfer-prefill"]


@every_backend
def test_float16_with_windows_and_soft_caps(device, decode):
    cache = flashinfer_cache(device, decode, dtype=torch.float16)
    options = {"window": 300, "soft_cap": 1.5, "scale": 0.3}, {"window": 129, "soft_cap": 30.0}
    layers = Layers(cache, options, tokens=48, tolerance=0.002)
    load(cache, {1: 2000, 2: 126})
    layers.check(layers(cache.step({1: 40, 2: 1})), {1: 40, 2: 1})
    layers.check(layers(cache.decode_step()), [1, 2])
    layers.check(layers(cache.decode_step(7)), {1: 7, 2: 7})


def test_a_mixed_step_that_fills_the_gpu_still_splits_its_decoding_rows(device):
    kv_heads = torch.cuda.get_device_properties(device).multi_processor_count // 2
    cache = flashinfer_cache(device, num_layers=1, num_kv_heads=kv_heads, num_pages=64)
    layers, new_tokens = (
        Layers(cache, [{}], tokens=270, heads=kv_heads),
        {1: 1, 2: 130, 3: 1, 4: 129},
    )
    load(cache, {1: 400, 2: 3, 3: 9, 4: 1})
    layers.check(layers(step := cache.step(new_tokens)), new_tokens)
    short, long = next(each for each in step._batches[0].plans.values() if isinstance(each, list))
    assert (short.info.cta_tile_q, long.info.cta_tile_q) == (16, 128)
    assert short.ints(short.info.kv_chunk_size_ptr_offset, 1) < 400


def test_forks_cuts_and_shared_prefixes(device):
    cache, tokens = flashinfer_cache(device), list(range(70))
    layers, prefixes = Layers(cache, tokens=40), PrefixIndex(cache)
    load(cache, {0: 70})
    keys, _ = cache.read(0, 1)
    prefixes.publish(0, tokens)
    cache.fork(0, 1)
    cache.truncate(1, 37)
    cache.acquire(2)
    assert prefixes.reuse(2, tokens) == 64
    layers.check(layers(cache.decode_step()), [0, 1, 2])
    layers.check(layers(cache.step({1: 30, 2: 5})), {1: 30, 2: 5})
    for request, shared in enumerate([70, 37, 64]):
        assert torch.equal(cache.read(request, 1)[0][:shared], keys[:shared])


def test_a_batch_that_fills_the_gpu_needs_no_schedule(device):
    rows = torch.cuda.get_device_properties(device).multi_processor_count + 1
    cache = flashinfer_cache(device, max_slots=rows)
    layers = Layers(cache, [{}, {"window": 40}], tokens=rows)
    load(cache, dict.fromkeys(range(rows - 1), 2))
    cache.set_decoding(range(rows - 1), num_rows=rows)
    layers(cache.decode_step())
    load(cache, {0: 3000})
    layers.check(layers(cache.decode_step()), [*range(rows - 1), None])
    layers = Layers(cache, layers.options, tokens=2 * rows)
    layers.check(layers(cache.decode_step(2)), dict.fromkeys([*range(rows - 1), None], 2))
    assert cache.attention_backends == ["flashinfer-unsplit"]


@every_backend
def test_drafts_are_verified_and_rolled_back(device, decode):
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache, [{}, {"window": 40}])
    load(cache, {1: 126, 2: 500})
    step = cache.decode_step(tokens_per_row=4)
    layers.check(layers(step), {1: 4, 2: 4})
    step.rollback(torch.tensor([1, 3], device=device))
    # The host now knows only bounds on the lengths.
    layers.check(layers(cache.decode_step(tokens_per_row=4)), {1: 4, 2: 4})
    assert [cache.slot(i).position for i in (1, 2)] == [131, 507]
    assert cache.attention_backends == [f"flashinfer-{decode}"]


@every_backend
def test_a_retired_row_gives_zeros(device, decode):
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache)
    load(cache, {1: 300, 2: 400})
    cache.stop_when(1, tokens=[9])
    step = cache.decode_step()
    layers(step)
    step.retire(torch.tensor([9, 9], device=device))
    layers.check(layers(cache.decode_step()), [None, 2])


@every_backend
def test_queries_with_any_strides(device, decode):
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache)
    load(cache, {1: 20, 2: 200})
    fused = noise(cache, 8, 3 * HEADS)
    unaligned = fused.flatten()[1:][: 8 * HEADS * 64].view(8, HEADS, 64)
    by_dimension = fused[:, :HEADS].mT.contiguous().mT
    for layers.q in fused[:, HEADS : 2 * HEADS], unaligned, by_dimension:
        layers.check(layers(cache.decode_step()), [1, 2])
        layers.check(layers(cache.step({1: 3})), {1: 3})


def test_queries_that_lie_more_than_32_bits_apart(device):
    cache = flashinfer_cache(device)
    layers = Layers(cache, tokens=5)
    load(cache, {1: 20, 2: 200})
    size = (1 << 32) + HEADS * 64  # in memory that is mostly never touched
    memory = torch.from_numpy(np.zeros(size, np.int16)) if device == "cpu" else None
    memory = layers.q.new_zeros(size) if memory is None else memory.view(torch.bfloat16)
    layers.q = memory.as_strided(layers.q.shape, (1 << 30, 64, 1)).copy_(layers.q)
    layers.check(layers(cache.step({1: 4, 2: 1})), {1: 4, 2: 1})


def test_plans_made_in_inference_mode_serve_outside_it(device):
    cache = flashinfer_cache(device, kernels="torch")
    layers = Layers(cache)
    load(cache, {1: 200})
    for inference in True, False:
        with torch.inference_mode(inference):
            layers.check(layers(cache.decode_step()), [1])
            layers.check(layers(cache.step({1: 3})), {1: 3})


def test_two_batches_of_an_own_pool_take_turns(device):
    cache = flashinfer_cache(device)
    pool = torch.stack([noise(cache, 40 * 16, KV_HEADS).unflatten(0, (40, 16)) for _ in "kv"], 1)
    table = torch.randperm(40, device=device).view(2, 20)
    q, qo_indptr = noise(cache, 5, HEADS), torch.tensor([0, 3, 5])
    batches = [
        (lengths, FlashInferKvMetadata.from_page_table(table, torch.tensor(lengths), 16))
        for lengths in ([300, 17], [0, 320])
    ]
    for lengths, metadata in batches * 2:
        out = paged_attention(q, pool, metadata, qo_indptr)
        for row, own in enumerate((slice(0, 3), slice(3, 5))):
            k, v = pool[table[row]].transpose(0, 1).flatten(1, 2)[:, : lengths[row]]
            assert_rows_close(out[own], dense_attention(q[own], k, v) if len(k) else 0 * q[own])


@every_backend
def test_nan_in_the_last_pages_unused_end_stays_there(device, decode):
    """https://github.com/flashinfer-ai/flashinfer/issues/941"""
    cache = flashinfer_cache(device, decode, page_size=4)
    layers = Layers(cache)
    load(cache, {1: 12})
    step = cache.decode_step()
    layers.check(layers(step), [1])
    assert step.metadata.paged_kv_indptr.tolist() == [0, 4]
    assert step.metadata.paged_kv_last_page_len.tolist() == [1]
    assert cache.layer_pages(0)[1][step.metadata.paged_kv_indices[3], 1:].isnan().all()


@every_backend
def test_steps_queued_behind_a_stalled_stream_keep_their_own_plans(device, decode):
    """https://github.com/sgl-project/mini-sglang/pull/103"""
    cache = flashinfer_cache(device, decode)
    layers = Layers(cache)
    load(cache, {1: 1, 2: 500, 3: 500, 4: 1})

    def run(first, second):
        cache.set_decoding([first, second])
        return layers(cache.decode_step())

    run(1, 2), layers(cache.step({1: 1, 2: 1}))
    load(cache, {5: 1, 6: 500, 7: 500, 8: 1})
    if device != "cpu":
        torch.cuda._sleep(200_000_000)
    outs = run(1, 2), run(3, 4), layers(cache.step({5: 1, 6: 1})), layers(cache.step({7: 1, 8: 1}))
    for out, ids in zip(outs, ([1, 2], [3, 4], [5, 6], [7, 8]), strict=True):
        layers.check(out, ids)


@every_backend
def test_nan_just_outside_the_window_stays_there(device, decode):
    """https://github.com/vllm-project/vllm/pull/53628"""
    cache = flashinfer_cache(device, decode, num_layers=1, page_size=32)
    layers = Layers(cache, [{"window": 4095}])
    load(cache, {1: 4351})
    step = cache.decode_step()
    for pages in cache.layer_pages(0):
        pages[step.metadata.paged_kv_indices[:8].long()] = torch.nan
        pages[step.metadata.paged_kv_indices[8], 0] = torch.nan
    (out,) = layers(step)
    k, v = cache.read(1, 0)
    assert k[256].isnan().all()
    assert_rows_close(out, dense_attention(layers.q[:1], k[257:], v[257:]))


@every_backend
def test_fp8_scales_apply_on_every_path(device, decode):
    """https://github.com/flashinfer-ai/flashinfer/issues/4979"""
    scales = {"kv_dtype": FP8, "k_scale": [0.25, 2.0], "v_scale": [0.5, 4.0]}
    cache = flashinfer_cache(device, decode, **scales)
    layers = Layers(cache)
    load(cache, {1: 300, 2: 7})
    layers.check(layers(cache.step({1: 4, 2: 2})), {1: 4, 2: 2})
    layers.check(layers(cache.decode_step()), [1, 2])

    layers.v.fill_(1)
    for request_id in 3, 4:
        cache.acquire(request_id)
    cache.set_decoding([4])
    for take_step in lambda: cache.step({3: 1}), cache.decode_step:
        step = take_step()
        for out in layers(step):
            assert_rows_close(out, torch.ones_like(out), layers.tolerance)
        assert cache.layer_pages(0)[1].flatten(0, 1)[int(step.places[0])].float().eq(2).all()
    names = ["each"] if decode == "each" else ["device", "prefill"]
    assert cache.attention_backends == [f"flashinfer-{name}" for name in names]
