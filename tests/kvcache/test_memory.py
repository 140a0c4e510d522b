import pytest
import torch

from slotwise.kvcache import LayerSpec, PagedAttention, PagedKvCache, paged_attention
from slotwise.kvcache.attention import plan_layout
from slotwise.kvcache.testing import random_batch, reference_attention
from tests.kvcache.flashinfer_harness import assert_rows_close
from tests.kvcache.own_engine import LATENT, Engine
from tests.memory import bytes_held

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def assert_returns_the_values(step, device):
    """Each row's values are constant, so attention must return them."""
    qkv = torch.randn(step.num_tokens, HEADS + 2 * KV_HEADS, HEAD_DIM, device=device).bfloat16()
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
    values = (1 + step.slots % 8).bfloat16()[:, None, None]
    assert torch.allclose(step.attend(0, q, k, v.copy_(values)), values, rtol=0.02)


@pytest.mark.slow
def test_tables_and_workspaces_take_under_a_hundredth_of_a_pool_of_8_gib(flashinfer, device):
    def serve():
        cache = PagedKvCache(1, KV_HEADS, HEAD_DIM, 4096, max_slots=256, device=device)
        prompts = {cache.acquire(slot).request_id: 1 for slot in range(256)}
        assert_returns_the_values(cache.step(prompts), device)
        for power in range(9):
            cache.set_decoding(range(1 << power))
            assert_returns_the_values(cache.decode_step(), device)
        return cache

    cache, held = bytes_held(serve)
    layer = sum(pool.nbytes for pool in cache.layer_pages(0))
    # Only the pool grows with the layers, so one of them stands for 32.
    assert 0 < held - layer <= 0.01 * 32 * layer


@pytest.mark.parametrize(
    "spec",
    [LayerSpec(2, 64), LayerSpec(1, 512 + 64, v_head_dim=512, latent=True)],
    ids=["fa2", "mla"],
)
def test_a_backend_keeps_no_scratch_memory(flashinfer, device, spec):
    def serve():
        attention = PagedAttention(spec, 8, max_rows=4, max_seq_len=640, device=device)
        attention.reserve(4, 4)
        return attention

    _, held = bytes_held(serve)
    assert 0 < held < 1 << 20  # These are its schedules and page indices.


@pytest.mark.parametrize("layer", [{}, {"window": 40}, LATENT], ids=["full", "window", "mla"])
def test_what_the_scratch_memory_held_before_changes_nothing(
    flashinfer, device, monkeypatch, layer
):
    fresh = plan_layout.float_workspace
    monkeypatch.setattr(
        plan_layout, "float_workspace", lambda *args: fresh(*args).fill_(255)
    )  # NaN
    engine, counts = Engine(device, [640, 0, 9, 300], **layer), [3, 2, 0, 40]
    inputs, starts = engine.inputs(50), torch.tensor([0, 3, 5, 5, 45], device=device)
    engine.attention.plan(engine.page_table, engine.lengths, qo_indptr=starts, max_query_len=40)
    engine.check(engine.layer(*inputs), inputs, counts)
    inputs = engine.inputs(4)
    engine.attention.plan(engine.page_table, engine.lengths)
    engine.check(engine.layer(*inputs), inputs, 1)


@pytest.mark.usefixtures("strict_cuda")
def test_attention_on_two_streams_shares_no_memory(flashinfer, device):
    """The strict device would report two streams that write one schedule or scratch as a race."""
    shape = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 64, "device": device}
    batches = [random_batch([1, 2], [600, n], **shape) for n in (9, 300)]
    expected = [reference_attention(*batch) for batch in batches]
    for batch in batches:
        paged_attention(*batch)  # Its metadata now holds a plan of a third stream.
    streams, outs = [torch.cuda.Stream(device) for _ in batches], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream(device))
    for stream, batch in list(zip(streams, batches, strict=True)) * 2:
        with torch.cuda.stream(stream):
            outs.append(paged_attention(*batch))
    torch.cuda.synchronize(device)
    for out, wanted in zip(outs, expected * 2, strict=True):
        assert_rows_close(out, wanted)
