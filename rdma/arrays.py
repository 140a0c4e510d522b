"""The dtypes of safetensors, and views of their bytes that need no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    import torch


class Dtype(NamedTuple):
    bits: int
    torch_name: str

    @property
    def alignment(self) -> int:
        return max(self.bits // 8, 1)

    def to_torch(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.torch_name)

    def torch_shape(self, shape: Sequence[int], length: int) -> Sequence[int]:
        """torch packs 4-bit floats in pairs, and has no 6-bit ones: those stay flat bytes."""
        if self.bits >= 8:
            return shape
        if self.bits == 4 and shape and shape[-1] % 2 == 0:
            return (*shape[:-1], shape[-1] // 2)
        return (length,)


DTYPES = {
    "BOOL": Dtype(8, "bool"),
    "U8": Dtype(8, "uint8"),
    "I8": Dtype(8, "int8"),
    "U16": Dtype(16, "uint16"),
    "I16": Dtype(16, "int16"),
    "U32": Dtype(32, "uint32"),
    "I32": Dtype(32, "int32"),
    "U64": Dtype(64, "uint64"),
    "I64": Dtype(64, "int64"),
    "F4": Dtype(4, "float4_e2m1fn_x2"),
    "F6_E2M3": Dtype(6, "uint8"),
    "F6_E3M2": Dtype(6, "uint8"),
    "F8_E4M3": Dtype(8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": Dtype(8, "float8_e4m3fnuz"),
    "F8_E5M2": Dtype(8, "float8_e5m2"),
    "F8_E5M2FNUZ": Dtype(8, "float8_e5m2fnuz"),
    "F8_E8M0": Dtype(8, "float8_e8m0fnu"),
    "F16": Dtype(16, "float16"),
    "BF16": Dtype(16, "bfloat16"),
    "F32": Dtype(32, "float32"),
    "F64": Dtype(64, "float64"),
    "C64": Dtype(64, "complex64"),
}


class Array(NamedTuple):
    """A tensor of any safetensors dtype in numpy, which has neither BF16 nor 8-bit floats."""

    dtype: str
    bits: np.ndarray  # unsigned integers as wide as `dtype`

    @classmethod
    def of(cls, data: Any, dtype: str, shape: tuple[int, ...]) -> Self:
        return cls(dtype, np.frombuffer(data, f"<u{DTYPES[dtype].alignment}").reshape(shape))

    @classmethod
    def of_floats(cls, values: np.ndarray) -> Self:
        return cls("F32", values.astype(np.float32, copy=False).view(np.uint32))

    def with_bits(self, bits: np.ndarray) -> Self:
        return self._replace(bits=bits)

    def transposed(self) -> Self:
        return self.with_bits(self.bits.T)

    def floats(self) -> np.ndarray:
        """The values as float32. An E8M0 scale may come as a plain byte."""
        if self.dtype == "BF16":
            return np.left_shift(self.bits, 16, dtype=np.uint32).view(np.float32)
        if self.dtype in ("F8_E8M0", "U8"):
            return np.ldexp(np.float32(1), self.bits.astype(np.int32) - 127)
        if self.dtype not in ("F16", "F32", "F64"):
            raise ValueError(f"a scale cannot be {self.dtype}")
        return self.bits.view(f"<f{self.bits.itemsize}").astype(np.float32, copy=False)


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
