"""What each command of the GPU check runs, and how it ends. `--rehearse` runs the real stages."""

import json
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from bench import gpu_check

pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "WORK", tmp_path)
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 1)
    return gpu_check.Run(120, tmp_path)


def python(code):
    return [sys.executable, "-c", code]


def test_a_failure_or_a_hang_stops_no_later_stage(run):
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    run.stage("fails", python("raise SystemExit('no card')"), 30)
    run.stage("hangs", python(deaf), 0.5)
    run.stage("has no time", python("pass"), 0)
    run.stage("works", python("pass"), 30)
    assert [stage["outcome"] for stage in run.stages] == [
        "failed",
        "timed out",
        "not run",
        "passed",
    ]
    assert run.stages[0]["output_end"] == "no card\n"


def test_a_stage_can_be_interrupted_when_the_check_runs_in_the_background(run):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        stage = run.stage("late", python("import signal; signal.raise_signal(signal.SIGINT)"), 30)
    finally:
        signal.signal(signal.SIGINT, before)
    assert stage["outcome"] == "failed"
    assert stage["output_end"].endswith("KeyboardInterrupt\n")


def write_tests(folder, **files):
    header = "import os, time, pytest\ndevice = pytest.fixture(name='device')(lambda: 'cuda')\n"
    folder.mkdir(exist_ok=True)
    (folder / "pytest.ini").touch()
    for name, lines in files.items():
        (folder / f"test_{name}.py").write_text(header + "\n".join(lines))
    return [folder]


def test_only_gpu_tests_run_and_a_stage_that_dies_keeps_its_results(run, tmp_path):
    sample = [
        "def test_host_only(): pass",
        "def test_passes(device): pass",
        "@pytest.mark.slow\ndef test_slow(device): pass",
        "@pytest.mark.gpu\ndef test_fails(): raise ValueError('wrong token')",
        "def test_skips(device): pytest.skip()",
        "def test_dies(device): os._exit(3)",
    ]
    stage = run.pytest("tests", write_tests(tmp_path / "tests", sample=sample, broken=["1 / 0"]))
    assert (stage["outcome"], stage["passed"], stage["skipped"]) == ("failed", 1, 1)
    assert stage["failures"].keys() == {"test_broken.py", "test_sample.py::test_fails"}
    assert stage["failures"]["test_sample.py::test_fails"] == "ValueError: wrong token"
    assert not gpu_check.verdict(run.stages)


@pytest.mark.parametrize("options", [[], ["--numprocesses=1"]], ids=["alone", "xdist"])
@pytest.mark.parametrize(("body", "passes"), [("pass", True), ("assert 0", False)])
def test_running_out_of_time_fails_nothing_and_hides_no_failure(
    run, tmp_path, monkeypatch, options, body, passes
):
    """The time runs out just as the second file's second test begins."""
    begun = tmp_path / "begun"
    endless = f"def test_endless(device): open({str(begun)!r}, 'w'); time.sleep(600)"
    quick = "def test_quick(device): pass"
    files = {"a": [quick, f"def test_other(device): {body}"], "b": [quick, endless], "c": [quick]}
    wait = subprocess.Popen.wait

    def wait_until_begun(process, timeout=None):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        while not (begun.exists() and 'b.py::test_quick": "passed' in progress.read_text()):
            time.sleep(0.05)
        run._deadline = time.monotonic()
        return wait(process, 0)

    progress = run.log("tests").with_suffix(".jsonl")
    monkeypatch.setattr(subprocess.Popen, "wait", wait_until_begun)
    stage = run.pytest("tests", write_tests(tmp_path / "tests", **files), options)
    assert (stage["passed"], stage["left"]) == (2 + passes, ["test_b.py", "test_c.py"])
    assert run.pytest("later", ["bench/kernels"])["left"] == ["bench/kernels"]
    assert gpu_check.verdict(run.stages) == passes


def test_a_test_that_hangs_fails_the_check(run, tmp_path):
    run._seconds = 2  # a test may take half
    sample = ["def test_quick(device): pass", "def test_hangs(device): time.sleep(600)"]
    stage = run.pytest("tests", write_tests(tmp_path / "tests", sample=sample))
    assert (stage["outcome"], stage["passed"]) == ("failed", 1)
    assert "test_hangs" in stage["output_end"]


