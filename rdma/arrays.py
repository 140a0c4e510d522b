"""Tensors of any safetensors dtype in numpy, which has neither BF16 nor 8-bit floats."""

from typing import Any, NamedTuple, Self

import numpy as np

from slotwise.rdma.dtypes import DTYPES


class Array(NamedTuple):
    dtype: str
    bits: np.ndarray  # unsigned integers as wide as `dtype`

    @classmethod
    def of(cls, data: Any, dtype: str, shape: tuple[int, ...]) -> Self:
        return cls(dtype, np.frombuffer(data, f"<u{DTYPES[dtype].alignment}").reshape(shape))

    @classmethod
    def of_floats(cls, values: np.ndarray) -> Self:
        return cls("F32", values.astype(np.float32, copy=False).view(np.uint32))

    def holding(self, bits: np.ndarray) -> Self:
        return self._replace(bits=bits)

    def transposed(self) -> Self:
        return self.holding(self.bits.T)

    def floats(self) -> np.ndarray:
        """As float32. An E8M0 scale may come as a plain byte."""
        if self.dtype == "BF16":
            return np.left_shift(self.bits, 16, dtype=np.uint32).view(np.float32)
        if self.dtype in ("F8_E8M0", "U8"):
            return np.ldexp(np.float32(1), self.bits.astype(np.int32) - 127)
        if self.dtype not in ("F16", "F32", "F64"):
            raise ValueError(f"a scale cannot be {self.dtype}")
        return self.bits.view(f"<f{self.bits.itemsize}").astype(np.float32, copy=False)
