"""Layers on a cache's slots, with no transformers model, from each kind of store."""

import json

import pytest
import torch

from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import fused_moe_torch
from slotwise.rdma import ExpertClient, ExpertServer, pack
from slotwise.rdma.store.manifest import decode_expert_manifest
from slotwise.serving.moe.cached_experts import (
    CachedExperts,
    ExpertShape,
    Guess,
    check_store_fits,
    experts_in,
    predict_next_experts,
)
from tests.conftest import EMULATED, HAS_GPU
from tests.rdma.samples import NVFP4_MANIFEST
from tests.rdma.store.test_manifest import FIELDS, MANIFEST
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


@pytest.mark.integration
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


def without(*prefixes):
    return MANIFEST | {"fields": {n: f for n, f in FIELDS.items() if not n.startswith(prefixes)}}


@pytest.mark.parametrize(
    ("stated", "gated", "biased"),
    [
        (NVFP4_MANIFEST, True, False),
        (without("gate"), False, True),
        (without("gate_bias", "up_bias"), True, True),  # `pack` drops GPTQ's biases of zeros.
        (without("gate_bias", "up_bias", "down_bias"), True, False),
    ],
)
def test_a_stores_fields_say_whether_it_has_a_gate_and_biases(stated, gated, biased):
    store = decode_expert_manifest(json.dumps(stated).encode())
    shape = ExpertShape(store.num_experts, store.hidden, store.inter, gated, biased)
    layer = store.moe_layer_to_model_layer[1]
    assert check_store_fits(store, layer, shape, "") == 1
    for key, value in ("gated", gated), ("biased", biased):
        with pytest.raises(ValueError, match=f"has {key}={value}"):
            check_store_fits(store, layer, shape._replace(**{key: not value}), "")


@pytest.mark.parametrize(
    ("rank", "ranks", "expected"), [(0, 1, [7, 6, 5, 4]), (0, 2, [6, 4]), (1, 3, [7, 4])]
)
def test_a_rank_predicts_the_best_of_its_own_experts(rank, ranks, expected):
    router = torch.arange(8.0)[:, None]
    guess = predict_next_experts(torch.ones(1, 1), 3, router, 4, rank, ranks)
    assert (guess.layer, guess.experts.tolist()) == (3, [expected])
