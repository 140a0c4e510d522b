"""The `report` fixture, which files each figure in bench/results/ with the machine that gave it."""

import functools
import os
import platform
from importlib import metadata
from pathlib import Path

import pytest

from bench.rehearsal import rehearsing
from bench.result_files import RESULTS, Invocation
from tests.conftest import (
    HAS_GPU,
    _compiled_triton,
    device,
    flashinfer,
    pytest_addoption,
    pytest_collection_modifyitems,
    pytest_configure,
)

__all__ = [
    "_compiled_triton",
    "device",
    "flashinfer",
    "pytest_addoption",
    "pytest_collection_modifyitems",
    "pytest_configure",
]

PACKAGES = ("torch", "triton", "flashinfer-python", "transformers")


@functools.cache
def hardware():
    if HAS_GPU:
        import torch

        return torch.cuda.get_device_name()
    import cpuinfo

    return f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores"


@pytest.fixture(scope="module")
def report(request, tmp_path_factory):
    """`report(figure)` records a figure, with the file's docstring as its method.

    A missed target is recorded, not raised.
    """
    if rehearsing():
        folder, machine = tmp_path_factory.mktemp("results"), "rehearsal"
    else:
        folder, machine = Path(os.environ.get("SLOTWISE_RESULTS", RESULTS)), hardware()
    versions = {"python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in PACKAGES}
    file = request.path.relative_to(request.config.rootpath)
    invocation = Invocation(folder, file, request.module.__doc__, machine, versions)

    def record(figure):
        invocation.add(figure)
        print(f"\nrehearsed: {figure.work}" if rehearsing() else f"\n{figure}")

    return record
