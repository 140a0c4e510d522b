"""Capturing work in a CUDA graph, without harm to other graphs or threads when that fails."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch

# A capture begins by waiting for the whole device, as a compiler's tuning does, and that would
# invalidate a capture in another thread.
_ONE_AT_A_TIME = threading.RLock()
_OWNERS: MutableMapping[torch.cuda.Stream, "CudaRecorder"] = weakref.WeakValueDictionary()
# The pinned allocator of torch 2.11 points to a failed graph for good, so that must stay alive.
_INVALIDATED: list[torch.cuda.CUDAGraph] = []
_STREAMS_OF_A_PRIORITY = 32  # torch hands these out in turn, and makes no more.
_SYNC_WARNING = "called a synchronizing CUDA operation"


class CudaRecorder:
    """Captures graphs that share their scratch memory, since they never run at once.

    They also share their stream's cuBLAS workspace, which newer releases of torch free as soon as
    any graph of that stream dies. So no other recorder has the stream, and the graphs die together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Failed and interrupted ones are here too.

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Run `work` so that it compiles and plans, and again to look for waits. Then capture."""
        with _ONE_AT_A_TIME, no_garbage_collection(), torch.cuda.device(self._device):
            work()
            caller, own = torch.cuda.current_stream(), self._own_stream()
            own.wait_stream(caller)
            try:
                with torch.cuda.stream(own):
                    with _refusing_waits(), _as_if_capturing():
                        work()
                    graph = self._capture(work)
            finally:
                caller.wait_stream(own)
        return partial(self._replay, graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """This is a method so that whoever can replay one graph keeps all of them alive."""
        graph.replay()

    def _own_stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            # Few programs take streams of high priority, so no other work should land on ours.
            priorities = [-1] * _STREAMS_OF_A_PRIORITY + [0] * _STREAMS_OF_A_PRIORITY
            streams = (torch.cuda.Stream(self._device, priority=each) for each in priorities)
            stream = next((each for each in streams if each not in _OWNERS), None)
            if stream is None:
                raise RuntimeError("other graphs hold all of torch's streams")
            _OWNERS[stream], self._stream = self, stream
        return self._stream

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        try:
            # Other threads may use the GPU meanwhile, as one that streams weights does.
            with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                work()
        except BaseException:
            self._clean_up_after_failure(graph)
            raise
        return graph

    def _clean_up_after_failure(self, graph: torch.cuda.CUDAGraph) -> None:
        # Ctrl-C may have come just after the capture began, or just before it ended.
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
        # torch 2.11 leaves its allocator in a failed capture, where it never frees cached memory.
        # The first call fails if the allocator has already left.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory)
            torch._C._cuda_releasePool(torch.cuda.current_device(), self._memory)
            _INVALIDATED.append(graph)
        self._memory = torch.cuda.graph_pool_handle()  # A pool that was released is refused.
        # The random generator refuses all eager work until some capture has ended well.
        self._graphs.append(trivial := torch.cuda.CUDAGraph())
        with torch.cuda.graph(trivial, None, self._stream, "thread_local"):
            torch.zeros(1, device=self._device)


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


@contextlib.contextmanager
def _as_if_capturing() -> Iterator[None]:
    """Code such as transformers' masks reads values back unless it is told of a capture."""
    thread, is_capturing = threading.get_ident(), torch.cuda.is_current_stream_capturing

    def pretend() -> bool:
        return threading.get_ident() == thread or is_capturing()

    try:
        torch.cuda.is_current_stream_capturing = pretend
        yield
    finally:
        torch.cuda.is_current_stream_capturing = is_capturing


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raises at the end if this thread waited for the device, which would invalidate a capture.

    torch's debug mode holds for every thread, so it is set to warn, and only ours is heeded.
    """
    waits, thread, show = [], threading.get_ident(), warnings.showwarning

    def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if _SYNC_WARNING not in str(message):
            show(message, category, filename, lineno, *rest)
        elif threading.get_ident() == thread:
            waits.append(f"{filename}:{lineno}")

    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.showwarning = note  # type: ignore[assignment]
        try:
            torch.cuda.set_sync_debug_mode("warn")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if waits:
        raise RuntimeError(f"{waits[0]} waits for the device")


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A collection could free an old graph or backend, and that invalidates a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def first_cause(error: BaseException) -> str:
    """Ending an invalidated capture raises an error of its own, which names nothing."""
    while "previous error during capture" in str(error) and error.__context__:
        error = error.__context__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
