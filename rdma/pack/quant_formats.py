"""The quantisation formats of checkpoints, and how each converts to a record's fields.

`from_quantization_config` gives a checkpoint's `QuantFormat`: the layouts that its matrices may
have. A matrix's own tensors show which of those it has, so no `ignore` patterns are matched.

A matrix's tensors go by their *suffix*: `down_proj.weight_scale`, `down_proj_scale` and
`down_proj.scale` all have the suffix "scale", and `down_proj.weight` has none.
`weight_scale_inv` also counts as "scale", because it multiplies the codes as the others do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, ClassVar

import msgspec
import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.store.records import DENSE, FLOATS, WHOLE_ROW, Extent, Scheme

SUFFIX = r"(?:[._]weight)?(?:[._](?P<suffix>\w+?)(?:_inv)?)?$"
# Activations stay in the model's dtype, so their scales have no use.
ACTIVATION_SCALES = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}
)

Tensors = Mapping[str, Array]  # one matrix's tensors in a checkpoint, by suffix
Parts = dict[str, Array]  # one projection's fields, under the keys of `Scheme.field_specs`


@dataclass(frozen=True)
class MatrixLayout:
    """How a checkpoint saves one matrix. This base class is for plain floats."""

    scheme: Scheme = DENSE
    codes: ClassVar[str] = ""  # the suffix of the matrix itself
    code_dtypes: ClassVar[tuple[str, ...]] = FLOATS
    code_dims: ClassVar[int] = 2
    needed: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ("bias",)

    def fault(self, dtypes: Mapping[str, str]) -> str | None:
        """Says why tensors with these suffixes and dtypes are not in this layout, or None."""
        if unknown := dtypes.keys() - {self.codes, *self.needed, *self.optional}:
            return f"{self.scheme.name} weights have no {min(unknown) or 'plain weight'!r}"
        if absent := {self.codes, *self.needed} - dtypes.keys():
            return f"it lacks the {min(absent) or 'weight'!r} of {self.scheme.name} weights"
        if dtypes[self.codes] not in self.code_dtypes:
            return f"{self.scheme.name} weights cannot be {dtypes[self.codes]}"
        return None

    def convert(self, tensors: Tensors, name: str) -> Parts:
        """Returns the matrix's fields. Raises ValueError if its scales are for other blocks."""
        parts = self._weights(tensors)
        rows, columns = parts[""].bits.shape
        specs = self.scheme.field_specs(rows, columns * self.scheme.pack_factor)
        for key in ("_scale", "_zero"):
            if part := parts.get(key):
                specs[key].check(name + key, part.dtype, part.bits.shape)
        return parts | ({"_bias": tensors["bias"]} if "bias" in tensors else {})

    def _weights(self, tensors: Tensors) -> Parts:
        return {"": tensors[""]}


class Fp8Blocks(MatrixLayout):
    """FP8 with a scale for each block."""

    code_dtypes, needed = ("F8_E4M3",), ("scale",)

    def _weights(self, tensors: Tensors) -> Parts:
        scales = tensors["scale"].floats()
        if scales.shape[1::2] == (1, 1):  # ModelOpt keeps the axes along a block.
            scales = scales[:, 0, :, 0]
        return {"": tensors[""], "_scale": Array.of_floats(scales)}


class Fp8Rows(Fp8Blocks):
    """FP8 with a scale for each row. A per-tensor scale is repeated for each row."""

    def _weights(self, tensors: Tensors) -> Parts:
        scales = tensors["scale"].floats()
        if scales.size == 1:
            scales = scales.repeat(len(tensors[""].bits))
        by_row = scales[:, None] if scales.ndim == 1 else scales
        return {"": tensors[""], "_scale": Array.of_floats(by_row)}


class PackedInt4(MatrixLayout):
    """compressed-tensors packs eight weights, each plus 8, into an int32, in our byte order."""

    codes, code_dtypes = "packed", ("I32",)
    needed, optional = ("scale",), ("shape", "zero_point", "bias")

    def _weights(self, tensors: Tensors) -> Parts:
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


