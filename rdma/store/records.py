"""The inside of one expert's record: which fields a quantisation scheme has, and where they lie."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np
from msgspec import Meta

from slotwise.rdma.arrays import DTYPES, Array, as_bytes

if TYPE_CHECKING:
    import torch

HEADER_BYTES = 256
FIELD_ALIGN, RECORD_ALIGN = 256, 4096
PROJECTIONS = ("gate", "up", "down")
WHOLE_ROW = 1 << 30  # the width of a block, when a row of any length has one scale

DenseDtype = Literal["BF16", "F16", "F32", "F64"]
FLOATS: tuple[str, ...] = get_args(DenseDtype)
U32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Size = Annotated[int, Meta(ge=1, lt=1 << 32)]
Extent = Annotated[int, Meta(ge=1, lt=1 << 31)]
Shapes = Mapping[str, tuple[str, tuple[int, ...]]]  # each field's dtype and shape
Piece = bytes | memoryview


class FieldSpec(NamedTuple):
    """What a scheme requires of one field."""

    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    optional: bool = False

    def check(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        if dtype not in self.dtypes or shape != self.shape:
            raise ValueError(
                f"the field {name!r} is {dtype} {list(shape)}, "
                f"not {' or '.join(self.dtypes)} {list(self.shape)}"
            )


class Scheme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A projection `p` computes `x @ W.T + p_bias`, where, with `block = (bn, bk)`,

        W[n, k] = value(p)[n, k] * p_scale[n // bn, k // bk] * p_global_scale

    name    value(p)                     p_scale
    dense   the float                    none
    fp8     the E4M3 float               F32
    int4    nibble - p_zero, or less 8   a float
    nvfp4   the nibble as E2M1           E4M3
    mxfp4   the nibble as E2M1           a byte s, for 2 ** (s - 127)

    A byte holds two nibbles of a row, the even `k` in its low half.
    """

    name: Literal["dense", "fp8", "int4", "nvfp4", "mxfp4"]
    block: tuple[Extent, Extent] | None = None

    def __post_init__(self) -> None:
        if (self.name == "dense") != (self.block is None):
            raise ValueError(f"the scheme {self.name} cannot have the block {self.block}")
        if self.block and self.pack_factor == 2 and (self.block[0] != 1 or self.block[1] % 2):
            raise ValueError(f"{self.name} has groups of even size in a row, not {self.block}")

    @property
    def pack_factor(self) -> int:
        """How many weights one element of a matrix's field holds."""
        return 1 if self.name in ("dense", "fp8") else 2

    def field_specs(self, rows: int, columns: int) -> dict[str, FieldSpec]:
        """The fields of a `[rows, columns]` projection, by the suffix after its name."""
        bias = {"_bias": FieldSpec(FLOATS, (rows,), optional=True)}
        if self.block is None:
            return {"": FieldSpec(FLOATS, (rows, columns))} | bias
        if columns % self.pack_factor:
            raise ValueError(f"{self.name} needs rows of even length, not {columns}")
        grid = (-(-rows // self.block[0]), -(-columns // self.block[1]))
        dtype = "F8_E4M3" if self.name == "fp8" else "U8"
        specs = {
            "": FieldSpec((dtype,), (rows, columns // self.pack_factor)),
            "_scale": FieldSpec(_SCALE_DTYPES[self.name], grid),
        }
        if self.name == "int4":
            specs["_zero"] = FieldSpec(("U8",), grid, optional=True)
        if self.name == "nvfp4":
            specs["_global_scale"] = FieldSpec(("F32",), (1,))
        return specs | bias

    def check_fields(self, fields: Shapes, matrices: Mapping[str, tuple[int, int]]) -> None:
        """A field that a reader skipped would change the answer, so none may be unknown."""
        unknown = set(fields)
        for name, shape in matrices.items():
            for key, spec in self.field_specs(*shape).items():
                if name + key in fields:
                    spec.check(name + key, *fields[name + key])
                    unknown.remove(name + key)
                elif not spec.optional:
                    raise ValueError(f"{self.name} experts need the field {name + key!r}")
        if unknown:
            raise ValueError(f"{self.name} experts have no field {min(unknown)!r} that we know")


DENSE = Scheme("dense")
_SCALE_DTYPES = {"fp8": ("F32",), "int4": FLOATS[:3], "nvfp4": ("F8_E4M3",), "mxfp4": ("U8",)}


class Field(msgspec.Struct, frozen=True):
    offset: U32
    dtype: str
    shape: tuple[Size, ...]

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
        """Kernels rely on the alignment, and fields must not overlap."""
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
        if not gate or self.fields["up"] != Field(gate.end, gate.dtype, gate.shape):
            return {}
        return {"gate_up": Field(gate.offset, gate.dtype, (2 * gate.shape[0], gate.shape[1]))}


def checksum_of(body: Iterable[Piece]) -> int:
    checksum = 0
    for piece in body:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def matrix_shapes(inter: int, hidden: int, gated: bool = True) -> dict[str, tuple[int, int]]:
    gate = {"gate": (inter, hidden)} if gated else {}
    return gate | {"up": (inter, hidden), "down": (hidden, inter)}


def fields_layout(shapes: Shapes) -> RecordLayout:
    """Places the fields one after another, with no padding between gate and up."""
    fields, end = dict[str, Field](), HEADER_BYTES
    for name, (dtype, shape) in shapes.items():
        joined = [*fields, name] == ["gate", "up"]
        fields[name] = Field(end if joined else round_up(end, FIELD_ALIGN), dtype, shape)
        end = fields[name].end
    return RecordLayout(round_up(end, RECORD_ALIGN), fields)


def nvfp4_layout(inter: int, hidden: int, group: int, align: int, block: int) -> RecordLayout:
    """Computes the offsets of Metrale's store as Metrale does."""
    fields = {
        "has_input_scale": Field(28, "I32", (1,)),
        "weight_scale_2": Field(32, "F32", (3,)),
        "input_scale": Field(44, "F32", (3,)),
    }
    end = HEADER_BYTES
    for name, (n, k) in matrix_shapes(inter, hidden).items():
        for part, dtype, per_byte in (("packed", "U8", 2), ("scale", "F8_E4M3", group)):
            shape = (k // per_byte, n) if k % per_byte == 0 else (k * n // per_byte,)
            field = fields[f"{name}_{part}"] = Field(round_up(end, align), dtype, shape)
            end = field.end
    return RecordLayout(round_up(round_up(end, align), block), fields)
