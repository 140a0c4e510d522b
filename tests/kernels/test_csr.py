import itertools

import pytest
import torch

from slotwise.kernels.sets import KERNEL_SETS


def assert_lists_pages(run, table, lengths, page_size):
    indptr, indices, last_page_len = run.build_csr(table, lengths, page_size)
    counts = [-(-length // page_size) for length in lengths.tolist()]
    assert indptr.tolist() == [0, *itertools.accumulate(counts)]
    pages = [page for row, n in zip(table.tolist(), counts, strict=True) for page in row[:n]]
    assert indices[: len(pages)].tolist() == pages
    assert last_page_len.tolist() == [n % page_size or page_size for n in lengths.tolist()]
    assert indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_strided_tables_with_empty_and_full_rows(run, device, page_size, dtype):
    table = torch.randperm(5 * 600, device=device, dtype=dtype).view(600, 5).T
    lengths = [0, 1, page_size, 600 * page_size, 513 * page_size + 1]
    strided = table.new_tensor(lengths).repeat_interleave(2)[::2]
    assert_lists_pages(run, table, strided, page_size)


def test_more_rows_than_one_block(kernels, device):
    table = torch.randperm(1100 * 2, device=device).view(1100, 2)
    assert_lists_pages(KERNEL_SETS[kernels], table, torch.arange(1100, device=device) % 9, 4)


def test_impossible_lengths_stay_inside_the_table(run, device):
    table = torch.tensor([[4, 5], [6, 7]], device=device)
    indptr, indices, _ = run.build_csr(table, table.new_tensor([-3, 2**40]), 4)
    assert (indptr.tolist(), indices[:2].tolist()) == ([0, 0, 2], [6, 7])


def test_locate_skips_padding_and_rows_without_tokens_or_pages(run, device):
    table = torch.arange(400, 0, -1, device=device).view(5, 80)
    lengths, counts = [5, 7, 0, 300, 4], [2, 0, 1, 290, 4]
    csr = run.build_csr(table, table.new_tensor(lengths), 4)
    qo_indptr = csr[0].new_tensor([0, *itertools.accumulate(counts)])
    expected = [
        pages[at // 4] * 4 + at % 4 if length else -1
        for pages, length, count in zip(table.tolist(), lengths, counts, strict=True)
        for at in range(length - count, length)
    ]
    assert run.locate(qo_indptr, *csr, 4, sum(counts) + 3).tolist() == [*expected, -1, -1, -1]
    assert run.locate(qo_indptr + 2, *csr, 4, 4).tolist() == [-1, -1, *expected[:2]]
