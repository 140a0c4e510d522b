import random

import pytest
import torch
import triton
import triton.language as tl

from slotwise.kernels.paging import step
from slotwise.kernels.paging.release import expire, truncate
from slotwise.kernels.paging.slot_table import Reach
from slotwise.kernels.paging.step import advance
from tests.kernels.paging.model import Model, take_step
from tests.kernels.programs import scheduled


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_prefill_chunks_and_decode_mix(torch_or_triton, device, guards, page_size):
    model = Model([0, 48, 47, 5, 9, 0], page_size, spare_pages=150)
    table = model.table(device, guards)
    take_step(torch_or_triton, model, table, guards, [3, 0, -1, 1, 2], [20, 33, 1, 1, 1])
    take_step(torch_or_triton, model, table, guards, [2, 5, 0], [1, 1, 15])


@pytest.mark.parametrize("longest", [1, 1300])
def test_long_rows_are_right_with_any_number_of_programs(torch_or_triton, device, guards, longest):
    model = Model([700, 3], page_size=1, spare_pages=2000)
    take_step(
        torch_or_triton, model, model.table(device, guards), guards, [1, 0], [1300, 600], longest
    )


@pytest.mark.parametrize("page_size", [1, 2, 4])
def test_rows_with_drafts(torch_or_triton, device, guards, page_size):
    model = Model([3, 4, 0], page_size, spare_pages=12)
    take_step(torch_or_triton, model, model.table(device, guards), guards, [1, -1, 0, 2], [3] * 4)


def test_rows_without_room_stall_and_write_nothing(torch_or_triton, device, guards):
    model = Model([4, 8, 12, 4, 5, 0], page_size=4, spare_pages=2, max_seq_len=12)
    model.finished = {5}
    arrays = take_step(
        torch_or_triton, model, model.table(device, guards), guards, range(6), [1] * 6
    )
    assert arrays.active.tolist() == [True, True, False, False, True, False]


def test_padding_after_a_fuller_step_lists_no_stale_page(torch_or_triton, device, guards):
    model = Model([3, 2, 0, 6], page_size=4, spare_pages=4)
    table = model.table(device, guards)
    arrays = take_step(torch_or_triton, model, table, guards, [0, 1, 2, 3], [1] * 4)
    truncate.using(torch_or_triton)(table, table.positions.new_tensor([2]), 0)
    arrays.slots[3] = -1
    roomier = torch.cat([arrays.indices] * 2)
    advance.using(torch_or_triton)(table, arrays._replace(indices=roomier), table.free_count, 1)
    assert arrays.indptr.tolist() == [0, 2, 3, 4, 4]
    assert arrays.last_page_len.tolist() == [1, 4, 1, 4]


def run_out_in_the_third_quarter(torch_or_triton, device, guards, rows):
    chance = random.Random(1)
    model = Model([chance.randrange(5) for _ in range(rows)], 2, rows * 3 // 8, max_seq_len=6)
    slots, table = chance.sample(range(rows), rows), model.table(device, guards)
    arrays = take_step(torch_or_triton, model, table, guards, slots, [1] * rows)
    assert rows // 2 < arrays.active.tolist().index(False) < rows * 3 // 4


def test_sums_carry_from_one_block_of_rows_to_the_next(
    torch_or_triton, device, guards, monkeypatch
):
    monkeypatch.setattr(step, "_ROW_BLOCK", 16)
    run_out_in_the_third_quarter(torch_or_triton, device, guards, 64)


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_4096_rows(kernels, device, guards):
    run_out_in_the_third_quarter(kernels, device, guards, 4096)


def test_drafts_carry_their_sums_from_block_to_block(torch_or_triton, device, guards, monkeypatch):
    monkeypatch.setattr(step, "_ROW_BLOCK", 16)
    model = Model([row % 7 for row in range(18)], page_size=2, spare_pages=15)
    take_step(torch_or_triton, model, model.table(device, guards), guards, range(18), [2] * 18)


def test_a_sequence_of_a_million_tokens(kernels, device, guards):
    model = Model([(1 << 20) - 40], page_size=16, spare_pages=2, max_seq_len=1 << 20)
    arrays = take_step(kernels, model, model.table(device, guards), guards, [0], [40])
    assert arrays.indptr.tolist() == [0, 1 << 16]


@triton.jit
def _racing_count(total):
    tl.store(total, tl.load(total) + 1)


def test_the_race_check_catches_a_race(device):
    if device == "cuda":
        pytest.skip("the check watches the interpreter")
    with pytest.raises(AssertionError, match="one program wrote"), scheduled("forward"):
        _racing_count[(2,)](torch.zeros(1))


@pytest.mark.parametrize("reach", [Reach(0), Reach(2), Reach(0, 3)])
@pytest.mark.parametrize("drafts", [1, 3])
def test_rows_list_only_the_pages_in_their_reach(torch_or_triton, device, guards, reach, drafts):
    model = Model([1100, 0, 12, 7], page_size=2, spare_pages=1, reach=reach)
    table, slots = model.table(device, guards), [2, -1, 0, 1, 3]
    expire.using(torch_or_triton)(table, table.positions.new_tensor(slots))
    model.expire(slots)
    model.assert_matches(table)
    model.free = table.free_stack[: int(table.free_count)].tolist()
    assert take_step(torch_or_triton, model, table, guards, slots, [drafts] * 5).active.sum() == 4


def test_a_table_that_follows_serves_the_rows_that_all_can_and_moves_no_slot(
    torch_or_triton, device, guards
):
    table = Model([2, 4, 3], page_size=2, spare_pages=5).table(device, guards)._replace(leads=False)
    starts = torch.arange(4, dtype=torch.int32, device=device)
    arrays = guards.around_all(step.StepArrays.empty(starts[:3], starts, 3, 7))
    advance.using(torch_or_triton)(table, arrays, starts.new_ones(1), 1)
    assert arrays.active.tolist() == [True, False, True]
    assert (table.positions.tolist(), int(table.free_count)) == ([2, 4, 3], 4)
