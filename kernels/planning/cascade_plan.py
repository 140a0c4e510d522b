"""Find the requests whose leading pages are equal, and plan cascade attention, in two launches.

The first launch sorts the requests so that those with a common prefix are neighbours, and cuts that
order into groups that each fit one query tile. A work item is one group on one chunk of its prefix.
To find a common length it bisects, as if equal pages always followed equal pages.

The second launch makes sure. It compares each request's whole prefix with its group's, and leaves a
request that differs ungrouped. It also describes each request's suffix, the keys after its prefix.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import ceil_div, launch
from slotwise.kernels.paging.csr import Csr
from slotwise.kernels.paging.padding import count_live_requests
from slotwise.kernels.planning.schedule import MIN_CHUNK_TOKENS

MAX_GROUP = 32  # The search for groups gives each request of a group one lane of a warp.
MIN_PREFIX_TOKENS = 128
MIN_SAVED_TOKENS = 1024  # A group must save this many reads, since it costs more than a request.
SORTED = 1024  # This many requests are sorted together, and a group lies within one such run.
# Shorter chunks would move nearly as much in partial outputs as in K and V.
_MIN_CHUNK = tl.constexpr(256)
_CHUNK_ALIGNMENT = tl.constexpr(64)
# Each round of sorting follows one more level of nested prefixes.
_MOST_ROUNDS = tl.constexpr(8)
# A sort key has 63 bits: two positions, a number of pages, and a page's id modulo `_NO_PAGE`.
_MOST_PAGES, _NO_PAGE = tl.constexpr(2**22 - 1), tl.constexpr(2**21 - 1)
_COMPARED = 512
_FIELDS = tl.constexpr(5)


class CascadePlan(NamedTuple):
    """The arrays are int32. A position is an index into `order`."""

    order: torch.Tensor  # [batch size] the requests, with each group's side by side
    # [batch size, 3] the pages that each position has in common with the one before, and the size
    # and the prefix of the best group that ends there
    positions: torch.Tensor
    # [batch size, 5] each request's prefix in pages, another request of its group, that group's
    # size, its chunks, and the request's first partial output. The later ones lie a size apart.
    requests: torch.Tensor
    # [most items, 5] each one's first position, size, first key, keys and first partial output
    items: torch.Tensor
    num_items: torch.Tensor  # [1] 0 if the step gains nothing
    num_partials: torch.Tensor  # [batch size] that the merge takes; 0 for an ungrouped request
    suffix_indptr: torch.Tensor  # [batch size + 1]
    suffix_last_page_len: torch.Tensor  # [batch size]
    tokens_per_request: int  # a request with more queries is not grouped
    max_group: int
    budget: int  # work items that the GPU runs at once

    @property
    def most_items(self) -> int:
        return len(self.items) // _FIELDS.value

    @property
    def most_partials(self) -> int:
        """Each request has one, and the budget bounds the chunks after a group's first."""
        return len(self.order) + self.budget * self.max_group


def array_sizes(batch_size: int, budget: int) -> list[int]:
    """The lengths of a `CascadePlan`'s arrays, in order."""
    items = (batch_size // 2 + budget) * _FIELDS.value
    per_request = batch_size, 3 * batch_size, _FIELDS.value * batch_size
    return [*per_request, items, 1, batch_size, batch_size + 1, batch_size]


@triton.jit
def load_fields(table, nth):
    """One line of `requests` or of `items`."""
    line = table + _FIELDS * nth
    return tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)


@triton.jit
def _store_fields(table, nth, fields, wanted):
    for field in tl.static_range(_FIELDS):
        tl.store(table + _FIELDS * nth + field, fields[field], wanted)


@triton.jit
def _common_pages(indices, start, other_start, limit):
    """How many leading pages two requests have in common, up to `limit`."""
    low, high = tl.zeros_like(limit), limit
    probe = low  # The first page comes first, since it settles most pairs.
    while tl.max(high - low) > 0:
        is_open = low < high
        page = tl.load(indices + start + probe, is_open, 0)
        is_same = page == tl.load(indices + other_start + probe, is_open, 0)
        low = tl.where(is_open & is_same, probe + 1, low)
        high = tl.where(is_same, high, probe)
        probe = (low + high) // 2
    return low


@triton.jit
def _larger(one, other):
    return tl.maximum(one, other)


