import pytest
import torch

from slotwise.kernels.paging.append import FP8, append
from slotwise.kvcache.attention import torch_attention
from tests.kvcache.reference import assert_attends, fill, make_cache, random_qkv

OPTIONS = [{}, {"scale": 0.7}, {"window": 1}, {"window": 6}, {"soft_cap": 1.5, "window": 9}]


def attend_and_check(cache, step, counts, options):
    """Against what was passed in, so that the cache's own `read` is checked too."""
    for layer, own in enumerate((options, {})):
        q, k, v = random_qkv(cache, step.num_tokens)
        out = step.attend(layer, q, k, v, **own)
        parts = (x.split(list(counts.values())) for x in (out, q, k, v))
        for request, out_part, q_part, *new in zip(counts, *parts, strict=True):
            stored = cache.read(request, layer)
            assert all(torch.equal(a[-len(b) :], b) for a, b in zip(stored, new, strict=True))
            assert_attends(out_part, q_part, *stored, **own)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("layout", "dtype", "page_size"),
    [("NHD", torch.float32, 4), ("HND", torch.float16, 3), ("NHD", torch.bfloat16, 1)],
)
def test_mixed_batches(device, monkeypatch, layout, dtype, page_size, options):
    monkeypatch.setattr(torch_attention, "_QUERIES_AT_ONCE", 8)
    sizes = {"num_pages": 160, "max_seq_len": 128, "page_size": page_size}
    cache = make_cache(device, "auto", layout=layout, dtype=dtype, **sizes)
    for request in range(4):
        cache.acquire(request)
    for counts in {0: 13, 1: 70, 2: 1}, {2: 11, 1: 1, 0: 11, 3: 1}:
        attend_and_check(cache, cache.step(counts), counts, options)
    attend_and_check(cache, cache.decode_step(), dict.fromkeys(range(4), 1), options)
    attend_and_check(cache, cache.decode_step(3), dict.fromkeys(range(4), 3), options)


def test_nan_in_the_unused_end_of_a_page_stays_there(device, kernels):
    cache = make_cache(device, kernels)
    fill(cache, {0: 12})
    step = cache.decode_step()
    assert step.metadata.paged_kv_indptr.tolist() == [0, 4]
    assert step.metadata.paged_kv_last_page_len.tolist() == [1]
    attend_and_check(cache, step, {0: 1}, {})


def test_padding_rows_store_nothing_and_get_zeros(device, kernels):
    cache = make_cache(device, kernels)
    fill(cache, dict.fromkeys(range(5), 2))
    cache.set_decoding(range(5), num_rows=8)
    first_token, written = cache.read(0, 0)[0][0], cache.pool.tensor.isfinite().sum()
    q, k, v = random_qkv(cache, 8)
    out = cache.decode_step().attend(0, q, k, v)
    assert cache.pool.tensor.isfinite().sum() == written + 2 * k[:5].numel()
    assert torch.equal(cache.read(0, 0)[0][0], first_token)
    assert out[5:].eq(0).all()
    assert_attends(out[4:5], q[4:5], *cache.read(4, 0))


def test_an_expired_nan_is_never_read(device):
    cache = make_cache(device, "auto", page_size=32, num_pages=280, max_seq_len=4352)
    cache.acquire(0)
    cache.acquire(1)
    step = cache.step({0: 4351, 1: 2100})
    _, k, v = random_qkv(cache, step.num_tokens)
    k[256] = v[256] = torch.nan
    append.using(cache.kernels)(k, v, step.places, *cache.layer_pages(0))
    q, k, v = random_qkv(cache, 2)
    out = cache.decode_step().attend(0, q, k, v, window=4095)
    assert_attends(out[:1], q[:1], *(x[257:] for x in cache.read(0, 0)))
    assert_attends(out[1:], q[1:], *cache.read(1, 0))


def test_steps_that_are_queued_together_keep_their_own_lengths(device):
    cache = make_cache(device, "auto", num_pages=260, max_seq_len=512)
    for request in range(4):
        cache.acquire(request)
    first, second = random_qkv(cache, 501), random_qkv(cache, 501)
    if device != "cpu":
        torch.cuda._sleep(10**8)
    outs = (
        cache.step({0: 1, 1: 500}).attend(0, *first),
        cache.step({2: 500, 3: 1}).attend(0, *second),
    )
    assert_attends(outs[0][1:], *(x[1:] for x in first))
    assert_attends(outs[1][:500], *(x[:500] for x in second))


def test_fp8_scales_are_honoured_and_large_values_saturate(device, kernels):
    cache = make_cache(device, kernels, kv_dtype=FP8, k_scale=0.25, v_scale=[0.5, 2.0])
    cache.acquire(0)
    q, k, v = random_qkv(cache, 6)
    v[0], k[5, 0, 0] = 1, -1e6
    step = cache.step({0: 6})
    out = step.attend(0, q, k, v)
    page = int(step.metadata.paged_kv_indices[0])
    assert cache.layer_pages(0)[1][page, 0].float().eq(2).all()
    assert out[0].eq(1).all()
    stored_k, stored_v = cache.read(0, 0)
    torch.testing.assert_close(stored_k, k.clamp(min=-112), rtol=2**-4, atol=2**-10)
    assert_attends(out, q, stored_k, stored_v)
    q, k, v = random_qkv(cache, 1)
    assert_attends(cache.decode_step().attend(0, q, k, v), q, *cache.read(0, 0))
