"""Decode tokens/s of a Granite-shaped MoE with random bf16 weights, on a GPU.

The model has 8 layers, each using 8 of 32 experts of 3 MiB. Its store is served over loopback TCP
from another process, so the link, not the copy to the GPU, is the limit. Every side runs eagerly,
and times 32 steps after a warm-up. Random routers are harder to guess than trained ones.
"""

import pytest
import torch

from bench.moe import workload
from slotwise.serving import load_model
from tests.rdma.hosts import ServerProcess
from tests.serving.tiny import random_prompts
from tests.serving.tiny_moe import save_moe

GRANITE_SHAPED = {
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "initializer_range": 0.02,
}
BATCHES = (1, 32)


def compare(saved, device, steps, report):
    def run_batches(**options):
        model = load_model(saved.folder, device=device, **options)
        workload.decode(model, random_prompts(*[16] * max(BATCHES), seed=1), steps=2)
        runs = [workload.decode(model, random_prompts(*[16] * n), steps) for n in BATCHES]
        if options:
            model.streamed_experts.close()
        return runs

    resident = run_batches()
    with ServerProcess("serve-experts", saved.store) as server:
        link = {"experts": server.address, "transport": "tcp"}
        streamed = {size: run_batches(expert_cache=size, **link) for size in ("25%", "100%")}
    for size, runs in streamed.items():
        for batch, run, whole, peer in zip(BATCHES, runs, streamed["100%"], resident, strict=True):
            assert run.outputs == whole.outputs
            report(
                f"Random MoE decode tokens/s, batch {batch}, {size} cache",
                peer.seconds / run.seconds,
                "x",
                peer="the resident model",
                ours=run.tokens / run.seconds,
                theirs=peer.tokens / peer.seconds,
                reads_per_token=run.reads / run.tokens,
            )


@pytest.mark.gpu
def test_streamed_decode(tmp_path, report):
    saved = save_moe(tmp_path, "granitemoe", dtype=torch.bfloat16, **GRANITE_SHAPED)
    compare(saved, "cuda", 32, report)


def test_rehearsal(tmp_path):
    """The same code on a tiny model and the CPU. It records nothing."""
    ratios = []
    compare(save_moe(tmp_path, "granitemoe"), "cpu", 2, lambda _, x, *a, **k: ratios.append(x))
    assert len(ratios) == 4
