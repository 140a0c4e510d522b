"""Finds each expert's tensors in a checkpoint, and reads them as a record's fields."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.pack.checkpoint import EXPERT_TENSOR, LAYER, ModelConfig, layer_number
from slotwise.rdma.pack.quant_formats import (
    ACTIVATION_SCALES,
    SUFFIX,
    UNQUANTIZED,
    MatrixLayout,
    Parts,
    QuantFormat,
    from_quantization_config,
)
from slotwise.rdma.pack.quantize import quantize
from slotwise.rdma.store.manifest import MAX_EXPERTS
from slotwise.rdma.store.records import DENSE, PROJECTIONS, Scheme
from slotwise.rdma.store.weight_manifest import TensorInfo

MAX_RECORDS = 1 << 18

Projections = tuple[str, ...]
_ROLES: dict[str, Projections] = {
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": ("gate", "up"),
    "w1": ("gate",),  # Mixtral
    "w3": ("up",),
    "w2": ("down",),
    "input_linear": ("gate", "up"),  # Granite
    "output_linear": ("down",),
    "fc1": ("gate", "up"),  # Aria
    "fc2": ("down",),
}
_NAME = re.compile(
    rf"{LAYER}(?:\w+\.)*(?:experts\.(?P<expert>\d+)|experts|block_sparse_moe|moe)\."
    rf"(?P<role>{'|'.join(_ROLES)}){SUFFIX}"
)
_BARE_STACK = re.compile(r"\.moe\.(?:gate|up|down)_proj\.")  # Step-3

# Returns the bytes of some rows of the named tensor, or of all of it for None.
ReadRows = Callable[[str, slice | None], bytes | memoryview]


class Matrix(NamedTuple):
    """The tensors of one projection, or of gate and up together."""

    projections: Projections
    tensors: dict[str, TensorInfo]  # by suffix
    stacked: bool  # Each tensor has a leading dimension of experts.

    @property
    def is_fused_stack(self) -> bool:
        return self.stacked and len(self.projections) == 2

    def pieces(self, expert: int) -> Iterator[tuple[str, TensorInfo, slice | None]]:
        """Each tensor's suffix, and its row for this expert, or None if it is taken whole."""
        for suffix, tensor in self.tensors.items():
            shared = suffix == "shape" or math.prod(tensor.shape) == 1  # by all of a stack
            yield suffix, tensor, slice(expert, expert + 1) if self.stacked and not shared else None

    def refusal(self, reason: object) -> ValueError:
        return ValueError(f"cannot pack {next(iter(self.tensors.values())).name!r}: {reason}")


Layer = dict[tuple[int | None, Projections], Matrix]  # by expert, which is None for a stack


class MoeTensors(NamedTuple):
    """The expert tensors of a checkpoint that go into a store."""

    quant: QuantFormat  # only the layouts that these experts may have
    num_experts: int
    layers: dict[int, Layer]  # by the model's layer number
    names: list[str]

    @property
    def layout(self) -> MatrixLayout:
        """One of their layouts. The others differ only in block size."""
        return self.quant.layouts[0]


def matrices_of(layer: Layer, expert: int) -> list[Matrix]:
    """One expert's matrices, in the order of a record."""
    roles = (("gate", "up"), ("gate",), ("up",), ("down",))
    return [layer[key] for role in roles for key in ((expert, role), (None, role)) if key in layer]


def is_expert_weight(name: str) -> bool:
    """The router's bias is not one, though some checkpoints keep it among the experts."""
    among_experts = EXPERT_TENSOR.search(name) or _BARE_STACK.search(name)
    return bool(among_experts) and not name.endswith(".e_score_correction_bias")


def find_experts(
    model: str, tensors: Mapping[str, TensorInfo], config: ModelConfig | None = None
) -> MoeTensors:
    """Raises ValueError for experts that a record could not hold exactly."""
    names = sorted(n for n in tensors if is_expert_weight(n) and (not config or config.loads(n)))
    if not names:
        raise ValueError(f"{model} has no experts: it is not a mixture-of-experts model")
    quant = from_quantization_config(config.quantization) if config else UNQUANTIZED
    layers = by_layer([tensors[name] for name in names])
    layouts = {number: _layouts_in(layer, quant) for number, layer in layers.items()}
    schemes = {number: found[0].scheme.name for number, found in layouts.items()}
    # A store has one scheme, that of most quantised layers. Other layers stay with the model.
    counts = Counter(schemes.values())
    scheme = max(counts, key=lambda name: (name != "dense", counts[name]))
    layers = {number: layer for number, layer in layers.items() if schemes[number] == scheme}
    names = [name for name in names if scheme == "dense" or layer_number(name) in layers]
    quant = QuantFormat(tuple(dict.fromkeys(each for n in layers for each in layouts[n])))
    count = max(_experts_in(layer, quant.layouts[0]) for layer in layers.values())
    if count > MAX_EXPERTS:
        raise ValueError(f"{model} is over the limit of {MAX_EXPERTS} experts a layer")
    if count * len(layers) > MAX_RECORDS:
        raise ValueError(f"{model} is over the limit of {MAX_RECORDS} experts in all")
    found = MoeTensors(quant, count, layers, names)
    _check_uniform(found)
    return found


