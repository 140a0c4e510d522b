"""What we know of FlashInfer's internals: the layout of its plans, and how its modules are called.

The wrappers in `kvcache/flashinfer/` also set private fields of the classes that they extend.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from packaging.version import Version

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.planning.schedule import PlanInfo, Schedule
from slotwise.kernels.planning.work_list import BLOCK_HEADS, MlaPlanInfo, WorkList, most_tiles
from slotwise.kvcache.attention.backend import load_flashinfer, window_left
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.pools import Pools
from slotwise.kvcache.attention.spec import LAYOUTS, Layer, Scales

CHECKED = "0.7."  # the series whose planners and kernels were read against this file
MLA_WORK_ITEMS = 16384  # what FlashInfer's own MLA plans have room for
# In 0.7.0 a barrier counts FA3's threads twice, so an output may be copied before it is written.
# No self-test can rule out a race. This is the first release that we have seen without it.
_FIRST_SOUND_FA3 = "0.7.6.post1"
_FIRST_TO_MASK_UNSPLIT_PLANS = "0.7.1"


def is_checked() -> bool:
    return load_flashinfer().__version__.startswith(CHECKED)


def check_version() -> None:
    if not is_checked():
        version = load_flashinfer().__version__
        raise NotImplementedError(f"the plan's layout is known for {CHECKED}x, not for {version}")


@cache
def _is_at_least(release: str) -> bool:
    return Version(load_flashinfer().__version__) >= Version(release)


def has_fa3(device: torch.device) -> bool:
    """Whether FlashInfer's own `auto` may take FA3 on this card, in a release that we trust."""
    return _is_at_least(_FIRST_SOUND_FA3) and load_flashinfer().utils.is_sm90a_supported(device)


def _offsets(*sizes: int) -> list[int]:
    """Of arrays that follow one another, each aligned to 16 bytes; then of their end."""
    return [0, *accumulate(ceil_div(size, 16) * 16 for size in sizes)]


# FA2


def cta_tile_q(layer: Layer, packed_queries: int) -> int:
    """FlashInfer's tile for requests of so many queries times the heads of a GQA group."""
    if layer.spec.v_dim >= 512:
        return 16 if packed_queries <= 32 else 32
    if packed_queries > 64 and layer.spec.v_dim < 256:
        return 128
    return 64 if packed_queries > 16 else 16


def most_qo_tiles(layer: Layer, batch_size: int, num_tokens: int, tile: int) -> int:
    """However the tokens are shared out: each request may end in a tile that is not full."""
    return ceil_div(num_tokens * layer.group_size, tile) + max(min(batch_size, num_tokens), 1) - 1


def partial_bytes(layer: Layer, partials: int) -> int:
    """A partial output is as wide as a final one, and each of its heads has a sum in fp32."""
    return partials * layer.num_qo_heads * (layer.spec.v_dim * 2 + 4)


def fa2_plan_info(
    layer: Layer, batch_size: int, num_tokens: int, tile: int, tiles: int, budget: int
) -> tuple[PlanInfo, int, int]:
    """A layout for up to so many tiles, with its bytes in the int and the float workspace.

    Keys are split for up to `budget` work items. With none, there is no merge either.
    """
    capacity, splits = max(tiles, budget), budget > 0
    items, merge_bytes = 4 * capacity, 4 * (num_tokens + 1) * splits
    requests, qo_tiles, kv_tiles, o_indptr, chunk_size, num_rows, merge_indptr, valid, end = (
        _offsets(items, items, items, 4 * (batch_size + 1), 4, 4, merge_bytes, capacity)
    )
    # A token has several partial outputs only while the work items are within the budget.
    unsplit = min(num_tokens, ceil_div(tiles * tile, layer.group_size))
    partials = max(ceil_div(budget * tile, layer.group_size), unsplit) * splits
    sums = partials * layer.num_qo_heads * layer.spec.v_dim * 2
    info = PlanInfo(
        capacity, num_tokens, num_rows, tile, requests, qo_tiles, kv_tiles, merge_indptr, o_indptr,
        chunk_size, 0, sums, valid, enable_cuda_graph=1, split_kv=int(splits),
    )  # fmt: skip
    return info, end, partial_bytes(layer, partials)


def for_launch(info: PlanInfo, float_workspace: torch.Tensor) -> list[int]:
    """What FA2's `run` must be told, so that spare work items are masked in every release.

    0.7.0 applies the mask only to a split plan, and splits only if its partial outputs have an
    address. So it is told of a split plan whose partial outputs lie at null.
    """
    needs_mask = info.enable_cuda_graph and not info.split_kv
    if needs_mask and not _is_at_least(_FIRST_TO_MASK_UNSPLIT_PLANS):
        info = info._replace(split_kv=1, v_offset=-float_workspace.data_ptr())
    return list(info)


