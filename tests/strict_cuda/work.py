"""The one way in which work reaches a stream."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .graphs import capture_of
from .memory import access, device_index, memory_of, place, tensors_in
from .report import report
from .streams import Stream, captures


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def check_devices(what: str, index: int, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if (other := device_index(tensor)) != index:
            found = f"cuda:{index} and {tensor.device if other is None else f'cuda:{other}'}"
            raise report.fault(f"Expected all tensors to be on the same device: {what} got {found}")


def start(stream: Stream, call: Call, writes: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """Run `call`. Returns its result, and the tensors that it made, now on the stream's device."""
    capture = captures.get(stream)
    if capture:
        capture.graph.save(writes)
    given = {tensor.untyped_storage() for tensor in tensors_in(call[1:])}
    result = call()
    made = [
        place(tensor, stream.device.index)
        for tensor in tensors_in(result)
        if not memory_of(tensor) and tensor.untyped_storage() not in given
    ]
    if capture:
        capture.graph.save(made, is_new=True)
    return result, made


def enqueue(
    what: str,
    stream: Stream,
    call: Call,
    result: Any,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
) -> None:
    """Give work that has been started its turn on the stream, or in the stream's graph."""
    if capture := capture_of(stream, what):
        capture.graph.add(call, tensors_in(result), reads, writes)
    else:
        access(what, stream, reads, writes)


def submit(
    what: str, stream: Stream, call: Call, reads: Sequence[Tensor], writes: Sequence[Tensor]
) -> Any:
    result, _ = start(stream, call, writes)
    enqueue(what, stream, call, result, reads, writes)
    return result
