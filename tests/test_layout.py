"""Who may import what, and what importing costs."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each part may import only itself and those before it.
LAYERS = {
    "kernels": [
        "launch", "checksum", "paging", "planning", "sampling", "moe", "attention", "ops",
    ],
    "kvcache": [
        "errors", "checks", "transfer", "capture", "sizes", "metadata", "attention", "flashinfer",
        "config", "host_bounds", "pool", "allocator", "step", "cache", "prefix", "graph", "testing",
    ],
    "rdma": [
        "errors", "arrays", "protocol", "store", "pack", "transport", "status", "server", "client",
        "expert_cache",
    ],
    "serving": ["errors", "hf", "patches", "moe", "engine", "plugins", "cli"],
}  # fmt: skip
FORBIDDEN = {
    "kernels": [
        "slotwise.kvcache", "slotwise.rdma", "slotwise.serving", "flashinfer", "transformers",
    ],
    "kvcache": ["slotwise.rdma", "slotwise.serving", "transformers", "pyverbs"],
    "rdma/store": ["socket", "ssl"],
    "rdma/pack": ["socket", "ssl"],
    "rdma": [
        "slotwise.kernels", "slotwise.kvcache", "slotwise.serving",
        "triton", "flashinfer", "transformers",
    ],
}  # fmt: skip


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which would escape these checks"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python(code, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_imports_only_what_lies_below_it(folder, pytestconfig):
    paths = list((pytestconfig.rootpath / folder).rglob("*.py"))
    assert paths
    banned = tuple(FORBIDDEN[folder])
    assert [(p.name, x) for p in paths for x in imports_of(p) if x.startswith(banned)] == []


@pytest.mark.parametrize("package", LAYERS)
def test_a_layer_imports_only_those_before_it(package):
    order = LAYERS[package]
    for path in (ROOT / package).rglob("*.py"):
        layer = path.relative_to(ROOT / package).with_suffix("").parts[0]
        if not layer.startswith("__"):
            assert layer in order, f"{path} has no place among the layers"
            later = tuple(f"slotwise.{package}.{each}." for each in order[order.index(layer) + 1 :])
            assert [name for name in imports_of(path) if f"{name}.".startswith(later)] == [], path


def test_no_modules_import_each_other():
    modules = {
        ".".join(["slotwise", *path.relative_to(ROOT).with_suffix("").parts]): path
        for package in LAYERS
        for path in (ROOT / package).rglob("*.py")
    }
    needs = {
        module: modules.keys()
        & {part for x in imports_of(path) for part in (x, x.rpartition(".")[0])}
        for module, path in modules.items()
    }
    assert any(needs.values())
    graphlib.TopologicalSorter(needs).prepare()


@pytest.mark.integration
def test_our_kernels_folder_does_not_shadow_the_package_that_transformers_imports(pytestconfig):
    assert not (pytestconfig.rootpath / "kernels/__init__.py").exists()
    result = python("from transformers import LlamaForCausalLM", pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("first", ["pass", "from transformers import PreTrainedModel"])
@pytest.mark.integration
def test_importing_serving_is_enough_for_our_attention_name(first, tmp_path):
    code = f"""
import sys
{first}
had_torch = "torch" in sys.modules
import slotwise.serving
assert ("torch" in sys.modules) == had_torch
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
config = LlamaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
model = AutoModelForCausalLM.from_config(config, attn_implementation="slotwise").eval()
out = model.generate(torch.tensor([[5]]), max_new_tokens=2, return_dict_in_generate=True)
print(*(type(value).__name__ for value in out.values()))
"""
    result = python(code, tmp_path)
    assert "PagedCache" in result.stdout, result.stderr


@pytest.mark.integration
def test_triton_on_the_cpu_asks_for_the_interpreter(tmp_path):
    code = (
        "import slotwise.kvcache as kv; kv.PagedKvCache(1, 1, 8, 4, device='cpu', kernels='triton')"
    )
    assert "set TRITON_INTERPRET=1 before" in python(code, tmp_path).stderr.splitlines()[-1]
