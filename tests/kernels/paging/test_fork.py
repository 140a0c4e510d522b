import pytest
import torch

from slotwise.kernels.paging.fork import copy_if_shared, replace_if_shared, share_pages
from tests.kernels.paging.model import Model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_shared_page_is_copied_in_every_plane_and_only_once(
    torch_or_triton, device, guards, dtype
):
    model = Model([5, 0], page_size=2, spare_pages=2)
    table = model.table(device, guards)
    planes = guards.around(torch.randn(3, model.num_pages, 4100, device=device).to(dtype))
    expected = planes.clone()

    share_pages.using(torch_or_triton)(table, table.page_table[0, :3], table.page_table[1])
    table.positions[1] = 5
    for slot in 1, 1, 0:
        copy_if_shared.using(torch_or_triton)(table, slot, 2, planes)
        replace_if_shared.using(torch_or_triton)(table, slot, 2)

    model.lengths[1], model.pages[1] = 5, [*model.pages[0][:2], model.free.pop()]
    model.assert_matches(table)
    expected[:, model.pages[1][2]] = expected[:, model.pages[0][2]]
    assert torch.equal(planes.view(torch.uint8), expected.view(torch.uint8))


def test_many_pages_are_shared(torch_or_triton, device, guards):
    model = Model([1100, 0], page_size=1, spare_pages=0)
    table = model.table(device, guards)
    share_pages.using(torch_or_triton)(table, table.page_table[0], table.page_table[1])
    assert table.page_table[1].tolist() == model.pages[0]
    assert table.ref_counts.tolist() == [2] * 1100
