"""Run the GPU's benchmarks and tests in this Python, with no network, in under 10 minutes.

Every stage is a process of its own with a deadline, and a failure stops none of the later ones.
This file imports only the standard library, since it runs before anything is installed.
"""

import argparse
import contextlib
import datetime
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".whl"
WORK = ROOT / "build" / "gpu-check"
TOOLKIT = Path("/usr/local/cuda")
# What a host with torch, triton, transformers and pytest still lacks.
CARRIED = (
    "flashinfer-python==0.7.0.post1",
    "apache-tvm-ffi==0.1.16",
    "msgspec==0.23.0",
    "zlib-ng==1.1.0",
)
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014")
GRACE_SECONDS = 8  # for an interrupted pytest to write what it has
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
PYTEST += (
    "--continue-on-collection-errors",
    "-p",
    "bench.gpu_check",
    "-m",
    "not hub and not verbs and not rare",
)
PIP = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile")
SECONDS, REHEARSAL_SECONDS = 560, 7200

HEADLINE = "bench/serving/test_decode.py"
AGAINST_STOCK = "tests/serving/test_flashinfer.py"
SANITIZED = "tests/bench/test_eager_steps.py"
KERNELS = "bench/kernels"
BENCHMARKS = (
    "bench/serving/test_speculative_decode.py",
    "bench/serving/test_single_decode.py",
    "bench/moe/test_gpu.py",
)

DESCRIBE_MACHINE = """
import json, os, platform, torch
from importlib import metadata
wanted = {"torch", "triton", "flashinfer-python", "transformers"}
found = {each.name.replace("_", "-") for each in metadata.distributions()}
versions = {name: metadata.version(name) if name in found else None for name in sorted(wanted)}
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
host = {"cuda": torch.version.cuda, "cores": os.cpu_count(), "python": platform.python_version()}
print(json.dumps({"hardware": card, **host, **versions}))
"""


def pytest_collection_modifyitems(items):
    """As a pytest plugin: keep the tests that would use the GPU."""
    items[:] = [
        item
        for item in items
        if {"device", "flashinfer"} & set(item.fixturenames) or item.get_closest_marker("gpu")
    ]


def fetch_wheels(python_version):
    shutil.rmtree(WHEELS, ignore_errors=True)  # two versions of one package would not install
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", f"--dest={WHEELS}"]
    command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    return subprocess.call([*command, *CARRIED])


def environment(results, rehearse):
    paths = WORK / "site" / "bin", Path(sys.executable).parent, os.environ["PATH"], TOOLKIT / "bin"
    python_paths = filter(None, (WORK / "site", WORK / "wheels", os.environ.get("PYTHONPATH")))
    changes = {
        "PATH": os.pathsep.join(map(str, paths)),
        "PYTHONPATH": os.pathsep.join(map(str, python_paths)),
        "PYTHONDONTWRITEBYTECODE": "",  # or every stage would compile FlashInfer's Python again
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "SLOTWISE_RESULTS": str(results),
    }
    # FlashInfer takes the toolkit to be around `nvcc`, which may be only a link or a script.
    # The emulator copes with that, and would build its modules again for a compiler's other path.
    if (TOOLKIT / "bin" / "nvcc").exists() and not rehearse:
        changes["CUDA_HOME"] = os.environ.get("CUDA_HOME", str(TOOLKIT))
    return dict(os.environ) | changes


class Run:
    def __init__(self, seconds, results, rehearse=False):
        shutil.rmtree(WORK / "logs", ignore_errors=True)
        (WORK / "logs").mkdir(parents=True)
        self.stages, self.results, self._seconds = [], results, seconds
        self.options = ["--emulated"] if rehearse else []  # for every pytest, and for the build
        self.environment = environment(results, rehearse)
        self._deadline = time.monotonic() + seconds - GRACE_SECONDS

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def share(self, fraction):
        return fraction * self._seconds

    def log(self, name):
        return WORK / "logs" / f"{slug(name)}.log"

    def skip(self, name, reason):
        print(f"== {name}\n   skipped: {reason}", flush=True)
        self.stages.append({"name": name, "outcome": "skipped", "reason": reason})

    def stage(self, name, command, seconds, **variables):
        """Run `command` for at most `seconds`, with its output in a log, and note how it ended."""
        start, seconds = time.monotonic(), min(seconds, self.seconds_left)
        log = self.log(name)
        log.touch()
        print(f"== {name}", flush=True)
        outcome = "not run"
        if seconds > 0:
            outcome = run_until(command, seconds, log, self.environment | variables)
        stage = {"name": name, "outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        if outcome in ("failed", "timed out"):
            stage["output_end"] = log.read_text(errors="replace")[-4000:]
            print(stage["output_end"], flush=True)
        print(f"   {outcome}, {stage['seconds']} s", flush=True)
        self.stages.append(stage)
        return stage

    def pytest(self, name, arguments, seconds, under=(), **variables):
        junit = self.log(name).with_suffix(".xml")
        command = [*under, *PYTEST, *self.options, f"--junitxml={junit}", *arguments]
        stage = self.stage(name, command, seconds, **variables)
        if junit.exists():
            stage |= summarise(junit)
            if stage["outcome"] == "passed" and not stage["passed"]:
                stage["outcome"] = "all skipped"
        return stage


def run_until(command, seconds, log, variables):
    # A script's background job ignores SIGINT, and the stage would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=output,
            stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):  # compilers and workers must not outlive it
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def summarise(junit):
    passed, skipped, failures = 0, 0, {}
    for case in ElementTree.parse(junit).iterfind(".//testcase[@name]"):
        if faults := case.findall("failure") + case.findall("error"):
            name = f"{case.get('classname')}::{case.get('name')}"
            failures[name] = faults[0].get("message", "")[:300]
        elif case.find("skipped") is not None:
            skipped += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failures": failures}


