import pytest
import torch

from slotwise.kvcache import PagedKvCache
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
