"""`slotwise doctor`: what is present, what is missing, and the command that mends it."""

import importlib
import inspect
import resource
import shlex
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from packaging.requirements import Requirement

from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.transport.verbs import pyverbs_api
from slotwise.rdma.transport.verbs.devices import find_devices
from slotwise.serving.cli.finding import PIP, Finding
from slotwise.serving.cli.toolchain import build_and_run, toolchain

_LIBRARIES = {
    "torch": "torch",
    "triton": "triton",
    "transformers": "transformers",
    "flashinfer-python": "flashinfer",
}


def doctor(
    build: Annotated[
        bool, typer.Option("--build", help="Also build and run one kernel, which takes minutes.")
    ] = False,
) -> None:
    """Say what this machine has and lacks. Exits with 1 if it cannot generate text."""
    is_sound = True
    for finding in _findings(build):
        print(finding, flush=True)
        is_sound &= not (finding.required and finding.remedy)
    if not is_sound:
        raise typer.Exit(1)


def _findings(build: bool) -> Iterator[Finding]:
    libraries = [_library(name, module) for name, module in _LIBRARIES.items()]
    yield from libraries
    has_gpu = False
    if libraries[0].remedy is None:
        gpus = list(_gpu())
        has_gpu = gpus[0].remedy is None
        yield from gpus
    yield from toolchain(required=has_gpu)
    yield from _rdma()
    if build and has_gpu:
        yield build_and_run("cuda")
    elif build:
        yield Finding("kernel build", "needs a GPU", "use a host that has one", required=True)
    elif has_gpu:
        yield Finding("kernel build", "not tried: `slotwise doctor --build` builds and runs one")


def _library(name: str, module: str) -> Finding:
    requirements = map(Requirement, metadata.requires("slotwise") or [])
    wanted = next(requirement for requirement in requirements if requirement.name == name)
    remedy = f"{PIP} {shlex.quote(str(wanted))}"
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
            remedy = f"{PIP} --force-reinstall torch"
            yield Finding("GPU", f"this torch has no CUDA: {without}", remedy)
        else:
            yield Finding("GPU", without, "use a host on which nvidia-smi lists a card")
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        detail = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield Finding(f"cuda:{index}", detail)


def _rdma() -> Iterator[Finding]:
    try:
        verbs = pyverbs_api.load()
    except NoVerbs:
        packages = shlex.quote(sysconfig.get_path("purelib"))
        link = f"ln -s /usr/lib/python3/dist-packages/pyverbs {packages}"
        remedy = f"apt-get install python3-pyverbs ibverbs-providers && {link}"
        yield Finding("pyverbs", "weights stream over TCP only", remedy)
        return
    yield Finding("pyverbs", str(Path(inspect.getfile(verbs.Context)).parent))
    try:
        devices, reasons = find_devices()
    except NoVerbs:
        remedy = "rdma link add rxe0 type rxe netdev INTERFACE (Soft-RoCE), or fit an adapter"
        yield Finding("RDMA device", "weights stream over TCP only", remedy)
        return
    for device in devices:
        device.close()
    for device in devices:
        port = device.first_port
        yield Finding("RDMA device", f"{device.name}: {port.link_layer}, {port.gbps:g} Gb/s")
    for reason in reasons:
        remedy = "bring its port up, with an IP address for RoCE or a subnet manager for InfiniBand"
        yield Finding("RDMA device", reason, remedy)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield Finding("locked memory", "unlimited")
    else:
        detail = f"{limit / 2**20:.0f} MiB bounds the memory that can be registered"
        yield Finding("locked memory", detail, "ulimit -l unlimited")
