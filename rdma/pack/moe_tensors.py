"""Finds each expert's tensors among a checkpoint's, by their names and shapes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.rdma.pack.checkpoint import EXPERT_TENSOR
from slotwise.rdma.pack.forms import ACTIVATION_SCALES, SUFFIX, Form
from slotwise.rdma.pack.model_config import LAYER, ModelConfig, layer_number
from slotwise.rdma.pack.quant_formats import PLAIN, Shipped, shipped_as
from slotwise.rdma.store.manifest import MAX_EXPERTS
from slotwise.rdma.store.schemes import PROJECTIONS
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

# Gives the bytes of some rows of the named tensor, or with None of a scalar.
ReadRows = Callable[[str, slice | None], bytes | memoryview]


class Matrix(NamedTuple):
    """The tensors of one projection, or of gate and up together."""

    projections: Projections
    tensors: dict[str, TensorInfo]  # by suffix
    stacked: bool  # each has a leading dimension of experts

    @property
    def dtypes(self) -> dict[str, str]:
        return {suffix: tensor.dtype for suffix, tensor in self.tensors.items()}

    @property
    def is_fused_stack(self) -> bool:
        return self.stacked and len(self.projections) == 2

    def pieces(self, expert: int) -> Iterator[tuple[str, TensorInfo, slice | None]]:
        """Each tensor's suffix, and its rows for this expert. A stack may share a scalar."""
        for suffix, tensor in self.tensors.items():
            shared = suffix == "shape" or math.prod(tensor.shape) == 1
            rows = slice(expert, expert + 1) if self.stacked and not shared else slice(None)
            yield suffix, tensor, rows if tensor.shape else None

    def __str__(self) -> str:
        return repr(next(iter(self.tensors.values())).name)


Layer = dict[tuple[int | None, Projections], Matrix]  # by expert, which is None for a stack


@dataclass(frozen=True)
class MoeTensors:
    shipped: Shipped  # only the forms that these experts may have
    num_experts: int
    gated: bool
    layers: dict[int, Layer]  # by the model's number
    names: list[str]

    @property
    def form(self) -> Form:
        """Any of their forms, which differ only in their blocks."""
        return self.shipped.forms[0]


def matrices_of(layer: Layer, expert: int) -> list[Matrix]:
    """In a record's order."""
    roles = (("gate", "up"), ("gate",), ("up",), ("down",))
    return [layer[key] for role in roles for key in ((expert, role), (None, role)) if key in layer]


def is_expert_weight(name: str) -> bool:
    """Some checkpoints keep their router's bias among the experts."""
    among_experts = EXPERT_TENSOR.search(name) or _BARE_STACK.search(name)
    return bool(among_experts) and not name.endswith(".e_score_correction_bias")


def find_experts(
    model: str, tensors: Mapping[str, TensorInfo], config: ModelConfig | None = None
) -> MoeTensors:
    """Refuses whatever a record could not hold exactly."""
    names = sorted(n for n in tensors if is_expert_weight(n) and (not config or config.loads(n)))
    if not names:
        raise ValueError(f"{model} has no experts: it is not a mixture-of-experts model")
    shipped = shipped_as(config.quantization) if config else PLAIN
    layers = by_layer([tensors[name] for name in names])
    forms = {number: _forms_in(layer, shipped) for number, layer in layers.items()}
    # A store has one scheme, so a layer in another, or not quantised, stays with the model.
    counts = Counter(own[0].scheme.name for own in forms.values())
    scheme = max(counts, key=lambda name: (name != "dense", counts[name]))
    layers = {number: layers[number] for number in layers if forms[number][0].scheme.name == scheme}
    names = [name for name in names if scheme == "dense" or layer_number(name) in layers]
    shipped = Shipped(tuple(dict.fromkeys(form for number in layers for form in forms[number])))
    count = max(_experts_in(layer, shipped.forms[0]) for layer in layers.values())
    if count > MAX_EXPERTS:
        raise ValueError(f"{model} is over the limit of {MAX_EXPERTS} experts a layer")
    if count * len(layers) > MAX_RECORDS:
        raise ValueError(f"{model} is over the limit of {MAX_RECORDS} experts in all")
    gated = any("gate" in role for layer in layers.values() for _, role in layer)
    found = MoeTensors(shipped, count, gated, layers, names)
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


def _forms_in(layer: Layer, shipped: Shipped) -> list[Form]:
    """Those that the layer's matrices may have, which must all be of one scheme."""
    found = [(matrix, form) for matrix in layer.values() for form in _forms_of(matrix, shipped)]
    [(usual, _)] = Counter(form.scheme.name for _, form in found).most_common(1)
    for matrix, form in found:
        if form.scheme.name != usual:
            raise ValueError(
                f"cannot pack {matrix}: it is {form.scheme.name}, its layer's other experts are "
                f"{usual}, and a store has one scheme"
            )
    return list(dict.fromkeys(form for _, form in found))


def _forms_of(matrix: Matrix, shipped: Shipped) -> list[Form]:
    if not (dtypes := matrix.dtypes):
        raise ValueError(f"an expert's {matrix.projections[0]} has an input scale and no weights")
    try:
        forms = (shipped if Form().fault(dtypes) else PLAIN).forms_of(dtypes)
    except ValueError as fault:
        hint = ", and the config names no quantisation" if shipped == PLAIN else ""
        raise ValueError(f"cannot pack {matrix}: {fault}{hint}") from None
    shape = matrix.tensors[forms[0].codes].shape[matrix.stacked :]
    if len(shape) != forms[0].code_dims:
        raise ValueError(f"cannot pack {matrix}: an expert's matrix cannot be {list(shape)}")
    return forms


def _experts_in(layer: Layer, form: Form) -> int:
    return max(
        matrix.tensors[form.codes].shape[0] if expert is None else expert + 1
        for (expert, _), matrix in layer.items()
    )


def _check_uniform(moe: MoeTensors) -> None:
    """From the headers alone, so that an odd expert is found before hours of packing."""
    for layer in moe.layers:
        stacked = all(expert is None for expert, _ in moe.layers[layer])
        for expert in range(1 if stacked else moe.num_experts):
            held = Counter(
                p for matrix in matrices_of(moe.layers[layer], expert) for p in matrix.projections
            )
            for projection in PROJECTIONS[not moe.gated :]:
                if held[projection] != 1:
                    lack = "a second set of" if held[projection] else "no"
                    raise ValueError(f"layer {layer} has {lack} {projection} for expert {expert}")
    alike: dict[tuple[int | None, Projections, bool], list[Matrix]] = defaultdict(list)
    for layer, matrices in moe.layers.items():
        within = layer if len(moe.shipped.forms) > 1 else None  # Layers may differ in their blocks.
        for matrix in matrices.values():
            alike[within, matrix.projections, matrix.stacked].append(matrix)
            for _, tensor, rows in matrix.pieces(0):
                if rows and rows.stop and tensor.shape[0] != moe.num_experts:
                    raise ValueError(
                        f"cannot pack {tensor.name!r}: it is not {moe.num_experts} experts"
                    )
    for group in alike.values():
        [(usual, _)] = Counter(map(_described, group)).most_common(1)
        for matrix in group:
            if _described(matrix) != usual:
                raise ValueError(f"cannot pack {matrix}: it is {_described(matrix)}, not {usual}")


def _described(matrix: Matrix) -> str:
    forms = [f"{s} {t.dtype} {list(t.shape)}".strip() for s, t in sorted(matrix.tensors.items())]
    return ", ".join(forms) + ("" if "bias" in matrix.tensors else " with no bias")
