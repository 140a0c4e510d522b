"""Greedy decode with 3 drafts: 128 tokens after prompts of 256, from a 1B Llama in bf16.

Random weights copy nothing, so the embeddings and the head are set to make the model count. A
prompt counts too, with one token in 16 wrong, and the answer goes over the same numbers. So most
drafts are right, and rows advance unevenly. Stock transformers judges both sides' tokens.

The peer replays the same model, and our kernels that draft and accept, in a graph. After each step
it reads the lengths back, uploads the next step's arrays at once and calls `fast_decode_plan`. It
has no scheduler, no stop tokens and no sampler, and reads its tokens once, at the end.
"""

import random
from functools import partial

import pytest
import torch

from bench.compare import OURS, compare
from bench.peers import PAGE_SIZE
from bench.rehearsal import sized
from bench.serving import workloads
from bench.serving.host_speculating import HostSpeculatingDecoder
from bench.serving.llama import random_llama
from tests.judge import are_greedy

pytestmark = pytest.mark.filterwarnings("error:decoding eagerly")

BATCHES, PROMPT_LENGTH, STEPS = sized(([1, 32, 256], 256, 128), ([2], 14, 8))
DRAFTS = 3
PEER = "lengths read back and `fast_decode_plan`"


@torch.no_grad()
def counting_llama(device):
    model = random_llama(device, tie_word_embeddings=False)
    embeddings = model.get_input_embeddings().weight
    model.lm_head.weight.copy_(embeddings.roll(1, 0))
    embeddings.mul_(1000)  # so that they outweigh what the layers add
    return model


def terse_llama(device):
    """With four words drafts are right by chance, and a wrong key would change the tokens."""
    return random_llama(device, vocab_size=4)


@pytest.fixture
def model(device):
    return sized(counting_llama, terse_llama)(device)


def counting_prompt(rng, vocabulary):
    first = rng.randrange(vocabulary)
    numbers = (first + i + 1000 * (rng.random() < 1 / 16) for i in range(PROMPT_LENGTH - 1))
    return [number % vocabulary for number in (*numbers, first)]


@pytest.mark.parametrize("batch", BATCHES)
def test_speculative_decode_rate(flashinfer, model, report, batch):
    # The same in every round, so that the warm-up captures each graph that the others replay.
    rng = random.Random(0)
    prompts = [counting_prompt(rng, model.config.vocab_size) for _ in range(batch)]

    def side(decode):
        seconds, outputs = decode(prompts)
        return {"tokens/s": batch * STEPS / seconds}, outputs

    def check(results):
        return engine.stats.accepted_draft_tokens and all(
            min(map(len, outputs)) > STEPS and are_greedy(model, prompts, outputs)
            for outputs in results.values()
        )

    sizes = batch, PROMPT_LENGTH, STEPS + DRAFTS
    engine = workloads.one_batch_engine(model, *sizes, PAGE_SIZE, draft_tokens=DRAFTS)
    peer = HostSpeculatingDecoder(model, batch, PROMPT_LENGTH, STEPS, DRAFTS)
    decoders = {OURS: partial(workloads.timed_decode, engine, steps=STEPS), PEER: peer.timed_decode}
    sides = {name: partial(side, each) for name, each in decoders.items()}
    measured = compare(sides, check=check, runs=sized(7, 1))
    work = f"Decode with {DRAFTS} drafts, batch {batch}"
    report(measured.figure(work, "tokens/s", peer=PEER, at_least=1.2))