class Awq(MatrixLayout):
    """AWQ transposes its tensors. Eight rows share a word, with the even ones in its low half."""

    codes, code_dtypes, needed = "qweight", ("I32",), ("scales", "qzeros")
    _ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

    def _weights(self, tensors: Tensors) -> Parts:
        codes = _nibbles(tensors["qweight"].transposed(), self._ORDER)
        if codes.shape[1] % 2:
            raise ValueError(f"int4 needs rows of even length, not {codes.shape[1]}")
        return {
            "": Array("U8", codes[:, 0::2] | (codes[:, 1::2] << 4)),
            "_scale": tensors["scales"].transposed(),
            "_zero": Array("U8", _nibbles(tensors["qzeros"].transposed(), self._ORDER)),
        }


@dataclass(frozen=True)
class Gptq(MatrixLayout):
    """GPTQ is `PackedInt4`, transposed. Version 1 stores each zero point less one."""

    version: int = 1
    symmetric: bool = True
    codes, code_dtypes = "qweight", ("I32",)
    needed, optional = ("scales", "qzeros"), ("g_idx", "bias")

    def convert(self, tensors: Tensors, name: str) -> Parts:
        """AutoGPTQ saves a bias of zeros for a layer that has none."""
        parts = super().convert(tensors, name)
        return {key: part for key, part in parts.items() if key != "_bias" or part.bits.any()}

    def _weights(self, tensors: Tensors) -> Parts:
        assert self.scheme.block
        codes, order = _bytes(tensors["qweight"].bits.T), tensors.get("g_idx")
        in_order = np.arange(2 * codes.shape[1]) // self.scheme.block[1]
        if order and not np.array_equal(order.bits, in_order):
            raise ValueError("its g_idx is not its groups in order, as with desc_act")
        words = tensors["qzeros"].transposed()
        if self.version == 1 and words.dtype == "I32":
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
            words = words.with_bits(words.bits + 0x11111111)
        zeros = _nibbles(words)[: len(codes)]
        parts = {"": Array("U8", codes), "_scale": tensors["scales"].transposed()}
        if not self.symmetric:
            return parts | {"_zero": Array("U8", zeros)}
        if (zeros != 8).any():
            raise ValueError(f"its qzeros are not those of symmetric GPTQ, version {self.version}")
        return parts


def _bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)


def _nibbles(words: Array, order: Sequence[int] = range(8)) -> np.ndarray:
    """Each row of words becomes eight rows, the i-th from the nibble `order[i]`."""
    if words.dtype != "I32" or words.bits.ndim != 2:
        raise ValueError(f"zero points cannot be {words.dtype} {list(words.bits.shape)}")
    shifts = 4 * np.array(order, np.uint32)[:, None]
    nibbles = (np.ascontiguousarray(words.bits)[:, None] >> shifts).astype(np.uint8) & 15
    return nibbles.reshape(-1, words.bits.shape[1])


class Nvfp4(MatrixLayout):
    """NVFP4 as ModelOpt writes it."""

    code_dtypes, needed = ("U8",), ("scale", "scale_2")

    def _weights(self, tensors: Tensors) -> Parts:
        overall = Array.of_floats(self._global_scale(tensors).reshape(-1))
        return {"": tensors[self.codes], "_scale": tensors["scale"], "_global_scale": overall}

    def _global_scale(self, tensors: Tensors) -> np.ndarray:
        return tensors["scale_2"].floats()


class PackedNvfp4(Nvfp4):
    """compressed-tensors divides by its global scale. Our reciprocal may move the last two bits."""

    codes, needed = "packed", ("scale", "global_scale")

    def _global_scale(self, tensors: Tensors) -> np.ndarray:
        return np.reciprocal(tensors["global_scale"].floats())


class Mxfp4(MatrixLayout):
    """MXFP4 as DeepSeek-V4 saves it."""

    code_dtypes: ClassVar[tuple[str, ...]] = ("I8", "U8")
    needed = ("scale",)

    def _weights(self, tensors: Tensors) -> Parts:
        codes, scales = tensors[self.codes].bits, tensors[self.needed[0]]
        if scales.dtype == "F8_E8M0":
            scales = Array("U8", scales.bits)
        return {"": Array("U8", codes.reshape(len(codes), -1)), "_scale": scales}


class Mxfp4Blocks(Mxfp4):
    """gpt-oss's `blocks` is `[rows, groups, 16]`, though the model multiplies by its transpose."""

    codes, code_dtypes, code_dims, needed = "blocks", ("U8",), 3, ("scales",)