class TestCommands:
    @pytest.fixture
    def check(self, tmp_path, monkeypatch):
        """Runs a command with time for `stages` runs of pytest, each of which passes one test."""

        def run_until(command, seconds, log, variables):
            if "bench.build_modules" in command:
                check.built += command[3:]
                return "passed"
            if len(check.ran) == check.stages:
                return "timed out"
            check.ran.append([word for word in command if word.startswith(("bench/", "tests"))])
            log.with_suffix(".jsonl").write_text(json.dumps([0, {"a": "passed"}, ""]) + "\n")
            return "passed"

        def check(*arguments, stages=None):
            check.built, check.ran, check.stages = [], [], stages
            return gpu_check.main(list(arguments))

        for file in (*gpu_check.ROOT.glob("bench/*/test_*.py"), gpu_check.ROOT / "tests" / "a.py"):
            copy = tmp_path / file.relative_to(gpu_check.ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
        monkeypatch.setattr(gpu_check, "WORK", tmp_path / "work")
        monkeypatch.setattr(gpu_check, "run_until", run_until)
        monkeypatch.setattr(gpu_check, "describe_machine", lambda run: {"hardware": "card"})
        monkeypatch.setattr(gpu_check.shutil, "which", lambda *_, **__: None)
        for step in "install_wheels", "install_slotwise":
            monkeypatch.setattr(gpu_check, step, lambda run: None)
        return check

    def test_the_default_and_benchmarks_run_each_benchmark_once_and_the_headline_first(self, check):
        assert check() == 0
        ran = check.ran
        assert ran[:2] == [[gpu_check.HEADLINE], [gpu_check.AGAINST_STOCK]]
        assert check.built[:2] == ["head-64", "xqa-64"]
        assert "cascade" in check.built
        assert len(set(check.built)) == len(check.built)
        assert check("benchmarks") == 0
        assert check.built == ["head-64"]
        files = [file for stage in ran + check.ran for file in stage if file.startswith("bench")]
        kernels = map(str, Path(gpu_check.KERNELS).glob("test_*.py"))
        assert sorted(files) == sorted([gpu_check.HEADLINE, *gpu_check.BENCHMARKS, *kernels])

    def test_each_keeps_its_own_summary(self, check, tmp_path):
        for command in [], ["benchmarks"], ["tests"], ["--slow"], ["bench/moe"], ["tests/a.py"]:
            assert check(*command) == 0
        summaries = {file.name for file in (tmp_path / "bench" / "results").iterdir()}
        assert len(summaries) == 6
        assert summaries >= {"gpu-check.card.json", "gpu-check-tests.card.json"}

    def test_resuming_runs_what_was_left_and_forgets_no_failure(self, check, tmp_path):
        file = tmp_path / "bench" / "results" / "gpu-check-benchmarks.card.json"
        assert check("benchmarks", stages=1) == 0
        assert json.loads(file.read_text())["left"] == list(gpu_check.BENCHMARKS[1:])
        assert check("benchmarks", "--resume", stages=0) == 1, "it got nowhere"
        assert check("benchmarks", "--resume", stages=1) == 0
        assert check.ran == [[gpu_check.BENCHMARKS[1]]]
        file.write_text(file.read_text().replace('"outcome": "passed"', '"outcome": "failed"', 1))
        assert check("benchmarks", "--resume") == 1
        assert check.ran == [[gpu_check.BENCHMARKS[2]]]
        assert json.loads(file.read_text())["left"] == []


def test_every_benchmark_that_needs_a_gpu_is_a_stage():
    root = gpu_check.ROOT
    files = [path for path in root.glob("bench/*/test_*.py") if path.parent.name != "engines"]
    on_a_gpu = {path for path in files if "(flashinfer, " in path.read_text()}
    assert on_a_gpu == {root / file for file in (gpu_check.HEADLINE, *gpu_check.BENCHMARKS)}
    assert (root / gpu_check.KERNELS).is_dir()
    assert (root / gpu_check.AGAINST_STOCK).exists()
    assert (root / gpu_check.SANITIZED).exists()


def write_wheel(folder, version):
    with zipfile.ZipFile(folder / f"carried-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", version)
        info = f"carried-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: carried\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return folder / wheel.filename


def test_wheels_are_installed_again_only_when_they_change(run, tmp_path, monkeypatch):
    """New files would make FlashInfer rebuild every module."""
    monkeypatch.setattr(gpu_check, "WHEELS", tmp_path)
    installed = tmp_path / "wheels" / "carried.py"
    old = write_wheel(tmp_path, "1")
    gpu_check.install_wheels(run)
    written = installed.stat().st_mtime_ns
    gpu_check.install_wheels(run)
    assert installed.stat().st_mtime_ns == written
    old.unlink()
    write_wheel(tmp_path, "2")
    gpu_check.install_wheels(run)
    assert installed.read_text() == "2"


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("echo Invalid __global__ write; exit 1", "failed"),
        ("echo Device not supported; exit 1", "skipped"),
        (None, "skipped"),
    ],
)
def test_the_sanitizer_fails_the_check_only_where_it_can_run(run, tmp_path, script, outcome):
    run.environment["PATH"] = str(tmp_path)
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    gpu_check.sanitize(run)
    assert [stage["outcome"] for stage in run.stages] == [outcome]


def test_a_summary_names_no_folder_of_its_host(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/opt/python")
    quoted = f"{gpu_check.ROOT}/build/a.cu /opt/python/lib/b.py {Path.home()}/.cache/c.o"
    assert gpu_check.without_host_paths(quoted) == "./build/a.cu <python>/lib/b.py ~/.cache/c.o"
