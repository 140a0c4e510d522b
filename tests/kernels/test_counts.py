"""Budgets for what the tuned kernels execute, counted on the emulator. `make counts` prints them.

An instruction is one of PTX, and counts once for each warp. The longest warp and the waits for
memory that follow one another are summed over an operation's launches.
"""

import re
import subprocess
import tempfile
from unittest import mock

import pytest
import torch
import triton

from ptx_emulator import counted, emulated_gpu
from slotwise.kernels.moe import fused_moe
from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.unpack import Matrices
from slotwise.kernels.paging.append import FP8, append
from slotwise.kernels.sampling.cutoff import find_cutoffs, find_cutoffs_torch
from slotwise.kernels.sampling.draft import draft
from slotwise.kernels.sampling.sample import Draw, draw_tokens, draw_tokens_torch
from tests.kernels.moe.quantised import random_matrices
from tests.kernels.sampling.logits import made_up_logits

pytestmark = pytest.mark.emulator

VOCABULARY = 151936
EXPERTS, TOP_K, HIDDEN, INTER = 128, 8, 2048, 768  # as in Qwen3-30B-A3B
# For each weight at batch 1: PTX instructions, and SASS in the main loop. sm_80 has no
# multiplication of bf16 pairs, and makes one out of a fused multiply-add and moves.
MOE_AT_BATCH_1 = {
    90: {
        "dense": (2.0, None),
        "fp8": (4.8, 3.6),
        "int4": (4.0, 3.3),
        "nvfp4": (5.0, 4.4),
        "mxfp4": (4.8, 4.2),
    },
    80: {
        "dense": (2.0, None),
        "fp8": (6.8, 4.7),
        "int4": (6.8, 4.7),
        "nvfp4": (7.5, 5.5),
        "mxfp4": (7.3, 5.1),
    },
}
MOE_AT_BATCH_32 = {"dense": 2.4, "fp8": 6.0, "int4": 5.0, "nvfp4": 6.0, "mxfp4": 5.7}


def total(launches, count):
    return sum(getattr(launch, count) for launch in launches)


def random_experts(scheme, count):
    """Each expert has memory of its own, with the same values."""

    def matrices(*shape):
        one = random_matrices(scheme, 1, *shape, torch.bfloat16)
        return Matrices(*(torch.cat([p] * count) if torch.is_tensor(p) else p for p in one))

    torch.manual_seed(0)
    return fused_moe.Experts(
        matrices(INTER, HIDDEN), matrices(INTER, HIDDEN), matrices(HIDDEN, INTER)
    )


def count_layer(experts, tokens):
    """All the launches of a layer, and their instructions in each lane for each weight."""
    count = len(experts.up.weight)
    states = torch.randn(tokens, HIDDEN).bfloat16()
    chosen = torch.stack([torch.randperm(count)[:TOP_K] for _ in range(tokens)])

    layer = chosen, torch.ones(chosen.shape), experts, count, Activation()
    with counted() as launches:
        found = fused_moe.fused_moe(states, *layer)
    expected = fused_moe.fused_moe_torch(states.float(), *layer)
    assert (found - expected).norm() < 0.01 * expected.norm()
    weights = len(chosen.unique()) * 3 * HIDDEN * INTER
    return launches, 32 * total(launches, "instructions") / weights


