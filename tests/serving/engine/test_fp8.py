"""An FP8 cache uses the checkpoint's scales, and says when it saturates."""

import warnings

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from slotwise.serving import Engine
from slotwise.serving.hf.pool import keep_kv_scales, layer_scales
from tests.serving.tiny import alone, random_prompts, tiny_model

FP8 = torch.float8_e4m3fn
PROMPTS = random_prompts(*[20] * 40)


def with_large_keys(device="cpu"):
    """Layer 1's keys far exceed 448, where FP8 ends. Its queries shrink to match."""
    model = tiny_model(device=device, initializer_range=0.1)
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight *= 32768
        model.model.layers[1].self_attn.q_proj.weight /= 8192
    return model


def saved_with(model, folder, scales):
    model.save_pretrained(folder)
    tensors = {name: torch.tensor(scale) for name, scale in scales.items()}
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder)


def test_fp8_halves_the_pool_and_stays_close(device):
    model = tiny_model(device=device, initializer_range=0.1).bfloat16()
    exact = Engine(model, memory="64KiB")
    small = Engine(model, memory="64KiB", kv_dtype=FP8, k_scale=0.1, v_scale=0.1)
    assert small.cache.num_pages == 2 * exact.cache.num_pages
    pairs = zip(exact.generate(PROMPTS, 2), small.generate(PROMPTS, 2), strict=True)
    assert sum(a == b for a, b in pairs) >= 28


def test_a_checkpoints_scales_are_used_unless_others_are_given(tmp_path, device):
    scales = {"model.layers.1.self_attn.k_scale": 256.0, "model.layers.1.self_attn.v_scale": 0.5}
    model = saved_with(with_large_keys(), tmp_path, scales).to(device)
    expected = [alone(model, prompt, 1) for prompt in PROMPTS]

    def matches(**options):
        outputs = Engine(model, kv_dtype=FP8, num_pages=80, **options).generate(PROMPTS, 1)
        return sum(ours == stock for ours, stock in zip(outputs, expected, strict=True))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*saturated")
        assert matches() >= 34
    with pytest.warns(UserWarning, match="saturated"):
        assert matches(k_scale=1.0) < 30


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_saturation_is_told_once_with_its_layer(new_tokens, device):
    engine = Engine(with_large_keys(device), kv_dtype=FP8, num_pages=8)
    with pytest.warns(UserWarning, match=r"saturated in layers \[1\]") as caught:
        engine.generate(PROMPTS[:2], new_tokens)
    assert sum("saturated" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("scales", "k", "v"),
    [
        ({"0.self_attn.k_scale": [2.0], "0.self_attn.v_scale": [3.0]}, [2, 1], [3, 1]),
        ({"1.self_attn.k_proj.k_scale": 2.0, "1.self_attn.v_proj.v_scale": 3.0}, [1, 2], [1, 3]),
        ({"1.self_attn.k_proj.output_scale": 2.0}, [1, 2], [1, 1]),
        ({"1.self_attn.k_proj.weight_scale": 9.0}, [1, 1], [1, 1]),
        ({"0.self_attn.kv_scale": 2.0}, [2, 1], [2, 1]),
        ({"0.self_attn.k_scale": [2.0, 4.0]}, [4, 1], [1, 1]),
        ({}, [1, 1], [1, 1]),
    ],
)  # fmt: skip
def test_scales_as_each_tool_writes_them(scales, k, v, tmp_path):
    named = {f"model.layers.{name}": scale for name, scale in scales.items()}
    assert layer_scales(saved_with(tiny_model(), tmp_path, named), (0, 1)) == {
        "k_scale": k,
        "v_scale": v,
    }


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """It holds org/model, whose revisions differ in their weights and have scales of 2 and 3."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--org--model"
    (repo / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "old"]):
        (repo / "refs" / revision).write_text(commit := str(seed) * 40)
        scales = {f"model.layers.{layer}.self_attn.kv_scale": 2.0 + seed for layer in (0, 1)}
        saved_with(tiny_model(seed=seed), repo / "snapshots" / commit, scales)
    return tmp_path


@pytest.mark.parametrize(("revision", "scale"), [(None, 2), ("old", 3), ("1" * 40, 3)])
def test_scales_come_from_the_files_that_were_loaded(hub_cache, revision, scale, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(
        "org/model", cache_dir=hub_cache, revision=revision, local_files_only=True
    )
    assert layer_scales(model, (0, 1))["k_scale"] == [scale] * 2

    del model._slotwise_files  # Now it is as if loaded before slotwise was imported.
    with pytest.warns(UserWarning, match="k_scale"):
        Engine(model, kv_dtype=FP8, num_pages=4)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    assert layer_scales(model, (0, 1))["k_scale"] == [scale] * 2


def test_scales_come_from_the_subfolder_that_was_loaded(tmp_path):
    saved_with(tiny_model(), tmp_path, {"model.layers.0.self_attn.k_scale": 2.0})
    saved_with(tiny_model(), tmp_path / "fp8", {"model.layers.0.self_attn.k_scale": 3.0})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="fp8")
    assert layer_scales(model, (0, 1))["k_scale"] == [3, 1]


def test_a_variant_is_not_given_the_scales_of_the_plain_files(tmp_path):
    saved_with(tiny_model(), tmp_path, {"model.layers.0.self_attn.k_scale": 2.0})
    tiny_model().save_pretrained(tmp_path, variant="other")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, variant="other")
    with pytest.warns(UserWarning, match="k_scale"):
        assert layer_scales(model, (0, 1))["k_scale"] == [1, 1]


def test_only_files_that_are_gone_get_a_warning(tmp_path):
    model = saved_with(tiny_model(), tmp_path / "model", {})
    with warnings.catch_warnings(action="error"):
        for each in model, tiny_model():
            assert layer_scales(each, (0, 1))["k_scale"] == [1, 1]
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="k_scale"):
        layer_scales(model, (0, 1))


def test_scales_of_several_stacks_are_told_apart_or_refused():
    model, tower = tiny_model(), {"tower.layers.0.attn.kv_scale": 9.0}
    keep_kv_scales(model, tower | {f"model.layers.{i}.attn.kv_scale": 2.0 + i for i in range(2)})
    assert layer_scales(model, (0, 1))["k_scale"] == [2, 3]
    keep_kv_scales(model, tower | {"model.layers.0.attn.kv_scale": 2.0})
    with pytest.raises(ValueError, match="pass the decoder's as k_scale"):
        layer_scales(model, (0, 1))
