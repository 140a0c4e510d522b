"""Fixtures for every suite. Nothing here loads torch: it takes a minute in the Soft-RoCE guest."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

# Triton reads TRITON_INTERPRET once, when it is first imported, and that is before options are
# parsed. xdist's workers learn of the option from the environment.
EMULATED = "SLOTWISE_TESTS_EMULATED" in os.environ or any(
    word.partition("=")[0] in ("--emulated", "--strict-cuda") for word in sys.argv
)
HAS_GPU = (
    not EMULATED
    and Path("/dev/nvidiactl").exists()
    and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
)

if EMULATED:
    os.environ |= {"SLOTWISE_TESTS_EMULATED": "1", "TRITON_INTERPRET": "0"}
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--emulated", action="store_true", help="run the GPU path on the emulator")
    parser.addoption("--emulator-seed", type=int, default=0, help="shuffles blocks and warps")
    parser.addoption(
        "--strict-cuda",
        choices=["cuda", "cuda:1"],
        help="run the tests that take `device` on this strict device, with the emulator's kernels",
    )
    parser.addoption("--counts", action="store_true", help="print each count beside its budget")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("counts"):
        terminalreporter.section("counted on the emulator: these are not times")
        reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
        for what, text in (row for report in reports for row in report.user_properties):
            terminalreporter.line(f"{what:<76}{text}")


def pytest_configure():
    if EMULATED:
        from ptx_emulator.flashinfer_jit import import_flashinfer

        import_flashinfer()  # before any test module can


def _is_strict(item):
    if HAS_GPU or item.get_closest_marker("cpu"):
        return False
    is_asked = item.config.getoption("strict_cuda") and "device" in item.fixturenames
    return bool(is_asked or "strict_cuda" in item.fixturenames or item.get_closest_marker("cuda"))


def _runs_here(item):
    if item.config.getoption("strict_cuda"):
        return _is_strict(item)
    if item.get_closest_marker("emulator"):
        return EMULATED
    if "flashinfer" in item.fixturenames:
        return EMULATED or HAS_GPU
    return not EMULATED or item.get_closest_marker("compiled") is not None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _runs_here(item)])
    items[:] = filter(_runs_here, items)
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("cpu") and HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs `device` to be the CPU"))
        if item.get_closest_marker("slow") and not (HAS_GPU or "slow" in config.option.markexpr):
            item.add_marker(pytest.mark.skip(reason="a long run: see `make stress`"))


@pytest.fixture
def device(request):
    if _is_strict(request.node):
        return request.config.getoption("strict_cuda") or "cuda"
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def strict_cuda(_compiled_triton):
    """Puts the test on the strict device, and gives that device's `Report`."""
    if HAS_GPU:
        pytest.skip("needs the strict device, which cannot share a process with a GPU")
    return _compiled_triton


@pytest.fixture
def budget(request):
    """`budget(what, count, at_most=...)` checks an exact count, which `--counts` also prints."""

    def check(what, count, *, at_least=None, at_most=None):
        limit = f"≥ {at_least:,}" if at_most is None else f"≤ {at_most:,}"
        request.node.user_properties.append((what, f"{round(count, 2):>10,}  {limit}"))
        assert count >= at_least if at_most is None else count <= at_most, what

    return check


@pytest.fixture(params=[pytest.param("triton", marks=pytest.mark.compiled), "torch"])
def kernels(request):
    return request.param


@pytest.fixture(autouse=True)
def _not_on_hopper():
    """Tests name the backends that they expect on any card. test_hopper.py has Hopper's own."""
    takes_fa3 = "slotwise.kvcache.attention.selector.takes_fa3"
    with mock.patch(takes_fa3, return_value=False) if HAS_GPU else contextlib.nullcontext():
        yield


def _on_the_strict_device(seed):
    from ptx_emulator import emulated_kernels
    from slotwise.kvcache.attention import functional
    from tests.strict_cuda import strict_device

    kernels = emulated_kernels(seed=seed, fair=True) if EMULATED else contextlib.nullcontext()
    with kernels, strict_device(flashinfer=EMULATED) as report:
        yield report
        functional._attention.cache_clear()  # it keeps backends for the device


@pytest.fixture(autouse=True)
def _compiled_triton(request, pytestconfig):
    """Under --emulated, Triton kernels run from their PTX, with blocks and warps shuffled."""
    if _is_strict(request.node):
        yield from _on_the_strict_device(pytestconfig.option.emulator_seed)
        return
    if not EMULATED:
        yield
        return
    from ptx_emulator import emulated_gpu

    with (
        emulated_gpu(seed=pytestconfig.option.emulator_seed, flashinfer=False),
        mock.patch("slotwise.kernels.launch.interpreting", return_value=True),
    ):
        yield


@pytest.fixture
def flashinfer(request, pytestconfig):
    """FlashInfer's own kernels and captured graphs, on a GPU or on the emulator."""
    from ptx_emulator import FALL_BACKS, emulated_slotwise
    from slotwise.kvcache.attention.backend import load_flashinfer

    # A fall-back only warns, and would otherwise be tested or timed in a backend's place.
    warnings.filterwarnings("error", FALL_BACKS)  # pytest restores the filters
    if not EMULATED or _is_strict(request.node):
        yield load_flashinfer()
        return
    # Warps take fair turns, which XQA needs as a benchmark's peer.
    with emulated_slotwise(seed=pytestconfig.option.emulator_seed, fair=True):
        yield load_flashinfer()
