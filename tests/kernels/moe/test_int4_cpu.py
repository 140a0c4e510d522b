import pytest
import torch

from slotwise.kernels.moe.int4_cpu import can_repack, linear_repacked, repack
from slotwise.kernels.moe.unpack import expand
from tests.kernels.moe.quantised import random_matrices

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86's kernel"
)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float32, 1e-5)])
def test_a_repacked_matrix_multiplies_as_its_expansion(scale_dtype, dtype, tolerance):
    torch.manual_seed(0)
    matrix = random_matrices("int4", 1, 128, 96, dtype, bias=True).at(0)
    matrix = matrix._replace(scale=matrix.scale.to(scale_dtype))
    inputs = torch.randn(7, 96).to(dtype)
    expected = inputs.float() @ expand(matrix).T + matrix.bias
    assert can_repack(matrix)
    repack(matrix)
    found = linear_repacked(inputs, matrix)
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)


def test_what_torchs_kernel_cannot_take_is_left_alone():
    fits = random_matrices("int4", 1, 64, 64)
    assert can_repack(fits)
    for matrices in (
        random_matrices("int4", 1, 48, 64),
        random_matrices("int4", 1, 64, 48),
        random_matrices("mxfp4", 1, 64, 64),
        fits._replace(zero=torch.zeros(1, 64, 2, dtype=torch.uint8)),
        fits._replace(scale=fits.scale.float()),
        fits._replace(block=(1, 16)),
    ):
        assert not can_repack(matrices)
