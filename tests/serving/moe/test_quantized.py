"""Quantised checkpoints give the logits of their expanded twins."""

import json
import math
import struct
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from slotwise.kernels.moe.unpack import Matrices, expand
from slotwise.rdma import ExpertServer, WeightServer, pack
from slotwise.rdma.pack import provenance
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.serving import UnsupportedFeature, load_model
from slotwise.serving.moe import loader
from tests.rdma.samples import NVFP4_MANIFEST, drop_source_digests
from tests.serving.shipped import (
    AWQ,
    GPTQ,
    MIXED,
    compressed_tensors,
    edit_config,
    in_groups,
    modelopt,
    ship,
)
from tests.serving.tiny import random_prompts, tiny_model

IDS = torch.tensor(random_prompts(24))
SIZES = {"hidden_size": 128, "num_experts_per_tok": 2, "initializer_range": 0.1}
# 80 is no multiple of a block or a group.
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 80},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 16},
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size": 80,
        "intermediate_size_mlp": 32,
        "head_dim": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
        "head_dim": 16,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v4": {
        "n_routed_experts": 4,
        "intermediate_size": 96,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "mlp_layer_types": ["moe", "moe"],
    },
}
TRANSPOSED = ("gpt_oss", "llama4_text")
pytestmark = pytest.mark.filterwarnings("ignore:.*transformers' own cache")


class Pair(NamedTuple):
    folder: object
    twin: object

    def assert_like(self, model):
        stock = AutoModelForCausalLM.from_pretrained(self.twin, dtype=torch.float32)
        with torch.no_grad():
            torch.testing.assert_close(model(IDS).logits, stock(IDS).logits, atol=2e-4, rtol=0)


def pair_of(parent, form, family="qwen3_moe", unstack=False, **sizes):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = tiny_model(family, **SIZES | FAMILIES[family] | sizes)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.3)
    model.save_pretrained(parent / "twin")
    folder = ship(parent / "twin", parent / "model", form, family in TRANSPOSED, unstack)
    return Pair(folder, parent / "twin")


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_streams_and_loads_whole(pair, scheme):
    folder = pair.folder.with_name("store")
    store = pack(pair.folder, folder)
    assert (store.format_version, store.scheme.name) == (2, scheme)
    model = load_model(pair.folder, experts=folder, expert_cache="50%", dtype=torch.float32)
    pair.assert_like(model)
    assert model.streamed_experts.record_bytes <= 0.6 * 2 * 3 * store.inter * store.hidden
    pair.assert_like(load_model(pair.folder, dtype=torch.float32))
    return store


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("fp8", "qwen3_moe"),
        ("fp8 in squares", "llama4_text"),
        ("fp8 in squares", "gpt_oss"),
        ("fp8 with E8M0 scales", "deepseek_v4"),
        ("fp8 with no blocks", "mixtral"),
        ("fp8 compressed by channel", "qwen3_moe"),
        ("fp8 compressed by tensor", "mixtral"),
        ("fp8 compressed by block", "qwen3_moe"),
        ("fp8 in blocks and channels", "qwen3_moe"),
        ("fp8 from ModelOpt", "llama4_text"),
        ("fp8 with its own file", "qwen3_moe"),
        ("fp8 from ModelOpt by channel", "gpt_oss"),
        ("int4", "mixtral"),
        ("int4 with zero points", "qwen3_moe"),
        ("int4 with no shape", "gemma4_text"),
        ("int4 in groups of three sizes", "qwen3_moe"),
        ("int4 from AWQ", "qwen3_moe"),
        ("int4 from AWQ by row", "mixtral"),
        ("int4 from GPTQ", "mixtral"),
        ("int4 from GPTQ with zero points", "qwen3_moe"),
        ("int4 from GPTQ 2 by row", "qwen3_moe"),
        ("int4 from GPTQ with overrides", "mixtral"),
        ("nvfp4", "qwen3_moe"),
        ("nvfp4 with its own file", "llama4_text"),
        ("nvfp4 in mixed precision", "qwen3_moe"),
        ("nvfp4 compressed", "mixtral"),
        ("nvfp4 compressed beside fp8", "qwen3_moe"),
        ("mxfp4", "gpt_oss"),
        ("mxfp4 beside fp8", "deepseek_v4"),
    ],
)
def test_a_shipped_model_matches_its_twin_streamed_and_whole(tmp_path, form, family):
    assert_streams_and_loads_whole(pair_of(tmp_path, form, family), form.split()[0])


