"""The element types of safetensors, without importing torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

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
