import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from slotwise.kernels.paging.append import FP8
from slotwise.kvcache import paged_attention
from slotwise.kvcache.testing import random_batch, reference_attention

QUERIES, KEYS = [5, 0, 1, 0, 16], [37, 0, 16, 3, 16]


def make_batch(device, queries=QUERIES, keys=KEYS, **changes):
    sizes = {"num_qo_heads": 6, "num_kv_heads": 2, "head_dim": 64, "device": device}
    return random_batch(queries, keys, **sizes | changes)


def test_pages_are_shuffled_and_every_unused_slot_is_nan(device):
    q, pages, metadata, qo_indptr = make_batch(device)
    assert (q.shape, pages.shape[1:], pages.dtype) == ((22, 6, 64), (2, 16, 2, 64), torch.bfloat16)
    assert (metadata.lengths().tolist(), qo_indptr.diff().tolist()) == (KEYS, QUERIES)
    assert metadata.paged_kv_last_page_len.tolist() == [5, 16, 16, 3, 16]
    indices = metadata.paged_kv_indices.tolist()
    assert indices != sorted(indices)
    assert len(set(indices)) == len(indices) < len(pages)
    used = torch.zeros(len(pages), 16, dtype=torch.bool)
    for page, filled in zip(indices, [16, 16, 5, 16, 3, 16], strict=True):
        used[page, :filled] = True
    assert torch.equal(pages.isnan().cpu(), ~used[:, None, :, None, None].expand(pages.shape))


def test_only_the_seed_decides_a_batch(device):
    before = torch.get_rng_state()
    first, again, other = (make_batch(device, seed=seed) for seed in (4, 4, 5))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(reference_attention(*first), reference_attention(*again))
    assert not torch.equal(first.q, other.q)
    assert first.metadata != other.metadata


@pytest.mark.parametrize("window", [None, 4])
def test_the_reference_is_torchs_attention_on_each_requests_own_tokens(device, window):
    q, pages, metadata, _ = batch = make_batch(device, [5], [37])
    k, v = pages[metadata.paged_kv_indices].double().permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, :37]
    seen = torch.ones(5, 37, dtype=torch.bool, device=device).tril(32).triu(33 - (window or 37))
    expected = scaled_dot_product_attention(
        q.double().transpose(0, 1), k, v, seen, scale=0.3, enable_gqa=True
    )
    found = reference_attention(*batch, scale=0.3, window=window)
    torch.testing.assert_close(found, expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("made", "options"),
    [
        ({}, {}),
        ({"page_size": 1, "dtype": torch.float32}, {"scale": 0.2}),
        ({"page_size": 5, "dtype": torch.half, "layout": "HND"}, {"window": 7, "soft_cap": 2.0}),
        ({"kv_dtype": FP8}, {"k_scale": 0.5, "v_scale": 0.25}),
    ],
)
def test_paged_attention_gives_the_reference(device, made, options):
    batch, options = make_batch(device, **made), options | {"layout": made.get("layout", "NHD")}
    found, expected = paged_attention(*batch, **options), reference_attention(*batch, **options)
    torch.testing.assert_close(found.double(), expected, atol=0.02, rtol=0.02)


def test_padding_gets_zeros_as_in_paged_attention(device):
    q, pages, metadata, qo_indptr = make_batch(device, [1, 0, 1], [9, 0, 20])
    padded = torch.cat([q, q[:1]])
    for arguments, padding in [
        ((pages.unbind(1), metadata), 1),
        ((pages, metadata, torch.arange(4)), 1),
        ((pages, metadata, qo_indptr), 2),
    ]:
        expected = reference_attention(padded, *arguments)
        assert [bool(row.any()) for row in expected] == [row != padding for row in range(3)]
        found = paged_attention(padded, *arguments).double()
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": [1]}, "1 counts of queries, but 5 of keys"),
        ({"queries": [3], "keys": [2]}, "row 0 has 3 queries but only 2 keys"),
        ({"queries": [0], "keys": [-1]}, r"keys\[0\] must be from 0"),
        ({"queries": [], "keys": []}, "no rows"),
        ({"num_qo_heads": 5}, "no multiple of num_kv_heads"),
        ({"layout": "nhd"}, "layout must be one of"),
        ({"kv_dtype": torch.half}, "kv_dtype must be one of"),
    ],
)
def test_a_batch_that_cannot_be_made_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        make_batch("cpu", **changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "HND"}, "in layout HND a page holds 2 tokens"),
        ({"window": 0}, "window must be"),
        ({"soft_cap": -1.0}, "soft_cap must be"),
    ],
)
def test_the_reference_refuses_what_paged_attention_does(options, message):
    with pytest.raises(ValueError, match=message):
        reference_attention(*make_batch("cpu"), **options)