@pytest.mark.parametrize(
    ("form", "family"), [("nvfp4", "gemma4_text"), ("fp8 compressed by channel", "llama4_text")]
)
def test_a_stack_may_be_saved_a_matrix_at_a_time(tmp_path, form, family):
    assert_streams_and_loads_whole(pair_of(tmp_path, form, family, unstack=True), form.split()[0])


def test_a_stack_may_be_named_as_a_linear_layer(tmp_path):
    pair = pair_of(tmp_path, "int4 with no shape", "gemma4_text")

    def rename(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name.replace("_proj_", "_proj.weight_")] = tensors.pop(name)

    edit_tensors(pair.folder, rename)
    assert_streams_and_loads_whole(pair, "int4")


def test_the_store_takes_the_scheme_of_most_layers(tmp_path):
    pair = pair_of(tmp_path, "nvfp4 but for the first layer", num_hidden_layers=3)
    assert assert_streams_and_loads_whole(pair, "nvfp4").moe_layer_to_model_layer == [1, 2]


def test_a_store_holds_no_more_than_its_experts_need(tmp_path):
    fields = pack(pair_of(tmp_path / "a", "int4 from GPTQ").folder, tmp_path / "store").fields
    assert {name.partition("_")[2] for name in fields} == {"", "scale"}
    pair = pair_of(tmp_path / "b", "int4")
    groups = in_groups(compressed_tensors(group_size=8), compressed_tensors())
    edit_config(pair.folder, quantization_config=groups)
    assert pack(pair.folder, tmp_path / "store").scheme.block == (1, 32)


@pytest.mark.parametrize(("form", "family"), [("int4", "qwen3_moe"), ("nvfp4", "llama4_text")])
def test_a_layer_on_the_ignore_list_stays_with_the_model(tmp_path, form, family):
    pair = pair_of(tmp_path, form, family)

    def pass_over_the_first_layer(tensors):
        for name in [name for name in tensors if ".layers.0." in name]:
            del tensors[name]
        plain = load_file(pair.twin / "model.safetensors")
        tensors.update({name: t for name, t in plain.items() if ".layers.0." in name})

    edit_tensors(pair.folder, pass_over_the_first_layer)
    assert pack(pair.folder, tmp_path / "store").moe_layer_to_model_layer == [1]
    model = load_model(pair.folder, experts=tmp_path / "store", expert_cache="50%")
    pair.assert_like(model)
    held = {name.split(".")[2] for name, _ in model.named_parameters() if ".experts." in name}
    assert held == {"0"}


@pytest.mark.parametrize(
    ("form", "family"),
    [("nvfp4", "qwen3_moe"), ("int4 from GPTQ", "qwen3_moe"), ("mxfp4 beside fp8", "deepseek_v4")],
)
def test_servers_give_a_client_all_but_the_config(tmp_path, form, family):
    pair = pair_of(tmp_path, form, family)
    pack(pair.folder, tmp_path / "store")
    (bare := tmp_path / "client" / "model").mkdir(parents=True)
    (bare / "config.json").write_text((pair.folder / "config.json").read_text())
    with ExpertServer(tmp_path / "store") as experts, WeightServer(pair.folder) as weights:
        for address in (experts.address, None):
            pair.assert_like(
                load_model(bare, experts=address, weights=weights.address, expert_cache="50%")
            )


