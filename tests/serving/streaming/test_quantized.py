"""Quantised checkpoints give the logits of their expanded twins."""

import json
import math
import struct
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from slotwise.kernels.unpack import Matrices, expand
from slotwise.rdma import ExpertServer, WeightServer, pack
from slotwise.rdma.formats import provenance
from slotwise.rdma.formats.store import ExpertStore
from slotwise.serving import UnsupportedFeature, load_model
from slotwise.serving.streaming import loading
from tests.rdma.samples import NVFP4_MANIFEST, drop_source_digests
from tests.serving.shipped import FP8, compressed_tensors, edit_config, ship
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


def pair_of(parent, form, family="qwen3_moe"):
    model = tiny_model(family, **SIZES | FAMILIES[family])
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.3)
    model.save_pretrained(parent / "twin")
    return Pair(
        ship(parent / "twin", parent / "model", form, family in TRANSPOSED), parent / "twin"
    )


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("fp8", "qwen3_moe"),
        ("fp8 in squares", "llama4_text"),
        ("fp8 in squares", "gpt_oss"),
        ("int4", "mixtral"),
        ("int4 with zero points", "qwen3_moe"),
        ("nvfp4", "qwen3_moe"),
        ("nvfp4 with its own file", "llama4_text"),
        ("mxfp4", "gpt_oss"),
    ],
)
def test_a_shipped_model_matches_its_twin_streamed_and_whole(tmp_path, monkeypatch, form, family):
    monkeypatch.setattr(loading, "attach", lambda model: None)  # attention is not the subject
    pair = pair_of(tmp_path, form, family)
    store = pack(pair.folder, tmp_path / "store")
    assert (store.format_version, store.scheme.name) == (2, form.split()[0])
    model = load_model(
        pair.folder, experts=tmp_path / "store", expert_cache="50%", dtype=torch.float32
    )
    pair.assert_like(model)
    assert model.streamed_experts.record_bytes <= 0.6 * 2 * 3 * store.inter * store.hidden
    pair.assert_like(load_model(pair.folder, dtype=torch.float32))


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


def test_servers_give_a_client_all_but_the_config(tmp_path):
    pair = pair_of(tmp_path, "nvfp4")
    pack(pair.folder, tmp_path / "store")
    (bare := tmp_path / "client" / "model").mkdir(parents=True)
    (bare / "config.json").write_text((pair.folder / "config.json").read_text())
    with ExpertServer(tmp_path / "store") as experts, WeightServer(pair.folder) as weights:
        for address in (experts.address, None):
            pair.assert_like(load_model(bare, experts=address, weights=weights.address))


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
        ({"quant_method": "awq", "bits": 4}, "'awq'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        (FP8, "'fp8' with no weight_block_size"),
        (compressed_tensors(num_bits=8), "pack-quantized int8 by group"),
        (compressed_tensors(strategy="channel", group_size=None), "int4 by channel"),
        (compressed_tensors(actorder="group"), "actorder='group'"),
        (compressed_tensors() | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'modelopt' as NVFP4_AWQ"),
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
    edit_config(packed, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    with pytest.raises(UnsupportedFeature, match="'modelopt' as FP8"):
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