def longest_loop(cubin):
    """Its number of SASS instructions."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        lines = subprocess.check_output(command, text=True).splitlines()
    count, labels, loops = 0, {}, []
    for line in lines:
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = count
        count += bool(re.search(r"/\*[0-9a-f]{4,}\*/", line))
        if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
            loops.append(count - labels[branch[1]])
    return max(loops)


@pytest.mark.parametrize("capability", MOE_AT_BATCH_1)
@pytest.mark.parametrize("scheme", MOE_AT_BATCH_32)
def test_moe_at_batch_1(budget, scheme, capability):
    experts, compiled, run = random_experts(scheme, TOP_K), [], triton.JITFunction.run
    ptx, sass = MOE_AT_BATCH_1[capability][scheme]
    name = f"MoE {scheme}, batch 1, sm_{capability}"
    with (
        emulated_gpu(capability=capability, flashinfer=False),
        mock.patch.object(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k))),
    ):
        launches, a_weight = count_layer(experts, tokens=1)
    budget(f"{name}: instructions a weight", a_weight, at_most=ptx)
    if sass:
        tiling = fused_moe.choose_tiling(1, TOP_K, EXPERTS, torch.bfloat16, experts.up)
        in_a_lane = 2 * tiling.SPLITS * tiling.BLOCK_N * tiling.BLOCK_K / (32 * tiling.num_warps)
        a_weight = longest_loop(compiled[0].asm["cubin"]) / in_a_lane
        budget(f"{name}: SASS a weight in the main loop", a_weight, at_most=sass)
    if scheme == "int4":
        requests = sum(launch.loads.requests for launch in launches)
        budget(f"{name}: load requests", requests, at_most=75_000)


@pytest.mark.parametrize("scheme", MOE_AT_BATCH_32)
def test_moe_at_batch_32(budget, scheme):
    """An eighth of the tokens and of the experts stands for the layer, with the layer's tiling."""
    experts = random_experts(scheme, EXPERTS // 8)
    tiling = fused_moe.choose_tiling(32, TOP_K, EXPERTS, torch.bfloat16, experts.up)
    with mock.patch.object(fused_moe, "FEW_PAIRS", fused_moe.FEW_PAIRS // 8):
        assert tiling == fused_moe.choose_tiling(4, TOP_K, EXPERTS // 8, torch.bfloat16, experts.up)
        _, a_weight = count_layer(experts, tokens=4)
    name = f"MoE {scheme}, batch 32: instructions a weight"
    budget(name, a_weight, at_most=MOE_AT_BATCH_32[scheme])


def test_interleaved_experts_are_loaded_16_bytes_at_a_time(budget):
    gate, up, down = random_experts("dense", TOP_K)
    both = torch.stack([gate.weight.mT, up.weight.mT], dim=-1).flatten(2).mT
    down = Matrices(down.weight.mT.contiguous().mT)
    experts = fused_moe.Experts(Matrices(both[:, 0::2]), Matrices(both[:, 1::2]), down)
    (launch, *_), a_weight = count_layer(experts, tokens=1)
    # A request for 16 bytes in each lane moves 512. The inputs take some requests too.
    name, a_request = "MoE as gpt-oss stores it, batch 1", both.nbytes / launch.loads.requests
    budget(f"{name}: bytes of weights a load request", a_request, at_least=400)
    budget(f"{name}: instructions a weight", a_weight, at_most=2.0)


def count_cutoffs(logits, top_k):
    ones = torch.ones(len(logits))
    settings = 0.8 * ones, top_k * ones.int(), 0.9 * ones
    with counted() as launches:
        cutoffs = find_cutoffs(logits, *settings)
    assert torch.equal(cutoffs, find_cutoffs_torch(logits, *settings))
    return launches, Draw(settings[0], ones.long(), ones.int(), cutoffs)


def test_cutoffs_at_batch_1(budget):
    logits, name = made_up_logits(1, VOCABULARY), "Top-k 50 with top-p, batch 1"
    launches, _ = count_cutoffs(logits, top_k=50)
    budget(f"{name}: blocks", launches[0].working_blocks, at_least=64)
    budget(f"{name}: longest warp", total(launches, "longest_warp"), at_most=3500)
    budget(f"{name}: waits for memory", total(launches, "round_trips"), at_most=8)
    launches, _ = count_cutoffs(logits, top_k=0)
    budget("Top-p alone, batch 1: longest warp", total(launches, "longest_warp"), at_most=3500)


def test_sampling_at_batch_32(budget):
    logits = made_up_logits(32, VOCABULARY)
    launches, draw = count_cutoffs(logits, top_k=50)
    name = "Top-k 50 with top-p, batch 32: instructions"
    budget(name, total(launches, "instructions"), at_most=4_500_000)
    with counted() as launches:
        tokens, _ = draw_tokens(logits, draw)
    assert torch.equal(tokens, draw_tokens_torch(logits, draw)[0])
    name = "The draw after a cutoff, batch 32: instructions"
    budget(name, total(launches, "instructions"), at_most=6_500_000)


def test_drafting(budget):
    """Tokens follow Zipf's law, and the last 20 repeat an earlier passage."""
    torch.manual_seed(0)
    text = torch.multinomial(1 / torch.arange(1, VOCABULARY + 1), 32768, True)[None].int()
    text[:, -20:], inputs = text[:, 1000:1020], torch.zeros(1, 4).long()
    with counted() as launches:
        draft(text, torch.tensor([0]).int(), torch.tensor([32768]).int(), inputs)
    assert inputs[:, 1:].tolist() == text[:, 1020:1023].tolist()
    name = "N-gram drafting, 32k tokens"
    budget(f"{name}: blocks", launches[0].working_blocks, at_least=32)
    budget(f"{name}: longest warp", total(launches, "longest_warp"), at_most=650)


@pytest.mark.parametrize("capability", [90, 89])
def test_fp8_append(budget, capability):
    new, pools = torch.randn(2, 64, 8, 128).bfloat16(), torch.zeros(2, 4, 16, 8, 128, dtype=FP8)
    with emulated_gpu(capability=capability, flashinfer=False), counted() as launches:
        append(*new, torch.arange(64), *pools, saturated=torch.zeros(1).int())
    assert torch.equal(pools.view(new.shape).float(), new.to(FP8).float())
    name = f"FP8 append, sm_{capability}: instructions a warp"
    budget(name, total(launches, "longest_warp"), at_most=420)
