"""Throughput: SmolLM2-135M in fp32, 32 greedy requests of 8 to 96 prompt tokens and 8 to 48 new
ones; half start with the same further 128. Prefill counts, set-up and compiling do not, caches
start empty, and the tokens must be equal. `generate_batch` shares prefixes too.

KV memory is what each side allocates for 16 samples of 128 tokens from a 2,048-token prompt. The
default pool holds 64 requests of the model's context, here 4,096 tokens, if half the free memory
allows.

Perplexity is over four windows of 1,024 tokens, with e4m3 at scale 1.
"""

import math
import random
import statistics
from functools import partial

import pytest
import torch

from bench.compare import OURS, all_equal, compare
from bench.rehearsal import sized
from bench.serving import workloads
from bench.serving.workloads import prose, smollm2, throughput
from slotwise.serving import Engine
from slotwise.serving.hf.attention import StepAttention, run_paged
from slotwise.serving.hf.inspection import cache_argument, inspect_model
from slotwise.serving.hf.pool import new_pool
from tests.serving.tiny import random_prompts, tiny_model

PADDED, BATCHED = "padded `generate()`", "`generate_batch`"


@pytest.mark.hub
def test_mixed_requests(report):
    model, text, rng = smollm2(), prose(), random.Random(0)
    prompts = [
        text[: 128 * (i % 2)] + text[200 + 100 * i :][: rng.randint(8, 96)]
        for i in range(sized(32, 2))
    ]
    counts = [rng.randint(*sized((8, 48), (2, 3))) for _ in prompts]
    workloads.with_generate(model, prompts[:2], [2, 2])  # pages the weights in

    def engine(**settings):
        serve = partial(workloads.with_engine, Engine(model, **settings))
        return throughput(serve, prompts, counts)

    def padded():
        return throughput(partial(workloads.with_generate, model), prompts, counts)

    def batched():
        settings = {"block_size": 32, "num_blocks": 256, "max_batch_tokens": 512}
        with workloads.batch_manager(model, **settings) as manager:
            return throughput(partial(workloads.with_batch_manager, manager), prompts, counts)

    plain, compiled = "Engine, 32 mixed requests", "The same, with `compile=True`"
    sides = {
        plain: engine,
        compiled: partial(engine, compile=True),
        PADDED: padded,
        BATCHED: batched,
    }
    measured = compare(sides, check=all_equal, runs=sized(3, 1), warm_ups=0)
    for side, peer, target in (plain, PADDED, 1.5), (plain, BATCHED, 2), (compiled, BATCHED, 3):
        report(measured.figure(side, "tokens/s", side=side, peer=peer, at_least=target))


def test_memory_for_samples_of_one_prompt(report):
    """The ratio does not depend on the weights, so the model is tiny."""
    length, count, samples = sized((2048, 128, 16), (64, 16, 2))
    model, (prompt,) = tiny_model(max_position_embeddings=4096), random_prompts(length)
    model.set_attn_implementation("sdpa")

    def ours(**pool):
        engine = Engine(model, **pool)
        drawn = engine.generate([prompt] * samples, count, temperature=1)
        assert engine.stats.preemptions == 0  # or the pool was too small for the job
        layers = map(engine.cache.layer_pages, range(model.config.num_hidden_layers))
        return {"KiB": sum(k.nbytes + v.nbytes for k, v in layers) / 1024}, drawn

    def stock():
        options = {"do_sample": True, "num_return_sequences": samples, "max_new_tokens": count}
        out = model.generate(torch.tensor([prompt]), return_dict_in_generate=True, **options)
        layers = getattr(out, cache_argument(model)).layers
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
        return {"KiB": held / 1024}, out.sequences[:, length:].tolist()

    def all_drawn(results):
        whole = (
            {tuple(each) for each in drawn if len(each) == count} for drawn in results.values()
        )
        return all(len(different) == samples for different in whole)

    # Each sample has its own copy of the prompt's last page.
    needed = length // 16 + samples * (1 + count // 16)
    fitted, default = "KV memory, `num_pages` fitted to the job", "KV memory, default pool"
    peer = "transformers' dynamic cache"
    sides = {fitted: partial(ours, num_pages=needed), default: ours, peer: stock}
    measured = compare(sides, check=all_drawn, runs=1, warm_ups=0)
    report(measured.figure(fitted, "KiB", side=fitted, peer=peer, at_most=0.15))
    report(measured.figure(default, "KiB", side=default, peer=peer))


@pytest.mark.hub
@torch.no_grad()
def test_fp8_perplexity(report):
    model, width = smollm2(), sized(1024, 32)
    windows = torch.tensor(prose()[: 4 * width]).view(4, 1, width)

    def stock_loss(window):
        return model(window, labels=window, use_cache=False).loss.item()

    def paged_loss(kv_dtype, window):
        cache = new_pool(model, num_pages=width // 16, kv_dtype=kv_dtype)
        cache.acquire(0)
        info = inspect_model(model)
        attend = StepAttention(cache.step({0: width}), info.layers, info.expansions, cache.dtype)
        return run_paged(model.config, attend, partial(stock_loss, window))

    def perplexity(loss):
        value = math.exp(statistics.mean(map(loss, windows)))
        return {"perplexity": value}, value

    def only_fp8_differs(values):
        return values["fp32 KV"] == pytest.approx(values["stock"], rel=1e-4) != values[OURS]

    sides = {
        OURS: partial(perplexity, partial(paged_loss, torch.float8_e4m3fn)),
        "fp32 KV": partial(perplexity, partial(paged_loss, None)),
        "stock": partial(perplexity, stock_loss),
    }
    measured = compare(sides, check=only_fp8_differs, runs=1, warm_ups=0)
    report(measured.figure("SmolLM2 with FP8 KV", "perplexity", peer="fp32 KV"))
