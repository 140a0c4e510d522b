"""What a CUDA graph does: record launches and torch operations, and replay them without Python."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_WAITS_FOR_THE_DEVICE = {
    "_local_scalar_dense", "equal", "is_nonzero", "item", "masked_select", "nonzero",
}  # fmt: skip
# A replay has no forward pass, so the launches inside these are recorded in their place.
_NEEDS_A_FORWARD_PASS = {"slotwise_internal::attend", "slotwise_internal::hand_over_latent"}
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_recording: list["Graph"] = []


def capturing(*_: object) -> bool:
    return bool(_recording)


def is_a_launch(op: Any) -> bool:
    """A view or an allocation gives a GPU nothing to do."""
    return not op.is_view and not re.search("empty|_unsafe_view", op.name())


def submit(launch: Callable[[], Any]) -> Any:
    """Run `launch`, and give it to the graph that is being recorded, if one is."""
    if not _recording:
        return launch()
    _recording[-1].work.append(launch)
    with _disable_current_modes():
        return launch()


class Graph(TorchDispatchMode):
    """Host values are frozen as in a real graph. Unlike a real capture, recording runs the work."""

    def __init__(self) -> None:
        super().__init__()
        self.work: list[Callable[[], Any]] = []
        self.operators: list[str] = []  # torch's, each of which would be a launch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code runs as it is, and its launches are recorded."""
        return True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self)
        try:
            with self:
                yield
        finally:
            _recording.pop()

    def replay(self) -> None:
        with torch.inference_mode():
            for launch in self.work:
                launch()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in _WAITS_FOR_THE_DEVICE:
            raise RuntimeError(f"a graph cannot hold {op}, which waits for the device")
        if op.name() in _NEEDS_A_FORWARD_PASS:
            with self:
                return op.redispatch(_CPU, *args, **kwargs or {})
        first = op(*args, **kwargs or {})

        def again() -> None:
            # Later launches hold the addresses of the first results.
            results = tree_leaves(op(*args, **kwargs or {}))
            for kept, result in zip(tree_leaves(first), results, strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != result.data_ptr():
                    kept.copy_(result)

        self.work.append(again)
        if is_a_launch(op):
            self.operators.append(op.name())
        return first
