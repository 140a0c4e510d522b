"""Granite's routing for eight prompts of 32 decode steps, replayed at batch 1 through the real
expert cache, with reads that always land in time. It uses 8 of 32 experts a layer. A guess is the
top of a later layer's router, applied to this layer's input. A miss is a use no read foresaw.
"""

import numpy as np
import pytest
import torch

from bench.compare import OURS, compare
from bench.moe import workload
from bench.rehearsal import sized
from slotwise.rdma import ExpertCache
from slotwise.rdma.expert_cache.cache import EvictionPolicy
from slotwise.serving import load_model
from slotwise.serving.moe.cached_experts import guess_width
from tests.rdma.scripted_client import ScriptedClient

PROMPTS, STEPS = sized((8, 32), (2, 8))
LAYERS, EXPERTS, TOP_K = sized((24, 32, 8), (3, 32, 2))
WIDTH = guess_width(TOP_K, EXPERTS)
pytestmark = [pytest.mark.hub, pytest.mark.sweep]


class Lru(EvictionPolicy):
    def visit(self, layer, experts):
        self._use_counts[layer, list(experts)] = self._use_counts.max() + 1

    def scores(self):
        return self._use_counts


class Frequency(EvictionPolicy):
    def scores(self):
        return self._use_counts


DEFAULT = "frequency over distance"
POLICIES = {"LRU": Lru, "frequency": Frequency, DEFAULT: EvictionPolicy}


@pytest.fixture(scope="module")
def trace():
    """`[tokens, layers, ...]`: the chosen experts, and their rankings 0 to 2 layers early."""
    with workload.granite() as (name, _):
        model = load_model(name, dtype=torch.bfloat16)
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
        ahead: torch.einsum("tlh,leh->tle", states[:, : LAYERS - ahead].float(), routers[ahead:])
        .argsort(descending=True)
        .numpy()
        for ahead in (0, 1, 2)
    }
    return chosen.numpy(), rankings


def replay(trace, percent, policy, width):
    """Its result is how many uses found their own expert in their slot."""
    chosen, rankings = trace
    client = ScriptedClient(LAYERS, EXPERTS)
    cache = ExpertCache(client, LAYERS * EXPERTS * percent // 100)
    cache._eviction = policy(LAYERS, EXPERTS)
    found = []

    def compute(wave):
        found.extend(cache.records[slot].tolist() == [layer, e] for e, slot in wave.items())

    for token, layer in np.ndindex(chosen.shape[:2]):
        best = rankings[1][token, layer, :width].tolist() if layer + 1 < LAYERS else []
        uses = dict.fromkeys(chosen[token, layer].tolist(), 1)
        cache.visit(layer, uses, compute, [(layer + 1, expert) for expert in best])
        client.land_all()
    uses, reads, misses = cache.counters()
    return {"reads a use": reads / uses, "% missed": 100 * misses / uses}, sum(found)


@pytest.mark.parametrize(
    ("percent", "name", "width"),
    [
        (25, "LRU", 0),
        *((percent, name, WIDTH) for percent in (12, 25, 50) for name in POLICIES),
        *((25, DEFAULT, width) for width in (0, WIDTH - 1, WIDTH + 1)),
    ],
)
def test_replay(trace, report, percent, name, width):
    sides = {OURS: lambda: replay(trace, percent, POLICIES[name], width)}
    measured = compare(sides, check=lambda found: found[OURS] == trace[0].size, runs=1, warm_ups=0)
    for unit in ("reads a use", "% missed"):
        report(measured.figure(f"{percent}% cache, {name}, {width} guesses", unit))


@pytest.mark.parametrize("ahead", [1, 2])
def test_layers_ahead(trace, report, ahead):
    chosen, rankings = trace

    def foreseen(ahead):
        among = chosen[:, ahead:, :, None] == rankings[ahead][:, :, None, :WIDTH]
        return 100 * among.any(-1).mean()

    # On a layer's own input, the ranking must be its router's, but for bf16's ties.
    sides = {OURS: lambda: ({"%": foreseen(ahead)}, foreseen(0))}
    measured = compare(sides, check=lambda own: own[OURS] >= 97, runs=1, warm_ups=0)
    report(measured.figure(f"Experts among {WIDTH} guesses made {ahead} layer(s) ahead", "%"))
