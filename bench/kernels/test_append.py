"""Storing new tokens' K and V on shuffled pages."""

from functools import partial

import pytest
import torch

from bench.compare import OURS
from bench.kernels.batches import PagedBatch
from bench.kernels.setting import HEADS, KERNELS, each_mode, sides
from bench.peers import PAGE_SIZE
from slotwise.kernels.paging.append import append
from slotwise.kvcache import append_kv

shapes = pytest.mark.shapes(
    *(
        {"batch": batch, "kv_len": 1024, "qo_len": qo_len} | HEADS
        for batch, qo_len in [(1, 1), (64, 8), (64, 1024)]
    )
)


class NewTokens:
    def __init__(self, shape, device):
        self.batch = batch = PagedBatch(shape, device)
        self.kv = batch.q.new_empty(2, len(batch.q), *batch.heads[1:]).normal_()
        positions = batch.lengths[:, None] + torch.arange(-batch.qo_len, 0, device=device)
        pages = batch.page_table.gather(1, positions // PAGE_SIZE)
        self.slot_mapping = (pages * PAGE_SIZE + positions % PAGE_SIZE).flatten().int()
        self.k, self.v = self.kv

    def empty_the_pool(self):
        for pool in self.batch.pages:
            pool.zero_()

    def are_stored(self, _):
        stored = torch.stack([pool.flatten(0, 1)[self.slot_mapping] for pool in self.batch.pages])
        return torch.equal(stored, self.kv)

    def by_flashinfer(self):
        """What finds the tokens' rows and positions, and what appends given those."""
        from flashinfer import append_paged_kv_cache, get_batch_indices_positions

        batch, (indptr, indices, last_page_len) = self.batch, self.batch.metadata.arrays
        pool = batch.pages, indices, indptr, last_page_len
        locate = partial(get_batch_indices_positions, batch.qo_indptr, batch.lengths, len(self.k))
        return locate, lambda where: append_paged_kv_cache(self.k, self.v, *where, *pool)


@each_mode
@sides("copy", on_gpu=["FlashInfer"])
@shapes
def test_append(measure, device, shape, side, mode):
    """The launch that a layer makes, with slots or positions given. The copy is contiguous."""
    new = NewTokens(shape, device)
    is_right, target = new.are_stored, 1
    if side == OURS:
        call = partial(append.using(KERNELS), *new.kv, new.slot_mapping, *new.batch.pages)
    elif side == "copy":
        call, is_right = partial(torch.zeros_like(new.kv).copy_, new.kv), new.kv.equal
        target = 1.11 if mode == "graph" and len(new.k) >= 16384 else None
    else:
        locate, store = new.by_flashinfer()
        call = partial(store, locate())
    counted = {"nbytes": 2 * new.kv.nbytes, "target": target}
    measure(call, is_right, reset=new.empty_the_pool, in_graph=mode == "graph", **counted)


@each_mode
@sides(on_gpu=["FlashInfer"])
@shapes
def test_append_kv(measure, device, shape, side, mode):
    """Both sides first find the tokens' slots from CSR arrays."""
    new = NewTokens(shape, device)
    batch = new.batch
    if side == OURS:
        call = partial(append_kv, *new.kv, batch.pages, batch.metadata, batch.qo_indptr)
    else:
        locate, store = new.by_flashinfer()

        def call():
            store(locate())

    counted = {"nbytes": 2 * new.kv.nbytes, "target": 1}
    measure(call, new.are_stored, reset=new.empty_the_pool, in_graph=mode == "graph", **counted)
