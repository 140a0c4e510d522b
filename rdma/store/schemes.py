"""How a record's fields make an expert's matrices: as plain floats, or quantised."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

DenseDtype = Literal["BF16", "F16", "F32", "F64"]
FLOATS: tuple[str, ...] = get_args(DenseDtype)
PROJECTIONS = ("gate", "up", "down")
WHOLE_ROW = 1 << 30  # a block's width, where a row has one scale whatever its length

Extent = Annotated[int, Meta(ge=1, lt=1 << 31)]
Shapes = Mapping[str, tuple[str, tuple[int, ...]]]  # each field's dtype and shape


class Part(NamedTuple):
    """One of a projection's fields."""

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
        if self.block and self.per_element == 2 and (self.block[0] != 1 or self.block[1] % 2):
            raise ValueError(f"{self.name} has groups of even size in a row, not {self.block}")

    @property
    def per_element(self) -> int:
        """How many weights one element of a matrix's field holds."""
        return 1 if self.name in ("dense", "fp8") else 2

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        """The fields of a `[rows, columns]` projection, by what follows its name."""
        bias = {"_bias": Part(FLOATS, (rows,), optional=True)}
        if self.block is None:
            return {"": Part(FLOATS, (rows, columns))} | bias
        if columns % self.per_element:
            raise ValueError(f"{self.name} needs rows of even length, not {columns}")
        grid = (-(-rows // self.block[0]), -(-columns // self.block[1]))
        codes = Part(
            ("F8_E4M3" if self.name == "fp8" else "U8",), (rows, columns // self.per_element)
        )
        scales = {
            "fp8": {"_scale": Part(("F32",), grid)},
            "int4": {"_scale": Part(FLOATS[:3], grid), "_zero": Part(("U8",), grid, optional=True)},
            "nvfp4": {"_scale": Part(("F8_E4M3",), grid), "_global_scale": Part(("F32",), (1,))},
            "mxfp4": {"_scale": Part(("U8",), grid)},
        }
        return {"": codes} | scales[self.name] | bias

    def check_fields(self, fields: Shapes, inter: int, hidden: int) -> None:
        """A field that a reader skipped would change the answer, so none may be unknown."""
        known = set()
        for name in PROJECTIONS[0 if "gate" in fields else 1 :]:
            shape = (hidden, inter) if name == "down" else (inter, hidden)
            self.check_matrix(name, fields, *shape)
            known |= {name + key for key in self.parts(*shape)}
        if unknown := fields.keys() - known:
            raise ValueError(f"{self.name} experts have no field {min(unknown)!r} that we know")

    def check_matrix(self, name: str, fields: Shapes, rows: int, columns: int) -> None:
        for key, part in self.parts(rows, columns).items():
            if name + key in fields:
                part.check(name + key, *fields[name + key])
            elif not part.optional:
                raise ValueError(f"{self.name} experts need the field {name + key!r}")


DENSE = Scheme("dense")
