"""One decode step's bookkeeping: taking pages, CSR arrays, positions and the attention plan.

Rows start at 4,096 tokens, with 32 query and 8 KV heads of size 64, on pages of 16. The peer does
the same in NumPy, uploads from pinned memory, and calls FlashInfer's `plan` or `fast_decode_plan`;
the faster of the two counts. It cannot be captured, so the graph is compared with the eager peer.
Each time is the median of 15 rounds of 50 steps, a round ending when the GPU is idle.

Memory is what torch holds for a cache of 32 layers, 256 slots and 4,096 pages (8 GiB) after a
prefill and decode steps of nine sizes, less the pool, the page table and FlashInfer's workspaces.
"""

import gc

import numpy as np
import pytest
import torch

from bench.kvcache.timing import (
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    REHEARSAL,
    ROUNDS,
    WARM_UP_ROUNDS,
    cases,
    filled_cache,
    microseconds,
    plan_of,
)
from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from tests.kvcache.flashinfer_harness import NO_FALL_BACK
from tests.kvcache.flashinfer_stand_in import StandIn

pytestmark = NO_FALL_BACK

HEAD_DIM, STEPS = 64, 50
ROOM = (ROUNDS + WARM_UP_ROUNDS) * STEPS + PAGE_SIZE
PEERS = "plan", "fast_decode_plan"


class HostBookkeeping:
    """Page tables on the host, as vLLM and SGLang keep them."""

    def __init__(self, flashinfer, device, rows, length, fast):
        width = ceil_div(length + ROOM, PAGE_SIZE)
        self.free = np.random.default_rng(0).permutation(rows * width).astype(np.int32)
        self.taken = rows * ceil_div(length, PAGE_SIZE)
        self.table = np.zeros((rows, width), np.int32)
        self.table[:, : self.taken // rows] = self.free[: self.taken].reshape(rows, -1)
        self.lengths, self.rows = np.full(rows, length, np.int32), np.arange(rows)
        # indptr, indices, last_page_len, then positions and places together
        sizes = rows + 1, rows * width, rows, 2 * rows
        self.staged = [torch.empty(size, dtype=torch.int32, pin_memory=True) for size in sizes]
        self.arrays = [staged.zero_().numpy() for staged in self.staged]
        self.uploaded = [staged.to(device, copy=True) for staged in self.staged]
        scratch = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
        self.wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "NHD", True, True, *self.uploaded[:3], backend="fa2"
        )
        self.fast_plan = None
        self.step()  # `fast_decode_plan` works only after a `plan`
        self.fast_plan = flashinfer.decode.fast_decode_plan if fast else None

    def step(self):
        indptr, indices, last_page_len, targets = self.arrays
        page, offset = np.divmod(self.lengths, PAGE_SIZE)
        (needy,) = np.nonzero(offset == 0)
        self.table[needy, page[needy]] = self.free[self.taken : self.taken + len(needy)]
        self.taken += len(needy)
        targets[: len(page)] = self.lengths
        targets[len(page) :] = self.table[self.rows, page] * PAGE_SIZE + offset
        self.lengths += 1
        np.cumsum(page + 1, out=indptr[1:])
        last_page_len[:] = offset + 1
        used, width = int(indptr[-1]), page.max() + 1
        indices[:used] = self.table[:, :width][np.arange(width) <= page[:, None]]

        self.uploaded[1][:used].copy_(self.staged[1][:used], non_blocking=True)
        self.uploaded[3].copy_(self.staged[3], non_blocking=True)
        csr = self.staged[0], self.uploaded[1][:0], self.staged[2]
        shape = HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE
        if self.fast_plan:
            self.uploaded[0].copy_(self.staged[0], non_blocking=True)
            self.uploaded[2].copy_(self.staged[2], non_blocking=True)
            self.fast_plan(self.wrapper, *csr, *shape, q_data_type=torch.bfloat16)
        else:
            self.wrapper.plan(*csr, *shape, q_data_type=torch.bfloat16)


def device_bookkeeping(device, rows, length):
    cache, _ = filled_cache(device, [length] * rows, ROOM, head_dim=HEAD_DIM)
    q = torch.zeros(rows, HEADS, HEAD_DIM, dtype=cache.dtype, device=device)

    def step():
        taken = cache.decode_step()
        plan, _ = plan_of(cache, taken, q)
        plan.prepare(taken._batch)

    return cache, step


@pytest.mark.parametrize("contender", [*PEERS, "eager", "in a graph"])
@pytest.mark.parametrize("case", cases(1, 32, 256, 1024))
def test_one_decode_step(
    benchmark, flashinfer, device, times, record, case, contender, monkeypatch
):
    rows, length = (2, 31) if case == REHEARSAL else (case, 4096)
    if contender in PEERS:
        # The peer plans without waiting for its last upload, which the stand-in would refuse.
        monkeypatch.setattr(StandIn, "_upload_from", lambda *_: None)
        peer = HostBookkeeping(flashinfer, device, rows, length, contender == "fast_decode_plan")
        times[case, contender] = microseconds(benchmark, peer.step, device, STEPS, graph=False)
        assert peer.uploaded[0][-1] == ceil_div(peer.lengths, PAGE_SIZE).sum()
        return

    cache, step = device_bookkeeping(device, rows, length)
    graph = contender == "in a graph"
    ours = microseconds(benchmark, step, device, STEPS, graph)
    assert cache.slot(0).position > length
    assert not cache.stalled()
    fastest = min(PEERS, key=lambda peer: times[case, peer])
    work, theirs = f"Bookkeeping of a decode step, batch {rows}, {contender}", times[case, fastest]
    target = 10 if graph else 2
    details = {"microseconds": ours, "peer_microseconds": theirs, "peer_call": fastest}
    record(work, theirs / ours, "x", peer="NumPy CSR and a plan", at_least=target, **details)
    if graph and rows == 256:
        record(work, ours, "µs", at_most=10)


@pytest.mark.parametrize("case", cases("8 GiB"))
def test_memory_beside_the_pool(flashinfer, device, record, case):
    layers, pages, slots = (1, 8, 2) if case == REHEARSAL else (32, 4096, 256)
    inputs = torch.zeros(slots, HEADS + 2 * KV_HEADS, 128, dtype=torch.bfloat16, device=device)
    gc.collect()
    before = torch.cuda.memory_allocated()
    cache = PagedKvCache(layers, KV_HEADS, 128, pages, max_slots=slots, device=device)

    def attend(step):
        step.attend(0, *inputs[: step.num_tokens].split([HEADS, KV_HEADS, KV_HEADS], dim=1))

    attend(cache.step({cache.acquire(slot).request_id: 1 for slot in range(slots)}))
    for power in range(slots.bit_length()):
        cache.set_decoding(range(1 << power))
        attend(cache.decode_step())
    gc.collect()

    backend = cache._pool.attention._flashinfer
    workspaces = [plan._wrapper._int_workspace_buffer for plan in backend._recent.values()]
    workspaces += backend._resources._scratch.values()
    workspace_bytes, pool = sum(each.nbytes for each in workspaces), cache._pool.tensor.nbytes
    held = torch.cuda.memory_allocated() - before
    beside = held - pool - cache._table.page_table.nbytes - workspace_bytes
    assert "torch" not in cache.attention_backends
    details = {"beside_bytes": beside, "workspace_bytes": workspace_bytes}
    record("Memory beside the pool", 100 * beside / pool, "%", at_most=1, **details)
