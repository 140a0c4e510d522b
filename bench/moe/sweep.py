"""Decode tokens/s by cache size and batch, beside the resident model."""

import itertools
from functools import partial

import torch

from bench.compare import compare
from bench.moe import workload
from slotwise.serving import load_model
from tests.judge import are_greedy

RESIDENT = "the resident model"


def by_cache_size(name, store, device, percents, steps, prompts, **rounds):
    """Figures for the batches in `steps`. `prompts(batch, turn)` gives each round new prompts."""
    load = partial(load_model, name, dtype=torch.bfloat16, device=device)

    def side(model, batch, turns):
        asked = prompts(batch, next(turns))
        run = workload.decode(model, asked, steps[batch])
        return {"tokens/s": run.tokens / run.seconds}, (asked, run.outputs)

    def check(results):
        first, *others = (results[size] for size in streamed)
        return all(other == first for other in others) and are_greedy(resident, *first)

    resident = load()
    with workload.served(store) as link:
        streamed = {f"{size}% cache": load(expert_cache=f"{size}%", **link) for size in percents}
        models = streamed | {RESIDENT: resident}
        for batch in steps:
            sides = {key: partial(side, models[key], batch, itertools.count()) for key in models}
            measured = compare(sides, check=check, **rounds)
            for size in streamed:
                work = f"Batch {batch}, {size}"
                yield measured.figure(work, "tokens/s", side=size, peer=RESIDENT)
        for model in streamed.values():
            model.streamed_experts.close()
