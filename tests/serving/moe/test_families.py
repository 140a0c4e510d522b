"""Each layout of experts streams with stock's logits."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from slotwise.rdma import pack
from slotwise.serving import UnsupportedFeature, load_model
from tests.serving.shipped import edit_config
from tests.serving.tiny import SIZES, random_prompts
from tests.serving.tiny_moe import save_moe

IDS = torch.tensor(random_prompts(11))
TEXT = SIZES | {"num_experts_per_tok": 2, "initializer_range": 0.15}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 24, "n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "v_head_dim": 8}
LATENT |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 16}  # gate_up is square
LLAMA4 = {
    "num_local_experts": 4,
    "head_dim": 8,
    "intermediate_size": 32,
    "intermediate_size_mlp": 16,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
FAMILIES = {
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 6},
    "glm4_moe": ROUTED | {"head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "intermediate_size": 32},
    "llama4_text": LLAMA4,
    "nemotron_h": ROUTED | {
        "layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": 4,
        "moe_shared_expert_intermediate_size": 8, "moe_latent_size": 16, "head_dim": 8,
        "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1,
    },
    "qwen3_next": QWEN | {
        "layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 8,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
}  # fmt: skip
WRAPPERS = {
    "qwen3_vl_moe": (
        QWEN | {"rope_parameters": MROPE},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
         "out_hidden_size": 32, "deepstack_visual_indexes": []},
    ),
    "llama4": (
        LLAMA4,
        {"num_hidden_layers": 3, "hidden_size": 16, "intermediate_size": 64,
         "num_attention_heads": 2, "vision_output_dim": 16,
         "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore:.*transformers' own cache")


def saved(folder, family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    if family in WRAPPERS:
        text, vision = WRAPPERS[family]
        config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        config = AutoConfig.for_model(family, **TEXT | FAMILIES[family])
        model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if ".experts." in name:  # biases start at zero
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return model.eval()


def assert_streams_like(stock, folder, store):
    model = load_model(folder, experts=store, expert_cache="50%")
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(IDS, **options).logits for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor.contiguous().clone() for name, tensor in change(tensors).items()}
    save_file(changed, folder / "model.safetensors")


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_families(tmp_path, family):
    stock = saved(tmp_path / "m", family)
    assert pack(tmp_path / "m", tmp_path / "store").format_version == 2
    assert_streams_like(stock, tmp_path / "m", tmp_path / "store")


def test_stacks_pack_to_the_same_records_whichever_way_they_are_turned(tmp_path):
    """The hub's Qwen3-VL has them transposed, and transformers saves them either way."""
    stock = saved(tmp_path / "m", "qwen3_vl_moe")
    first = pack(tmp_path / "m", tmp_path / "first")
    edit_tensors(
        tmp_path / "m", lambda all_: {n: t.mT if ".experts." in n else t for n, t in all_.items()}
    )
    second = pack(tmp_path / "m", tmp_path / "second")
    assert second.source_digests.experts != first.source_digests.experts
    sources = {"source_digests": first.source_digests, "fingerprint": first.fingerprint}
    assert second.document | sources == first.document
    for store in ("first", "second"):
        assert_streams_like(stock, tmp_path / "m", tmp_path / store)


def test_a_wrapper_loads_whole_too(tmp_path):
    stock = saved(tmp_path, "qwen3_vl_moe")
    torch.testing.assert_close(load_model(tmp_path)(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("block", ["model.layers.2.", "mtp.layers.1."])
def test_a_multi_token_prediction_block_is_no_layer_of_the_store(tmp_path, block):
    stock, last = saved(tmp_path / "m", "glm4_moe"), "model.layers.1."
    edit_tensors(
        tmp_path / "m",
        lambda all_: all_ | {n.replace(last, block): -t for n, t in all_.items() if last in n},
    )
    assert pack(tmp_path / "m", tmp_path / "store").moe_layer_to_model_layer == [1]
    assert_streams_like(stock, tmp_path / "m", tmp_path / "store")
    if block.startswith("model"):  # earlier releases read no config, and so packed it
        bare = shutil.copytree(tmp_path / "m", tmp_path / "bare")
        (bare / "config.json").write_text("{}")
        assert pack(bare, tmp_path / "store").moe_layer_to_model_layer == [1, 2]
        assert_streams_like(stock, tmp_path / "m", tmp_path / "store")


def test_a_store_that_was_parted_otherwise_than_the_model_says_is_refused(tmp_path):
    saved(tmp_path / "m", "gpt_oss")
    pack(tmp_path / "m", tmp_path / "store")
    manifest = tmp_path / "store" / "manifest.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"source_interleaved": False})
    )
    with pytest.raises(ValueError, match="only the model has interleaving"):
        load_model(tmp_path / "m", experts=tmp_path / "store")


def test_refused_attention_streams_on_transformers_cache_with_a_notice(tmp_path):
    moe = save_moe(tmp_path)
    edit_config(moe.folder, alibi=True)
    with pytest.warns(UserWarning, match="ALiBi.*transformers' own cache"):
        assert_streams_like(moe.stock(), moe.folder, moe.store)
    with pytest.raises(UnsupportedFeature, match="ALiBi"):
        load_model(moe.folder)
