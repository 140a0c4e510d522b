"""Where things lie inside one expert's record, in our formats and in upstream's NVFP4."""

import math
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.buffers import as_bytes
from slotwise.rdma.dtypes import DTYPES

if TYPE_CHECKING:
    import torch

HEADER_BYTES = 256
PACKED_HEADER = struct.Struct("<4s6I")  # magic, version, layer, expert, inter, hidden, checksum
NVFP4_HEADER = struct.Struct("<4s3I")  # magic, version, layer, expert; the rest is not checked
PACKED_MAGIC, NVFP4_MAGIC = b"SWXR", b"TRPX"
FIELD_ALIGN, RECORD_ALIGN = 256, 4096

Piece = bytes | memoryview


class Field(NamedTuple):
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * DTYPES[self.dtype].bits // 8


@dataclass(frozen=True)
class RecordLayout:
    stride: int
    fields: dict[str, Field]

    def body(self, arrays: Mapping[str, Array]) -> list[Piece] | None:
        """A record's bytes after its header, or None if `arrays` are not its fields."""
        if arrays.keys() != self.fields.keys():
            return None
        pieces, end = list[Piece](), HEADER_BYTES
        for name, array in arrays.items():
            field = self.fields[name]
            if (array.dtype, array.bits.shape) != (field.dtype, field.shape):
                return None
            pieces += [bytes(field.offset - end), np.ascontiguousarray(array.bits).data]
            end = field.end
        return [*pieces, bytes(self.stride - end)]

    def check_spacing(self) -> None:
        """Kernels rely on the alignment, and a field must not show another's bytes."""
        end = HEADER_BYTES
        for name, field in sorted(self.fields.items(), key=lambda named: named[1].offset):
            misaligned = field.offset % FIELD_ALIGN and not (name == "up" and self._gate_up)
            if field.offset < end or misaligned or field.end > self.stride:
                raise ValueError(f"the field {name!r} cannot begin at byte {field.offset}")
            end = field.end
        if self.stride % RECORD_ALIGN:
            raise ValueError(f"record_stride is {self.stride}, no multiple of {RECORD_ALIGN}")

    def views(self, records: Any) -> dict[str, "torch.Tensor"]:
        """Typed views of a bytes-like record, or of a uint8 tensor `[..., stride]`."""
        import torch

        if not isinstance(records, torch.Tensor):
            records = torch.from_numpy(as_bytes(records))
        if records.dtype != torch.uint8 or records.shape[-1:] != (self.stride,):
            raise ValueError(
                f"records are uint8 with a last dimension of {self.stride}, "
                f"not {records.dtype} {list(records.shape)}"
            )
        return {
            name: records[..., field.offset : field.end]
            .view(DTYPES[field.dtype].to_torch())
            .unflatten(-1, field.shape)
            for name, field in (self._gate_up | self.fields).items()
        }

    @property
    def _gate_up(self) -> dict[str, Field]:
        """Gate and up as one matrix, if nothing lies between them."""
        gate = self.fields.get("gate")
        if not gate or self.fields["up"] != gate._replace(offset=gate.end):
            return {}
        return {"gate_up": gate._replace(shape=(2 * gate.shape[0], gate.shape[1]))}


def checksum_of(body: Iterable[Piece]) -> int:
    checksum = 0
    for piece in body:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fields_layout(shapes: Mapping[str, tuple[str, tuple[int, ...]]]) -> RecordLayout:
    """Fields of these dtypes and shapes, one after another. No padding parts gate from up."""
    fields, end = dict[str, Field](), HEADER_BYTES
    for name, (dtype, shape) in shapes.items():
        joined = [*fields, name] == ["gate", "up"]
        fields[name] = Field(end if joined else round_up(end, FIELD_ALIGN), dtype, shape)
        end = fields[name].end
    return RecordLayout(round_up(end, RECORD_ALIGN), fields)


def nvfp4_layout(inter: int, hidden: int, group: int, align: int, block: int) -> RecordLayout:
    fields = {
        "has_input_scale": Field(28, "I32", (1,)),
        "weight_scale_2": Field(32, "F32", (3,)),
        "input_scale": Field(44, "F32", (3,)),
    }
    end = HEADER_BYTES
    for name, n, k in (("gate", inter, hidden), ("up", inter, hidden), ("down", hidden, inter)):
        for part, dtype, per_byte in (("packed", "U8", 2), ("scale", "F8_E4M3", group)):
            shape = (k // per_byte, n) if k % per_byte == 0 else (k * n // per_byte,)
            field = fields[f"{name}_{part}"] = Field(round_up(end, align), dtype, shape)
            end = field.end
    return RecordLayout(round_up(round_up(end, align), block), fields)
