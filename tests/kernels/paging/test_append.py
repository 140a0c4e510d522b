import numpy as np
import pytest
import torch

from ptx_emulator import emulated_gpu
from slotwise.kernels.paging.append import FP8, append, gather


def assert_same_bits(actual, expected):
    assert torch.equal(*(x.contiguous().view(torch.uint8) for x in (actual, expected)))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("dtype", "page_size", "heads", "head_dim"),
    [(torch.float16, 16, 8, 128), (torch.bfloat16, 3, 3, 80), (torch.float32, 1, 5, 1)],
)
def test_append_and_gather(
    torch_or_triton, device, guards, layout, dtype, page_size, heads, head_dim
):
    page = (page_size, heads) if layout == "NHD" else (heads, page_size)
    pool = guards.around(torch.full((9, 2, *page, head_dim), torch.nan, dtype=dtype, device=device))
    pool = pool if layout == "NHD" else pool.transpose(2, 3)
    k = torch.randn(heads, 10, head_dim, device=device).to(dtype).transpose(0, 1)
    v = torch.randn(10, heads * 3, head_dim * 2, device=device).to(dtype)[:, heads::2][
        :, :heads, ::2
    ]
    pages = [8, 2, 5, 0, 7, 1, 3]
    slot_mapping = [pages[at // page_size] * page_size + at % page_size for at in range(7)]
    expected = pool.clone()
    for token, kv_slot in enumerate(slot_mapping):
        expected[kv_slot // page_size, :, kv_slot % page_size] = torch.stack([k[token], v[token]])

    outside = [-1, 9 * page_size, -page_size - 1]
    append.using(torch_or_triton)(
        k, v, torch.tensor(slot_mapping + outside, device=device), pool[:, 0], pool[:, 1]
    )
    assert_same_bits(pool, expected)

    pages = torch.tensor(pages, dtype=torch.int32, device=device)
    for length in 0, 7:
        found = [gather(each, pages, length) for each in pool.unbind(1)]
        assert [x.tolist() for x in found] == [k[:length].tolist(), v[:length].tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_quantised_as_torch_rounds_it(kernels, device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(64, 1, 1024)
    pool = torch.zeros(2, 64, 1, 1, 1024, device=device).to(FP8)
    with np.errstate(all="ignore"):
        append.using(kernels)(values, values, torch.arange(64, device=device), *pool, 1, 0.25)
    for stored, factor in zip(pool, (1, 4), strict=True):
        expected = (values.float() * factor).clamp(-448, 448).to(FP8).float()
        torch.testing.assert_close(stored[:, 0].float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.emulator
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_each_card_rounds_once(capability):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(64, 1, 1024)
    ours, twins = torch.zeros(2, 2, 64, 1, 1, 1024).to(FP8)
    with emulated_gpu(capability=capability, flashinfer=False):
        for kernels, pool in ("triton", ours), ("torch", twins):
            append.using(kernels)(values, values, torch.arange(64), *pool, 0.037, 3.3)
    torch.testing.assert_close(ours.float(), twins.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("value", "kv_slot", "saturates"),
    [(232.0, 1, False), (-234.0, 1, True), (torch.inf, 1, True), (1e4, -1, False)],
)
@pytest.mark.parametrize("which", [0, 1], ids=["k", "v"])
def test_saturation_is_flagged_only_for_what_is_stored(
    torch_or_triton, device, which, value, kv_slot, saturates
):
    new = torch.ones(2, 2, 2, 8, device=device)
    new[which, 1, 1, 7] = value
    pool = torch.zeros(2, 1, 2, 2, 8, device=device).to(FP8)
    flag = torch.zeros((), dtype=torch.int32, device=device)
    append.using(torch_or_triton)(
        *new, torch.tensor([0, kv_slot], device=device), *pool, 0.5, 0.5, flag
    )
    assert flag == saturates


@pytest.mark.parametrize(
    ("page", "page_size", "heads", "head_dim", "offset"),
    [(7768, 480, 1, 576, 2_147_696_640), (131072, 16, 8, 128, 2_147_483_648)],
)
def test_offsets_past_32_bits(kernels, device, page, page_size, heads, head_dim, offset):
    """K and V interleave, as in FlashInfer's joint pool, in memory that is mostly never touched."""
    token = heads * head_dim
    size = offset + 3 * page_size * token
    memory = torch.from_numpy(np.zeros(size, np.float16)) if device == "cpu" else None
    memory = torch.zeros(size, dtype=torch.half, device=device) if memory is None else memory
    shape, strides = (page + 1, page_size, heads, head_dim), (page_size * token, token, head_dim, 1)
    pools = [memory.as_strided(shape, strides, start) for start in (0, page_size * token)]
    k, v = torch.rand(2, 1, heads, head_dim, device=device).half() + 1

    append.using(kernels)(k, v, torch.tensor([page * page_size], device=device), *pools)

    assert torch.equal(memory[offset : offset + token], k.flatten())
    assert memory[offset - 2 * page_size * token :].count_nonzero() == 2 * token
    assert memory[: 2 * page_size * token].count_nonzero() == 0
    found = [gather(pool, torch.tensor([page], device=device).int(), 1) for pool in pools]
    assert torch.equal(torch.stack(found), torch.stack([k, v]))


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("heads", "k_dim", "v_dim"), [(1, 576, None), (1, 7, None), (3, 192, 128)])
def test_latents_and_values_of_their_own_size(
    torch_or_triton, device, guards, heads, k_dim, v_dim, kv_dtype
):
    def tokens_and_pool(dim):
        new = torch.randn(5, heads, dim + 8, device=device).to(kv_dtype).bfloat16()[..., :dim]
        return new, guards.around(torch.zeros(4, 2, heads, dim, device=device).to(kv_dtype))

    k, k_pages = tokens_and_pool(k_dim)
    v, v_pages = tokens_and_pool(v_dim) if v_dim else (None, None)
    append.using(torch_or_triton)(
        k, v, torch.tensor([6, 7, 2, -1, 8], device=device), k_pages, v_pages
    )
    if not v_dim:
        v, v_pages = k[..., :4], k_pages[..., :4]
    found = [
        gather(pool, torch.tensor([3, 1], device=device).int(), 3) for pool in (k_pages, v_pages)
    ]
    assert [x.float().tolist() for x in found] == [k[:3].tolist(), v[:3].tolist()]
    assert k_pages.float().count_nonzero() == k[:3].count_nonzero()
