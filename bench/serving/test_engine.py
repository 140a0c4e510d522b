"""The engine with SmolLM2-135M in fp32 on the CPU, on text from Python's language reference.

Throughput: 32 greedy requests, each with 8 to 96 prompt tokens of its own and 8 to 48 new ones;
every other one starts with the same 128 tokens. Prefill is included, caches start empty, and all
sides must give the same tokens. Padded `generate()` runs every row to the longest. `generate_batch`
runs through its manager, with set-up untimed, pages of 32 tokens and prefix sharing on.

Memory: the most pages in use while 16 samples of one prompt are drawn, against the tensors of
transformers' dynamic cache for the same call. It does not depend on the weights, so a tiny random
model is used.

FP8: perplexity over 4,096 tokens, in windows of 1,024, with keys and values in e4m3 at scale 1.
"""

import math
import random

import pytest
import torch

from bench.serving import workloads
from bench.serving.workloads import prose, smollm2, timed
from slotwise.serving import Engine
from slotwise.serving.attention import StepAttention, paged_attention
from slotwise.serving.probe import cache_argument, new_pool
from tests.serving.tiny import random_prompts, tiny_model


@pytest.mark.hub
def test_mixed_requests(report):
    model, text, rng = smollm2(), prose(), random.Random(0)
    prompts = [
        text[: 128 * (i % 2)] + text[200 + 100 * i :][: rng.randint(8, 96)] for i in range(32)
    ]
    counts = [rng.randint(8, 48) for _ in prompts]
    workloads.with_generate(model, prompts[:2], [2, 2])  # pages the weights in

    ours, tokens = timed(workloads.with_engine, Engine(model), prompts, counts)
    peers = {"padded generate()": timed(workloads.with_generate, model, prompts, counts)}
    with workloads.batch_manager(model, block_size=32, num_blocks=256, max_batch_tokens=512) as it:
        peers["generate_batch"] = timed(workloads.with_batch_manager, it, prompts, counts)
    for peer, (theirs, their_tokens) in peers.items():
        assert tokens == their_tokens
        report(
            "Engine on a CPU, 32 mixed requests",
            theirs / ours,
            "x",
            peer=peer,
            at_least=1.5,
            tokens_per_second=sum(counts) / ours,
            peer_tokens_per_second=sum(counts) / theirs,
        )


def test_memory_for_samples_of_one_prompt(report):
    model, (prompt,) = tiny_model(max_position_embeddings=4096), random_prompts(2048)
    model.set_attn_implementation("sdpa")
    engine, most_pages = Engine(model, num_pages=16 * 140), 0

    def note_pages(*_):  # after a step has taken its pages, and before any row retires
        nonlocal most_pages
        most_pages = max(most_pages, engine.cache.num_pages - engine.cache.free_pages)

    with model.register_forward_hook(note_pages):
        samples = engine.generate([prompt] * 16, 128, temperature=1)
    assert len({tuple(sample) for sample in samples}) == 16
    layers = range(model.config.num_hidden_layers)
    ours = most_pages * sum(p[0].nbytes for i in layers for p in engine.cache.layer_pages(i))

    options = {"do_sample": True, "num_return_sequences": 16, "return_dict_in_generate": True}
    out = model.generate(torch.tensor([prompt]), max_new_tokens=128, **options)
    stock = getattr(out, cache_argument(model))
    theirs = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    work = "KV memory, 16 samples of 128 tokens from a 2,048-token prompt"
    report(work, ours / theirs, "x", peer="transformers' dynamic cache", at_most=0.15)


@pytest.mark.hub
@torch.no_grad()
def test_fp8_perplexity(report):
    model, windows = smollm2(), torch.tensor(prose()[:4096]).view(4, 1, 1024)

    def perplexity(kv_dtype):
        cache, losses = new_pool(model, num_pages=64, kv_dtype=kv_dtype), []
        for window in windows:
            cache.acquire(0)
            with paged_attention(model.config, StepAttention(cache.step({0: 1024}), cache.dtype)):
                losses.append(model(window, labels=window, use_cache=False).loss.item())
            cache.release(0)
        return math.exp(sum(losses) / len(losses))

    exact, fp8 = perplexity(None), perplexity(torch.float8_e4m3fn)
    work = "SmolLM2's perplexity with FP8 KV"
    report(work, fp8 / exact, "x", peer="fp32 KV", perplexity=fp8, peer_perplexity=exact)
