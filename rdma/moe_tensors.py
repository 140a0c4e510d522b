"""Find each expert's gate, up and down matrices among a checkpoint's tensors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, cast, get_args

from slotwise.rdma.checkpoint import EXPERT_TENSOR, Checkpoint
from slotwise.rdma.expert_manifest import MAX_EXPERTS, DenseDtype
from slotwise.rdma.weight_manifest import TensorInfo

_LAYER = r"(?:^|\.)layers\.(?P<layer>\d+)\.(?:\w+\.)*"
_ONE_EXPERT = re.compile(_LAYER + r"experts\.(?P<expert>\d+)\.(?P<role>\w+)\.weight$")
_ALL_EXPERTS = re.compile(_LAYER + r"(?:experts|block_sparse_moe)\.(?P<role>\w+)(?:\.weight)?$")
_ROLES = {
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": ("gate", "up"),
    "w1": ("gate",),  # Mixtral
    "w3": ("up",),
    "w2": ("down",),
    "input_linear": ("gate", "up"),  # Granite
    "output_linear": ("down",),
}
PROJECTIONS = ("gate", "up", "down")
MAX_RECORDS = 1 << 18


class Matrix(NamedTuple):
    tensor: TensorInfo
    offset: int  # in the tensor's shard
    shape: tuple[int, int]


@dataclass(frozen=True)
class MoeTensors:
    dtype: DenseDtype
    num_experts: int
    inter: int
    hidden: int
    layers: dict[int, dict[tuple[int, str], Matrix]]  # model layer -> (expert, projection) -> ...
    names: list[str]


def find_experts(checkpoint: Checkpoint) -> MoeTensors:
    """Refuses whatever a record could not hold exactly, such as scales and biases."""
    names = sorted(name for name in checkpoint.tensors if EXPERT_TENSOR.search(name))
    if not names:
        raise ValueError(f"{checkpoint.name} has no experts: it is not a mixture-of-experts model")
    shapes = (checkpoint.tensors[name].shape for name in names)
    # An expert is a slice of two fused tensors, or three tensors of its own.
    if round(sum(shape[0] / 2 if len(shape) == 3 else 1 / 3 for shape in shapes)) > MAX_RECORDS:
        raise ValueError(f"{checkpoint.name} is over the limit of {MAX_RECORDS} experts in all")
    layers: dict[int, dict[tuple[int, str], Matrix]] = defaultdict(dict)
    for name in names:
        layer, matrices = _split(checkpoint.tensors[name])
        if any(key in layers[layer] for key in matrices):
            raise ValueError(f"{name!r} is a second set of experts for layer {layer}")
        layers[layer].update(matrices)
    layers = dict(sorted(layers.items()))
    (_, projection), first = next(iter(layers[min(layers)].items()))
    inter, hidden = first.shape[::-1] if projection == "down" else first.shape
    count = 1 + max(expert for matrices in layers.values() for expert, _ in matrices)
    found = MoeTensors(cast(DenseDtype, first.tensor.dtype), count, inter, hidden, layers, names)
    _check_uniform(found)
    return found


def _split(tensor: TensorInfo) -> tuple[int, dict[tuple[int, str], Matrix]]:
    one = _ONE_EXPERT.search(tensor.name)
    match = one or _ALL_EXPERTS.search(tensor.name)
    roles = _ROLES.get(match["role"], ()) if match else ()
    if (
        not (match and roles and tensor.len)
        or tensor.dtype not in get_args(DenseDtype)
        or len(tensor.shape) != (2 if one else 3)
        or tensor.shape[-2] % len(roles)
    ):
        raise ValueError(
            f"cannot pack {tensor.name!r} ({tensor.dtype} {list(tensor.shape)}): experts must be "
            "gate, up and down matrices of floats, with no quantisation and no bias"
        )
    experts = range(int(one["expert"]), int(one["expert"]) + 1) if one else range(tensor.shape[0])
    if experts.stop > MAX_EXPERTS:
        raise ValueError(f"{tensor.name!r} is over the limit of {MAX_EXPERTS} experts a layer")
    keys = [(expert, role) for expert in experts for role in roles]
    shape, size = (tensor.shape[-2] // len(roles), tensor.shape[-1]), tensor.len // len(keys)
    return int(match["layer"]), {
        key: Matrix(tensor, tensor.offset_in_shard + place * size, shape)
        for place, key in enumerate(keys)
    }


def _check_uniform(moe: MoeTensors) -> None:
    for layer, matrices in moe.layers.items():
        for expert in range(moe.num_experts):
            for projection in PROJECTIONS:
                matrix = matrices.get((expert, projection))
                if matrix is None:
                    raise ValueError(f"layer {layer} has no {projection} for expert {expert}")
                shape = (moe.hidden, moe.inter) if projection == "down" else (moe.inter, moe.hidden)
                if (matrix.tensor.dtype, matrix.shape) != (moe.dtype, shape):
                    raise ValueError(
                        f"cannot pack {matrix.tensor.name!r}: its {projection} is "
                        f"{matrix.tensor.dtype} {list(matrix.shape)}, not {moe.dtype} {list(shape)}"
                    )
