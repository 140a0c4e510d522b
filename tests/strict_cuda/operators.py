"""Takes every call to torch: it says where tensors are, and gives their work to a stream."""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from . import copies, syncs
from .graphs import one_call_at_a_time
from .memory import access, device_index, is_pinned, memory_of, tensors_in, unchecked
from .report import report
from .streams import current_stream, index_of, start_blas
from .work import Call, check_devices, enqueue, start

_PROPERTIES = {
    "device": lambda index: torch.device("cuda", index),
    "is_cuda": lambda index: True,
    "is_cpu": lambda index: False,
}
_NO_WORK = {
    "__hash__", "__len__", "__set__", "_parse_to", "data_ptr", "detach_", "dim", "element_size",
    "is_contiguous", "numel", "requires_grad_", "size", "squeeze_", "storage_offset", "stride",
    "t_", "transpose_", "unsqueeze_", "untyped_storage",
}  # fmt: skip
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift)__")
_USES_BLAS = {"__matmul__", "addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm"}
_TAKES_ONLY_A_SHAPE = re.compile(r"new_\w+|\w+_like")


class StrictMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _get(func, args[0])
        if name in _NO_WORK:
            return func(*args, **kwargs)
        if custom := OPDEFS.get(getattr(func, "_name", None)):
            with self:
                return custom._init_fn(*args, **kwargs)
        if func in _device_constructors() and kwargs.get("device") is None:
            # `with torch.device(...)` puts its mode below this one.
            for mode in _get_current_function_mode_stack():
                if isinstance(mode, DeviceContext):
                    kwargs["device"] = mode.device
        with one_call_at_a_time, unchecked():
            if special := _SPECIAL.get(func):
                return special(*args, **kwargs)
            return _run(name.partition(".")[0], Call(func, args, kwargs))


def _get(getter: Any, tensor: Tensor) -> Any:
    if answer := _PROPERTIES.get(getattr(getter.__self__, "__name__", None)):
        with unchecked():
            if (index := device_index(tensor)) is not None:
                return answer(index)
    return getter(tensor)


def _run(name: str, call: Call) -> Any:
    args, kwargs = call.args, call.kwargs
    inputs = tensors_in(args[:1] if name == "__deepcopy__" else (args, kwargs))
    is_in_place = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
    writes = tensors_in(args[:1] or inputs[:1]) if is_in_place else tensors_in(kwargs.get("out"))
    reads = [] if _TAKES_ONLY_A_SHAPE.fullmatch(name) else inputs
    index = next((each for each in map(device_index, inputs) if each is not None), None)
    if kwargs.get("device") is not None and (index := index_of(kwargs["device"])) is not None:
        kwargs["device"] = "cpu"
    generator = kwargs.get("generator")
    if generator and (generator.device.type == "cpu") != (index is None):
        raise report.fault(f"{name} got a generator of {generator.device} for another device")
    if index is None:
        return _run_on_host(name, call, reads, writes)
    if name in ("__getitem__", "__setitem__"):
        return _index(name, call, index, reads, writes)
    # A host tensor of no dimensions goes along as a number.
    operands = [tensor for tensor in reads if tensor.ndim or device_index(tensor) is not None]
    return _run_on_device(name, call, index, operands, writes)


def _run_on_host(name: str, call: Call, reads: list[Tensor], writes: list[Tensor]) -> Any:
    pins = call.kwargs.pop("pin_memory", False)
    result = call()
    if any(map(memory_of, reads)):
        is_view = isinstance(result, Tensor | tuple) and any(map(memory_of, tensors_in(result)))
        if writes or not (is_view or name.startswith(("is_", "_has_"))):
            access(f"the host's {name}", None, reads, writes)
    return copies.pin(result) if pins else result


