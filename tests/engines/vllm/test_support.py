"""What vLLM refuses to build on our backend, and which graphs it chooses for it."""

import tests.engines.vllm.cpu  # noqa: F401

# isort: split
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CompilationConfig, CompilationMode
from vllm.v1.worker.gpu import attn_utils

from slotwise.kvcache import LayerSpec
from slotwise.serving.plugins.vllm.loader import SlotwiseModelLoader
from tests.engines.replayed_step import PLAIN
from tests.engines.vllm.layer import OURS, Layer

LATENT = LayerSpec(1, 512 + 64, v_head_dim=512, latent=True)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"alibi_slopes": [1.0] * 8}, "alibi"),
        ({"attn_type": "encoder_decoder"}, "attention type|encoder_decoder"),
        ({"attn_type": "encoder_only", "causal": False}, "attention type encoder_only"),
        ({"spec": LATENT, "sliding_window": 64}, "sliding.window"),
        ({"kv_dtype": torch.float8_e5m2}, "kv_cache_dtype"),
    ],
)
def test_a_layer_that_we_cannot_serve_is_refused(options, name):
    with pytest.raises(ValueError, match=name):
        Layer(OURS, 1, **options)


def test_a_mistyped_setting_is_refused_before_the_first_step(monkeypatch):
    monkeypatch.setenv("SLOTWISE_CASCADE", "ture")
    with pytest.raises(ValueError, match="SLOTWISE_CASCADE"):
        Layer(OURS, 1)


def test_a_model_with_several_checkpoints_is_not_reloaded_in_part():
    loader = SlotwiseModelLoader(SimpleNamespace(model_loader_extra_config={"experts": "unused"}))
    with pytest.raises(ValueError, match="several checkpoints"):
        next(loader.get_all_weights(None, SimpleNamespace(secondary_weights=["audio"])))


@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["plain", "latent"])
def test_vllm_finds_no_obstacle_to_adaptive_verification(spec):
    layer = Layer(OURS, 4, step="ragged", spec=spec)
    assert attn_utils.get_query_lens_mismatch_unsupported_backend(layer.groups) is None
    assert not attn_utils.get_varlen_cudagraph_unsupported_backend(layer.groups, layer.config, 4)


@pytest.mark.parametrize(
    ("spec", "settings", "chosen"),
    [
        (PLAIN, {}, "FULL_AND_PIECEWISE"),
        (PLAIN, {"splitting_ops": []}, "FULL_DECODE_ONLY"),
        (PLAIN, {"pass_config": {"fuse_attn_quant": True}}, "FULL_DECODE_ONLY"),
        (PLAIN, {"cudagraph_mode": "FULL"}, "FULL"),
        (PLAIN, {"cudagraph_mode": "FULL", "mode": CompilationMode.NONE}, "FULL"),
        (LATENT, {"cudagraph_mode": "FULL"}, "FULL_AND_PIECEWISE"),
    ],
)
def test_a_full_graph_holds_mixed_batches_only_if_the_user_asks(spec, settings, chosen):
    layer = Layer(OURS, 4, spec=spec)
    on_a_gpu = {"mode": CompilationMode.VLLM_COMPILE, "cudagraph_mode": "FULL_AND_PIECEWISE"}
    layer.config.compilation_config = config = CompilationConfig(**on_a_gpu | settings)
    config.set_splitting_ops_for_v1(layer.config.parallel_config.all2all_backend)
    support = attn_utils.get_attn_cg_support(layer.groups, layer.config)
    mode = config.resolve_cudagraph_mode_and_sizes(support.min_cg_support, "slotwise", 4)
    assert mode.name == chosen
