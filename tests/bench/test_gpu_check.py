"""How the GPU check's stages end. The whole of it is rehearsed with `--rehearse`."""

import signal
import sys
import zipfile

import pytest

from bench import gpu_check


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


def test_only_gpu_tests_run_and_an_interrupted_stage_keeps_its_results(run, tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import pytest\n"
        "device = pytest.fixture(name='device')(lambda: 'cuda')\n"
        "def test_host_only(): pass\n"
        "def test_passes(device): pass\n"
        "@pytest.mark.gpu\n"
        "def test_fails(): raise ValueError('wrong token')\n"
        "def test_skips(device): pytest.skip()\n"
        "def test_interrupted(device): raise KeyboardInterrupt\n"
    )
    run.pytest("tests", [tmp_path / "test_sample.py"], 60, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    (stage,) = run.stages
    assert (stage["outcome"], stage["passed"], stage["skipped"]) == ("failed", 1, 1)
    assert list(stage["failures"].values()) == ["ValueError: wrong token"]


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
