"""Any buffer or CPU tensor, seen as bytes."""

from typing import Any

import numpy as np


def as_bytes(buffer: Any) -> np.ndarray:
    """A flat uint8 view of a buffer or CPU tensor, which keeps it alive and its size fixed."""
    if hasattr(buffer, "data_ptr"):
        import torch

        if buffer.device.type != "cpu":
            raise ValueError(f"the tensor is on {buffer.device}; use a pinned CPU tensor")
        if not buffer.is_contiguous():
            raise ValueError("the tensor is not contiguous")
        return buffer.detach().view(-1).view(torch.uint8).numpy()
    if not memoryview(buffer).c_contiguous:
        raise ValueError("the buffer is not contiguous")
    return np.frombuffer(buffer, np.uint8)