def slug(text):
    return re.sub(r"\W+", "-", text).lower()


def install_wheels(run):
    """They stay between runs: FlashInfer rebuilds its modules if its headers are new."""
    wheels = sorted(WHEELS.glob("*.whl"))
    wanted = "\n".join([sys.version, *(wheel.name for wheel in wheels)])
    stamp = WORK / "wheels" / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(stamp.parent, ignore_errors=True)
        command = [*PIP, f"--target={stamp.parent}", *wheels]
        if wheels and run.stage("install wheels", command, run.share(0.15))["outcome"] == "passed":
            stamp.write_text(wanted)


def install_slotwise(run):
    for stale in (WORK / "site", ROOT / "build" / "lib"):  # setuptools would ship the second
        shutil.rmtree(stale, ignore_errors=True)
    command = [*PIP, "--no-build-isolation", f"--target={WORK / 'site'}", ROOT]
    run.stage("install slotwise", command, run.share(0.1))


def describe_machine(run):
    command = [sys.executable, "-c", DESCRIBE_MACHINE]
    described = subprocess.run(command, env=run.environment, stdout=subprocess.PIPE, cwd=WORK)
    if described.returncode:
        sys.exit(f"{sys.executable} cannot import torch")
    return json.loads(described.stdout)


def sanitize(run):
    if not shutil.which("compute-sanitizer", path=run.environment["PATH"]):
        return run.skip("compute-sanitizer", "it is not installed")
    memcheck = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    # With torch's caching, an access just past a tensor would still lie inside an allocation.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    stage = run.pytest("compute-sanitizer", [SANITIZED], run.share(0.12), memcheck, **variables)
    if "Device not supported" in run.log(stage["name"]).read_text(errors="replace"):
        run.stages.remove(stage)
        run.skip("compute-sanitizer", "it refuses this device")


def run_stages(run, paths):
    """The headline comes first, in case the machine is lost."""

    def chosen(file):
        return any(map((ROOT / file).is_relative_to, paths))

    build = [sys.executable, "-m", "bench.build_modules", *run.options]
    run.stage("build FlashInfer", build, run.share(0.35))
    if chosen(HEADLINE):
        run.pytest(HEADLINE, ["-s", HEADLINE], run.share(0.25))
    within = [path for path in paths if path.is_relative_to(ROOT / KERNELS)]
    if files := [KERNELS] if chosen(KERNELS) else within:
        saving = f"--benchmark-storage={run.results / 'kernels'}", "--benchmark-save=gpu-check"
        run.pytest(KERNELS, [*files, *saving], run.share(0.3))
    if chosen(AGAINST_STOCK):
        run.pytest("a random model against stock", [AGAINST_STOCK], run.share(0.12))
    if tests := [path for path in paths if path.is_relative_to(ROOT / "tests")]:
        workers = max(1, min(os.cpu_count() * 3 // 4, 12))
        options = [f"--numprocesses={workers}", "--dist=worksteal"]
        run.pytest("tests", [*options, *tests], run.share(0.25), OMP_NUM_THREADS="1")
    if chosen(SANITIZED):
        sanitize(run)
    # One process a file, so that a fault on the GPU spoils no other file's figures.
    files = list(filter(chosen, BENCHMARKS))
    for done, file in enumerate(files):
        # Most files leave some of their share, so each may take up to twice its own.
        run.pytest(file, ["-s", file], 2 * run.seconds_left / (len(files) - done + 1))


def check(paths, seconds, rehearse):
    results = WORK / "logs" if rehearse else ROOT / "bench" / "results"
    run = Run(seconds, results, rehearse)
    install_wheels(run)
    install_slotwise(run)
    machine = describe_machine(run)
    if not machine["hardware"] and not rehearse:
        sys.exit("torch sees no GPU. --rehearse runs on the emulator instead.")
    run_stages(run, paths)

    passed = all(stage["outcome"] in ("passed", "skipped") for stage in run.stages)
    summary = {"date": datetime.date.today().isoformat(), "machine": machine, "passed": passed}
    path = results / f"gpu-check.{slug('emulator' if rehearse else machine['hardware'])}.json"
    results.mkdir(exist_ok=True)
    path.write_text(json.dumps(summary | {"stages": run.stages}, indent=1) + "\n")
    print(f"{'passed' if passed else 'FAILED'}: see {path}, and the logs in {WORK / 'logs'}")
    return 0 if passed else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="*", type=Path, help="only these, under tests/ or bench/")
    parser.add_argument("--seconds", type=float, help=f"the limit for the whole run: {SECONDS}")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator; record nothing")
    parser.add_argument(
        "--fetch-wheels", metavar="PYTHON", help="fill .whl/ for a host's Python, such as 3.12"
    )
    options = parser.parse_args()
    if options.fetch_wheels:
        return fetch_wheels(options.fetch_wheels)
    folders = [ROOT / "tests", ROOT / "bench"]
    paths = [path.resolve() for path in options.paths] or folders
    for path in paths:
        if not path.exists() or not any(map(path.is_relative_to, folders)):
            parser.error(f"{path} is not a file or folder under tests/ or bench/")
    seconds = options.seconds or (REHEARSAL_SECONDS if options.rehearse else SECONDS)
    return check(paths, seconds, options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
