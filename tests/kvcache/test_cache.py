import dataclasses
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ptx_emulator import counted
from slotwise.kernels.paging.step import advance
from slotwise.kvcache import KvSlot, OutOfPages, OutOfSlots, PagedKvCache, StaleStep, sizes
from tests.kvcache.flashinfer_harness import HEADS, Layers, flashinfer_cache, load
from tests.kvcache.reference import (
    assert_pages_accounted,
    fill,
    make_cache,
    random_qkv,
    snapshot,
)


@pytest.fixture
def cache(device, kernels):
    return make_cache(device, kernels)


def test_slots_are_values_and_any_u64_is_an_id(cache):
    assert cache.acquire(7) == KvSlot(request_id=7, kv_cache_idx=0, position=0)
    assert cache.acquire(2**64 - 1) == KvSlot(2**64 - 1, 1, 0)
    assert cache.acquire(np.int64(0)) == KvSlot(0, 2, 0)
    cache.step({2**64 - 1: 5})
    cache.release(7)
    assert cache.acquire(8).kv_cache_idx == 0
    assert cache.slot(2**64 - 1) == KvSlot(2**64 - 1, 1, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        cache.slot(8).position = 1


def test_a_step_describes_its_batch_in_order_and_keeps_its_arrays(cache):
    fill(cache, {7: 3, 8: 4})
    step = cache.step({8: 1, 7: 6})
    cache.step({7: 9})
    assert step.slots.tolist() == [1, 0]
    assert step.positions.tolist() == [4, 3, 4, 5, 6, 7, 8]
    assert step.metadata.paged_kv_indptr.tolist() == [0, 2, 5]
    assert step.metadata.paged_kv_last_page_len.tolist() == [1, 1]
    assert (step.num_rows, cache.free_pages) == (2, 32 - 2 - 5)


def test_requests_are_released_together_or_not_at_all(cache):
    fill(cache, {7: 1, 8: 9, 9: 3, 10: 5})
    cache.set_decoding([9, 8, 7, 10])
    with pytest.raises(KeyError, match="11"):
        cache.release_many([7, 11])
    assert cache.request_ids == [7, 8, 9, 10]
    cache.release_many([])
    cache.release_many([10, 8, 10])
    assert (cache.request_ids, cache.free_pages) == ([7, 9], 30)
    assert cache.decode_step().slots.tolist() == [2, -1, 0, -1]
    assert_pages_accounted(cache)


def test_decode_rows_follow_the_live_requests_until_they_are_chosen(cache):
    fill(cache, {7: 1, 8: 2, 9: 3})
    cache.release(8)
    assert cache.decode_step().positions.tolist() == [1, 3]
    cache.set_decoding([9, 7], num_rows=4)
    cache.release(9)
    assert cache.acquire(10).kv_cache_idx == 1
    step = cache.decode_step()
    assert (step.num_rows, step.slots.tolist()) == (4, [-1, 0, -1, -1])
    assert step.active.tolist() == [False, True, False, False]
    cache.set_decoding(None)
    assert cache.decode_step().positions.tolist() == [3, 0]


def test_fork_and_truncate_leave_the_other_request_alone(cache):
    fill(cache, {7: 10})
    before = cache.read(7, 1)
    assert cache.fork(7, 9) == KvSlot(9, 1, 10)
    assert cache.free_pages == 32 - 4
    fill(cache, {9: 1})
    assert cache.truncate(9, 5) == KvSlot(9, 1, 5)
    fill(cache, {9: 3})
    for kept, parent, child in zip(before, cache.read(7, 1), cache.read(9, 1), strict=True):
        assert torch.equal(parent, kept)
        assert torch.equal(child[:5], kept[:5])
    assert_pages_accounted(cache)


def attend(cache, layer=0, options=None, **wrong):
    q, k, v = random_qkv(cache, 2)
    tensors = {"q": q, "k": k, "v": v}
    tensors |= {name: change(tensors[name]) for name, change in wrong.items()}
    cache.latest.attend(layer, **tensors, **options or {})


REFUSALS = [
    (lambda c: c.step({1: 1, 2: 3}), OutOfPages, "needs 1 more, and 0 of 4"),
    (lambda c: c.decode_step(), OutOfPages, "needs 1 more"),
    (lambda c: c.truncate(3, 2), OutOfPages, "shared page"),
    (lambda c: c.acquire(4), OutOfSlots, "max_slots"),
    (lambda c: c.fork(1, 4), OutOfSlots, "max_slots"),
    (lambda c: c.acquire(1), ValueError, "already has a slot"),
    (lambda c: c.fork(1, 2), ValueError, "already has a slot"),
    (lambda c: c.acquire(-1), ValueError, "request id"),
    (lambda c: c.acquire(2**64), ValueError, "request id"),
    (lambda c: c.acquire("7"), TypeError, "integer"),
    (lambda c: c.step({1: 1, 99: 1}), KeyError, "unknown request id 99"),
    (lambda c: c.release(99), ValueError, "unknown request id 99"),
    (lambda c: c.set_decoding([1, 2, 1]), ValueError, "request 1 is repeated"),
    (lambda c: c.set_decoding([1, 2], num_rows=1), ValueError, "num_rows"),
    (lambda c: c.step({1: 10**9}), ValueError, "past max_seq_len"),
    (lambda c: c.decode_step(8), ValueError, "past max_seq_len"),
    (lambda c: c.step({}), ValueError, "at least one"),
    (lambda c: c.step({1: 0}), ValueError, "new tokens"),
    (lambda c: c.step({1: 1.0}), TypeError, "integer"),
    (lambda c: c.truncate(1, 7), ValueError, "request 1 has 6"),
    (lambda c: c.stop_when(1, tokens=range(17)), ValueError, "limit is 16"),
    (lambda c: c.read(1, -1), ValueError, "layer"),
    (lambda c: attend(c, layer=2), ValueError, "layer"),
    (lambda c: attend(c, q=lambda q: q[:, :3]), ValueError, "q has shape"),
    (lambda c: attend(c, k=lambda k: k[:1]), ValueError, "k has shape"),
    (lambda c: attend(c, v=torch.Tensor.half), ValueError, "v has dtype"),
    (lambda c: attend(c, v=lambda v: v.to("meta")), ValueError, "v is on device"),
    (lambda c: attend(c, options={"window": 0}), ValueError, "window"),
    (lambda c: attend(c, options={"soft_cap": -1.0}), ValueError, "soft_cap"),
    (lambda c: attend(c, options={"sinks": 1}), TypeError, "sinks"),
    (lambda c: c.latest.rollback(torch.zeros(3).int()), ValueError, "accepted has shape"),
    (lambda c: (c.latest.metadata.close(), attend(c)), ValueError, "closed"),
]


@pytest.mark.parametrize(("action", "error", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(device, action, error, message):
    cache = make_cache(device, num_pages=4, max_slots=3, max_seq_len=12)
    fill(cache, {1: 4, 2: 5})
    cache.fork(1, 3)
    fill(cache, {1: 1})
    cache.latest = cache.step({1: 1, 2: 1})
    before = snapshot(cache)
    with pytest.raises(error, match=message):
        action(cache)
    assert snapshot(cache) == before
    assert_pages_accounted(cache)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache, step: cache.step({1: 1}),
        lambda cache, step: cache.decode_step(),
        lambda cache, step: cache.fork(1, 2),
        lambda cache, step: cache.truncate(1, 1),
        lambda cache, step: cache.release(1),
        lambda cache, step: cache.set_decoding([1]),
        lambda cache, step: step.rollback(step.positions * 0),
        lambda cache, step: step.retire(step.positions),
    ],
)
def test_a_stale_step_is_refused(device, change):
    cache = make_cache(device)
    fill(cache, {1: 3})
    step = cache.decode_step()
    change(cache, step)
    before = snapshot(cache)
    with pytest.raises(StaleStep):
        step.attend(0, *random_qkv(cache, 1))
    with pytest.raises(StaleStep):
        step.rollback(step.positions)
    assert snapshot(cache) == before


@pytest.mark.parametrize("take", [lambda cache: cache.step({1: 4}), lambda c: c.decode_step(4)])
def test_a_step_that_fails_to_launch_misleads_no_later_fork(cache, monkeypatch, take):
    fill(cache, {1: 4, 2: 4})
    with monkeypatch.context() as patch:
        patch.setitem(advance.functions, cache.kernels, Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            take(cache)
    assert cache.fork(1, 3).position == 4
    assert_pages_accounted(cache)


def test_a_stale_steps_drafts_follow_later_steps_onto_new_pages(cache):
    fill(cache, {1: 1})
    stale = cache.decode_step(3).metadata
    assert stale.lengths().tolist() == [2, 3, 4]
    fill(cache, {1: 40})
    assert stale == cache.decode_step(3).metadata
    assert stale.lengths().tolist() == [45, 46, 47]


def test_a_finished_request_keeps_its_slot_but_takes_no_step(cache):
    fill(cache, {1: 3, 2: 3})
    cache.stop_when(1, length=4)
    step = cache.decode_step()
    step.retire(step.positions)
    assert (cache.finished(), cache.slot(1).position, cache.free_pages) == ([1], 0, 31)
    with pytest.raises(ValueError, match="request 1 has finished"):
        cache.step({1: 1})
    cache.release(1)
    step = fill(cache, {3: 5})
    step.retire(step.slots)
    assert cache.finished() == []


def test_a_decode_step_is_two_launches_with_no_upload_or_read_back(device, strict_cuda):
    cache = make_cache(device, "triton")
    fill(cache, {1: 3, 2: 5, 3: 1})
    cache.decode_step()
    for _ in range(6):
        with strict_cuda.counting() as counts:
            cache.decode_step()
        assert counts == {"launches": 2}


def test_requests_come_and_go_with_no_read_back(device, strict_cuda):
    cache = make_cache(device, "triton", num_pages=5)
    with strict_cuda.counting() as counts:
        for request in range(4):
            cache.acquire(request)
            cache.step({request: 9})
            cache.fork(request, 100)
            cache.truncate(100, 9)
            cache.release(100)
            cache.release(request)
            if request == 0:
                assert counts["read_backs"] == 0
    # The host cannot tell when shared pages become free, so it asks when its count runs out.
    assert 0 < counts["read_backs"] < 4


@pytest.mark.cuda
def test_a_gpu_step_never_synchronises(device, flashinfer):
    cache = make_cache(device, "triton", head_dim=64, dtype=torch.bfloat16)
    fill(cache, {1: 3, 2: 5})
    tensors = random_qkv(cache, 2)
    cache.decode_step().attend(0, *tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(8):
            cache.decode_step().attend(0, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.slot(2).position == 14


@pytest.mark.cuda
def test_work_goes_to_the_current_stream_of_the_caches_own_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    cache, stream = make_cache(device, "triton"), torch.cuda.Stream(device)
    k, v = random_qkv(cache, 3)[1:]
    cache.acquire(1)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        with torch.cuda.device(device):
            torch.cuda._sleep(10**8)  # a launch on any other stream would run before the sum
        late = k + 1
        cache.step({1: 3}).attend(0, late, late, v)
        assert torch.equal(cache.read(1, 0)[0], k + 1)


@pytest.mark.parametrize(("memory", "pages"), [(8192, 8), ("8 KiB", 8), ("9kb", 8), ("25 %", 4)])
def test_the_pool_is_sized_from_memory(device, monkeypatch, memory, pages):
    monkeypatch.setattr(sizes, "free_memory", lambda device: 16 * 1024)
    assert make_cache(device, num_pages=None, memory=memory).free_pages == pages


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": "1MB"}, "one of num_pages and memory"),
        ({"num_pages": None, "memory": 100}, "holds no page"),
        ({"num_pages": None, "memory": "2,5GB"}, "not a size"),
        ({"num_pages": None, "memory": 0.5}, "needs a unit"),
        ({"num_pages": None, "memory": "120%"}, "more than 100%"),
        ({"num_pages": 2**31}, "num_pages"),
        ({"max_slots": 10**9}, "max_slots"),
        ({"page_size": 0}, "page_size"),
        ({"layout": "nhd"}, "layout"),
        ({"dtype": torch.int8}, "dtype"),
        ({"decode": "fast"}, "decode"),
        ({"k_scale": 0.5}, "only with kv_dtype"),
        ({"kv_dtype": torch.float8_e4m3fn, "v_scale": [1.0]}, "each of 2 layers"),
    ],
)
def test_bad_settings_are_refused(device, changes, message):
    with pytest.raises(ValueError, match=message):
        make_cache(device, **changes)


def test_a_batch_of_too_many_keys_is_refused(device, monkeypatch):
    monkeypatch.setattr("slotwise.kvcache.host_bounds.MAX_BATCH_TOKENS", 40)
    cache = make_cache(device)
    fill(cache, {1: 16, 2: 16})
    cache.fork(1, 3)
    before = snapshot(cache)
    for too_many in cache.decode_step, lambda: cache.step({1: 1, 2: 1, 3: 1}):
        with pytest.raises(ValueError, match="40 tokens in all"):
            too_many()
    assert snapshot(cache) == before


def test_a_cache_made_in_inference_mode_works_outside_it_and_tracks_no_gradient(device):
    with torch.inference_mode():
        cache = PagedKvCache(1, 2, 8, 4, dtype=torch.float32, device=device)
        cache.acquire(1)
        cache.decode_step()
    tensors = [x.requires_grad_() for x in random_qkv(cache, 1)]
    assert not cache.decode_step().attend(0, *tensors).requires_grad
    assert not cache.read(1, 0)[0].requires_grad


@pytest.mark.emulator
def test_planning_ahead_takes_the_schedule_out_of_the_first_attend(flashinfer, device):
    cache = flashinfer_cache(device)
    load(cache, {0: 300, 1: 7})
    layers = Layers(cache)
    layers(cache.decode_step())  # This runs the self-test.
    with counted() as unplanned:
        layers(cache.decode_step())
    step = cache.decode_step()
    with counted() as planning:
        step.plan(0, HEADS)
    with counted() as attending:
        outs = layers(step)
    layers.check(outs, [0, 1])
    assert len(planning) == 1
    assert [each.name for each in unplanned].count(planning[0].name) == 1
    assert planning[0].name not in [each.name for each in attending]


def test_read_is_contiguous_within_one_hnd_page(device):
    cache = PagedKvCache(1, 2, 8, num_pages=4, layout="HND", device=device)
    cache.acquire(1)
    cache.step({1: 5})
    assert all(part.is_contiguous() for part in cache.read(1, 0))
