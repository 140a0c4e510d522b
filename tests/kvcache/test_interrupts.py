"""After an interrupt anywhere, a request is as before the call or after, and no page is lost."""

from itertools import chain, repeat
from unittest.mock import DEFAULT, Mock

import pytest
import torch

from slotwise.kvcache import DecodeGraph
from tests.interrupts import interrupt, spread
from tests.kvcache.machine import Modelled

pytestmark = pytest.mark.integration


def scene(device):
    """Requests 5 and 16 share two indexed pages, 17 is empty, and one page is only indexed.

    At the next step, the first page leaves the second layer's window.
    """
    sizes = {"page_size": 4, "num_pages": 9, "max_slots": 4, "max_seq_len": 16}
    model = Modelled(device, "torch", reaches=[{}, {"window": 5}], **sizes)
    cache = model.cache
    for request, length in (0, 4), (5, 10):
        model.acquire()
        model.step({request: length})
        model.publish(request)
    model.release(0)
    model.fork(5)
    model.acquire()
    cache.stop_when(5, tokens=[7])
    return model


def drafts(cache, then):
    step = cache.decode_step(3)
    then(step, torch.tensor([7, 1, 2], device=cache.device))


OPERATIONS = {
    "acquire": lambda model, cache: cache.acquire(99),
    "release": lambda model, cache: cache.release(5),
    "fork": lambda model, cache: cache.fork(5, 99),
    "truncate": lambda model, cache: cache.truncate(5, 6),
    "expire": lambda model, cache: cache.free_expired_pages(),
    "step": lambda model, cache: cache.step({5: 3, 17: 2}),
    "set_decoding": lambda model, cache: cache.set_decoding([16, 5], 3),
    "rollback": lambda model, cache: drafts(cache, lambda step, kept: step.rollback(kept)),
    "retire": lambda model, cache: drafts(cache, lambda step, sampled: step.retire(sampled)),
    "replay": lambda model, cache: DecodeGraph(cache, id, tokens_per_row=3).replay(),
    "widen": lambda model, cache: cache.widen(6, 40),
    "reuse": lambda model, cache: model.prefixes.reuse(17, model.tokens[5]),
    "publish": lambda model, cache: model.prefixes.publish(16, model.tokens[16], "other"),
    "evict": lambda model, cache: model.prefixes.evict(5),
    "clear": lambda model, cache: model.prefixes.clear(),
}


def contents(cache):
    return {each: cache.read(each, 0)[0].flatten().tolist() for each in cache.request_ids}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_loses_nothing(device, name, stride):
    def attempt(at):
        model = scene(device)
        points = interrupt(lambda: OPERATIONS[name](model, model.cache), at)
        return model, points

    before, (done, points) = contents(scene(device).cache), attempt(None)
    after, is_step = contents(done.cache), name in ("step", "rollback", "retire", "replay")
    assert len(points) > 5
    for at in spread(points, 2)[::stride]:
        model, _ = attempt(at)
        cache, found = model.cache, contents(model.cache)
        assert found.keys() in (before.keys(), after.keys()), points[at]
        for request, values in found.items():
            if request in cache.finished():
                cache.release(request)
            elif is_step:  # it commits positions that nothing has written yet
                assert values[: len(before[request])] == before[request], points[at]
                cache.truncate(request, len(before[request]))
            else:
                assert values in (before.get(request), after.get(request)), points[at]

        model.tokens = contents(cache)
        model.check()
        cache.set_decoding(None)
        model.decode(1, stall=False, accepted=None, stopping=None)
        model.check()
        for pages in range(cache.num_pages + 1):
            model.evict(pages)
        model.drain()


def test_a_callers_own_graph_never_meets_a_half_made_cut(device, monkeypatch):
    cache = scene(device).cache
    cache.allocator.bounds.caller_replays = True
    table, once = cache.allocator.table, chain([KeyboardInterrupt], repeat(DEFAULT))
    copy = Mock(wraps=cache.pool.copy_if_shared, side_effect=once)
    monkeypatch.setattr(cache.pool, "copy_if_shared", copy)
    slot = cache.slot(5).kv_cache_idx
    with pytest.raises(KeyboardInterrupt):
        cache.truncate(5, 6)
    assert table.ref_counts[table.page_table[slot, 1]] == 1


def test_a_read_from_another_thread_does_not_take_a_change_for_an_interrupted_one(device):
    cache = scene(device).cache
    epoch = cache.allocator.epoch
    with cache.allocator:
        assert (cache.max_slots, cache.max_seq_len, cache.request_ids) == (4, 16, [5, 16, 17])
        assert (cache.num_pages, cache.page_size, cache.attention_backends) == (9, 4, [])
    assert cache.allocator.epoch == epoch
