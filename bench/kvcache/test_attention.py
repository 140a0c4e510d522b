"""Decode attention alone: bf16, 32 query and 8 KV heads of size 128, on shuffled pages of 16.

The peer is FlashInfer's tensor-core decode, planned for these very lengths just before. Planning is
left out on both sides: the bookkeeping benchmark has it. Calls cycle through four layers, so that
K and V come from memory and not from L2. Each time is the median of 15 replays of a graph of 40
calls, and the output is compared with the peer's. A figure is our time over the peer's.
"""

import pytest
import torch

from bench.kvcache.timing import (
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    REHEARSAL,
    cases,
    filled_cache,
    microseconds,
    plan_of,
)
from tests.kvcache.flashinfer_harness import NO_FALL_BACK, assert_rows_close

LAYERS = 4
EVEN = {
    "1 row of 16k": [16384],
    "16 rows of 4k": [4096] * 16,
    "32 rows of 4k": [4096] * 32,
    "256 rows of 1k": [1024] * 256,
}
SKEWED = {
    "1 row of 32k among 15 of 512": [32768] + [512] * 15,
    "16 rows from 512 to 8k": list(range(512, 8193, 512)),
}
BACKENDS = {"device": "planned on the device", "once": "planned once", "xqa": "XQA"}


@NO_FALL_BACK
@pytest.mark.parametrize("contender", ["fresh", *BACKENDS])
@pytest.mark.parametrize("case", cases(*EVEN, *SKEWED))
def test_decode_attention(benchmark, flashinfer, device, times, record, case, contender):
    lengths = [140, 9] if case == REHEARSAL else (EVEN | SKEWED)[case]
    decode = "each" if contender == "fresh" else contender
    cache, _ = filled_cache(device, [length - 1 for length in lengths], 1, LAYERS, decode=decode)
    cache._pool.tensor.normal_()
    q = torch.randn(len(lengths), HEADS, 128, dtype=cache.dtype, device=device)
    step, pools = cache.decode_step(), [cache.layer_pages(layer) for layer in range(LAYERS)]

    scratch = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
    fresh = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        scratch, use_tensor_cores=True, backend="fa2"
    )
    fresh.plan(*step.metadata.arrays, HEADS, KV_HEADS, 128, PAGE_SIZE, q_data_type=cache.dtype)
    plan, options = (None, None) if contender == "fresh" else plan_of(cache, step, q)

    def attend(pages):
        return plan.attend(step._batch, q, pages, options) if plan else fresh.run(q, pages)

    assert_rows_close(attend(pools[0]), fresh.run(q, pools[0]))
    every_layer = microseconds(benchmark, lambda: list(map(attend, pools)), device, 10, graph=True)
    taken = times[case, contender] = every_layer / LAYERS
    if plan:
        target = {"device": 1.03, "once": 1.05 if case in EVEN else None}.get(contender)
        read = sum(lengths) * 2 * KV_HEADS * 128 * q.itemsize / taken / 1e3
        record(
            f"Decode attention time, {BACKENDS[contender]}, {case}",
            taken / times[case, "fresh"],
            "x",
            peer="a fresh plan",
            at_most=target,
            backend=plan.name,
            microseconds=taken,
            gigabytes_a_second=read,
        )
