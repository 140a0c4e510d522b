"""Who may import what, and what importing costs."""

import ast
import os
import subprocess
import sys

import pytest

FORBIDDEN = {
    "kernels": [
        "slotwise.kvcache", "slotwise.rdma", "slotwise.serving", "flashinfer", "transformers",
    ],
    "kvcache": ["slotwise.rdma", "slotwise.serving", "transformers", "pyverbs"],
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
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python(code, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_imports_only_what_lies_below_it(folder, pytestconfig):
    paths = list((pytestconfig.rootpath / folder).glob("*.py"))
    assert paths
    banned = tuple(FORBIDDEN[folder])
    assert [(p.name, x) for p in paths for x in imports_of(p) if x.startswith(banned)] == []


def test_our_kernels_folder_does_not_shadow_the_package_that_transformers_imports(pytestconfig):
    assert not (pytestconfig.rootpath / "kernels/__init__.py").exists()
    result = python("from transformers import LlamaForCausalLM", pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr


def test_triton_on_the_cpu_asks_for_the_interpreter(tmp_path):
    code = (
        "import slotwise.kvcache as kv; kv.PagedKvCache(1, 1, 8, 4, device='cpu', kernels='triton')"
    )
    assert "set TRITON_INTERPRET=1 before" in python(code, tmp_path).stderr.splitlines()[-1]
