"""Our prefill wrapper against FlashInfer's on FA2, both in graph mode, with arrays on the device.

With drafts, a request has 1 to 8 queries. In a mixed step the last has 512, and the others one.
"""

import numpy as np
import pytest
import torch

from bench.compare import OURS
from bench.kernels.batches import PagedBatch
from bench.kernels.setting import GPU_PATH, HEADS, each_mode, sides
from bench.peers import DTYPE, PAGE_SIZE, scratch

pytestmark = [
    pytest.mark.skipif(not GPU_PATH, reason="the wrappers need a GPU"),
    pytest.mark.parametrize("step", ["drafts", "mixed"]),
    pytest.mark.shapes(
        *({"batch": n, "kv_len": 4096, "spread": "random"} | HEADS for n in (8, 256))
    ),
]


def ragged_batch(step, shape, device):
    rows = shape["batch"]
    qo_lens = (
        np.random.default_rng(0).integers(1, 9, rows)
        if step == "drafts"
        else [1] * (rows - 1) + [512]
    )
    return PagedBatch(shape, device, np.minimum(qo_lens, shape["kv_len"]).tolist())


def planned(side, batch):
    """What plans the batch again, and the wrapper's `run`. Each plan copies the arrays in."""
    import flashinfer

    from slotwise.kvcache import flashinfer as drop_in

    arrays = batch.qo_indptr, *batch.metadata.arrays
    # FlashInfer 0.7.0 asks for 128 tokens of partial outputs for each work item.
    workspace = scratch(batch.device, megabytes=1024)
    kind = (drop_in if side == OURS else flashinfer).BatchPrefillWithPagedKVCacheWrapper
    wrapper = kind(workspace, "NHD", True, *map(torch.zeros_like, arrays), backend="fa2")

    def plan():
        wrapper.plan(*arrays, *batch.heads, PAGE_SIZE, causal=True, q_data_type=DTYPE)

    plan()
    return plan, wrapper.run


@each_mode
@sides(on_gpu=["FlashInfer"])
def test_ragged_plan(measure, device, shape, side, step, mode):
    """FlashInfer's `plan` reads the arrays back."""
    batch = ragged_batch(step, shape, device)
    (plan, attend), qo_indptr = planned(side, batch), batch.qo_indptr.clone()

    def plan_wrongly():
        batch.qo_indptr.clamp_(max=1)
        plan()
        batch.qo_indptr.copy_(qo_indptr)

    def is_right(_):
        return batch.is_attention(attend(batch.q, batch.pages))

    in_graph = side == OURS and mode == "graph"
    measure(
        plan, is_right, reset=plan_wrongly, nbytes=batch.csr_bytes, in_graph=in_graph, target=0.2
    )


@sides(on_gpu=["FlashInfer"])
def test_ragged_run(measure, device, shape, side, step):
    batch = ragged_batch(step, shape, device)
    call = batch.layer_by_layer(planned(side, batch)[1])
    measure(call, batch.is_attention, nbytes=batch.kv_bytes, target=1.03)
