"""Tiny random models, and what stock transformers makes of them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # Large weights make attention sharp, so that one wrong key changes the tokens.
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 6,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 4,
        "tie_word_embeddings": False,
    },
    "phi3": {"sliding_window": 9},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.7},
    # It builds a mask with a window of 0, which no layer uses.
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def tiny_model(family="llama", device="cpu", seed=0, **overrides):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | overrides)
    torch.manual_seed(seed)
    # Eager attention is the one stock path that honours Gemma 2's soft cap in every version.
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def left_padded(prompts, device="cpu", pad=0):
    width = max(map(len, prompts))
    ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }


def alone(model, prompt, max_new_tokens, **options):
    """The new tokens that greedy `generate` gives one prompt."""
    inputs = left_padded([prompt], model.device)
    out = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
    return out[0, len(prompt) :].tolist()


def assert_nothing_leaked(engine):
    engine.clear_prefixes()
    assert not engine.busy
    assert (engine.cache.request_ids, engine.cache.free_pages) == ([], engine.cache.num_pages)
    for table in engine.cache.allocator.tables:  # `free_pages` counts only the first
        assert int(table.free_count) == table.num_pages
