"""The `report` fixture, which files each figure in bench/results/ with the machine that gave it."""

import datetime
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import cpuinfo
import pytest

from tests.conftest import HAS_GPU, device, pytest_collection_modifyitems

__all__ = ["device", "pytest_collection_modifyitems"]

RESULTS = Path(os.environ.get("SLOTWISE_RESULTS", Path(__file__).parent / "results"))
PACKAGES = ("torch", "triton", "flashinfer-python", "transformers")


def describe_machine():
    if HAS_GPU:
        import torch

        hardware = torch.cuda.get_device_name()
    else:
        hardware = f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores"
    versions = {name: metadata.version(name) for name in PACKAGES}
    return {"hardware": hardware, "python": platform.python_version(), **versions}


@pytest.fixture(scope="module")
def report(request):
    """Record `report(work, value, unit, peer=, at_least=, at_most=, **details)`.

    `work` names the figure and `peer` what it is a ratio to. A missed target is recorded, not
    raised. Each benchmark file has one result file a machine, in which a new figure replaces the
    one of the same work and peer. The file's docstring is kept as the method.
    """
    figures = {}

    def record(work, value, unit, *, peer="", at_least=None, at_most=None, **details):
        target = {"at_least": at_least, "at_most": at_most}
        figure = {"work": work, "peer": peer, "value": float(value), "unit": unit}
        figures[work, peer] = figure | target | {"details": details}
        print(f"\n{work}: {value:.4g} {unit} {peer}")

    yield record
    if not figures:
        return
    machine = describe_machine()
    suite = f"{request.path.parent.name}-{request.path.stem.removeprefix('test_')}"
    hardware = re.sub(r"\W+", "-", machine["hardware"]).lower()
    path = RESULTS / f"{suite}.{hardware}.json"
    earlier = json.loads(path.read_text())["figures"] if path.exists() else []
    merged = {(figure["work"], figure["peer"]): figure for figure in earlier} | figures
    result = {
        "file": request.path.relative_to(request.config.rootpath).as_posix(),
        "method": request.module.__doc__,
        "date": datetime.date.today().isoformat(),
        "machine": machine,
        "figures": list(merged.values()),
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1) + "\n")
