"""Reads a `quantization_config` as the forms that a checkpoint's matrices may have.

Which form a matrix has shows in its tensors, so no quantiser's patterns of names are matched.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import msgspec

from slotwise.rdma.arrays import Array
from slotwise.rdma.pack.forms import (
    Awq,
    Form,
    Fp8Blocks,
    Fp8Rows,
    Gptq,
    Mxfp4,
    Mxfp4Blocks,
    Nvfp4,
    PackedInt4,
    PackedNvfp4,
    Parts,
)
from slotwise.rdma.store.schemes import WHOLE_ROW, Extent, Scheme

_TAKEN = "FP8, INT4, NVFP4 and MXFP4, in the layouts that docs/checkpoints.md lists"
_FP8_ROWS = Fp8Rows(Scheme("fp8", (1, WHOLE_ROW)))
_MXFP4 = Scheme("mxfp4", (1, 32))


class UnknownScheme(ValueError):
    def __init__(self, name: str) -> None:
        self.feature, self.advice = f"the quantisation {name}", f"it takes {_TAKEN}"
        super().__init__(f"slotwise does not support {self.feature}: {self.advice}")


@dataclass(frozen=True)
class Shipped:
    forms: tuple[Form, ...]

    def forms_of(self, dtypes: Mapping[str, str]) -> list[Form]:
        """Those with tensors of these suffixes and dtypes. They differ only in their blocks."""
        if fitting := [form for form in self.forms if not form.fault(dtypes)]:
            return fitting
        nearest = max(self.forms, key=lambda form: dtypes.get(form.codes) in form.code_dtypes)
        raise ValueError(nearest.fault(dtypes))

    def convert(self, tensors: Mapping[str, Array], name: str) -> tuple[Scheme, Parts]:
        """One matrix, in the form whose blocks its scales fit. Errors call it `name`."""
        faults = []
        for form in self.forms_of({suffix: array.dtype for suffix, array in tensors.items()}):
            try:
                parts = form.parts(tensors)
                _check_scales(form.scheme, parts, name)
            except ValueError as fault:
                faults.append(fault)
            else:
                return form.scheme, parts
        raise faults[0]


PLAIN = Shipped((Form(),))


def _check_scales(scheme: Scheme, parts: Parts, name: str) -> None:
    rows, columns = parts[""].bits.shape
    expected = scheme.parts(rows, columns * scheme.per_element)
    for key in ("_scale", "_zero"):
        if part := parts.get(key):
            expected[key].check(name + key, part.dtype, part.bits.shape)


def shipped_as(quantization: Mapping[str, Any] | None) -> Shipped:
    """Raises UnknownScheme unless every form that the config names is one that we know."""
    if not quantization:
        return PLAIN
    method = str(quantization.get("quant_method", "modelopt")).lower()  # its own file names none
    if method not in _METHODS or {"load_in_4bit", "load_in_8bit"} & quantization.keys():
        raise UnknownScheme(repr(quantization.get("quant_method", "bitsandbytes")))
    try:
        settings = {**quantization, **quantization.get("quantization", {})}
        forms = tuple(dict.fromkeys(_METHODS[method](settings)))
    except (msgspec.ValidationError, TypeError) as fault:
        raise ValueError(f"the quantization_config of {method} is damaged: {fault}") from None
    if not forms:
        raise UnknownScheme(f"{method!r} with no quantised weights")
    # Blocks of nearly one size could give a matrix the same number of scales.
    for one, other in permutations((form.scheme for form in forms), 2):
        sizes = zip(one.block or (), other.block or (), strict=True)
        if one.name == other.name and any(a < b < 2 * a for a, b in sizes):
            raise UnknownScheme(f"{method!r} in blocks of both {one.block} and {other.block}")
    return Shipped(forms)


def _int4(group_size: int) -> Scheme:
    if group_size != -1 and not 0 < group_size <= WHOLE_ROW:
        raise UnknownScheme(f"INT4 in groups of {group_size}")
    return Scheme("int4", (1, WHOLE_ROW if group_size == -1 else group_size))


def _fp8(settings: dict[str, Any]) -> Iterator[Form]:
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
    """The usual ones, and those that `dynamic` gives some layers. "-:" marks layers passed over."""
    dynamic = msgspec.convert(settings, _Int4Settings).dynamic or {}
    changes = (c for name, c in dynamic.items() if isinstance(c, dict) and name[:2] != "-:")
    variants = [msgspec.convert(settings | change, _Int4Settings) for change in ({}, *changes)]
    for each in variants:
        if each.bits != 4:
            raise UnknownScheme(f"{method!r} in {each.bits:g} bits")
    return variants


def _awq(settings: dict[str, Any]) -> Iterator[Form]:
    for each in _int4_settings("awq", settings):
        layout = (each.version or each.checkpoint_format or each.format or "gemm").lower()
        if layout != "gemm" or each.backend == "llm-awq":
            raise UnknownScheme(f"'awq' as {each.backend if layout == 'gemm' else layout}")
        yield Awq(_int4(each.group_size))


def _gptq(settings: dict[str, Any]) -> Iterator[Form]:
    variants = _int4_settings("gptq", settings)
    for each in variants:
        layout = "marlin" if each.is_marlin_format else each.checkpoint_format or each.format
        if not (version := {"gptq": 1, "gptq_v2": 2}.get((layout or "gptq").lower())):
            raise UnknownScheme(f"'gptq' as {layout}")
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


def _compressed_tensors(settings: dict[str, Any]) -> Iterator[Form]:
    config = msgspec.convert(settings, _CompressedTensors)
    if config.transform_config:
        raise UnknownScheme("'compressed-tensors' with a transform_config")
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise UnknownScheme(f"'compressed-tensors' as {sparse}")
    for group in (config.config_groups or {}).values():
        if group.weights:
            yield _compressed_form(group.format or config.format, group.weights)


def _compressed_form(layout: str | None, weights: _Weights) -> Form:
    if weights.actorder in ("group", "dynamic", True):  # Each matrix has its own g_idx.
        raise UnknownScheme(f"'compressed-tensors' with actorder={weights.actorder!r}")
    size, block = weights.group_size or 0, weights.block_structure
    strategy = weights.strategy or ("group" if size > 0 else "channel")
    match layout, (kind := f"{weights.type}{weights.num_bits}"), strategy:
        case "pack-quantized", "int4", "group" | "channel":
            return PackedInt4(_int4(size if strategy == "group" else -1))
        case "float-quantized" | "naive-quantized", "float8", "channel" | "tensor":
            return _FP8_ROWS
        case "float-quantized" | "naive-quantized", "float8", "block" if isinstance(block, tuple):
            return Fp8Blocks(Scheme("fp8", block))
        case "nvfp4-pack-quantized", "float4", "tensor_group" if size > 0:
            return PackedNvfp4(Scheme("nvfp4", (1, size)))
    raise UnknownScheme(f"'compressed-tensors' as {layout} {kind} by {strategy}")


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Extent | None = None
    config_groups: dict[str, _Group] | None = None
    quantized_layers: "dict[str, _ModelOpt] | None" = None


def _modelopt(settings: dict[str, Any]) -> Iterator[Form]:
    config = msgspec.convert(settings, _ModelOpt)
    mixed = (config.quant_algo or "").upper() == "MIXED_PRECISION" and config.quantized_layers
    return map(_modelopt_form, mixed.values() if mixed else [config])


def _modelopt_form(config: _ModelOpt) -> Form:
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


_METHODS: dict[str, Callable[[dict[str, Any]], Iterator[Form]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": lambda _: iter([Mxfp4Blocks(_MXFP4)]),
}
