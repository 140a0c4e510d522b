"""A caller's torch.compile must not trace our kernels, or Inductor copies the pool around them."""

import pytest
import torch

from ptx_emulator import Graph, counted
from slotwise.kernels.paging.append import FP8, append
from slotwise.kvcache import (
    FlashInferKvMetadata,
    LayerSpec,
    PagedAttention,
    PagedKvCache,
    append_kv,
)

pytestmark = pytest.mark.emulator
PAGE_TABLE, LENGTHS = torch.tensor([[3], [1]]).int(), torch.tensor([5, 2]).int()


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def by_the_kernel(_):
    slot_mapping = torch.tensor([52, 17])
    return lambda k, v, pages: append(k, v, slot_mapping, *pages)


def by_append_kv(_):
    metadata = FlashInferKvMetadata.from_page_table(PAGE_TABLE, LENGTHS, 16)
    return lambda k, v, pages: append_kv(k, v, pages, metadata)


def by_paged_attention(kv_dtype):
    attention = PagedAttention(LayerSpec(2, 64), 4, device="cpu", kv_dtype=kv_dtype)
    attention.plan(PAGE_TABLE, LENGTHS)
    return attention.append


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize(
    ("appending", "is_joint"),
    [(by_the_kernel, False), *((f, j) for f in (by_append_kv, by_paged_attention) for j in (0, 1))],
)
def test_a_compiled_append_writes_only_its_tokens(flashinfer, appending, is_joint, kv_dtype):
    k, v = new = torch.randn(2, 2, 2, 64).bfloat16()
    pool = torch.zeros(64, 2, 16, 2, 64, dtype=kv_dtype)
    compiled = torch.compile(appending(kv_dtype), fullgraph=appending is not by_the_kernel)
    with counted() as launches:
        compiled(k, v, pool if is_joint else pool.unbind(1))
    stored = pool.float()[[3, 1], :, [4, 1]].transpose(0, 1)
    assert torch.equal(stored, new.to(kv_dtype).float())
    assert pool.float().count_nonzero() == stored.count_nonzero()
    assert max(launch.stores.bytes for launch in launches) <= new.nbytes


def test_a_recorded_append_is_one_launch(flashinfer):
    new, pool = torch.ones(2, 2, 2, 64).bfloat16(), torch.zeros(4, 2, 16, 2, 64).bfloat16()
    append_to, graph = by_paged_attention(None), Graph()
    with graph.recording():
        append_to(*new, pool)
    with counted() as launches:
        graph.replay()
    assert (len(launches), graph.operators) == (1, [])


def test_a_kernel_runs_while_another_thread_compiles(flashinfer, monkeypatch):
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)  # which all threads share
    new, pool = torch.ones(2, 2, 2, 64), torch.zeros(2, 4, 16, 2, 64)
    by_the_kernel(None)(*new, pool)
    assert pool.sum() == new.sum()


def test_a_compiled_layer_attends_with_the_same_launches(flashinfer):
    (q, k, v), results = torch.randn(3, 2, 2, 64).bfloat16(), []
    for wrap in lambda layer: layer, torch.compile:
        cache = PagedKvCache(2, 2, 64, 64, device="cpu")
        step = cache.step({cache.acquire(0).request_id: 2})
        step.attend(0, q, k, v)
        with counted() as launches:
            out = wrap(lambda *qkv, step=step: step.attend(1, *qkv))(q, k, v)
        results.append((out.tolist(), [launch.name for launch in launches]))
    assert results[0] == results[1]
