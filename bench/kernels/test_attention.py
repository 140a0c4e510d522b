"""One layer's attention, with planning left out. FA2 is FlashInfer's, with a fresh plan."""

import pytest
import torch

from bench.compare import OURS
from bench.kernels.batches import PagedBatch
from bench.kernels.setting import DECODE_SHAPES, HEADS, sides
from bench.peers import has_xqa, xqa


def planned(batch):
    attention = batch.paged_attention()
    attention.reserve(len(batch.kv_lens), batch.qo_len)
    attention.plan(batch.page_table, batch.lengths, batch.qo_len)
    return attention.run


@sides(on_gpu=["FA2", "XQA"])
@pytest.mark.shapes(*(shape | HEADS for shape in DECODE_SHAPES))
def test_decode(measure, device, shape, side):
    if side == "XQA" and not has_xqa():
        pytest.skip("XQA needs compute capability 9, 10 or 12")
    batch = PagedBatch(shape, device)
    if side == "XQA":
        attend = xqa(batch.page_table, batch.lengths)
    else:
        attend = planned(batch) if side == OURS else batch.freshly_planned()
    call, target = batch.layer_by_layer(attend), 1.03 if side == "FA2" else None
    measure(call, batch.is_attention, nbytes=batch.kv_bytes, target=target)


def with_a_row_for_each_token(batch):
    attention = batch.paged_attention(len(batch.q))
    attention.reserve(len(batch.q), 1)
    lengths = batch.lengths[:, None] + torch.arange(1 - batch.qo_len, 1).to(batch.lengths)
    attention.plan(batch.page_table.repeat_interleave(batch.qo_len, dim=0), lengths.flatten())
    return attention.run


@sides("flattened", on_gpu=["FA2"])
@pytest.mark.shapes(*(shape | {"qo_len": n} | HEADS for shape in DECODE_SHAPES[:3] for n in (4, 8)))
def test_verify(measure, device, shape, side):
    """A token and its drafts. Flattened, each of them is a request of our plain decode."""
    batch = PagedBatch(shape, device)
    batch.skip_if_a_prefill()
    planners = {OURS: planned, "flattened": with_a_row_for_each_token}
    attend = planners.get(side, PagedBatch.freshly_planned)(batch)
    call, target = batch.layer_by_layer(attend), 1.03 if side == "FA2" else 1
    measure(call, batch.is_attention, nbytes=batch.kv_bytes, target=target)


@sides(on_gpu=["FA2"])
@pytest.mark.shapes(
    {"batch": 1, "kv_len": 4096, "qo_len": 4096} | HEADS,
    {"batch": 8, "kv_len": 512, "qo_len": 512} | HEADS,
    {"batch": 1, "kv_len": 16384, "qo_len": 128} | HEADS,
)
def test_prefill(measure, benchmark, device, shape, side):
    """The calls are eager, since a graph cannot hold a prefill that the host describes."""
    batch = PagedBatch(shape, device)
    attention = batch.paged_attention()
    if side == OURS:
        on_host = {"qo_indptr_cpu": batch.qo_indptr.cpu(), "lengths_cpu": batch.lengths.cpu()}
        attention.plan(batch.page_table, batch.lengths, **on_host)
    call = batch.layer_by_layer(attention.run if side == OURS else batch.freshly_planned())
    measure(call, batch.is_attention, flops=batch.flops, in_graph=False, target=1.03)
    benchmark.extra_info["backends"] = attention.backends
