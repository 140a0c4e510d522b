"""Random layers, and random lives of requests, through FlashInfer. Every output is checked."""

import random

import pytest
import torch

from slotwise.kvcache import DecodeGraph
from tests.kvcache.flashinfer_harness import Layers, flashinfer_cache, load

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_scene(flashinfer, device, seed):
    pick = random.Random(seed)
    kv_heads, page_size = pick.choice([1, 2, 4, 8]), pick.choice([1, 3, 16, 16, 48, 256])
    cache = flashinfer_cache(
        device, pick.choice(["device", "device", "device", "device", "each"]),
        num_layers=1, num_kv_heads=kv_heads, page_size=page_size, num_pages=32768 // page_size,
        max_slots=16, layout=pick.choice(["NHD", "HND"]),
    )  # fmt: skip
    options = pick.choice([{}, {"window": pick.choice([1, 17, 128, 500])}])
    layers = Layers(cache, [options], tokens=80, heads=kv_heads * pick.choice([1, 2, 3, 7, 20]))
    drafts = pick.choice([1, 1, 2, 5])
    graph = DecodeGraph(cache, layers, tokens_per_row=drafts)

    def length():
        return max(1, pick.choice([1, 16, 128, 256, 640, 2048]) + pick.randint(-3, 2))

    load(cache, {100 + row: length() for row in range(pick.randint(1, 4))})
    for new in range(8):
        action = pick.choice(["load", "prefill", "fork", "cut", "release"])
        old = pick.choice(cache.request_ids)
        if action == "load":
            load(cache, {new: length()})
        elif action == "prefill":
            cache.acquire(new)
            counts = {each: pick.randint(1, 20) for each in (old, new)}
            layers.check(layers(cache.step(counts)), counts)
        elif action == "fork":
            cache.fork(old, new)
        elif action == "cut":
            cache.truncate(old, pick.randint(0, cache.slot(old).position))
        elif len(cache.request_ids) > 1:
            cache.release(old)

        rows = dict.fromkeys(cache.request_ids, drafts)
        if pick.random() < 0.5:
            layers.check(graph.replay(), rows)
        else:
            layers.check(layers(step := cache.decode_step(drafts)), rows)
            step.rollback(torch.randint(drafts + 1, (step.num_rows,), device=device))
