"""Every process of an engine runs our entry point, whether or not it has chosen us."""

import subprocess
import sys

from tests.engines.installed import ENGINE

GROUPS = {"sglang": "sglang.srt.plugins", "vllm": "vllm.general_plugins"}
REGISTRIES = {
    "sglang": "sglang.srt.server_args, sglang.srt.plugins, sglang.srt.configs.load_config, "
    "sglang.srt.arg_groups.resolution_hooks, sglang.srt.layers.attention.attention_registry",
    "vllm": "vllm.model_executor.model_loader, vllm.v1.attention.backends.registry",
}
PROGRAM = """
import importlib.metadata, sys
import tests.engines.{engine}.cpu, {registries}

(entry,) = importlib.metadata.entry_points(group="{group}", name="slotwise")
before = set(sys.modules)
entry.load()()
print(*set(sys.modules) - before)
"""
STOCK_MODEL = """
import torch, transformers

before = set(sys.modules)
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
saved = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
saved.save_pretrained(sys.argv[1])
loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = torch.tensor([[1, 2, 3]])
assert torch.equal(loaded(ids).logits, saved(ids).logits)
ours = [name for name in set(sys.modules) - before if name.startswith("slotwise")]
print(loaded.config._attn_implementation, *ours)
"""


def words_after_registering(root, then="", *arguments):
    program = PROGRAM.format(engine=ENGINE, registries=REGISTRIES[ENGINE], group=GROUPS[ENGINE])
    output = subprocess.check_output([sys.executable, "-c", program + then, *arguments], cwd=root)
    return set(output.decode().splitlines()[-1].split())


def test_registering_imports_only_the_engines_registries_and_a_few_lines(pytestconfig):
    imported = words_after_registering(pytestconfig.rootpath)
    plugins = "slotwise.serving.plugins"
    light = {"slotwise", "slotwise.serving", "slotwise.serving.errors", "slotwise.serving.patches"}
    light |= {plugins, f"{plugins}.compat"}
    light |= {f"{plugins}.{ENGINE}", f"{plugins}.{ENGINE}.compat"}
    assert {f"{plugins}.{ENGINE}"} <= imported <= light | {f"{plugins}.vllm.loader"}


def test_our_patches_leave_a_stock_model_as_it_is(pytestconfig, tmp_path):
    assert words_after_registering(pytestconfig.rootpath, STOCK_MODEL, tmp_path) == {"sdpa"}
