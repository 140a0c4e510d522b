"""What the KV cache's benchmarks share.

Each has one tiny case without the gpu marker, which rehearses it anywhere and records nothing.
"""

import pytest
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.batch import AttentionOptions

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16
ROUNDS, WARM_UP_ROUNDS = 15, 2
REHEARSAL = "rehearsal"


def cases(*real):
    return [*(pytest.param(case, marks=pytest.mark.gpu) for case in real), REHEARSAL]


def filled_cache(device, lengths, room, layers=1, head_dim=128, decode="auto"):
    """Requests of these lengths on shuffled pages, each with `room` tokens left to grow."""
    pages = sum(ceil_div(length + room, PAGE_SIZE) for length in lengths)
    cache = PagedKvCache(
        layers, KV_HEADS, head_dim, pages, PAGE_SIZE, len(lengths), max(lengths) + room,
        device=device, kernels="triton", decode=decode,
    )  # fmt: skip
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    cache._table.free_stack.copy_(order)
    for request_id in range(len(lengths)):
        cache.acquire(request_id)
    return cache, cache.step(dict(enumerate(lengths)))


def plan_of(cache, step, q):
    """The plan that `step.attend` would use, so that its parts can be timed without the append."""
    options = AttentionOptions(q.shape[2] ** -0.5, None, None)
    backend = cache._pool.attention._flashinfer
    plan = backend._chosen(step._batch, q, cache.layer_pages(0)[0], options)
    assert not isinstance(plan, str), plan
    return plan, options


def microseconds(benchmark, call, device, calls, graph):
    """The median time of one `call`, from rounds of `calls` that end when the GPU does."""
    on_gpu = device == "cuda"

    def queue():
        for _ in range(calls if on_gpu else 1):
            call()

    call()
    if graph and on_gpu:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            queue()
        queue = captured.replay

    def one_round():
        queue()
        if on_gpu:
            torch.cuda.synchronize()

    rounds, warm_up = (ROUNDS, WARM_UP_ROUNDS) if on_gpu else (1, 0)
    benchmark.pedantic(one_round, rounds=rounds, warmup_rounds=warm_up)
    return benchmark.stats["median"] / calls * 1e6
