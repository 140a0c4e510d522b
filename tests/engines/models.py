"""The models and prompts that both engines are given, and transformers' answers to them."""

import json
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from slotwise.rdma import ExpertServer, WeightServer, pack

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

_PREFIX = (
    "A page table maps each block of a request to a page of the pool. Requests that begin with "
    "the same words may share the same pages, as long as nobody writes to them. "
)
# Two share more than a page, and one repeats itself, so that an n-gram draft has something to find.
_TEXTS = [
    "One, two, three, four. One, two, three, four. One, two,",
    _PREFIX + "When a request ends,",
    "The sky is",
    _PREFIX + "The main benefit is",
]


def smollm2():
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def windowed(folder, layers=2):
    """A random model with a windowed layer, a full one, soft caps, and heads for two ranks."""
    return _random(
        folder,
        "gemma2",
        num_hidden_layers=layers,
        query_pre_attn_scalar=64,
        hidden_act="gelu_pytorch_tanh",  # as in real checkpoints, and the engines read it
        sliding_window=8,
        attn_logit_softcapping=3.0,
    )


def gpt_oss(folder):
    """Sinks, a windowed layer and a full one, and interleaved experts with biases."""
    return _random(folder, "gpt_oss", sliding_window=8, num_local_experts=8, num_experts_per_tok=2)


def deepseek(folder):
    """Latent attention at its real size, a dense layer, and then routed and shared experts."""
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    yarn |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
    return _random(
        folder,
        "deepseek_v3",
        num_hidden_layers=3,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        q_lora_rank=64,
        qk_nope_head_dim=32,
        v_head_dim=32,
        moe_intermediate_size=128,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        rope_parameters=yarn,
        **experts,
    )


def llama4(folder):
    """Chunked layers and a full one, and a router that scales its experts' input.

    SGLang pairs a text-only checkpoint's rotary dimensions wrongly, so none in use rotates.
    """

    def without_rotation(name, weight):
        if "q_proj" in name or "k_proj" in name:
            weight.unflatten(0, (-1, 64))[:, [*range(24), *range(32, 44)]] = 0

    return _random(
        folder,
        "llama4_text",
        without_rotation,
        num_hidden_layers=4,
        attention_chunk_size=16,
        rope_parameters={"rope_type": "default", "rope_theta": 1e18},
        use_qk_norm=False,  # SGLang would round Q and K to bf16
        intermediate_size_mlp=128,
        num_local_experts=8,
    )


def gemma4(folder):
    """Heads of two sizes, and two layers that read the K and V of the other two."""
    return _random(
        folder,
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=8,
        global_head_dim=128,
        hidden_size_per_layer_input=0,
    )


def _random(folder, family, edit=lambda name, weight: None, **settings):
    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    for name, weight in model.named_parameters():
        if any(part in name for part in ("q_proj", "q_b_proj", "k_proj", ".experts.")):
            weight.data *= 8  # so that scores reach the cap, and each key and expert matters
        if name.endswith("sinks"):  # SGLang holds them in bf16
            weight.data = (torch.randn_like(weight) * 2 + 3).bfloat16().float()
        if name.endswith("proj_bias"):
            weight.data.normal_(std=0.1)
        edit(name, weight.data)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class ServedModel:
    checkpoint: Path
    folder: Path  # all but the weights, so an engine can have those only from the server
    address: str
    options: dict

    @property
    def weight_flags(self):
        config = json.dumps(self.options)
        return ["--load-format", "slotwise", "--model-loader-extra-config", config]

    def from_files(self):
        """With no weight server."""
        return replace(self, folder=self.checkpoint, options=self.options | {"address": None})

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.checkpoint)

    @cached_property
    def prompts(self):
        return self.tokenizer(_TEXTS).input_ids

    @cached_property
    def expected(self):
        return greedy(stock(self.checkpoint), self.prompts)

    @cached_property
    def expected_reply(self):
        prompt = self.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
        (reply,) = greedy(stock(self.checkpoint), [prompt], self.tokenizer.eos_token_id)
        return self.tokenizer.decode(reply, skip_special_tokens=True)


@contextmanager
def served(checkpoint, scratch, tls=None):
    folder = scratch / checkpoint.name
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with WeightServer(checkpoint, tls=tls) as server:
        yield ServedModel(checkpoint, folder, server.address, {"address": server.address})


@contextmanager
def with_remote_experts(model, scratch, tls=None, **options):
    """The model, with its experts on two servers: one shard on each."""
    pack(model.checkpoint, scratch / "store")
    with ExitStack() as stack:
        servers = [
            ExpertServer(scratch / "store", shard=f"{index}/2", tls=tls) for index in range(2)
        ]
        options |= {"experts": [stack.enter_context(server).address for server in servers]}
        yield replace(model, options=model.options | options)


def stock(checkpoint, **changes):
    """transformers applies a soft cap only in its eager attention."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | changes
    return AutoModelForCausalLM.from_pretrained(checkpoint, **options)


def greedy(model, prompts, stop=None):
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = stop, None
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(torch.tensor([x]), **options)[0, len(x) :].tolist() for x in prompts]
