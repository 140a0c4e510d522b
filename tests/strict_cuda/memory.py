"""Where each storage is, and which work on it may still be running."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .report import report
from .streams import Stream

# Inside, tensors are what they really are, and calls on them are not checked.
unchecked = torch._C.DisableTorchFunction

allocated: Counter[int | None] = Counter()  # bytes, by device
peak: Counter[int | None] = Counter()


class Memory:
    """Hangs on a storage that is on a device, or that is pinned."""

    def __init__(self, index: int | None, nbytes: int) -> None:
        self.index, self._nbytes = index, nbytes
        # For each stream, when it last read or wrote each range of bytes.
        self.accesses: dict[Stream, dict[tuple[int, int, bool], int]] = {}
        self.uploads: list[Upload] = []
        self._allocated = allocated
        allocated[index] += nbytes
        peak[index] = max(peak[index], allocated[index])

    def __del__(self) -> None:
        self._allocated[self.index] -= self._nbytes


def reset_statistics() -> None:
    """What an earlier test left behind does not count."""
    global allocated, peak
    allocated, peak = Counter(), Counter()


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, tuple | list):
        return []
    return [tensor for each in value for tensor in tensors_in(each)]


def memory_of(tensor: Tensor) -> Memory | None:
    try:
        return getattr(tensor.untyped_storage(), "memory", None)
    except NotImplementedError:  # it has no storage
        return None


def device_index(tensor: Tensor) -> int | None:
    memory = memory_of(tensor)
    return memory and memory.index


def is_pinned(tensor: Tensor) -> bool:
    memory = memory_of(tensor)
    return memory is not None and memory.index is None


def place(tensor: Tensor, index: int | None) -> Tensor:
    """Put a new tensor on a device, or with None in pinned memory."""
    storage = tensor.untyped_storage()
    storage.memory = Memory(index, storage.nbytes())
    if index is not None:
        report.count("allocations")
    return tensor


def access(
    what: str, stream: Stream | None, reads: Iterable[Tensor], writes: Iterable[Tensor]
) -> None:
    """A read must follow every write, and a write every access. No stream means the host."""
    now = stream.advance() if stream else 0
    for is_write, tensors in (False, reads), (True, writes):
        for tensor in tensors:
            if (memory := memory_of(tensor)) and tensor.numel():
                span = *_span(tensor), is_write
                if any(_races(span, stream, memory)):
                    where = "another stream" if stream else "pinned memory"
                    raise report.fault(f"{what} does not wait for earlier work on {where}")
                if stream:
                    memory.accesses.setdefault(stream, {})[span] = now


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = tensor.storage_offset()
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def _races(span: tuple[int, int, bool], stream: Stream | None, memory: Memory) -> Iterator[bool]:
    start, end, is_write = span
    for other, accesses in list(memory.accesses.items()):
        awaited = max(other.done, stream.clock.get(other, 0) if stream else 0)
        if awaited < other.clock[other]:
            for (first, last, wrote), tick in accesses.items():
                yield tick > awaited and (wrote or is_write) and first < end and start < last


class Upload:
    """A queued copy from pinned memory, which must keep its bytes until the host has waited.

    They are compared, since numpy, C++ and a network adapter all write behind torch's back.
    """

    def __init__(self, what: str, source: Tensor, stream: Stream) -> None:
        self._what, self._source, self._bytes = what, source.detach(), _bytes_of(source)
        self._others = memory_of(source).uploads
        for earlier in self._others:
            earlier._check()
        self._others.append(self)
        stream.callbacks.append((stream.clock[stream], self._end))

    def source_freed(self) -> None:
        """For a copy that torch's allocator was not told of.

        FlashInfer's own wrappers let it happen whenever they die, so it is counted, not refused.
        """
        if self in self._others:
            report.count("freed_in_flight")

    def _end(self) -> None:
        self._others.remove(self)
        self._check()

    def _check(self) -> None:
        if _bytes_of(self._source) != self._bytes:
            report.fault(f"pinned memory was rewritten while {self._what} was in flight")


def _bytes_of(tensor: Tensor) -> bytes:
    with unchecked():
        return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