@triton.jit
def _sorted_by_prefix(indices, start, limit, ROWS: tl.constexpr):
    """Each position's row, and the pages that it has in common with the row before.

    It is a quicksort. Rows that a round cannot tell apart form a run. The next round sorts a run by
    where each row parts from the run's first, and by the page that it goes on with.
    """
    position = tl.arange(0, ROWS)
    before = tl.maximum(position - 1, 0)
    row, run, rounds = position, tl.zeros_like(position), 0
    own_start, own_limit = start, limit
    while rounds < _MOST_ROUNDS:
        bound = tl.minimum(own_limit, tl.gather(own_limit, run, 0)) * (run != position)
        common = _common_pages(indices, own_start, tl.gather(own_start, run, 0), bound)
        common = tl.where(run == position, own_limit, common)
        goes_on = common < own_limit
        page = tl.load(indices + own_start + common, goes_on, 0).to(tl.uint32)
        page = tl.where(goes_on, (page % _NO_PAGE).to(tl.int32), _NO_PAGE)
        key = run.to(tl.int64) * (_MOST_PAGES + 1) + _MOST_PAGES - common
        key = tl.sort((key * (_NO_PAGE + 1) + page) * ROWS + row)

        row, key = (key % ROWS).to(tl.int32), key // ROWS
        own_start, own_limit = tl.gather(start, row, 0), tl.gather(limit, row, 0)
        is_tied = (key == tl.gather(key, before, 0)) & (key & _NO_PAGE != _NO_PAGE) & (position > 0)
        run = tl.associative_scan(tl.where(is_tied, 0, position), 0, _larger)
        rounds = tl.where(tl.max(is_tied.to(tl.int32)) > 0, rounds + 1, _MOST_ROUNDS)
    bound = tl.minimum(own_limit, tl.gather(own_limit, before, 0)) * (position > 0)
    return row, _common_pages(indices, own_start, tl.gather(own_start, before, 0), bound)


@triton.jit
def _best_groups(positions, batch_size, max_group, min_prefix, min_saved, LANES: tl.constexpr):
    """Cut the order where that saves the most pages, by dynamic programming. Returns those pages.

    Each lane follows the group that would begin at one of the latest positions.
    """
    lane = tl.arange(0, LANES)
    prefix, saved_before, best = tl.zeros_like(lane), tl.zeros_like(lane), 0
    for position in range(batch_size):
        others = (position - lane) & LANES - 1
        common = tl.load(positions + 3 * position)
        prefix = tl.where(others > 1, tl.minimum(prefix, common), common * others)
        saved_before = tl.where(others == 0, best, saved_before)
        is_worthwhile = (prefix >= min_prefix) & (prefix * others >= min_saved)
        is_allowed = (is_worthwhile & (others < max_group)) | (others == 0)
        saved = tl.where(is_allowed, saved_before + prefix * others, -1)
        best = tl.max(saved)
        # Of equal savings, the smallest real group wins, so that no request is left over alone.
        rank = tl.where(saved == best, (others - 1) & LANES - 1, LANES)
        is_chosen = rank == tl.min(rank)
        tl.store(positions + 3 * position + 1 + 0 * lane, others + 1, is_chosen)
        tl.store(positions + 3 * position + 2 + 0 * lane, prefix, is_chosen)
    return best


@triton.jit
def _write_items(
    items, requests, order, positions, batch_size, page_size, budget, LANES: tl.constexpr
):
    """Walk back through the groups twice: to size the chunks, then to write. Returns the items."""
    total_pages, groups, end = tl.zeros((), tl.int64), 0, batch_size
    while end > 0:
        prefix = tl.load(positions + 3 * end - 1)
        total_pages, groups = total_pages + prefix, groups + (prefix > 0).to(tl.int32)
        end -= tl.load(positions + 3 * end - 2)
    # Rounding up costs a group less than one item. With many groups, the budget is not kept.
    spare = tl.maximum(budget - groups, tl.cdiv(budget, 2))
    longest = tl.maximum(tl.cdiv(total_pages * page_size, spare), _MIN_CHUNK)

    lane = tl.arange(0, LANES)
    num_items, num_partials, end = 0, 0, batch_size
    while end > 0:
        size, prefix = tl.load(positions + 3 * end - 2), tl.load(positions + 3 * end - 1)
        end -= size
        keys = prefix * page_size
        chunks = tl.cdiv(keys, longest).to(tl.int32)
        chunk_keys = tl.cdiv(tl.cdiv(keys, tl.maximum(chunks, 1)), _CHUNK_ALIGNMENT)
        chunk_keys = tl.maximum(chunk_keys, 1) * _CHUNK_ALIGNMENT
        chunks = tl.cdiv(keys, chunk_keys)

        # A request will be compared with its group's first, and the first with the last.
        members = tl.load(order + end + lane, lane < size, 0)
        others = tl.load(order + end + tl.where(lane == 0, size - 1, 0))
        fields = prefix, others, size, chunks, num_partials + lane
        _store_fields(requests, members, fields, lane < size)
        for first in range(0, chunks, LANES):
            chunk = first + lane
            first_key, first_partial = chunk * chunk_keys, num_partials + chunk * size
            item = end, size, first_key, tl.minimum(keys - first_key, chunk_keys), first_partial
            _store_fields(items, num_items + chunk, item, chunk < chunks)
        num_items, num_partials = num_items + chunks, num_partials + chunks * size
    return num_items


