"""INT4 matrices on torch's packed CPU kernel, which never expands them.

That kernel takes the same bytes in another order, so a matrix is rearranged once, in place:

    weight[strip, k, j] = code[strip * width + j, k] | code[strip * width + j + width / 2, k] << 4

and its scales are transposed. The kernel is vectorised only for bfloat16 inputs.
"""

import functools

import torch

from slotwise.kernels.moe.unpack import Matrices

_GROUPS = (32, 64, 128, 256)


def can_repack(matrices: Matrices) -> bool:
    (rows, columns), group, scale = matrices.shape, matrices.block[1], matrices.scale
    if matrices.scheme != "int4" or matrices.zero is not None or group not in _GROUPS:
        return False
    width = _strip_width()
    return bool(width and scale is not None and scale.itemsize == 2) and not (
        rows % width or columns % group
    )


def repack(matrix: Matrices) -> None:
    """After this, only `linear_repacked` understands the matrix."""
    assert matrix.scale is not None
    _rearrange(matrix.weight, _strip_width())
    transposed = matrix.scale.T.clone(memory_format=torch.contiguous_format)
    matrix.scale.view(-1).copy_(transposed.view(-1))


def linear_repacked(inputs: torch.Tensor, matrix: Matrices) -> torch.Tensor:
    assert matrix.scale is not None
    # Each scale is followed by an offset of zero, which widening it gives at no further cost.
    scales = matrix.scale.view(torch.uint16).int().view(matrix.scale.dtype)
    scales = scales.view(-1, len(matrix.weight), 2).to(inputs.dtype)
    outputs = torch._weight_int4pack_mm_for_cpu(
        inputs.contiguous(), matrix.weight, matrix.block[1], scales
    )
    return outputs if matrix.bias is None else outputs.add_(matrix.bias)


def _rearrange(weight: torch.Tensor, width: int) -> None:
    low, high = weight.view(-1, 2, width // 2, weight.shape[1]).unbind(1)
    even, odd = (low & 15) | (high << 4), (low >> 4) | (high & 0xF0)
    strips = weight.view(len(low), -1, 2, width // 2)
    strips[:, :, 0], strips[:, :, 1] = even.mT, odd.mT


@functools.cache
def _strip_width() -> int:
    """The width that gives torch's own packing, which depends on the instruction set; or 0."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 64), generator=generator, dtype=torch.int32, device="cpu")
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    for width in (32, 64):
        ours = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
        _rearrange(ours, width)
        if torch.equal(ours, theirs):
            return width
    return 0
