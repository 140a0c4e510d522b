"""The ways in: kernels alone, any GPU code, and slotwise's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from . import graphs, native
from .card import pretend_card, replaced_throughout

# slotwise answers a backend's failure, a `KernelFault` included, with one of these warnings.
FALL_BACKS = "decoding with|prefilling with|decoding eagerly|using torch attention"


@contextlib.contextmanager
def emulated_kernels(
    *, seed: int = 0, fair: bool = False, capability: int = 90, flashinfer: bool = True
) -> Iterator[None]:
    """Inside, Triton and FlashInfer run their GPU code on CPU tensors.

    `seed` shuffles blocks, warps and atomics. With `fair`, warps take short turns; without, each
    runs until it must wait. `capability` is Triton's target. FlashInfer takes seconds to import.
    """
    from .triton_driver import emulated_triton

    with contextlib.ExitStack() as stack:
        if flashinfer:
            from .flashinfer_jit import emulated_flashinfer

            stack.enter_context(emulated_flashinfer())
        stack.enter_context(emulated_triton(capability))
        stack.enter_context(native.scheduled(seed, fair))
        yield


@contextlib.contextmanager
def emulated_gpu(**options: Any) -> Iterator[None]:
    """`emulated_kernels`, with torch.compile's kernels too, and a card for `torch.cuda` to find."""
    from .inductor import emulated_inductor

    with emulated_kernels(**options), pretend_card(), emulated_inductor():
        yield


class _Recorder:
    """Stands in for slotwise's `CudaRecorder`."""

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        work()
        graph = graphs.Graph()
        with graph.recording():
            work()
        return graph.replay


@contextlib.contextmanager
def emulated_slotwise(*, seed: int = 0, fair: bool = False) -> Iterator[None]:
    """Inside, a slotwise cache on "cpu" takes its GPU path: Triton, FlashInfer and graphs."""
    with emulated_gpu(seed=seed, fair=fair):
        from slotwise.kernels import launch
        from slotwise.kvcache import graph, transfer
        from slotwise.kvcache.attention import functional, selector

        real_choose = launch.choose

        def choose(kernels: str, device: object) -> str:
            return real_choose(kernels, mock.Mock(type="cuda"))

        with (
            replaced_throughout("slotwise", launch.choose, choose),
            replaced_throughout("slotwise", transfer.capturing, graphs.capturing),
            replaced_throughout("slotwise", selector.runs_flashinfer, lambda device: True),
            replaced_throughout("slotwise", graph.recorder_for, lambda device: _Recorder()),
        ):
            functional._attention.cache_clear()  # it remembers which backend a device has
            try:
                yield
            finally:
                functional._attention.cache_clear()
