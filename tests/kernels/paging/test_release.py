import pytest
import torch

from slotwise.kernels.paging.release import drop_pages, expire, retire, rollback, truncate
from slotwise.kernels.paging.slot_table import Reach
from tests.kernels.paging.model import Model, take_step


def with_shared_prefix(lengths, page_size, shared_pages):
    """Every slot starts with slot 0's pages."""
    model = Model(lengths, page_size, spare_pages=12)
    for pages in model.pages[1:]:
        model.free += pages[:shared_pages]
        pages[:shared_pages] = model.pages[0][:shared_pages]
    return model


@pytest.mark.parametrize("length", [0, 2, 7, 1301, 1400])
def test_truncate_frees_only_what_nobody_else_holds(torch_or_triton, device, guards, length):
    model = with_shared_prefix([1400, 9], page_size=2, shared_pages=3)
    table = model.table(device, guards)
    for slot, kept in (0, length), (1, 0):
        truncate.using(torch_or_triton)(table, table.positions.new_tensor([slot]), kept)
        model.truncate(slot, kept)
        model.assert_matches(table)


def test_slots_that_share_pages_are_emptied_together(torch_or_triton, device, guards):
    model = with_shared_prefix([700, 9, 6, 600], page_size=2, shared_pages=3)
    table = model.table(device, guards)
    for slots in [3, 0], [1, 2]:
        truncate.using(torch_or_triton)(table, table.positions.new_tensor(slots), 0)
        for slot in slots:
            model.truncate(slot, 0)
        model.assert_matches(table)
    assert int(table.free_count) == model.num_pages


def test_rollback_keeps_accepted_drafts_and_nothing_older_is_lost(torch_or_triton, device, guards):
    model = with_shared_prefix([4, 4, 5, 7, 6], page_size=2, shared_pages=2)
    table = model.table(device, guards)
    arrays = take_step(torch_or_triton, model, table, guards, [0, 1, -1, 2, 3], [3] * 5)
    rollback.using(torch_or_triton)(
        table, arrays, torch.tensor([-5, 1, 0, 2, 2**40], device=device)
    )
    for slot, length in enumerate([4, 5, 7, 10]):
        model.truncate(slot, length)
    model.assert_matches(table)


def test_rows_that_share_pages_retire_together(torch_or_triton, device, guards):
    model = with_shared_prefix([4, 4, 5, 7], page_size=2, shared_pages=2)
    table = model.table(device, guards)
    table.stop_tokens[:2, 15] = 9
    table.stop_lengths[2:] = torch.tensor([6, 9])
    for slots, sampled, done in [
        ([0, 1, -1, 2, 3], [9, -1, 9, 1, 9], [0, 2]),
        ([0, 1, 2, 3], [9, 9, 9, 1], [1, 3]),
    ]:
        model.free = table.free_stack[: int(table.free_count)].tolist()
        arrays = take_step(torch_or_triton, model, table, guards, slots, [1] * len(slots))
        retire.using(torch_or_triton)(table, arrays, torch.tensor(sampled, device=device))
        for slot in done:
            model.truncate(slot, 0)
            model.finished.add(slot)
        model.assert_matches(table)
    assert int(table.free_count) == model.num_pages


def test_a_page_listed_twice_loses_two_references(torch_or_triton, device, guards):
    model = with_shared_prefix([2, 2], page_size=2, shared_pages=1)
    table = model.table(device, guards)
    drop_pages.using(torch_or_triton)(table, table.page_table[:, 0].contiguous())
    assert sorted(table.free_stack.tolist()) == list(range(model.num_pages))
    assert int(table.free_count) == model.num_pages


def test_a_page_out_of_reach_is_given_up_once_and_freed_by_its_last_holder(
    torch_or_triton, device, guards
):
    model = with_shared_prefix([9, 12, 7], page_size=2, shared_pages=3)
    model.reach = Reach(2)
    table = model.table(device, guards)
    for slots in [0, 1], [2, -1, 1]:
        expire.using(torch_or_triton)(table, table.positions.new_tensor(slots))
        model.expire(slots)
        model.assert_matches(table)
    for slot in range(3):
        truncate.using(torch_or_triton)(table, table.positions.new_tensor([slot]), 0)
        model.truncate(slot, 0)
        model.assert_matches(table)


def test_a_row_that_keeps_its_pages_only_finishes(torch_or_triton, device, guards):
    model = Model([4, 5], page_size=2, spare_pages=1)
    table = model.table(device, guards)
    table.stop_tokens[:, 0] = 9
    table.keeps_pages[1] = 1
    arrays = take_step(torch_or_triton, model, table, guards, [0, 1], [1, 1])
    retire.using(torch_or_triton)(table, arrays, torch.tensor([9, 9], device=device))
    model.truncate(0, 0)
    model.finished = {0, 1}
    model.assert_matches(table)
