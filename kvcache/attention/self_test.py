"""Test a backend on dummy requests before it serves real ones.

FlashInfer does not promise the layout of its schedule, so each backend is compared with torch
attention. One test covers every size and kind of step, so that none runs while requests wait.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import fa2
from slotwise.kvcache.attention.backend import FlashInferBackend, Resources, host_csr
from slotwise.kvcache.attention.batch import AttentionMetadata
from slotwise.kvcache.attention.cascade import CascadeBackend
from slotwise.kvcache.attention.spec import PlanParams, Pools, RunParams, token_major
from slotwise.kvcache.attention.torch_attention import TorchBackend
from slotwise.kvcache.metadata import FlashInferKvMetadata

# This bounds the error of rounding alone, relative to the norm of a token's output.
# Sound backends differ by up to 0.31% in bf16 and 0.04% in fp16.
TOLERANCE = 0.015
_LONG, _LONGEST = 1100, 16384  # A row has more than _LONG tokens only to outgrow its window.
_POOL_TOKENS = 512
# ninja's progress lines and the commands that it echoes would bury the compiler's own words.
_BUILD_NOISE = re.compile(r"\[\d+/\d+\] |.* -c \S+ -o \S+\s*$|\s*$")
_MAX_LINES = 20


class _TestStep(NamedTuple):
    queries: tuple[int, ...]
    lengths: tuple[int, ...]
    is_ragged: bool = False  # Only the device knows the queries, and two padding tokens follow.
    num_sms: int = 0  # If set, the step is planned for a GPU with this many SMs for each KV head.


def failure(
    backend_type: type[FlashInferBackend], layer: PlanParams, resources: Resources
) -> str | None:
    """Why such a backend must not serve such layers, or None if it agrees with torch attention."""
    try:
        for lengths, error in errors(backend_type, layer, resources):
            if not error <= TOLERANCE:
                return f"it differs from torch attention on rows of {lengths} tokens"
    except torch.OutOfMemoryError:
        raise  # This says nothing about the backend, and a retry may succeed.
    except Exception as error:  # Importing, building and launching each fail in many ways.
        return describe(error)
    return None


def describe(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if not _BUILD_NOISE.match(line)]
    return f"{type(error).__name__}: " + "\n".join(lines[:_MAX_LINES])


def errors(
    backend_type: type[FlashInferBackend], layer: PlanParams, resources: Resources
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Each step's lengths, and its worst token's error relative to that token's norm."""
    device, num_pages = resources.device, ceil_div(_POOL_TOKENS, layer.page_size) + 4
    backend = backend_type(layer, resources)
    for step in _steps(backend_type, layer):
        tokens = sum(step.queries) + 2 * step.is_ragged
        params = _random_inputs(layer, tokens, num_pages, device)
        starts, lengths = np.cumsum([0, *step.queries]), np.array(step.lengths)
        metadata = _fill_pages(lengths, token_major(params.pools, layer.layout))
        batch = AttentionMetadata(
            metadata, transfer.upload(starts, device), starts, lengths, is_prefill=True
        )
        k, v = (pool.float() for pool in params.pools)
        expected = TorchBackend(layer).run(batch, params._replace(q=params.q.float(), pools=(k, v)))

        if step.is_ragged:
            batch = batch.unplanned(qo_indptr_cpu=None, is_prefill=False, num_tokens=tokens)
        elif len(set(step.queries)) == 1:
            batch = batch.unplanned(is_prefill=False)
        tested = backend
        if num_sms := step.num_sms * layer.spec.num_kv_heads:
            tested = backend_type(layer, Resources(device, resources.kernels, num_sms))
        out = torch.full_like(expected, torch.nan, dtype=layer.dtype)
        difference = (tested.run(batch, params, out) - expected).flatten(1).norm(dim=1)
        relative = difference / expected.flatten(1).norm(dim=1).clamp(min=1e-30)
        yield step.lengths, float(relative.max())


def _random_inputs(
    layer: PlanParams, tokens: int, num_pages: int, device: torch.device
) -> RunParams:
    generator, spec = torch.Generator(device).manual_seed(0), layer.spec
    randn = partial(torch.randn, generator=generator, dtype=layer.dtype, device=device)
    stored = [randn((num_pages, *shape)).to(layer.kv_dtype) for shape in layer.page_shapes]
    sinks = 3 + 2 * randn((layer.num_qo_heads,)) if spec.sinks else None
    q = randn((tokens, layer.num_qo_heads, spec.head_dim))
    pools = stored[0], stored[-1][..., : spec.v_dim]
    return RunParams(q, pools, spec.head_dim**-0.5, sinks=sinks)


def _steps(backend_type: type[FlashInferBackend], layer: PlanParams) -> list[_TestStep]:
    """Some rows are empty, end at a chunk's edge or outgrow the window. A prefill spans tiles."""
    long = min(max(_LONG, (layer.spec.window or 0) + 300), _LONGEST)
    if issubclass(backend_type, fa2.Fa3Backend):
        return [_TestStep((131, 3), (131, 3)), _TestStep((131, 3), (long, 257))]
    prompt = 128 // layer.group_size + 3
    mixed = _TestStep((1, prompt, 1), (300, prompt + 130, 2))
    steps = [_TestStep((1, 1, 1), (1, 0, 129)), _TestStep((1, 1, 1), (long, 128, 257)), mixed]
    if not backend_type.plans_on_host:
        drafts = 32 // layer.group_size + 1
        steps.append(_TestStep((drafts, 0, 2), (drafts + 127, 5, 0), is_ragged=True))
    if issubclass(backend_type, fa2.Fa2Backend) and backend_type.split_kv:
        filling = steps[0], mixed._replace(is_ragged=True)
        steps += (step._replace(num_sms=1) for step in filling)
    if issubclass(backend_type, CascadeBackend):
        # Rows of one length list the same pages. Only a small GPU groups so short a prefix.
        drafts = 8 // layer.group_size + 1
        length = ceil_div(long, layer.page_size) * layer.page_size + drafts
        steps += (
            _TestStep((1, 1, 1, 1), (length, 0, length, 129), num_sms=4),
            _TestStep((1, drafts, 1), (129, length, length), is_ragged=True, num_sms=1),
        )
    return steps


def _fill_pages(lengths: np.ndarray, pools: Pools) -> FlashInferKvMetadata:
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
            if pool.dtype != FP8:  # FA2 reads an FP8 NaN as a number.
                pool[own, used:] = torch.nan
    arrays = indptr.numpy(), np.concatenate(rows), last_page_len.numpy()
    indptr, indices, last_page_len = (transfer.upload(array, device) for array in arrays)
    return FlashInferKvMetadata(indptr, indices, last_page_len, page_size)
