"""What vLLM alone asks of a backend, on FlashInfer's kernels."""

import tests.engines.vllm.cpu  # noqa: F401

# isort: split
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype

from ptx_emulator import Graph
from slotwise.serving.plugins.vllm.attention import SlotwiseMetadata
from slotwise.serving.plugins.vllm.planning import AttentionPlanner
from tests.engines.test_replayed_step import LAYERS, assert_replays
from tests.engines.traffic import DEVICE, Traffic
from tests.engines.vllm.test_planning import step_of

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("flashinfer")]


def test_a_latent_drafter_that_is_not_causal(engine):
    assert_replays(engine, 4, causal=False, **LAYERS["latent"])


# A layer has attention and its merge, after the CSR arrays and the schedule in the first.
# Cascade attention adds two kernels to each layer, and two to the plan.
@pytest.mark.parametrize(("cascade", "expected"), [("0", [4, 2, 2]), ("1", [8, 4, 4])])
def test_a_ragged_graph_holds_one_plan_for_all_its_layers(engine, monkeypatch, cascade, expected):
    monkeypatch.setenv("SLOTWISE_CASCADE", cascade)
    config = engine.configuration(engine.OURS, 4, "auto")
    config.speculative_config.enable_adaptive_verification = True
    with Traffic() as traffic, set_default_torch_dtype(torch.bfloat16):
        with set_current_vllm_config(config):
            layers = [Attention(8, 64, 1.0, 2, prefix=name) for name in "abc"]
        pools = [torch.zeros(1, 2, 16, 2 * 64, device=DEVICE) for _ in layers]
        q, out = torch.zeros(2, 12, 8, 64, device=DEVICE)
        spec = SimpleNamespace(block_size=16, dtype=torch.bfloat16)
        planner = AttentionPlanner(spec, [*"abc"], config, DEVICE, 4)

        def for_capture(counts):
            step = step_of(config, counts, device=DEVICE)
            planner.prepare_capture(step)
            return SlotwiseMetadata(planner, step)

        def kernels(metadata):
            return [
                traffic.of(x.impl.forward, x, q, None, None, pool, metadata, out)["kernels"]
                for x, pool in zip(layers, pools, strict=True)
            ]

        kernels(warmed_up := for_capture([4, 4, 4]))
        for metadata in warmed_up, for_capture([2, 2]):  # vLLM may skip a smaller graph's warm-up.
            with Graph().recording():
                assert kernels(metadata) == expected
