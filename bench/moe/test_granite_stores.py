"""Granite 3.1 1B-A400M in bf16 at batch 1, from stores that `pack --quantize` made, against its
bf16 store. Each cache has 25% of the bf16 store's bytes, and starts empty. The server is on the
same cores, over loopback TCP, and one core is left to the link. A run is the 24 decode steps after
one of three chat prompts. Tokens must be those of the same store in float32, but for near ties.
"""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

from bench.compare import compare
from bench.moe import workload
from bench.rehearsal import sized
from slotwise.serving import load_model
from tests.judge import is_greedy

BF16 = "the bf16 store"
MOST_BYTES_READ = {"fp8": None, "int4": 0.1}


@pytest.fixture
def spare_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 1))
    yield
    torch.set_num_threads(threads)


def side(model, prompts):
    asked = iter(prompts)

    def run():
        prompt = next(asked)
        done = workload.decode(model, [prompt], sized(24, 2))
        read = done.reads * model.streamed_experts.record_bytes / 2**20
        measures = {"tokens/s": done.tokens / done.seconds, "MiB a token": read / done.tokens}
        return measures, (prompt, done.outputs[0])

    return run


@pytest.mark.hub
def test_quantised_stores(report, spare_core):
    prompts = workload.chat_prompts()
    with ExitStack() as stack:

        def loader(quantize):
            name, store = stack.enter_context(workload.granite(quantize))
            return partial(load_model, name, **stack.enter_context(workload.served(store)))

        plain = loader(None)(dtype=torch.bfloat16, expert_cache="25%")
        size = plain.streamed_experts.slots * plain.streamed_experts.record_bytes
        sides, judges = {BF16: side(plain, prompts)}, {}
        for scheme in MOST_BYTES_READ:
            load = partial(loader(scheme), expert_cache=size)
            sides[scheme] = side(load(dtype=torch.bfloat16), prompts)
            judges[scheme] = load(dtype=torch.float32)
        measured = compare(
            sides,
            check=lambda answers: all(is_greedy(judges[key], *answers[key]) for key in judges),
            runs=len(prompts),
            warm_ups=0,
        )
    for scheme, target in MOST_BYTES_READ.items():
        figure = partial(measured.figure, side=scheme, peer=BF16)
        report(figure(f"Bytes read, {scheme}", "MiB a token", at_most=target))
        report(figure(f"Decode, {scheme}", "tokens/s"))
