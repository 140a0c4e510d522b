"""Write the work list of FlashInfer's MLA kernel on the device, for any numbers of queries.

That kernel is persistent: it runs a cluster of one or two thread blocks on as many SMs. A cluster
works through its part of the list, and each thread block then merges some partial outputs.
FlashInfer's `plan()` balances the work with a heap on the host. This is a stream-K split instead:

    tile       = as many whole queries of one request as a cluster holds
    cost[tile] = 2 + ceil(kv_len / 64)
    share      = ceil(sum(cost) / clusters)

A prefix sum lays the costs end to end, and cluster c takes `[c * share, (c + 1) * share)`. A tile
has a piece, which is one work item, in each share that its keys touch. The clusters that begin
inside a tile merge its pieces.

If requests have similar lengths, every tile gets the same cost, aligned with the shares, because
that makes fewer pieces. Padding tokens count as one more request, whose lack of keys gives zeros.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.padding import count_live_requests, live_requests_torch
from slotwise.kernels.planning.schedule import ints_at

BLOCK_HEADS = 64  # the query heads, of one token or several, that a thread block holds

# Costs are in blocks of keys.
_KEYS = tl.constexpr(64)
_START = tl.constexpr(2)  # FlashInfer charges this to load a tile's queries and store its output.
_MERGE = tl.constexpr(1)
_SMALL_SHARE = tl.constexpr(4)  # As in FlashInfer, finer cuts cost more to merge than they save.
_TILE_BLOCK = 256


class MlaPlanInfo(NamedTuple):
    """FlashInfer's `MLAPlanInfo`. Offsets count bytes. Merges count heads through all queries."""

    cluster_size: int
    num_clusters: int
    q_indptr_offset: int  # [work items] the tile's first query
    kv_indptr_offset: int  # [work items] where its request begins in the page indices
    partial_indptr_offset: int  # [work items] its first partial output, or -1 if it is whole
    merge_packed_offset_start_offset: int  # this and the next four are [thread blocks]
    merge_packed_offset_end_offset: int
    merge_partial_packed_offset_start_offset: int
    merge_partial_packed_offset_end_offset: int
    merge_partial_stride_offset: int
    q_len_offset: int  # [work items]
    kv_len_offset: int  # [work items] the keys that the tile's last query sees
    q_start_offset: int  # [work items] always 0, since tiles hold whole queries
    kv_start_offset: int  # [work items]
    kv_end_offset: int  # [work items]
    work_indptr_offset: int  # [num_clusters + 1]
    partial_o_offset: int  # this and the next lie in the float workspace
    partial_lse_offset: int

    @property
    def item_offsets(self) -> tuple[int, ...]:
        return *self[2:5], *self[10:15]

    @property
    def merge_offsets(self) -> tuple[int, ...]:
        return self[5:10]


class WorkList(NamedTuple):
    """Where the kernel reads its work, and the constants that its planner would work from."""

    workspace: torch.Tensor
    info: MlaPlanInfo
    num_tokens: int  # the rows of Q
    heads: int
    causal: bool = True

    @property
    def tile_queries(self) -> int:
        return self.info.cluster_size * BLOCK_HEADS // self.heads

    def ints(self, offset: int, count: int) -> torch.Tensor:
        return self.workspace[offset : offset + 4 * count].view(torch.int32)


def most_tiles(batch_size: int, num_tokens: int, tile_queries: int) -> int:
    """Each request, and the padding, may end in a tile that is not full."""
    return num_tokens // tile_queries + batch_size + 1


