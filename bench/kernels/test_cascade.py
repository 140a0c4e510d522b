"""Decode on shared prefixes: `cascade=True` against `cascade=False` and FlashInfer's wrapper.

We get the requests in shuffled order. FlashInfer gets them sorted by group, with each level's
arrays ready. Rates count each page once.
"""

from functools import partial
from unittest import mock

import pytest
import torch

from bench.compare import OURS
from bench.kernels.batches import SharedPrefixBatch
from bench.kernels.setting import GPU_PATH, HEADS, sides
from bench.peers import DTYPE, PAGE_SIZE, recorded, scratch
from slotwise.kvcache.attention.plan_layout import has_fa3

SHAPES = [
    {"groups": 1, "requests": 64, "prefix_len": 8192, "suffix_len": 512} | HEADS,
    {"groups": 4, "requests": 8, "prefix_len": 2048, "suffix_len": 256} | HEADS,
    {"groups": 4, "requests": 8, "root_len": 512, "prefix_len": 4096, "suffix_len": 256} | HEADS,
    {"groups": 1, "requests": 32, "suffix_len": 2304} | HEADS,
]
# FlashInfer's backend, and whether the root has a level of its own. Any of these may be its best.
WRAPPERS = {"FA2": ("fa2", False), "FA2-3-levels": ("fa2", True), "FA3": ("fa3", False)}

pytestmark = [sides("cascade=False", on_gpu=WRAPPERS), pytest.mark.shapes(*SHAPES)]


def planned_on_the_device(batch, cascade):
    attention = batch.paged_attention(cascade=cascade)
    attention.reserve(len(batch.lengths), 1)
    return partial(attention.plan, batch.page_table, batch.lengths), attention.run


def planned_by_flashinfer(batch, backend, with_root, use_cuda_graph):
    import flashinfer

    if backend == "fa3" and not has_fa3(torch.device(batch.device)):
        pytest.skip("FA3 needs Hopper, and a FlashInfer whose FA3 is sound")
    if with_root and not batch.root_pages:
        pytest.skip("the groups share no root")
    levels = batch.levels(with_root)
    arrays = list(zip(*levels, strict=True))
    buffers = [[torch.zeros_like(array, device=batch.device) for array in each] for each in arrays]
    # FlashInfer 0.7.0 asks for 128 tokens of partial outputs for each work item.
    workspace = scratch(batch.device, megabytes=1024)
    # The wrapper has no argument for its levels' backend, and on Hopper it would never take FA2.
    one_level = partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend=backend)
    with mock.patch.object(flashinfer.cascade, "BatchPrefillWithPagedKVCacheWrapper", one_level):
        wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
            len(levels), workspace, "NHD", use_cuda_graph, *buffers
        )
    return partial(wrapper.plan, *arrays, *batch.heads, PAGE_SIZE, q_data_type=DTYPE), wrapper.run


def planned(side, shape, device, plans_again):
    """The batch, what plans it again, and the call of a layer."""
    batch = SharedPrefixBatch(shape, device, shuffled=side not in WRAPPERS)
    if side in WRAPPERS:
        # Graph mode sizes the tiles for the worst case, so it is used only where a replay needs it.
        plan, attend = planned_by_flashinfer(batch, *WRAPPERS[side], use_cuda_graph=plans_again)
    else:
        plan, attend = planned_on_the_device(batch, cascade=side == OURS)
    plan()
    return batch, plan, batch.layer_by_layer(attend)


def target_of(side, shape):
    if side in WRAPPERS:
        return 1
    if "prefix_len" not in shape:
        return 1.03
    return 1 / 3 if shape == SHAPES[0] else None


def test_cascade_run(measure, device, shape, side):
    """One layer, with planning left out, as if the host hid it behind the step before."""
    batch, _, call = planned(side, shape, device, plans_again=False)
    measure(call, batch.is_attention, nbytes=batch.kv_bytes, target=target_of(side, shape))


def test_cascade_step(measure, device, shape, side):
    """Each round is a step: one plan, and then its calls as the layers."""
    batch, plan, call = planned(side, shape, device, plans_again=True)
    if GPU_PATH and side not in WRAPPERS:
        plan = recorded(plan, device)

    def plan_wrongly():
        with batch.on_one_page():
            plan()

    measure(
        call, batch.is_attention, plan=plan, reset=plan_wrongly, nbytes=batch.kv_bytes,
        target=target_of(side, shape),
    )  # fmt: skip
