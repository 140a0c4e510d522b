"""The lowest logit that top-k and top-p keep in each row, found by bisection and with no sort.

As in transformers, top-k comes first, top-p takes its share of what is left, and ties are kept.
Each pass of a search snaps one bound to a logit of the row, so the search ends on an exact one.

Many programs read a row once, and note the largest logit of each small group. One program then
takes the candidates from the best groups, and searches them in its registers. It searches the
whole row instead if the cutoff lies below them all, as with a large k or a flat distribution, or if
the candidates are too many.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch, power_of_two
from slotwise.kernels.sampling.sample import COLDEST, INF, load_logits

_GROUP, _GROUPS_PER_PROGRAM = tl.constexpr(64), tl.constexpr(32)
_BEST_GROUPS, _CANDIDATES = tl.constexpr(128), tl.constexpr(1024)
_BLOCK = tl.constexpr(8192)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _load_settings(temperatures, top_ks, top_ps, row):
    temperature = tl.load(temperatures + row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    is_filtered = (temperature > 0) & ((top_k > 0) | (top_p < 1))
    return is_filtered, tl.maximum(temperature, COLDEST), top_k.to(tl.float32), top_p


@triton.jit
def _load_groups(logits, groups, VOCABULARY: tl.constexpr):
    return load_logits(logits, groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :], VOCABULARY)


@triton.jit
def _weigh(x, is_counted, top, temperature):
    """Probabilities, as multiples of that of `top`. With no temperature, each logit weighs 1."""
    return tl.where(is_counted, 1.0 if temperature is None else tl.exp((x - top) / temperature), 0)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps"])
def _scan_groups(
    logits, temperatures, top_ks, top_ps, maxima, weights, row_stride,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    is_filtered, temperature, _, _ = _load_settings(temperatures, top_ks, top_ps, row)
    if is_filtered:
        group = tl.program_id(1) * _GROUPS_PER_PROGRAM + tl.arange(0, _GROUPS_PER_PROGRAM)
        x = _load_groups(logits + row * row_stride, group, VOCABULARY)
        top = tl.max(x, 1)
        tl.store(maxima + row * GROUPS + group, top)
        weight = tl.sum(_weigh(x, x > -INF, top[:, None], temperature), 1)
        tl.store(weights + row * GROUPS + group, weight)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps"])
def _find_cutoffs(
    logits, temperatures, top_ks, top_ps, maxima, weights, best_groups, candidates, cutoffs,
    row_stride, VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += row * row_stride
    is_filtered, temperature, top_k, top_p = _load_settings(temperatures, top_ks, top_ps, row)
    cutoff = tl.full((), -INF, tl.float32)
    if is_filtered:
        tops = tl.load(maxima + row * GROUPS + group, group < GROUPS, other=-INF)
        weight = tl.load(weights + row * GROUPS + group, group < GROUPS, other=0.0)
        top = tl.max(tops)
        if (top > -INF) & (top < INF):
            total = tl.sum(weight * _weigh(tops, tops > -INF, top, temperature))
            best_groups += row * _BEST_GROUPS
            candidates += row * _CANDIDATES
            x, bound = _take_candidates(logits, tops, top, best_groups, candidates, VOCABULARY)
            if top_k > 0:
                cutoff = _search(logits, x, bound, cutoff, top, top_k, None, VOCABULARY)
            if top_p < 1:
                if cutoff > bound:
                    total = tl.sum(_weigh(x, x >= cutoff, top, temperature))
                elif top_k > 0:
                    total = _split_row(logits, cutoff, top, temperature, VOCABULARY)[0]
                wanted = top_p * total
                cutoff = _search(logits, x, bound, cutoff, top, wanted, temperature, VOCABULARY)
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _take_candidates(logits, tops, top, best_groups, candidates, VOCABULARY: tl.constexpr):
    """A bound, and all the logits above it, padded with minus infinity."""
    lowest = tl.min(tl.where(tops > -INF, tops, INF))
    bound = _search_registers(tops, 1.0, lowest, top, _BEST_GROUPS + 1)
    NO_GROUP: tl.constexpr = tops.shape[0]
    groups, _ = _compact(tl.arange(0, NO_GROUP), tops > bound, best_groups, NO_GROUP, _BEST_GROUPS)
    x = _load_groups(logits, groups, VOCABULARY).reshape(_BEST_GROUPS * _GROUP)
    x, count = _compact(x, x > bound, candidates, -INF, _CANDIDATES)
    # With some of them left out, no candidate can be relied on.
    bound = tl.where(count <= _CANDIDATES, bound, top)
    return tl.where(x > bound, x, -INF), bound


@triton.jit
def _compact(values, is_kept, scratch, PADDING: tl.constexpr, SIZE: tl.constexpr):
    """The first `SIZE` values that are kept, and the number of all that are."""
    index = tl.where(is_kept, tl.cumsum(is_kept.to(tl.int32)) - 1, SIZE).to(tl.int64)
    count = tl.sum(is_kept.to(tl.int32))
    tl.store(scratch + index, values, index < SIZE)
    tl.debug_barrier()  # Other warps of this program read what each one stored.
    return tl.load(scratch + tl.arange(0, SIZE), tl.arange(0, SIZE) < count, other=PADDING), count


@triton.jit
def _search(logits, x, bound, low, top, wanted, temperature, VOCABULARY: tl.constexpr):
    """The highest logit from which up the weights add up to `wanted`, or else `low`.

    A `low` of minus infinity stands for the lowest finite logit. `x` holds those above `bound`.
    """
    weights = _weigh(x, x > bound, top, temperature)
    if tl.sum(weights) >= wanted:
        low = _search_registers(x, weights, tl.maximum(low, bound), top, wanted)
    else:
        if low == -INF:
            low = _split_row(logits, _LOWEST, top, None, VOCABULARY)[1]
        high = bound
        while low < high:
            pivot = _pivot(low, high)
            weight, above, below = _split_row(logits, pivot, top, temperature, VOCABULARY)
            low = tl.where(weight >= wanted, above, low)
            high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _search_registers(x, weights, low, high, wanted):
    while low < high:
        is_above = x >= _pivot(low, high)
        if tl.sum(tl.where(is_above, weights, 0.0)) >= wanted:
            low = tl.min(tl.where(is_above, x, INF))
        else:
            high = tl.max(tl.where(is_above, -INF, x))
    return low


@triton.jit
def _pivot(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _split_row(logits, pivot, top, temperature, VOCABULARY: tl.constexpr):
    """The weight from `pivot` up, and the nearest logit on each side of it."""
    weight = tl.zeros((_BLOCK,), tl.float32)
    above, below = tl.full((_BLOCK,), INF, tl.float32), tl.full((_BLOCK,), -INF, tl.float32)
    for first in range(0, VOCABULARY, _BLOCK):
        x = load_logits(logits, first + tl.arange(0, _BLOCK), VOCABULARY)
        weight += _weigh(x, x >= pivot, top, temperature)
        above = tl.minimum(above, tl.where(x >= pivot, x, INF))
        below = tl.maximum(below, tl.where(x >= pivot, -INF, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@Launcher
def find_cutoffs(
    logits: torch.Tensor, temperature: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    """`[rows]` in fp32. A top-k of 0 and a top-p of 1 keep all. A row's logits are contiguous.

    The cutoff of a row whose largest logit is not finite means nothing.
    """
    rows, vocabulary = logits.shape
    programs = ceil_div(vocabulary, _GROUP.value * _GROUPS_PER_PROGRAM.value)
    groups = programs * _GROUPS_PER_PROGRAM.value
    cutoffs = logits.new_empty(rows, dtype=torch.float32)
    maxima, weights = cutoffs.new_empty(2, rows, groups)
    best_groups = cutoffs.new_empty(rows, _BEST_GROUPS.value, dtype=torch.int32)
    candidates = cutoffs.new_empty(rows, _CANDIDATES.value)
    shared = logits, temperature, top_k, top_p, maxima, weights
    launch(
        _scan_groups, (rows, programs), *shared, logits.stride(0),
        VOCABULARY=vocabulary, GROUPS=groups, num_warps=4,
    )  # fmt: skip
    launch(
        _find_cutoffs, (rows,), *shared, best_groups, candidates, cutoffs, logits.stride(0),
        VOCABULARY=vocabulary, GROUPS=groups, LANES=power_of_two(groups), num_warps=16,
    )  # fmt: skip
    return cutoffs


@find_cutoffs.twin
def find_cutoffs_torch(
    logits: torch.Tensor, temperature: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    cutoffs = logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)
    is_filtered = (temperature > 0) & ((top_k > 0) | (top_p < 1))
    rows = is_filtered.nonzero()[:, 0]
    x, k, p = logits[rows].float(), top_k[rows, None], top_p[rows, None]
    top = x.amax(-1, keepdim=True)
    low = x.masked_fill(x == -torch.inf, torch.inf).amin(-1, keepdim=True)
    low = _bisect_torch(x, 1.0, k, low, torch.where(top.isfinite() & (k > 0), top, low))
    weights = ((x - top) / temperature[rows, None].clamp(min=COLDEST.value)).exp()
    wanted = p * torch.where(x >= low, weights, 0).sum(-1, keepdim=True)
    low = _bisect_torch(x, weights, wanted, low, torch.where(top.isfinite() & (p < 1), top, low))
    return cutoffs.index_copy_(0, rows, low[:, 0])


def _bisect_torch(
    x: torch.Tensor,
    weights: torch.Tensor | float,
    wanted: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
) -> torch.Tensor:
    while (is_open := low < high).any():
        middle = 0.5 * low + 0.5 * high
        is_above = x >= torch.where((middle > low) & (middle < high), middle, high)
        is_enough = (is_above * weights).sum(-1, keepdim=True) >= wanted
        above = torch.where(is_above, x, torch.inf).amin(-1, keepdim=True)
        below = torch.where(is_above, -torch.inf, x).amax(-1, keepdim=True)
        low = torch.where(is_open & is_enough, above, low)
        high = torch.where(is_open & ~is_enough, below, high)
    return low
