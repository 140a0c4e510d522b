import pytest
import torch

from slotwise.kernels.block_table import block_table, block_table_torch
from tests.kernels.planners import running_total


@pytest.mark.parametrize(
    ("lengths", "page_size"), [([0], 16), ([1, 16, 0, 17, 0], 16), ([5, 1024, 1025, 2500], 1)]
)
def test_each_row_lists_its_pages(device, kernels, lengths, page_size):
    counts = [-(-length // page_size) for length in lengths]
    indptr = running_total(counts)
    indices = torch.randperm(sum(counts) + 3).int() + 1
    last_page_len = (torch.tensor(lengths, dtype=torch.int32) - 1) % page_size + 1
    spread = block_table if kernels == "triton" else block_table_torch

    csr = (array.to(device) for array in (indptr, indices, last_page_len))
    table, seen, empty = spread(*csr, page_size, max(*counts, 1))

    assert table.dtype == seen.dtype == torch.int32
    assert seen.tolist() == [length or 1 for length in lengths]
    assert empty.tolist() == [length == 0 for length in lengths]
    for row, count in enumerate(counts):
        expected = indices[indptr[row] : indptr[row + 1]].tolist() or [0]
        assert table[row, : count or 1].tolist() == expected