_TAKEN = "FP8, INT4, NVFP4 and MXFP4, in the layouts that docs/weights.md lists"
_FP8_ROWS = Fp8Rows(Scheme("fp8", (1, WHOLE_ROW)))
_MXFP4 = Scheme("mxfp4", (1, 32))


class UnknownScheme(ValueError):
    def __init__(self, name: str) -> None:
        self.feature, self.advice = f"the quantisation {name}", f"it takes {_TAKEN}"
        super().__init__(f"slotwise does not support {self.feature}: {self.advice}")


@dataclass(frozen=True)
class QuantFormat:
    """The layouts that a checkpoint's matrices may have."""

    layouts: tuple[MatrixLayout, ...]

    def layouts_of(self, dtypes: Mapping[str, str]) -> list[MatrixLayout]:
        """The layouts that have these suffixes and dtypes. They differ only in block size."""
        if fitting := [layout for layout in self.layouts if not layout.fault(dtypes)]:
            return fitting
        nearest = max(
            self.layouts, key=lambda layout: dtypes.get(layout.codes) in layout.code_dtypes
        )
        raise ValueError(nearest.fault(dtypes))

    def convert(self, tensors: Tensors, name: str) -> tuple[Scheme, Parts]:
        """Converts one matrix, by the layout whose blocks its scales fit. Errors call it `name`."""
        faults = []
        for layout in self.layouts_of({suffix: array.dtype for suffix, array in tensors.items()}):
            try:
                parts = layout.convert(tensors, name)
            except ValueError as fault:
                faults.append(fault)
            else:
                return layout.scheme, parts
        raise faults[0]


UNQUANTIZED = QuantFormat((MatrixLayout(),))


def from_quantization_config(quantization: Mapping[str, Any] | None) -> QuantFormat:
    """Raises UnknownScheme unless every layout that the config names is one that we know."""
    if not quantization:
        return UNQUANTIZED
    method = str(quantization.get("quant_method", "modelopt")).lower()  # ModelOpt names none.
    if method not in _METHODS or {"load_in_4bit", "load_in_8bit"} & quantization.keys():
        raise UnknownScheme(repr(quantization.get("quant_method", "bitsandbytes")))
    try:
        settings = {**quantization, **quantization.get("quantization", {})}
        layouts = tuple(dict.fromkeys(_METHODS[method](settings)))
    except (msgspec.ValidationError, TypeError) as fault:
        raise ValueError(f"the quantization_config of {method} is damaged: {fault}") from None
    if not layouts:
        raise UnknownScheme(f"{method!r} with no quantised weights")
    # Blocks of nearly one size could give a matrix the same number of scales.
    for one, other in permutations((layout.scheme for layout in layouts), 2):
        sizes = zip(one.block or (), other.block or (), strict=True)
        if one.name == other.name and any(a < b < 2 * a for a, b in sizes):
            raise UnknownScheme(f"{method!r} in blocks of both {one.block} and {other.block}")
    return QuantFormat(layouts)


def _int4(group_size: int) -> Scheme:
    if group_size != -1 and not 0 < group_size <= WHOLE_ROW:
        raise UnknownScheme(f"INT4 in groups of {group_size}")
    return Scheme("int4", (1, WHOLE_ROW if group_size == -1 else group_size))


def _fp8(settings: dict[str, Any]) -> Iterator[MatrixLayout]:
    block = msgspec.convert(settings.get("weight_block_size"), tuple[Extent, Extent] | None)
    yield Fp8Blocks(Scheme("fp8", block)) if block else _FP8_ROWS
    yield Mxfp4(_MXFP4)  # DeepSeek-V4 says so only outside its quantization_config.


class _Int4Settings(msgspec.Struct):
    """What AutoAWQ, AutoGPTQ and GPTQModel say."""

    bits: float = 4
    group_size: int = 128
    version: str | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    backend: str | None = None
    is_marlin_format: bool = False
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    dynamic: dict[str, dict[str, Any] | bool] | None = None


def _int4_settings(method: str, settings: dict[str, Any]) -> list[_Int4Settings]:
    """The base settings, and each override in `dynamic`. "-:" marks layers left unquantised."""
    dynamic = msgspec.convert(settings, _Int4Settings).dynamic or {}
    changes = (c for name, c in dynamic.items() if isinstance(c, dict) and name[:2] != "-:")
    variants = [msgspec.convert(settings | change, _Int4Settings) for change in ({}, *changes)]
    for each in variants:
        if each.bits != 4:
            raise UnknownScheme(f"{method!r} in {each.bits:g} bits")
    return variants


