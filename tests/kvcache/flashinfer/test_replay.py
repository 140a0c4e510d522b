"""Our wrappers in graphs, and what their plans cost the host."""

import inspect

import pytest
import torch

from tests.kvcache.flashinfer_harness import FP8, capture_own_graph
from tests.kvcache.wrappers import DECODE, MLA, PREFILL, Requests, host_plans, theirs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("flashinfer")]

HOST_TRAFFIC = {"uploads", "read_backs", "plans", "waits"}
TOKENS = 24
# Each step's query counts and lengths. The first fixes the capacity.
RAGGED = (
    ([6, 6, 6, 6], [6, 6, 6, 6]),
    ([1, 0, 20, 1], [700, 33, 20, 129]),
    ([0, 0, 0, 0], [0, 9, 0, 0]),
    ([3, 2, 1, 0], [0, 257, 640, 0]),
    ([1, 21, 1, 1], [128, 400, 1, 16]),
)
DECODING = [([1] * 4, lengths) for _, lengths in RAGGED]
ragged_kinds = pytest.mark.parametrize("kind", [PREFILL, MLA])
every_kind = pytest.mark.parametrize("kind", [DECODE, PREFILL, MLA])


def set_up(kind, device, graph=True, wrapper_options=None, **options):
    """Returns the requests, a wrapper that has planned and run once, and the later steps."""
    first, *steps = DECODING if kind == DECODE else RAGGED
    options = ({"causal": True} if kind == PREFILL else {}) | options
    requests = Requests(kind, device, 4, sum(first[0]), **options).arrange(*first)
    wrapper = requests.plan(requests.wrapper(graph=graph, **wrapper_options or {}))
    requests.run(wrapper)
    return requests, wrapper, steps


def replay_and_check(requests, replay, result, steps, before=lambda: None, **scales):
    for step in steps:
        requests.arrange(*step)
        for each in result if isinstance(result, tuple) else [result]:
            each.fill_(torch.nan)
        before()
        replay()
        requests.check(result, **scales)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DECODE, {}),
        (DECODE, {"window_left": 140, "layout": "HND", "page_size": 3}),
        (PREFILL, {}),
        (PREFILL, {"causal": False, "window_left": 9}),
        (PREFILL, {"disable_split_kv": True}),
        (MLA, {}),
        (MLA, {"heads": 20, "causal": False}),
    ],
)
def test_one_capture_holds_the_plan_while_lengths_and_query_counts_change(device, kind, options):
    requests, wrapper, steps = set_up(kind, device, **options)
    with host_plans(kind) as plans:
        replay, result = capture_own_graph(device, lambda: requests.run(requests.plan(wrapper)))
    assert (wrapper.planned_on_device, plans.call_count) == (True, 0)
    replay_and_check(requests, replay, result, steps)


@every_kind
def test_the_plan_may_come_before_each_replay_as_in_flashinfer(device, kind):
    requests, wrapper, steps = set_up(kind, device)
    replay, result = capture_own_graph(device, lambda: requests.run(wrapper))
    replay_and_check(requests, replay, result, steps, before=lambda: requests.plan(wrapper))


@pytest.mark.parametrize("kind", [DECODE, PREFILL])
def test_flashinfers_own_plan_may_come_before_a_replay_too(device, kind):
    requests, wrapper, steps = set_up(kind, device)
    replay, result = capture_own_graph(device, lambda: requests.run(wrapper))

    def plan_on_host():
        requests.plan(super(type(wrapper), wrapper))
        assert not wrapper.planned_on_device

    replay_and_check(requests, replay, result, steps[:1], before=plan_on_host)
    replay_and_check(requests, replay, result, steps[1:], before=lambda: requests.plan(wrapper))


def test_a_callers_output_keeps_no_stale_rows(device):
    requests, wrapper, steps = set_up(PREFILL, device, kv_dtype=FP8)
    out, scales = torch.empty_like(requests.q), {"k_scale": 0.5, "v_scale": 2.0}

    def step():
        return requests.run(requests.plan(wrapper), out=out, return_lse=False, **scales)

    replay_and_check(requests, *capture_own_graph(device, step), steps, **scales)


def test_a_callers_log_sum_exp_keeps_none_even_if_it_is_not_returned(device):
    requests, wrapper, steps = set_up(PREFILL, device)
    lse = torch.full(requests.q.shape[:2], torch.nan, device=device)
    requests.arrange(*steps[0]).plan(wrapper)
    requests.check((requests.run(wrapper, lse=lse, return_lse=False), lse))


@ragged_kinds
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(("tokens", "served"), [(TOKENS, [9, 11, 0, 0]), (10, [9, 0, 0, 0])])
def test_more_live_tokens_than_q_has_stay_in_bounds(device, kind, graph, tokens, served):
    """The emulator faults on an access outside a call's tensors."""
    requests, wrapper, _ = set_up(kind, device, graph)
    requests.arrange([9, 11, 600, 5], [300, 11, 700, 90])
    requests.q = requests.q[:tokens].clone()
    requests.check(requests.run(requests.plan(wrapper)), served)