def upstream_store(model, folder):
    """As upstream's builder writes it: each matrix of bytes is transposed."""
    tensors = load_file(model / "model.safetensors")
    folder.mkdir()
    (folder / "manifest.json").write_text(json.dumps(NVFP4_MANIFEST))
    for layer in range(2):
        records = b""
        for expert in range(3):
            stems = [
                f"model.layers.{layer}.block_sparse_moe.experts.{expert}.w{i}.weight" for i in "132"
            ]
            overall = [tensors[f"{stem}_scale_2"].item() for stem in stems]
            header = struct.pack(
                "<4s7I6f200x", b"TRPX", 1, layer, expert, 64, 128, 16, 7, *overall, 3, 3, 3
            )
            parts = (
                tensors[stem + key].view(torch.uint8).T for stem in stems for key in ("", "_scale")
            )
            records += b"".join([header, *(part.numpy().tobytes() for part in parts)]).ljust(
                16384, b"\0"
            )
        (folder / f"experts_{layer:05}.xpr").write_bytes(records)
    return folder


@pytest.mark.parametrize("tensor", ["0.w2.weight", "2.w1.weight_scale", "1.w3.weight_scale_2"])
def test_upstreams_store_is_computed_on_and_known_for_its_models(tmp_path, tensor):
    pair = pair_of(tmp_path, "nvfp4", "mixtral")
    store = upstream_store(pair.folder, tmp_path / "store")
    for folder in (pair.folder, pair.twin):
        pair.assert_like(load_model(folder, experts=store, expert_cache="50%"))
    name = f"model.layers.1.block_sparse_moe.experts.{tensor}"
    edit_tensors(pair.folder, lambda tensors: tensors[name].view(-1).view(torch.uint8)[2].add_(1))
    with pytest.raises(ValueError, match=f"{name} differs"):
        load_model(pair.folder, experts=store, expert_cache="50%")


@pytest.mark.parametrize(("scheme", "error"), [("fp8", 0.03), ("int4", 0.09)])
def test_pack_quantizes_and_keeps_the_biases(tmp_path, scheme, error):
    twin = pair_of(tmp_path, "mxfp4", "gpt_oss").twin
    stock = AutoModelForCausalLM.from_pretrained(twin)
    for weight in (p for name, p in stock.named_parameters() if name.endswith("_proj")):
        weight.data.normal_(std=0.1)
    stock.save_pretrained(tmp_path / "plain")
    manifest = pack(tmp_path / "plain", tmp_path / "store", quantize=scheme)
    for path, layer in zip(ExpertStore(tmp_path / "store").files, stock.model.layers, strict=True):
        fields = manifest.weights(
            torch.tensor(bytearray(path.read_bytes()), dtype=torch.uint8).view(4, -1)
        )
        gate_up, down = layer.mlp.experts.gate_up_proj.data, layer.mlp.experts.down_proj.data
        for name, weight in {
            "gate": gate_up[..., ::2],
            "up": gate_up[..., 1::2],
            "down": down,
        }.items():
            rounded = expand(
                Matrices(fields[name], scheme, fields[f"{name}_scale"], manifest.scheme.block)
            ).mT
            assert 0 < (rounded - weight).norm() / weight.norm() < error
            weight.copy_(rounded)
    stock.save_pretrained(twin)
    Pair(None, twin).assert_like(load_model(tmp_path / "plain", experts=tmp_path / "store"))


def test_a_bare_infinity_in_the_config_changes_nothing(tmp_path):
    pair = pair_of(tmp_path, "fp8")
    edit_config(pair.folder, time_step_limit=[0.0, math.inf])
    assert pack(pair.folder, tmp_path / "store").scheme.name == "fp8"
    with WeightServer(pair.folder) as server:
        for places in ({}, {"experts": tmp_path / "store"}, {"weights": server.address}):
            pair.assert_like(load_model(pair.folder, **places))


@pytest.mark.parametrize(
    ("form", "family"),
    [("fp8 in squares", "llama4_text"), ("int4", "mixtral"), ("mxfp4", "gpt_oss")],
)
def test_a_released_store_is_compared_beyond_its_fingerprint(tmp_path, monkeypatch, form, family):
    monkeypatch.setattr(provenance, "SAMPLE_BYTES", 1)
    pair = pair_of(tmp_path, form, family)
    manifest = pack(pair.folder, tmp_path / "store")
    drop_source_digests(tmp_path / "store")
    options = {"experts": tmp_path / "store", "expert_cache": "50%"}
    pair.assert_like(load_model(pair.folder, **options))
    layer = [name for name in manifest.source_tensors if ".layers.0." in name]
    name = next(name for name in reversed(layer) if "scale" in name and "input" not in name)
    edit_tensors(pair.folder, lambda tensors: tensors[name].view(-1).view(torch.uint8)[-2].add_(1))
    with pytest.raises(ValueError, match=f"as expert {manifest.num_experts - 1} of layer 0"):
        load_model(pair.folder, **options)


