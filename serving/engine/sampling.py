"""Greedy, temperature, top-k and top-p sampling that can be captured in a graph.

FlashInfer's samplers draw from a generator of their own, which would change a seed's tokens.
"""

from enum import IntEnum

import torch

from slotwise.kernels.sampling.cutoff import find_cutoffs
from slotwise.kernels.sampling.penalty import Penalties, penalize
from slotwise.kernels.sampling.sample import NOT_FINITE as NOT_FINITE
from slotwise.kernels.sampling.sample import Draw, draw_tokens


class SamplingMode(IntEnum):
    """Names the work that a batch needs. Each mode also serves the rows of those before it."""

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
    """Samples a token and its log-probability for each row of `logits` [rows, vocabulary].

    Temperature 0 makes a row greedy, and a top-k of 0 is none. A row with a NaN, an overflow or no
    possible token gets NOT_FINITE. `suppressed` lists tokens that are never drawn.
    """
    scores = logits = logits if logits.stride(1) == 1 else logits.contiguous()
    if penalties is not None:
        scores = penalize.using(kernels)(logits, penalties)
    if suppressed is not None:
        scores = scores.index_fill(1, suppressed, -torch.inf)
    draw = None
    if mode is not SamplingMode.GREEDY:
        temperature, cutoffs = temperature.contiguous(), None
        if mode is SamplingMode.FILTERED:
            limits = top_k.contiguous(), top_p.contiguous()
            cutoffs = find_cutoffs.using(kernels)(scores, temperature, *limits)
        draw = Draw(temperature, seeds.contiguous(), positions.contiguous(), cutoffs)
    tokens, logprobs = draw_tokens.using(kernels)(scores, draw)
    if scores is not logits:  # Log-probabilities are the model's own.
        every = logits.log_softmax(1, dtype=torch.float32)
        logprobs = every.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return tokens, logprobs
