"""The answers of `torch.cuda` that launching code asks for, given as an idle H100 would."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from . import graphs

# csrc/machine.h has the same numbers.
H100 = SimpleNamespace(
    name="Emulated H100",
    gcnArchName="sm_90",  # torch.compile keys its cache by this where torch has no CUDA
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
    total_memory=80 << 30,
    memory_clock_rate=2_619_000,  # kHz; transformers chooses its experts' kernel by these two
    memory_bus_width=5120,
)


class _AlwaysDone:
    """A stream or an event. Work runs at once, so there is never anything to wait for."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize


def _unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs)

    return make


@contextlib.contextmanager
def pretend_card() -> Iterator[None]:
    """Tensors stay on "cpu", and `torch.cuda.is_available()` stays false."""
    with (
        mock.patch.multiple(
            torch.cuda,
            Event=_AlwaysDone,
            current_stream=_AlwaysDone,
            current_device=lambda: 0,
            device=lambda device: contextlib.nullcontext(),
            synchronize=lambda device=None: None,
            get_device_properties=lambda device=None: H100,
            get_device_capability=lambda device=None: (H100.major, H100.minor),
            is_current_stream_capturing=graphs.capturing,
        ),
        mock.patch.multiple(torch, empty=_unpinned(torch.empty), zeros=_unpinned(torch.zeros)),
        mock.patch.multiple(
            torch.Tensor, pin_memory=torch.Tensor.clone, is_pinned=lambda tensor: True
        ),
    ):
        yield


@contextlib.contextmanager
def replaced_throughout(package: str, original: Any, replacement: Any) -> Iterator[None]:
    """Replace a function in each module of `package` that has imported it, perhaps as private."""

    def swap(old: Any, new: Any) -> None:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == package:
                for alias in original.__name__, f"_{original.__name__}":
                    if vars(module).get(alias) is old:
                        setattr(module, alias, new)

    swap(original, replacement)
    try:
        yield
    finally:
        swap(replacement, original)  # modules imported meanwhile have taken the replacement