@ragged_kinds
def test_graphs_of_several_sizes_share_a_wrapper(device, kind):
    requests, wrapper, _ = set_up(kind, device)
    sizes = {8: [5, 3, 0, 0], TOKENS: [5, 3, 9, 1], 5: [5, 0, 0, 0]}
    graphs = [capture_own_graph(device, lambda n=n: requests.run(wrapper, n)) for n in sizes]
    requests.arrange(sizes[TOKENS], [300, 11, 700, 90])
    for (replay, result), served in zip(graphs, sizes.values(), strict=True):
        requests.plan(wrapper)
        replay()
        requests.check(result, served)


@ragged_kinds
def test_smaller_graphs_of_two_pools_are_each_whole(device, kind):
    requests, wrapper, _ = set_up(kind, device)
    pools = requests.pool.clone(), requests.pool
    graphs = [
        capture_own_graph(device, lambda: requests.run(wrapper, 8)) for requests.pool in pools
    ]
    replay, result = graphs[1]
    requests.arrange([2, 1, 3, 9], [300, 9, 20, 50]).plan(wrapper)
    replay()
    requests.check(result, [2, 1, 3, 0])


@pytest.mark.parametrize("queries", [[1, 1, 0, 0], [9, 9, 9, 9]])
@pytest.mark.parametrize("changes", [{}, {"causal": False}])
def test_an_mla_graph_outlives_eager_steps_of_other_sizes(device, queries, changes):
    requests, wrapper, steps = set_up(MLA, device)
    replay, result = capture_own_graph(device, lambda: requests.run(wrapper))
    other = Requests(MLA, device, 4, sum(queries)).arrange(queries, [9] * 4)
    other.check(other.run(other.plan(wrapper, **changes)), **changes)

    def plan_and_run_another_size():
        requests.plan(wrapper)
        other.pool = requests.pool
        other.run(wrapper)

    replay_and_check(requests, replay, result, steps, before=plan_and_run_another_size)


def test_a_promise_of_equal_counts_sizes_the_tile_and_admits_fewer(device):
    if "uniform_q_len" not in inspect.signature(theirs(PREFILL).plan).parameters:
        pytest.skip("this release has no such option")
    requests = Requests(PREFILL, device, 4, 16, causal=True, uniform_q_len=4)
    wrapper = requests.plan(requests.arrange([4] * 4, [4] * 4).wrapper())
    requests.check(requests.run(requests.arrange([4, 1, 0, 3], [300, 11, 7, 90]).plan(wrapper)))
    assert (wrapper.planned_on_device, wrapper._plan_info[3]) == (True, 16)


@every_kind
@pytest.mark.parametrize("graph", [True, False])
def test_a_later_plan_reads_back_and_uploads_nothing_and_only_copies(
    device, strict_cuda, kind, graph
):
    requests, wrapper, steps = set_up(kind, device, graph)
    requests.arrange(*steps[0])
    with strict_cuda.counting() as counts:
        requests.plan(wrapper)
    is_joined = kind == MLA and not graph  # by one `cat`
    assert counts.keys() <= {"launches", "copies", "operators", "allocations"}
    assert (counts["operators"], counts["allocations"]) == (is_joined, is_joined)
    with strict_cuda.counting() as counts:
        result = requests.run(wrapper)
    assert not counts.keys() & HOST_TRAFFIC
    requests.check(result)


@every_kind
def test_outside_graph_mode_any_batch_size_is_planned_on_the_device(device, strict_cuda, kind):
    _, wrapper, _ = set_up(kind, device, graph=False)
    for rows in 1, 9, 150:
        options = {"causal": True} if kind == PREFILL else {}
        requests = Requests(kind, device, rows, rows, most_keys=200, **options)
        requests.arrange([1] * rows, [200] + [7] * (rows - 1))
        with strict_cuda.counting() as counts:
            result = requests.run(requests.plan(wrapper))
        assert not counts.keys() & HOST_TRAFFIC
        requests.check(result)


@every_kind
def test_a_plan_from_the_wrappers_own_buffers_is_one_launch(device, strict_cuda, kind):
    requests, _, steps = set_up(kind, device)
    wrapper = requests.plan(requests.wrapper(buffers=requests.arrays))
    requests.arrange(*steps[0])
    with strict_cuda.counting() as counts:
        requests.plan(wrapper)
    assert counts == {"launches": 1}
    requests.check(requests.run(wrapper))


@every_kind
@pytest.mark.parametrize("graph", [True, False])
def test_no_later_plan_or_run_waits_for_the_gpu(device, kind, graph):
    requests, wrapper, steps = set_up(kind, device, graph)
    requests.arrange(*steps[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = requests.run(requests.plan(wrapper))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    requests.check(result)
