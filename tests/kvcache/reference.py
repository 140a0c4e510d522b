"""Dense attention in fp64, and small caches to compare with it."""

import torch

from slotwise.kvcache import PagedKvCache

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_cache(device, kernels="torch", **changes):
    """A small cache with shuffled pages, all NaN until written."""
    sizes = {"num_layers": 2, "num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "num_pages": 32}
    limits = {"page_size": 4, "max_slots": 8, "max_seq_len": 64, "dtype": torch.float32}
    cache = PagedKvCache(**sizes | limits | changes, device=device, kernels=kernels)
    order = torch.randperm(cache.num_pages, generator=torch.Generator().manual_seed(0))
    cache._table.free_stack.copy_(order)
    cache._pool.tensor.fill_(torch.nan)
    return cache


def random_qkv(cache, tokens, heads=HEADS):
    pool = cache._pool
    return [
        torch.randn(tokens, count, pool.head_dim, device=cache.device).to(cache.dtype)
        for count in (heads, pool.heads, pool.heads)
    ]


def dense_attention(q, k, v, scale=None, window=None, soft_cap=None):
    """`q` holds the sequence's last tokens. All are [tokens, heads, dim]."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    keys = torch.arange(len(k), device=q.device)
    age = keys[len(k) - len(q) :, None] - keys
    hidden = (age < 0) | (age >= (window or len(k)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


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
    for layer in range(cache._pool.num_layers):
        step.attend(layer, *random_qkv(cache, step.num_tokens, cache._pool.heads))
    return step


def snapshot(cache):
    """All that an operation which fails must leave as it was."""
    table = [part.tolist() for part in cache._table if isinstance(part, torch.Tensor)]
    return cache.request_ids, table, cache._pool.tensor.view(torch.uint8).tolist()


def assert_pages_accounted(cache, held_elsewhere=()):
    """Every page is free or held, as often as its count says; a partial page has one holder."""
    table = cache._table
    counts, positions = table.ref_counts.tolist(), table.positions.tolist()
    holders = [0] * cache.num_pages
    for page in held_elsewhere:
        holders[page] += 1
    for slot, length in enumerate(positions):
        pages = table.page_table[slot, : -(-length // cache.page_size)].tolist()
        assert length % cache.page_size == 0 or counts[pages[-1]] == 1
        for page in pages:
            holders[page] += 1
    assert counts == holders
    free = table.free_stack[: int(table.free_count)].tolist()
    assert sorted(free) == [page for page, count in enumerate(counts) if count == 0]
    ledger = cache._ledger
    assert ledger.free_pages <= len(free)
    for slot, length in enumerate(positions):
        assert ledger.lengths[slot] >= length
        assert ledger.lengths[slot] == length or not ledger.exact[slot]
