"""Gumbel noise as a hash of a request's seed, its position and the token id.

It needs no generator state, so neither the batch around a request, a preemption nor a draft changes
what is drawn. Released seeds keep their tokens, so this function must never change.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def gumbel_noise(seed, position, tokens):
    key = _mix64(_mix64(seed.to(tl.uint64)) + position.to(tl.uint64))
    mixed = (_mix32(tokens.to(tl.uint32)) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32)
    bits = _mix32(mixed) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. The quotient cancels the rounding of 1 - uniform.
    rest = tl.minimum(1 - uniform, 1 - 2.0**-24)
    return -tl.log(-tl.log(rest) * (uniform / (1 - rest)))


@triton.jit
def _mix64(x):
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _mix32(x):
    """The finaliser of MurmurHash3, less its last fold, which only improves the low bits."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    return (x ^ (x >> 13)) * 0xC2B2AE35


def gumbel_noise_torch(
    seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int
) -> torch.Tensor:
    """`[rows, vocabulary]`."""
    key = _mix64_torch(_mix64_torch(seeds) + positions)[:, None]
    tokens = _mix32_torch(torch.arange(vocabulary, dtype=torch.int32, device=seeds.device))
    bits = _mix32_torch((tokens ^ key.int()) + (key >> 32).int()) & 0x7FFFFFFF
    uniform = ((bits + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix64_torch(x: torch.Tensor) -> torch.Tensor:
    """torch's integers are signed, and their products wrap."""
    x = _fold(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = _fold(x, 27) * (0x94D049BB133111EB - 2**64)
    return _fold(x, 31)


def _mix32_torch(x: torch.Tensor) -> torch.Tensor:
    x = _fold(x, 16) * (0x85EBCA6B - 2**32)
    return _fold(x, 13) * (0xC2B2AE35 - 2**32)


def _fold(x: torch.Tensor, shift: int) -> torch.Tensor:
    """x ^ (x >> shift), with the shift of an unsigned integer."""
    return x ^ ((x >> shift) & ((1 << (8 * x.element_size() - shift)) - 1))
