"""Dequantises a checkpoint's tensors, for the layers that transformers runs as floats."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch

from slotwise.kernels.moe.unpack import Matrices, expand
from slotwise.rdma.arrays import DTYPES, Array, as_bytes
from slotwise.rdma.pack.quant_formats import (
    ACTIVATION_SCALES,
    UNQUANTIZED,
    Mxfp4Blocks,
    QuantFormat,
)
from slotwise.rdma.store.weight_manifest import TensorInfo
from slotwise.serving.errors import UnsupportedFeature

_QUANTISED_ONLY = "packed|blocks|scales|scale|scale_2|global_scale|shape|zero_point|g_idx"
# `stem` is the tensor's name once dequantised: a layer's `weight`, or a stack of experts.
_COMPANION = re.compile(
    rf"(?P<stem>.*\.weight|.*\.experts\.\w+?_proj)(?:_weight)?_(?P<suffix>{_QUANTISED_ONLY})(?:_inv)?"
)
# These lie beside a layer's codes. Elsewhere, a `scale` is one of the model's own parameters.
_SIBLINGS = ("qweight", "qzeros", "scales", "g_idx", "scale")
# AWQ and SmoothQuant leave these where they cannot fold them into a weight.
_SMOOTHING = re.compile(r".*\.(?:scales|pre_quant_scale)")
_UNUSED = re.compile(rf".*(?:\.|_proj_)(?:{'|'.join(ACTIVATION_SCALES)})")


def dequantize_in_place(
    tensors: dict[str, torch.Tensor],
    infos: Mapping[str, TensorInfo],
    quant: QuantFormat,
    dtype: torch.dtype,
) -> list[str]:
    """A matrix that fits no layout is dropped, since the model may not need it. Returns why."""
    faults = []
    for stem, names in _find_quantized(tensors, quant).items():
        arrays = {
            suffix: Array.of(as_bytes(tensors.pop(name)), infos[name].dtype, infos[name].shape)
            for suffix, name in names.items()
        }
        try:
            tensors[stem] = _dequantize(arrays, quant, dtype)
        except ValueError as fault:
            faults.append(f"cannot expand {stem!r}: {fault}")
    for name in list(tensors) if quant != UNQUANTIZED else ():
        if _UNUSED.fullmatch(name):
            del tensors[name]
        elif _SMOOTHING.fullmatch(name):
            raise UnsupportedFeature(f"quantisation that rescales activations, as {name} does")
    return faults


def _find_quantized(
    tensors: Mapping[str, torch.Tensor], quant: QuantFormat
) -> dict[str, dict[str, str]]:
    """Each quantised matrix's tensors, by suffix. This includes codes whose scales are missing."""
    found: dict[str, dict[str, str]] = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        is_codes = tensor.itemsize == 1 and quant != UNQUANTIZED
        if match := _COMPANION.fullmatch(name):
            found.setdefault(match["stem"], {})[match["suffix"]] = name
        elif is_codes and leaf.endswith("_proj"):
            found.setdefault(name, {})
        elif leaf == "qweight" or (is_codes and leaf == "weight"):
            siblings = {s: f"{layer}.{s}" for s in _SIBLINGS if f"{layer}.{s}" in tensors}
            found.setdefault(f"{layer}.weight", {}).update(siblings)
    return {stem: names | ({"": stem} if stem in tensors else {}) for stem, names in found.items()}


def _dequantize(arrays: dict[str, Array], quant: QuantFormat, dtype: torch.dtype) -> torch.Tensor:
    layout = quant.layouts_of({suffix: array.dtype for suffix, array in arrays.items()})[0]
    codes = arrays[layout.codes].bits
    if codes.ndim == layout.code_dims:
        return _matrix(arrays, quant).to(dtype)
    if codes.ndim != layout.code_dims + 1:
        raise ValueError(f"it is neither a matrix nor a stack of them, but {list(codes.shape)}")
    is_square = codes.shape[1] == codes.shape[2]
    if is_square and "scale" in arrays and arrays["scale"].bits.shape == codes.shape[:2]:
        raise ValueError("it is square, so its scales could be of its rows or of its columns")
    experts = []
    for expert in range(len(codes)):
        own = {suffix: _expert_slice(suffix, array, expert) for suffix, array in arrays.items()}
        matrix = _stacked_matrix(own, quant).to(dtype)
        experts.append(matrix.T if isinstance(layout, Mxfp4Blocks) else matrix)
    return torch.stack(experts)


def _expert_slice(suffix: str, stack: Array, expert: int) -> Array:
    if suffix == "shape" or stack.bits.size == 1:
        return stack
    if expert >= len(stack.bits):
        raise ValueError(f"its {suffix!r} is of only {len(stack.bits)} experts")
    return stack.with_bits(np.asarray(stack.bits[expert]))


def _stacked_matrix(arrays: dict[str, Array], quant: QuantFormat) -> torch.Tensor:
    """Stacks made for `bmm` are `[K, N]`, and ModelOpt transposes their codes and scales."""
    try:
        return _matrix(arrays, quant)
    except ValueError:
        with suppress(ValueError):
            return _matrix({s: array.transposed() for s, array in arrays.items()}, quant).T
        raise


def _matrix(arrays: dict[str, Array], quant: QuantFormat) -> torch.Tensor:
    scheme, fields = quant.convert(arrays, "weight")
    rows, columns = fields[""].bits.shape
    shapes = {f"weight{key}": (array.dtype, array.bits.shape) for key, array in fields.items()}
    scheme.check_fields(shapes, {"weight": (rows, columns * scheme.pack_factor)})
    parts = {key.lstrip("_") or "weight": _tensor(array) for key, array in fields.items()}
    assert scheme.block
    return expand(Matrices(scheme=scheme.name, block=scheme.block, **parts))


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array.bits)).view(DTYPES[array.dtype].to_torch())
