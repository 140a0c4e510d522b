"""Try a backend on made-up requests before it is trusted with real ones.

FlashInfer does not promise where it keeps its schedule, so each backend is compared with torch
attention. One test covers every size and kind of step, so that none is left for requests to await.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import fa2
from slotwise.kvcache.attention.backend import Backend, Resources, host_csr
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.cascade import Cascade
from slotwise.kvcache.attention.pools import Pools, token_major
from slotwise.kvcache.attention.spec import Layer, Scales
from slotwise.kvcache.attention.torch_attention import torch_attention
from slotwise.kvcache.metadata import FlashInferKvMetadata

# How far, as a share of a token's norm, rounding alone may take a backend from torch attention.
# docs/attention.md has the measured errors.
TOLERANCE = 0.015
_LONG, _LONGEST = 1100, 16384  # tokens; a row is longer than the first only to outgrow its window
_POOL_TOKENS = 512
# ninja's progress lines and the commands that it echoes would bury the compiler's own words.
_BUILD_NOISE = re.compile(r"\[\d+/\d+\] |.* -c \S+ -o \S+\s*$|\s*$")
_MAX_LINES = 20


class Inputs(NamedTuple):
    """What a backend's `run` takes after its batch."""

    q: torch.Tensor
    pools: Pools
    scales: Scales

    @classmethod
    def random(cls, layer: Layer, tokens: int, num_pages: int, device: torch.device) -> Self:
        generator, spec = torch.Generator(device).manual_seed(0), layer.spec

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=layer.dtype, device=device)

        stored = [noise(num_pages, *shape).to(layer.kv_dtype) for shape in layer.page_shapes]
        pools = stored[0], stored[-1][..., : spec.v_dim]
        sinks = 3 + 2 * noise(layer.num_qo_heads) if spec.sinks else None
        q = noise(tokens, layer.num_qo_heads, spec.head_dim)
        return cls(q, pools, Scales(spec.head_dim**-0.5, sinks=sinks))


class _Step(NamedTuple):
    queries: tuple[int, ...]
    lengths: tuple[int, ...]
    is_ragged: bool = False  # only the device knows the queries, and two tokens of padding follow
    multiprocessors: int = 0  # it is planned as if for a GPU with so many a KV head


def failure(backend_type: type[Backend], layer: Layer, resources: Resources) -> str | None:
    """Why such a backend must not serve such layers, or None if it agrees with torch attention."""
    try:
        for lengths, error in errors(backend_type, layer, resources):
            if not error <= TOLERANCE:
                return f"it differs from torch attention on rows of {lengths} tokens"
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend, and may pass
    except Exception as error:  # importing, building and launching each fail in many ways
        return describe(error)
    return None


def describe(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if not _BUILD_NOISE.match(line)]
    return f"{type(error).__name__}: " + "\n".join(lines[:_MAX_LINES])


def errors(
    backend_type: type[Backend], layer: Layer, resources: Resources
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Each step's lengths, and its worst token's error as a share of that token's norm."""
    device, num_pages = resources.device, ceil_div(_POOL_TOKENS, layer.page_size) + 4
    backend = backend_type(layer, resources)
    for step in _steps(backend_type, layer):
        tokens = sum(step.queries) + 2 * step.is_ragged
        q, pools, scales = inputs = Inputs.random(layer, tokens, num_pages, device)
        starts, lengths = np.cumsum([0, *step.queries]), np.array(step.lengths)
        metadata = _fill(lengths, token_major(pools, layer.layout))
        batch = Batch(metadata, transfer.upload(starts, device), starts, lengths, is_prefill=True)
        k, v = (pool.float() for pool in token_major(pools, layer.layout))
        wanted = torch_attention(batch, layer.spec, q.float(), (k, v), scales, layer.causal)

        if step.is_ragged:
            batch = batch.unplanned(qo_indptr_cpu=None, is_prefill=False, num_tokens=tokens)
        elif len(set(step.queries)) == 1:
            batch = batch.unplanned(is_prefill=False)
        tried = backend
        if pretended := step.multiprocessors * layer.spec.num_kv_heads:
            tried = backend_type(layer, Resources(device, resources.kernels, pretended))
        out = torch.full_like(wanted, torch.nan, dtype=q.dtype)
        difference = (tried.run(batch, *inputs, out) - wanted).flatten(1).norm(dim=1)
        shares = difference / wanted.flatten(1).norm(dim=1).clamp(min=1e-30)
        yield step.lengths, float(shares.max())


def _steps(backend_type: type[Backend], layer: Layer) -> list[_Step]:
    """Rows are empty, at a chunk's edge and past the window. A prompt fills more than one tile."""
    long = min(max(_LONG, (layer.spec.window or 0) + 300), _LONGEST)
    if issubclass(backend_type, fa2.Fa3):
        return [_Step((131, 3), (131, 3)), _Step((131, 3), (long, 257))]
    prompt = 128 // layer.group_size + 3
    mixed = _Step((1, prompt, 1), (300, prompt + 130, 2))
    steps = [_Step((1, 1, 1), (1, 0, 129)), _Step((1, 1, 1), (long, 128, 257)), mixed]
    if not backend_type.plans_on_host:
        drafts = 32 // layer.group_size + 1
        steps.append(_Step((drafts, 0, 2), (drafts + 127, 5, 0), is_ragged=True))
    if issubclass(backend_type, fa2.DevicePlanned) and backend_type.splits:
        filling = steps[0], mixed._replace(is_ragged=True)
        steps += (step._replace(multiprocessors=1) for step in filling)
    if issubclass(backend_type, Cascade):
        # Rows of one length list the same pages. On a small GPU, so short a prefix is worth it.
        drafts = 8 // layer.group_size + 1
        length = ceil_div(long, layer.page_size) * layer.page_size + drafts
        steps += (
            _Step((1, 1, 1, 1), (length, 0, length, 129), multiprocessors=4),
            _Step((1, drafts, 1), (129, length, length), is_ragged=True, multiprocessors=1),
        )
    return steps


def _fill(lengths: np.ndarray, pools: Pools) -> FlashInferKvMetadata:
    """Each row passes once through the small pool, so that no chunk resembles another.

    It ends on a page of its own, whose unused end is NaN, as an earlier request may leave it.
    """
    page_size, device = pools[0].shape[1], pools[0].device
    indptr, last_page_len = host_csr(lengths, page_size)
    shared = len(pools[0]) - len(lengths)
    rows = [np.arange(count) * shared // max(count, 1) for count in indptr.diff().tolist()]
    for row, (pages, used) in enumerate(zip(rows, last_page_len.tolist(), strict=True)):
        pages[-1:] = own = shared + row
        for pool in pools:
            if pool.dtype != FP8:  # where FA2 reads NaN as a number
                pool[own, used:] = torch.nan
    arrays = indptr.numpy(), np.concatenate(rows), last_page_len.numpy()
    indptr, indices, last_page_len = (transfer.upload(array, device) for array in arrays)
    return FlashInferKvMetadata(indptr, indices, last_page_len, page_size)
