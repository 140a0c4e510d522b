import pytest
import torch

from slotwise.kvcache import FlashInferKvMetadata, append_kv, paged_attention
from tests.kvcache.reference import assert_attends


def metadata_for(device, lengths, kernels="auto", unused=-1):
    table = torch.tensor([[5, 1, 3], [unused] * 3, [0, 4, unused]], device=device)
    return FlashInferKvMetadata.from_page_table(table, torch.tensor(lengths), 4, kernels)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_prefill_then_decode_in_a_callers_pool(device, kernels, layout):
    page = (4, 2) if layout == "NHD" else (2, 4)
    pool = torch.full((6, 2, *page, 64), torch.nan, dtype=torch.half, device=device)
    q, k, v = (torch.randn(17, heads, 64, device=device).half() for heads in (4, 2, 2))
    qo_indptr = torch.tensor([0, 8, 8, 12])
    with metadata_for(device, [8, 0, 4], kernels) as metadata:
        append_kv(k[:14], v[:14], pool, metadata, qo_indptr, layout=layout, kernels=kernels)
        out = paged_attention(q[:14], pool, metadata, qo_indptr, layout=layout, window=5)
    for rows in slice(0, 8), slice(8, 12):
        assert_attends(out[rows], q[rows], k[rows], v[rows], window=5)
    assert out[12:].eq(0).all()

    metadata, pools = metadata_for(device, [9, 0, 5], kernels), (pool[:, 0], pool[:, 1])
    append_kv(k[14:], v[14:], pools, metadata, layout=layout, kernels=kernels)
    out = paged_attention(q[14:], pools, metadata, layout=layout)
    for row, tokens in (0, [*range(8), 14]), (2, [*range(8, 12), 16]):
        assert_attends(out[row, None], q[14 + row, None], k[tokens], v[tokens])
    assert out[1].eq(0).all()
    assert pool.isfinite().sum() == 14 * 2 * 2 * 64


def test_metadata_compares_by_live_values_and_closes(device):
    metadata = metadata_for(device, [9, 0, 4])
    assert metadata == metadata_for(device, [9, 0, 4], unused=77)
    assert metadata != metadata_for(device, [9, 0, 3])
    indptr, indices, last_page_len = metadata.arrays
    assert metadata == FlashInferKvMetadata(indptr, indices[:4], last_page_len, 4)
    assert metadata != FlashInferKvMetadata(indptr, indices + 1, last_page_len, 4)
    metadata.close()
    metadata.close()
    with pytest.raises(ValueError, match="closed"):
        _ = metadata.paged_kv_indices


def test_bad_arguments_are_refused(device):
    with pytest.raises(ValueError, match="a length is 13, but a row holds 0 to 12"):
        metadata_for(device, [13, 0, 0])
    with pytest.raises(ValueError, match="lengths has shape"):
        metadata_for(device, [1, 0])
    metadata, pool = metadata_for(device, [2, 0, 1]), torch.zeros(6, 2, 4, 2, 8, device=device)
    x = torch.ones(3, 2, 8, device=device)
    with pytest.raises(ValueError, match="K pool has shape"):
        append_kv(x, x, pool, metadata, layout="HND")
    with pytest.raises(ValueError, match="k has dtype"):
        append_kv(x.half(), x.half(), pool, metadata)
    with pytest.raises(ValueError, match="row 0 has 3 queries but only 2 keys"):
        paged_attention(x, pool, metadata, torch.tensor([0, 3, 3, 3]))
    indptr, indices, _ = metadata.arrays
    with pytest.raises(ValueError, match="no rows"):
        FlashInferKvMetadata(indptr[:1], indices, indices[:0], 4)
    shifted = FlashInferKvMetadata(metadata.paged_kv_indptr + 1, *metadata.arrays[1:], 4)
    with pytest.raises(ValueError, match="must start at 0"):
        paged_attention(x, pool, shifted)
    assert not pool.any()
