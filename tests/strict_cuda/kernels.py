"""Launches of Triton and FlashInfer. The emulator or Triton's interpreter computes them."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor
from triton.runtime.jit import KernelInterface

from slotwise.rdma import ExpertCache

from .graphs import one_call_at_a_time
from .memory import (
    Memory,
    Upload,
    access,
    device_index,
    is_pinned,
    memory_of,
    tensors_in,
    unchecked,
)
from .report import report
from .streams import current, current_stream, refuse_in_capture
from .work import Call, check_devices, submit

# For memory that kernels reach through a table, the parts that they may read just now.
_footprints: dict[Memory, list[Tensor]] = {}


def _launch(what: str, index: int, call: Call) -> Any:
    """A kernel is taken to write all that it is given."""
    tensors = [tensor for tensor in tensors_in(call[1:]) if tensor.numel()]
    check_devices(what, index, tensors)
    reads = [part for tensor in tensors for part in _footprints.get(memory_of(tensor), [])]
    writes = [tensor for tensor in tensors if memory_of(tensor) not in _footprints]
    report.count("launches")
    return submit(what, current_stream(index), call, reads, writes)


def checked_triton() -> contextlib.AbstractContextManager[Any]:
    with_grid = KernelInterface.__getitem__

    def checked(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            # Triton launches on the current device, wherever the tensors are.
            with one_call_at_a_time, unchecked():
                call = Call(with_grid(kernel, grid), args, kwargs)
                return _launch(kernel.fn.__name__, current.device, call)

        return launch

    return mock.patch.object(KernelInterface, "__getitem__", checked)


@contextlib.contextmanager
def checked_flashinfer() -> Iterator[None]:
    """Its C++ takes the device from the tensors."""
    from ptx_emulator.flashinfer_jit import _Module

    call_module, plans = _Module._call, []

    def checked(module: Any, name: str, args: tuple[Any, ...]) -> Any:
        call = Call(call_module, (module, name, args), {})
        with one_call_at_a_time, unchecked():
            if name == "plan":
                plans.append(name)
                return _plan(call)
            return _launch(f"FlashInfer's {name}", device_index(tensors_in(args)[0]) or 0, call)

    with mock.patch.object(_Module, "_call", checked):
        yield
    if plans:
        gc.collect()  # a backend that planned on the host awaits its upload when it dies


def _plan(call: Call) -> Any:
    """It reads arrays on the host, fills a pinned buffer, and queues a copy of that."""
    what, (scratch, workspace, staging, *arrays) = "FlashInfer's plan", tensors_in(call.args)
    stream = current_stream(device_index(scratch) or 0)
    check_devices(what, stream.device.index, [scratch, workspace])
    if not is_pinned(staging) or any(device_index(array) is not None for array in arrays):
        raise report.fault(f"{what} takes a pinned buffer, and arrays on the host")
    refuse_in_capture(what, stream)
    access(what, None, arrays, [])
    report.count("plans")
    report.count("uploads")
    result = submit(what, stream, call, [staging], [workspace])
    weakref.finalize(staging, Upload(what, staging, stream).source_freed)
    return result


def expert_footprints() -> contextlib.AbstractContextManager[Any]:
    """A MoE kernel is given all of the cache's slots, and reads only those of its wave."""
    visit = ExpertCache.visit

    def declared(cache: Any, layer: int, uses: Any, compute: Any, *args: Any, **kwargs: Any) -> Any:
        def compute_on(wave: dict[int, int]) -> None:
            parts = [cache.records[slot] for slot in wave.values()]
            with mock.patch.dict(_footprints, {memory_of(cache.records): parts}):
                compute(wave)

        return visit(cache, layer, uses, compute_on, *args, **kwargs)

    return mock.patch.object(ExpertCache, "visit", declared)
