"""Layers on a cache's slots, with no transformers model, from each kind of store."""

import pytest
import torch

from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import fused_moe_torch
from slotwise.rdma import ExpertClient, ExpertServer, pack
from slotwise.serving.moe.cached_experts import (
    CachedExperts,
    Guess,
    experts_in,
    predict_next_experts,
)
from tests.conftest import EMULATED, HAS_GPU
from tests.serving.tiny_moe import EXPERTS, TOP_K, save_moe

HIDDEN = 64


@pytest.fixture(scope="module", params=[None, "fp8", "int4"])
def client(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2}
    saved = save_moe(folder, dtype=torch.bfloat16, **sizes)
    pack(saved.folder, folder / "packed", quantize=request.param)
    with (
        ExpertServer(folder / "packed", rails=None) as server,
        ExpertClient(server.address, "tcp") as client,
    ):
        yield client


def routed(tokens, dtype, device):
    torch.manual_seed(0)
    weights, chosen = torch.rand(tokens, EXPERTS).topk(TOP_K)
    chosen[-1, -1] = -1
    return torch.randn(tokens, HIDDEN).to(device, dtype), chosen.to(device), weights.to(device)


def in_float64(client, layer, states, chosen, weights):
    records = [torch.frombuffer(client.fetch(layer, e), dtype=torch.uint8) for e in range(EXPERTS)]
    experts = experts_in(client.manifest, torch.stack(records).to(states.device))
    return fused_moe_torch(states.double(), chosen, weights, experts, EXPERTS, Activation())


def test_the_caches_size_changes_no_bit(client, kernels, device):
    interpreted = kernels == "triton" and not (EMULATED or HAS_GPU)  # which gets bfloat16 wrong
    dtype, tolerance = (torch.float32, 1e-5) if interpreted else (torch.bfloat16, 2e-2)
    inputs, results = routed(3, dtype, device), []
    for slots in 2, 2 * EXPERTS:
        experts = CachedExperts(client, slots, torch.device(device), dtype, kernels)
        experts.run(0, *inputs, Activation(), Guess(1, inputs[1][:, :1]))
        results.append(experts.run(1, *inputs, Activation()))
        assert experts.counters().uses == 2 * (3 * TOP_K - 1)
    assert torch.equal(*results)
    expected = in_float64(client, 1, *inputs)
    assert (results[0] - expected).abs().max() < tolerance * expected.abs().max()


def test_no_tokens_give_no_rows_and_a_wrong_shape_or_expert_is_refused(client, kernels, device):
    experts = CachedExperts(client, 2, torch.device(device), torch.float32, kernels)
    states, chosen, weights = routed(2, torch.float32, device)
    assert experts.run(0, states[:0], chosen[:0], weights[:0], Activation()).shape == (0, HIDDEN)
    with pytest.raises(ValueError, match=rf"states must be \[tokens, {HIDDEN}\]"):
        experts.run(0, states[:, 1:], chosen, weights, Activation())
    with pytest.raises(ValueError, match=f"no layer 0, expert {EXPERTS}"):
        experts.run(0, states, torch.full_like(chosen, EXPERTS), weights, Activation())


@pytest.mark.parametrize(
    ("rank", "ranks", "expected"), [(0, 1, [7, 6, 5, 4]), (0, 2, [6, 4]), (1, 3, [7, 4])]
)
def test_a_rank_predicts_the_best_of_its_own_experts(rank, ranks, expected):
    router = torch.arange(8.0)[:, None]
    guess = predict_next_experts(torch.ones(1, 1), 3, router, 4, rank, ranks)
    assert (guess.layer, guess.experts.tolist()) == (3, [expected])
