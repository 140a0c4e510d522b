"""Puts the strict device in the place of `torch.cuda`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # it subclasses what is replaced here, so it must be imported first

from ptx_emulator.card import H100

from . import graphs, kernels, memory, streams
from .operators import StrictMode
from .report import Report, report
from .streams import cuda_index

_FREE_BYTES = 1 << 28  # a pool that is sized from this takes real memory
_CpuGenerator = torch.Generator


class _CudaGenerator(_CpuGenerator):
    device = torch.device("cuda")


class _AnyGenerator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _CpuGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return _CpuGenerator(device) if streams.index_of(device) is None else _CudaGenerator()


def _is_available() -> bool:
    """Other libraries would go on to call the driver, and would remember the answer."""
    return sys._getframe(1).f_globals["__name__"].startswith(("slotwise", "tests", "bench"))


def _does_nothing(*_: object) -> None:
    pass


def _reset_peak(device: Any = None) -> None:
    memory.peak[cuda_index(device)] = memory.allocated[cuda_index(device)]


_TORCH_CUDA = {
    "CUDAGraph": graphs.CUDAGraph,
    "Event": streams.Event,
    "Stream": streams.Stream,
    "_sleep": _does_nothing,
    "current_blas_handle": lambda: streams.start_blas(streams.current.device),
    "current_device": lambda: streams.current.device,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "device": streams.DeviceContext,
    "device_count": lambda: streams.DEVICE_COUNT,
    "device_of": lambda tensor: streams.DeviceContext(tensor.get_device()),
    "empty_cache": _does_nothing,
    "get_device_capability": lambda device=None: (H100.major, H100.minor),
    "get_device_name": lambda device=None: H100.name,
    "get_device_properties": lambda device=None: H100,
    "get_sync_debug_mode": streams.get_sync_debug_mode,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_available": _is_available,
    "is_current_stream_capturing": lambda: streams.current_stream() in streams.captures,
    "max_memory_allocated": lambda device=None: memory.peak[cuda_index(device)],
    "mem_get_info": lambda device=None: (_FREE_BYTES, H100.total_memory),
    "memory_allocated": lambda device=None: memory.allocated[cuda_index(device)],
    "memory_reserved": lambda device=None: memory.allocated[cuda_index(device)],
    "reset_peak_memory_stats": _reset_peak,
    "set_device": streams.set_device,
    "set_stream": streams.set_stream,
    "set_sync_debug_mode": streams.set_sync_debug_mode,
    "stream": streams.StreamContext,
    "synchronize": streams.synchronize,
}
_TORCH_C = {
    "_cuda_endAllocateToPool": graphs.end_allocating,
    "_cuda_releasePool": _does_nothing,
    "_host_emptyCache": _does_nothing,
}


def _in_new_threads() -> contextlib.AbstractContextManager[Any]:
    """A mode holds only in the thread that enters it."""
    bootstrap = threading.Thread._bootstrap_inner

    def in_mode(thread: threading.Thread) -> None:
        with StrictMode():
            bootstrap(thread)

    return mock.patch.object(threading.Thread, "_bootstrap_inner", in_mode)


@contextlib.contextmanager
def strict_device(flashinfer: bool = False) -> Iterator[Report]:
    """Inside, there are two CUDA devices. At the end, any fault that was not expected is raised.

    With `flashinfer`, it belongs inside the emulator's `emulated_kernels`.
    """
    report.clear()
    memory.reset_statistics()
    with (
        mock.patch.multiple(torch.cuda, **_TORCH_CUDA),
        mock.patch.multiple(torch._C, create=True, **_TORCH_C),
        mock.patch.object(torch.cuda.graph, "default_capture_stream", None),
        mock.patch.object(torch.Tensor, "record_stream", _does_nothing),
        mock.patch.object(torch, "Generator", _AnyGenerator("Generator", (), {})),
        torch.compiler.set_stance("force_eager"),
        _in_new_threads(),
        StrictMode(),
        kernels.checked_triton(),
        kernels.expert_footprints(),
        kernels.checked_flashinfer() if flashinfer else contextlib.nullcontext(),
    ):
        try:
            yield report
        finally:
            streams.reset()
    if report.faults:
        raise report.faults[0]
