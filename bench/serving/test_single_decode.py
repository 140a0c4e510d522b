"""Greedy decode of one request by a Llama with 1.2 billion random bf16 weights: 64 steps after a
prompt of 256 tokens. Stock transformers judges the tokens.

A step must read every weight, so the card's rated memory bandwidth sets a limit. The engine is held
against that limit as it comes, and compiled.
"""

import itertools

import pytest
from triton.testing import get_dram_gbps

from bench.compare import OURS, compare
from bench.peers import PAGE_SIZE
from bench.rehearsal import sized
from bench.serving import workloads
from bench.serving.llama import random_llama
from tests.judge import are_greedy
from tests.serving.tiny import random_prompts

pytestmark = pytest.mark.filterwarnings("error:decoding eagerly")

PROMPT_LENGTH, STEPS = sized((256, 64), (14, 8))
LIMIT = "the bandwidth limit"


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_share_of_the_bandwidth_limit(flashinfer, device, report, compiled):
    model = random_llama(device)
    engine = workloads.one_batch_engine(model, 1, PROMPT_LENGTH, STEPS, PAGE_SIZE, compile=compiled)
    bandwidth = 1e9 * sized(get_dram_gbps, lambda: 1)()
    limit = bandwidth / sum(weight.nbytes for weight in model.parameters())
    seeds = itertools.count()

    def ours():
        prompts = random_prompts(PROMPT_LENGTH, seed=next(seeds))
        seconds, outputs = workloads.timed_decode(engine, prompts, STEPS)
        return {"tokens/s": STEPS / seconds}, (prompts, outputs)

    sides = {OURS: ours, LIMIT: lambda: ({"tokens/s": limit}, None)}
    measured = compare(sides, check=lambda each: are_greedy(model, *each[OURS]), runs=sized(7, 1))
    work = "Decode, batch 1, compiled" if compiled else "Decode, batch 1"
    report(measured.figure(work, "tokens/s", peer=LIMIT, at_least=0.65 if compiled else None))
