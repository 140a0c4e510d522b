"""bench/kernels, run as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from bench import figures
from bench.kernels import ratios
from tests.conftest import HAS_GPU

pytestmark = [pytest.mark.integration, pytest.mark.skipif(HAS_GPU, reason="expects the twins")]
SHAPE = ["--batch=3", "--kv-len=70", "--qo-heads=4", "--kv-heads=2", "--head-dim=32"]


def run(*arguments, **variables):
    command = [sys.executable, "-m", "pytest", "bench/kernels", *map(str, arguments)]
    # pytest-benchmark times nothing if it takes itself for one of xdist's workers.
    variables = {k: v for k, v in os.environ.items() if "XDIST" not in k} | variables
    result = subprocess.run(
        command, cwd=figures.ROOT, env=variables, capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


def test_a_saved_run_at_ones_own_shape_compares_with_a_second(tmp_path, monkeypatch):
    storage = f"--benchmark-storage={tmp_path / 'kernels'}"
    status, report = run(*SHAPE, storage, "--benchmark-autosave")
    assert status == 0, report
    assert "timed the torch twins" in report
    (saved,) = tmp_path.glob("kernels/*/*.json")
    cases = json.loads(saved.read_text())["benchmarks"]
    works = {case["name"].partition("[")[0].removeprefix("test_") for case in cases}
    assert works >= {"csr", "plan", "append", "decode", "prefill", "mla", "sampling", "moe"}
    assert works >= {"cascade_run", "cascade_step"}
    (decode,) = (case for case in cases if case["name"].startswith("test_decode"))
    assert decode["group"] == "decode: batch=3,kv_len=70,qo_heads=4,kv_heads=2,head_dim=32"
    k_and_v = 3 * 70 * 2 * 2 * 32 * 2
    assert decode["extra_info"]["GB/s"] * decode["stats"]["median"] == pytest.approx(k_and_v / 1e9)

    status, report = run(*SHAPE, storage, "-k", "append or decode", "--benchmark-compare")
    assert status == 0, report
    assert f"{decode['name']} (0001" in report
    assert f"{decode['name']} (NOW)" in report

    monkeypatch.setattr(figures, "RESULTS", tmp_path)
    assert "|decode|batch=3 kv_len=70 qo_heads=4" in "".join(figures.kernel_tables())


def test_a_wrong_kernel_is_not_timed(tmp_path):
    (tmp_path / "planted.py").write_text(
        "import pytest\n"
        "@pytest.fixture(autouse=True)\n"
        "def store_nothing(monkeypatch):\n"
        "    from slotwise.kernels.paging.append import append\n"
        "    monkeypatch.setitem(append.functions, 'torch', lambda *_: None)\n"
    )
    status, report = run("-k", "append and slotwise", "-p", "planted", PYTHONPATH=str(tmp_path))
    assert status == 1
    assert "slotwise gave a wrong result" in report
    assert " passed" not in report
    assert "Median" not in report


def test_an_impossible_shape_is_refused_by_its_options():
    status, report = run("--qo-heads=5", "--kv-heads=2")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "--qo-heads is no multiple of --kv-heads" in report


@pytest.mark.parametrize(("target", "verdict"), [(2, "met"), (1, "inconclusive"), (0.5, "missed")])
def test_a_verdict_needs_the_middle_halves_to_agree(target, verdict):
    stats = {"q1": 3, "median": 4, "q3": 5}
    peer = {"stats": stats, "params": {"side": "FA2"}, "extra_info": {"target": target}}
    assert ratios.against(stats, peer) == f"FA2 1x (≤ {target}: {verdict})"
