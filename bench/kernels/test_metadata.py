"""The work before attention: CSR arrays, plans and pages. Rates count the CSR arrays' bytes."""

import numpy as np
import pytest
import torch

from bench.compare import OURS
from bench.kernels.batches import PagedBatch
from bench.kernels.setting import CALLS, HEADS, ROUNDS, each_mode, sides
from bench.peers import PAGE_SIZE, FastPlanned, HostScheduler, pinned
from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import FlashInferKvMetadata, PagedKvCache

BATCHES = 1, 32, 256
SHAPES = [{"batch": n, "kv_len": 4096, "spread": "random"} | HEADS for n in BATCHES]


def csr_by_torch(page_table, lengths):
    counts = ceil_div(lengths, PAGE_SIZE)
    indptr = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    used = torch.arange(page_table.shape[1], device=lengths.device) < counts[:, None]
    return FlashInferKvMetadata(indptr, page_table[used], (lengths - 1) % PAGE_SIZE + 1, PAGE_SIZE)


@each_mode
@sides("torch")
@pytest.mark.shapes(*SHAPES)
def test_csr(measure, device, shape, side, mode):
    """CSR arrays from a page table and lengths. The peer's mask makes it wait for the device."""
    batch = PagedBatch(shape, device)

    def call():
        if side == OURS:
            return FlashInferKvMetadata.from_page_table(batch.page_table, batch.lengths, PAGE_SIZE)
        return csr_by_torch(batch.page_table, batch.lengths)

    in_graph = side == OURS and mode == "graph"
    measure(call, lambda made: made == batch.metadata, nbytes=batch.csr_bytes, in_graph=in_graph)


def with_read_back(batch):
    planned = FastPlanned(batch.metadata.arrays, batch.heads)
    count = len(batch.lengths)
    staged = lengths_cpu, indptr_cpu, last_page_len_cpu = [pinned(count + n) for n in (0, 1, 0)]
    lengths, indptr, last_page_len = (tensor.numpy() for tensor in staged)

    def plan():
        lengths_cpu.copy_(batch.lengths)
        page, offset = np.divmod(lengths - 1, PAGE_SIZE)
        np.cumsum(page + 1, out=indptr[1:])
        np.add(offset, 1, out=last_page_len)
        planned.plan(indptr_cpu, last_page_len_cpu)

    return plan, planned.attend


def on_the_device(batch):
    attention = batch.paged_attention()
    attention.reserve(len(batch.lengths), 1)
    return lambda: attention.plan(batch.page_table, batch.lengths), attention.run


@each_mode
@sides(on_gpu=["FlashInfer"])
@pytest.mark.shapes(*SHAPES)
def test_plan(measure, device, shape, side, mode):
    """The peer reads the lengths back for `fast_decode_plan`, and is given its CSR arrays."""
    batch = PagedBatch(shape, device)
    plan, attend = on_the_device(batch) if side == OURS else with_read_back(batch)
    lengths = batch.lengths.clone()

    def plan_wrongly():
        batch.lengths.fill_(1)
        plan()
        batch.lengths.copy_(lengths)

    def is_right(_):
        return batch.is_attention(attend(batch.q, batch.pages))

    in_graph = side == OURS and mode == "graph"
    measure(
        plan, is_right, reset=plan_wrongly, nbytes=batch.csr_bytes, in_graph=in_graph, target=0.2
    )


@each_mode
@sides(on_gpu=["FlashInfer"])
@pytest.mark.shapes(*({"batch": n, "kv_len": 4096} | HEADS for n in BATCHES))
def test_step(measure, device, shape, side, mode):
    """A cache's pages, CSR arrays, positions and plan, as each request grows by a token.

    The peer has its pages beforehand, and does the rest in NumPy, with one upload.
    """
    rows, length, room = shape["batch"], shape["kv_len"], (ROUNDS + 6) * CALLS
    heads = shape["qo_heads"], shape["kv_heads"], shape["head_dim"]
    if side == OURS:
        step, metadata = stepping_cache(rows, length, room, heads, device)
    else:
        scheduler = HostScheduler("fa2", rows, length, room, heads, device)
        step, metadata = scheduler.step, FlashInferKvMetadata(*scheduler.csr, PAGE_SIZE)
    before = metadata.lengths()

    def note_lengths():
        before.copy_(metadata.lengths())

    def has_grown(_):
        """By a token for each call, on pages that no other request has."""
        pages = metadata.paged_kv_indices[: metadata.paged_kv_indptr[-1]]
        return metadata.lengths().equal(before + CALLS) and len(pages.unique()) == len(pages)

    nbytes = 2 * 4 * rows * (ceil_div(length, PAGE_SIZE) + 2)
    in_graph, target = side == OURS and mode == "graph", 0.1 if mode == "graph" else 0.5
    measure(step, has_grown, reset=note_lengths, nbytes=nbytes, in_graph=in_graph, target=target)


def stepping_cache(rows, length, room, heads, device):
    """What takes a step, and the metadata that it rewrites. The first step has been taken."""
    (qo_heads, kv_heads, head_dim), longest = heads, length + room
    pages = rows * ceil_div(longest, PAGE_SIZE)
    cache = PagedKvCache(1, kv_heads, head_dim, pages, PAGE_SIZE, rows, longest, device=device)
    cache.step({cache.acquire(row).request_id: length for row in range(rows)})

    def step():
        taken = cache.decode_step()
        taken.plan(0, qo_heads)  # as the first `attend` would
        return taken

    return step, step().metadata
