"""Budgets for cascade attention, counted on the emulator. `make counts` prints them."""

import random

import pytest
import torch

from ptx_emulator import counted
from slotwise.kvcache import FlashInferKvMetadata, LayerSpec, PagedAttention
from slotwise.kvcache.testing import reference_attention
from tests.kvcache.flashinfer_harness import assert_rows_close
from tests.kvcache.prefixes import lengths_of, page_lists, page_table_of

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("flashinfer")]

# The rows, and the most sectors and instructions as shares of those without cascade attention.
SHAPES = {
    "64 x (8,192 + 512)": ([[("all", 8192), (None, 512)]] * 64, 0.15, 0.38),
    "4 x 8 x (2,048 + 256)": ([[(n % 4, 2048), (None, 256)] for n in range(32)], 0.27, 0.57),
    "4 x 8 x (512 + 4,096 + 256)": (
        [[("all", 512), (n % 4, 4096), (None, 256)] for n in range(32)], 0.21, 0.55,
    ),
    "32 x 2,304, unshared": ([[(None, 2304)]] * 32, 1.01, 1.01),
}  # fmt: skip


def shuffled_rows(paths):
    torch.manual_seed(0)
    paths = random.Random(0).sample(paths, len(paths))
    lists = page_lists(paths, 16)
    return page_table_of(lists, max(map(len, lists)), 0), torch.tensor(lengths_of(paths)).int()


def planned(rows, cascade):
    attention = PagedAttention(LayerSpec(2, 64), 8, 16, 2048, 16384, device="cpu", cascade=cascade)
    attention.reserve(len(rows[0]))
    with counted() as launches:
        attention.plan(*rows)
    return attention, launches


def work_of(launches):
    """Sectors requested, and instructions."""
    return torch.tensor([[each.loads.sectors, each.instructions] for each in launches]).sum(0)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_layer(budget, shape):
    paths, *limits = SHAPES[shape]
    table, lengths = rows = shuffled_rows(paths)
    pages = torch.randn(int(table.max()) + 1, 2, 16, 2, 64).bfloat16()
    q, outs, work = 2 * torch.randn(len(paths), 8, 64).bfloat16(), [], []
    for cascade in False, True:
        attention, _ = planned(rows, cascade)
        with counted() as launches:
            outs.append(attention.run(q, pages).flatten(0, 1))
        work.append(work_of(launches))
    metadata = FlashInferKvMetadata.from_page_table(table, lengths, 16)
    assert_rows_close(outs[1], reference_attention(q, pages, metadata).flatten(0, 1))
    assert torch.equal(*outs) == ("unshared" in shape)
    shares = (work[1] / work[0]).tolist()
    for name, share, limit in zip(["sectors", "instructions"], shares, limits, strict=True):
        budget(f"Cascade, {shape}: {name}, of a plain layer's", share, at_most=limit)


@pytest.mark.parametrize("group", [1, 10, 1000])
def test_grouping_grows_no_faster_than_the_page_table(budget, group):
    work = {}
    for count in 100, 1000:
        rows = shuffled_rows([[(n // group, 2048), (None, 256)] for n in range(count)])
        _, (_, *grouping) = planned(rows, cascade=True)
        work[count] = work_of(grouping[:2])
    growths = (work[1000] / work[100]).tolist()
    for name, growth in zip(["sectors", "instructions"], growths, strict=True):
        budget(f"Grouping 1,000 requests in {group}s: {name}, of 100's", growth, at_most=10.5)
