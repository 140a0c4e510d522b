import numpy as np
import pytest
import torch

from slotwise.kernels.paging import chunk_csr
from slotwise.kernels.paging.chunk_csr import write_chunk_csr
from slotwise.kvcache.attention.backend import host_csr


@pytest.mark.parametrize(
    ("page_size", "chunk", "tokens_per_row"), [(4, 8, 1), (3, 33, 5), (1, 1, 2), (4, 2**31 - 1, 3)]
)
@pytest.mark.integration
def test_each_query_lists_its_own_chunk(
    torch_or_triton, device, guards, monkeypatch, page_size, chunk, tokens_per_row
):
    monkeypatch.setattr(chunk_csr, "_BLOCK", 8)
    lengths = [5, 0, 8, 9, 33, 35, 100, 0]
    indptr, last_page_len = host_csr(np.array(lengths), page_size)
    indices = torch.randperm(int(indptr[-1])).int()
    expected = []
    for length, start in zip(lengths, indptr.tolist(), strict=False):
        for position in range(length - tokens_per_row, length):
            keys = range(position // chunk * chunk, position + 1) if length else []
            pages = [int(indices[start + key // page_size]) for key in keys[::page_size]]
            expected.append((pages, len(keys)))

    sizes = len(expected) + 1, sum(len(pages) for pages, _ in expected), len(expected)
    cut = [
        guards.around(torch.full((size,), -7, dtype=torch.int32, device=device)) for size in sizes
    ]
    csr = tuple(array.to(device) for array in (indptr, indices, last_page_len))
    qo_indptr = guards.around(cut[0].clone())
    write_chunk_csr.using(torch_or_triton)(csr, page_size, chunk, tuple(cut), qo_indptr)
    assert qo_indptr.tolist() == list(range(len(expected) + 1))
    wanted = host_csr(np.array([keys for _, keys in expected]), page_size)
    assert [cut[0].tolist(), cut[2].tolist()] == [array.tolist() for array in wanted]
    assert cut[1].tolist() == [page for pages, _ in expected for page in pages]


def test_pages_that_do_not_fit_are_left_out(torch_or_triton, device, guards):
    indptr, last_page_len = host_csr(np.array([12]), page_size=4)
    csr = tuple(array.int().to(device) for array in (indptr, torch.arange(3), last_page_len))
    cut = [guards.around(torch.zeros(size, dtype=torch.int32, device=device)) for size in (4, 4, 3)]
    write_chunk_csr.using(torch_or_triton)(csr, 4, 2**31 - 1, tuple(cut))
    assert cut[1].tolist() == [0, 1, 2, 0]
