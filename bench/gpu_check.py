"""Run a part of the GPU's benchmarks and tests in this Python, offline, in under 10 minutes.

Every stage is a process of its own, and a failure stops none of the later ones. Each may take all
the time that is left, so they come in order of worth, and `--resume` goes on with the rest.
This file imports only the standard library, since it runs before anything is installed.
"""

import argparse
import contextlib
import datetime
import hashlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.gpu_tests import summarise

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
PYTEST += ("--continue-on-collection-errors", "-p", "bench.gpu_tests")
MARKS = "not hub and not verbs and not rare"
PIP = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile")
SECONDS, REHEARSAL_SECONDS = 560, 7200

HEADLINE = "bench/serving/test_decode.py"
AGAINST_STOCK = "tests/serving/test_flashinfer.py"
SANITIZED = "tests/bench/test_eager_steps.py"
KERNELS, SAMPLING = "bench/kernels", "bench/kernels/test_sampling.py"
BENCHMARKS = (
    "bench/serving/test_speculative_decode.py",
    "bench/serving/test_single_decode.py",
    "bench/moe/test_gpu.py",
)
DEFAULT = HEADLINE, AGAINST_STOCK, KERNELS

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
    def __init__(self, seconds, results, rehearse=False, name="gpu-check"):
        self.stages, self.results, self.name = [], results, name
        self.logs = WORK / "logs" / name
        self.logs.mkdir(parents=True, exist_ok=True)
        self.environment = environment(results, rehearse)
        self._seconds, self._rehearse, self._built = seconds, rehearse, set()
        self._deadline = time.monotonic() + seconds - GRACE_SECONDS

    def log(self, name):
        return self.logs / f"{slug(name)}.log"

    def skip(self, name, reason):
        print(f"== {name}\n   skipped: {reason}", flush=True)
        self.stages.append({"name": name, "outcome": "skipped", "reason": reason})

    def stage(self, name, command, seconds=math.inf, **variables):
        """Run `command` for at most `seconds`, with its output in a log, and note how it ended."""
        start = time.monotonic()
        seconds, log = min(seconds, self._deadline - start), self.log(name)
        log.write_text("")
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

    def build(self, *modules):
        """Several at once, where FlashInfer would build each at its first use."""
        modules = ("--emulated",) if self._rehearse else modules
        if new := [name for name in modules if name not in self._built]:
            self._built.update(new)
            self.stage(
                f"build {' '.join(new)}", [sys.executable, "-m", "bench.build_modules", *new]
            )

    def pytest(self, name, paths, options=(), under=(), slow=False, **variables):
        """The stage's `left` lists those of its files that there was no time to finish."""
        progress = self.log(name).with_suffix(".jsonl")
        progress.write_text("")
        command = [*under, *PYTEST, f"--progress={progress}", *["--emulated"] * self._rehearse]
        command += ["-m", f"{MARKS} and {'slow' if slow else 'not slow'}"]
        if not slow:  # A hang must not pass for a lack of time. No signal ends a wait for the GPU.
            command += [f"--timeout={self._seconds / 2}", "--timeout-method=thread"]
        stage = self.stage(name, [*command, *options, *paths], **variables)
        stage |= summarise(progress, until=self._deadline)
        if stage["outcome"] not in ("timed out", "not run"):
            stage["left"] = []
        elif not (stage["left"] or stage["passed"] or stage["failures"]):  # none was collected
            stage["left"] = list(paths)
        if stage["failures"]:
            stage["outcome"] = "failed"
        elif stage["outcome"] == "passed" and not stage["passed"]:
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
        if wheels and run.stage("install wheels", command)["outcome"] == "passed":
            stamp.write_text(wanted)


def install_slotwise(run):
    for stale in (WORK / "site", ROOT / "build" / "lib"):  # setuptools would ship the second
        shutil.rmtree(stale, ignore_errors=True)
    command = [*PIP, "--no-build-isolation", f"--target={WORK / 'site'}", ROOT]
    run.stage("install slotwise", command)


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
    stage = run.pytest("compute-sanitizer", [SANITIZED], under=memcheck, **variables)
    if "Device not supported" in run.log(stage["name"]).read_text(errors="replace"):
        run.stages.remove(stage)
        run.skip("compute-sanitizer", "it refuses this device")


