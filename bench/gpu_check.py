"""Run the GPU tests, then the GPU benchmarks, in this Python, with no network, in 8 minutes.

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
CARRIED = ("flashinfer-python==0.7.0.post1", "apache-tvm-ffi==0.1.16", "msgspec==0.23.0")
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014")
GRACE_SECONDS = 8  # for an interrupted pytest to write what it has
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
PYTEST += ("--continue-on-collection-errors",)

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
    items[:] = [i for i in items if "device" in i.fixturenames or i.get_closest_marker("gpu")]


def fetch_wheels(python_version):
    shutil.rmtree(WHEELS, ignore_errors=True)  # two versions of one package would not install
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", f"--dest={WHEELS}"]
    command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    return subprocess.call([*command, *CARRIED])


def environment(results):
    site = WORK / "site"
    paths = site / "bin", Path(sys.executable).parent, os.environ["PATH"]
    python_paths = filter(None, (site, os.environ.get("PYTHONPATH")))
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
    toolkit = {"CUDA_HOME": str(TOOLKIT)} if (TOOLKIT / "bin" / "nvcc").exists() else {}
    return toolkit | dict(os.environ) | changes


class Run:
    def __init__(self, seconds, results):
        self.stages = []
        self.environment = environment(results)
        self._deadline = time.monotonic() + seconds - GRACE_SECONDS

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def stage(self, name, command, seconds, **variables):
        """Run `command` for at most `seconds`, with its output in a log, and note how it ended."""
        start, seconds = time.monotonic(), min(seconds, self.seconds_left)
        log = WORK / f"{slug(name)}.log"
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

    def pytest(self, name, arguments, seconds, **variables):
        junit = WORK / f"{slug(name)}.xml"
        stage = self.stage(name, [*PYTEST, f"--junitxml={junit}", *arguments], seconds, **variables)
        if junit.exists():
            stage |= summarise(junit)
            if stage["outcome"] == "passed" and not stage["passed"]:
                stage["outcome"] = "all skipped"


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


def run_benchmarks(run, paths, rehearse):
    """One process a file, so that a fault on the GPU spoils no other file's figures."""
    selection = ["-k", "rehearsal"] if rehearse else ["-m", "gpu and not hub and not verbs"]
    run.stage("list benchmarks", [*PYTEST, "--collect-only", *selection, *paths], 60)
    listed = (WORK / "list-benchmarks.log").read_text()
    files = sorted(set(re.findall(r"^(\S+\.py)::", listed, re.MULTILINE)))
    for done, file in enumerate(files):
        # Most files leave some of their share, so each may take up to twice its own.
        share = 2 * run.seconds_left / (len(files) - done + 1)
        run.pytest(file, [*selection, "-s", file], share)


def check(paths, seconds, rehearse):
    shutil.rmtree(WORK, ignore_errors=True)
    shutil.rmtree(ROOT / "build" / "lib", ignore_errors=True)  # setuptools would ship stale files
    WORK.mkdir(parents=True)
    results = WORK / "results" if rehearse else ROOT / "bench" / "results"
    run = Run(seconds, results)

    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    install += ["--no-build-isolation", f"--target={WORK / 'site'}", *WHEELS.glob("*.whl"), ROOT]
    run.stage("install", install, seconds / 6)
    describe = [sys.executable, "-c", DESCRIBE_MACHINE]
    described = subprocess.run(describe, env=run.environment, stdout=subprocess.PIPE, cwd=WORK)
    if described.returncode:
        sys.exit(f"{sys.executable} cannot import torch")
    machine = json.loads(described.stdout)
    if not machine["hardware"] and not rehearse:
        sys.exit("torch sees no GPU. --rehearse runs what can run without one.")

    if machine["hardware"]:
        build = [sys.executable, "-m", "bench.kvcache.build_modules"]
        run.stage("build FlashInfer", build, seconds * 0.36)
    if tests := [path for path in paths if path.is_relative_to(ROOT / "tests")]:
        workers = f"--numprocesses={min(os.cpu_count() * 3 // 4, 12)}"
        selection = ["-p", "bench.gpu_check", "-m", "not hub and not verbs", "--dist=worksteal"]
        run.pytest("tests", [*selection, workers, *tests], seconds * 0.32, OMP_NUM_THREADS="1")
    if benchmarks := [path for path in paths if path.is_relative_to(ROOT / "bench")]:
        run_benchmarks(run, benchmarks, rehearse)

    passed = all(stage["outcome"] == "passed" for stage in run.stages)
    summary = {"date": datetime.date.today().isoformat(), "machine": machine, "passed": passed}
    path = results / f"gpu-check.{slug(machine['hardware'] or 'no GPU')}.json"
    results.mkdir(exist_ok=True)
    path.write_text(json.dumps(summary | {"stages": run.stages}, indent=1) + "\n")
    print(f"{'passed' if passed else 'FAILED'}: see {path}, and the logs in {WORK}")
    return 0 if passed else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="*", type=Path, help="only these, under tests/ or bench/")
    parser.add_argument("--seconds", type=float, default=470, help="the limit for the whole run")
    parser.add_argument("--rehearse", action="store_true", help="need no GPU, and record no figure")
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
    return check(paths, options.seconds, options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
