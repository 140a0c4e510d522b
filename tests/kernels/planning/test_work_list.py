"""The latent work list, judged by what FlashInfer's kernel would do with it."""

from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch

from slotwise.kernels.planning import work_list
from slotwise.kernels.planning.work_list import WorkList, write_work_list, write_work_list_torch
from slotwise.kvcache.attention.backend import host_csr
from slotwise.kvcache.attention.plan_layout import mla_cluster_size, mla_plan_info
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams
from tests.kernels.planning.planners import running_total

PAGE = 16
LATENT = LayerSpec(1, 576, v_head_dim=512, latent=True)


def planned(write, lengths, queries, heads, multiprocessors, device="cpu", **options):
    """`queries` is one count for all rows, or one for each."""
    queries = np.broadcast_to(queries, len(lengths)).tolist()
    sizes = len(lengths), options.get("num_tokens", sum(queries))
    layer = PlanParams(LATENT, heads, PAGE, torch.half, torch.half, "NHD")
    info, size = mla_plan_info(layer, *sizes, mla_cluster_size(heads, *sizes), multiprocessors)
    workspace = torch.full((size,), 0x25, dtype=torch.uint8, device=device)
    work = WorkList(workspace, info, sizes[1], heads, options.get("causal", True))
    indptr, last_page_len = (x.to(device) for x in host_csr(np.array(lengths), PAGE))
    qo_indptr = running_total(queries).to(device)
    if options.get("whole_lengths"):
        write(qo_indptr, indptr, torch.tensor(lengths, device=device).int(), work)
    else:
        write(qo_indptr, indptr, last_page_len, work, PAGE)
    return work


def columns(work, offsets, count):
    return torch.stack([work.ints(offset, count) for offset in offsets], 1).tolist()


def clusters_items(work):
    info = work.info
    ends = work.ints(info.work_indptr_offset, info.num_clusters + 1).tolist()
    assert ends == sorted(ends)
    assert (ends[0], 4 * ends[-1] <= info.kv_indptr_offset) == (0, True)
    items = columns(work, info.item_offsets, ends[-1])
    return [items[begin:end] for begin, end in pairwise(ends)]