def run_stages(run, paths, slow):
    """`paths` are relative to the root. Each stage builds only what it loads."""

    def chosen(file):
        return any(map(Path(file).is_relative_to, paths))

    if chosen(HEADLINE):
        run.build("head-64", "xqa-64")
        run.pytest(HEADLINE, [HEADLINE], ["-s"])
    if AGAINST_STOCK in paths and not slow:
        run.build("head-64", "window", "fp8", "latent")
        run.pytest("a random model against stock", [AGAINST_STOCK])
        paths = [path for path in paths if path != AGAINST_STOCK]
    saving = f"--benchmark-storage={run.results / 'kernels'}", f"--benchmark-save={run.name}"
    kernels = (f"{KERNELS}/{file.name}" for file in (ROOT / KERNELS).glob("test_*.py"))
    if files := sorted(file for file in kernels if chosen(file) and file != SAMPLING):
        run.build("head-128", "xqa-128", "latent", "page", "cascade")
        run.pytest(KERNELS, files, saving)
    if chosen(SAMPLING):
        run.build("sampling")
        run.pytest(SAMPLING, [SAMPLING], saving)
    # One process a file, so that a fault on the GPU spoils no other file's figures.
    for file in filter(chosen, BENCHMARKS):
        run.build("head-64")
        run.pytest(file, [file], ["-s"])
    if tests := [path for path in paths if Path(path).is_relative_to("tests")]:
        if not all(Path(path).is_relative_to("tests/kernels") for path in tests):
            run.build("head-128", "head-64", "window", "fp8", "soft-cap", "latent", "page")
        workers = max(1, min(os.cpu_count() * 3 // 4, 12))
        options = [f"--numprocesses={workers}", "--dist=worksteal"]
        run.pytest("tests", tests, options, slow=slow, OMP_NUM_THREADS="1")
    if chosen(SANITIZED) and not slow:
        sanitize(run)


def verdict(stages):
    """Running out of time is no failure, unless it left no test passed."""
    failed = any(stage["outcome"] in ("failed", "all skipped") for stage in stages)
    return not failed and any(stage.get("passed") for stage in stages)


def without_host_paths(text):
    """A summary is committed, and quotes logs."""
    for folder, name in (ROOT, "."), (sys.prefix, "<python>"), (Path.home(), "~"):
        text = text.replace(f"{folder}/", f"{name}/")
    return text


def check(paths, part, options):
    results = WORK / "rehearsal" if options.rehearse else ROOT / "bench" / "results"
    seconds = options.seconds or (REHEARSAL_SECONDS if options.rehearse else SECONDS)
    run = Run(seconds, results, options.rehearse, f"gpu-check{part}")
    if Path(sys.prefix) != ROOT / ".venv":  # the wheels may be for another host's Python
        install_wheels(run)
    install_slotwise(run)
    machine = describe_machine(run)
    if not machine["hardware"] and not options.rehearse:
        sys.exit("torch sees no GPU. --rehearse runs on the emulator instead.")
    card = slug("emulator" if options.rehearse else machine["hardware"])
    file, earlier = results / f"gpu-check{part}.{card}.json", []
    if options.resume:
        if not file.exists():
            sys.exit(f"there is no run to resume: {file} is missing")
        summary = json.loads(file.read_text())
        paths, earlier = summary["left"], summary["stages"]
    run_stages(run, paths, options.slow)

    passed = verdict(earlier + run.stages) and (verdict(run.stages) or not paths)
    left = list(dict.fromkeys(path for stage in run.stages for path in stage.get("left", ())))
    summary = {"date": datetime.date.today().isoformat(), "machine": machine, "passed": passed}
    summary |= {"left": left, "stages": earlier + run.stages}
    results.mkdir(exist_ok=True)
    file.write_text(without_host_paths(json.dumps(summary, indent=1)) + "\n")
    if left:
        print(f"UNFINISHED: the same command with --resume goes on with {' '.join(left)}")
    outcome = "FAILED" if not passed else "passed so far" if left else "passed"
    print(f"{outcome}: see {file}, and the logs in {run.logs}")
    return 0 if passed else 1


def part_name(words, slow):
    """What tells this command's summary and logs from those of any other."""
    text = " ".join([*sorted(words), *["slow"] * slow])
    if not re.fullmatch(r"[a-z ]*", text):
        text = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"-{slug(text)}" if text else ""


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "paths",
        nargs="*",
        help="paths under tests/ or bench/, or `benchmarks` for those that the default leaves out. "
        f"The default is {' '.join(DEFAULT)}",
    )
    parser.add_argument("--slow", action="store_true", help="run the tests marked slow instead")
    parser.add_argument("--resume", action="store_true", help="run what this command last left")
    parser.add_argument("--seconds", type=float, help=f"the limit for the whole run: {SECONDS}")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator; record nothing")
    parser.add_argument(
        "--fetch-wheels", metavar="PYTHON", help="fill .whl/ for a host's Python, such as 3.12"
    )
    options = parser.parse_args(arguments)
    if options.fetch_wheels:
        return fetch_wheels(options.fetch_wheels)
    words, paths = [], []
    for word in options.paths or ["tests"] * options.slow:
        path = Path(word).resolve()
        if word == "benchmarks":
            paths += BENCHMARKS
        elif path.exists() and any(path.is_relative_to(ROOT / top) for top in ("tests", "bench")):
            paths.append(word := path.relative_to(ROOT).as_posix())
        else:
            parser.error(f"{path} is not a file or folder under tests/ or bench/")
        words.append(word)
    return check(paths or DEFAULT, part_name(words, options.slow), options)


if __name__ == "__main__":
    sys.exit(main())
