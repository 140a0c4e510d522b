"""Which of the host's counts and lengths a plan relies on, and how many plans a step makes."""

import tests.engines.vllm.cpu  # noqa: F401

# isort: split
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from slotwise.kvcache import PagedAttention
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.vllm.planning import AttentionPlanner, PlanInputs
from tests.engines.traffic import DEVICE, Traffic
from tests.engines.vllm import layer

CPU = torch.device("cpu")


@pytest.fixture
def config():
    """With three drafts a step."""
    return layer.configuration(layer.OURS, 4, "auto")


def step_of(config, counts, prefilling=(), causal=True, device=CPU):
    rows, starts = len(counts), torch.tensor([0, *counts]).cumsum(0).int()
    lengths = torch.tensor(counts).int() + 10
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=rows,
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=64,
        block_table_tensor=torch.zeros(rows, 4, dtype=torch.int32, device=device),
        slot_mapping=None,
        is_prefilling=torch.tensor([row in prefilling for row in range(rows)]),
        causal=causal,
    )
    return PlanInputs(config, common, rows)


@pytest.mark.parametrize(
    ("speculation", "counts", "prefilling", "is_known"),
    [
        (None, [1, 2, 30], [], True),
        ("fixed", [4, 4, 30], [2], True),
        ("fixed", [4, 4, 30], [], True),  # A draft model is told that no row is prefilling.
        ("fixed", [4, 2, 30], [1, 2], True),
        ("fixed", [4, 2, 30], [2], False),  # The second row's last drafts may have been rejected.
        ("fixed", [4, 4, 4], [], False),
        ("adaptive", [3, 3, 30], [2], False),
        ("adaptive", [20, 30], [0, 1], True),
    ],
)
def test_host_lengths_are_offered_only_if_exact_and_never_read_back(
    config, speculation, counts, prefilling, is_known
):
    config.speculative_config.enable_adaptive_verification = speculation == "adaptive"
    config.speculative_config = speculation and config.speculative_config
    with Traffic() as traffic:
        step = step_of(config, counts, prefilling, device=DEVICE)
        assert not any(traffic.of(lambda: (step.on_host, step.on_device)).values())
    assert (step.on_host is not None) == is_known


@pytest.mark.parametrize(
    ("is_adaptive", "captured_in", "counts", "tokens_per_row"),
    [
        (False, None, [4, 4], 4),
        (False, None, [4, 3], None),
        (False, "FULL_AND_PIECEWISE", [4, 4, 0], 4),
        (False, "FULL", [4, 4], None),
        (False, "FULL", [1, 1], 1),  # A draft model's later steps have graphs of their own.
        (True, None, [3, 3], None),
        (True, None, [1, 1], 1),
        (True, "FULL_DECODE_ONLY", [4, 4], None),
    ],
)
def test_equal_counts_are_trusted_only_if_the_device_must_have_them(
    config, is_adaptive, captured_in, counts, tokens_per_row
):
    config.speculative_config.enable_adaptive_verification = is_adaptive
    config.compilation_config.cudagraph_mode = CUDAGraphMode[captured_in or "FULL"]
    step = step_of(config, counts)
    step.is_captured = captured_in is not None
    assert step.on_device.get("tokens_per_row") == tokens_per_row
    assert ("qo_indptr" in step.on_device) == (tokens_per_row is None)


@pytest.fixture
def impls(config):
    """Of four layers that are alike."""
    with set_current_vllm_config(config):
        layers = [Attention(8, 64, 1.0, 2, per_layer_sliding_window=4, prefix=x) for x in "abcd"]
    return {each.layer_name: each.impl for each in layers}


def group_of(config, names):
    spec = SimpleNamespace(block_size=16, dtype=torch.float32)
    return AttentionPlanner(spec, names, config, CPU, 4)


@pytest.fixture
def plans(monkeypatch):
    """The `PagedAttention` of each plan."""
    planned = []
    monkeypatch.setattr(PagedAttention, "plan", lambda self, **_: planned.append(self))
    return planned


@pytest.mark.parametrize(("gains", "given"), [(True, "lengths_cpu"), (False, "qo_indptr")])
def test_host_lengths_are_uploaded_only_where_they_gain(config, impls, monkeypatch, gains, given):
    arguments = {}
    monkeypatch.setattr(PagedAttention, "gains_from_lengths_cpu", gains)
    monkeypatch.setattr(PagedAttention, "plan", lambda self, **plan: arguments.update(plan))
    group_of(config, ["a"]).planned(step_of(config, [4, 30]), impls["a"])
    assert given in arguments


def test_a_warm_up_and_its_capture_each_plan_once_for_all_layers(config, impls, plans):
    group, step, counts = group_of(config, ["a", "b", "c"]), step_of(config, [4, 2]), []
    for name in "abcabc":
        group.planned(step, impls[name])
        counts.append(len(plans))
    assert counts == [1, 1, 1, 2, 2, 2]


def test_a_draft_model_shares_its_targets_attention_but_not_its_plan(config, impls, plans):
    target, draft, other = (group_of(config, [*names]) for names in ("abc", "c", "d"))
    verification = step_of(config, [4, 4])
    target.planned(verification, impls["a"])
    draft.planned(step_of(config, [1, 1]), impls["c"])
    target.planned(verification, impls["b"])
    assert plans == [plans[0]] * 3
    assert other.planned(verification, impls["d"]) is not plans[0]  # It has another page table.


def test_a_block_that_is_longer_than_its_window_is_refused(config, impls):
    group = group_of(config, ["a"])
    group.planned(step_of(config, [4], causal=False), impls["a"])
    with pytest.raises(UnsupportedFeature, match="among 5 tokens in a window of 4"):
        group.planned(step_of(config, [5], causal=False), impls["a"])


def test_causality_that_differs_among_requests_is_refused(config):
    with pytest.raises(UnsupportedFeature, match="causal in only some"):
        step_of(config, [4, 4], causal=torch.tensor([True, False]))