def by_layer(tensors: list[TensorInfo]) -> dict[int, Layer]:
    layers: dict[int, Layer] = defaultdict(dict)
    for tensor in tensors:
        if not (match := _NAME.search(tensor.name)) or not tensor.len:
            raise ValueError(
                f"cannot pack {tensor.name!r} ({tensor.dtype} {list(tensor.shape)}): "
                "it is no part of an expert's gate, up or down matrix"
            )
        layer, role, suffix = int(match["layer"]), _ROLES[match["role"]], match["suffix"] or ""
        expert = int(match["expert"]) if match["expert"] else None
        matrix = layers[layer].setdefault((expert, role), Matrix(role, {}, expert is None))
        if suffix in matrix.tensors:
            raise ValueError(f"{tensor.name!r} is a second set of experts for layer {layer}")
        if suffix not in ACTIVATION_SCALES:
            matrix.tensors[suffix] = tensor
    return dict(sorted(layers.items()))


def _layouts_in(layer: Layer, quant: QuantFormat) -> list[MatrixLayout]:
    """The layouts that the layer's matrices may have, which must all be of one scheme."""
    found = [(matrix, layout) for matrix in layer.values() for layout in _layouts_of(matrix, quant)]
    [(usual, _)] = Counter(layout.scheme.name for _, layout in found).most_common(1)
    for matrix, layout in found:
        if layout.scheme.name != usual:
            raise matrix.refusal(
                f"it is {layout.scheme.name}, its layer's other experts are {usual}, "
                "and a store has one scheme"
            )
    return list(dict.fromkeys(layout for _, layout in found))


def _layouts_of(matrix: Matrix, quant: QuantFormat) -> list[MatrixLayout]:
    if not (dtypes := {suffix: tensor.dtype for suffix, tensor in matrix.tensors.items()}):
        raise ValueError(f"an expert's {matrix.projections[0]} has an input scale and no weights")
    try:
        layouts = (quant if MatrixLayout().fault(dtypes) else UNQUANTIZED).layouts_of(dtypes)
    except ValueError as fault:
        hint = ", and the config names no quantisation" if quant == UNQUANTIZED else ""
        raise matrix.refusal(f"{fault}{hint}") from None
    shape = matrix.tensors[layouts[0].codes].shape[matrix.stacked :]
    if len(shape) != layouts[0].code_dims:
        raise matrix.refusal(f"an expert's matrix cannot be {list(shape)}")
    return layouts


def _experts_in(layer: Layer, layout: MatrixLayout) -> int:
    return max(
        matrix.tensors[layout.codes].shape[0] if expert is None else expert + 1
        for (expert, _), matrix in layer.items()
    )


def _check_uniform(moe: MoeTensors) -> None:
    """This reads only headers, so that an odd expert is found before hours of packing."""
    gated = any("gate" in role for matrices in moe.layers.values() for _, role in matrices)
    for layer, matrices in moe.layers.items():
        stacked = all(matrix.stacked for matrix in matrices.values())
        for expert in range(1 if stacked else moe.num_experts):
            held = Counter(p for each in matrices_of(matrices, expert) for p in each.projections)
            for projection in PROJECTIONS[not gated :]:
                if held[projection] != 1:
                    lack = "a second set of" if held[projection] else "no"
                    raise ValueError(f"layer {layer} has {lack} {projection} for expert {expert}")
    alike: dict[tuple[int | None, Projections, bool], list[Matrix]] = defaultdict(list)
    for layer, matrices in moe.layers.items():
        within = layer if len(moe.quant.layouts) > 1 else None  # Layers may differ in their blocks.
        for matrix in matrices.values():
            alike[within, matrix.projections, matrix.stacked].append(matrix)
            for _, tensor, rows in matrix.pieces(0):
                if rows and tensor.shape[0] != moe.num_experts:
                    raise ValueError(
                        f"cannot pack {tensor.name!r}: it is not {moe.num_experts} experts"
                    )
    for group in alike.values():
        [(usual, _)] = Counter(map(_described, group)).most_common(1)
        for matrix in group:
            if _described(matrix) != usual:
                raise matrix.refusal(f"it is {_described(matrix)}, not {usual}")


