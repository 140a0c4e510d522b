"""Write the schedule of FlashInfer's FA2 kernel on the device, for any numbers of queries.

FA2 packs a request's queries with the heads of one GQA group, and cuts them into tiles. It cuts
every request's keys into chunks of one size, the smallest that keeps the work items within what the
GPU runs at once. A work item is one tile on one chunk, and a thread block runs it. A second kernel
then merges the partial outputs of each token's chunks.

    tiles[request]  = ceil(queries * group_size / cta_tile_q)
    chunks[request] = ceil(pages / chunk_pages)
    chunk_pages     = the smallest with sum(tiles * chunks) <= budget, found by bisection

FlashInfer's `plan()` works this out on the host. This kernel writes the same numbers, except in two
cases where FlashInfer's would give a wrong output. A last page of length 0 is not counted. And KV
is not split if that would lose keys, as in a non-causal window with more queries than a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.csr import Csr
from slotwise.kernels.paging.padding import count_live_requests, live_requests_torch

MIN_CHUNK_TOKENS = 128  # FlashInfer never cuts finer.
_INT32_MAX = 2**31 - 1
_SUMMED = 256  # requests that a program sums at once
_OWNED = 16  # requests whose entries one program writes
_ENTRIES = 32  # of each of those at once
_MOST_LANES = 16


class PlanInfo(NamedTuple):
    """FlashInfer's `PrefillPlanInfo`. Offsets count bytes, and its "rows" are query tokens."""

    padded_batch_size: int  # the work items that are launched
    total_num_rows: int
    total_num_rows_offset: int  # [1] the tokens that are merged; without a merge, the live ones
    cta_tile_q: int
    request_indices_offset: int  # [padded_batch_size] each work item's request
    qo_tile_indices_offset: int  # [padded_batch_size] its tile of queries
    kv_tile_indices_offset: int  # [padded_batch_size] its chunk of keys
    merge_indptr_offset: int  # [total_num_rows + 1] the running total of each token's chunks
    o_indptr_offset: int  # [batch size + 1] where each request's outputs start
    kv_chunk_size_ptr_offset: int  # [1] in tokens
    v_offset: int  # this and the next lie in the float workspace
    s_offset: int
    block_valid_mask_offset: int  # [padded_batch_size] bytes, 1 for the work items in use
    enable_cuda_graph: int
    split_kv: int


