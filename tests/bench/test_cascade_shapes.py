"""The cascade benchmark must check what it is named for, even at a rehearsal's sizes."""

import pytest

from bench.kernels.batches import SharedPrefixBatch
from bench.kernels.setting import small
from bench.kernels.test_cascade import SHAPES, planned, target_of

NESTED = {"groups": 2, "requests": 3, "root_len": 40, "prefix_len": 50, "suffix_len": 20}
NESTED |= {"qo_heads": 2, "kv_heads": 1, "head_dim": 64}


@pytest.mark.emulator
@pytest.mark.parametrize("shape", SHAPES)
def test_a_rehearsal_groups_every_shape_that_has_a_prefix(flashinfer, shape):
    from ptx_emulator import counted

    _, _, call = planned("slotwise", small(shape), "cpu", plans_again=False)
    with counted() as launches:
        call()
    (prefixes,) = (launch for launch in launches if launch.name == "_attend_to_prefixes")
    assert bool(prefixes.working_blocks) == ("prefix_len" in shape)


def test_shuffled_requests_share_the_whole_pages_of_their_root_and_prefix():
    in_order, shuffled = (SharedPrefixBatch(NESTED, "cpu", each).page_table for each in (0, 1))
    assert [len(column.unique()) for column in in_order.T] == [1, 1, 2, 2, 2, 6, 6]
    assert sorted(shuffled.tolist()) == sorted(in_order.tolist())
    assert len(in_order[:, 2].unique_consecutive()) == 2 < len(shuffled[:, 2].unique_consecutive())


def test_only_the_first_shape_and_the_unshared_one_have_a_target_against_no_cascade():
    assert [target_of("cascade=False", shape) for shape in SHAPES] == [1 / 3, None, None, 1.03]