@triton.jit(
    do_not_specialize=[
        "batch_size", "num_tokens", "page_size", "tokens_per_request", "max_group", "budget",
        "min_prefix", "min_saved", "min_step_saved",
    ],
    do_not_specialize_on_alignment=[
        "order", "positions", "requests", "items", "num_items",
        "qo_indptr", "indptr", "indices", "last_page_len",
    ],
)  # fmt: skip
def _find_groups(
    order, positions, requests, items, num_items,
    qo_indptr, indptr, indices, last_page_len, batch_size, num_tokens, page_size,
    tokens_per_request, max_group, budget, min_prefix, min_saved, min_step_saved,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    live_requests, _ = count_live_requests(qo_indptr, batch_size, num_tokens, ROWS)
    longest = 0
    for first in range(0, batch_size, ROWS):
        request = first + tl.arange(0, ROWS)
        live = request < live_requests
        queries = tl.load(qo_indptr + request + 1, live, 0) - tl.load(qo_indptr + request, live, 0)
        start = tl.load(indptr + request, live, 0)
        pages = tl.load(indptr + request + 1, live, 0) - start
        length = (pages - 1) * page_size + tl.load(last_page_len + request, live, 0)
        # Only whole pages before the first query are shared, so the prefix needs no mask.
        limit = tl.minimum((length - queries) // page_size, _MOST_PAGES)
        may_share = (queries > 0) & (queries <= tokens_per_request) & (limit >= min_prefix)
        # Rows past the batch's end have no pages and the highest numbers, so they are sorted last.
        row, common = _sorted_by_prefix(indices, start, limit * may_share, ROWS)
        tl.store(order + request, first + row, request < batch_size)
        tl.store(positions + 3 * request, common, request < batch_size)
        longest = tl.maximum(longest, tl.max(common))

    count = 0
    if longest >= min_prefix:
        tl.debug_barrier()  # Each part reads what other threads stored in the last.
        saved = _best_groups(positions, batch_size, max_group, min_prefix, min_saved, LANES)
        if saved >= min_step_saved:
            tl.debug_barrier()
            count = _write_items(
                items, requests, order, positions, batch_size, page_size, budget, LANES
            )
    tl.store(num_items, count)


@triton.jit(
    do_not_specialize=["page_size"],
    do_not_specialize_on_alignment=[
        "num_partials", "suffix_indptr", "suffix_last_page_len", "requests", "num_items",
        "indptr", "indices", "last_page_len",
    ],
)  # fmt: skip
def _write_suffixes(
    num_partials, suffix_indptr, suffix_last_page_len, requests, num_items,
    indptr, indices, last_page_len, page_size, BLOCK: tl.constexpr,
):  # fmt: skip
    request, last_request = tl.program_id(0), tl.num_programs(0) - 1
    start, end = tl.load(indptr + request), tl.load(indptr + request + 1)
    prefix, chunks = 0, 0
    if tl.load(num_items) > 0:
        prefix, other, _, chunks, _ = load_fields(requests, request)
        other_start, differences = tl.load(indptr + other), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, prefix, BLOCK):
            nth = first + tl.arange(0, BLOCK)
            page = tl.load(indices + start + nth, nth < prefix, 0)
            differences |= page != tl.load(indices + other_start + nth, nth < prefix, 0)
        prefix *= 1 - tl.max(differences)
    tl.store(num_partials + request, tl.where(prefix > 0, chunks, 0))

    # No index is copied. A suffix starts inside its request's pages, so the request before it now
    # spans this prefix too, and takes it off the length of its last page.
    tl.store(suffix_indptr + request, start + prefix)
    if request > 0:
        is_empty = (tl.load(indptr + request - 1) == start) & (prefix > 0)
        last = tl.where(is_empty, page_size, tl.load(last_page_len + request - 1))
        tl.store(suffix_last_page_len + request - 1, last - prefix * page_size)
    if request == last_request:
        tl.store(suffix_indptr + request + 1, end)
        tl.store(suffix_last_page_len + request, tl.load(last_page_len + request))


def write_cascade_plan(
    qo_indptr: torch.Tensor, csr: Csr, num_tokens: int, page_size: int, plan: CascadePlan
) -> None:
    """Fill `plan`. Where nothing is grouped, its suffix arrays are equal to those of `csr`.

    Requests are grouped only if that saves each of FA2's work items a chunk of the smallest size.
    Below that, one more launch takes longer than reading the keys again.
    """
    batch_size = len(plan.order)
    thresholds = MIN_PREFIX_TOKENS, MIN_SAVED_TOKENS, plan.budget * MIN_CHUNK_TOKENS
    launch(
        _find_groups, (1,),
        plan.order, plan.positions, plan.requests, plan.items, plan.num_items,
        qo_indptr, *csr, batch_size, num_tokens, page_size,
        plan.tokens_per_request, plan.max_group, plan.budget,
        *(ceil_div(tokens, page_size) for tokens in thresholds),
        ROWS=SORTED, LANES=MAX_GROUP,
        maxnreg=255,  # There is one block, so sparing registers would only spill them.
    )  # fmt: skip
    launch(
        _write_suffixes, (batch_size,),
        plan.num_partials, plan.suffix_indptr, plan.suffix_last_page_len,
        plan.requests, plan.num_items, *csr, page_size,
        BLOCK=_COMPARED, num_warps=2,
    )  # fmt: skip
