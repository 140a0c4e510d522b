"""Where a private name of vLLM's has changed, its feature is refused and the others go on."""

import tests.engines.vllm.cpu  # noqa: F401

# isort: split
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import attention, chunked_local_attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.vllm import compat, register
from slotwise.serving.plugins.vllm.attention import SlotwiseMetadataBuilder
from tests.engines.replayed_step import PLAIN
from tests.engines.vllm.layer import OURS, Layer

LAYERS = {
    "chunked attention": {"spec": replace(PLAIN, chunk=32)},
    "an FP8 KV cache": {"kv_dtype": torch.float8_e4m3fn},
}


class Experts(RoutedExperts):
    """Asks for its method as vLLM's own layer does, which needs a process group."""

    def __init__(self):
        torch.nn.Module.__init__(self)
        self.quant_method = self._get_quant_method("", None, None)


def start(feature):
    if feature in LAYERS:
        chunked_local_attention.create_chunked_local_attention_backend.cache_clear()
        Layer(OURS, 1, **LAYERS[feature])
    else:
        assert compat.with_expert_methods(Experts, lambda layer: "ours").quant_method == "ours"


def without(name):
    def missing(layer):
        raise AttributeError(name)

    return property(missing, lambda layer, value: None)


def with_a_lookback(create):
    def changed(underlying_attn_backend, attention_chunk_size, lookback=0):
        return create(underlying_attn_backend, attention_chunk_size)

    changed.cache_clear = create.cache_clear
    return changed


@pytest.mark.parametrize(
    ("refused", "owner", "name", "change"),
    [
        ("an FP8 KV cache", attention.Attention, "_v_scale_float", without),
        (
            "chunked attention",
            chunked_local_attention,
            "create_chunked_local_attention_backend",
            lambda name: with_a_lookback(getattr(chunked_local_attention, name)),
        ),
        ("remote experts", RoutedExperts, "_get_quant_method", lambda name: lambda self: None),
    ],
)
def test_a_mismatch_refuses_its_own_feature_alone(monkeypatch, refused, owner, name, change):
    monkeypatch.setattr(owner, name, change(name), raising=False)
    with pytest.raises(UnsupportedFeature, match=f"support {refused}: .*{name}"):
        start(refused)
    for feature in {*LAYERS, "remote experts"} - {refused}:
        start(feature)


def test_a_chunked_builder_with_other_overrides_is_refused():
    with pytest.raises(UnsupportedFeature, match=r"chunked attention: .* overrides \['build'\]"):
        type("ChunkedLocalAttentionBuilder", (SlotwiseMetadataBuilder,), {"build": None})


def test_a_builder_that_we_do_not_know_is_refused():
    with pytest.raises(UnsupportedFeature, match="layers that need Renamed"):
        type("Renamed", (SlotwiseMetadataBuilder,), {})(None, [], None, None, 4)


def test_experts_that_choose_their_own_method_are_refused_and_the_patch_is_undone():
    original = RoutedExperts._get_quant_method
    stubborn = type("Stubborn", (Experts,), {"_get_quant_method": lambda *_: "its own"})
    with pytest.raises(UnsupportedFeature, match="remote experts: a Stubborn chooses its own"):
        compat.with_expert_methods(stubborn, lambda layer: "ours")
    assert RoutedExperts._get_quant_method is original


def test_a_registry_that_has_changed_stops_nobody_else(monkeypatch):
    registered = []
    monkeypatch.delattr(model_loader, "register_model_loader")
    monkeypatch.setattr(compat, "backend_name", lambda name, path: registered.append(name))
    with pytest.warns(UserWarning, match="cannot offer --load-format slotwise"):
        register()
    assert registered == ["SLOTWISE", "SLOTWISE_MLA"]


def test_a_process_that_has_loaded_no_plugin_can_unpickle_our_backend(pytestconfig):
    register()
    program = "import tests.engines.vllm.cpu, pickle, sys\n"
    program += "print(pickle.load(sys.stdin.buffer).get_path())"
    pickled = pickle.dumps(AttentionBackendEnum["SLOTWISE_MLA"])
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, input=pickled, cwd=pytestconfig.rootpath)
    assert output.split()[-1] == b"slotwise.serving.plugins.vllm.mla.SlotwiseMLABackend"
