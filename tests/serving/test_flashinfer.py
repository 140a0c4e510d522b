"""Models through FlashInfer: its own kernels, on a GPU or on the emulator.

In 16 bits near-ties may flip, so tokens are not compared. A stock fp32 pass scores them instead.
"""

import pytest
import torch

from slotwise.serving import Engine, attach
from tests.serving.tiny import assert_nothing_leaked, left_padded, random_prompts, tiny_model

pytestmark = pytest.mark.usefixtures("flashinfer")

PROMPTS = random_prompts(1, 15, 250)
NEW_TOKENS = 12
# Every token takes both experts, so that rounding cannot change the routing.
SHAPES = {
    "llama": {"num_attention_heads": 6, "head_dim": 64},  # XQA builds a module for each group size
    "gpt_oss": {
        "num_attention_heads": 6, "head_dim": 64, "sliding_window": 7,
        "num_local_experts": 2, "num_experts_per_tok": 2,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32,
        "qk_nope_head_dim": 32, "v_head_dim": 48, "first_k_dense_replace": 1,
        "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "n_group": 1, "topk_group": 1,
    },
}  # fmt: skip


def bf16_model(device, family="llama"):
    sizes = {"hidden_size": 192, "initializer_range": 0.06, "max_position_embeddings": 512}
    return tiny_model(family, device, **sizes, **SHAPES[family]).bfloat16()


def worst_shortfall(outputs, device, family="llama"):
    """How far the logit of any chosen token lies below the best one."""
    reference, worst = bf16_model(device, family).float(), 0
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens = torch.tensor([prompt + output], device=device)
        logits = reference(tokens[:, :-1]).logits[0, len(prompt) - 1 :]
        chosen = logits.gather(-1, tokens[0, len(prompt) :, None])[:, 0]
        worst = max(worst, (logits.amax(-1) - chosen).max().item())
    return worst


@pytest.mark.parametrize(
    ("decode", "kv_dtype"),
    [
        *((decode, None) for decode in ("device", "each")),
        ("auto", torch.float8_e4m3fn),
    ],
)
def test_the_engine(decode, kv_dtype, device):
    settings = {"decode": decode, "kv_dtype": kv_dtype, "num_pages": 32, "prefill_tokens": 200}
    engine = Engine(bf16_model(device), **settings)
    outputs = engine.generate(PROMPTS, NEW_TOKENS)
    assert worst_shortfall(outputs, device) < (0.5 if kv_dtype else 0.1)
    assert "torch" not in engine.cache.attention_backends
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_sinks_and_latents_decode_in_a_replayed_step(family, device):
    model, passes = bf16_model(device, family), []
    engine = Engine(model, num_pages=32, max_batch=4, max_seq_len=512, burst=NEW_TOKENS)
    model.register_forward_hook(lambda *_: passes.append(None))
    outputs = engine.generate(PROMPTS, NEW_TOKENS)
    assert len(passes) == 3, "the model's Python ran for the prompts, to warm up and to capture"
    assert worst_shortfall(outputs, device, family) < 0.1
    assert "torch" not in engine.cache.attention_backends
    assert_nothing_leaked(engine)


def test_the_engine_with_drafts(device):
    engine = Engine(bf16_model(device), num_pages=32, max_batch=4, burst=2, draft_tokens=3)
    outputs = engine.generate(PROMPTS, NEW_TOKENS)
    assert worst_shortfall(outputs, device) < 0.1
    assert engine.stats.accepted_draft_tokens
    assert "torch" not in engine.cache.attention_backends
    assert_nothing_leaked(engine)


def test_an_attached_model(device):
    model = bf16_model(device)
    attach(model)
    outputs = model.generate(**left_padded(PROMPTS, device), max_new_tokens=NEW_TOKENS)
    assert worst_shortfall(outputs[:, -NEW_TOKENS:].tolist(), device) < 0.1
    backends = model._slotwise.pools.latest.attention_backends
    assert "flashinfer-prefill" in backends
    assert "torch" not in backends
