import pytest
import torch

from slotwise.kvcache import PrefixIndex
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
