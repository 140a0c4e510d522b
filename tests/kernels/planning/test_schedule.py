import dataclasses
import random

import pytest
import torch

from slotwise.kernels.planning import schedule as schedule_kernel
from slotwise.kernels.planning.schedule import Schedule, write_schedule, write_schedule_torch
from slotwise.kvcache.attention import plan_layout
from slotwise.kvcache.attention.plan_layout import cta_tile_q, fa2_plan_info, most_qo_tiles
from slotwise.kvcache.attention.spec import LayerSpec, PlanParams
from tests.conftest import EMULATED
from tests.kernels.planning.planners import (
    PlanRequest,
    knows_fixed_query_length,
    real_plan,
    running_total,
    schedule_entries,
)
from tests.kernels.programs import scheduled

WRITERS = {"triton": write_schedule, "torch": write_schedule_torch}
WORKSPACE_BYTES = 1 << 20
POISON = 0xA5
DEFAULTS = {
    "sms": 132, "qo_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16,
    "graph": True, "window_left": -1,
}  # fmt: skip


def decode_request(pages, tokens_per_row=1, **options):
    """As FlashInfer's decode wrapper makes it."""
    defaults = DEFAULTS.copy()
    if knows_fixed_query_length():
        defaults |= {"uniform_q_len": tokens_per_row, "fixed_uniform_q_len": True}
    elif tokens_per_row > 1:
        defaults |= {"uniform_q_len": tokens_per_row}
    return PlanRequest([tokens_per_row] * len(pages), pages, **defaults | options)


def ragged_request(queries, pages, **options):
    return PlanRequest(queries, pages, **DEFAULTS | options)


