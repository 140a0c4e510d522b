"""Dequantise weights: a tile at a time in registers, or a whole matrix in torch.

    weight[n, k] = code[n, k] * (scale[n // block[0], k // block[1]] * global_scale)

| scheme | code                      | scale                          |
|--------|---------------------------|--------------------------------|
| fp8    | E4M3                      | any float                      |
| int4   | a nibble, less its zero   | any float                      |
| nvfp4  | a nibble, E2M1            | E4M3, and a global scale       |
| mxfp4  | a nibble, E2M1            | E8M0: 2 ** (byte - 127)        |

A byte's low nibble is the even column. E4M3 and E2M1 are moved into a wider float's fields, which
keeps subnormals, works before sm_89, and is many times faster than torch's cast on a CPU. E4M3's
NaN, which no quantiser writes, comes out as 480.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

FOUR_BIT = ("int4", "nvfp4", "mxfp4")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Matrices(NamedTuple):
    """One projection, `[N, K]`, of each of many experts. The tensors may have any strides."""

    weight: torch.Tensor  # [..., N, K], or in four bits uint8 [..., N, K / 2]
    scheme: str = "dense"
    scale: torch.Tensor | None = None  # [..., ceil(N / block[0]), ceil(K / block[1])]
    block: tuple[int, int] = (1, 1)
    zero: torch.Tensor | None = None  # uint8, shaped like `scale`; without it, 8
    global_scale: torch.Tensor | None = None  # [..., 1]
    bias: torch.Tensor | None = None  # [..., N]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.weight.shape[-2:]
        return rows, 2 * columns if self.scheme in FOUR_BIT else columns

    def at(self, index: int) -> "Matrices":
        """Views of one expert's matrix."""
        parts: Any = (part[index] if isinstance(part, torch.Tensor) else part for part in self)
        return Matrices(*parts)

    @property
    def has_whole_words(self) -> bool:
        """Whether the weights are quantised, and each row is a run of aligned 32-bit words."""
        *strides, last = self.weight.stride()
        if self.scale is None or last != 1:
            return False
        start = self.weight.data_ptr(), self.weight.storage_offset()
        return not any(size % 4 for size in (*start, self.weight.shape[-1], *strides))

    def pointers(self, as_words: bool) -> tuple[torch.Tensor | None, ...]:
        """For a kernel: weight, scale, zero, global scale and bias. FP8 goes as bytes."""
        weight = self.weight.view(torch.uint32) if as_words else self.weight
        return tuple(
            part.view(torch.uint8) if part is not None and part.itemsize == 1 else part
            for part in (weight, self.scale, self.zero, self.global_scale, self.bias)
        )


