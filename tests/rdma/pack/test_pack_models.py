"""Packed records hold the matrices that transformers computes with."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from slotwise.rdma import ExpertClient, ExpertServer, pack
from tests.rdma import hosts

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,  # half of hidden, so gate_up is square and its shape tells nothing
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "granitemoe": {"num_local_experts": 3},
    "mixtral": {"num_local_experts": 3},
    "olmoe": {"num_experts": 3},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
}


def served_layers(store):
    """Each MoE layer's number in the model, with its gate_up and down in a registered tensor."""
    with ExpertServer(store, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        count = client.manifest.num_experts
        arena = torch.empty(count, client.record_stride, dtype=torch.uint8)
        region, views = client.register(arena), client.views(arena)
        for layer, model_layer in enumerate(client.manifest.moe_layer_to_model_layer):
            client.read([(layer, expert) for expert in range(count)], into=region).wait()
            yield model_layer, views["gate_up"], views["down"]


@pytest.mark.parametrize("as_on_the_hub", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family, as_on_the_hub):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "m", save_original_format=as_on_the_hub, max_shard_size=2000)
    pack(tmp_path / "m", tmp_path / "store")
    expected = {
        int(name.split(".")[2]): module
        for name, module in model.named_modules()
        if name.endswith(".experts")
    }
    for layer, gate_up, down in served_layers(tmp_path / "store"):
        experts = expected.pop(layer)
        assert torch.equal(gate_up, experts.gate_up_proj)
        assert torch.equal(down, experts.down_proj)
    assert not expected


@pytest.mark.hub
def test_all_of_granite_arrives_bit_for_bit(tmp_path):
    snapshot = Path(snapshot_download(GRANITE, allow_patterns=["model*.safetensors*"]))
    packed = hosts.slotwise("pack", GRANITE, tmp_path)
    assert f"packed {GRANITE}" in packed.stdout, packed.stderr
    with safe_open(snapshot / "model.safetensors", "pt") as checkpoint:
        for layer, *arrived in served_layers(tmp_path):
            for name, tensor in zip(("input", "output"), arrived, strict=True):
                key = f"model.layers.{layer}.block_sparse_moe.{name}_linear.weight"
                expected = checkpoint.get_tensor(key)
                assert torch.equal(tensor.view(torch.int16), expected.view(torch.int16))
    assert layer == 23
    for path in tmp_path.glob("*.xpr"):  # pytest would keep these 2 GiB for three runs
        path.unlink()