def _run_on_device(
    name: str, call: Call, index: int, reads: list[Tensor], writes: list[Tensor]
) -> Any:
    stream, waits = current_stream(index), syncs.reads_back(name, call.args, call.kwargs)
    if name in _USES_BLAS:
        start_blas(index)
    if name == "histc":  # only CUDA's takes integers
        call = call._replace(function=_histc)
    scalars = syncs.ScalarReads()
    may_be_numbers = not waits and any(tensor.numel() == 1 for tensor in reads)
    with scalars if may_be_numbers else contextlib.nullcontext():
        result, made = start(stream, call, writes)
    waits |= scalars.found
    # A view or an allocation gives the device nothing to do.
    if waits or writes or (made and "empty" not in name) or name == "_assert_async":
        check_devices(name, index, reads + writes)
        if waits:
            report.count("read_backs")
            stream.synchronize(name)
        else:
            report.count("operators")
        enqueue(name, stream, call, result, reads, writes + made)
        if waits and not (writes or made):
            stream.drain()
    return result


def _histc(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return values.double().histc(*args, **kwargs).to(values.dtype)


def _index(name: str, call: Call, index: int, reads: list[Tensor], writes: list[Tensor]) -> Any:
    """Unlike other operators, indexing takes some of its operands from the host."""
    target, where, *value = call.args
    arrays = syncs.index_arrays(where)
    if device_index(target) is None:
        # The host's tensor takes a device's numbers and slices, and no array of indices.
        operands = tensors_in([arrays, value]) if arrays else []
        if any(device_index(tensor) is not None for tensor in operands):
            check_devices(name, index, [target])
        report.count("read_backs")
        access(name, current_stream(index), reads, [])
        current_stream(index).synchronize(name)
        return call()
    if arrays:
        check_devices(name, index, [tensor for tensor in tensors_in(value) if tensor.numel() > 1])
    if syncs.uploads(*call.args):
        report.count("uploads")
        current_stream(index).synchronize(f"an upload in {name}")
    reads = [tensor for tensor in reads[len(writes) :] if device_index(tensor) is not None]
    is_slice = writes and not arrays and not tensors_in(where)
    return _run_on_device(name, call, index, reads, [target[where]] if is_slice else writes)


def _from_data(factory: Any, copy: bool) -> Any:
    def make(data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
        pins = kwargs.pop("pin_memory", False)
        if isinstance(data, Tensor):
            return copies.to(data.detach() if copy else data, device=device, dtype=dtype, copy=copy)
        for index in {device_index(tensor) for tensor in tensors_in(data)} - {None}:
            current_stream(index).synchronize("a list of a device's tensors")
        is_cuda = device is not None and index_of(device) is not None
        made = factory(data, dtype=dtype, device="cpu" if is_cuda else device, **kwargs)
        return copies.to(made, device) if is_cuda else copies.pin(made) if pins else made

    return make


def _new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    device = device or (like.device if (index := device_index(like)) is None else index)
    return _SPECIAL[torch.tensor](data, dtype or like.dtype, device)


def _for_the_host(method: Any) -> Any:
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (index := device_index(tensor)) is not None:
            raise report.fault(f"{method.__name__} takes the host's tensors, not cuda:{index}")
        access(f"the host's {method.__name__}", None, [tensor], [])
        return method(tensor, *args, **kwargs)

    return call


def _pin_memory(tensor: Tensor) -> Tensor:
    return tensor if is_pinned(tensor) else copies.pin(tensor.clone())


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return copies.copy_(target, torch.as_tensor(source), non_blocking)


_SPECIAL = {
    Tensor.to: copies.to,
    Tensor.type_as: copies.to,
    Tensor.cpu: lambda tensor, **kwargs: copies.to(tensor, "cpu", **kwargs),
    Tensor.cuda: lambda tensor, device="cuda", **kwargs: copies.to(
        tensor, "cuda" if device is None else device, **kwargs
    ),
    Tensor.copy_: _copy,
    Tensor.get_device: lambda tensor: -1 if (index := device_index(tensor)) is None else index,
    Tensor.is_pinned: is_pinned,
    Tensor.pin_memory: _for_the_host(_pin_memory),
    Tensor.numpy: _for_the_host(Tensor.numpy),
    Tensor.__array__: _for_the_host(Tensor.__array__),
    Tensor.new_tensor: _new_tensor,
    torch.tensor: _from_data(torch.tensor, copy=True),
    torch.as_tensor: _from_data(torch.as_tensor, copy=False),
}