def test_another_scale_in_one_expert_is_another_model(tmp_path):
    pair = pair_of(tmp_path, "fp8")
    before = pack(pair.folder, tmp_path / "store")
    name = "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"
    edit_tensors(pair.folder, lambda tensors: tensors[name][1, 1].mul_(2))
    with pytest.raises(ValueError, match="their experts differ"):
        load_model(pair.folder, experts=tmp_path / "store")
    after = pack(pair.folder, tmp_path / "store")
    assert after.fingerprint != before.fingerprint
    assert after.base_fingerprint == before.base_fingerprint


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = pair_of(tmp_path_factory.mktemp("int4"), "int4").folder
    pack(folder, folder.parent / "store")
    return folder


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "'awq' as gemv"),
        (AWQ | {"backend": "llm-awq"}, "'awq' as llm-awq"),
        (AWQ | {"bits": 3}, "'awq' in 3 bits"),
        (GPTQ | {"desc_act": True}, "'gptq' with desc_act"),
        (GPTQ | {"dynamic": {".*down": {"bits": 8}}}, "'gptq' in 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'gptq' as marlin"),
        (GPTQ | {"group_size": 0}, "INT4 in groups of 0"),
        (compressed_tensors(num_bits=8), "pack-quantized int8 by group"),
        (compressed_tensors(actorder="group"), "actorder='group'"),
        (compressed_tensors("nvfp4-pack-quantized"), "nvfp4-pack-quantized int4"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform"),
        (compressed_tensors() | {"config_groups": {}}, "no quantised weights"),
        (in_groups(compressed_tensors(), compressed_tensors(group_size=48)), "blocks of both"),
        (modelopt("NVFP4_AWQ"), "'modelopt' as NVFP4_AWQ"),
        (modelopt("MIXED_PRECISION"), "'modelopt' as MIXED_PRECISION"),
        (
            modelopt("MIXED_PRECISION", quantized_layers=MIXED | {"x": {"quant_algo": "W4A8_AWQ"}}),
            "'modelopt' as W4A8_AWQ",
        ),
    ],
)
def test_any_other_scheme_is_refused_by_name(packed, tmp_path, quantization, name):
    edit_config(packed, quantization_config=quantization)
    with pytest.raises(ValueError, match=name):
        pack(packed, tmp_path / "store")
    with pytest.raises(UnsupportedFeature, match=name):
        load_model(packed, experts=packed.parent / "store")


def test_codes_are_never_taken_for_weights(packed):
    """Not by transformers, which passes over a method that it does not know, nor by us."""
    edit_config(packed, quantization_config=modelopt("INT4_AWQ"))
    with pytest.raises(UnsupportedFeature, match="'modelopt' as INT4_AWQ"):
        load_model(packed)
    edit_config(packed, quantization_config=modelopt("FP8"))
    with pytest.raises(ValueError, match=r"cannot expand .* fp8 weights have no 'packed'"):
        load_model(packed)
    edit_config(packed, quantization_config=None)
    with pytest.raises(ValueError, match=r"cannot expand .*_proj\.weight"):
        load_model(packed, experts=packed.parent / "store")


