"""Greedy decode tokens/s of a Llama with 1.2 billion random bf16 weights, on a GPU.

Every prompt has 256 random tokens. After a warm-up, each side is timed for 72 new tokens and for
8, best of two, and the difference gives the rate: prefill and set-up cancel out.

The host-scheduled peer replays the engine's own graph, less our bookkeeping kernels. Before each
replay it builds the CSR arrays in NumPy, uploads them and calls FlashInfer's `plan()`. Like us, it
queues eight steps before it reads tokens. `generate()` and `generate_batch` have their default
attention and compile settings; the latter runs through its manager, with set-up untimed.
"""

import functools
import itertools
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench.serving import workloads
from bench.serving.host_scheduling import host_scheduled_engine
from slotwise.serving import Engine
from tests.conftest import HAS_GPU
from tests.kvcache.flashinfer_stand_in import StandIn
from tests.kvcache.replay import record_graphs
from tests.serving.tiny import random_prompts, tiny_model

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
OURS, HOST = "slotwise", "the same graph, scheduled by the host"
TARGETS = {HOST: 1.1, "generate()": 3, "generate_batch": 1.5}


@contextmanager
def serving(side, model, batch, prompt_length, new_tokens):
    """A function from prompts and their numbers of new tokens to those tokens."""
    length = prompt_length + new_tokens
    settings = {
        "max_batch": batch,
        "max_seq_len": length,
        "num_pages": batch * (length // 16 + 1),
        "prefill_tokens": batch * prompt_length,
        "share_prefixes": False,
        "kernels": "triton",
        "burst": 8,
    }
    if side == OURS:
        yield functools.partial(workloads.with_engine, Engine(model, **settings))
    elif side == HOST:
        with pytest.MonkeyPatch.context() as patch:
            engine = host_scheduled_engine(model, patch, **settings)
            yield functools.partial(workloads.with_engine, engine)
            assert "flashinfer-each" in engine.cache.attention_backends
    elif side == "generate()":
        yield functools.partial(workloads.with_generate, model)
    else:
        blocks = 2 * batch * (length // 256 + 1) + 8
        with workloads.batch_manager(model, num_blocks=blocks, max_batch_tokens=2048) as manager:
            yield functools.partial(workloads.with_batch_manager, manager)


def decode_rate(side, model, batch, prompt_length, few, many, repeats):
    """Tokens/s, and the tokens of the last long run."""
    seeds = itertools.count()  # new prompts each time, so that no side reuses a prefix

    def run(count):
        prompts = random_prompts(*[prompt_length] * batch, seed=next(seeds))
        seconds, outputs = workloads.timed(serve, prompts, [count] * batch)
        assert [len(output) for output in outputs] == [count] * batch
        return seconds, outputs

    with serving(side, model, batch, prompt_length, many) as serve:
        run(many)
        short, long = ([run(count) for _ in range(repeats)] for count in (few, many))
    return batch * (many - few) / (min(long)[0] - min(short)[0]), long[-1][1]


@pytest.fixture(scope="module")
def rate():
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    model.eval()
    return functools.cache(lambda side, batch: decode_rate(side, model, batch, 256, 8, 72, 2)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32, 256])
@pytest.mark.parametrize("peer", TARGETS)
def test_decode_rate(peer, batch, rate, report):
    work, ours = f"Decode, 1B Llama, batch {batch}", rate(OURS, batch)
    report(work, ours, "tokens/s")
    theirs = rate(peer, batch)
    report(work, ours / theirs, "x", peer=peer, at_least=TARGETS[peer], peer_rate=theirs)


@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
@pytest.mark.parametrize("side", [OURS, HOST, "generate_batch"])
def test_rehearsal_on_a_cpu_gives_the_stock_tokens(side, monkeypatch):
    """Graphs are recorded and FlashInfer's kernels are stood in for, so no figure is kept."""
    model = tiny_model(head_dim=64).half()
    model.set_attn_implementation("sdpa")
    sizes = {"batch": 2, "prompt_length": 14, "few": 2, "many": 5, "repeats": 1}
    _, expected = decode_rate("generate()", model, **sizes)
    record_graphs(monkeypatch)
    with StandIn().installed(monkeypatch):
        assert decode_rate(side, model, **sizes)[1] == expected
