import pytest
import torch

from slotwise.kernels.moe.unpack import Matrices, expand
from tests.kernels.moe.quantised import SCHEMES, meaning, random_matrices

FP8 = torch.float8_e4m3fn
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
FINITE_E4M3 = EVERY_BYTE[EVERY_BYTE % 128 != 127].view(FP8)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("shape", [(130, 256), (7, 50)])
def test_each_scheme_expands_to_what_it_means(name, shape, device):
    torch.manual_seed(0)
    matrices = random_matrices(name, 2, *shape, device=device)
    expanded = expand(matrices)
    assert torch.equal(expand(matrices.at(1)), expanded[1])
    torch.testing.assert_close(expanded[1].double(), meaning(matrices.at(1)), atol=0, rtol=2e-7)


def test_every_e4m3_code_is_torchs():
    codes = FINITE_E4M3[None]
    assert torch.equal(expand(Matrices(codes, "fp8", torch.ones(1, 1), (1, 256))), codes.float())


def test_mxfp4_is_what_transformers_makes_of_gpt_oss():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = EVERY_BYTE.view(1, 1, 16, 16).expand(1, 253, 16, 16).contiguous()
    scales = EVERY_BYTE[:253, None].expand(1, 253, 16).contiguous()  # larger ones overflow
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert torch.equal(expand(Matrices(blocks.flatten(-2), "mxfp4", scales, (1, 32))), theirs)


def test_int4_is_the_little_endian_word_that_compressed_tensors_packs():
    word = torch.tensor([[-0x789ABCF0]], dtype=torch.int32)  # its pack_to_int32 of these codes
    matrix = Matrices(word.view(torch.uint8), "int4", torch.ones(1, 1), (1, 8))
    assert expand(matrix).tolist() == [[-8, -7, -5, -4, -3, -2, -1, 0]]


def test_an_unknown_scheme_is_refused_by_name():
    with pytest.raises(ValueError, match="'awq'"):
        expand(Matrices(EVERY_BYTE[None], "awq", torch.ones(1, 1)))
