"""The repetition penalty, as transformers applies it, for every draw of a step.

score = logit / penalty if the token is in the text so far, or logit * penalty if that is negative

The text before a row's nth draw is its history and its first n drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, lanes_per_row, launch, power_of_two

_BLOCK = 512


class Penalties(NamedTuple):
    """A row's tokens are `history[seats[row], :lengths[row]]`. Its drafts are `inputs[row, 1:]`."""

    penalties: torch.Tensor  # Each row has one, in fp32.
    history: torch.Tensor
    seats: torch.Tensor
    lengths: torch.Tensor
    inputs: torch.Tensor


@triton.jit
def _penalize_tokens(logits, scores, tokens, exists, penalty, VOCABULARY: tl.constexpr):
    """It reads `logits` and writes `scores`, so a token that recurs gets the same value again."""
    exists &= tokens < VOCABULARY
    x = tl.load(logits + tokens, exists, other=0.0).to(tl.float32)
    tl.store(scores + tokens, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)), exists)


@triton.jit(do_not_specialize=["history_width"])
def _penalize(
    logits, scores, penalties, history, seats, lengths, inputs, row_stride, history_width,
    VOCABULARY: tl.constexpr, DRAWS: tl.constexpr, LANES: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0).to(tl.int64)
    row, penalty = draw // DRAWS, tl.load(penalties + draw // DRAWS)
    logits, scores = logits + draw * row_stride, scores + draw * VOCABULARY
    if penalty != 1:
        text = history + tl.load(seats + row).to(tl.int64) * history_width
        length = tl.load(lengths + row)
        first = tl.program_id(1) * BLOCK
        while first < length:
            places = first + tl.arange(0, BLOCK)
            tokens = tl.load(text + places, places < length, other=0)
            _penalize_tokens(logits, scores, tokens, places < length, penalty, VOCABULARY)
            first += tl.num_programs(1) * BLOCK
        if DRAWS > 1 and tl.program_id(1) == 0:
            nth = tl.arange(0, LANES)
            drafts = tl.load(inputs + row * INPUTS + 1 + nth, nth < draw % DRAWS, other=0)
            _penalize_tokens(logits, scores, drafts, nth < draw % DRAWS, penalty, VOCABULARY)


@Launcher
def penalize(logits: torch.Tensor, given: Penalties) -> torch.Tensor:
    """Scores in fp32, from `logits` of `[rows * draws, vocabulary]` whose rows are contiguous."""
    scores = logits.new_empty(logits.shape, dtype=torch.float32).copy_(logits)
    draws, width = len(logits) // len(given.penalties), given.history.shape[1]
    launch(
        _penalize, (len(logits), lanes_per_row(len(logits), width, _BLOCK)),
        logits, scores, *given, logits.stride(0), width,
        VOCABULARY=logits.shape[1], DRAWS=draws, LANES=power_of_two(draws),
        INPUTS=given.inputs.shape[1], BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
    return scores


@penalize.twin
def penalize_torch(logits: torch.Tensor, given: Penalties) -> torch.Tensor:
    penalties, history, seats, lengths, inputs = given
    rows, vocabulary = len(penalties), logits.shape[1]
    x = logits.float().view(rows, -1, vocabulary)
    draws, texts = x.shape[1], history[seats, : int(lengths.max())].long()
    # One more column takes the places past a text's end, and the tokens that have no logit.
    is_seen = x.new_zeros(rows, draws, vocabulary + 1, dtype=torch.bool)
    texts[torch.arange(texts.shape[1], device=x.device) >= lengths[:, None]] = vocabulary
    is_seen[:, 0].scatter_(1, texts.clamp(max=vocabulary), True)
    for draw in range(1, draws):
        is_seen[:, draw] = is_seen[:, draw - 1].scatter(
            1, inputs[:, draw, None].clamp(max=vocabulary), True
        )
    penalty = penalties[:, None, None]
    penalized = torch.where(x < 0, x * penalty, x / penalty)
    return torch.where(is_seen[..., :-1], penalized, x).flatten(0, 1)
