import subprocess
import sys
from importlib import metadata

import pytest


def test_the_version(slotwise):
    run = slotwise("--version")
    assert (run.out, run.status) == (f"slotwise {metadata.version('slotwise')}\n", 0)


@pytest.mark.parametrize("command", [[], ["generate"], ["pack"]])
def test_h_is_help(slotwise, command):
    run = slotwise(*command, "-h")
    assert run.out.startswith("Usage: slotwise")
    assert run == slotwise(*command, "--help")


def test_a_mistyped_command(slotwise):
    run = slotwise("genrate")
    (line,) = run.err.splitlines()
    assert ("'genrate'" in line, run.status) == (True, 2)


@pytest.mark.integration
def test_the_package_runs_as_a_module_and_its_help_loads_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "slotwise"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "serve-experts" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "slotwise.serving" in imported
    assert "torch" not in imported


def test_a_missing_library_gets_one_line(slotwise, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    run = slotwise("generate")
    (line,) = run.err.splitlines()
    assert ("needs torch" in line, run.status) == (True, 1)


@pytest.mark.parametrize("command", ["verify", "serve-experts", "serve-weights"])
def test_without_torch_an_error_still_gets_its_own_line(slotwise, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    run = slotwise(command, "~no-such-user/store")
    (line,) = run.err.splitlines()
    assert ("home directory" in line, run.status) == (True, 1)