@triton.jit
def _tiles(slot, arrays, sizes):
    """The tiles in these slots, and whether there are any.

    Request i's tiles lie from slot `qo_indptr[i] // tile_queries + i` on. That leaves a few slots
    empty, but lets a slot find its request by bisection, with no prefix sum.
    """
    qo_indptr, kv_indptr, kv_lens = arrays
    live_requests, live_tokens, num_tokens, tile_queries, page_size, causal = sizes
    request = tl.zeros_like(slot)
    candidates = live_requests + 1
    while candidates > 1:
        half = candidates // 2
        first_slot = tl.load(qo_indptr + request + half) // tile_queries + request + half
        request = tl.where(first_slot <= slot, request + half, request)
        candidates -= half

    is_live = request < live_requests
    start = tl.where(is_live, tl.load(qo_indptr + request), live_tokens)
    end = tl.where(is_live, tl.load(qo_indptr + request + 1, is_live, 0), num_tokens)
    first_query = start + (slot - start // tile_queries - request) * tile_queries
    queries = tl.minimum(end - first_query, tile_queries)
    first_page = tl.load(kv_indptr + request, is_live, 0)
    length = tl.load(kv_lens + request, is_live, 0)
    if page_size > 0:
        pages = tl.load(kv_indptr + request + 1, is_live, 0) - first_page
        length = tl.where(pages > 0, (pages - 1) * page_size + length, 0)
    length = tl.maximum(length - causal * (end - first_query - queries), 0)
    # A tile with no keys needs a work item too, which writes its zeros.
    blocks = tl.maximum(tl.cdiv(length.to(tl.int64), _KEYS), 1)
    return queries > 0, first_query, queries, first_page, length, blocks


@triton.jit(
    do_not_specialize=[
        "batch_size", "num_tokens", "num_slots", "tile_queries", "heads", "page_size", "causal",
        "cluster_size",
    ],
    do_not_specialize_on_alignment=["qo_indptr", "kv_indptr", "kv_lens"],
)  # fmt: skip
def _write_work_list(
    workspace, q_indptr_at, kv_indptr_at, partial_indptr_at,
    q_len_at, kv_len_at, q_start_at, kv_start_at, kv_end_at,
    first_head_at, end_head_at, first_partial_at, end_partial_at, stride_at, work_indptr_at,
    qo_indptr, kv_indptr, kv_lens, batch_size, num_tokens, num_slots,
    tile_queries, heads, page_size, causal, cluster_size,
    TILES: tl.constexpr,
):  # fmt: skip
    # A program writes one cluster's work. Each repeats the sums, so that none waits for another.
    cluster, clusters = tl.program_id(0), tl.num_programs(0)
    live_requests, live_tokens = count_live_requests(qo_indptr, batch_size, num_tokens, TILES)
    arrays = qo_indptr, kv_indptr, kv_lens
    sizes = live_requests, live_tokens, num_tokens, tile_queries, page_size, causal
    num_tiles = tl.zeros((), tl.int32)
    total = tl.zeros((), tl.int64)
    largest = tl.zeros((), tl.int64)
    done = tl.zeros((), tl.int32)
    while done < num_slots:
        is_tile, _, _, _, _, blocks = _tiles(done + tl.arange(0, TILES), arrays, sizes)
        num_tiles += tl.sum(is_tile.to(tl.int32))
        total += tl.sum(tl.where(is_tile, _START + blocks, 0))
        largest = tl.maximum(largest, tl.max(tl.where(is_tile, blocks, 0)))
        done += TILES
    small_share = tl.minimum(tl.cdiv(_SMALL_SHARE * total, clusters), _SMALL_SHARE)
    share = tl.maximum(tl.cdiv(total, clusters), small_share)
    rounds = tl.cdiv(num_tiles, clusters)
    spread = tl.maximum(clusters // tl.maximum(num_tiles, 1), 1)
    even_piece = tl.maximum(tl.cdiv(largest, spread), small_share)
    is_even = rounds * (_START + even_piece) <= _START + share + _MERGE
    share = tl.maximum(tl.where(is_even, rounds * even_piece, share), 1)

    cost_before = tl.zeros((), tl.int64)
    items_before = tl.zeros((), tl.int32)
    partials_before = tl.zeros((), tl.int32)
    end_item = tl.zeros((), tl.int32)
    # The cluster begins inside one tile at most, so each of these sums has one term at most.
    cut_head = tl.zeros((), tl.int32)
    cut_stride = tl.zeros((), tl.int32)
    cut_partial = tl.zeros((), tl.int32)
    cut_piece = tl.zeros((), tl.int32)
    cut_pieces = tl.zeros((), tl.int32)
    done = tl.zeros((), tl.int32)
    while done < num_slots:
        is_tile, first_query, queries, first_page, length, blocks = _tiles(
            done + tl.arange(0, TILES), arrays, sizes
        )
        cost = tl.where(is_tile, tl.where(is_even, spread * even_piece, _START + blocks), 0)
        keys_at = cost_before + tl.cumsum(cost, 0) - cost + tl.where(is_even, 0, _START)
        first = (keys_at // share).to(tl.int32)
        pieces = tl.where(is_tile, ((keys_at + blocks - 1) // share).to(tl.int32) - first + 1, 0)
        partials = tl.where(pieces > 1, pieces * queries * heads, 0)
        first_partial = partials_before + tl.cumsum(partials, 0) - partials

        piece = cluster - first
        is_mine = (piece >= 0) & (piece < pieces)
        first_key = tl.maximum(cluster * share - keys_at, 0) * _KEYS
        end_key = tl.minimum(((cluster + 1) * share - keys_at) * _KEYS, length)
        partial = tl.where(pieces > 1, first_partial + piece * queries * heads, -1)
        item = items_before + tl.cumsum(pieces, 0) - pieces + piece
        tl.store(ints_at(workspace, q_indptr_at) + item, first_query, is_mine)
        tl.store(ints_at(workspace, kv_indptr_at) + item, first_page, is_mine)
        tl.store(ints_at(workspace, partial_indptr_at) + item, partial, is_mine)
        tl.store(ints_at(workspace, q_len_at) + item, queries, is_mine)
        tl.store(ints_at(workspace, kv_len_at) + item, length, is_mine)
        tl.store(ints_at(workspace, q_start_at) + item, 0, is_mine)
        tl.store(ints_at(workspace, kv_start_at) + item, first_key.to(tl.int32), is_mine)
        tl.store(ints_at(workspace, kv_end_at) + item, end_key.to(tl.int32), is_mine)

        is_cut = is_mine & (piece > 0)
        cut_head += tl.sum(tl.where(is_cut, first_query * heads, 0))
        cut_stride += tl.sum(tl.where(is_cut, queries * heads, 0))
        cut_partial += tl.sum(tl.where(is_cut, first_partial, 0))
        cut_piece += tl.sum(tl.where(is_cut, piece, 0))
        cut_pieces += tl.sum(tl.where(is_cut, pieces, 0))
        end_item += tl.sum(tl.minimum(tl.maximum(piece + 1, 0), pieces))
        cost_before += tl.sum(cost)
        items_before += tl.sum(pieces)
        partials_before += tl.sum(partials)
        done += TILES

    work_indptr = ints_at(workspace, work_indptr_at)
    tl.store(work_indptr, 0, cluster == 0)
    tl.store(work_indptr + cluster + 1, end_item)
    # The thread blocks that merge a tile take equal parts of its heads. Without a cut, all is 0.
    nth = tl.arange(0, 2)
    block, is_block = cluster * cluster_size + nth, nth < cluster_size
    each = tl.cdiv(cut_stride, tl.maximum(cut_pieces - 1, 1) * cluster_size)
    begin = tl.minimum(((cut_piece - 1) * cluster_size + nth) * each, cut_stride)
    end = tl.minimum(begin + each, cut_stride)
    end_partial = cut_partial + cut_pieces * cut_stride
    tl.store(ints_at(workspace, first_head_at) + block, cut_head + begin, is_block)
    tl.store(ints_at(workspace, end_head_at) + block, cut_head + end, is_block)
    tl.store(ints_at(workspace, first_partial_at) + block, cut_partial + begin, is_block)
    tl.store(ints_at(workspace, end_partial_at) + block, end_partial, is_block)
    tl.store(ints_at(workspace, stride_at) + block, cut_stride, is_block)


@Launcher
def write_work_list(
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_lens: torch.Tensor,
    work: WorkList,
    page_size: int = 0,
) -> None:
    """Fill `work` in one launch. With a `page_size`, `kv_lens` are those of the last pages."""
    info, batch_size = work.info, kv_lens.shape[0]
    launch(
        _write_work_list, (info.num_clusters,),
        work.workspace, *info.item_offsets, *info.merge_offsets, info.work_indptr_offset,
        qo_indptr, kv_indptr, kv_lens, batch_size, work.num_tokens,
        most_tiles(batch_size, work.num_tokens, work.tile_queries),
        work.tile_queries, work.heads, page_size, int(work.causal), info.cluster_size,
        TILES=_TILE_BLOCK,
    )  # fmt: skip


@write_work_list.twin
def write_work_list_torch(
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_lens: torch.Tensor,
    work: WorkList,
    page_size: int = 0,
) -> None:
    """The twin reads nothing back either, so it can be captured."""
    if page_size:
        pages = kv_indptr.diff().long()
        kv_lens = ((pages - 1) * page_size + kv_lens) * (pages > 0)
    is_live, starts = live_requests_torch(qo_indptr, work.num_tokens)
    starts = pad(starts, (0, 1), value=work.num_tokens)
    first_pages, kv_lens = (pad(each * is_live, (0, 1)) for each in (kv_indptr[:-1], kv_lens))

    first_tiles = pad(ceil_div(starts.diff(), work.tile_queries).cumsum(0), (1, 0))
    tile = _count_to(most_tiles(len(is_live), work.num_tokens, work.tile_queries), starts)
    request = torch.searchsorted(first_tiles[1:-1], tile, right=True)
    first_query = starts[request] + (tile - first_tiles[request]) * work.tile_queries
    left = starts[request + 1] - first_query
    queries = left.clamp(0, work.tile_queries)
    length = (kv_lens[request] - work.causal * (left - queries)).clamp(min=0)
    _split_tiles(first_query, queries, first_pages[request].long(), length, work)


def _split_tiles(
    first_query: torch.Tensor,
    queries: torch.Tensor,
    first_page: torch.Tensor,
    length: torch.Tensor,
    work: WorkList,
) -> None:
    """Each argument has an entry for each tile. Those with no queries come last."""
    info, keys = work.info, _KEYS.value
    clusters, size, is_tile = info.num_clusters, info.cluster_size, queries > 0
    blocks = ceil_div(length, keys).clamp(min=1) * is_tile
    share, keys_at = _shares(blocks, clusters)
    first = keys_at // share
    pieces = ((keys_at + blocks - 1) // share - first + 1) * is_tile
    stride = queries * work.heads
    partials = pieces * stride * (pieces > 1)
    first_partial = partials.cumsum(0) - partials

    item, ends = _count_to(len(queries) + clusters, queries), pieces.cumsum(0)
    tile = torch.searchsorted(ends[:-1], item, right=True)
    piece = item - (ends - pieces)[tile]
    cluster = first[tile] + piece
    first_key = (cluster * share - keys_at[tile]).clamp(min=0) * keys
    end_key = torch.minimum(((cluster + 1) * share - keys_at[tile]) * keys, length[tile])
    partial = torch.where(pieces[tile] > 1, first_partial[tile] + piece * stride[tile], -1)
    items = (
        first_query[tile], first_page[tile], partial,
        queries[tile], length[tile], torch.zeros_like(item), first_key, end_key,
    )  # fmt: skip
    for offset, values in zip(info.item_offsets, items, strict=True):
        stored = work.ints(offset, len(item))
        stored.copy_(torch.where(item < ends[-1], values, stored))
    cluster = torch.where(item < ends[-1], cluster, clusters)
    work_indptr = torch.searchsorted(cluster, _count_to(clusters + 1, item))
    work.ints(info.work_indptr_offset, clusters + 1).copy_(work_indptr)

    block = _count_to(clusters * size, item)
    tile = (torch.searchsorted(torch.where(is_tile, first, clusters), block // size) - 1).clamp(0)
    nth, merging = block - (first[tile] + 1) * size, (pieces[tile] - 1) * size
    each = ceil_div(stride[tile], merging.clamp(min=1))
    begin, end = (torch.minimum(at * each, stride[tile]) for at in (nth, nth + 1))
    first_head, first_partial = first_query[tile] * work.heads, first_partial[tile]
    merges = (
        first_head + begin, first_head + end,
        first_partial + begin, first_partial + partials[tile], stride[tile],
    )  # fmt: skip
    for offset, values in zip(info.merge_offsets, merges, strict=True):
        work.ints(offset, len(block)).copy_(values * ((nth >= 0) & (nth < merging)))


def _shares(blocks: torch.Tensor, clusters: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A cluster's share of the cost, and where in the prefix sum each tile's keys begin."""
    start, tiles = _START.value, (blocks > 0).sum()
    ends = ((start + blocks) * (blocks > 0)).cumsum(0)
    small_share = ceil_div(_SMALL_SHARE.value * ends[-1], clusters).clamp(max=_SMALL_SHARE.value)
    share = torch.maximum(ceil_div(ends[-1], clusters), small_share)
    # With equal costs, a cluster has `rounds` tiles, or a tile has `spread` clusters.
    rounds, spread = ceil_div(tiles, clusters), (clusters // tiles.clamp(min=1)).clamp(min=1)
    even_piece = torch.maximum(ceil_div(blocks.max(), spread), small_share)
    is_even = rounds * (start + even_piece) <= start + share + _MERGE.value
    return (
        torch.where(is_even, rounds * even_piece, share).clamp(min=1),
        torch.where(is_even, _count_to(len(blocks), blocks) * spread * even_piece, ends - blocks),
    )


def _count_to(end: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(end, device=like.device)
