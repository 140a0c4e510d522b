"""One MoE layer with random weights and bf16 activations, by default that of Qwen3-30B-A3B.

Calls take turns among uniform routings, so that L2 holds no expert. A rate counts each chosen
expert's bytes once.
"""

import functools
import itertools

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from bench.compare import OURS
from bench.kernels.setting import CALLS, COPIES, GPU_PATH, sides
from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import Experts, fused_moe, fused_moe_torch
from slotwise.kernels.moe.unpack import FOUR_BIT
from tests.conftest import HAS_GPU
from tests.kernels.moe.quantised import random_matrices

QWEN3 = {"experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}
shapes = pytest.mark.shapes(*({"batch": n} | QWEN3 for n in (1, 8, 32, 256)))
ROUTINGS = min(CALLS, 16)


class Layer:
    def __init__(self, scheme, shape, device):
        torch.manual_seed(0)
        self.count, batch, top_k = shape["experts"], shape["batch"], shape["top_k"]
        hidden, inter = shape["hidden_size"], shape["intermediate_size"]
        with torch.device(device):
            sizes = (inter, hidden), (inter, hidden), (hidden, inter)
            made = functools.partial(random_matrices, dtype=torch.bfloat16, device=device)
            self.experts = Experts(*(made(scheme, self.count, *size) for size in sizes))
            first = torch.rand(batch, self.count).topk(top_k).indices
            first[0] = torch.arange(top_k)  # so that, at batch 1, no two routings share an expert
            self.routings = [(first + n * top_k) % self.count for n in range(ROUTINGS)]
            self.states = torch.randn(batch, hidden).bfloat16()
            self.weights = torch.rand(batch, top_k).softmax(-1).bfloat16()
        parts = (part for matrices in self.experts for part in matrices if torch.is_tensor(part))
        self.nbytes = len(first.unique()) * sum(part[0].nbytes for part in parts)

    def compute(self, states, chosen, weights, layer=fused_moe if GPU_PATH else fused_moe_torch):
        return layer(states, chosen, weights, self.experts, self.count, Activation())

    def grouped_mm(self):
        gate, up, down = (matrices.weight for matrices in self.experts)
        sizes = {"hidden_size": down.shape[1], "moe_intermediate_size": down.shape[2]}
        with torch.device("meta"):
            module = Qwen3MoeExperts(Qwen3MoeConfig(num_experts=self.count, **sizes))
        weights = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
        module.load_state_dict(weights, assign=True)
        return functools.partial(grouped_mm_experts_forward, module.requires_grad_(False))

    def in_turn(self, compute):
        turns = itertools.cycle(self.routings)
        return lambda: compute(self.states, next(turns), self.weights)

    def is_right(self, out):
        last = self.routings[-1]
        expected = self.compute(self.states.float(), last, self.weights, fused_moe_torch)
        return (out - expected).norm() < 0.02 * expected.norm()


@sides("grouped_mm", "copy")
@shapes
def test_moe(measure, device, shape, side):
    """The peers are transformers' `grouped_mm`, and a copy that moves as many bytes."""
    if side == "grouped_mm" and (shape["hidden_size"] % 8 or shape["intermediate_size"] % 8):
        pytest.skip("grouped_mm needs sizes that are multiples of 8")
    layer = Layer("dense", shape, device)
    if side == "copy":
        sources, copies = torch.rand(2, COPIES, layer.nbytes // 8, device=device)
        turns = itertools.cycle(zip(copies, sources, strict=True))
        counted = {"nbytes": layer.nbytes, "target": 1.12 if shape["batch"] <= 32 else None}
        measure(lambda: torch.Tensor.copy_(*next(turns)), sources[-1].equal, **counted)
    else:
        # Before Hopper, the peer reads the routing back, and so cannot be captured.
        in_graph = side == OURS or (HAS_GPU and torch.cuda.get_device_capability()[0] in (9, 10))
        call = layer.in_turn(layer.compute if side == OURS else layer.grouped_mm())
        measure(call, layer.is_right, nbytes=layer.nbytes, in_graph=in_graph, target=1)


@sides("bf16")
@pytest.mark.parametrize("scheme", ["fp8", *FOUR_BIT])
@shapes
def test_moe_quantised(measure, device, shape, side, scheme):
    """The peer is our own kernel on weights in bf16."""
    if scheme in FOUR_BIT and (shape["hidden_size"] % 2 or shape["intermediate_size"] % 2):
        pytest.skip("a row of 4-bit weights needs an even size")
    layer = Layer(scheme if side == OURS else "dense", shape, device)
    target = 0.4 if scheme in FOUR_BIT and shape["batch"] == 1 else None
    measure(layer.in_turn(layer.compute), layer.is_right, nbytes=layer.nbytes, target=target)