def random_request(rng):
    sms = rng.choice([16, 58, 108, 132, 148])
    kv_heads = rng.choices([1, 2, 3, 8, 12, 32], weights=[1, 1, 4, 14, 10, 10])[0]
    page_size = rng.choice([1, 3, 16, 16, 64, 480])
    budget = 2 * sms // kv_heads
    batch = rng.choice([1, 2, budget, budget + 1, *rng.choices(range(1, budget + 1), k=8)])
    longest = -(-rng.choice([100, 1000, 4096, 32768, 1 << 20]) // page_size)
    draw = rng.choice(
        [
            lambda: longest,
            lambda: rng.randint(0, longest),
            lambda: int(longest * rng.random() ** 8),
            lambda: rng.choice([0, 0, 1, longest]),
        ]
    )
    request = decode_request(
        [draw() for _ in range(batch)],
        tokens_per_row=rng.choice([1, 1, 1, 2, 3, 4, 5, 8, 64]),
        sms=sms,
        qo_heads=kv_heads * rng.choice([1, 3, 4, 7, 8, 16, 24, 71, 130]),
        kv_heads=kv_heads,
        head_dim=rng.choice([64, 128, 256, 512]),
        page_size=page_size,
        window_left=rng.choice([-1, -1, -1, 0, 127, 1023, 4095]),
    )
    if rng.random() < 0.4:
        return request
    most = rng.choice([1, 4, 8, 40, 300])
    queries = [
        int(rng.randint(0, most) * rng.random() ** rng.choice([0, 0, 6])) for _ in range(batch)
    ]
    ragged = {"uniform_q_len": 0, "fixed_uniform_q_len": False, "no_split": rng.random() < 0.1}
    total_num_rows = max(sum(queries), 1) + rng.choice([0, 0, 7, 500])
    return dataclasses.replace(request, queries=queries, total_num_rows=total_num_rows, **ragged)


def planned_by_flashinfer(request):
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    info = real_plan(request, workspace)
    if not info.block_valid_mask_offset:  # 0.7.0 has none in an unsplit plan
        mask_at = info.total_num_rows_offset + 16
        workspace[mask_at:][: count_tiles(request, info)] = 1
        info = info._replace(block_valid_mask_offset=mask_at)
    return workspace, info


def count_tiles(request, info):
    group_size = request.qo_heads // request.kv_heads
    return sum(-(-queries * group_size // info.cta_tile_q) for queries in request.queries)


def written(write, request, info, device="cpu", starts=None, last_page_len=None, **changes):
    """The schedule that `write` makes in this layout, in memory that held other values."""
    workspace = torch.full((WORKSPACE_BYTES,), POISON, dtype=torch.uint8, device=device)
    schedule = Schedule(
        workspace, info, info.total_num_rows, request.qo_heads // request.kv_heads,
        request.page_size, 2 * request.sms // request.kv_heads, request.window_left,
    )._replace(**changes)  # fmt: skip
    last_page_len = last_page_len or [
        1 + row % request.page_size for row in range(len(request.pages))
    ]
    qo_indptr = running_total(request.queries) if starts is None else torch.tensor(starts).int()
    csr = (
        running_total(request.pages).to(device),
        None,
        torch.tensor(last_page_len, device=device).int(),
    )
    write(qo_indptr.to(device), csr, schedule)
    return workspace.cpu()


def check(request, write, device):
    """Returns whether any keys were split."""
    (theirs, info), batch = planned_by_flashinfer(request), len(request.pages)
    stale = dataclasses.replace(request, pages=[7] * batch)
    assert planned_by_flashinfer(stale)[1] == info, "the layout follows the lengths"
    ours, expected = written(write, request, info, device), schedule_entries(theirs, info, batch)
    assert schedule_entries(ours, info, batch) == expected, request

    items, merged = info.padded_batch_size, len(expected.get("merge_indptr", []))
    for offset, size in (
        (info.request_indices_offset, 4 * items), (info.qo_tile_indices_offset, 4 * items),
        (info.kv_tile_indices_offset, 4 * items), (info.block_valid_mask_offset, items),
        (info.o_indptr_offset, 4 * batch + 4), (info.merge_indptr_offset, 4 * merged),
        (info.total_num_rows_offset, 4),
    ):  # fmt: skip
        assert torch.equal(ours[offset : offset + size], theirs[offset : offset + size])
        ours[offset : offset + size] = POISON
    ours[info.kv_chunk_size_ptr_offset :][:4] = POISON
    assert (ours == POISON).all(), "something beside the schedule was written"
    return any(expected["kv_tile_indices"])


@pytest.mark.integration
def test_the_schedule_is_flashinfers_own_entry_for_entry(device, kernels):
    # The interpreter takes a second for each.
    rng, is_interpreted = random.Random(0), kernels == "triton" and device == "cpu" and not EMULATED
    count = 2000 if kernels == "torch" else 40 if is_interpreted else 300
    split = sum(check(random_request(rng), WRITERS[kernels], device) for _ in range(count))
    assert split > count / 10


@pytest.mark.parametrize(
    ("pages", "options"),
    [
        ([0], {}),
        ([0, 0, 0], {}),
        ([8, 9], {}),
        ([2048] + [32] * 15, {}),
        ([256, 0, 1, 300], {"window_left": 1023}),
        ([1 << 20] * 2, {"page_size": 1}),
        ([2**30, 2**30 - 1], {"page_size": 1, "tokens_per_row": 64}),
        ([100] * 33, {}),
        ([100] * 34, {}),
        ([100, 7], {"qo_heads": 142, "kv_heads": 1}),
        ([100, 7], {"qo_heads": 300, "kv_heads": 300}),
        ([2048, 0, 9], {"tokens_per_row": 4}),
        ([300, 1], {"tokens_per_row": 64, "window_left": 1023}),
    ],
)
def test_corner_cases_of_decode(device, kernels, pages, options):
    check(decode_request(pages, **options), WRITERS[kernels], device)


@pytest.mark.parametrize(
    ("queries", "pages"),
    [([0, 0], [5, 900]), ([0, 3], [9000, 90]), ([3, 0], [90, 9000]), ([2000, 1], [125, 9000])],
)
def test_corner_cases_of_ragged_queries(device, kernels, queries, pages):
    check(ragged_request(queries, pages, total_num_rows=2100), WRITERS[kernels], device)


@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_programs_share_nothing_and_sums_carry_across_blocks(device, order, monkeypatch):
    monkeypatch.setattr(schedule_kernel, "_SUMMED", 16)
    queries, pages = [0, 1, 3, 9, 0] * 8 + [600], [900, 0, 17, 300, 4] * 8 + [40]
    with scheduled(order):
        assert check(ragged_request(queries, pages, qo_heads=8, kv_heads=2), write_schedule, device)


@pytest.mark.parametrize(
    ("starts", "num_tokens", "live"),
    [
        ([0, 2, 5, 9], 8, [2, 3, 0]),
        ([0, 2, 5, 8], 4, [2, 0, 0]),
        ([0, 2, 1, 8], 8, [2, 0, 0]),
        ([0, 2**31 - 1, -(2**31), 8], 8, [0, 0, 0]),
        ([1, 2, 5, 8], 8, [0, 0, 0]),
    ],
)
def test_requests_that_do_not_fit_get_no_work(device, kernels, starts, num_tokens, live):
    request = ragged_request(live, [40, 30, 20], total_num_rows=8)
    theirs, info = planned_by_flashinfer(request)
    ours = written(WRITERS[kernels], request, info, device, starts, num_tokens=num_tokens)
    assert schedule_entries(ours, info, 3) == schedule_entries(theirs, info, 3)


def test_more_tiles_than_were_promised_are_not_written(device, kernels):
    request = decode_request([3] * 40, tokens_per_row=4, fixed_uniform_q_len=False)
    _, info = planned_by_flashinfer(request)
    ours = written(WRITERS[kernels], request, info, device, [0, *range(121, 161)])
    entries = schedule_entries(ours, info, 40)
    assert (entries["request_indices"], entries["total_num_rows"]) == ([], 0)


def test_an_empty_last_page_starts_no_chunk(device, kernels):
    theirs, info = planned_by_flashinfer(decode_request([8]))
    ours = written(WRITERS[kernels], decode_request([9]), info, device, last_page_len=[0])
    assert schedule_entries(ours, info, 1) == schedule_entries(theirs, info, 1)


@pytest.mark.parametrize(("queries", "chunks"), [(128, 2), (145, 1)])
def test_a_two_way_window_is_split_only_if_the_chunks_reach_the_last_key(
    device, kernels, queries, chunks
):
    request = ragged_request([queries, 1], [100, 100], qo_heads=8, window_left=120)
    _, info = planned_by_flashinfer(request)
    entries = schedule_entries(
        written(WRITERS[kernels], request, info, device, causal=False), info, 2
    )
    assert max(entries["kv_tile_indices"]) + 1 == chunks
    assert entries["kv_chunk_size"][0] * chunks >= 120 + queries


@pytest.mark.parametrize(
    ("changes", "requests", "merge_indptr"),
    [
        ({"max_query_len": 2}, [0, 0, 2], [0, 2, 2, 2, 2, 3, 4]),
        ({"max_query_len": 1}, [0, 0], [0, 2]),
        ({"min_query_len": 3, "merges_padding": True}, [1], [0, 0, 1, 2, 3, 3, 3, 3, 3]),
    ],
)
def test_a_schedule_may_serve_only_some_requests(device, kernels, changes, requests, merge_indptr):
    request = ragged_request([1, 3, 2], [16, 8, 8], total_num_rows=8)
    _, info = planned_by_flashinfer(request)
    entries = schedule_entries(written(WRITERS[kernels], request, info, device, **changes), info, 3)
    assert (entries["request_indices"], entries["merge_indptr"]) == (requests, merge_indptr)


def test_our_own_layout_has_flashinfers_tile_and_room_for_its_schedule():
    rng = random.Random(1)
    for _ in range(300):
        request = dataclasses.replace(random_request(rng), graph=False, total_num_rows=0)
        batch, tokens, spec = (
            len(request.pages),
            sum(request.queries),
            LayerSpec(request.kv_heads, request.head_dim),
        )
        layer = PlanParams(spec, request.qo_heads, request.page_size, torch.half, torch.half, "NHD")
        theirs = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        expected = schedule_entries(theirs, real_plan(request, theirs), batch)

        tile = cta_tile_q(layer, tokens * layer.group_size // batch)
        budget = 0 if request.no_split else 2 * request.sms // request.kv_heads
        tiles = most_qo_tiles(layer, batch, tokens, tile)
        info, size = fa2_plan_info(layer, batch, tokens, tile, tiles, budget)
        float_size = plan_layout.float_workspace(layer, info.s_offset, "meta").nbytes
        ours = written(write_schedule_torch, request, info)
        assert expected.items() <= schedule_entries(ours, info, batch).items(), request
        assert (ours[size:] == POISON).all()
        partials = expected["o_indptr"][-1] * info.split_kv * request.qo_heads
        assert partials * request.head_dim * 2 <= info.s_offset <= float_size - 4 * partials
