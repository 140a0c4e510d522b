"""Random matrices in each scheme, and what they mean, worked out one number at a time."""

import itertools
import math

import torch

from slotwise.kernels.moe.unpack import Matrices
from slotwise.rdma.store.records import WHOLE_ROW

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# A name -> the scheme and its block. Most sizes in the tests are no multiple of the odd ones.
SCHEMES = {
    "dense": ("dense", (1, 1)),
    "dense transposed": ("dense", (1, 1)),
    "fp8": ("fp8", (128, 128)),
    "fp8 in odd blocks": ("fp8", (12, 20)),
    "fp8 by channel": ("fp8", (1, 2049)),
    "fp8 by whole row": ("fp8", (1, WHOLE_ROW)),
    "int4": ("int4", (1, 32)),
    "int4 with zeros": ("int4", (1, 24)),
    "int4 by whole row with zeros": ("int4", (1, WHOLE_ROW)),
    "nvfp4": ("nvfp4", (1, 16)),
    "nvfp4 transposed": ("nvfp4", (1, 16)),
    "mxfp4": ("mxfp4", (1, 32)),
}


def random_matrices(name, count, rows, columns, dtype=torch.float32, bias=False, device="cpu"):
    """`count` of them, scaled so that a product with unit noise is about as large."""
    scheme, block = SCHEMES[name]
    size = columns**-0.5
    blocks = count, -(-rows // block[0]), -(-columns // block[1])
    noise, varied = torch.randn(count, rows, columns), 0.5 + torch.rand(blocks)
    parts = {"weight": torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)}
    if scheme == "dense":
        parts = {"weight": (noise * size).to(dtype)}
    elif scheme == "fp8":
        parts = {"weight": (noise * 32).to(torch.float8_e4m3fn), "scale": varied * size / 32}
    elif scheme == "int4":
        parts["scale"] = (varied * torch.randn(blocks).sign() * size / 4).bfloat16()
    elif scheme == "nvfp4":
        parts["scale"] = (varied * 100).to(torch.float8_e4m3fn)
        parts["global_scale"] = (0.5 + torch.rand(count, 1)) * size / 300
    else:
        parts["scale"] = (torch.randint(2, blocks) + 125 + round(math.log2(size))).byte()
    if "zeros" in name:
        parts["zero"] = torch.randint(16, blocks, dtype=torch.uint8)
    if "transposed" in name:  # as Aria has it, and upstream's store
        parts |= {key: part.mT.contiguous().mT for key, part in parts.items() if part.ndim == 3}
    if bias:
        parts["bias"] = torch.randn(count, rows).to(dtype)
    return Matrices(scheme=scheme, block=block, **{k: v.to(device) for k, v in parts.items()})


def meaning(matrix):
    """One matrix, in float64."""
    if matrix.scheme == "dense":
        return matrix.weight.double()
    stored, scales = matrix.weight.double().tolist(), matrix.scale.double().tolist()
    zeros = torch.full(matrix.scale.shape, 8) if matrix.zero is None else matrix.zero
    zeros, values = zeros.tolist(), []
    for n, k in itertools.product(*map(range, matrix.shape)):
        i, j = n // matrix.block[0], k // matrix.block[1]
        nibble = int(stored[n][k // 2]) >> 4 * (k % 2) & 15
        if matrix.scheme == "fp8":
            code = stored[n][k]
        elif matrix.scheme == "int4":
            code = nibble - zeros[i][j]
        else:
            code = E2M1[nibble & 7] * (-1 if nibble & 8 else 1)
        values.append(
            code * (2 ** (scales[i][j] - 127) if matrix.scheme == "mxfp4" else scales[i][j])
        )
    values = torch.tensor(values, dtype=torch.float64, device=matrix.weight.device)
    return values.view(matrix.shape) * (1 if matrix.global_scale is None else matrix.global_scale)
