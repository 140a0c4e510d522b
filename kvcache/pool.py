"""The K and V pages of every layer, and the kernels and attention that work on them."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch

from slotwise.kernels.append import FP8
from slotwise.kernels.sets import KERNEL_SETS
from slotwise.kvcache.attention import Attention, token_major
from slotwise.kvcache.checks import positive_number, whole_number

Scale = float | Sequence[float]


class Pool:
    def __init__(
        self,
        shape: tuple[int, int, int, int, int],  # layers, pages, page size, heads, head size
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        scales: tuple[Scale, Scale],
        device: torch.device,
        layout: str,
        decode: str,
        kernels: str,
    ) -> None:
        self.num_layers, num_pages, page_size, self.heads, self.head_dim = shape
        self.dtype, self.device, self.layout = dtype, device, layout
        self.kernels = KERNEL_SETS[kernels]
        self.attention = Attention(device, layout, decode, kernels)
        k_scales = _per_layer("k_scale", scales[0], self.num_layers, kv_dtype)
        v_scales = _per_layer("v_scale", scales[1], self.num_layers, kv_dtype)
        self.scales = list(zip(k_scales, v_scales, strict=True))

        page = (page_size, self.heads) if layout == "NHD" else (self.heads, page_size)
        self.tensor = _zeros(
            (self.num_layers, 2, num_pages, *page, self.head_dim), kv_dtype, device
        )
        self.planes = self.tensor.view(self.num_layers * 2, num_pages, -1)
        # Views are made once: indexing a tensor costs as much as a small launch.
        self.pages = [(k, v) for k, v in self.tensor]
        self.tokens = [(token_major(k, layout), token_major(v, layout)) for k, v in self.pages]

    def checked_layer(self, layer: int) -> int:
        return whole_number("layer", layer, 0, self.num_layers - 1)

    def read(self, layer: int, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, ...]:
        stored = self.kernels.gather(*self.tokens[layer], pages, length)
        if self.tensor.dtype != FP8:
            return stored
        return tuple(x.to(self.dtype) * s for x, s in zip(stored, self.scales[layer], strict=True))


def _per_layer(name: str, scale: Scale, num_layers: int, kv_dtype: torch.dtype) -> list[float]:
    given = np.full(num_layers, scale) if isinstance(scale, Real) else np.asarray(scale)
    if given.shape != (num_layers,):
        raise ValueError(f"{name} must be one number, or one for each of {num_layers} layers")
    if kv_dtype != FP8 and (given != 1).any():
        raise ValueError(f"{name} applies only with kv_dtype={FP8}")
    return [positive_number(name, value) for value in given.tolist()]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeroed, because some attention kernels load a page's unused end."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy leaves the zeroing to the operating system, so unused pages take no memory.
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
