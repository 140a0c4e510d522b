"""Latent attention, sinks, mixed layers, chunks and hybrids, each against stock in fp32."""

import copy
import warnings
from functools import cache

import pytest
import torch
import transformers

from slotwise.serving import Engine, UnsupportedFeature, attach
from tests import sweep
from tests.serving.architectures import MIXED, NAMES, build
from tests.serving.tiny import alone, assert_nothing_leaked, left_padded, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore:no prefix sharing")

MODELS = [
    "deepseek_v2", "deepseek_v3", "mimo_v2_flash", "gpt_oss", "gemma4_text", "gemma3n_text",
    "llama4_text", "llama4_text:unchunked", "qwen3_next", "granitemoehybrid", "lfm2", "falcon_h1",
    "jamba", "gemma4_unified", "gemma4_text:shared",
]  # fmt: skip
CHANGES = {
    # Its last layers read the others' keys, from only the queries whose logits are wanted.
    "gemma4_text:shared": {
        "num_kv_shared_layers": 2,
        "layer_types": MIXED,
        "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}},
    },
    "mimo_v2_flash": {"v_head_dim": 8},
}
ON_THE_FLOOR = transformers.__version__.startswith("5.17.")
SAME = sweep.Outcome("same")


@cache
def shared_model(name):
    if name.partition(":")[0] not in NAMES:
        pytest.skip(f"this transformers has no {name}")
    if name.endswith(":unchunked") and ON_THE_FLOOR:
        pytest.skip("this transformers cannot itself run Llama 4 with no chunk size")
    return build(name, **CHANGES.get(name, {}))


def model_of(name, device="cpu"):
    return copy.deepcopy(shared_model(name)).to(device)


@pytest.mark.parametrize("name", MODELS)
def test_attached(name, device):
    model = model_of(name, device)
    stock = sweep.generate(model, sweep.PROMPTS)
    assert sweep.check_attach(model, stock) == SAME
    assert sweep.check_attach(model, stock, page_size=4, keep_every_page=False) == SAME


@pytest.mark.parametrize("name", MODELS)
def test_in_the_engine(name, device):
    model = model_of(name, device)
    stock = sweep.generate_alone(model)
    assert sweep.check_engine(model, stock, page_size=4, capture=False) == SAME


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3n_text", "llama4_text", "falcon_h1"])
@pytest.mark.cuda
@pytest.mark.integration
def test_replayed_steps_with_rows_that_stop_stall_and_come_back(name, device):
    if name == "gemma3n_text" and ON_THE_FLOOR:
        pytest.skip("in this transformers its MLP uploads and reads back, so it decodes eagerly")
    model, prompts = model_of(name, device), random_prompts(3, 6, 5, 1)
    lengths = [3, 12, 12, 4]
    expected = [alone(model, *each) for each in zip(prompts, lengths, strict=True)]
    engine = Engine(model, num_pages=7, page_size=4, max_batch=3, burst=4, kernels="triton")
    requests = [engine.submit(*each) for each in zip(prompts, lengths, strict=True)]
    assert [list(engine.stream(request)) for request in requests] == expected
    assert engine.stats.preemptions
    assert engine.eager_reason is None
    assert_nothing_leaked(engine)


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "gpt_oss", "gemma3n_text", "gemma4_text:shared", "llama4_text"]
)
def test_drafts_change_no_token(name, device):
    model = model_of(name, device)
    prompts = [prompt * 3 for prompt in random_prompts(4, 7)]
    engine = Engine(model, num_pages=32, page_size=4, draft_tokens=3)
    assert engine.generate(prompts, 12) == [alone(model, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 5}])
def test_shared_layers_that_keep_only_their_last_queries(options, device):
    model, prompt = model_of("gemma4_text:shared", device), random_prompts(7)[0] * 3
    expected = alone(model, prompt, 12)
    attach(model)
    assert alone(model, prompt, 12, **options) == expected


@pytest.mark.cuda
def test_blocks_are_refused_only_when_tokens_are_in_them(device):
    model, (prompt,) = model_of("gemma4_unified", device), random_prompts(9)
    engine = Engine(model, num_pages=8, kernels="triton")
    assert engine.generate([prompt], 4) == [alone(model, prompt, 4)]
    assert engine.eager_reason is None

    def as_an_image(_, args, kwargs):
        return args, kwargs | {"mm_token_type_ids": torch.ones_like(kwargs["input_ids"])}

    model.model.register_forward_pre_hook(as_an_image, with_kwargs=True)
    with pytest.raises(UnsupportedFeature, match="not causal"):
        engine.generate([prompt], 4)


def test_a_hybrid_gets_no_prefixes_or_drafts_and_is_told():
    model, (prompt,) = model_of("qwen3_next"), random_prompts(20)
    with pytest.warns(UserWarning, match="no prefix sharing or drafts: .* recurrent layers"):
        engine = Engine(model, num_pages=16, page_size=4, draft_tokens=2)
    assert [engine.generate([prompt], 4)[0] for _ in range(2)] == [alone(model, prompt, 4)] * 2
    assert engine.stats.prefix_hit_tokens == 0
    with warnings.catch_warnings(action="error"):
        Engine(model, num_pages=16, share_prefixes=False)


def test_a_failed_request_leaves_no_nan_in_its_slots_state():
    model, (spoilt, sound) = model_of("granitemoehybrid"), ([5, 200, 6], [7, 8, 9])
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[200] = torch.nan
    engine = Engine(model, num_pages=16, max_batch=1)
    failed = engine.submit(spoilt, 4)
    assert engine.generate([sound], 4) == [alone(model, sound, 4)]
    assert failed.finish_reason == "error"


def test_a_latent_layer_follows_its_weights_and_adapters(device):
    peft = pytest.importorskip("peft")
    model, (prompt,) = model_of("deepseek_v3", device), random_prompts(9)
    engine, seen = Engine(model, num_pages=8), []

    def check():
        seen.append(alone(model, prompt, 8))
        assert engine.generate([prompt], 8) == [seen[-1]]

    check()
    with torch.no_grad():
        model.model.layers[0].self_attn.kv_b_proj.weight.neg_()
    check()
    lora = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(model, lora).eval()
    check()
    assert seen[0] != seen[1] != seen[2]


def test_a_latent_layer_never_expands_more_than_a_token():
    model, expanded = model_of("deepseek_v3"), []
    attach(model)
    layer = model.model.layers[0].self_attn
    expand = layer.expand_kv
    layer.expand_kv = lambda latent, key: expanded.append(latent.shape) or expand(latent, key)
    model.generate(**left_padded(sweep.PROMPTS), max_new_tokens=3)
    assert expanded == [(1, 1, 1, model.config.kv_lora_rank)] * 3
