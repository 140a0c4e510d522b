import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slotwise.kvcache import LayerSpec, PrefixIndex
from slotwise.kvcache.capture import no_garbage_collection
from tests.interrupts import interrupt
from tests.kvcache.reference import fill, make_cache

PROMPT = list(range(100, 114))


@pytest.fixture
def cache(device, kernels):
    return make_cache(device, kernels, num_pages=8)


def published(cache, prefixes, tokens, namespace=None):
    fill(cache, {0: len(tokens)})
    prefixes.publish(0, tokens, namespace)
    keys = cache.read(0, 1)[0]
    cache.release(0)
    return keys


def hits(cache, prefixes, tokens, namespace=None):
    cache.acquire(9)
    count = prefixes.reuse(9, tokens, namespace)
    cache.release(9)
    return count


def test_whole_pages_of_equal_tokens_are_reused_and_one_token_is_left(cache):
    prefixes = PrefixIndex(cache)
    keys = published(cache, prefixes, PROMPT, "a")
    assert hits(cache, prefixes, PROMPT[:12], "a") == 8
    assert hits(cache, prefixes, [*PROMPT[:7], 0, *PROMPT[8:]], "a") == 4
    assert hits(cache, prefixes, PROMPT[4:], "a") == 0
    assert hits(cache, prefixes, [], "a") == 0
    assert [hits(cache, prefixes, PROMPT[4:], other) for other in (None, "b", 0)] == [0, 0, 0]
    cache.acquire(1)
    assert prefixes.reuse(1, PROMPT, "a") == 12
    assert torch.equal(cache.read(1, 1)[0], keys[:12])
    assert cache.free_pages == 5


def test_eviction_takes_the_end_of_the_least_recent_prefix_and_spares_pages_in_use(cache):
    prefixes, other = PrefixIndex(cache), list(range(13))
    published(cache, prefixes, PROMPT)
    published(cache, prefixes, other)
    hits(cache, prefixes, PROMPT)
    assert prefixes.evict(4)
    assert (hits(cache, prefixes, other), hits(cache, prefixes, PROMPT)) == (4, 12)
    cache.acquire(1)
    prefixes.reuse(1, PROMPT[:9])
    assert not prefixes.evict(7)
    assert (cache.free_pages, len(prefixes)) == (4, 4)
    assert prefixes.evict(6)
    assert hits(cache, prefixes, PROMPT) == 8


def test_pages_under_several_namespaces_are_all_given_back(cache):
    prefixes = PrefixIndex(cache)
    fill(cache, {0: 14})
    for namespace in range(4):
        prefixes.publish(0, PROMPT, namespace)
    cache.release(0)
    assert prefixes.evict(8)


def test_tokens_that_the_request_does_not_hold_are_refused(cache):
    prefixes = PrefixIndex(cache)
    fill(cache, {0: 5})
    with pytest.raises(ValueError, match="has 5 tokens, not 14"):
        prefixes.publish(0, PROMPT)
    with pytest.raises(ValueError, match="already has 5"):
        prefixes.reuse(0, PROMPT)


def test_a_prefix_goes_from_its_end_though_two_requests_computed_its_start(cache):
    prefixes = PrefixIndex(cache)
    published(cache, prefixes, PROMPT[:8])
    published(cache, prefixes, PROMPT)
    assert prefixes.evict(6)
    assert hits(cache, prefixes, PROMPT) == 8


def test_a_page_that_is_in_use_under_another_namespace_is_passed_over(cache):
    prefixes = PrefixIndex(cache)
    fill(cache, {0: 4})
    for namespace in "ab":
        prefixes.publish(0, PROMPT[:4], namespace)
    cache.release(0)
    cache.acquire(1)
    prefixes.reuse(1, PROMPT, "b")
    published(cache, prefixes, PROMPT[:8], "c")
    assert not prefixes.evict(8)
    assert prefixes.evict(6)
    assert [hits(cache, prefixes, PROMPT, namespace) for namespace in "abc"] == [4, 4, 4]


class Elements(TorchDispatchMode):
    """Counts the elements of every tensor that is made. Views and writes in place make none."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not any(output.alias_info for output in operator._schema.returns):
            self.count += sum(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
        return result


def costs_in_a_full_index(length, holder, window):
    """Each call's lines and elements, once four long prompts and a short one fill the pool."""
    specs = [LayerSpec(1, 1), *[LayerSpec(1, 1, window=8)] * window]
    cache = make_cache("cpu", "torch", specs, num_pages=length + 4, max_seq_len=max(length, 64))
    prefixes, costs = PrefixIndex(cache), []

    def measure(call, *arguments):
        # A collection would add the calls of its callbacks, such as Hypothesis's, to the count.
        with no_garbage_collection(), Elements() as elements:
            costs.append((len(interrupt(lambda: call(*arguments), None)), elements.count))

    for request, count in enumerate([length] * 4 + [16]):
        cache.acquire(request)
        cache.step({request: count})
        prefixes.publish(request, [request] * count)
        if holder == "fork" and request < 4:
            cache.fork(request, request + 10)
        if holder != "publisher" or request == 4:
            cache.release(request)
    if holder:
        measure(prefixes.evict, 5)
    assert cache.free_pages == 0
    for request in range(20, 30):
        measure(prefixes.evict, 1)
        cache.acquire(request)
        measure(prefixes.reuse, request, [request] * 4)
        cache.step({request: 4})
        measure(prefixes.publish, request, [request] * 4)
        measure(cache.release, request)
    assert len(prefixes) == cache.num_pages
    return costs


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("holder", [None, "publisher", "fork"])
def test_no_call_costs_more_in_a_larger_index(holder, window):
    assert costs_in_a_full_index(64, holder, window) == costs_in_a_full_index(1024, holder, window)


def test_a_dropped_cache_with_an_index_frees_its_pool_without_a_collection():
    cache = make_cache("cpu", "torch")
    prefixes, pool = PrefixIndex(cache), weakref.ref(cache.pool.tensor)
    with no_garbage_collection():
        del cache, prefixes
        assert pool() is None
