"""Tiny random MoE models, saved as their families save them, and packed."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from slotwise.rdma import pack
from tests.serving.tiny import tiny_model

LAYERS, EXPERTS, TOP_K = 3, 8, 2
MOE_FAMILIES = {
    "granitemoe": {"num_local_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    # A dense layer in the middle, so that the store's layers are not the model's.
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 24,
        "num_hidden_layers": LAYERS + 1,
        "mlp_only_layers": [1],
    },
    "olmoe": {"num_experts": EXPERTS},
}


class Saved(NamedTuple):
    folder: Path
    store: Path

    def stock(self, device="cpu", **options):
        return AutoModelForCausalLM.from_pretrained(self.folder, **options).to(device)

    def config_only(self, parent):
        """A folder of the model's name, with no weights."""
        ignore = shutil.ignore_patterns("*.safetensors*")
        return shutil.copytree(self.folder, parent / self.folder.name, ignore=ignore)


def save_moe(parent, family="mixtral", seed=0, dtype=torch.float32, name=None, **overrides):
    sizes = {"num_hidden_layers": LAYERS, "num_experts_per_tok": TOP_K} | MOE_FAMILIES[family]
    name = name or f"{family}-{seed}"
    saved = Saved(parent / name, parent / f"{family}-{seed}-store")
    tiny_model(family, seed=seed, **sizes | overrides).to(dtype).save_pretrained(saved.folder)
    pack(saved.folder, saved.store)
    return saved
