"""Small caches, and checks of their attention against fp64."""

from collections import Counter

import torch

from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.testing import dense_attention_and_lse

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_cache(device, kernels="torch", specs=None, **changes):
    """A small cache with shuffled pages, all NaN until written."""
    sizes = {"num_pages": 32, "page_size": 4, "max_slots": 8, "max_seq_len": 64}
    options = sizes | {"dtype": torch.float32, "device": device, "kernels": kernels} | changes
    shape = {"num_layers": 2, "num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    cache = PagedKvCache.for_layers(specs, **options) if specs else PagedKvCache(**shape | options)
    seeded = torch.Generator().manual_seed(0)
    for table in cache.allocator.tables:
        table.free_stack.copy_(torch.randperm(table.num_pages, generator=seeded))
    cache.pool.tensor.fill_(torch.nan)
    return cache


def random_qkv(cache, tokens, heads=HEADS):
    spec = cache.layers[0]
    return [
        torch.randn(tokens, count, spec.head_dim, device=cache.device).to(cache.dtype)
        for count in (heads, spec.num_kv_heads, spec.num_kv_heads)
    ]


def dense_attention(q, k, v, **options):
    """`q` holds the sequence's last tokens. All are [tokens, heads, dim]."""
    return dense_attention_and_lse(q, k, v, **options)[0]


def assert_attends(out, q, k, v, **options):
    tolerance = TOLERANCE[out.dtype]
    expected = dense_attention(q, k, v, **options)
    torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)


def fill(cache, new_tokens):
    """Take a step, acquiring what is new, and store random K and V in every layer."""
    for request_id in new_tokens:
        if request_id not in cache.request_ids:
            cache.acquire(request_id)
    step = cache.step(new_tokens)
    for layer in range(len(cache.layers)):
        step.attend(layer, *random_qkv(cache, step.num_tokens, cache.layers[0].num_kv_heads))
    return step


def snapshot(cache):
    """All that an operation which fails must leave as it was."""
    parts = (part for table in cache.allocator.tables for part in table)
    tables = [part.tolist() for part in parts if isinstance(part, torch.Tensor)]
    return cache.request_ids, tables, cache.pool.tensor.view(torch.uint8).tolist()


def assert_pages_accounted(cache):
    """Every page is free or held, as often as its count says; a partial page has one holder."""
    allocator = cache.allocator
    allocator.recover_if_dirty()
    positions = allocator.table.positions.tolist()
    for group, table in enumerate(allocator.tables):
        bounds = allocator.bounds.groups[group]
        counts, firsts = table.ref_counts.tolist(), table.first_pages.tolist()
        holders = Counter(
            page for each in allocator.holders[group] for page in each.rebuild().tolist()
        )
        for slot, (first, length) in enumerate(zip(firsts, positions, strict=True)):
            pages = table.page_table[slot, first : -(-length // cache.page_size)].tolist()
            assert length % cache.page_size == 0 or counts[pages[-1]] == 1
            holders.update(pages)
            if length:
                assert bounds.first_pages[slot] <= first
                assert bounds.first_pages[slot] == first or not allocator.bounds.exact[slot]
        assert counts == [holders[page] for page in range(table.num_pages)]
        free = table.free_stack[: int(table.free_count)].tolist()
        assert sorted(free) == [page for page, count in enumerate(counts) if count == 0]
        assert bounds.free_pages <= len(free)
    for slot, length in enumerate(positions):
        assert allocator.bounds.lengths[slot] >= length
        assert allocator.bounds.lengths[slot] == length or not allocator.bounds.exact[slot]
