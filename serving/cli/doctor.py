"""`slotwise doctor`: what is present, what is missing, and the command that mends it."""

import importlib
import inspect
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from packaging.requirements import Requirement

from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.transport.verbs import pyverbs_api
from slotwise.rdma.transport.verbs.devices import find_devices

_PIP = f"{shlex.quote(sys.executable)} -m pip install"
_LIBRARIES = {
    "torch": "torch",
    "triton": "triton",
    "transformers": "transformers",
    "flashinfer-python": "flashinfer",
}


class CheckResult(NamedTuple):
    """One line of the report."""

    name: str
    detail: str
    remedy: str | None = None  # It is None if all is well.
    required: bool = False

    def __str__(self) -> str:
        state = "ok" if self.remedy is None else "MISSING" if self.required else "absent"
        lines = self.detail.splitlines() + ([f"to mend: {self.remedy}"] if self.remedy else [])
        return f"{state:8}{self.name:19}" + f"\n{'':27}".join(lines)


def doctor(
    build: Annotated[
        bool, typer.Option("--build", help="Also build and run one kernel, which takes minutes.")
    ] = False,
) -> None:
    """Say what this machine has and lacks. Exits with 1 if it cannot generate text."""
    is_sound = True
    for result in _run_checks(build):
        print(result, flush=True)
        is_sound &= not (result.required and result.remedy)
    if not is_sound:
        raise typer.Exit(1)


def _run_checks(build: bool) -> Iterator[CheckResult]:
    libraries = [_library(name, module) for name, module in _LIBRARIES.items()]
    yield from libraries
    gpus = list(_gpus()) if libraries[0].remedy is None else []
    has_gpu = any(gpu.remedy is None for gpu in gpus)
    yield from gpus
    yield from toolchain(required=has_gpu)
    yield from _rdma()
    if build and has_gpu:
        yield build_and_run("cuda")
    elif build:
        yield CheckResult("kernel build", "needs a GPU", "use a host that has one", required=True)
    elif has_gpu:
        yield CheckResult("kernel build", "not tried: `slotwise doctor --build` tries one")


def _library(name: str, module: str) -> CheckResult:
    requirements = map(Requirement, metadata.requires("slotwise") or [])
    wanted = next(requirement for requirement in requirements if requirement.name == name)
    remedy = f"{_PIP} {shlex.quote(str(wanted))}"
    required = module != "flashinfer"  # A CPU needs no FlashInfer.
    try:
        version = metadata.version(name)
        with warnings.catch_warnings(record=True):  # FlashInfer's import is noisy.
            importlib.import_module(module)
    except Exception as error:  # A broken install can raise anything.
        return CheckResult(name, str(error).partition("\n")[0], remedy, required)
    if not wanted.specifier.contains(version, prereleases=True):
        detail = f"{version}, but slotwise needs {wanted.specifier}"
        return CheckResult(name, detail, remedy, required)
    return CheckResult(name, version)


def _gpus() -> Iterator[CheckResult]:
    import torch

    if not torch.cuda.is_available():
        detail = "generation runs on the CPU, with torch kernels and attention"
        remedy = "use a host on which nvidia-smi lists a card"
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            detail, remedy = f"this torch has no CUDA: {detail}", f"{_PIP} --force-reinstall torch"
        yield CheckResult("GPU", detail, remedy)
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        detail = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield CheckResult(f"cuda:{index}", detail)


def _rdma() -> Iterator[CheckResult]:
    try:
        verbs = pyverbs_api.load()
    except NoVerbs:
        packages = shlex.quote(sysconfig.get_path("purelib"))
        link = f"ln -s /usr/lib/python3/dist-packages/pyverbs {packages}"
        remedy = f"apt-get install python3-pyverbs ibverbs-providers && {link}"
        yield CheckResult("pyverbs", "weights stream over TCP only", remedy)
        return
    yield CheckResult("pyverbs", str(Path(inspect.getfile(verbs.Context)).parent))
    try:
        devices, reasons = find_devices()
    except NoVerbs:
        remedy = "rdma link add rxe0 type rxe netdev INTERFACE (Soft-RoCE), or fit an adapter"
        yield CheckResult("RDMA device", "weights stream over TCP only", remedy)
        return
    for device in devices:
        device.close()
    for device in devices:
        port = device.first_port
        yield CheckResult("RDMA device", f"{device.name}: {port.link_layer}, {port.gbps:g} Gb/s")
    for reason in reasons:
        remedy = "bring its port up, with an IP address for RoCE or a subnet manager for InfiniBand"
        yield CheckResult("RDMA device", reason, remedy)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield CheckResult("locked memory", "unlimited")
    else:
        detail = f"{limit / 2**20:.0f} MiB bounds the memory that can be registered"
        yield CheckResult("locked memory", detail, "ulimit -l unlimited")


