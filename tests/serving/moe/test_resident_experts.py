"""A model's activation is found by trying it, and its experts run in a graph on our kernel."""

import pytest
import torch
from transformers import AutoConfig
from transformers.integrations import moe

from slotwise.kernels.moe.activation import Activation
from slotwise.serving import Engine
from slotwise.serving.moe import resident_experts
from slotwise.serving.moe.experts_modules import known_activation
from tests.serving.tiny import alone, random_prompts, tiny_model

EXPERTS, HIDDEN, INTER = 4, 16, 8


def experts_module(act_fn, apply_gate=None, numbers=(), **features):
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, act_fn
            vars(self).update(numbers)
            first = "gate_up_proj" if features.get("has_gate", True) else "up_proj"
            width = 2 * INTER if first == "gate_up_proj" else INTER
            for name, shape in {first: (width, HIDDEN), "down_proj": (HIDDEN, INTER)}.items():
                stored = shape[::-1] if features.get("is_transposed") else shape
                setattr(self, name, torch.nn.Parameter(torch.randn(EXPERTS, *stored) / 3))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(EXPERTS, shape[0])))

        def _apply_post_expert_norm(self, rows, experts):
            return rows / rows.norm(dim=-1, keepdim=True) * (1 + experts[:, None])

    if apply_gate:
        Experts._apply_gate = apply_gate
    torch.manual_seed(0)
    return moe.use_experts_implementation(Experts, **features)(AutoConfig.for_model("mixtral"))


def gpt_oss_gate(self, gate_up):
    gate, up = gate_up[..., ::2].clamp(max=self.limit), gate_up[..., 1::2]
    return (up.clamp(-self.limit, self.limit) + 1) * gate * (gate * self.alpha).sigmoid()


def limit_after(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def hidden_limit(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=5000)) * up


SILU = torch.nn.SiLU()
GPT_OSS = {"is_concatenated": False, "is_transposed": True, "has_bias": True}
CASES = {
    "silu": ((SILU,), {}, Activation()),
    "gelu": ((torch.nn.GELU(),), {}, Activation("gelu")),
    "gelu_tanh": ((torch.nn.GELU("tanh"),), {"is_transposed": True}, Activation("gelu_tanh")),
    "no gate": ((lambda x: x.relu() ** 2,), {"has_gate": False}, Activation("relu2")),
    "gpt-oss": (
        (None, gpt_oss_gate, {"alpha": 1.702, "limit": 0.7}),
        GPT_OSS,
        Activation("silu", 1.702, 0.7, 1.0),
    ),
    "limit after": ((SILU, limit_after, {"limit": 2}), {}, Activation(limit=2, limit_after=True)),
    "a limit that is no attribute": ((SILU, hidden_limit), {}, None),
    "unknown": ((torch.nn.Mish(),), {}, None),
    "learned": ((torch.nn.PReLU(init=0),), {}, None),
    "of a whole row": ((torch.nn.LayerNorm(INTER, elementwise_affine=False),), {}, None),
}
if hasattr(moe, "_weighted_sum"):  # older releases have no such norm
    CASES["normed"] = (SILU,), {"has_post_expert_norm": True}, Activation()


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_each_kind_of_experts_gives_transformers_result(case, device):
    arguments, features, activation = CASES[case]
    module = experts_module(*arguments, **features).to(device)
    assert known_activation(module) == activation
    resident_experts._activations[module] = activation
    weights, chosen = torch.rand(2, EXPERTS, device=device).topk(2)
    routed = torch.randn(2, HIDDEN, device=device), chosen, weights
    expected = moe.batched_mm_experts_forward(module, *routed)
    torch.testing.assert_close(resident_experts._forward(module, *routed), expected)


@pytest.mark.cuda
def test_a_graph_copies_no_expert(monkeypatch, device):
    model, prompts = tiny_model("mixtral", device), random_prompts(3, 5)
    expected = [alone(model, prompt, 3) for prompt in prompts]
    engine = Engine(model, num_pages=4, max_batch=2, kernels="triton")
    requests = [engine.submit(prompt, 3) for prompt in prompts]
    engine.step()
    monkeypatch.delattr(moe, "_batched_linear")
    assert [list(engine.stream(request)) for request in requests] == expected
    assert engine.eager_reason is None


@pytest.mark.cuda
def test_experts_that_are_given_every_token_are_captured(device):
    sizes = {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 4}
    model, prompts = tiny_model("llama4_text", device, **sizes), random_prompts(3, 5)
    expected = [alone(model, prompt, 3) for prompt in prompts]
    engine = Engine(model, num_pages=4, max_batch=2, kernels="triton")
    requests = [engine.submit(prompt, 3) for prompt in prompts]
    assert [list(engine.stream(request)) for request in requests] == expected
    assert engine.eager_reason is None


def test_experts_that_loop_on_the_host_are_not():
    assert resident_experts.reads_routing_back(tiny_model("jetmoe", kv_channels=8))


def test_what_the_kernel_cannot_take_and_a_users_own_choice_are_left_to_transformers():
    model = tiny_model("mixtral")
    assert resident_experts.experts_for_graphs(model) == resident_experts.IMPLEMENTATION
    assert resident_experts.experts_for_graphs(model.double()) == "batched_mm"
    model.float().set_experts_implementation("batched_mm")
    assert resident_experts.experts_for_graphs(model) is None
    assert resident_experts.experts_for_graphs(tiny_model()) is None
