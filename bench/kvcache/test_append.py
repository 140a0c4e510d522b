"""Storing new tokens' K and V: bf16, 8 heads of size 128, on shuffled pages of 16.

`append` is the one launch that `step.attend` makes, with places from the step. `append_kv` first
finds the places from CSR arrays, as the peer does with `get_batch_indices_positions` before
`append_paged_kv_cache`. The copy is one `copy_` of as many contiguous bytes. Tokens are spread
evenly over at most 64 rows. Each time is the median of 15 rounds of 50 calls, launched one by one
or replayed as a graph, a round ending when the GPU is idle.
"""

import pytest
import torch

from bench.kvcache.timing import KV_HEADS, REHEARSAL, cases, filled_cache, microseconds
from slotwise.kernels.append import append
from slotwise.kvcache import append_kv

PEER = "FlashInfer's positions and append"


@pytest.mark.parametrize("contender", ["copy", "flashinfer", "append", "append_kv"])
@pytest.mark.parametrize("mode", ["eager", "in a graph"])
@pytest.mark.parametrize("case", cases(1, 512, 16384, 65536))
def test_append(benchmark, flashinfer, device, times, record, case, mode, contender):
    tokens = 2 if case == REHEARSAL else case
    rows = min(tokens, 64)
    cache, step = filled_cache(device, [tokens // rows] * rows, room=0)
    pages, metadata, qo_indptr = cache.layer_pages(0), step.metadata, step._arrays.qo_indptr
    indptr, indices, last_page_len = metadata.arrays
    k, v = new = torch.randn(2, tokens, KV_HEADS, 128, dtype=cache.dtype, device=device)
    copied, lengths = torch.empty_like(new), metadata.lengths()

    def theirs():
        if device == "cuda":
            where = flashinfer.get_batch_indices_positions(qo_indptr, lengths, tokens)
        else:  # older interpreters cannot run that kernel
            where = step.slots, step.positions
        flashinfer.append_paged_kv_cache(k, v, *where, pages, indices, indptr, last_page_len)

    call = {
        "copy": lambda: copied.copy_(new),
        "flashinfer": theirs,
        "append": lambda: append(k, v, step.places, *pages),
        "append_kv": lambda: append_kv(k, v, pages, metadata, qo_indptr),
    }[contender]
    graph = mode == "in a graph"
    taken = times[case, mode, contender] = microseconds(benchmark, call, device, 50, graph)
    stored = [pool.flatten(0, 1)[step.places] for pool in pages]
    assert torch.equal(copied if contender == "copy" else torch.stack(stored), new)

    if contender.startswith("append"):
        work = f"{contender}, {tokens:,} tokens, {mode}"
        speed_up = times[case, mode, "flashinfer"] / taken
        record(work, speed_up, "x", peer=PEER, at_least=1, microseconds=taken)
        if graph and contender == "append" and (tokens >= 16384 or case == REHEARSAL):
            share, moved = times[case, mode, "copy"] / taken, 2 * new.nbytes / taken / 1e3
            record(work, share, "x", peer="a plain copy", at_least=0.9, gigabytes_a_second=moved)
