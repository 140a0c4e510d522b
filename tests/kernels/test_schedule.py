import dataclasses
import itertools
import os
import random

import pytest
import torch

from slotwise.kernels.schedule import write_schedule, write_schedule_torch
from slotwise.kvcache.flashinfer_private import PlanInfo, schedule_in
from tests.kernels.planners import (
    PlanRequest,
    knows_fixed_query_length,
    model_plan,
    real_plan,
    running_total,
)
from tests.kernels.programs import scheduled

WRITERS = {"triton": write_schedule, "torch": write_schedule_torch}
WORKSPACE_BYTES = 1 << 16
POISON = 0xA5


def decode_request(pages, **options):
    defaults = {"sms": 132, "qo_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
    defaults |= {"graph": True, "window_left": -1}
    if knows_fixed_query_length():
        defaults |= {"uniform_q_len": 1, "fixed_uniform_q_len": True}
    return PlanRequest([1] * len(pages), pages, **defaults | options)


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
    return decode_request(
        [draw() for _ in range(batch)],
        sms=sms,
        qo_heads=kv_heads * rng.choice([1, 3, 4, 7, 8, 16, 24, 71, 130]),
        kv_heads=kv_heads,
        head_dim=rng.choice([64, 128, 256, 512]),
        page_size=page_size,
        window_left=rng.choice([-1, -1, -1, 0, 127, 1023, 4095]),
    )


def views(workspace, info, request):
    return schedule_in(
        workspace,
        info,
        budget=2 * request.sms // request.kv_heads,
        group_size=request.qo_heads // request.kv_heads,
        page_size=request.page_size,
        window_left=request.window_left,
    )


def arrays(schedule):
    return {name: value for name, value in vars(schedule).items() if torch.is_tensor(value)}


def check_against(plan, request, write, device):
    """Overwrite a plan for other lengths, and compare with one made for the live lengths."""
    expected = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    info = plan(request, expected)
    stale = dataclasses.replace(request, pages=[7] * len(request.pages))
    assert plan(stale, torch.zeros_like(expected)) == info, "the layout follows the lengths"
    if not PlanInfo(*info).splits:
        assert views(expected, info, request) is None
        return False

    workspace = torch.full_like(expected, POISON, device=device)
    schedule = views(workspace, info, request)
    write(running_total(request.pages).to(device), schedule)
    for name, wanted in arrays(views(expected, info, request)).items():
        written = getattr(schedule, name)
        assert written.tolist() == wanted.tolist(), f"{name} differs for {request}"
        written.view(torch.uint8).fill_(POISON)
    assert (workspace == POISON).all(), "something beside the schedule was written"
    return True


def python_plan(request, workspace):
    return model_plan(request, workspace)[0]


def test_the_schedule_is_flashinfers_own_entry_for_entry(device, kernels):
    # The interpreter takes over a minute for all of them, which only CI is asked to spend.
    slow = (device, kernels) == ("cpu", "triton") and os.environ.get("REQUIRE_NVCC") != "1"
    rng, wanted = random.Random(0), 150 if slow else 2000
    requests = (random_request(rng) for _ in range(2 * wanted))  # some have no schedule
    compared = (r for r in requests if check_against(real_plan, r, WRITERS[kernels], device))
    assert len(list(itertools.islice(compared, wanted))) == wanted


@pytest.mark.parametrize(
    ("pages", "options"),
    [
        ([0], {}),
        ([0, 0, 0], {}),
        ([8, 9], {}),
        ([2048] + [32] * 15, {}),
        ([256, 0, 1, 300], {"window_left": 1023}),
        ([1 << 20] * 2, {"page_size": 1}),
        ([100] * 33, {}),
        ([100, 7], {"qo_heads": 142, "kv_heads": 1}),
    ],
)
def test_corner_cases_match_the_python_planner(device, kernels, pages, options):
    assert check_against(python_plan, decode_request(pages, **options), WRITERS[kernels], device)


@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_programs_share_nothing(device, order):
    request = decode_request([900, 0, 17, 300], qo_heads=8, kv_heads=2)
    with scheduled(order):
        assert check_against(python_plan, request, write_schedule, device)


def test_the_python_planner_is_flashinfers_own():
    """The stand-in for FlashInfer's compiled module plans with it, prefill included."""
    rng = random.Random(1)
    for _ in range(600):
        request = random_request(rng)
        if rng.random() < 0.6:
            most = rng.choice([1, 5, 40])
            queries = [rng.randint(1, most) for _ in request.pages]
            request = dataclasses.replace(
                request, queries=queries, graph=False, no_split=rng.random() < 0.2
            )
        real, model = torch.zeros(2, 4 * WORKSPACE_BYTES, dtype=torch.uint8)
        wanted, got = PlanInfo(*real_plan(request, real)), PlanInfo(*python_plan(request, model))
        assert got.partial_sums_offset >= wanted.partial_sums_offset
        assert got._replace(partial_sums_offset=0) == wanted._replace(partial_sums_offset=0)
        assert torch.equal(model, real), request
