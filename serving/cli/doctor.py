"""`slotwise doctor`: what is present, what is missing, and the command that mends it."""

import importlib
import os
import resource
import shlex
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import typer
from packaging.requirements import Requirement

_PIP = f"{shlex.quote(sys.executable)} -m pip install"
_LIBRARIES = {
    "torch": "torch",
    "triton": "triton",
    "transformers": "transformers",
    "flashinfer-python": "flashinfer",
}


class Finding(NamedTuple):
    name: str
    detail: str
    remedy: str | None = None  # None if all is well
    required: bool = False


def doctor() -> None:
    """Say what this machine has and lacks. Exits with 1 if it cannot generate text."""
    findings = [_library(name, module) for name, module in _LIBRARIES.items()]
    if findings[0].remedy is None:
        findings += _gpu()
    findings += _rdma()
    for name, detail, remedy, required in findings:
        state = "ok" if remedy is None else "MISSING" if required else "absent"
        print(f"{state:8}{name:19}{detail}")
        if remedy is not None:
            print(f"{'':27}to mend: {remedy}")
    if any(finding.required and finding.remedy for finding in findings):
        raise typer.Exit(1)


def _library(name: str, module: str) -> Finding:
    requirements = map(Requirement, metadata.requires("slotwise") or [])
    wanted = next(requirement for requirement in requirements if requirement.name == name)
    remedy = f"{_PIP} {shlex.quote(str(wanted))}"
    required = module != "flashinfer"  # a CPU does without
    try:
        version = metadata.version(name)
        with warnings.catch_warnings(record=True):  # FlashInfer's import is noisy
            importlib.import_module(module)
    except Exception as error:  # a broken install can raise anything
        return Finding(name, str(error).partition("\n")[0], remedy, required)
    if not wanted.specifier.contains(version, prereleases=True):
        return Finding(name, f"{version}, but slotwise needs {wanted.specifier}", remedy, required)
    return Finding(name, version)


def _gpu() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        without = "generation runs on the CPU, with torch kernels and attention"
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            remedy = f"{_PIP} --force-reinstall torch"
            yield Finding("GPU", f"this torch has no CUDA: {without}", remedy)
        else:
            yield Finding("GPU", without, "use a host on which nvidia-smi lists a card")
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        detail = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield Finding(f"cuda:{index}", detail)
    # FlashInfer compiles its kernels at first use, and Triton its launcher.
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    nvcc = shutil.which(f"{toolkit}/bin/nvcc") or shutil.which("nvcc")
    cuda = str(torch.version.cuda).replace(".", "-")
    yield _tool("nvcc", nvcc, f"apt-get install cuda-toolkit-{cuda}, or set CUDA_HOME")
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    yield _tool("ninja", ninja, f"{_PIP} ninja")
    yield _tool("g++", shutil.which("g++"), "apt-get install g++")


def _tool(name: str, path: str | None, remedy: str) -> Finding:
    if path:
        return Finding(name, path)
    return Finding(name, "needed to build GPU kernels", remedy, required=True)


def _rdma() -> Iterator[Finding]:
    try:
        pyverbs = importlib.import_module("pyverbs.device")
    except ImportError:
        packages = shlex.quote(sysconfig.get_path("purelib"))
        link = f"ln -s /usr/lib/python3/dist-packages/pyverbs {packages}"
        remedy = f"apt-get install python3-pyverbs ibverbs-providers && {link}"
        yield Finding("pyverbs", "weights stream over TCP only", remedy)
    else:
        yield Finding("pyverbs", str(Path(str(pyverbs.__file__)).parent))
    devices = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    if not devices:
        remedy = "rdma link add rxe0 type rxe netdev INTERFACE (Soft-RoCE), or fit an adapter"
        yield Finding("RDMA device", "weights stream over TCP only", remedy)
        return
    yield Finding("RDMA device", ", ".join(devices))
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield Finding("locked memory", "unlimited")
    else:
        detail = f"{limit / 2**20:.0f} MiB bounds the memory that can be registered"
        yield Finding("locked memory", detail, "ulimit -l unlimited")
