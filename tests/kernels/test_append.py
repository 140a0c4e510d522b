import numpy as np
import pytest
import torch

from slotwise.kernels.append import FP8
from slotwise.kernels.sets import KERNEL_SETS


def assert_same_bits(actual, expected):
    assert torch.equal(*(x.contiguous().view(torch.uint8) for x in (actual, expected)))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("dtype", "page_size", "heads", "head_dim"),
    [(torch.float16, 16, 8, 128), (torch.bfloat16, 3, 3, 80), (torch.float32, 1, 5, 1)],
)
def test_append_and_gather(run, device, guards, layout, dtype, page_size, heads, head_dim):
    page = (page_size, heads) if layout == "NHD" else (heads, page_size)
    pool = guards.around(torch.full((9, 2, *page, head_dim), torch.nan, dtype=dtype, device=device))
    pool = pool if layout == "NHD" else pool.transpose(2, 3)
    k = torch.randn(heads, 10, head_dim, device=device).to(dtype).transpose(0, 1)
    v = torch.randn(10, heads * 3, head_dim * 2, device=device).to(dtype)[:, heads::2][
        :, :heads, ::2
    ]
    pages = [8, 2, 5, 0, 7, 1, 3]
    places = [pages[at // page_size] * page_size + at % page_size for at in range(7)]
    expected = pool.clone()
    for token, place in enumerate(places):
        expected[place // page_size, :, place % page_size] = torch.stack([k[token], v[token]])

    outside = [-1, 9 * page_size, -page_size - 1]
    run.append(k, v, torch.tensor(places + outside, device=device), pool[:, 0], pool[:, 1])
    assert_same_bits(pool, expected)

    pages = torch.tensor(pages, dtype=torch.int32, device=device)
    for length in 0, 7:
        found = run.gather(pool[:, 0], pool[:, 1], pages, length)
        assert [x.tolist() for x in found] == [k[:length].tolist(), v[:length].tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_quantised_as_torch_rounds_it(kernels, device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(64, 1, 1024)
    pool = torch.zeros(2, 64, 1, 1, 1024, device=device).to(FP8)
    with np.errstate(all="ignore"):
        KERNEL_SETS[kernels].append(values, values, torch.arange(64, device=device), *pool, 1, 0.25)
    for stored, factor in zip(pool, (1, 4), strict=True):
        expected = (values.float() * factor).clamp(-448, 448).to(FP8).float()
        torch.testing.assert_close(stored[:, 0].float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("page", "page_size", "heads", "head_dim", "offset"),
    [(7768, 480, 1, 576, 2_147_696_640), (131072, 16, 8, 128, 2_147_483_648)],
)
def test_offsets_past_32_bits(kernels, device, page, page_size, heads, head_dim, offset):
    """K and V interleave, as in FlashInfer's joint pool, in memory that is mostly never touched."""
    token, run = heads * head_dim, KERNEL_SETS[kernels]
    size = offset + 3 * page_size * token
    memory = torch.from_numpy(np.zeros(size, np.float16)) if device == "cpu" else None
    memory = torch.zeros(size, dtype=torch.half, device=device) if memory is None else memory
    shape, strides = (page + 1, page_size, heads, head_dim), (page_size * token, token, head_dim, 1)
    pools = [memory.as_strided(shape, strides, start) for start in (0, page_size * token)]
    k, v = torch.rand(2, 1, heads, head_dim, device=device).half() + 1

    run.append(k, v, torch.tensor([page * page_size], device=device), *pools)

    assert torch.equal(memory[offset : offset + token], k.flatten())
    assert memory[offset - 2 * page_size * token :].count_nonzero() == 2 * token
    assert memory[: 2 * page_size * token].count_nonzero() == 0
    found = run.gather(*pools, torch.tensor([page], dtype=torch.int32, device=device), 1)
    assert torch.equal(torch.stack(found), torch.stack([k, v]))
