"""Eviction and prefetch compared on Granite's own routing, with no network and no timing.

Eight prompts get 32 decode steps each. Their routing is replayed through the real expert cache,
one prompt after another at batch 1, with reads that always land in time. A guess is the top of a
later layer's router, applied to this layer's input. Granite uses 8 of 32 experts in each layer.
"""

import numpy as np
import pytest
import torch

from bench.moe import workload
from bench.moe.workload import GRANITE
from slotwise.rdma.arena import HostArena
from slotwise.rdma.eviction import Eviction
from slotwise.rdma.expert_cache import ExpertCache
from slotwise.serving import load_model
from slotwise.serving.experts import guess_width
from tests.rdma.scripted_client import ScriptedClient

PROMPTS, STEPS = 8, 32
LAYERS, EXPERTS, TOP_K = 24, 32, 8
WIDTH = guess_width(TOP_K, EXPERTS)
pytestmark = pytest.mark.hub


class Lru(Eviction):
    def visit(self, layer, experts):
        self._heat[layer, list(experts)] = self._heat.max() + 1

    def worth(self):
        return self._heat


class Frequency(Eviction):
    def worth(self):
        return self._heat


OURS = "frequency over distance"
POLICIES = {"LRU": Lru, "frequency": Frequency, OURS: Eviction}


@pytest.fixture(scope="module")
def trace():
    """`[tokens, layers, ...]`: the chosen experts, and their rankings 1 and 2 layers early."""
    model = load_model(GRANITE, dtype=torch.bfloat16)
    blocks, calls = [layer.block_sparse_moe for layer in model.model.layers], []
    for block in blocks:
        block.experts.register_forward_pre_hook(lambda _, routed: calls.append(routed[:2]))
    workload.decode(model, workload.short_prompts(PROMPTS), STEPS)
    states, chosen = (
        torch.stack(each).unflatten(0, (STEPS, LAYERS)).permute(2, 0, 1, 3).flatten(0, 1)
        for each in zip(*calls[-STEPS * LAYERS :], strict=True)
    )
    routers = torch.stack([block.router.weight.detach() for block in blocks]).float()
    rankings = {
        ahead: torch.einsum("tlh,leh->tle", states[:, :-ahead].float(), routers[ahead:])
        .argsort(descending=True)
        .numpy()
        for ahead in (1, 2)
    }
    return chosen.numpy(), rankings


def replay(trace, percent, policy, width):
    chosen, rankings = trace
    client = ScriptedClient(LAYERS, EXPERTS)
    arena = HostArena(client, LAYERS * EXPERTS * percent // 100)
    cache = ExpertCache(client, arena, policy(LAYERS, EXPERTS))
    for token, layer in np.ndindex(chosen.shape[:2]):
        best = rankings[1][token, layer, :width].tolist() if layer + 1 < LAYERS else []
        uses = dict.fromkeys(chosen[token, layer].tolist(), 1)
        cache.visit(layer, uses, lambda *_: None, [(layer + 1, expert) for expert in best])
        client.land_all()
    return cache.counters()


@pytest.mark.parametrize(
    ("percent", "name", "width"),
    [
        (25, "LRU", 0),
        *((percent, name, WIDTH) for percent in (12, 25, 50) for name in POLICIES),
        *((25, OURS, width) for width in (0, WIDTH - 1, WIDTH + 1)),
    ],
)
def test_replay(trace, report, percent, name, width):
    uses, reads, misses = replay(trace, percent, POLICIES[name], width)
    label = f"{percent}% cache, {name}, {width} guesses"
    report(f"{label}: records read", reads / uses, "a use")
    report(f"{label}: demand misses", 100 * misses / uses, "% of uses")


@pytest.mark.parametrize("ahead", [1, 2])
def test_layers_ahead(trace, report, ahead):
    chosen, rankings = trace
    foreseen = (chosen[:, ahead:, :, None] == rankings[ahead][:, :, None, :WIDTH]).any(-1).mean()
    report(f"Experts among {WIDTH} guesses made {ahead} layer(s) ahead", 100 * foreseen, "%")
