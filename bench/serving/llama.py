"""The model of the GPU's serving benchmarks."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench.peers import DTYPE
from bench.rehearsal import sized

HEADS = QO_HEADS, KV_HEADS, HEAD_DIM = sized((32, 8, 64), (6, 2, 64))
LLAMA_1B = {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16}
TINY = {"vocab_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}


def random_llama(device, **changes):
    heads = {"num_attention_heads": QO_HEADS, "num_key_value_heads": KV_HEADS}
    sizes = sized(LLAMA_1B, TINY) | heads | {"hidden_size": HEAD_DIM * QO_HEADS}
    config = LlamaConfig(**sizes | {"tie_word_embeddings": True} | changes, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
