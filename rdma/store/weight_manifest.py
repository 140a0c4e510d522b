"""The manifest that a weight server sends for a model or a LoRA adapter."""

import math
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from slotwise.rdma import protocol
from slotwise.rdma.arrays import DTYPES

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    """One tensor: the `len` bytes at `offset_in_shard` of a shard's file."""

    name: str
    dtype: str
    shape: Shape
    offset_in_shard: Count
    len: Count
    shard_index: Count
    extra: bool

    def fault(self) -> str | None:
        """Why these bytes cannot be this tensor, if they cannot."""
        if self.dtype not in DTYPES:
            return f"tensor {self.name!r} has the unknown dtype {self.dtype!r}"
        strides_overflow = not self.len and math.prod(filter(None, self.shape)) >= 1 << 60
        if math.prod(self.shape) * DTYPES[self.dtype].bits != self.len * 8 or strides_overflow:
            return f"tensor {self.name!r} is {self.dtype} {list(self.shape)} in {self.len} bytes"
        return None

    def label(self) -> bytes:
        """The name, dtype and shape, as digests take them in."""
        return f"{self.name}\0{self.dtype}\0{','.join(map(str, self.shape))}\0".encode()

    def rows(self, part: slice) -> Self:
        """`tensor[part]`, which is one span of the file."""
        if not (isinstance(part, slice) and part.step in (None, 1)):
            raise ValueError(f"the rows of {self.name!r} must be a slice with no step, not {part}")
        if not self.shape or self.len % max(self.shape[0], 1):
            raise ValueError(f"{self.name!r} is {self.dtype} {list(self.shape)}: it has no rows")
        taken, row_bytes = range(self.shape[0])[part], self.len // max(self.shape[0], 1)
        return msgspec.structs.replace(
            self,
            shape=(len(taken), *self.shape[1:]),
            offset_in_shard=self.offset_in_shard + taken.start * row_bytes,
            len=len(taken) * row_bytes,
        )


class Source(msgspec.Struct, frozen=True):
    """What a slotwise server knows of a folder beyond its tensors."""

    model: str
    revision: str | None
    fingerprint: str
    adapter_config: dict[str, Any] | None
    adapter_config_json: str | None = None  # strict JSON turns Infinity and NaN into null


class WeightManifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """Metrale Engine's keys, in its order, and one of ours."""

    version: Literal[1]
    model_id: str
    shard_files: Annotated[list[str], Meta(min_length=1, max_length=protocol.MAX_REGIONS)]
    shard_lens: list[Count]
    tensors: list[TensorInfo]
    slotwise_source: Source | None = None

    def __post_init__(self) -> None:
        sizes = self.shard_lens
        if len(sizes) != len(self.shard_files):
            raise ValueError("shard_files and shard_lens differ in length")
        for tensor in self.tensors:
            shard = tensor.shard_index
            if shard >= len(sizes) or tensor.offset_in_shard + tensor.len > sizes[shard]:
                raise ValueError(f"tensor {tensor.name!r} lies outside its shard")