class Schedule(NamedTuple):
    """Where FA2 reads its schedule, and the constants that its planner would work from."""

    workspace: torch.Tensor
    info: PlanInfo
    num_tokens: int  # the rows of Q, at most `info.total_num_rows`
    group_size: int
    page_size: int
    budget: int  # work items that the GPU runs at once
    window_left: int = -1
    causal: bool = True
    # Other requests get no work, so that two launches can share a step.
    min_query_len: int = 0
    max_query_len: int = _INT32_MAX
    # The merge writes zeros for tokens without work. It stops after the last token that has work,
    # unless this makes it cover all `num_tokens`.
    merges_padding: bool = False
    is_prewritten: bool = False  # It suits any KV lengths, so no step writes it again.

    @property
    def max_work_items(self) -> int:
        """Keys may be split until there are this many work items."""
        return self.budget if self.info.split_kv else 0

    @property
    def min_chunk_pages(self) -> int:
        return max(MIN_CHUNK_TOKENS // self.page_size, 1)

    @property
    def max_pages(self) -> int:
        """The most pages of a request that FA2 takes its window to reach."""
        reach = ceil_div(self.window_left + self.info.cta_tile_q, self.page_size)
        return min(reach, _INT32_MAX) if self.window_left >= 0 else _INT32_MAX

    def ints(self, offset: int, count: int) -> torch.Tensor:
        return self.workspace[offset : offset + 4 * count].view(torch.int32)


@triton.jit
def ints_at(workspace, offset):
    return (workspace + offset).to(tl.pointer_type(tl.int32))


@triton.jit
def _requests(request, live_requests, arrays, sizes):
    """Each request's first token, queries, tiles and pages. One without work has no tiles."""
    qo_indptr, kv_indptr, last_page_len = arrays
    group_size, cta_tile_q, page_size, min_query_len, max_query_len = sizes
    live = request < live_requests
    start = tl.load(qo_indptr + request, live, 0)
    queries = tl.load(qo_indptr + request + 1, live, 0) - start
    pages = tl.load(kv_indptr + request + 1, live, 0) - tl.load(kv_indptr + request, live, 0)
    has_work = (queries >= min_query_len) & (queries <= max_query_len) & (pages >= 0)
    tiles = tl.where(has_work, tl.cdiv(queries * group_size, cta_tile_q), 0)
    # Cascade attention makes this negative, and a division then rounds up by itself.
    last = tl.load(last_page_len + request, live, 0)
    last_pages = tl.where(last > 0, last + page_size - 1, last) // page_size
    # A request with no keys needs a chunk too, which writes its zeros.
    return start, queries, tiles, tl.maximum(tl.where(pages > 0, pages - 1 + last_pages, 0), 1)


@triton.jit
def _chunk_pages(
    live_requests, arrays, sizes, max_work_items, min_chunk, max_pages, BLOCK: tl.constexpr
):
    """The size of a chunk, and the number of tiles."""
    total_tiles = tl.zeros((), tl.int32)
    total_pages = tl.zeros((), tl.int64)
    high = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < live_requests:
        _, _, tiles, pages = _requests(first + tl.arange(0, BLOCK), live_requests, arrays, sizes)
        pages = tl.minimum(pages, max_pages)
        total_tiles += tl.sum(tiles)
        total_pages += tl.sum(tiles.to(tl.int64) * pages)
        high = tl.maximum(high, tl.max(pages))
        first += BLOCK

    # No chunk below total_pages / max_work_items fits. Rounding up costs a tile less than one
    # chunk, so total_pages / spare always does. Few sizes lie between the two.
    spare = max_work_items - total_tiles
    if spare > 0:
        high = tl.minimum(tl.cdiv(total_pages, spare), high).to(tl.int32)
    low = high
    if (spare >= 0) & (total_tiles > 0):
        low = tl.minimum(tl.cdiv(total_pages, max_work_items), high).to(tl.int32)
    low = tl.maximum(low, min_chunk)
    while low < high:
        middle = low + (high - low) // 2
        work_items = tl.zeros((), tl.int32)
        first = tl.zeros((), tl.int32)
        while first < live_requests:
            request = first + tl.arange(0, BLOCK)
            _, _, tiles, pages = _requests(request, live_requests, arrays, sizes)
            work_items += tl.sum(tiles * _chunks(pages, max_pages, middle))
            first += BLOCK
        fits = work_items <= max_work_items
        high = tl.where(fits, middle, high)
        low = tl.where(fits, low, middle + 1)
    return low, total_tiles


@triton.jit
def _chunks(pages, max_pages, chunk_pages):
    return (tl.minimum(pages, max_pages) - 1) // chunk_pages + 1


@triton.jit
def _widened_for_window(
    chunk_pages, live_requests, arrays, sizes, max_pages, window_left, BLOCK: tl.constexpr
):
    """Without a causal mask, a request's first tile sees its window and all its new keys.

    FA2 counts chunks for the window and one tile. If those fall short, a request is one chunk.
    """
    page_size = sizes[2]
    longest = chunk_pages
    short_requests = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < live_requests:
        request = first + tl.arange(0, BLOCK)
        _, queries, tiles, pages = _requests(request, live_requests, arrays, sizes)
        seen = tl.minimum(tl.cdiv(queries.to(tl.int64) + window_left, page_size), pages)
        covered = _chunks(pages, max_pages, chunk_pages) * chunk_pages
        short_requests += tl.sum(((tiles > 0) & (covered < seen)).to(tl.int32))
        longest = tl.maximum(longest, tl.max(pages))
        first += BLOCK
    return tl.where(short_requests > 0, longest, chunk_pages)


@triton.jit(
    do_not_specialize=[
        "capacity", "batch_size", "num_tokens", "group_size", "cta_tile_q", "page_size",
        "min_query_len", "max_query_len", "max_work_items", "min_chunk", "max_pages",
        "two_way_window", "split_kv", "merges_padding", "chunk_size_at",
    ],
    do_not_specialize_on_alignment=["qo_indptr", "kv_indptr", "last_page_len"],
)  # fmt: skip
def _write_schedule(
    workspace, requests_at, qo_tiles_at, kv_tiles_at, valid_at,
    o_indptr_at, merge_indptr_at, chunk_size_at, num_rows_at, capacity,
    qo_indptr, kv_indptr, last_page_len, batch_size, num_tokens,
    group_size, cta_tile_q, page_size, min_query_len, max_query_len,
    max_work_items, min_chunk, max_pages, two_way_window, split_kv, merges_padding,
    SUMMED: tl.constexpr, OWNED: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    # Every program repeats the search and the sums, so that none has to wait for another.
    arrays = qo_indptr, kv_indptr, last_page_len
    sizes = group_size, cta_tile_q, page_size, min_query_len, max_query_len
    live_requests, live_tokens = count_live_requests(qo_indptr, batch_size, num_tokens, SUMMED)
    chunk_pages, total_tiles = _chunk_pages(
        live_requests, arrays, sizes, max_work_items, min_chunk, max_pages, SUMMED
    )
    if two_way_window >= 0:
        chunk_pages = _widened_for_window(
            chunk_pages, live_requests, arrays, sizes, max_pages, two_way_window, SUMMED
        )
    if total_tiles > capacity:  # The caller exceeded `uniform_q_len`, so every output is zero.
        live_requests, live_tokens = live_requests * 0, live_tokens * 0

    first_owned = tl.program_id(0) * OWNED
    total_items = tl.zeros((), tl.int32)
    total_outputs = tl.zeros((), tl.int32)
    items_before = tl.zeros((), tl.int32)
    outputs_before = tl.zeros((), tl.int32)
    served_tokens = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < live_requests:
        some = first + tl.arange(0, SUMMED)
        starts, some_queries, some_tiles, some_pages = _requests(some, live_requests, arrays, sizes)
        ends = tl.where(some_tiles > 0, starts + some_queries, 0)
        served_tokens = tl.maximum(served_tokens, tl.max(ends))
        some_chunks = tl.where(some_tiles > 0, _chunks(some_pages, max_pages, chunk_pages), 0)
        total_items += tl.sum(some_tiles * some_chunks)
        total_outputs += tl.sum(some_queries * some_chunks)
        items_before += tl.sum(tl.where(some < first_owned, some_tiles * some_chunks, 0))
        outputs_before += tl.sum(tl.where(some < first_owned, some_queries * some_chunks, 0))
        first += SUMMED

    request = first_owned + tl.arange(0, OWNED)
    start, queries, tiles, pages = _requests(request, live_requests, arrays, sizes)
    chunks = _chunks(pages, max_pages, chunk_pages)
    items, partials = tiles * chunks, tl.where(tiles > 0, chunks, 0)
    first_item = items_before + tl.cumsum(items, 0) - items
    end_output = outputs_before + tl.cumsum(queries * partials, 0)
    first_output = end_output - queries * partials
    request_indices = ints_at(workspace, requests_at)
    qo_tile_indices = ints_at(workspace, qo_tiles_at)
    kv_tile_indices, o_indptr = ints_at(workspace, kv_tiles_at), ints_at(workspace, o_indptr_at)
    merge_indptr = ints_at(workspace, merge_indptr_at)

    # The programs that own the same requests are lanes, which stride over their entries.
    lane, lanes = tl.program_id(1), tl.num_programs(1)
    done, most_items = lane * ENTRIES, tl.max(items)
    while done < most_items:
        nth = done + tl.arange(0, ENTRIES)[None, :]
        item, is_item = first_item[:, None] + nth, nth < items[:, None]
        tl.store(request_indices + item, request[:, None], is_item)
        tl.store(qo_tile_indices + item, nth // chunks[:, None], is_item)
        tl.store(kv_tile_indices + item, nth % chunks[:, None], is_item)
        done += lanes * ENTRIES
    done, most_queries = lane * ENTRIES, tl.max(queries) * split_kv
    while done < most_queries:
        nth = done + tl.arange(0, ENTRIES)[None, :]
        first_partial = first_output[:, None] + nth * partials[:, None]
        tl.store(merge_indptr + start[:, None] + nth, first_partial, nth < queries[:, None])
        done += lanes * ENTRIES
    if lane == 0:
        # Without a merge, FA2 writes each token's output in its final place.
        end_token = tl.where(request < live_requests, start + queries, live_tokens)
        end_output = end_output * split_kv + end_token * (1 - split_kv)
        tl.store(o_indptr + request + 1, end_output, request < batch_size)

    # All programs share what belongs to no request.
    program, stride = tl.program_id(0) * lanes + lane, tl.num_programs(0) * lanes * SUMMED
    done = program * SUMMED
    while done < capacity:
        entry = done + tl.arange(0, SUMMED)
        is_spare = (entry >= total_items) & (entry < capacity)
        tl.store(workspace + valid_at + entry, (entry < total_items).to(tl.uint8), entry < capacity)
        tl.store(request_indices + entry, 0, is_spare)
        tl.store(qo_tile_indices + entry, 0, is_spare)
        tl.store(kv_tile_indices + entry, 0, is_spare)
        done += stride
    done = live_tokens + program * SUMMED
    end = (tl.where(merges_padding != 0, num_tokens, live_tokens) + 1) * split_kv
    while done < end:
        entry = done + tl.arange(0, SUMMED)
        tl.store(merge_indptr + entry, total_outputs, entry < end)
        done += stride
    if program == 0:
        tl.store(o_indptr, 0)
        tl.store(ints_at(workspace, chunk_size_at), chunk_pages * page_size)
        merged_tokens = tl.where(merges_padding != 0, num_tokens, served_tokens)
        tl.store(
            ints_at(workspace, num_rows_at), tl.where(split_kv != 0, merged_tokens, live_tokens)
        )


@Launcher
def write_schedule(qo_indptr: torch.Tensor, csr: Csr, schedule: Schedule) -> None:
    """Fill `schedule` in one launch. The arrays are int32 and contiguous."""
    (kv_indptr, _, last_page_len), info = csr, schedule.info
    batch_size = last_page_len.shape[0]
    entries = max(info.padded_batch_size, schedule.num_tokens * info.split_kv, 1)
    launch(
        _write_schedule, (ceil_div(batch_size, _OWNED), min(ceil_div(entries, 512), _MOST_LANES)),
        schedule.workspace, info.request_indices_offset, info.qo_tile_indices_offset,
        info.kv_tile_indices_offset, info.block_valid_mask_offset, info.o_indptr_offset,
        info.merge_indptr_offset, info.kv_chunk_size_ptr_offset, info.total_num_rows_offset,
        info.padded_batch_size,
        qo_indptr, kv_indptr, last_page_len, batch_size, schedule.num_tokens,
        schedule.group_size, info.cta_tile_q, schedule.page_size,
        schedule.min_query_len, schedule.max_query_len,
        schedule.max_work_items, schedule.min_chunk_pages, schedule.max_pages,
        -1 if schedule.causal else schedule.window_left,
        info.split_kv, int(schedule.merges_padding),
        SUMMED=_SUMMED, OWNED=_OWNED, ENTRIES=_ENTRIES,
    )  # fmt: skip


@write_schedule.twin
def write_schedule_torch(qo_indptr: torch.Tensor, csr: Csr, schedule: Schedule) -> None:
    """The twin reads nothing back either, so it can be captured."""
    (kv_indptr, _, last_page_len), info, page_size = csr, schedule.info, schedule.page_size
    capacity, device = info.padded_batch_size, qo_indptr.device
    is_live, starts = live_requests_torch(qo_indptr, schedule.num_tokens)
    queries, pages = starts.diff(), kv_indptr.diff().long() * is_live
    has_work = (queries >= schedule.min_query_len) & (queries <= schedule.max_query_len)
    tiles = ceil_div(queries * schedule.group_size, info.cta_tile_q) * has_work * (pages >= 0)
    pages = ((pages - 1 + ceil_div(last_page_len, page_size)) * (pages > 0)).clamp(min=1)
    chunk_pages = _chunk_pages_torch(queries, tiles, pages, schedule)
    chunks = ceil_div(pages.clamp(max=schedule.max_pages), chunk_pages)
    fits = tiles.sum() <= capacity
    starts, tiles = starts * fits, tiles * fits

    first_items = pad((tiles * chunks).cumsum(0), (1, 0))
    item = torch.arange(capacity, device=device)
    valid = item < first_items[-1]
    request = torch.searchsorted(first_items[1:], item, right=True) * valid
    nth = (item - first_items[request]) * valid
    schedule.ints(info.request_indices_offset, capacity).copy_(request)
    schedule.ints(info.qo_tile_indices_offset, capacity).copy_(nth // chunks[request])
    schedule.ints(info.kv_tile_indices_offset, capacity).copy_(nth % chunks[request])
    schedule.workspace[info.block_valid_mask_offset :][:capacity].copy_(valid)
    schedule.ints(info.kv_chunk_size_ptr_offset, 1).copy_(chunk_pages * page_size)

    o_indptr, merged_tokens = starts, starts[-1]
    if info.split_kv:
        partials = chunks * (tiles > 0)
        o_indptr = pad((queries * partials).cumsum(0), (1, 0))
        merged_tokens, end = (starts[1:] * (tiles > 0)).max(), starts[-1]
        if schedule.merges_padding:
            merged_tokens = end = torch.full_like(end, schedule.num_tokens)
        entry = torch.arange(schedule.num_tokens + 1, device=device)
        token = torch.minimum(entry, starts[-1])
        request = torch.searchsorted(starts[1:-1], token, right=True)
        first_partials = o_indptr[request] + (token - starts[request]) * partials[request]
        merge_indptr = schedule.ints(info.merge_indptr_offset, len(entry))
        merge_indptr.copy_(torch.where(entry <= end, first_partials, merge_indptr))
    schedule.ints(info.o_indptr_offset, len(starts)).copy_(o_indptr)
    schedule.ints(info.total_num_rows_offset, 1).copy_(merged_tokens)


def _chunk_pages_torch(
    queries: torch.Tensor, tiles: torch.Tensor, pages: torch.Tensor, schedule: Schedule
) -> torch.Tensor:
    reached = pages.clamp(max=schedule.max_pages)
    high = reached.max()
    low = torch.full_like(high, schedule.min_chunk_pages)
    if not schedule.max_work_items:
        low = torch.maximum(low, high)
    for _ in range(schedule.max_pages.bit_length() if schedule.max_work_items else 0):
        middle = (low + high) // 2
        work_items = (tiles * ceil_div(reached, middle.clamp(min=1))).sum()
        is_over = (low < high) & (work_items > schedule.max_work_items)
        low, high = torch.where(is_over, middle + 1, low), torch.where(is_over, high, middle)
    if schedule.causal or schedule.window_left < 0:
        return low
    seen = torch.minimum(ceil_div(queries + schedule.window_left, schedule.page_size), pages)
    falls_short = (tiles > 0) & (ceil_div(reached, low) * low < seen)
    return torch.where(falls_short.any(), pages.max(), low)
