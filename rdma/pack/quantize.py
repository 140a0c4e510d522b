"""`pack --quantize`: rounds a matrix of floats to FP8 or INT4, with no calibration data."""

import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.store.records import Scheme

SCHEMES = {"fp8": Scheme("fp8", (128, 128)), "int4": Scheme("int4", (1, 32))}

_BAND = 128  # Rows are rounded one block at a time, which fits in the CPU's cache.
_E4M3_MAX, _E4M3_LEAST_NORMAL = 448.0, 2.0**-6
# Where a group's largest weight may fall, in steps. Past 8 it is clipped, and the rest gain.
_INT4_REACHES = (7.4, 8.0, 8.6)


def quantize(matrix: Array, scheme: Scheme) -> dict[str, Array]:
    """The matrix's fields under one of `SCHEMES`."""
    assert scheme.block
    rows, columns = matrix.bits.shape
    specs, width = scheme.field_specs(rows, columns), scheme.block[1]
    bands = []
    for start in range(0, rows, _BAND):
        band = matrix.with_bits(matrix.bits[start : start + _BAND]).floats()
        if not np.isfinite(band).all():
            raise ValueError("it holds an infinity or a NaN")
        groups = np.pad(band, ((0, 0), (0, -columns % width))).reshape(len(band), -1, width)
        bands.append(_to_fp8(groups) if scheme.name == "fp8" else _to_int4(groups))
    codes, scales = map(np.concatenate, zip(*bands, strict=True))
    return {
        "": Array(specs[""].dtypes[0], codes.reshape(rows, -1)[:, : specs[""].shape[1]]),
        "_scale": Array(specs["_scale"].dtypes[0], scales),
    }


def _to_fp8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.abs(groups)
    scales = np.maximum(sizes.max(axis=(0, 2)) / _E4M3_MAX, np.finfo(np.float32).tiny)
    sizes /= scales[:, None]
    codes = e4m3_codes(sizes) | (np.signbit(groups).view(np.uint8) << 7)
    return codes, scales[None].view(np.uint32)


def e4m3_codes(sizes: np.ndarray) -> np.ndarray:
    """The nearest E4M3 to each float32 from 0 to 448."""
    codes = _round_bits(sizes.view(np.uint32), 20) - ((127 - 7) << 3)
    subnormal = sizes < _E4M3_LEAST_NORMAL
    codes[subnormal] = np.rint(sizes[subnormal] * (8 / _E4M3_LEAST_NORMAL))
    return codes.astype(np.uint8)


def _to_int4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps run from -8 to 7, so the scale's sign sends the largest weight to the longer side."""
    largest = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    units = groups / _nonzero(largest)
    fits, gains = [], []
    for reach in _INT4_REACHES:
        steps = _steps(units * -reach)
        overlap, norm = np.einsum("...k,...k", steps, units), np.einsum("...k,...k", steps, steps)
        fits.append(overlap / _nonzero(norm))  # the scale with the least squared error
        gains.append(overlap * fits[-1])
    best = np.choose(np.argmax(gains, axis=0), fits) * largest[..., 0]
    scales = Array("BF16", _round_bits(best.view(np.uint32), 16).astype(np.uint16))
    nibbles = (_steps(groups / _nonzero(scales.floats())[..., None]) + 8).astype(np.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales.bits


def _steps(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values, out=values), -8, 7, out=values)


def _nonzero(divisors: np.ndarray) -> np.ndarray:
    return np.where(divisors == 0, np.float32(1), divisors)


def _round_bits(bits: np.ndarray, dropped: int) -> np.ndarray:
    """Drops the low bits, rounding to the nearest and a tie to even."""
    return (bits + (((bits >> dropped) & 1) + ((1 << dropped - 1) - 1))) >> dropped