def _described(matrix: Matrix) -> str:
    tensors = [f"{s} {t.dtype} {list(t.shape)}".strip() for s, t in sorted(matrix.tensors.items())]
    return ", ".join(tensors) + ("" if "bias" in matrix.tensors else " with no bias")


class ExpertReader:
    """Reads an expert as the fields of `scheme`: untransposed, and with gate apart from up."""

    def __init__(self, moe: MoeTensors, read: ReadRows, quantize_to: Scheme | None = None) -> None:
        if quantize_to and (name := moe.layout.scheme.name) != "dense":
            raise ValueError(f"the experts are {name} already: pack them as they are")
        self.moe, self._read, self._quantize_to = moe, read, quantize_to
        first = matrices_of(next(iter(moe.layers.values())), 0)
        # gpt-oss interleaves gate and up, which shapes cannot show. The manifest records our guess,
        # and a model that disagrees is refused.
        self.interleaved = first[0].is_fused_stack and "bias" in first[0].tensors
        self.scheme = quantize_to or self._common_scheme()

    def fields(self, layer: int, expert: int) -> dict[str, Array]:
        """Returns them in the order of a record. `layer` is the model's layer number."""
        fields: dict[str, Array] = {}
        for matrix, source, whole in self._converted(layer, expert):
            try:
                shares = self._split(whole, source, len(matrix.projections))
                for name, parts in zip(matrix.projections, shares, strict=True):
                    if self._quantize_to:
                        parts |= quantize(parts[""], self._quantize_to)
                    fields |= {name + key: parts[key] for key in sorted(parts)}
            except ValueError as fault:
                raise matrix.refusal(fault) from None
        return fields

    def _converted(self, layer: int, expert: int) -> Iterator[tuple[Matrix, Scheme, Parts]]:
        """Each of the expert's matrices, with the checkpoint's block size."""
        matrices = matrices_of(self.moe.layers[layer], expert)
        transposed = self._is_transposed(matrices)
        for matrix in matrices:
            tensors = {}
            for suffix, tensor, rows in matrix.pieces(expert):
                shape = tensor.shape[1:] if rows else tensor.shape
                array = Array.of(self._read(tensor.name, rows), tensor.dtype, shape)
                tensors[suffix] = array.transposed() if transposed else array
            try:
                scheme, parts = self.moe.quant.convert(tensors, "_".join(matrix.projections))
            except ValueError as fault:
                raise matrix.refusal(fault) from None
            yield matrix, scheme, parts

    def _is_transposed(self, matrices: list[Matrix]) -> bool:
        """Stacks made for `bmm` are `[hidden, 2 * inter]` and `[inter, hidden]`."""
        if not matrices[0].is_fused_stack:
            return False
        gate_up, down = (matrix.tensors[self.moe.layout.codes].shape for matrix in matrices)
        packed = self.moe.layout.scheme.pack_factor
        return (gate_up[1] * packed, *gate_up[2:]) == (down[-1], 2 * packed * down[-2])

    def _common_scheme(self) -> Scheme:
        """The scheme whose block divides every matrix's, and never spans both gate and up."""
        if self.moe.layout.scheme == DENSE:
            return DENSE
        layers = list(self.moe.layers)
        rows = columns = 0
        for layer in layers if len(self.moe.quant.layouts) > 1 else layers[:1]:
            for matrix, scheme, parts in self._converted(layer, 0):
                assert scheme.block
                height = scheme.block[0]
                if self.interleaved:
                    height = 1 if height % 2 else height // 2
                elif len(matrix.projections) == 2:
                    height = math.gcd(height, len(parts[""].bits) // 2)
                rows, columns = math.gcd(rows, height), math.gcd(columns, scheme.block[1])
        return Scheme(self.moe.layout.scheme.name, (rows, columns))

    def _split(self, parts: Parts, source: Scheme, shares: int) -> list[Parts]:
        """Splits a matrix into its projections, with a scale for each of the store's blocks."""
        rows, columns = parts[""].bits.shape
        if rows % shares:
            raise ValueError(f"{rows} rows are no gate and up")
        if source.block and self.scheme.block and source != self.scheme:
            height, width = self.scheme.block
            down = np.arange(shares * -(-rows // (shares * height))) * height // source.block[0]
            across = np.arange(0, columns * source.pack_factor, width) // source.block[1]
            for key in parts.keys() & {"_scale", "_zero"}:
                parts[key] = parts[key].with_bits(parts[key].bits[np.ix_(down, across)])
        if shares == 1:
            return [parts]
        return [{key: self._half(key, array, i) for key, array in parts.items()} for i in (0, 1)]

    def _half(self, key: str, array: Array, half: int) -> Array:
        if key == "_global_scale" and array.bits.size == 1:
            return array
        bits = array.bits[half::2] if self.interleaved else np.split(array.bits, 2)[half]
        return array.with_bits(bits)
