"""The repetition penalty, as transformers applies it, for every token that a step samples.

    score = (logit * penalty if logit < 0 else logit / penalty) if the token was seen, else logit

A row samples `num_draft_tokens + 1` tokens. Its nth has seen its history and its first n drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, lanes_per_row, launch, power_of_two

_BLOCK = 512


class Penalties(NamedTuple):
    """A row has tokens `history[req_index[row], :lengths[row]]`, and drafts `inputs[row, 1:]`."""

    penalties: torch.Tensor  # Each row has one, in fp32.
    history: torch.Tensor
    req_index: torch.Tensor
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
    logits, scores, penalties, history, req_index, lengths, inputs, row_stride, history_width,
    VOCABULARY: tl.constexpr, SAMPLED: tl.constexpr, LANES: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    row, penalty = sample // SAMPLED, tl.load(penalties + sample // SAMPLED)
    logits, scores = logits + sample * row_stride, scores + sample * VOCABULARY
    if penalty != 1:
        row_history = history + tl.load(req_index + row).to(tl.int64) * history_width
        length = tl.load(lengths + row)
        first = tl.program_id(1) * BLOCK
        while first < length:
            position = first + tl.arange(0, BLOCK)
            tokens = tl.load(row_history + position, position < length, other=0)
            _penalize_tokens(logits, scores, tokens, position < length, penalty, VOCABULARY)
            first += tl.num_programs(1) * BLOCK
        if SAMPLED > 1 and tl.program_id(1) == 0:
            nth = tl.arange(0, LANES)
            drafts = tl.load(inputs + row * INPUTS + 1 + nth, nth < sample % SAMPLED, other=0)
            _penalize_tokens(logits, scores, drafts, nth < sample % SAMPLED, penalty, VOCABULARY)


@Launcher
def penalize(logits: torch.Tensor, given: Penalties) -> torch.Tensor:
    """Scores in fp32. `logits` has `num_draft_tokens + 1` contiguous rows for each request."""
    scores = logits.new_empty(logits.shape, dtype=torch.float32).copy_(logits)
    sampled, width = len(logits) // len(given.penalties), given.history.shape[1]
    launch(
        _penalize, (len(logits), lanes_per_row(len(logits), width, _BLOCK)),
        logits, scores, *given, logits.stride(0), width,
        VOCABULARY=logits.shape[1], SAMPLED=sampled, LANES=power_of_two(sampled),
        INPUTS=given.inputs.shape[1], BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
    return scores


@penalize.twin
def penalize_torch(logits: torch.Tensor, given: Penalties) -> torch.Tensor:
    penalties, history, req_index, lengths, inputs = given
    rows, vocabulary = len(penalties), logits.shape[1]
    x = logits.float().view(rows, -1, vocabulary)
    sampled, tokens = x.shape[1], history[req_index, : int(lengths.max())].long()
    # One more column takes the padding past a row's end, and the tokens that have no logit.
    is_seen = x.new_zeros(rows, sampled, vocabulary + 1, dtype=torch.bool)
    tokens[torch.arange(tokens.shape[1], device=x.device) >= lengths[:, None]] = vocabulary
    is_seen[:, 0].scatter_(1, tokens.clamp(max=vocabulary), True)
    for nth in range(1, sampled):
        draft = inputs[:, nth, None].clamp(max=vocabulary)
        is_seen[:, nth] = is_seen[:, nth - 1].scatter(1, draft, True)
    penalty = penalties[:, None, None]
    penalized = torch.where(x < 0, x * penalty, x / penalty)
    return torch.where(is_seen[..., :-1], penalized, x).flatten(0, 1)