def _awq(settings: dict[str, Any]) -> Iterator[MatrixLayout]:
    for each in _int4_settings("awq", settings):
        packing = (each.version or each.checkpoint_format or each.format or "gemm").lower()
        if packing != "gemm" or each.backend == "llm-awq":
            raise UnknownScheme(f"'awq' as {each.backend if packing == 'gemm' else packing}")
        yield Awq(_int4(each.group_size))


def _gptq(settings: dict[str, Any]) -> Iterator[MatrixLayout]:
    variants = _int4_settings("gptq", settings)
    for each in variants:
        packing = "marlin" if each.is_marlin_format else each.checkpoint_format or each.format
        if not (version := {"gptq": 1, "gptq_v2": 2}.get((packing or "gptq").lower())):
            raise UnknownScheme(f"'gptq' as {packing}")
        if each.desc_act and each.group_size != -1 and not each.static_groups:
            raise UnknownScheme("'gptq' with desc_act")  # Each matrix has its own order of columns.
        yield Gptq(_int4(each.group_size), version, all(other.sym for other in variants))


class _Weights(msgspec.Struct):
    """What compressed-tensors and ModelOpt say of a group of layers, with their defaults."""

    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Extent, Extent] | str | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(settings: dict[str, Any]) -> Iterator[MatrixLayout]:
    config = msgspec.convert(settings, _CompressedTensors)
    if config.transform_config:
        raise UnknownScheme("'compressed-tensors' with a transform_config")
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise UnknownScheme(f"'compressed-tensors' as {sparse}")
    for group in (config.config_groups or {}).values():
        if group.weights:
            yield _compressed_layout(group.format or config.format, group.weights)


def _compressed_layout(packing: str | None, weights: _Weights) -> MatrixLayout:
    if weights.actorder in ("group", "dynamic", True):  # Each matrix has its own g_idx.
        raise UnknownScheme(f"'compressed-tensors' with actorder={weights.actorder!r}")
    size, block = weights.group_size or 0, weights.block_structure
    strategy = weights.strategy or ("group" if size > 0 else "channel")
    match packing, (kind := f"{weights.type}{weights.num_bits}"), strategy:
        case "pack-quantized", "int4", "group" | "channel":
            return PackedInt4(_int4(size if strategy == "group" else -1))
        case "float-quantized" | "naive-quantized", "float8", "channel" | "tensor":
            return _FP8_ROWS
        case "float-quantized" | "naive-quantized", "float8", "block" if isinstance(block, tuple):
            return Fp8Blocks(Scheme("fp8", block))
        case "nvfp4-pack-quantized", "float4", "tensor_group" if size > 0:
            return PackedNvfp4(Scheme("nvfp4", (1, size)))
    raise UnknownScheme(f"'compressed-tensors' as {packing} {kind} by {strategy}")


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Extent | None = None
    config_groups: dict[str, _Group] | None = None
    quantized_layers: "dict[str, _ModelOpt] | None" = None


def _modelopt(settings: dict[str, Any]) -> Iterator[MatrixLayout]:
    config = msgspec.convert(settings, _ModelOpt)
    mixed = (config.quant_algo or "").upper() == "MIXED_PRECISION" and config.quantized_layers
    return map(_modelopt_layout, mixed.values() if mixed else [config])


def _modelopt_layout(config: _ModelOpt) -> MatrixLayout:
    match (config.quant_algo or "NVFP4").upper():
        case "FP8" | "W8A16_FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            return _FP8_ROWS
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
            return Fp8Blocks(Scheme("fp8", (128, 128)))
        case "NVFP4" | "W4A16_NVFP4":
            groups = (group.weights for group in (config.config_groups or {}).values())
            size = config.group_size or next((w.group_size for w in groups if w), None) or 16
            return Nvfp4(Scheme("nvfp4", (1, size)))
    raise UnknownScheme(f"'modelopt' as {config.quant_algo}")


_METHODS: dict[str, Callable[[dict[str, Any]], Iterator[MatrixLayout]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": lambda _: iter([Mxfp4Blocks(_MXFP4)]),
}
