"""N-gram speculative decoding: propose the tokens that followed a request's suffix last time."""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, lanes_per_row, launch, power_of_two

LONGEST_MATCH = 8
_BLOCK, _MAX_PARTS = 1024, 128
# A match is ranked by its length and then by where it ends, in one int32. Rows are shorter.
_END_BITS = 24


@triton.jit(do_not_specialize=["history_width"])
def _find_matches(
    history, req_index, lengths, best_ranks, history_width,
    LONGEST: tl.constexpr, END_BITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The programs of a row stride over its tokens, and each reports the rank of its best match."""
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tokens = history + tl.load(req_index + row).to(tl.int64) * history_width
    last = tl.load(lengths + row) - 1
    ranks = tl.zeros((BLOCK,), tl.int32)
    first = part * BLOCK
    while first < last:
        end = first + tl.arange(0, BLOCK)
        agrees, match = end < last, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            # No load depends on an earlier comparison, so all of them are in flight together.
            token = tl.load(tokens + end - back, (end >= back) & (end < last), other=-1)
            agrees &= token == tl.load(tokens + tl.maximum(last - back, 0))
            match += agrees.to(tl.int32)
        ranks = tl.maximum(ranks, tl.where(end < last, (match << END_BITS) | end, 0))
        first += parts * BLOCK
    tl.store(best_ranks + row * parts + part, tl.max(ranks, 0))


@triton.jit(do_not_specialize=["history_width", "parts"])
def _write_drafts(
    history, req_index, lengths, best_ranks, inputs, matches, history_width, parts,
    DRAFTS: tl.constexpr, LANES: tl.constexpr, END_BITS: tl.constexpr, MAX_PARTS: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0), tl.arange(0, MAX_PARTS)
    tokens = history + tl.load(req_index + row).to(tl.int64) * history_width
    last = tl.load(lengths + row) - 1
    best = tl.max(tl.load(best_ranks + row * parts + part, part < parts, other=0), 0)
    source, nth = best & ((1 << END_BITS) - 1), tl.arange(0, LANES)
    drafts = tl.load(tokens + source + 1 + nth % (last - source))
    tl.store(inputs + row * (1 + DRAFTS) + 1 + nth, drafts, nth < DRAFTS)
    tl.store(matches + row, best >> END_BITS)


@Launcher
def draft(
    history: torch.Tensor, req_index: torch.Tensor, lengths: torch.Tensor, inputs: torch.Tensor
) -> torch.Tensor:
    """Write drafts to `inputs[:, 1:]`, and return the length of each row's n-gram match.

    A row's tokens are `history[req_index[row], :lengths[row]]`, two or more. The longest match
    wins, up to LONGEST_MATCH, and then the latest. Drafts that reach the row's end wrap around, so
    with no match they repeat its last token.
    """
    rows, width, drafts = len(lengths), history.shape[1], inputs.shape[1] - 1
    parts = min(lanes_per_row(rows, width, _BLOCK), _MAX_PARTS)
    best_ranks, matches = lengths.new_empty(rows, parts), torch.empty_like(lengths)
    launch(
        _find_matches, (rows, parts), history, req_index, lengths, best_ranks, width,
        LONGEST=LONGEST_MATCH, END_BITS=_END_BITS, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    launch(
        _write_drafts, (rows,),
        history, req_index, lengths, best_ranks, inputs, matches, width, parts,
        DRAFTS=drafts, LANES=power_of_two(drafts), END_BITS=_END_BITS, MAX_PARTS=_MAX_PARTS,
        num_warps=1,
    )  # fmt: skip
    return matches


@draft.twin
def draft_torch(
    history: torch.Tensor, req_index: torch.Tensor, lengths: torch.Tensor, inputs: torch.Tensor
) -> torch.Tensor:
    tokens, last = history[req_index, : int(lengths.max())], lengths[:, None].long() - 1
    # [rows, ends, back]: the tokens that lead up to each end, nearest first.
    leading = torch.nn.functional.pad(tokens, (LONGEST_MATCH - 1, 0), value=-1)
    leading = leading.unfold(1, LONGEST_MATCH, 1).flip(2)
    ending = leading.take_along_dim(last[:, :, None], 1)
    match = (leading == ending).cumprod(2).sum(2)
    end = torch.arange(tokens.shape[1], device=tokens.device)
    best, source = torch.where(end < last, (match << _END_BITS) | end, -1).max(1, keepdim=True)
    nth = torch.arange(inputs.shape[1] - 1, device=tokens.device)
    inputs[:, 1:] = tokens.gather(1, source + 1 + nth % (last - source))
    return (best[:, 0] >> _END_BITS).int()
