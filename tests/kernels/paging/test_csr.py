import itertools

import pytest
import torch

from slotwise.kernels.paging.csr import DenseRows, empty_csr, write_csr
from slotwise.kernels.paging.locate import locate


def build_csr(torch_or_triton, table, lengths, page_size):
    csr = empty_csr(len(table), table.numel(), table.device)
    write_csr.using(torch_or_triton)(
        DenseRows(table, lengths, page_size, table.shape[1] * page_size), csr
    )
    return csr


def assert_lists_pages(torch_or_triton, table, lengths, page_size):
    indptr, indices, last_page_len = build_csr(torch_or_triton, table, lengths, page_size)
    counts = [-(-length // page_size) for length in lengths.tolist()]
    assert indptr.tolist() == [0, *itertools.accumulate(counts)]
    pages = [page for row, n in zip(table.tolist(), counts, strict=True) for page in row[:n]]
    assert indices[: len(pages)].tolist() == pages
    assert last_page_len.tolist() == [n % page_size or page_size for n in lengths.tolist()]
    assert indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_strided_tables_with_empty_and_full_rows(torch_or_triton, device, page_size, dtype):
    table = torch.randperm(5 * 600, device=device, dtype=dtype).view(600, 5).T
    lengths = [0, 1, page_size, 600 * page_size, 513 * page_size + 1]
    strided = table.new_tensor(lengths).repeat_interleave(2)[::2]
    assert_lists_pages(torch_or_triton, table, strided, page_size)


@pytest.mark.parametrize(
    ("rows", "block"), [(40, 16), pytest.param(1100, 1024, marks=pytest.mark.slow)]
)
def test_more_rows_than_one_block(kernels, device, monkeypatch, rows, block):
    monkeypatch.setattr("slotwise.kernels.paging.csr._ROW_BLOCK", block)
    table = torch.randperm(rows * 2, device=device).view(rows, 2)
    assert_lists_pages(kernels, table, torch.arange(rows, device=device) % 9, 4)


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("new_tokens", [1, 3])
def test_a_table_with_an_entry_for_each_token(
    torch_or_triton, device, guards, page_size, new_tokens
):
    pages = torch.randperm(6 * 20, device=device).view(6, 20)
    tokens = (pages[:, :, None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    #          live, padding, too long, no such row twice, one token
    row_ids = [4, 0, 2, -1, 6, 5]
    given, lengths = [7, 0, 2**40, 5, 5, 1], [8, 0, 19, 0, 0, 2 if new_tokens == 1 else 0]
    inputs = tokens.int(), pages.new_tensor(given), page_size, 19, pages.new_tensor(row_ids)
    listed = [
        pages[i, : -(-n // page_size)].tolist() if n else []
        for i, n in zip(row_ids, lengths, strict=True)
    ]
    csr = [guards.around(each) for each in empty_csr(6, sum(map(len, listed)), device)]
    slot_mapping = guards.around(pages.new_zeros(6 * new_tokens))

    write_csr.using(torch_or_triton)(
        DenseRows(*inputs, divisor=page_size, length_offset=1), csr, slot_mapping
    )

    assert csr[0].diff().tolist() == list(map(len, listed))
    assert csr[1].tolist() == list(itertools.chain(*listed))
    assert csr[2].tolist() == [n % page_size or page_size for n in lengths]
    assert slot_mapping.view(6, -1).tolist() == [
        tokens[i, n - new_tokens : n].tolist() if n else [-1] * new_tokens
        for i, n in zip(row_ids, lengths, strict=True)
    ]


@pytest.mark.parametrize("page_size", [1, 4])
def test_entries_are_looked_up_in_a_mapping(torch_or_triton, device, guards, page_size):
    def tokens_of(pages):
        return (pages[..., None] * page_size + torch.arange(page_size, device=device)).flatten(-2)

    pages, mapped = (torch.randperm(3 * 600, device=device) for _ in range(2))
    table, mapping = tokens_of(pages.view(3, 600)).int(), tokens_of(mapped)
    lengths = [520 * page_size + 1, 0, 2]
    counts = [-(-length // page_size) for length in lengths]
    strided = mapping.repeat_interleave(2)[::2]
    sizes = page_size, 600 * page_size
    rows = DenseRows(table, pages.new_tensor(lengths), *sizes, None, page_size, 0, None, strided)
    csr, slot_mapping = empty_csr(3, sum(counts), device), guards.around(pages.new_zeros(6))

    write_csr.using(torch_or_triton)(rows, csr, slot_mapping)

    wanted = mapped[pages].view(3, 600).tolist()
    assert csr[1].tolist() == wanted[0][: counts[0]] + wanted[2][: counts[2]]
    slots = mapping[table].tolist()
    assert slot_mapping.tolist() == [*slots[0][lengths[0] - 2 : lengths[0]], -1, -1, *slots[2][:2]]


def test_an_entry_outside_the_mapping_gets_no_slot(torch_or_triton, device, guards):
    table = torch.tensor([[-1], [3], [2**40], [2]], device=device)
    mapping, slot_mapping = guards.around(table.new_tensor([7, 8, 9])), table.new_zeros(4)
    rows = DenseRows(table, table.new_ones(4), 1, 1, index_mapping=mapping)
    write_csr.using(torch_or_triton)(rows, empty_csr(4, 4, device), slot_mapping)
    assert slot_mapping.tolist() == [-1, -1, -1, 9]


def test_ragged_rows_that_are_shorter_than_their_queries_are_empty(torch_or_triton, device, guards):
    table = torch.arange(8, device=device).view(4, 2)
    starts = table.new_tensor([0, 3, 9, 9, 2**40]).repeat_interleave(2)[::2]
    rows = DenseRows(table, table.new_tensor([3, 5, 8, 8]), 4, 8, qo_indptr=starts)
    csr, copy = empty_csr(4, 8, device), guards.around(torch.ones(5, device=device).int())
    write_csr.using(torch_or_triton)(rows, csr, None, copy)
    assert (csr[0].tolist(), copy.tolist()) == ([0, 1, 1, 3, 3], [0, 3, 9, 9, 2**31 - 1])
    starts[2] = 0
    write_csr.using(torch_or_triton)(rows, csr, None, copy)
    assert copy.tolist() == [0, 3] + [2**31 - 1] * 3


def test_impossible_lengths_stay_inside_the_table(torch_or_triton, device):
    table = torch.tensor([[4, 5], [6, 7]], device=device)
    indptr, indices, _ = build_csr(torch_or_triton, table, table.new_tensor([-3, 2**40]), 4)
    assert (indptr.tolist(), indices[:2].tolist()) == ([0, 0, 2], [6, 7])


def test_locate_skips_padding_and_rows_without_tokens_or_pages(torch_or_triton, device):
    table = torch.arange(400, 0, -1, device=device).view(5, 80)
    lengths, counts = [5, 7, 0, 300, 4], [2, 0, 1, 290, 4]
    csr = build_csr(torch_or_triton, table, table.new_tensor(lengths), 4)
    qo_indptr = csr[0].new_tensor([0, *itertools.accumulate(counts)])
    expected = [
        pages[at // 4] * 4 + at % 4 if length else -1
        for pages, length, count in zip(table.tolist(), lengths, counts, strict=True)
        for at in range(length - count, length)
    ]
    assert locate.using(torch_or_triton)(qo_indptr, csr, 4, sum(counts) + 3).tolist() == [
        *expected,
        -1,
        -1,
        -1,
    ]
    assert locate.using(torch_or_triton)(qo_indptr + 2, csr, 4, 4).tolist() == [
        -1,
        -1,
        *expected[:2],
    ]
