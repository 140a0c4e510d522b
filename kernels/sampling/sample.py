"""Sample a token and its log-probability for each row, in one pass over the logits.

    token = argmax(logit / temperature + gumbel_noise(seed, position, token id))

Unlike inverting a CDF, this Gumbel-max trick is not upset by rounding in the other logits, and each
block of a row can find its winner alone. The noise is a hash and has no generator state, so neither
the batch, a preemption nor a draft changes a request's tokens. Released seeds keep their tokens, so
the hash must never change.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch, power_of_two

NOT_FINITE = -2  # A row whose logits cannot be sampled gets this for a token.
COLDEST = tl.constexpr(1e-30)
INF = tl.constexpr(float("inf"))
_BLOCK = 2048
# A block reports its largest logit, its sum of exp(logit - that), its winner's logit and noise.
_FIELDS = tl.constexpr(4)


class Draw(NamedTuple):
    """Each tensor has an entry for each row. Temperature 0 makes a row greedy."""

    temperature: torch.Tensor
    seeds: torch.Tensor
    positions: torch.Tensor
    cutoffs: torch.Tensor | None = None  # Top-k and top-p: lower logits are never sampled.


@triton.jit
def _gumbel_noise(seed, position, tokens):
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


@triton.jit
def load_logits(logits, tokens, VOCABULARY: tl.constexpr):
    """NaN is loaded as infinity, so that the maximum reveals both."""
    x = tl.load(logits + tokens, tokens < VOCABULARY, other=-INF).to(tl.float32)
    return tl.where(x == x, x, INF)


@triton.jit
def _finite_or_zero(x):
    return tl.where((x > -INF) & (x < INF), x, 0.0)


@triton.jit
def _at(values, index):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def _scan_logits(
    logits, temperatures, seeds, positions, cutoffs, reports, winners, row_stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    x = load_logits(logits + row * row_stride, tokens, VOCABULARY)
    top, winner = tl.max(x, 0, return_indices=True)
    below_top = x - _finite_or_zero(top)
    logit, noise = top, tl.zeros((), tl.float32)
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        cutoff = -INF if cutoffs is None else tl.load(cutoffs + row)
        # Noise is most of the work, and after a cutoff few blocks have a token left to draw.
        if (temperature > 0) & (top < cutoff):
            logit = -INF
        elif temperature > 0:
            if cutoffs is not None:
                x = tl.where(x >= cutoff, x, -INF)
            noises = _gumbel_noise(tl.load(seeds + row), tl.load(positions + row), tokens)
            scores = below_top / tl.maximum(temperature, COLDEST) + noises
            winner = tl.argmax(tl.where(x > -INF, scores, -INF), 0)
            logit, noise = _at(x, winner), _at(noises, winner)
    entry = row * tl.num_programs(1) + block
    tl.store(winners + entry, block * BLOCK + winner)
    tl.store(reports + entry * _FIELDS, top)
    tl.store(reports + entry * _FIELDS + 1, tl.sum(tl.exp(below_top)))
    tl.store(reports + entry * _FIELDS + 2, logit)
    tl.store(reports + entry * _FIELDS + 3, noise)


@triton.jit(do_not_specialize_on_alignment=["temperatures"])
def _pick_token(
    reports, winners, temperatures, tokens, logprobs,
    BLOCKS: tl.constexpr, LANES: tl.constexpr, NO_TOKEN: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    report, exists = reports + (row * BLOCKS + block) * _FIELDS, block < BLOCKS
    tops, logits = tl.load(report, exists, other=-INF), tl.load(report + 2, exists, other=-INF)
    top = tl.max(tops)
    shift = _finite_or_zero(top)
    total = tl.sum(tl.load(report + 1, exists, other=0.0) * tl.exp(tops - shift))
    scores = logits
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        if temperature > 0:
            noises = tl.load(report + 3, exists, other=0.0)
            scores = (logits - shift) / tl.maximum(temperature, COLDEST) + noises
            scores = tl.where(logits > -INF, scores, -INF)
    best = tl.argmax(scores, 0)
    is_finite = (top > -INF) & (top < INF)
    token = tl.load(winners + row * BLOCKS + best, is_finite, other=NO_TOKEN)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, _at(logits, best) - shift - tl.log(total))


@Launcher
def draw_tokens(logits: torch.Tensor, draw: Draw | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Greedy with no `draw`. A row with a NaN, an overflow or no possible token gets NOT_FINITE.

    A row's logits are contiguous. Log-probabilities are of the logits as they are, in fp32.
    """
    rows, vocabulary = logits.shape
    block = min(_BLOCK, power_of_two(vocabulary))
    blocks = ceil_div(vocabulary, block)
    reports = logits.new_empty(rows, blocks, _FIELDS.value, dtype=torch.float32)
    winners = logits.new_empty(rows, blocks, dtype=torch.int32)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), reports.new_empty(rows)
    settings = draw or (None,) * len(Draw._fields)
    launch(
        _scan_logits, (rows, blocks), logits, *settings, reports, winners, logits.stride(0),
        VOCABULARY=vocabulary, BLOCK=block, num_warps=max(1, block // 256),
    )  # fmt: skip
    launch(
        _pick_token, (rows,), reports, winners, settings[0], tokens, logprobs,
        BLOCKS=blocks, LANES=power_of_two(blocks), NO_TOKEN=NOT_FINITE, num_warps=1,
    )  # fmt: skip
    return tokens, logprobs


@draw_tokens.twin
def draw_tokens_torch(logits: torch.Tensor, draw: Draw | None) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float()
    top, tokens = logits.max(-1, keepdim=True)  # torch takes NaN for the largest.
    if draw:
        temperature = draw.temperature[:, None]
        scores = (logits - top) / temperature.clamp(min=COLDEST.value)
        scores += _gumbel_noise_torch(draw.seeds, draw.positions, logits.shape[1])
        is_out = logits == -torch.inf
        if draw.cutoffs is not None:
            is_out |= logits < draw.cutoffs[:, None]
        drawn = scores.masked_fill_(is_out, -torch.inf).argmax(-1, keepdim=True)
        tokens = torch.where(temperature > 0, drawn, tokens)
    logprobs = logits.log_softmax(-1).gather(-1, tokens)
    return torch.where(top.isfinite(), tokens, NOT_FINITE)[:, 0], logprobs[:, 0]


def _gumbel_noise_torch(
    seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int
) -> torch.Tensor:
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
