"""Every copy that the cache makes between host and device."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """An int32 copy of `values` on `device`, without waiting for the device."""
    staged = torch.from_numpy(np.array(values, dtype=np.int32))
    if device.type != "cuda":
        return staged
    # A new pinned buffer each time: torch reuses one only after the copy from it has run.
    return staged.pin_memory().to(device, non_blocking=True)


def read_back(*arrays: torch.Tensor) -> list[np.ndarray]:
    """Host copies of 1-D integer tensors, for one wait."""
    joined = torch.cat(arrays).cpu().numpy().astype(np.int64)
    return np.split(joined, np.cumsum([len(array) for array in arrays[:-1]], dtype=int))


def capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph instead of run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
