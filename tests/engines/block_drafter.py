"""Tiny DFlash and DSpark drafters whose drafts are right only if their attention is.

A drafter is random but for its last matrix, which is solved so that it gives the target's own
continuation of the test's prompts. The fit is exact and does not generalise, so a drafter that sees
other keys drafts other tokens. It needs fp32.
"""

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config, Qwen3Model

from tests.engines import models

DRAFTS = 3  # a step
MASK_TOKEN, MARKOV_RANK, TARGET_LAYERS = 3, 16, [0, 1]


def target(folder):
    """Both engines can hand its hidden states to a drafter."""
    return models._random(folder, "qwen3", num_hidden_layers=3)


def dflash(folder, model, window=None):
    """For a `ServedModel`. Its block is the last token and a mask in the place of each draft."""
    return _save(folder, model, window, DRAFTS + 1, {}, architectures=["DFlashDraftModel"])


def dspark(folder, model, window=None):
    """Each token of its block drafts the next. Its confidence varies, so adaptive counts do."""
    torch.manual_seed(0)
    vocabulary = len(model.tokenizer)
    hidden = models.stock(model.checkpoint).config.hidden_size
    heads = {
        "markov_head.markov_w1.weight": torch.randn(vocabulary, MARKOV_RANK),
        "markov_head.markov_w2.weight": torch.zeros(vocabulary, MARKOV_RANK),
        "confidence_head.proj.weight": torch.randn(1, hidden + MARKOV_RANK) * 0.2,
        "confidence_head.proj.bias": torch.ones(1),
    }
    settings = {"markov_rank": MARKOV_RANK, "markov_head_type": "vanilla"}
    settings |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    settings |= {"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": True}
    return _save(folder, model, window, DRAFTS, heads, **settings)


@torch.no_grad()
def _save(folder, model, window, block_size, heads, **settings):
    stock = models.stock(model.checkpoint)
    drafter = _Drafter(stock.config, window, block_size, settings)
    inputs, outputs = [], []
    for prompt, answer in zip(model.prompts, model.expected, strict=True):
        tokens = torch.tensor(prompt + answer)
        states = stock(tokens[None], output_hidden_states=True).hidden_states
        features = torch.cat([states[layer + 1] for layer in TARGET_LAYERS], dim=-1)
        for last in range(len(prompt), len(tokens) - 1):
            block = torch.tensor([[tokens[last]] + [MASK_TOKEN] * (block_size - 1)])
            residual, activations = drafter(features[:, :last], stock.model.embed_tokens(block))
            rows = stock.lm_head.weight[tokens[last + 1 :][:DRAFTS]]
            inputs.append(activations[0, -DRAFTS:][: len(rows)])
            outputs.append(rows - residual[0, -DRAFTS:][: len(rows)])
    fitted = torch.cat(inputs).double().pinverse() @ torch.cat(outputs).double()
    drafter.layers[-1].mlp.down_proj.weight.copy_(fitted.T)

    del drafter.embed_tokens  # the engines lend it the target's
    drafter.config.save_pretrained(folder)
    save_file(drafter.state_dict() | heads, folder / "model.safetensors")
    return folder


class _Drafter(Qwen3Model):
    """Two layers, neither causal. The first has the window, if there is one."""

    def __init__(self, of_target, window, block_size, settings):
        shared = "vocab_size", "hidden_size", "head_dim", "max_position_embeddings"
        settings |= {name: getattr(of_target, name) for name in shared}
        block = {"mask_token_id": MASK_TOKEN, "target_layer_ids": TARGET_LAYERS}
        config = Qwen3Config(
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            intermediate_size=256,  # more than the drafts to fit
            layer_types=["sliding_attention" if window else "full_attention", "full_attention"],
            use_sliding_window=bool(window),
            sliding_window=window,
            is_causal=False,
            block_size=block_size,
            num_target_layers=of_target.num_hidden_layers,
            dflash_config=block,
            dtype="float32",
            attn_implementation="eager",
            **block | settings,
        )
        torch.manual_seed(0)
        super().__init__(config)
        hidden = config.hidden_size
        self.fc = torch.nn.Linear(len(TARGET_LAYERS) * hidden, hidden, bias=False)
        self.hidden_norm = torch.nn.RMSNorm(hidden, config.rms_norm_eps)

    def forward(self, features, block):
        """What the last matrix is added to, and what it multiplies."""
        context, size = self.hidden_norm(self.fc(features)), block.shape[1]
        positions = torch.arange(context.shape[1] + size)
        rotation = self.rotary_emb(block, positions[None])
        for layer in self.layers:
            reach = layer.self_attn.sliding_window or len(positions)
            mask = torch.where(positions[:, None] - positions < reach, 0, -torch.inf)
            tokens = torch.cat([context, layer.input_layernorm(block)], dim=1)
            residual = block + layer.self_attn(tokens, rotation, mask[None, None])[0][:, -size:]
            mlp, normed = layer.mlp, layer.post_attention_layernorm(residual)
            activations = mlp.act_fn(mlp.gate_proj(normed)) * mlp.up_proj(normed)
            block = residual + mlp.down_proj(activations)
        return residual, activations
