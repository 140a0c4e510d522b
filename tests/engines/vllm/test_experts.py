"""What remote experts take from vLLM's configuration and refuse of it, and an outage."""

import signal
from functools import partial, reduce
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from slotwise.kernels.moe.unpack import expand
from slotwise.rdma import pack
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.serving import UnsupportedFeature
from slotwise.serving.moe.cached_experts import experts_in
from slotwise.serving.plugins.options import Options
from tests.engines import models, outage
from tests.engines.vllm.test_server import generate, serve

__all__ = ["serve"]


@pytest.fixture
def plugin(engine):
    return import_module("slotwise.serving.plugins.vllm.experts")


@pytest.fixture
def config(engine):
    config = engine.configuration(engine.OURS, 1, "auto")
    config.compilation_config.cudagraph_mode = engine.CUDAGraphMode.NONE
    with engine.set_current_vllm_config(config):
        yield config


def moe(name, limit=None, alpha=None, beta=None):
    activation = import_module("vllm.model_executor.layers.fused_moe.activation").MoEActivation
    settings = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    return SimpleNamespace(activation=activation(name), **settings)


@pytest.mark.parametrize(
    ("settings", "layer", "arguments"),
    [
        (["silu"], "SiluAndMul", []),
        (["silu", 3.0], "SiluAndMulWithClamp", [3.0]),
        (["gelu"], "GeluAndMul", []),
        (["gelu_tanh"], "GeluAndMul", ["tanh"]),
        (["swigluoai"], "SwigluOAIAndMul", []),
        (["swigluoai_uninterleave", 3.0, 1.5, 0.5], "SiluAndMulWithClamp", [3.0, 1.5, 0.5]),
        (["swiglustep"], "SwigluStepAndMul", []),
        (["swiglustep", 3.0], "SwigluStepAndMul", [3.0]),
        (["relu2_no_mul"], "ReLUSquaredActivation", []),
    ],
)
def test_an_activation_is_vllms_own(plugin, config, settings, layer, arguments):
    theirs = getattr(import_module("vllm.model_executor.layers.activation"), layer)
    gate, up = 6 * torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
    both = torch.stack([gate, up], 2 if layer == "SwigluOAIAndMul" else 1).flatten(1)
    if "no_mul" in settings[0]:
        gate, both = None, up
    ours = plugin.activation_of(moe(*settings))
    torch.testing.assert_close(ours(gate, up), theirs(*arguments).forward_native(both))


def test_another_activation_is_refused(plugin):
    with pytest.raises(UnsupportedFeature, match="activation situ"):
        plugin.activation_of(moe("situ"))


@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        ("compilation_config.cudagraph_mode", "PIECEWISE", "pass --enforce-eager"),
        ("lora_config", True, "--enable-lora"),
        ("parallel_config.enable_eplb", True, "--enable-eplb"),
        ("parallel_config.data_parallel_size", 2, "--data-parallel-size"),
    ],
)
def test_a_server_that_cannot_have_them_is_refused(plugin, config, setting, value, name):
    *owners, attribute = setting.split(".")
    setattr(reduce(getattr, owners, config), attribute, value)
    with pytest.raises(UnsupportedFeature, match=name):
        plugin.RemoteExperts(Options(experts=[]), config)


def with_expanded_experts(checkpoint, manifest, store):
    """transformers' model, holding the store's rounded weights as floats."""
    model = models.stock(checkpoint)
    for path, layer in zip(ExpertStore(store).files, model.model.layers, strict=True):
        records = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        rounded = experts_in(manifest, records.view(manifest.num_experts, -1))
        gate_up, down = layer.mlp.experts.gate_up_proj.data, layer.mlp.experts.down_proj.data
        weights = gate_up[..., ::2], gate_up[..., 1::2], down
        for weight, matrices in zip(weights, rounded, strict=True):
            weight.copy_(expand(matrices).mT)
    return model


def test_an_int4_store_on_two_ranks_through_an_outage_and_a_shutdown_in_one(serve, tiny, tmp_path):
    whole, store = tiny("gpt_oss"), tmp_path / "store"
    manifest = pack(whole.checkpoint, store, quantize="int4")
    expanded = with_expanded_experts(whole.checkpoint, manifest, store)
    expected = models.greedy(expanded, whole.prompts)
    assert expected != whole.expected  # so the 32-bit experts would not pass
    with (
        outage.on_two_shards(whole, store, expert_cache="15%") as (model, shard),
        serve(model, "--tensor-parallel-size=2") as server,
    ):
        server.forget_events()
        request = partial(generate, server, model.prompts)
        reply = outage.wait_in_an_outage(server, shard, request, until=outage.GOES_ON)
        shard.start()
        assert reply.result() == expected
        assert server.events["expert read"] == 2
        assert outage.ENDED in server._log.read_text()

        outage.wait_in_an_outage(server, shard, request, until=outage.BEGAN)
        server._process.send_signal(signal.SIGTERM)
        server._process.wait(timeout=60)
