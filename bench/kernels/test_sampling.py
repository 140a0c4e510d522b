"""Choosing tokens from bf16 logits at temperature 0.8. Only we give log-probabilities too."""

from functools import partial

import pytest
import torch

from bench.compare import OURS
from bench.kernels.setting import KERNELS, sides
from slotwise.serving.engine.sampling import SamplingMode, sample_tokens
from tests.conftest import HAS_GPU
from tests.kernels.sampling.logits import made_up_logits

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.9
shapes = pytest.mark.shapes(*({"batch": n, "vocab_size": 151936} for n in (1, 32)))


def ours(logits, mode, top_k=0):
    ones = torch.ones(len(logits), device=logits.device)
    settings = TEMPERATURE * ones, TOP_P * ones, top_k * ones.long(), ones.cumsum(0).long()
    call = partial(sample_tokens, logits, mode, *settings, ones.int(), KERNELS)
    return lambda: call()[0]


@sides("argmax")
@shapes
def test_sampling_greedy(measure, device, shape, side):
    logits = made_up_logits(shape["batch"], shape["vocab_size"]).to(device)
    call = ours(logits, SamplingMode.GREEDY) if side == OURS else partial(logits.argmax, 1)
    measure(call, logits.double().argmax(1).equal, nbytes=logits.nbytes)


def kept_by_a_sort(logits, top_k):
    """Sorted probabilities, with zeros for what is dropped, and their tokens."""
    scores, tokens = (logits.float() / TEMPERATURE).sort(descending=True)
    if top_k:
        scores = scores.masked_fill(scores < scores[:, :top_k][:, -1:], -torch.inf)
    odds = scores.softmax(1)
    return odds.masked_fill(odds.cumsum(1) - odds >= TOP_P, 0), tokens


def by_a_sort(logits, top_k):
    odds, tokens = kept_by_a_sort(logits, top_k)
    return tokens.gather(1, (odds / torch.empty_like(odds).exponential_()).argmax(1, True))[:, 0]


def by_flashinfer(logits, top_k):
    from flashinfer import sampling

    scores, seeded = logits.float() / TEMPERATURE, {"seed": 0, "offset": 0}
    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(scores, top_k, TOP_P, **seeded)
    return sampling.top_p_sampling_from_probs(sampling.softmax(scores), TOP_P, **seeded)


# The emulator lacks instructions that FlashInfer's samplers use.
@sides("sort", on_gpu=["FlashInfer"] if HAS_GPU else [])
@pytest.mark.parametrize("kept", ["top-k+top-p", "top-p", "top-p+flat"])
@shapes
def test_sampling(measure, device, shape, side, kept):
    """Top-k is 50 and top-p 0.9, which keeps a few tokens, or thousands if the logits are flat."""
    logits = made_up_logits(shape["batch"], shape["vocab_size"], peaked="flat" not in kept)
    logits, top_k = logits.to(device), TOP_K if "top-k" in kept else 0
    if side == OURS:
        call = ours(logits, SamplingMode.FILTERED, top_k)
    else:
        call = partial(by_a_sort if side == "sort" else by_flashinfer, logits, top_k)
    odds, tokens = kept_by_a_sort(logits, top_k)
    cutoffs = logits.gather(1, tokens.gather(1, odds.count_nonzero(1)[:, None] - 1))

    def are_kept(drawn):
        return bool((logits.gather(1, drawn.long()[:, None]) >= cutoffs).all())

    measure(call, are_kept, nbytes=logits.nbytes, target=1)