def test_a_group_size_that_the_scales_belie_is_refused(packed, tmp_path):
    edit_config(packed, quantization_config=compressed_tensors(group_size=64))
    with pytest.raises(ValueError, match=r"'gate_scale' is BF16 \[80, 4\], not .* \[80, 2\]"):
        pack(packed, tmp_path / "store")
    with pytest.raises(ValueError, match=r"cannot expand .*'weight_scale' is BF16"):
        load_model(packed, experts=packed.parent / "store")


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("g_idx", lambda order: order.flip(0), "desc_act"),
        ("qzeros", lambda zeros: zeros + 1, "not those of symmetric GPTQ"),
    ],
)
def test_gptq_tensors_that_belie_their_config_are_refused(tmp_path, suffix, change, cause):
    pair = pair_of(tmp_path, "int4 from GPTQ")
    name = f"model.layers.1.mlp.experts.2.up_proj.{suffix}"
    edit_tensors(pair.folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(ValueError, match=rf"experts\.2\.up_proj.*{cause}"):
        pack(pair.folder, tmp_path / "store")
    with pytest.raises(ValueError, match=rf"experts\.2\.up_proj.*{cause}"):
        load_model(pair.folder)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("int4 from AWQ", "mlp.act.scales"),
        ("fp8 from ModelOpt", "self_attn.q_proj.pre_quant_scale"),
    ],
)
def test_scales_that_smooth_activations_are_not_dropped(tmp_path, form, name):
    pair = pair_of(tmp_path, form)
    scales = {f"model.layers.0.{name}": torch.rand(128)}
    edit_tensors(pair.folder, lambda tensors: tensors.update(scales))
    with pytest.raises(UnsupportedFeature, match=f"rescales activations, as .*{name}"):
        load_model(pair.folder)


@pytest.mark.parametrize("suffix", [".scale", ".weight_scale", "_unknown"])
def test_a_stack_is_not_taken_without_its_scales(tmp_path, suffix):
    pair, stack = pair_of(tmp_path, "fp8 from ModelOpt", "llama4_text"), "experts.down_proj"

    def rename(tensors):
        for name in [name for name in tensors if name.endswith(f"{stack}_weight_scale")]:
            tensors[name.replace("_weight_scale", suffix)] = tensors.pop(name)

    edit_tensors(pair.folder, rename)
    with pytest.raises(ValueError, match=f"cannot expand .*{stack}"):
        load_model(pair.folder)


def test_codes_of_another_float_are_not_taken_for_weights(tmp_path):
    pair, name = pair_of(tmp_path, "fp8 with E8M0 scales"), "model.layers.0.self_attn.q_proj.weight"
    edit_tensors(pair.folder, lambda all_: all_.update({name: all_[name].to(torch.float8_e5m2)}))
    with pytest.raises(ValueError, match="weights cannot be F8_E5M2"):
        load_model(pair.folder)


def test_a_square_stack_whose_scales_could_lie_either_way_is_not_guessed_at(tmp_path):
    pair = pair_of(tmp_path, "fp8 from ModelOpt by channel", "gpt_oss", intermediate_size=128)
    pair.assert_like(load_model(pair.folder))
    name = "model.layers.0.mlp.experts.down_proj_weight_scale"
    edit_tensors(pair.folder, lambda tensors: tensors.update({name: tensors[name].flatten(1)}))
    with pytest.raises(ValueError, match="scales could be of its rows or of its columns"):
        load_model(pair.folder)


def test_with_gptqmodel_only_a_model_with_no_experts_is_left_to_transformers(tmp_path, monkeypatch):
    tiny_model(hidden_size=128).save_pretrained(tmp_path / "plain")
    dense = Pair(ship(tmp_path / "plain", tmp_path / "dense", "int4 from AWQ"), tmp_path / "plain")
    monkeypatch.setattr(loader, "is_gptqmodel_available", lambda: False)
    dense.assert_like(load_model(dense.folder))
    monkeypatch.setattr(loader, "is_gptqmodel_available", lambda: True)
    assert not loader.should_dequantize(dense.folder, torch.device("cpu"))
    moe = pair_of(tmp_path, "int4 from AWQ")
    moe.assert_like(load_model(moe.folder))


def test_experts_that_are_quantised_in_part_or_already_are_refused(tmp_path):
    pair = pair_of(tmp_path, "fp8")
    with pytest.raises(ValueError, match="fp8 already"):
        pack(pair.folder, tmp_path / "store", quantize="int4")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"

    def leave_one_plain(tensors):
        tensors[name] = tensors[name].float()
        del tensors[f"{name}_scale_inv"]

    edit_tensors(pair.folder, leave_one_plain)
    with pytest.raises(ValueError, match=f"{name}.*a store has one scheme"):
        pack(pair.folder, tmp_path / "store")
