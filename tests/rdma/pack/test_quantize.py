"""The rounding of `pack --quantize`, against torch's casts and plain round-to-nearest."""

import numpy as np
import pytest
import torch

from slotwise.kernels.moe.unpack import Matrices, expand
from slotwise.rdma.arrays import DTYPES, Array
from slotwise.rdma.pack.quantize import SCHEMES, e4m3_codes, quantize


def rounded(weight, name):
    scheme = SCHEMES[name]
    codes, scale = (
        torch.from_numpy(field.bits.copy()).view(DTYPES[field.dtype].to_torch())
        for field in quantize(Array.of_floats(weight.numpy()), scheme).values()
    )
    return expand(Matrices(codes, name, scale, scheme.block))


def test_e4m3_is_torchs_at_every_tie_and_beside_it():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    expected = sizes.to(torch.float8_e4m3fn).view(torch.uint8)
    assert np.array_equal(e4m3_codes(sizes.numpy()), expected.numpy())


def test_int4_is_nearer_than_scaling_by_the_largest_weight():
    weight = torch.randn(130, 64, generator=torch.Generator().manual_seed(0))
    scales = weight.view(130, 2, 32).abs().amax(-1).repeat_interleave(32, 1) / 7
    plain = (weight / scales).round() * scales
    assert (rounded(weight, "int4") - weight).norm() < 0.9 * (plain - weight).norm()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize(("name", "error"), [("fp8", 0.04), ("int4", 0.11)])
def test_ragged_blocks_zeros_and_extremes(name, error, size):
    weight = torch.randn(200, 150, generator=torch.Generator().manual_seed(0))
    weight[:128, :128] = 0
    ours = rounded(weight * size, name) / size
    assert not ours[:128, :128].any()
    assert (ours - weight).norm() < error * weight.norm()
