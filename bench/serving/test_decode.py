"""Greedy decode of a Llama with 1.2 billion random bf16 weights: 64 steps after prompts of 256
tokens. Stock transformers judges every side's tokens.

The host-scheduled peers replay the same model in a graph, with no scheduler, no stop conditions and
one read of the tokens at the end. A step is one upload from reused pinned memory, then
`fast_decode_plan` for FA2, or nothing more for XQA. `generate()` and `generate_batch` have their
default settings, and their time for 8 tokens is taken from that for 72.
"""

import copy
import itertools
from contextlib import ExitStack
from functools import partial

import pytest

from bench.compare import OURS, compare, timed
from bench.peers import PAGE_SIZE, HostScheduler, has_xqa
from bench.rehearsal import sized
from bench.serving import workloads
from bench.serving.host_scheduled import HostScheduledDecoder
from bench.serving.llama import HEADS, random_llama
from tests.judge import are_greedy
from tests.serving.tiny import random_prompts

pytestmark = pytest.mark.filterwarnings("error:decoding eagerly")

BATCHES, PROMPT_LENGTH, STEPS, FEW = sized(([1, 32, 256], 256, 64, 8), ([2], 14, 8, 1))
FA2, XQA = "FA2 planned by the host", "XQA, with no plan"
GENERATE, BATCHED = "`generate()`", "`generate_batch`"
TARGETS = {FA2: 1.1, BATCHED: 1.5, XQA: None, GENERATE: 3}  # they run in this order


@pytest.fixture
def model(device):
    return random_llama(device)


def by_difference(serve, prompts):
    """For a peer whose prefill cannot be timed apart. The short run must share no prefix."""
    reversed_prompts = [prompt[::-1] for prompt in prompts]
    short, _ = timed(serve, reversed_prompts, [FEW] * len(prompts))
    long, outputs = timed(serve, prompts, [FEW + STEPS] * len(prompts))
    return long - short, outputs


def decoder(peer, model, batch, stack):
    """A function from prompts to the seconds that `STEPS` steps take, and the new tokens."""
    if peer == GENERATE:
        return partial(by_difference, partial(workloads.with_generate, model))
    if peer == BATCHED:
        blocks = 2 * batch * ((PROMPT_LENGTH + FEW + STEPS) // 256 + 1) + 8
        own_model = copy.deepcopy(model)  # the manager changes its attention
        manager = workloads.batch_manager(own_model, num_blocks=blocks, max_batch_tokens=2048)
        serve = partial(workloads.with_batch_manager, stack.enter_context(manager))
        return partial(by_difference, serve)
    if peer == XQA and not has_xqa():
        pytest.skip("XQA needs compute capability 9, 10 or 12")
    backend = "xqa" if peer == XQA else "fa2"
    scheduler = HostScheduler(backend, batch, PROMPT_LENGTH, STEPS, HEADS, model.device)
    return HostScheduledDecoder(scheduler, model, STEPS).timed_decode


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("peer", TARGETS)
def test_decode_rate(flashinfer, model, report, peer, batch):
    def side(decode, seeds):
        prompts = random_prompts(*[PROMPT_LENGTH] * batch, seed=next(seeds))
        seconds, outputs = decode(prompts)
        return {"tokens/s": batch * STEPS / seconds}, (prompts, outputs)

    def check(results):
        return all(
            min(map(len, outputs)) > STEPS and are_greedy(model, prompts, outputs)
            for prompts, outputs in results.values()
        )

    engine = workloads.one_batch_engine(model, batch, PROMPT_LENGTH, STEPS, page_size=PAGE_SIZE)
    ours = partial(workloads.timed_decode, engine, steps=STEPS)
    ours(random_prompts(*[PROMPT_LENGTH] * batch))  # captures, before a peer has threads running
    with ExitStack() as stack:
        decoders = {OURS: ours, peer: decoder(peer, model, batch, stack)}
        sides = {name: partial(side, each, itertools.count(1)) for name, each in decoders.items()}
        measured = compare(sides, check=check, runs=sized(7 if peer in (FA2, XQA) else 3, 1))
    work = f"Decode, batch {batch}"
    report(measured.figure(work, "tokens/s", peer=peer, at_least=TARGETS[peer]))
