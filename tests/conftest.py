"""Fixtures for every suite. Nothing here loads torch: it takes a minute in the Soft-RoCE guest."""

import os
from pathlib import Path

import pytest

HAS_GPU = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

if not HAS_GPU:
    # Triton reads this once, when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and not (HAS_GPU or "slow" in config.option.markexpr):
            item.add_marker(pytest.mark.skip(reason="slow in the interpreter: run `make stress`"))


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(params=["triton", "torch"])
def kernels(request):
    return request.param
