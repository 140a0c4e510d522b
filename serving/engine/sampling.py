"""Greedy, temperature, top-k and top-p sampling that can be captured in a graph.

FlashInfer's samplers draw from a generator of their own, which would change a seed's tokens.
"""

from enum import IntEnum

import torch

from slotwise.kernels.sampling.cutoff import find_cutoffs, find_cutoffs_torch
from slotwise.kernels.sampling.penalty import Penalties, penalize, penalize_torch
from slotwise.kernels.sampling.sample import NOT_FINITE as NOT_FINITE
from slotwise.kernels.sampling.sample import Draw, draw_tokens, draw_tokens_torch

_KERNELS = {
    "triton": (penalize, find_cutoffs, draw_tokens),
    "torch": (penalize_torch, find_cutoffs_torch, draw_tokens_torch),
}


class SamplingMode(IntEnum):
    """The work that a batch needs. Each mode also serves the rows of those before it."""

    GREEDY = 0
    TEMPERATURE = 1
    FILTERED = 2


def sample_tokens(
    logits: torch.Tensor,
    mode: SamplingMode,
    temperature: torch.Tensor,
    top_p: torch.Tensor,
    top_k: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    kernels: str,
    penalties: Penalties | None = None,
    suppressed: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token and its log-probability for each row of `logits` [rows, vocabulary].

    Temperature 0 makes a row greedy, and a top-k of 0 is none. A row with a NaN, an overflow or no
    possible token gets NOT_FINITE. `suppressed` lists tokens that are never drawn.
    """
    penalized, cutoffs_of, draw_from = _KERNELS[kernels]
    scores = logits = logits if logits.stride(1) == 1 else logits.contiguous()
    if penalties is not None:
        scores = penalized(logits, penalties)
    if suppressed is not None:
        scores = scores.index_fill(1, suppressed, -torch.inf)
    draw = None
    if mode is not SamplingMode.GREEDY:
        temperature, cutoffs = temperature.contiguous(), None
        if mode is SamplingMode.FILTERED:
            cutoffs = cutoffs_of(scores, temperature, top_k.contiguous(), top_p.contiguous())
        draw = Draw(temperature, seeds.contiguous(), positions.contiguous(), cutoffs)
    tokens, logprobs = draw_from(scores, draw)
    if scores is not logits:  # Log-probabilities are the model's own.
        every = logits.log_softmax(1, dtype=torch.float32)
        logprobs = every.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return tokens, logprobs