def _float_workspace(layer: Layer, sums_offset: int, device: torch.device) -> torch.Tensor:
    """Room for one launch's partial outputs, and for their sums, which begin at this offset.

    Nothing in it outlives the launch. So torch's allocator gives the same memory to all that take
    turns on a stream or in a graph, and never to two that may run at once.
    """
    sums = sums_offset // (layer.spec.v_dim * 2) * 4
    return torch.empty(max(sums_offset + sums, 16), dtype=torch.uint8, device=device)


class Fa2Kernel:
    """The compiled FA2 module, without the wrapper that would plan for it."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        check_version()
        flashinfer, spec = load_flashinfer(), layer.spec
        dtypes = layer.dtype, layer.kv_dtype, layer.dtype, torch.int32
        no_rope, in_fp16 = 0, False
        variant = no_rope, spec.window is not None, spec.soft_cap is not None, in_fp16
        self._module = flashinfer.prefill.get_batch_prefill_module(
            "fa2", *dtypes, spec.head_dim, spec.v_dim, *variant
        )
        self._layer, self._device = layer, device
        self._has_pdl = flashinfer.utils.device_support_pdl(device)

    def run(
        self,
        schedule: Schedule,
        batch: Batch,
        q: torch.Tensor,
        pools: Pools,
        softmax_scale: float,
        out: torch.Tensor,
        lse: torch.Tensor | None,
        enable_pdl: bool | None,
    ) -> None:
        layer = self._layer
        # A lone query sees every key, so it is spared the mask, as in FlashInfer's decode wrapper.
        is_masked = layer.causal and not (batch.is_decode and batch.max_query_len == 1)
        no_masks_or_alibi, no_fp8_queries, no_rope = [None] * 6, [None] * 3, [1.0, 1e4]
        scratch = _float_workspace(layer, schedule.info.s_offset, self._device)
        self._module.paged_run(
            scratch, schedule.workspace, for_launch(schedule.info, scratch),
            q, *pools, batch.qo_indptr, *batch.metadata.arrays, out, lse,
            int(is_masked), LAYOUTS.index(layer.layout), window_left(layer),
            self._has_pdl if enable_pdl is None else enable_pdl,
            *no_masks_or_alibi, layer.spec.soft_cap or 0.0, softmax_scale,
            *no_fp8_queries, *no_rope, 0, scratch.nbytes,
        )  # fmt: skip


# MLA


def mla_cluster_size(heads: int, batch_size: int, num_tokens: int) -> int:
    """FlashInfer goes by the mean request. Our clusters must also hold a whole query."""
    return 2 if max(num_tokens * heads // batch_size, heads) > BLOCK_HEADS else 1


def mla_partial_bytes(latent_dim: int, multiprocessors: int) -> int:
    """Each cut leaves two pieces at most, with a 16-bit output and an fp32 sum for each head."""
    return 2 * multiprocessors * BLOCK_HEADS * (2 * latent_dim + 4)


def mla_plan_info(
    layer: Layer,
    batch_size: int,
    num_tokens: int,
    cluster_size: int,
    multiprocessors: int,
    least_capacity: int = 0,
    start: int = 0,
) -> tuple[MlaPlanInfo, int]:
    """A layout, with its end in the int workspace. With `MLA_WORK_ITEMS`, it is FlashInfer's."""
    clusters, tile_queries = multiprocessors // cluster_size, cluster_size * BLOCK_HEADS
    tiles = most_tiles(batch_size, num_tokens, tile_queries // layer.num_qo_heads)
    items, merges = 4 * max(tiles + clusters, least_capacity), 4 * multiprocessors
    _, *offsets, end = _offsets(start, *[items] * 3, *[merges] * 5, *[items] * 6)
    sums = 2 * clusters * cluster_size * BLOCK_HEADS * layer.spec.v_dim * 2
    return MlaPlanInfo._make([cluster_size, clusters, *offsets, 0, sums]), end


class MlaKernel:
    """The compiled MLA module, without the wrapper that would plan for it."""

    def __init__(self, kernel: str, layer: Layer, device: torch.device) -> None:
        check_version()
        flashinfer, spec = load_flashinfer(), layer.spec
        dtypes = layer.dtype, layer.kv_dtype, layer.dtype, torch.int32
        sizes = spec.v_dim, spec.head_dim - spec.v_dim
        self._module = flashinfer.mla._core.get_batch_mla_module(kernel, *dtypes, *sizes, False)
        self._layer, self._device = layer, device

    def run(
        self,
        work: WorkList,
        parts: Sequence[torch.Tensor],
        indices: torch.Tensor,
        scales: Scales,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        """`parts` are the latent and the rotary part of the queries, then of the pool."""
        layer, in_base_e, no_block_scales = self._layer, False, None
        scratch = _float_workspace(layer, work.info.partial_lse_offset, self._device)
        self._module.run(
            scratch, work.workspace, list(work.info), *parts, indices, out, lse,
            int(layer.causal), layer.num_qo_heads, layer.page_size,
            scales.softmax, in_base_e, scales.k, scales.k, no_block_scales,
        )  # fmt: skip
