"""The layout of FlashInfer's plans in its workspaces, and the releases that it is known for.

FlashInfer promises none of this. Three other places reach into it: `fa2.py` and `mla.py` call its
compiled modules, and the wrappers in `kvcache/flashinfer/` set private fields of its classes.
"""

import math
from functools import cache
from itertools import accumulate

import torch
from packaging.version import Version

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.planning.schedule import PlanInfo
from slotwise.kernels.planning.work_list import BLOCK_HEADS, MlaPlanInfo, most_tiles
from slotwise.kvcache.attention.backend import load_flashinfer
from slotwise.kvcache.attention.spec import PlanParams

CHECKED = "0.7."  # This file matches the planners and kernels of this series.
MLA_WORK_ITEMS = 16384  # FlashInfer's own MLA plans have room for this many.
# In 0.7.0 a barrier counts FA3's threads twice, so an output may be copied before it is written.
# No self-test can rule out a race. This release is known to be free of it.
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
    """The offsets of consecutive arrays, each aligned to 16 bytes, and then of their end."""
    return [0, *accumulate(ceil_div(size, 16) * 16 for size in sizes)]


def float_workspace(layer: PlanParams, lse_offset: int, device: torch.device) -> torch.Tensor:
    """Room for one launch's partial outputs, and for their log-sum-exps from `lse_offset` on.

    Nothing in it outlives the launch. So torch's allocator gives the same memory to all launches on
    one stream or in one graph, and never to two that may run at once.
    """
    lse_bytes = lse_offset // (layer.spec.v_dim * 2) * 4
    return torch.empty(max(lse_offset + lse_bytes, 16), dtype=torch.uint8, device=device)


# FA2


def work_item_budget(layer: PlanParams, num_sms: int) -> int:
    """How many work items run at once. FA2 counts on two thread blocks for each SM."""
    return 2 * num_sms // layer.spec.num_kv_heads


def cta_tile_q(layer: PlanParams, packed_queries: int) -> int:
    """FlashInfer's query tile. `packed_queries` = a request's queries * GQA group size."""
    if layer.spec.v_dim >= 512:
        return 16 if packed_queries <= 32 else 32
    if packed_queries > 64 and layer.spec.v_dim < 256:
        return 128
    return 64 if packed_queries > 16 else 16


def decode_tiles(layer: PlanParams, batch_size: int, query_len: int) -> tuple[int, int]:
    """The size and the number of the query tiles, if every request has `query_len` queries."""
    packed = query_len * layer.group_size
    tile = cta_tile_q(layer, packed)
    return tile, batch_size * ceil_div(packed, tile)


def most_qo_tiles(layer: PlanParams, batch_size: int, num_tokens: int, tile: int) -> int:
    """A bound for any query lengths, since each request may end in a tile that is not full."""
    return ceil_div(num_tokens * layer.group_size, tile) + max(min(batch_size, num_tokens), 1) - 1


def partial_bytes(layer: PlanParams, partials: int) -> int:
    """A partial output is as wide as a final one, and each of its heads has a sum in fp32."""
    return partials * layer.num_qo_heads * (layer.spec.v_dim * 2 + 4)


def fa2_plan_info(
    layer: PlanParams,
    batch_size: int,
    num_tokens: int,
    tile: int,
    tiles: int,
    budget: int,
    max_float_bytes: float = math.inf,
) -> tuple[PlanInfo, int]:
    """The layout of a schedule of up to `tiles` query tiles, and its bytes in the int workspace.

    Keys are split for up to `budget` work items, unless the partial outputs would take more than
    `max_float_bytes`. An unsplit schedule has no merge.
    """
    capacity, splits = max(tiles, budget), budget > 0
    items, merge_bytes = 4 * capacity, 4 * (num_tokens + 1) * splits
    requests, qo_tiles, kv_tiles, o_indptr, chunk_size, num_rows, merge_indptr, valid, end = (
        _offsets(items, items, items, 4 * (batch_size + 1), 4, 4, merge_bytes, capacity)
    )
    # A token has several partial outputs only while the work items are within the budget.
    unsplit = min(num_tokens, ceil_div(tiles * tile, layer.group_size))
    partials = max(ceil_div(budget * tile, layer.group_size), unsplit) * splits
    if partials and partial_bytes(layer, partials) > max_float_bytes:
        return fa2_plan_info(layer, batch_size, num_tokens, tile, tiles, budget=0)
    sums = partials * layer.num_qo_heads * layer.spec.v_dim * 2
    info = PlanInfo(
        capacity, num_tokens, num_rows, tile, requests, qo_tiles, kv_tiles, merge_indptr, o_indptr,
        chunk_size, 0, sums, valid, enable_cuda_graph=1, split_kv=int(splits),
    )  # fmt: skip
    return info, end


def for_launch(info: PlanInfo, scratch: torch.Tensor) -> list[int]:
    """The `plan_info` argument of FA2's kernel, which masks unused work items in every release.

    0.7.0 applies the mask only to a split plan, and splits only if its partial outputs have an
    address. So it is told of a split plan whose partial outputs lie at null.
    """
    needs_mask = info.enable_cuda_graph and not info.split_kv
    if needs_mask and not _is_at_least(_FIRST_TO_MASK_UNSPLIT_PLANS):
        info = info._replace(split_kv=1, v_offset=-scratch.data_ptr())
    return list(info)


# MLA


def mla_cluster_size(heads: int, batch_size: int, num_tokens: int) -> int:
    """FlashInfer sizes a cluster for the mean request. Ours must also hold a whole query."""
    return 2 if max(num_tokens * heads // batch_size, heads) > BLOCK_HEADS else 1


def mla_partial_bytes(latent_dim: int, num_sms: int) -> int:
    """Each SM writes at most two partial tiles, with a 16-bit output and an fp32 sum a head."""
    return 2 * num_sms * BLOCK_HEADS * (2 * latent_dim + 4)


def mla_plan_info(
    layer: PlanParams,
    batch_size: int,
    num_tokens: int,
    cluster_size: int,
    num_sms: int,
    min_capacity: int = 0,
    start: int = 0,
) -> tuple[MlaPlanInfo, int]:
    """A work list's layout and end. With a capacity of `MLA_WORK_ITEMS`, it is FlashInfer's."""
    clusters, tile_queries = num_sms // cluster_size, cluster_size * BLOCK_HEADS
    tiles = most_tiles(batch_size, num_tokens, tile_queries // layer.num_qo_heads)
    items, merges = 4 * max(tiles + clusters, min_capacity), 4 * num_sms
    _, *offsets, end = _offsets(start, *[items] * 3, *[merges] * 5, *[items] * 6)
    sums = 2 * clusters * cluster_size * BLOCK_HEADS * layer.spec.v_dim * 2
    return MlaPlanInfo._make([cluster_size, clusters, *offsets, 0, sums]), end