def toolchain(required: bool) -> Iterator[CheckResult]:
    """Checks the compilers that FlashInfer and Triton call at first use."""
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    cxx = shutil.which(os.environ.get("CXX", "c++").partition(" ")[0])
    # Triton builds its launcher against this header, and looks for it in this way.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    headers = f"apt-get install python3.{sys.version_info.minor}-dev"
    yield _cuda_toolkit()._replace(required=required)
    for name, path, remedy in (
        ("ninja", ninja, f"{_PIP} ninja"),
        ("c++", cxx, "apt-get install g++, or set CXX"),
        ("Python.h", header if header.is_file() else None, headers),
    ):
        missing = CheckResult(name, "needed to build GPU kernels", remedy, required)
        yield CheckResult(name, str(path)) if path else missing


def build_and_run(device: str) -> CheckResult:
    """Runs one prompt through our Triton kernels and FlashInfer, and compares it with torch."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from slotwise.kvcache import PagedKvCache

    def failed(cause: str) -> CheckResult:
        return CheckResult("kernel build", cause, "see the message, and the lines above it", True)

    tokens, heads, head_dim = 20, 4, 64
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            states = torch.randn(3, tokens, heads, head_dim, dtype=torch.bfloat16, device=device)
            cache = PagedKvCache(1, heads, head_dim, num_pages=2, device=device, kernels="triton")
            cache.acquire(0)
            got = cache.step({0: tokens}).attend(0, *states).float().cpu()
        except Exception as error:  # Compilers and drivers fail in many ways.
            return failed(f"{type(error).__name__}: {error}")
    if "torch" in cache.attention_backends:
        causes = (str(each.message) for each in caught if each.category is UserWarning)
        return failed("\n".join(causes) or "attention ran in torch, and not in FlashInfer")
    q, k, v = states.float().cpu().transpose(1, 2)
    wanted = scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)
    if not torch.allclose(got, wanted, atol=0.05):
        return failed("FlashInfer's attention differs from torch's")
    return CheckResult("kernel build", f"{', '.join(cache.attention_backends)} agrees with torch")


def _cuda_toolkit() -> CheckResult:
    remedy = "install the CUDA toolkit of torch's version, and set CUDA_HOME to it"
    try:
        with warnings.catch_warnings(record=True):
            from flashinfer.jit.cpp_ext import get_cuda_path
        home = Path(get_cuda_path())
    except Exception as error:  # FlashInfer finds no toolkit, or it cannot be imported.
        return CheckResult("CUDA toolkit", str(error).partition("\n")[0], remedy)
    if (lacking := _lacking_in(home)) is None:
        return CheckResult("CUDA toolkit", str(home))
    # FlashInfer follows no link to nvcc, and sees through no wrapper.
    nvcc = shutil.which("nvcc")
    for candidate in (nvcc and _home_of(nvcc), Path("/usr/local/cuda")):
        if candidate and _lacking_in(candidate) is None:
            remedy = f"export CUDA_HOME={shlex.quote(str(candidate))}"
            break
    detail = f"FlashInfer looks in {home}, which has no {lacking}"
    return CheckResult("CUDA toolkit", detail, remedy)


def _lacking_in(home: Path) -> str | None:
    nvcc = os.environ.get("FLASHINFER_NVCC") or home / "bin/nvcc"
    if not shutil.which(nvcc):
        return "bin/nvcc"
    if not (home / "include/cuda_runtime.h").is_file():
        return "include/cuda_runtime.h"
    return None


def _home_of(nvcc: str) -> Path | None:
    """Asks the compiler, which knows where it lives even when a wrapper called it."""
    command = [os.path.realpath(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]
    try:
        steps = subprocess.run(command, capture_output=True, text=True, timeout=30).stderr
    except (OSError, subprocess.TimeoutExpired):
        return None
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    return Path(top[1]).resolve() if top else None
