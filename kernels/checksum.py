"""A 64-bit checksum of a tensor's bytes, in one pass over them.

checksum = the sum over words of mix(word + position * STRIDE), modulo 2**64

`mix` is SplitMix64's finaliser. It is a bijection, so one changed word always changes the sum. It
is not linear, so changes do not cancel as they do in a plain sum when a row is negated or moved.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch

# These are signed, because torch has no arithmetic on uint64.
_STRIDE = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)
_FIRST_FACTOR = tl.constexpr(0xBF58476D1CE4E5B9 - 2**64)
_SECOND_FACTOR = tl.constexpr(0x94D049BB133111EB - 2**64)
_BLOCK = 4096
_WORDS_AT_ONCE = 1 << 22  # This bounds the twin's scratch memory.


@triton.jit
def _fold(x, BITS: tl.constexpr):
    return x ^ (x.to(tl.uint64) >> BITS).to(tl.int64)


@triton.jit
def _checksum(words, total, count: tl.int64, BLOCK: tl.constexpr):
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(words + position, position < count, other=0).to(tl.int64) + position * _STRIDE
    x = _fold(_fold(_fold(x, 30) * _FIRST_FACTOR, 27) * _SECOND_FACTOR, 31)
    tl.atomic_add(total, tl.sum(tl.where(position < count, x, 0)), sem="relaxed")


@Launcher
def checksum(raw: torch.Tensor) -> torch.Tensor:
    """`raw` is contiguous uint8 and not empty. The result is one int64."""
    words, total = _words(raw), raw.new_zeros(1, dtype=torch.int64)
    launch(
        _checksum, (ceil_div(len(words), _BLOCK),), words, total, len(words),
        BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return total


@checksum.twin
def checksum_torch(raw: torch.Tensor) -> torch.Tensor:
    def fold(x: torch.Tensor, bits: int) -> torch.Tensor:
        return x ^ (x >> bits) & ((1 << 64 - bits) - 1)

    total = raw.new_zeros(1, dtype=torch.int64)
    for index, words in enumerate(_words(raw).split(_WORDS_AT_ONCE)):
        position = index * _WORDS_AT_ONCE + torch.arange(len(words), device=raw.device)
        x = words + position * _STRIDE.value
        total += fold(fold(fold(x, 30) * _FIRST_FACTOR.value, 27) * _SECOND_FACTOR.value, 31).sum()
    return total


def _words(raw: torch.Tensor) -> torch.Tensor:
    """If the bytes do not fill aligned 64-bit words, each byte counts as a word."""
    is_ragged = len(raw) % 8 or raw.storage_offset() % 8 or raw.data_ptr() % 8
    return raw if is_ragged else raw.view(torch.int64)
