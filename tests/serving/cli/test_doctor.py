import shutil
import sys
import warnings

import pytest
import torch

from slotwise.kvcache import Step
from slotwise.rdma.transport.verbs import pyverbs_api
from slotwise.serving.cli import doctor
from tests.conftest import HAS_GPU
from tests.rdma.fake_verbs import Adapter, Fabric, infiniband

pytestmark = pytest.mark.integration


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A made-up CUDA toolkit, and a PATH with no nvcc yet."""
    from flashinfer.jit import cpp_ext

    monkeypatch.setattr(cpp_ext, "get_cuda_path", cpp_ext.get_cuda_path.__wrapped__)  # no cache
    home = tmp_path / "cuda 13"
    script(home / "bin/nvcc", f"echo '#$ TOP={home}/bin/..' >&2")
    (home / "include").mkdir()
    (home / "include/cuda_runtime.h").touch()
    (tmp_path / "local/bin").mkdir(parents=True)
    (tmp_path / "local/bin/which").symlink_to(shutil.which("which"))  # FlashInfer calls it
    for name in "CUDA_HOME", "CUDA_PATH", "FLASHINFER_NVCC":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "local/bin"))
    return home


def result(name):
    return next(each for each in doctor.toolchain(required=True) if each.name == name)


def test_doctor_names_what_is_missing_and_how_to_mend_it(slotwise, monkeypatch):
    monkeypatch.setattr(doctor, "_LIBRARIES", {"torch": "torch", "triton": "triton"})
    run = slotwise("doctor")
    assert run.out.split()[:3] == ["ok", "torch", torch.__version__]
    monkeypatch.setitem(sys.modules, "triton", None)
    run = slotwise("doctor")
    assert "MISSING triton" in run.out
    assert "pip install 'triton>=3.6'" in run.out
    assert run.status == 1


def test_doctor_lists_the_devices_that_a_server_would_use(slotwise, monkeypatch):
    adapters = {"a": infiniband(2, active_speed=128), "b": infiniband(0, sm_lid=0), "c": Adapter()}
    fabric = Fabric(adapters)
    monkeypatch.setattr(pyverbs_api, "load", lambda: fabric)
    monkeypatch.setattr(doctor, "_LIBRARIES", {"torch": "torch"})
    lines = [" ".join(line.split()) for line in slotwise("doctor").out.splitlines()]
    assert [line for line in lines if "RDMA device" in line] == [
        "ok RDMA device c: RoCE, 100 Gb/s",
        "ok RDMA device a: InfiniBand, 400 Gb/s",
        "absent RDMA device b has no LID: on InfiniBand, a subnet manager must give it one",
    ]
    assert not fabric.contexts


@pytest.mark.parametrize("kind", ["link", "wrapper"])
def test_an_nvcc_that_misleads_flashinfer_is_found_out(kind, toolkit, tmp_path, monkeypatch):
    from flashinfer.jit.cpp_ext import get_cuda_path

    if kind == "link":
        (tmp_path / "local/bin/nvcc").symlink_to(toolkit / "bin/nvcc")
    else:
        script(tmp_path / "local/bin/nvcc", f'exec "{toolkit}/bin/nvcc" "$@"')
    found = result("CUDA toolkit")
    assert f"looks in {get_cuda_path()}, which has no include/" in found.detail
    assert found.remedy == f"export CUDA_HOME='{toolkit}'"
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    assert result("CUDA toolkit")[1:3] == (get_cuda_path(), None)


def test_a_wrong_cuda_home_is_not_saved_by_a_good_path(toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{toolkit}/bin:{tmp_path}/local/bin")
    assert result("CUDA toolkit").remedy is None
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "has no bin/nvcc" in result("CUDA toolkit").detail


def test_without_flashinfer_the_toolkit_is_not_found_and_doctor_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.jit.cpp_ext", None)
    assert "flashinfer" in result("CUDA toolkit").detail
    assert "CUDA_HOME" in result("CUDA toolkit").remedy


def test_pythons_header_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert result("Python.h").remedy.endswith("-dev")
    (tmp_path / "Python.h").touch()
    assert result("Python.h").remedy is None


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_build_with_no_gpu_fails(slotwise, monkeypatch):
    monkeypatch.setattr(doctor, "_LIBRARIES", {"torch": "torch"})
    run = slotwise("doctor", "--build")
    assert ("MISSING kernel build" in run.out, run.status) == (True, 1)


def test_a_build_runs_flashinfer(flashinfer, device):
    found = doctor.build_and_run(device)
    assert (found.detail, found.remedy) == ("flashinfer-prefill agrees with torch", None)


@pytest.mark.skipif(HAS_GPU, reason="relies on attention running in torch")
def test_a_build_that_falls_back_shows_the_whole_message(monkeypatch):
    attend, message = Step.attend, "Ninja build failed.\nfatal error: cuda_runtime.h"

    def attend_and_warn(*args):
        warnings.warn(message, stacklevel=1)
        return attend(*args)

    monkeypatch.setattr(Step, "attend", attend_and_warn)
    found = doctor.build_and_run("cpu")
    assert (found.detail, found.required) == (message, True)
