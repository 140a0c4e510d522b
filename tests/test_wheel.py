"""The wheel holds all the source, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parent.parent
PARTS = "kernels", "kvcache", "rdma", "serving"
PROGRAM = """
import torch
from slotwise import kvcache

cache = kvcache.PagedKvCache(1, 1, 8, 4, device="cpu", kernels="triton")
cache.acquire(1)
x = torch.ones(3, 1, 8, dtype=cache.dtype)
print(cache.step({1: 3}).attend(0, x, x, x).sum().item(), kvcache.__file__)
"""


def test_an_installed_wheel(tmp_path):
    # A copy, since a build leaves files behind, and would take up those of an earlier one.
    source, site = tmp_path / "source", tmp_path / "site"
    for part in PARTS:
        shutil.copytree(ROOT / part, source / part)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    install = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile"
    subprocess.run([sys.executable, *install, "--target", site, source], check=True)

    wanted = {path.relative_to(ROOT) for part in PARTS for path in (ROOT / part).rglob("*.py")}
    assert [path for path in wanted if not (site / "slotwise" / path).exists()] == []

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "TRITON_INTERPRET": "1"}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run("-c", PROGRAM) == f"24.0 {site}/slotwise/kvcache/__init__.py\n"
    assert "serve-weights" in run("-m", "slotwise", "-h")
