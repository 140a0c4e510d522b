"""Devices, streams and events. Work runs at once, and vector clocks say what a GPU would order."""

import itertools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch

from .report import Fault, report

DEVICE_COUNT = 2
_POOL_SIZE = 32
_NOT_CALLERS = "torch.", f"{__package__}.copies", f"{__package__}.operators"
_DEBUG_MODES = "default", "warn", "error"

Clock = dict["Stream", int]  # how much of each stream's work comes before some moment


def index_of(device: Any) -> int | None:
    """None for a device that is not CUDA."""
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return None
        device = current.device if device.index is None else device.index
    if device >= DEVICE_COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def cuda_index(device: Any = None) -> int:
    index = current.device if device is None else index_of(device)
    if index is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


class Capture:
    """A stream's capture, while it is under way."""

    def __init__(self, stream: "Stream", error_mode: str, graph: Any) -> None:
        self.stream, self.error_mode, self.graph = stream, error_mode, graph
        self.thread = threading.current_thread()
        self.is_spoilt = False

    def spoil(self, what: str) -> Fault:
        if not self.is_spoilt:
            report.spoilt_captures.append(what)
        self.is_spoilt = True
        return report.fault(f"CUDA error: operation not permitted when stream is capturing: {what}")

    def check(self) -> None:
        if self.is_spoilt:
            raise Fault("CUDA error: operation failed due to a previous error during capture")


captures: dict["Stream", Capture] = {}


def refuse_in_capture(what: str, stream: "Stream | None" = None) -> None:
    """For a call that this thread must not make during a capture, and no thread on its stream."""
    for capture in list(captures.values()):
        is_own = capture.thread is threading.current_thread() and capture.error_mode != "relaxed"
        if is_own or capture.error_mode == "global" or capture.stream is stream:
            raise capture.spoil(what)


def start_blas(index: int) -> None:
    if index not in report.blas_handles:
        refuse_in_capture("cublasCreate")
        report.blas_handles.add(index)


class Stream:
    device: torch.device
    cuda_stream: int
    clock: Clock
    done: int  # how much of its work the host has waited for
    callbacks: list[tuple[int, Callable[[], None]]]  # each is called once so much is done

    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        """As in torch, streams come in turn from a pool, so two owners may get the same one."""
        return next(_pools[cuda_index(device), priority < 0])

    @classmethod
    def create(cls, index: int) -> Self:
        stream = object.__new__(cls)
        stream.device, stream.cuda_stream = torch.device("cuda", index), len(_streams)
        stream.clock, stream.done, stream.callbacks = {stream: 0}, 0, []
        _streams.append(stream)
        return stream

    def advance(self) -> int:
        self.clock[self] += 1
        return self.clock[self]

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        capture = captures.get(self)
        if event.clock and event.capture is not capture:
            raise (capture or event.capture).spoil("a wait between captured and other work")
        for stream, tick in event.clock.items():
            self.clock[stream] = max(self.clock.get(stream, 0), tick)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self, what: str = "Stream.synchronize") -> None:
        if _debug.mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if _debug.mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=_callers_level())
        refuse_in_capture(what, self)
        report.count("waits")
        self.drain()

    def drain(self) -> None:
        _finish(self.clock)


class Event:
    def __init__(self, *_: object, **__: object) -> None:
        self.clock: Clock = {}
        self.capture: Capture | None = None
        self.device: torch.device | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise report.fault(f"an event of {self.device} is recorded on {stream.device}")
        self.clock, self.device = dict(stream.clock), stream.device
        self.capture = captures.get(stream)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        """The device is as slow as it may be: only what the host has waited for is done."""
        return all(tick <= stream.done for stream, tick in self.clock.items())

    def synchronize(self) -> None:
        """torch's debug mode does not see this wait."""
        if self.clock:
            refuse_in_capture("Event.synchronize", self.capture and self.capture.stream)
        if not self.query():
            report.count("waits")
        _finish(self.clock)


def synchronize(device: Any = None) -> None:
    """It spoils every capture on the device, whatever its thread and error mode."""
    own = [stream for stream in _streams if stream.device.index == cuda_index(device)]
    for stream in own:
        if capture := captures.get(stream):
            raise capture.spoil("torch.cuda.synchronize")
    report.count("waits")
    _finish({stream: stream.clock[stream] for stream in own})


def _callers_level() -> int:
    """torch's warning names the line that called it."""
    level = 2
    while sys._getframe(level).f_globals["__name__"].startswith(_NOT_CALLERS):
        level += 1
    return level


def _finish(clock: Clock) -> None:
    for stream, tick in list(clock.items()):
        stream.done = max(stream.done, tick)
        while stream.callbacks and stream.callbacks[0][0] <= stream.done:
            stream.callbacks.pop(0)[1]()


_streams: list[Stream] = []
_defaults = [Stream.create(index) for index in range(DEVICE_COUNT)]
_pools = {
    (index, is_urgent): itertools.cycle([Stream.create(index) for _ in range(_POOL_SIZE)])
    for index in range(DEVICE_COUNT)
    for is_urgent in (False, True)
}


class _Current(threading.local):
    def __init__(self) -> None:
        self.device, self.streams = 0, list(_defaults)


class _debug:
    mode = "default"


current = _Current()


def reset() -> None:
    captures.clear()
    current.__init__()
    _debug.mode = "default"
    _finish({stream: stream.clock[stream] for stream in _streams})


def default_stream(device: Any = None) -> Stream:
    return _defaults[cuda_index(device)]


def current_stream(device: Any = None) -> Stream:
    return current.streams[cuda_index(device)]


def set_device(device: Any) -> None:
    current.device = cuda_index(device)


def set_stream(stream: Stream) -> None:
    current.device = stream.device.index
    current.streams[current.device] = stream


def set_sync_debug_mode(mode: int | str) -> None:
    _debug.mode = _DEBUG_MODES[_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode]


def get_sync_debug_mode() -> int:
    return _DEBUG_MODES.index(_debug.mode)


class DeviceContext:
    def __init__(self, device: Any) -> None:
        self._index = None if device == -1 else cuda_index(device)

    def __enter__(self) -> None:
        self._before = current.device
        set_device(self._index)

    def __exit__(self, *_: object) -> None:
        set_device(self._before)


class StreamContext:
    """No generator, which would restore the stream when a failed capture abandons it."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._before = (
            [current_stream(self._stream.device), current_stream()] if self._stream else []
        )
        if self._stream:
            set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        for stream in self._before:
            set_stream(stream)
