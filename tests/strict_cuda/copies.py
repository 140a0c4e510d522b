"""Copies between the host and a device, and between two devices."""

from typing import Any

import torch
from torch import Tensor

from .memory import Upload, access, device_index, is_pinned, place
from .report import report
from .streams import captures, current_stream, index_of
from .work import Call, submit


def pin(tensor: Tensor) -> Tensor:
    """A graph would go on copying from a buffer that its capture had pinned and let go."""
    if capture := captures.get(current_stream()):
        raise capture.spoil("an allocation of pinned memory")
    return place(tensor, None)


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    to, origin = device_index(target), device_index(source)
    call = Call(Tensor.copy_, (target, source), {})
    if not target.numel():
        return call()
    if to is None and origin is None:
        access("the host's copy", None, [source], [target])
        return call()
    stream = current_stream(to if origin is None else origin)
    if to is not None and origin is not None:
        report.count("copies")
        # Between devices, torch makes each one's current stream wait for the other's.
        stream.wait_stream(current_stream(to))
        submit("a copy", stream, call, [source], [target])
        current_stream(to).wait_stream(stream)
        return target

    is_upload = origin is None
    what, on_host = ("an upload", source) if is_upload else ("a read-back", target)
    report.count("uploads" if is_upload else "read_backs")
    if not non_blocking:
        stream.synchronize(what)
    elif not is_pinned(on_host) and stream in captures:
        raise captures[stream].spoil(f"{what} with pageable memory")
    submit(what, stream, call, [source], [target])
    if not non_blocking or not (is_upload or is_pinned(target)):
        stream.drain()
    elif is_upload and is_pinned(source) and stream not in captures:
        Upload(what, source, stream)
    return target


def to(source: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    """`Tensor.to`, with any of its signatures."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if "device" in kwargs:
        args = kwargs.pop("device"), *args
    if args and isinstance(args[0], Tensor):
        index = device_index(args[0])
        args = args[0].device if index is None else index, args[0].dtype, *args[1:]
    if args and type(args[0]) is int:
        args = f"cuda:{args[0]}", *args[1:]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {
        "dtype": dtype or source.dtype,
        "memory_format": memory_format or torch.preserve_format,
    }
    origin = device_index(source)
    index = origin if device is None else index_of(device)
    if index is None and (origin is None or device.type != "cpu"):
        return source.to(device, copy=copy, **options)
    if index == origin and not copy and source.to(**options) is source:
        return source
    target = torch.empty_like(source, **options)
    if index is not None:
        place(target, index)
        if capture := captures.get(current_stream(index)):
            capture.graph.save([target], is_new=True)
    elif non_blocking:
        pin(target)
    return copy_(target, source, non_blocking)
