"""Sort a layer's pairs into tiles of one expert each, as vLLM's `moe_align_block_size` does.

Pair `token * top_k + k` is a token and its kth expert. With `before[e]` pairs on experts
below `e`, the pairs of `e` fill tiles from number `before[e] // size + e`, in order. That leaves
some tiles empty, but no program needs another's result.

>>> sort_into_tiles_torch(torch.tensor([1, 0, 1, -1, 1]), num_experts=2, size=2).tolist()
[[1, -1], [0, 2], [4, -1], [-1, -1]]
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, launch


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["topk_ids"])
def _sort_into_tiles(tiles, topk_ids, pairs, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before, start = 0, 0
    while start < pairs:
        ids = tl.load(topk_ids + start + lane, start + lane < pairs, other=-1)
        before += tl.sum(((ids >= 0) & (ids < expert)).to(tl.int32))
        start += BLOCK
    first = (before // SIZE + expert) * SIZE
    count, start = 0, 0
    while start < pairs:
        mine = tl.load(topk_ids + start + lane, start + lane < pairs, other=-1) == expert
        tl.store(tiles + first + count + tl.cumsum(mine.to(tl.int32)) - 1, start + lane, mine)
        count += tl.sum(mine.to(tl.int32))
        start += BLOCK
    through = pairs if expert == tl.num_programs(0) - 1 else before + count
    start, end = first + count, (through // SIZE + expert + 1) * SIZE
    while start < end:
        tl.store(tiles + start + lane, -1, start + lane < end)
        start += BLOCK


@Launcher
def sort_into_tiles(topk_ids: torch.Tensor, num_experts: int, size: int) -> torch.Tensor:
    """`[tiles, size]` pairs, padded with -1. A pair whose expert does not exist is left out."""
    tiles = topk_ids.new_empty(len(topk_ids) // size + num_experts, size, dtype=torch.int32)
    launch(_sort_into_tiles, (num_experts,), tiles, topk_ids, len(topk_ids), SIZE=size, BLOCK=1024)
    return tiles


@sort_into_tiles.twin
def sort_into_tiles_torch(topk_ids: torch.Tensor, num_experts: int, size: int) -> torch.Tensor:
    tiles = topk_ids.new_full((len(topk_ids) // size + num_experts, size), -1, dtype=torch.int32)
    before = 0
    for expert in range(num_experts):
        pairs = (topk_ids == expert).nonzero().flatten()
        tiles[before // size + expert :].view(-1)[: len(pairs)] = pairs
        before += len(pairs)
    return tiles


@triton.jit
def tile_of_program(tiles, topk_ids, pairs, tile, SIZE: tl.constexpr, FEW: tl.constexpr):
    """A tile's first pair, which is -1 if it is empty, and all its pairs.

    Up to `FEW` pairs need no sort: `tiles` is None, and each tile is numbered by its first pair.
    Tiles of one pair need no search either.
    """
    if SIZE == 1:
        first, members = tile, tl.full((1,), tile, tl.int32)
    elif tiles is None:
        pair = tl.arange(0, FEW)
        ids = tl.load(topk_ids + pair, pair < pairs, other=-1)
        mine = ((ids == tl.load(topk_ids + tile)) & (pair < pairs)).to(tl.int32)
        earlier = tl.sum(tl.where(pair < tile, mine, 0))
        position = tl.where(mine == 1, tl.cumsum(mine) - 1 - earlier, -1)
        found = position[None, :] == tl.arange(0, SIZE)[:, None]
        members = tl.max(tl.where(found, pair[None, :], -1), axis=1)
        first = tl.where(earlier % SIZE == 0, tile, -1)
    else:
        members = tl.load(tiles + tile * SIZE + tl.arange(0, SIZE))
        first = tl.load(tiles + tile * SIZE)
    return first, members
