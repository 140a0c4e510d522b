"""Our paged prefill wrapper against FlashInfer's on FA2, both in graph mode, with all arrays on the
device. Requests have 1 to 4,096 keys, and 32 query and 8 KV heads of size 128. With drafts each has
1 to 8 queries; in a mixed step the last has 512 and the others one. FlashInfer's `plan` reads the
arrays back, so it cannot be captured; it finds the GPU idle. A run is 50 plans, after which
attention must be right. Attention is then timed as in `test_attention.py`, through both wrappers
and through `PagedAttention`. Its time has no target, since it holds a plan for every four layers.
"""

import numpy as np
import pytest
import torch

from bench.compare import OURS, compare
from bench.kvcache.peers import scratch
from bench.kvcache.rows import DTYPE, HEADS, KV_HEADS, PAGE_SIZE, Rows, compare_attention
from bench.kvcache.timing import RUNS, WARM_UPS, Repeated
from bench.rehearsal import sized

PEER, PAGED = "FlashInfer's wrapper", "`PagedAttention`"

every_batch = pytest.mark.parametrize("batch", sized([1, 8, 32, 256], [3]))
every_step = pytest.mark.parametrize("step", ["drafts", "mixed"])


def ragged_rows(step, batch, device, layers=1):
    rng = np.random.default_rng(0)
    queries = (
        rng.integers(1, 9, batch) if step == "drafts" else [1] * (batch - 1) + [sized(512, 30)]
    )
    lengths = [sized(4096, 150), *rng.integers(1, sized(4096, 40), batch - 1)]
    lengths = np.maximum(lengths, queries).tolist()
    return Rows(lengths, device, tokens_per_row=queries, layers=layers)


def planned(wrapper_type, rows):
    """What plans the rows again, and the wrapper's `run`. Each plan copies the arrays in."""
    arrays = rows.qo_indptr, *rows.metadata.arrays
    buffers = map(torch.zeros_like, arrays)
    # FlashInfer 0.7.0 asks for 128 tokens of partial outputs for each work item.
    workspace = scratch(rows.device, megabytes=1024)
    wrapper = wrapper_type(workspace, "NHD", True, *buffers, backend="fa2")

    def plan():
        shape = HEADS, KV_HEADS, rows.head_dim, PAGE_SIZE
        wrapper.plan(*arrays, *shape, causal=True, q_data_type=DTYPE)

    plan()
    return plan, wrapper.run


def wrapper_types(flashinfer):
    from slotwise.kvcache.flashinfer import BatchPrefillWithPagedKVCacheWrapper

    return BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithPagedKVCacheWrapper


@every_step
@every_batch
def test_plan(flashinfer, device, report, step, batch):
    rows, (ours, theirs) = ragged_rows(step, batch, device), wrapper_types(flashinfer)
    qo_indptr = rows.qo_indptr.clone()

    def side(wrapper_type, in_graph):
        plan, attend = planned(wrapper_type, rows)
        plans = Repeated(plan, sized(50, 2), device, in_graph)

        def run():
            rows.qo_indptr.clamp_(max=1)  # so that the plan of an earlier run cannot pass the check
            plan()
            rows.qo_indptr.copy_(qo_indptr)
            return plans.measure(), attend(rows.q, rows.pools[0])

        return run

    modes = {"in a graph": True, "eager": False}
    sides = {mode: side(ours, in_graph) for mode, in_graph in modes.items()}
    sides[PEER] = side(theirs, in_graph=False)
    measured = compare(sides, check=rows.checker(), runs=RUNS, warm_ups=WARM_UPS)
    for mode in modes:
        work = f"Time to plan {step}, batch {batch}, {mode}"
        report(measured.figure(work, "µs", side=mode, peer=PEER, at_most=1 / 5))


@every_step
@every_batch
def test_attention(flashinfer, device, report, step, batch):
    rows = ragged_rows(step, batch, device, layers=sized(4, 2))
    ours, theirs = (planned(each, rows)[1] for each in wrapper_types(flashinfer))
    attention, longest = rows.paged_attention(batch), int(np.diff(rows.starts).max())
    ragged = {"qo_indptr": rows.qo_indptr, "max_query_len": longest}

    def paged(q, pool):
        if pool is rows.pools[0]:
            attention.plan(rows.page_table, rows.lengths, **ragged)
        return attention.run(q, pool)

    measured = compare_attention(rows, {OURS: ours, PAGED: paged, PEER: theirs})
    for side, name, target in (OURS, "our wrapper", 1.03), (PAGED, PAGED, None):
        work = f"Time to attend to {step}, batch {batch}, through {name}"
        report(measured.figure(work, "µs", side=side, peer=PEER, at_most=target))
