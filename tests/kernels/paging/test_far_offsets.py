"""Offsets past 32 bits, in memory that is mostly never touched."""

import pytest
import torch

from slotwise.kernels.moe.fused_moe import Experts, fused_moe
from slotwise.kernels.paging.append import append, gather
from slotwise.kernels.sampling.accept import InputBuffers, accept
from slotwise.kernels.sampling.cutoff import find_cutoffs
from slotwise.kernels.sampling.draft import draft
from slotwise.kernels.sampling.sample import Draw, draw_tokens
from tests.kernels.moe.test_fused_moe import COMPILED, FEW, compute, random_experts, routed

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not COMPILED, reason="the interpreter may copy a tensor's whole storage"),
]


def far_apart(tensor):
    """A copy whose stride fits in 32 bits, and whose last row's offset does not."""
    stride = -(-(1 << 31) // (len(tensor) - 1) // 16) * 16
    return tensor.new_empty_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


def test_rows_of_logits(device):
    torch.manual_seed(0)
    logits, ones = torch.randn(3, 256, device=device).half(), torch.ones(3, device=device)

    def sample(logits):
        cutoffs = find_cutoffs(logits, ones, 9 * ones.long(), 0.9 * ones)
        return cutoffs, *draw_tokens(logits, Draw(ones, ones.long(), ones.int(), cutoffs))

    assert all(map(torch.equal, sample(far_apart(logits)), sample(logits)))


def test_slots_of_an_arena(device):
    torch.manual_seed(0)
    near = random_experts("nvfp4", torch.bfloat16, device, gated=False, hidden=32, inter=16)
    far = Experts(None, near.up, near.down._replace(weight=far_apart(near.down.weight)))
    states, chosen, weights = routed(FEW, torch.bfloat16, device, hidden=32)
    chosen[:, 1] = len(near.down.weight) - 1
    assert torch.equal(*(compute(fused_moe, states, chosen, weights, each) for each in (far, near)))


def test_pages_of_a_latent_pool(device):
    pool = far_apart(torch.zeros(3, 2, 1, 576, dtype=torch.float16, device=device))
    latents = torch.randn(2, 1, 576, device=device).half()
    append(latents, None, torch.tensor([4, 5], device=device).int(), pool, None)
    assert torch.equal(pool[2], latents)
    assert torch.equal(gather(pool, torch.tensor([2], device=device).int(), 2), latents)


def test_rows_of_a_history(device):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    history = torch.empty(2049, 1 << 20, dtype=torch.int32, device=device)
    history[2048, :3] = ints(5, 6, 7)
    texts = InputBuffers(ints([7, 0, 0]).long(), ints(3), ints(9), ints([-1]), ints(2048), history)
    accept(texts, ints([5]).long(), ints(1).bool())
    draft(history, texts.req_index, texts.lengths, texts.inputs)
    assert texts.inputs.tolist() == [[5, 6, 7]]
