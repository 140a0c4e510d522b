"""CUDA graphs. A capture runs its work, for the shapes, and then undoes it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .memory import access, memory_of, tensors_in, unchecked
from .report import report
from .streams import Capture, Stream, captures, current_stream, default_stream

_POISON = 0x7F  # a huge integer, and a huge float
_pool_ids = itertools.count(1)
# Neither the clocks nor Triton's interpreter can be used by two threads at once.
one_call_at_a_time = threading.RLock()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_ids)


def end_allocating(device: int, pool: tuple[int, int]) -> None:
    if pool not in report.allocating_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    report.allocating_pools.remove(pool)


def capture_of(stream: Stream, what: str) -> Capture | None:
    """The capture that takes this work, if one does."""
    for capture in list(captures.values()):
        is_own = capture.thread is threading.current_thread()
        if is_own and capture.stream is not stream:
            raise capture.spoil(f"{what} is on a stream that is not captured")
        if capture.stream is stream and not is_own:
            raise capture.spoil(f"{what} is on a stream that another thread captures")
    if capture := captures.get(stream):
        capture.check()
    return capture


class CUDAGraph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._capture: Capture | None = None
        self._nodes: list[tuple[Callable[..., Any], Any, Any, list[Tensor]]] = []
        self._reads: list[Tensor] = []
        self._writes: list[Tensor] = []
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}
        self._is_ready = False

    def pool(self) -> tuple[int, int]:
        return self._pool

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        stream = current_stream()
        if stream is default_stream():
            raise report.fault("CUDA graphs must be captured on a non-default stream")
        if stream in captures:
            raise captures[stream].spoil("a second capture")
        self._pool = pool or graph_pool_handle()
        report.allocating_pools.append(self._pool)
        self._counting = contextlib.ExitStack()
        self._counts = self._counting.enter_context(report.counting())
        self._capture = captures[stream] = Capture(stream, capture_error_mode, self)

    def capture_end(self) -> None:
        capture = self._capture
        if capture is None or capture.stream is not current_stream():
            raise report.fault("Capture must end on the same stream it began on")
        del captures[capture.stream]
        self._counting.close()
        with one_call_at_a_time, unchecked(), torch.inference_mode():
            for storage, before in self._before.items():
                storage.fill_(_POISON) if before is None else storage.copy_(before)
        self._before = {}
        capture.graph = None
        capture.check()
        end_allocating(capture.stream.device.index, self._pool)
        self._is_ready = True
        report.graphs.append(self._counts)

    def save(self, tensors: Sequence[Tensor], is_new: bool = False) -> None:
        """They are about to be written, or have just been made."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._before:
                self._before[storage] = None if is_new else storage.clone()

    def add(
        self,
        call: tuple[Callable[..., Any], Any, Any],
        results: Sequence[Tensor],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
    ) -> None:
        self._nodes.append((call[0], *_frozen([*call[1:], list(results)])))
        self._reads += _frozen(list(reads))
        self._writes += _frozen(list(writes))

    def replay(self) -> None:
        if not self._is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        stream = current_stream(self._capture.stream.device)
        if capture := capture_of(stream, "a replay"):
            raise capture.spoil("a replay")
        report.count("replays")
        with one_call_at_a_time, unchecked(), torch.inference_mode():
            access("a replay", stream, self._reads, self._writes)
            for function, args, kwargs, results in self._nodes:
                again = tensors_in(function(*args, **kwargs))
                # Later nodes hold the addresses of the first results.
                for kept, result in zip(results, again, strict=True):
                    if kept.data_ptr() != result.data_ptr():
                        kept.copy_(result)


def _frozen(values: Any) -> Any:
    """A graph keeps the address of a tensor that the device can reach, and the value of others."""
    return tree_map_only(Tensor, lambda x: x.detach() if memory_of(x) else x.clone(), values)
