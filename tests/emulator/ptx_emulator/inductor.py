"""Let torch.compile write Triton for CPU tensors, and compile that for the emulated card."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import triton
from torch._dynamo.device_interface import CpuInterface
from torch._inductor import config
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

from .card import H100


@contextlib.contextmanager
def emulated_inductor() -> Iterator[None]:
    """It belongs inside `emulated_triton`. Matrix products stay torch's, as they do on a GPU."""
    target = triton.runtime.driver.active.get_current_target()
    card = hints.DeviceProperties(
        "cpu", None, H100.multi_processor_count, target.arch, target.arch // 10, warp_size=32
    )
    with (
        # The compiler's worker processes would have no emulated driver.
        config.patch(cpu_backend="triton", compile_threads=1),
        mock.patch.object(hints.DeviceProperties, "create", return_value=card),
        mock.patch.object(CpuInterface, "raise_if_triton_unavailable"),
        mock.patch("torch.utils._triton.has_triton", return_value=True),
        mock.patch.object(triton_helpers, "set_driver_to_cpu"),
        mock.patch.object(triton_heuristics, "GPUTarget", return_value=target),
    ):
        yield
