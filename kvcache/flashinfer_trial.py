"""Try a plan on made-up requests before it is trusted with real ones.

FlashInfer does not promise that a plan outlives its lengths, nor where it keeps its schedule.
"""

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.flashinfer_base import Layer, Plan, Resources
from slotwise.kvcache.flashinfer_fa2 import PrefillPlan, host_csr
from slotwise.kvcache.metadata import FlashInferKvMetadata

# Successive steps of two rows: empty, at a chunk's edge, growing far, shrinking, changing places.
_STEPS = ((1, 0), (128, 129), (16384, 257), (0, 16383))
_POOL_TOKENS = 512


def failure(kind: type[Plan], layer: Layer, resources: Resources) -> str | None:
    """Why `kind` must not serve such layers, or None if it agrees with a fresh plan."""
    try:
        return _compare(kind, layer, resources)
    except torch.OutOfMemoryError:
        raise  # says nothing about the plan, and may pass
    except Exception as error:  # importing, building and launching each fail in many ways
        message = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {message}"


def _compare(kind: type[Plan], layer: Layer, resources: Resources) -> str | None:
    device, page_size = resources.device, layer.page_size
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=layer.dtype, device=device)

    num_pages = ceil_div(_POOL_TOKENS, page_size) + 1
    page = (page_size, layer.kv_heads) if layer.layout == "NHD" else (layer.kv_heads, page_size)
    k_pages, v_pages = noise(2, num_pages, *page, layer.head_dim).to(layer.kv_dtype)
    q = noise(2, layer.qo_heads, layer.head_dim)
    options = AttentionOptions(layer.head_dim**-0.5, None, None)  # the layer has window and cap

    sizes = 3, 2 * ceil_div(max(map(max, _STEPS)), page_size), 2
    indptr, indices, last_page_len = (q.new_zeros(size, dtype=torch.int32) for size in sizes)
    metadata = FlashInferKvMetadata(indptr, indices, last_page_len, page_size)
    tried = fresh = None
    for step in _STEPS:
        lengths = np.array(step)
        _fill(metadata, lengths, num_pages)
        exact = Batch(metadata, np.arange(3), lengths)
        bounded = Batch(metadata, np.arange(3), 2 * lengths + 200, exact=False, steady=True)
        fresh = fresh or PrefillPlan(layer, resources, exact)
        tried = tried or kind(layer, resources, bounded)
        wanted = fresh.attend(exact, q, (k_pages, v_pages), options).flatten(1).float()
        got = tried.attend(bounded, q, (k_pages, v_pages), options).flatten(1).float()
        if not ((got - wanted).norm(dim=1) <= tried.tolerance * wanted.norm(dim=1)).all():
            return f"it differs from a fresh plan on rows of {step[0]} and {step[1]} tokens"
    return None


def _fill(metadata: FlashInferKvMetadata, lengths: np.ndarray, num_pages: int) -> None:
    """Each row passes once through the small pool, so that no chunk resembles another."""
    indptr, last_page_len = host_csr(lengths, metadata.page_size)
    rows = [np.arange(count) * num_pages // max(count, 1) for count in indptr.diff().tolist()]
    indices = torch.from_numpy(np.concatenate(rows))
    metadata.paged_kv_indptr.copy_(indptr)
    metadata.paged_kv_indices[: len(indices)].copy_(indices)
    metadata.paged_kv_last_page_len.copy_(last_page_len)
