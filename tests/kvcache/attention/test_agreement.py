"""Our arrays and results against FlashInfer's own: its calls, and its reference functions."""

import warnings

import pytest
import torch

from slotwise.kvcache import FlashInferKvMetadata
from tests.kernels.planning.planners import running_total
from tests.kvcache.flashinfer_harness import (
    DECODE_BACKENDS,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    Layers,
    assert_rows_close,
    flashinfer_cache,
    load,
    noise,
)

pytestmark = pytest.mark.usefixtures("flashinfer")

NEW_TOKENS = {3: 1, 1: 19, 2: 16, 4: 33}
LENGTHS = [301, 24, 32, 33]


def mixed_step(device, **changes):
    cache = flashinfer_cache(device, num_layers=1, **changes)
    load(cache, {1: 5, 2: 16, 3: 300})
    cache.acquire(4)
    return cache, cache.step(NEW_TOKENS)


def rows_and_positions(flashinfer, step, device):
    indptr, _, last_page_len = step.metadata.arrays
    lengths = flashinfer.get_seq_lens(indptr, last_page_len, step.metadata.page_size)
    assert lengths.tolist() == LENGTHS
    qo_indptr = running_total(NEW_TOKENS.values()).to(device)
    return flashinfer.get_batch_indices_positions(qo_indptr, lengths, step.num_tokens)


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_positions_and_append_match_bit_for_bit(flashinfer, device, kernels, layout, page_size):
    cache, step = mixed_step(device, kernels=kernels, layout=layout, page_size=page_size)
    rows, positions = rows_and_positions(flashinfer, step, device)
    assert torch.equal(step.positions, positions)

    theirs = tuple(pages.clone() for pages in cache.layer_pages(0))
    q, k, v = (noise(cache, step.num_tokens, heads) for heads in (HEADS, KV_HEADS, KV_HEADS))
    step.attend(0, q, k, v)
    indptr, indices, last_page_len = step.metadata.arrays
    flashinfer.append_paged_kv_cache(
        k, v, rows, positions, theirs, indices, indptr, last_page_len, layout
    )
    for ours, expected in zip(cache.layer_pages(0), theirs, strict=True):
        assert torch.equal(ours.view(torch.int16), expected.view(torch.int16))


def test_metadata_from_a_page_table_gives_flashinfer_the_same_lengths(flashinfer, device, kernels):
    lengths = torch.tensor([1, 15, 16, 17, 64], device=device)
    table = torch.arange(20, device=device).view(5, 4)
    metadata = FlashInferKvMetadata.from_page_table(table, lengths, 16, kernels)
    indptr, _, last_page_len = metadata.arrays
    assert flashinfer.get_seq_lens(indptr, last_page_len, 16).tolist() == lengths.tolist()


@pytest.mark.parametrize("decode", DECODE_BACKENDS)
@pytest.mark.parametrize("drafts", [1, 4])
def test_decode_matches_a_freshly_planned_wrapper(flashinfer, device, decode, drafts):
    cache = flashinfer_cache(device, decode, num_layers=1)
    layers = Layers(cache, [{}], tokens=3 * drafts)
    load(cache, {1: 5000, 2: 127, 3: 1})
    scratch = torch.zeros(32 << 20, dtype=torch.uint8, device=device)
    for _ in range(2):
        step = cache.decode_step(drafts)
        assert len(step.metadata.paged_kv_last_page_len) == 3 * drafts
        (out,) = layers(step)
        fresh = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, use_tensor_cores=True, backend="fa2"
        )
        csr, shape = step._batches[0].csr.arrays, (HEADS, KV_HEADS, HEAD_DIM, 16)
        fresh.plan(*csr, *shape, q_data_type=cache.dtype, q_len_per_req=drafts)
        expected = fresh.run(layers.q, cache.layer_pages(0))
        assert_rows_close(out, expected)
        if decode == "device":  # the same chunks, so the same rounding
            assert torch.equal(out, expected)


def by_token(cache, metadata):
    """The pool with one token a page, since the references attend to whole pages."""
    indptr, indices, _ = metadata.arrays
    offsets = torch.arange(16, device=indices.device)
    lengths = metadata.lengths().tolist()
    places = [
        (indices[start:end, None] * 16 + offsets).flatten()[:length]
        for start, end, length in zip(indptr[:-1], indptr[1:], lengths, strict=True)
    ]
    pools = [pages.flatten(0, 1)[:, None] for pages in cache.layer_pages(0)]
    return pools, running_total(lengths).to(indices.device), torch.cat(places)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flashinfer", "torch"])
def test_attention_matches_flashinfers_reference_functions(device, dtype):
    from flashinfer.trace.templates.attention import gqa_paged_decode_trace, gqa_paged_prefill_trace

    warnings.filterwarnings("ignore", "using torch attention")
    cache, step = mixed_step(device, dtype=dtype)
    layers = Layers(cache, [{"scale": 0.2}], tokens=step.num_tokens)
    (out,) = layers(step)
    pools, indptr, indices = by_token(cache, step.metadata)
    qo_indptr = running_total(NEW_TOKENS.values())
    expected, _ = gqa_paged_prefill_trace.reference(
        layers.q, *pools, qo_indptr, indptr, indices, 0.2
    )
    assert_rows_close(out, expected)

    step = cache.decode_step()
    (out,) = layers(step)
    pools, indptr, indices = by_token(cache, step.metadata)
    expected, _ = gqa_paged_decode_trace.reference(layers.q[:4], *pools, indptr, indices, 0.2)
    assert_rows_close(out, expected)
    assert ("torch" in cache.attention_backends) == (dtype == torch.float32)
