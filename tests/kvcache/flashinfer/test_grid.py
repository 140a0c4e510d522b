"""Our wrappers against FlashInfer's own and against fp64, over grids like those of its tests."""

import random

import pytest
import torch

from tests.kernels.planning.planners import schedule_entries
from tests.kvcache.flashinfer_harness import FP8, assert_rows_close
from tests.kvcache.wrappers import (
    DECODE,
    MLA,
    PREFILL,
    Requests,
    host_plans,
    seeded_grid,
    theirs,
)

pytestmark = pytest.mark.usefixtures("flashinfer")

# Each needs a module of its own, so there are few.
VARIANTS = [
    {},
    {},
    {"window_left": 0},
    {"window_left": 33},
    {"window_left": 260},
    {"kv_dtype": FP8},
    {"dtype": torch.float16, "window_left": 140, "logits_soft_cap": 2.0},
]
FA2_AXES = {
    "graph": [True, False],
    "batch_size": [1, 3, 12, 17],
    "most_keys": [54, 97, 512, 1100],
    "page_size": [1, 5, 8, 16],
    "heads": [(4, 4), (32, 4), (6, 2), (7, 1), (16, 16)],
    "layout": ["NHD", "HND"],
    "variant": VARIANTS,
}


def grid(count, **axes):
    """`make stress` runs twice as many more."""
    quick, cases = seeded_grid(count, **axes), seeded_grid(2 * count, **axes)
    slow = (pytest.param(case, marks=pytest.mark.slow) for case in cases)
    return pytest.mark.parametrize("case", [*quick, *slow])


def random_steps(case, queries_of):
    """The first step has the most queries that any will."""
    rng, rows, most_keys = random.Random(str(case)), case["batch_size"], case["most_keys"]
    for step in range(2):
        queries = [queries_of(rng, step) for _ in range(rows)]
        lengths = [max(int(most_keys * rng.random() ** 3), count, 1) for count in queries]
        lengths[rng.randrange(rows)] = most_keys
        yield queries, lengths


def compare(kind, case, device, queries_of, **options):
    """Returns whether any keys were split."""
    steps, graph = list(random_steps(case, queries_of)), case["graph"]
    rows, tokens = case["batch_size"], sum(steps[0][0])
    shape = *case["heads"], case["page_size"], case["layout"], case["most_keys"]
    requests = Requests(kind, device, rows, tokens, *shape, **case["variant"], **options)
    scales = {"k_scale": 0.5, "v_scale": 2.0} if requests.pool.dtype == FP8 else {}
    wrapper, fresh = requests.wrapper(graph=graph), requests.wrapper(theirs, graph)
    requests.arrange(*steps[0])
    requests.plan(wrapper), requests.plan(fresh)

    requests.arrange(*steps[1])
    live = sum(requests.queries)
    with host_plans(kind) as plans:
        result = requests.run(requests.plan(wrapper), live, **scales)
    assert (wrapper.planned_on_device, plans.call_count) == (True, 0)
    requests.check(result, **scales)

    expected = requests.run(requests.plan(fresh), live, **scales)
    written, planned = (
        schedule_entries(each._int_workspace_buffer, each._plan_info, rows)
        for each in (wrapper, fresh)
    )
    if graph:
        assert list(wrapper._plan_info) == list(fresh._plan_info)
    has_two_way_window = "window_left" in case["variant"] and not options.get("causal", True)
    if has_two_way_window and max(requests.queries) > written["cta_tile_q"]:
        return False  # FlashInfer's own schedule may lose keys
    assert planned.items() <= written.items()
    assert all(map(torch.equal, result, expected))
    return any(planned["kv_tile_indices"])


@grid(28, **FA2_AXES, q_len_per_req=[1, 1, 2, 5])
def test_decode(device, case):
    count = case["q_len_per_req"]
    compare(DECODE, case, device, lambda rng, step: count, q_len_per_req=count)


@grid(35, **FA2_AXES, most_queries=[1, 4, 17, 37], causal=[True, False])
def test_prefill(device, case):
    most = case["most_queries"]

    def queries_of(rng, step):
        return rng.choice([1, most, rng.randint(case["batch_size"] == 1, most)]) if step else most

    compare(PREFILL, case, device, queries_of, causal=case["causal"])


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("kind", [DECODE, PREFILL])
@pytest.mark.parametrize(("batch_size", "splits"), [(3, True), (140, False)])
def test_keys_are_split_where_flashinfer_splits_them(device, kind, graph, batch_size, splits):
    case = {"graph": graph, "batch_size": batch_size, "most_keys": 400, "page_size": 16}
    case |= {"heads": (6, 2), "layout": "NHD", "variant": {}}
    assert compare(kind, case, device, lambda rng, step: 1) == splits


@grid(
    12, graph=[True, False], batch_size=[1, 3, 7], most_keys=[17, 96, 514], page_size=[1, 16],
    heads=[16, 64, 128], most_queries=[1, 2, 5], causal=[True, False],
)  # fmt: skip
def test_mla(device, case):
    """Our work list is not FlashInfer's, so only its layout and the outputs can be compared."""
    most, graph = case["most_queries"], case["graph"]
    first, second = random_steps(case, lambda rng, step: rng.randint(1, most) if step else most)
    sizes = {name: case[name] for name in ("heads", "page_size", "most_keys", "causal")}
    requests = Requests(MLA, device, case["batch_size"], sum(first[0]), **sizes).arrange(*first)
    wrapper = requests.plan(requests.wrapper(graph=graph))
    fresh = requests.plan(requests.wrapper(theirs, graph))
    if graph:
        assert list(wrapper._plan_info)[:16] == list(fresh._plan_info)[:16]

    live = sum(requests.arrange(*second).queries)
    with host_plans(MLA) as plans:
        result = requests.run(requests.plan(wrapper), live)
    assert (wrapper.planned_on_device, plans.call_count) == (True, 0)
    requests.check(result)
    assert_rows_close(result[0], requests.run(requests.plan(fresh), live)[0])


@pytest.mark.parametrize("graph", [True, False])
def test_a_two_way_window_keeps_the_keys_that_flashinfers_schedule_loses(device, graph):
    requests = Requests(PREFILL, device, 1, 300, window_left=20, causal=False).arrange([300], [600])
    requests.check(requests.run(requests.plan(requests.wrapper(graph=graph))))
    with pytest.raises(AssertionError, match="exceed"):
        requests.check(requests.run(requests.plan(requests.wrapper(theirs, graph))))