def strides_of(pointers: tuple[torch.Tensor | None, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple((0,) if part is None else part.stride() for part in pointers)


def expand(matrices: Matrices) -> torch.Tensor:
    """`[..., N, K]`, in float32 unless the weights were never quantised.

    >>> codes, scale = torch.tensor([[0x9F]], dtype=torch.uint8), torch.tensor([[0.5]])
    >>> expand(Matrices(codes, "int4", scale, block=(1, 2)))
    tensor([[3.5000, 0.5000]])
    """
    weight, scheme, scale, block, zero, global_scale, _ = matrices
    if scale is None:
        return weight
    if scheme == "fp8":
        codes, scale = _e4m3_over_256_torch(weight), scale.float() * 256
    elif scheme == "int4":
        codes, scale = _nibbles_torch(weight, _INT4_PAIRS), scale.float()
    elif scheme == "nvfp4":
        codes, scale = _nibbles_torch(weight, _E2M1_PAIRS), _e4m3_over_256_torch(scale) * 256
    elif scheme == "mxfp4":
        codes, scale = _nibbles_torch(weight, _E2M1_PAIRS), _e8m0_torch(scale)
    else:
        raise ValueError(f"there is no quantisation scheme called {scheme!r}")
    if global_scale is not None:
        scale = scale * global_scale.float()[..., None]
    if zero is not None:
        _by_block(torch.Tensor.add_, codes, 8 - zero.float(), block)
    _by_block(torch.Tensor.mul_, codes, scale, block)
    return codes


def _by_block(
    update: Callable, codes: torch.Tensor, values: torch.Tensor, block: tuple[int, int]
) -> None:
    """Updates each block of `codes` with its own one of `values`."""
    rows, columns = codes.shape[-2:]
    width = min(block[1], columns)
    if block[0] > 1:
        values = values.repeat_interleave(min(block[0], rows), -2)[..., :rows, :]
    if columns % width:
        update(codes, values.repeat_interleave(width, -1)[..., :columns])
    else:
        update(codes.unflatten(-1, (-1, width)), values[..., None])


def _pairs(values: tuple[float, ...]) -> torch.Tensor:
    """Each byte's two float32 values, as one int64, so that one look-up finds both."""
    pairs = [[low, high] for high in values for low in values]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu").view(torch.int64).flatten()


_INT4_PAIRS, _E2M1_PAIRS = _pairs(tuple(range(-8, 8))), _pairs(_E2M1)


def _nibbles_torch(packed: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    found = pairs.to(packed.device).index_select(0, packed.int().flatten())
    return found.view(torch.float32).view(*packed.shape[:-1], -1)


def _e4m3_over_256_torch(codes: torch.Tensor) -> torch.Tensor:
    bits = codes.view(torch.int8).to(torch.int16).mul_(128)  # The sign is in bits 15 and 14.
    return bits.bitwise_and_(~0x4000).view(torch.float16).float()


def _e8m0_torch(codes: torch.Tensor) -> torch.Tensor:
    return (codes.view(torch.uint8).int() << 23).clamp_(min=1 << 22).view(torch.float32)


@triton.jit
def add_product(
    sums, x, pointers, slot, rows, steps,
    K: tl.constexpr, STRIDES: tl.constexpr, SCHEME: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    ALL_INSIDE: tl.constexpr,
):  # fmt: skip
    """Adds the product of a tile of weights and `x`, which has been through `in_unpacked_order`.

    Row `rows[i]` gives `BLOCK_K` columns, from `steps[i] * BLOCK_K` on. Those past `K` are
    finite. `pointers` and `STRIDES` are a `Matrices`' own. `slot` is 64 bits wide, and a matrix is
    not. The global scale is left to `finish_sums`.
    """
    ROWS: tl.constexpr = rows.shape[0]
    BLOCK_K: tl.constexpr = x.shape[0]
    rows, steps = rows[:, None], steps[:, None]
    if SCHEME == "dense":
        columns = steps * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tile = _load(pointers, 0, slot, rows, columns, columns < K, STRIDES, ALL_INSIDE)
        sums = _dot(tile.to(x.dtype), x, sums)
    else:
        PER_BYTE: tl.constexpr = 1 if SCHEME == "fp8" else 2
        words = _load_words(
            pointers, slot, rows, steps, K // PER_BYTE, BLOCK_K // PER_BYTE, STRIDES, ALL_INSIDE
        )
        # A run is the largest power of two of columns that always share a scale.
        RUN: tl.constexpr = min(SCALE_BLOCK[1] & -SCALE_BLOCK[1], BLOCK_K)
        runs = steps * (BLOCK_K // RUN) + tl.arange(0, BLOCK_K // RUN)[None, :]
        i, j, inside = rows // SCALE_BLOCK[0], runs // (SCALE_BLOCK[1] // RUN), runs * RUN < K
        scales = _scales(_load(pointers, 1, slot, i, j, inside, STRIDES, ALL_INSIDE), SCHEME)
        # Where bfloat16 holds both factors exactly, one instruction multiplies two weights.
        IN_BFLOAT16: tl.constexpr = tl.bfloat16 == x.dtype and (
            SCHEME == "nvfp4" or SCHEME == "mxfp4" or pointers[1].dtype.element_ty == tl.bfloat16
        )
        DTYPE: tl.constexpr = x.dtype if IN_BFLOAT16 or RUN == BLOCK_K else tl.float32
        codes = _codes(words, SCHEME, DTYPE).reshape(ROWS, BLOCK_K // RUN, RUN)
        if pointers[2] is not None:
            zeros = _load(pointers, 2, slot, i, j, inside, STRIDES, ALL_INSIDE)
            codes += (8 - zeros.to(tl.float32)).to(DTYPE)[:, :, None]
        if RUN == BLOCK_K:  # There are fewer sums than weights, and scaling them rounds less.
            tile = in_unpacked_order(codes.reshape(ROWS, BLOCK_K), 1, SCHEME)
            # Without the reshape, Triton 3.6 loads a row's scale again for each of its sums.
            sums += _dot(tile, x, tl.zeros_like(sums)) * scales.reshape(ROWS)[:, None]
        else:
            tile = (codes * scales.to(DTYPE)[:, :, None]).reshape(ROWS, BLOCK_K).to(x.dtype)
            sums = _dot(in_unpacked_order(tile, 1, SCHEME), x, sums)
    return sums


@triton.jit
def _dot(weights, x, sums):
    """If `x` holds its inputs once for each split of K, each split has a product of its own."""
    SPLITS: tl.constexpr = x.shape[1] // sums.shape[1]
    if SPLITS == 1:
        sums = tl.dot(weights, x, sums, input_precision="ieee")
    else:
        weights = weights.reshape(SPLITS, weights.shape[0] // SPLITS, weights.shape[1])
        x = x.reshape(x.shape[0], SPLITS, sums.shape[1]).permute(1, 0, 2)
        split = sums.reshape(SPLITS, weights.shape[1], sums.shape[1])
        sums = tl.dot(weights, x, split, input_precision="ieee").reshape(sums.shape)
    return sums


@triton.jit
def in_unpacked_order(tile, K_AXIS: tl.constexpr, SCHEME: tl.constexpr):
    """Reorders K so that no code moves once it is unpacked. A product stays the same.

    Tensor cores take two adjacent columns from one register, which `_codes` fills from the two
    halves of a word. How many columns in a row Triton gives a thread varies, so a word's pairs go
    far apart, where they all reach the thread that loaded it.
    """
    PAIRS: tl.constexpr = 2 if SCHEME == "fp8" else 4
    HALVES: tl.constexpr = tile.shape[K_AXIS] // PAIRS
    if SCHEME == "dense":
        parts = tile
    elif K_AXIS == 0:  # Triton 3.6 fails on sm_100 if the inputs are transposed afterwards.
        parts = tile.reshape(HALVES, PAIRS, tile.shape[1]).permute(1, 0, 2)
    else:
        parts = tile.reshape(tile.shape[0], HALVES, PAIRS).permute(0, 2, 1)
    return parts.reshape(tile.shape)


@triton.jit
def finish_sums(sums, pointers, slot, rows, STRIDES: tl.constexpr):
    """Applies the global scale and the bias to `sums`, which is `[rows, any]`."""
    if pointers[3] is not None:
        sums *= tl.load(pointers[3] + slot * STRIDES[3][0])
    if pointers[4] is not None:
        bias = tl.load(pointers[4] + slot * STRIDES[4][0] + rows * STRIDES[4][1])
        sums += bias.to(tl.float32)[:, None]
    return sums


@triton.jit
def _load(
    bases, FIELD: tl.constexpr, slot, rows, columns, inside,
    STRIDES: tl.constexpr, ALL_INSIDE: tl.constexpr,
):  # fmt: skip
    """It takes every field's strides, because Triton 3.6 cannot pass on one inner tuple."""
    ROW: tl.constexpr = STRIDES[FIELD][1]
    COLUMN: tl.constexpr = STRIDES[FIELD][2]
    pointers = bases[FIELD] + slot * STRIDES[FIELD][0] + (rows * ROW + columns * COLUMN)
    if ROW > 1 and ROW < COLUMN:
        # These are every other row of a transposed matrix. With nothing contiguous, Triton would
        # spread lanes along the last dimension.
        tile = (tl.load(pointers.T) if ALL_INSIDE else tl.load(pointers.T, inside.T, other=0)).T
    else:
        tile = tl.load(pointers) if ALL_INSIDE else tl.load(pointers, inside, other=0)
    return tile


@triton.jit
def _load_words(
    pointers, slot, rows, steps,
    ROW_BYTES: tl.constexpr, BLOCK_BYTES: tl.constexpr, STRIDES: tl.constexpr,
    ALL_INSIDE: tl.constexpr,
):  # fmt: skip
    first = steps * (BLOCK_BYTES // 4) + tl.arange(0, BLOCK_BYTES // 4)[None, :]
    if pointers[0].dtype.element_ty == tl.uint8:
        words = tl.zeros(first.shape, tl.uint32)
        for byte in tl.static_range(4):
            columns = 4 * first + byte
            part = _load(pointers, 0, slot, rows, columns, columns < ROW_BYTES, STRIDES, ALL_INSIDE)
            words |= part.to(tl.uint32) << 8 * byte
    else:
        words = _load(pointers, 0, slot, rows, first, first < ROW_BYTES // 4, STRIDES, ALL_INSIDE)
    return words


@triton.jit
def _codes(words, SCHEME: tl.constexpr, DTYPE: tl.constexpr):
    """Each row's codes in the order of its columns, spread over several dimensions."""
    codes = tl.join(_pair(words, 0, SCHEME, DTYPE), _pair(words, 1, SCHEME, DTYPE))
    if SCHEME != "fp8":
        later = tl.join(_pair(words, 2, SCHEME, DTYPE), _pair(words, 3, SCHEME, DTYPE))
        codes = tl.join(codes, later).permute(0, 1, 3, 2)
    return codes


@triton.jit
def _pair(words, NTH: tl.constexpr, SCHEME: tl.constexpr, DTYPE: tl.constexpr):
    """The `NTH` code in each half of a word, so that each instruction serves two weights."""
    if SCHEME == "fp8":
        codes = words << 8 * (1 - NTH)
        if tl.bfloat16 == DTYPE:
            pair = _halves((codes & 0x80008000) | (codes >> 4 & 0x07F007F0), DTYPE) * 2.0**120
        else:
            pair = _halves((codes & 0x80008000) | (codes >> 1 & 0x3F803F80), tl.float16) * 2.0**8
    elif SCHEME == "int4":
        # Where a float's last bit is worth 1, an integer can be written into its last bits.
        codes = (words >> 4 * NTH) & 0x000F000F
        if tl.bfloat16 == DTYPE:
            pair = _halves(codes | 0x43004300, DTYPE) - 136.0
        else:
            pair = _halves(codes | 0x64006400, tl.float16) - 1032.0
    elif tl.bfloat16 == DTYPE:
        # One copy of an E2M1 nibble gives the sign, and another the exponent and mantissa.
        codes = (words >> 8 * (NTH // 2)) & (0x000F000F << 4 * (NTH % 2))
        pair = _halves(codes * (0x1040 >> 4 * (NTH % 2)) & 0x81C081C0, DTYPE) * 2.0**126
    else:
        codes = words << 4 * (3 - NTH)
        pair = _halves((codes & 0x80008000) | (codes >> 3 & 0x0E000E00), tl.float16) * 2.0**14
    return pair.to(DTYPE)


@triton.jit
def _halves(words, DTYPE: tl.constexpr):
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _scales(stored, SCHEME: tl.constexpr):
    if SCHEME == "nvfp4":
        scales = e4m3_over_256(stored).to(tl.float32) * 256
    elif SCHEME == "mxfp4":
        scales = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def e4m3_over_256(codes):
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7  # The sign is in bits 15 and 14.
    return (bits & ~0x4000).to(tl.float16, bitcast=True)
