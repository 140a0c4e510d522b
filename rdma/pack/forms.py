"""The forms in which checkpoints ship a matrix, and how each becomes a record's fields.

A matrix's tensors go by their *suffix*: `down_proj.weight_scale`, `down_proj_scale` and
`down_proj.scale` all have the suffix "scale", and `down_proj.weight` has none. So does
`weight_scale_inv`, which inverts the quantiser's factor and so multiplies as the others do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.store.schemes import DENSE, FLOATS, Scheme

SUFFIX = r"(?:[._]weight)?(?:[._](?P<suffix>\w+?)(?:_inv)?)?$"
# Activations stay in the model's dtype, so their scales have no use.
ACTIVATION_SCALES = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}
)

Parts = dict[str, Array]  # one projection's fields, under the keys of `Scheme.parts`


@dataclass(frozen=True)
class Form:
    """Plain floats, and the base of the quantised forms."""

    scheme: Scheme = DENSE
    codes: ClassVar[str] = ""  # the suffix of the matrix itself
    code_dtypes: ClassVar[tuple[str, ...]] = FLOATS
    code_dims: ClassVar[int] = 2
    needed: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ("bias",)

    def fault(self, dtypes: Mapping[str, str]) -> str | None:
        """Why tensors with these suffixes and dtypes are no matrix in this form."""
        if unknown := dtypes.keys() - {self.codes, *self.needed, *self.optional}:
            return f"{self.scheme.name} weights have no {min(unknown) or 'plain weight'!r}"
        if absent := {self.codes, *self.needed} - dtypes.keys():
            return f"it lacks the {min(absent) or 'weight'!r} of {self.scheme.name} weights"
        if dtypes[self.codes] not in self.code_dtypes:
            return f"{self.scheme.name} weights cannot be {dtypes[self.codes]}"
        return None

    def parts(self, tensors: Mapping[str, Array]) -> Parts:
        return self._weights(tensors) | ({"_bias": tensors["bias"]} if "bias" in tensors else {})

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        return {"": tensors[""]}


class Fp8Blocks(Form):
    code_dtypes, needed = ("F8_E4M3",), ("scale",)

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        scales = tensors["scale"].floats()
        if scales.shape[1::2] == (1, 1):  # ModelOpt keeps the axes along a block.
            scales = scales[:, 0, :, 0]
        return {"": tensors[""], "_scale": Array.of_floats(scales)}


class Fp8Rows(Fp8Blocks):
    """A scale for each row, or one for the matrix, which each row then gets."""

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        scales = tensors["scale"].floats()
        if scales.size == 1:
            scales = scales.repeat(len(tensors[""].bits))
        by_row = scales[:, None] if scales.ndim == 1 else scales
        return {"": tensors[""], "_scale": Array.of_floats(by_row)}


class PackedInt4(Form):
    """An int32 holds eight weights, each plus 8, from its low end: as bytes, our own order."""

    codes, code_dtypes = "packed", ("I32",)
    needed, optional = ("scale",), ("shape", "zero_point", "bias")

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        codes = tensors["packed"].bits
        columns = int(tensors["shape"].bits.flat[-1]) if "shape" in tensors else 8 * codes.shape[1]
        if columns % 2 or codes.shape[1] != -(-columns // 8):
            raise ValueError(f"{codes.shape[1]} words cannot be taken as {columns} weights")
        parts = {"": Array("U8", _bytes(codes)[:, : columns // 2]), "_scale": tensors["scale"]}
        if zero := tensors.get("zero_point"):
            # Early releases of compressed-tensors left them unpacked.
            zeros = zero.bits + 8 if zero.dtype == "I8" else _nibbles(zero)
            parts["_zero"] = Array("U8", zeros[: len(codes)])
        return parts


class Awq(Form):
    """All is transposed, and eight rows share a word, with the even ones in its low half."""

    codes, code_dtypes, needed = "qweight", ("I32",), ("scales", "qzeros")
    _PLACES = (0, 4, 1, 5, 2, 6, 3, 7)

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        codes = _nibbles(tensors["qweight"].transposed(), self._PLACES)
        if codes.shape[1] % 2:
            raise ValueError(f"int4 needs rows of even length, not {codes.shape[1]}")
        return {
            "": Array("U8", codes[:, 0::2] | (codes[:, 1::2] << 4)),
            "_scale": tensors["scales"].transposed(),
            "_zero": Array("U8", _nibbles(tensors["qzeros"].transposed(), self._PLACES)),
        }


@dataclass(frozen=True)
class Gptq(Form):
    """`PackedInt4`, transposed. Version 1 stores each zero point less one."""

    version: int = 1
    symmetric: bool = True
    codes, code_dtypes = "qweight", ("I32",)
    needed, optional = ("scales", "qzeros"), ("g_idx", "bias")

    def parts(self, tensors: Mapping[str, Array]) -> Parts:
        """AutoGPTQ saves a bias of zeros for a layer that has none."""
        parts = super().parts(tensors)
        return {key: part for key, part in parts.items() if key != "_bias" or part.bits.any()}

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        assert self.scheme.block
        codes, order = _bytes(tensors["qweight"].bits.T), tensors.get("g_idx")
        in_order = np.arange(2 * codes.shape[1]) // self.scheme.block[1]
        if order and not np.array_equal(order.bits, in_order):
            raise ValueError("its g_idx is not its groups in order, as with desc_act")
        words = tensors["qzeros"].transposed()
        if self.version == 1 and words.dtype == "I32":
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
            words = words.holding(words.bits + 0x11111111)
        zeros = _nibbles(words)[: len(codes)]
        parts = {"": Array("U8", codes), "_scale": tensors["scales"].transposed()}
        if not self.symmetric:
            return parts | {"_zero": Array("U8", zeros)}
        if (zeros != 8).any():
            raise ValueError(f"its qzeros are not those of symmetric GPTQ, version {self.version}")
        return parts


def _bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)


def _nibbles(words: Array, places: Sequence[int] = range(8)) -> np.ndarray:
    """Each row of words becomes eight rows, the i-th from the nibble `places[i]`."""
    if words.dtype != "I32" or words.bits.ndim != 2:
        raise ValueError(f"zero points cannot be {words.dtype} {list(words.bits.shape)}")
    shifts = 4 * np.array(places, np.uint32)[:, None]
    nibbles = (np.ascontiguousarray(words.bits)[:, None] >> shifts).astype(np.uint8) & 15
    return nibbles.reshape(-1, words.bits.shape[1])


class Nvfp4(Form):
    """As ModelOpt writes it."""

    code_dtypes, needed = ("U8",), ("scale", "scale_2")

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        overall = Array.of_floats(self._global_scale(tensors).reshape(-1))
        return {"": tensors[self.codes], "_scale": tensors["scale"], "_global_scale": overall}

    def _global_scale(self, tensors: Mapping[str, Array]) -> np.ndarray:
        return tensors["scale_2"].floats()


class PackedNvfp4(Nvfp4):
    """compressed-tensors divides by its global scale."""

    codes, needed = "packed", ("scale", "global_scale")

    def _global_scale(self, tensors: Mapping[str, Array]) -> np.ndarray:
        return np.reciprocal(tensors["global_scale"].floats())


class Mxfp4(Form):
    """As DeepSeek-V4 has it."""

    code_dtypes: ClassVar[tuple[str, ...]] = ("I8", "U8")
    needed = ("scale",)

    def _weights(self, tensors: Mapping[str, Array]) -> Parts:
        codes, scales = tensors[self.codes].bits, tensors[self.needed[0]]
        if scales.dtype == "F8_E8M0":
            scales = Array("U8", scales.bits)
        return {"": Array("U8", codes.reshape(len(codes), -1)), "_scale": scales}


class Mxfp4Blocks(Mxfp4):
    """gpt-oss's `blocks` is `[rows, groups, 16]`, though the model multiplies by its transpose."""

    codes, code_dtypes, code_dims, needed = "blocks", ("U8",), 3, ("scales",)
