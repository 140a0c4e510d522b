"""Greedy, temperature and top-p sampling that can be captured in a graph.

The noise for a token is a hash of the request's seed, its position and the token id. It needs no
generator state, so neither the batch around a request nor a preemption changes what it draws.
"""

from enum import IntEnum

import torch


class SamplingMode(IntEnum):
    """The work that a batch needs. Each mode also serves the rows of those before it."""

    GREEDY = 0
    TEMPERATURE = 1
    TOP_P = 2


def sample(
    logits: torch.Tensor,
    mode: SamplingMode,
    temperature: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """One token for each row of `logits` [rows, vocabulary]. Temperature 0 makes a row greedy."""
    likeliest = logits.argmax(-1)
    if mode is SamplingMode.GREEDY:
        return likeliest
    logits = logits.float()
    scores = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None].clamp(min=1e-30)
    if mode is SamplingMode.TOP_P:
        scores = scores.masked_fill(scores < _nucleus_floor(scores, top_p), -torch.inf)
    # The Gumbel trick. Unlike inverting a CDF, it is not upset by rounding in the other logits.
    drawn = (scores + _gumbel_noise(seeds, positions, logits.shape[-1])).argmax(-1)
    return torch.where(temperature > 0, drawn, likeliest)


def _nucleus_floor(scores: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The lowest score among the fewest tokens whose probabilities add up to top_p."""
    ranked = scores.sort(-1, descending=True).values
    last = (ranked.softmax(-1).cumsum(-1) < top_p[:, None]).sum(-1, keepdim=True)
    floor = ranked.gather(-1, last.clamp(max=scores.shape[-1] - 1))
    return floor.masked_fill(top_p[:, None] >= 1, -torch.inf)


def _gumbel_noise(seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int) -> torch.Tensor:
    key = _mix64(_mix64(seeds) + positions)[:, None]
    # The pass over [rows, vocabulary] is in 32 bits, which halves its memory traffic.
    tokens = _mix32(torch.arange(vocabulary, dtype=torch.int32, device=seeds.device))
    bits = _mix32((tokens ^ key.int()) + (key >> 32).int()) & 0x7FFFFFFF
    uniform = ((bits + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix64(x: torch.Tensor) -> torch.Tensor:
    """The finaliser of SplitMix64. torch's integers are signed, and their products wrap."""
    x = _fold(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = _fold(x, 27) * (0x94D049BB133111EB - 2**64)
    return _fold(x, 31)


def _mix32(x: torch.Tensor) -> torch.Tensor:
    """The finaliser of MurmurHash3, less its last fold, which only improves the low bits."""
    x = _fold(x, 16) * (0x85EBCA6B - 2**32)
    return _fold(x, 13) * (0xC2B2AE35 - 2**32)


def _fold(x: torch.Tensor, shift: int) -> torch.Tensor:
    """x ^ (x >> shift), with the shift of an unsigned integer."""
    return x ^ ((x >> shift) & ((1 << (8 * x.element_size() - shift)) - 1))
