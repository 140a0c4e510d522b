"""Granite's decode tokens/s on the CPU by cache size, at batch 32, 8 and 1, in bf16.

`slotwise serve-experts` runs on the same cores, over loopback TCP. Each row of a batch has its own
short prompt. The batches run from the largest down on one cache, so a large cache is warm, and
get 5, 8 and 32 timed steps. The resident model runs the same batches in the same process.
"""

import pytest
import torch

from bench.moe import workload
from bench.moe.workload import GRANITE
from slotwise.serving import load_model

STEPS = {32: 5, 8: 8, 1: 32}
PERCENTS = (5, 25, 50, 75, 100)


def run_batches(**options):
    model = load_model(GRANITE, dtype=torch.bfloat16, **options)
    prompts = workload.short_prompts(max(STEPS))
    runs = {batch: workload.decode(model, prompts[:batch], n) for batch, n in STEPS.items()}
    if options:
        model.streamed_experts.close()
    return runs


@pytest.mark.hub
def test_speed_by_cache_size(report):
    resident = run_batches()
    with workload.granite_server() as address:
        link = {"experts": address, "transport": "tcp"}
        streamed = {size: run_batches(expert_cache=f"{size}%", **link) for size in PERCENTS}
    for batch in sorted(STEPS):
        for percent, runs in streamed.items():
            run = runs[batch]
            assert run.outputs == streamed[100][batch].outputs
            report(
                f"Granite decode tokens/s, batch {batch}, {percent}% cache",
                resident[batch].seconds / run.seconds,
                "x",
                peer="the resident model",
                batch=batch,
                percent=percent,
                ours=run.tokens / run.seconds,
                theirs=run.tokens / resident[batch].seconds,
                reads_per_token=run.reads / run.tokens,
            )