def check(work, lengths, counts):
    """Each head's output is written once, from each key that it sees, once."""
    heads, pages = work.heads, host_csr(np.array(lengths), PAGE)[0].tolist()
    counts = np.broadcast_to(counts, len(lengths)).tolist()
    tokens = [
        (first_page, max(length - work.causal * later, 0))
        for first_page, length, count in zip(pages, lengths, counts, strict=False)
        for later in reversed(range(count))
    ]
    tokens += [(0, 0)] * (work.num_tokens - len(tokens))
    blocks = work.info.num_clusters * work.info.cluster_size
    outputs, partials, writes = defaultdict(list), {}, Counter()
    for item in (item for items in clusters_items(work) for item in items):
        first_query, first_page, partial, queries, length, first_head, first_key, end_key = item
        assert (first_head, first_key % 64) == (0, 0)
        assert 0 < queries * heads <= 64 * work.info.cluster_size
        assert first_key < end_key <= length or end_key == length == 0
        for nth in range(queries * heads):
            query, head = first_query + nth // heads, first_query * heads + nth
            assert first_page == tokens[query][0]
            seen = first_key, min(end_key, length - work.causal * (queries - nth // heads - 1))
            if partial == -1:
                outputs[head].append(seen)
                writes[head] += 1
            else:
                assert partials.setdefault(partial + nth, (head, seen)) == (head, seen)
    assert max(partials, default=0) < 2 * 64 * blocks
    merges = columns(work, work.info.merge_offsets, blocks)
    for first_head, end_head, first_partial, end_partial, stride in merges:
        assert first_head <= end_head
        for nth, head in enumerate(range(first_head, end_head)):
            merged = [partials.pop(at) for at in range(first_partial + nth, end_partial, stride)]
            assert {owner for owner, _ in merged} == {head}
            outputs[head] += [seen for _, seen in merged]
            writes[head] += 1
    assert writes == dict.fromkeys(range(work.num_tokens * heads), 1)
    for head, spans in outputs.items():
        edges = [0, *(edge for span in sorted(spans) if span[0] < span[1] for edge in span)]
        assert edges[::2] == [*edges[1::2], tokens[head // heads][1]]


def random_case(rng, most_rows):
    rows, longest = rng.integers(1, most_rows), rng.choice([70, 900, 40_000])
    most = int(rng.choice([1, 1, 2, 4, 9]))
    queries = rng.integers(most * rng.integers(2), most + 1, rows)
    lengths = (longest * rng.random(rows) ** rng.choice([0, 1, 8])).astype(int)
    lengths[lengths < queries] = 0
    return lengths.tolist(), queries.tolist(), int(rng.choice([1, 5, 16, 20, 96, 128]))


def test_random_batches_are_covered_once():
    rng = np.random.default_rng(0)
    for _ in range(100):
        lengths, queries, heads = random_case(rng, 30)
        options = {
            "num_tokens": sum(queries) + int(rng.choice([0, 5])),
            "causal": rng.random() < 0.7,
        }
        sms = int(rng.choice([7, 132]))
        check(
            planned(write_work_list_torch, lengths, queries, heads, sms, **options),
            lengths,
            queries,
        )


@pytest.mark.parametrize(
    ("lengths", "queries", "heads", "options"),
    [
        ([5000], 1, 16, {}),
        ([0, 0], 3, 16, {}),
        ([70, 9], 0, 16, {}),
        ([70, 9], 0, 16, {"num_tokens": 9}),
        ([129, 0, 3000, 9, 64, 700, 65], 9, 20, {}),
        ([129, 0, 3000, 9, 64, 700, 65], [1, 2, 0, 9, 40, 0, 3], 20, {"num_tokens": 70}),
        ([129, 0, 3000], [13, 2, 7], 20, {"causal": False, "whole_lengths": True}),
        ([500] * 5, 1, 16, {}),
        ([900, 850, 0], 1, 16, {}),
        ([100] * 14, 1, 16, {}),
        ([0] * 9 + [700], [0] * 9 + [1], 128, {}),
        ([2**30, 2**30, 2**30, 4], 4, 128, {}),
    ],
)
@pytest.mark.integration
def test_the_kernel_writes_what_its_twin_does(
    torch_or_triton, device, monkeypatch, lengths, queries, heads, options
):
    monkeypatch.setattr(work_list, "_TILE_BLOCK", 8)
    work = planned(
        write_work_list.using(torch_or_triton), lengths, queries, heads, 7, device, **options
    )
    check(work, lengths, queries)
    twin = planned(write_work_list_torch, lengths, queries, heads, 7, **options)
    assert torch.equal(work.workspace.cpu(), twin.workspace)


@pytest.mark.parametrize(
    ("queries", "live"), [([2, 3, 9, 0], [2, 3, 0, 0]), ([2, -1, 3, 1], [2, 0, 0, 0])]
)
def test_requests_that_do_not_fit_count_as_padding(torch_or_triton, device, queries, live):
    lengths = [300, 40, 200, 17]
    check(
        planned(
            write_work_list.using(torch_or_triton), lengths, queries, 16, 7, device, num_tokens=8
        ),
        lengths,
        live,
    )


def test_no_cluster_has_much_more_than_its_share():
    """In blocks of keys, with two more for each item."""
    rng = np.random.default_rng(1)
    for _ in range(60):
        lengths, queries, heads = random_case(rng, 300)
        work = planned(write_work_list_torch, lengths, queries, heads, 132)
        loads = [
            sum(2 + max(-(-(item[7] - item[6]) // 64), 1) for item in items)
            for items in clusters_items(work)
        ]
        assert max(loads) <= sum(loads) / len(loads) + 7


@pytest.mark.parametrize("rows", [128, 32])
def test_even_rows_give_each_cluster_one_equal_piece(rows):
    work = planned(write_work_list_torch, [4096] * rows, 1, 16, 132)
    keys = [[item[7] - item[6] for item in items] for items in clusters_items(work)]
    assert keys == [[4096 * rows // 128]] * 128 + [[]] * 4
