import contextlib
import random
from functools import partial

import pytest
import torch

from slotwise.kernels.moe.activation import FUNCTIONS, Activation
from slotwise.kernels.moe.fused_moe import Experts, fused_moe
from slotwise.kernels.moe.tiles import sort_into_tiles, sort_into_tiles_torch
from slotwise.kernels.moe.unpack import Matrices, expand
from tests.conftest import EMULATED, HAS_GPU
from tests.kernels.moe.quantised import SCHEMES, random_matrices
from tests.kernels.programs import scheduled

EXPERTS, TOP_K, HIDDEN, INTER = 5, 2, 272, 24
FEW, MANY = 3, 40  # tokens: without and with the sort
COMPILED = EMULATED or HAS_GPU
# The interpreter gets bfloat16 wrong.
HALF = torch.bfloat16 if COMPILED else torch.float16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
GPT_OSS = Activation("silu", alpha=1.702, limit=0.7, up_offset=1.0)


@pytest.fixture
def moe(kernels):
    torch.manual_seed(0)
    watched = kernels == "triton" and not COMPILED
    with scheduled("shuffled") if watched else contextlib.nullcontext():
        yield fused_moe.using(kernels)


def random_experts(scheme, dtype, device, gated=True, bias=False, hidden=HIDDEN, inter=INTER):
    shapes = (inter, hidden), (inter, hidden), (hidden, inter)
    gate, up, down = (random_matrices(scheme, EXPERTS, *s, dtype, bias, device) for s in shapes)
    return Experts(gate if gated else None, up, down)


def routed(tokens, dtype, device, hidden=HIDDEN):
    """Expert 0 is the most popular, and expert 1 is never chosen."""
    scores = torch.rand(tokens, EXPERTS) * torch.tensor([4, 0, 1, 1, 1])
    weights, chosen = scores.topk(TOP_K)
    states = torch.randn(tokens, hidden).to(dtype)
    return states.to(device), chosen.to(device), weights.softmax(-1).to(device)


def compute(moe, states, chosen, weights, experts, activation=Activation()):  # noqa: B008
    return moe(states, chosen, weights, experts, EXPERTS, activation)


def reference(states, chosen, weights, experts, activation=Activation()):  # noqa: B008
    def project(inputs, matrices):
        outputs = torch.einsum("tri,troi->tro", inputs, expand(matrices).double()[chosen])
        return outputs if matrices.bias is None else outputs + matrices.bias[chosen]

    inputs = states.double()[:, None].expand(-1, chosen.shape[1], -1)
    gates = experts.gate and project(inputs, experts.gate)
    rows = project(activation(gates, project(inputs, experts.up)), experts.down)
    return (rows * weights[..., None]).sum(1)


def check(moe, states, *rest):
    found, tolerance = compute(moe, states, *rest), TOLERANCE[states.dtype]
    assert found.dtype == states.dtype
    expected = reference(states, *rest)
    # A sum's rounding errors are as large as its terms', even where they cancel.
    atol = tolerance * expected.square().mean().sqrt().item()
    torch.testing.assert_close(found.double(), expected, atol=atol, rtol=tolerance)


@pytest.mark.parametrize(
    ("scheme", "tokens"), [*((name, 1) for name in SCHEMES), ("dense", MANY), ("nvfp4", MANY)]
)
@pytest.mark.integration
def test_each_scheme(moe, scheme, tokens, device):
    experts = random_experts(scheme, HALF, device, bias=scheme == "mxfp4")
    check(moe, *routed(tokens, HALF, device), experts)


@pytest.mark.parametrize(
    ("scheme", "tokens", "hidden", "inter"),
    [("dense", 1, 1024, 8), ("fp8", FEW, 1158, 6), ("int4", 1, 1166, 14), ("mxfp4", FEW, 1184, 32)],
)
@pytest.mark.integration
def test_long_rows_are_split_among_warps_and_need_not_end_on_a_word(
    moe, scheme, tokens, hidden, inter, device
):
    experts = random_experts(scheme, HALF, device, hidden=hidden, inter=inter)
    check(moe, *routed(tokens, HALF, device, hidden=hidden), experts)


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", dict.fromkeys([HALF, torch.float16]), ids=str)
@pytest.mark.parametrize("scheme", ["fp8", "int4", "nvfp4", "mxfp4"])
def test_every_code_is_unpacked_exactly_in_every_byte_of_a_word(scheme, dtype, device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    codes = codes.where(codes % 128 != 127, 0) if scheme == "fp8" else codes
    codes = torch.stack([codes.roll(shift) for shift in range(4)]).view(1, 64, 16)
    size = 16 if scheme == "fp8" else 32
    up = random_matrices(scheme, 1, 64, size, dtype, device=device)._replace(global_scale=None)
    scale = torch.full_like(up.scale, 127 if scheme == "mxfp4" else 1)
    up = up._replace(weight=codes.view(up.weight.dtype), scale=scale)
    down = random_matrices(scheme, 1, size, 64, dtype, device=device)
    states, found = torch.eye(size, dtype=dtype, device=device), []
    chosen = torch.zeros(size, 1, dtype=torch.int64, device=device)
    experts = Experts(None, up, down)
    fused_moe(states, chosen, chosen.float(), experts, 1, lambda _, x: found.append(x) or x)
    assert torch.equal(found[0].float().T, expand(up)[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", dict.fromkeys([HALF, torch.float16, torch.float32]), ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_in_each_dtype_and_tiling(moe, scheme, dtype, device):
    experts = random_experts(scheme, dtype, device, bias=True, hidden=512, inter=136)
    for tokens in 9, MANY, 100:
        check(moe, *routed(tokens, dtype, device, hidden=512), experts)


@pytest.mark.parametrize("scheme", ["dense", "nvfp4"])
def test_float32_loses_no_precision_on_whole_tiles(moe, scheme, device):
    experts = random_experts(scheme, torch.bfloat16, device, hidden=64, inter=32)
    check(moe, *routed(FEW, torch.float32, device, hidden=64), experts)


@pytest.mark.parametrize(
    ("gated", "activation"),
    [
        *((name != "relu2", Activation(name)) for name in FUNCTIONS),
        (True, GPT_OSS),
        (True, Activation(limit=0.5, limit_after=True)),
        (True, lambda gate, up: gate.tanh() * up),
        (False, lambda gate, up: up.sin()),
    ],
)
def test_each_activation_with_biases(moe, gated, activation, device):
    experts = random_experts("dense", torch.float32, device, gated, True, hidden=24, inter=8)
    check(moe, *routed(1, torch.float32, device, hidden=24), experts, activation)


@pytest.mark.parametrize(
    ("tokens", "hidden", "inter", "activation"),
    [
        (1, 1040, 24, GPT_OSS),
        (FEW, 32, 32, GPT_OSS),
        (MANY, 32, 72, GPT_OSS),
        (FEW, 32, 16, lambda gate, up: gate.tanh() * up),
    ],
)
def test_transposed_and_interleaved_matrices_are_only_strides(
    moe, tokens, hidden, inter, activation, device
):
    gate_up = (torch.randn(EXPERTS, hidden, 2 * inter, device=device) / hidden**0.5).to(HALF).mT
    bias = torch.randn(EXPERTS, 2 * inter, device=device).to(HALF)
    gate, up = (Matrices(gate_up[:, i::2], bias=bias[:, i::2]) for i in (0, 1))
    down = Matrices((torch.randn(EXPERTS, inter, hidden, device=device) / 4).to(HALF).mT)
    experts = Experts(gate, up, down)
    check(moe, *routed(tokens, HALF, device, hidden=hidden), experts, activation)


def test_gate_and_up_need_not_be_aligned_alike(moe, device):
    gate, up, down = random_experts("int4", HALF, device, hidden=32, inter=16)
    shifted = up.weight.new_empty(up.weight.numel() + 1)[1:].view_as(up.weight).copy_(up.weight)
    experts = Experts(gate, up._replace(weight=shifted), down)
    check(moe, *routed(FEW, HALF, device, hidden=32), experts)


@pytest.mark.parametrize("tokens", [6, MANY])
def test_waves_and_slots_change_no_bit(moe, tokens, device):
    experts = random_experts("int4", HALF, device, hidden=16, inter=16)
    states, chosen, weights = routed(tokens, HALF, device, hidden=16)
    expected, dice = compute(moe, states, chosen, weights, experts), random.Random(0)
    exact = reference(states, chosen, weights, experts)
    torch.testing.assert_close(expected.double(), exact, atol=TOLERANCE[HALF], rtol=TOLERANCE[HALF])
    slots = Experts(*(m._replace(weight=m.weight.clone(), scale=m.scale.clone()) for m in experts))

    def for_each_wave(size, compute_wave):
        arrivals = dice.sample(range(EXPERTS), EXPERTS)
        for first in range(0, EXPERTS, size):
            wave = dict(
                zip(arrivals[first:][:size], dice.sample(range(EXPERTS), size), strict=False)
            )
            for into, source in zip(slots, experts, strict=True):
                into.scale.fill_(torch.nan)
                into.scale[[*wave.values()]] = source.scale[[*wave]]
                into.weight[[*wave.values()]] = source.weight[[*wave]]
            compute_wave(wave)

    for size in 2, 3:
        waves = partial(for_each_wave, size)
        found = moe(states, chosen, weights, slots, EXPERTS, Activation(), waves)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_an_expert_that_does_not_exist_adds_nothing_and_nan_stays_in_its_row(moe, tokens, device):
    experts = random_experts("dense", torch.float32, device, bias=True, hidden=24, inter=8)
    states, chosen, weights = routed(tokens, torch.float32, device, hidden=24)
    chosen[2, 1] = chosen[2, 0]  # and a token may choose an expert twice
    weights[0], weights[1, 0], states[-1, 0] = 0, 0, torch.nan if tokens == MANY else 0
    expected = reference(states, chosen, weights, experts, GPT_OSS)
    chosen[0], chosen[1, 0], weights[0] = -1, EXPERTS, torch.nan
    found = compute(moe, states, chosen.int(), weights, experts, GPT_OSS)
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.compiled
@pytest.mark.parametrize("pairs", [1, 16, 2500])
def test_the_sort_is_its_twins(pairs, device):
    torch.manual_seed(0)
    for chosen in (
        torch.randint(-1, 5, (pairs,)),
        torch.zeros(pairs).long(),
        torch.full([pairs], -1),
    ):
        with contextlib.nullcontext() if COMPILED else scheduled("shuffled"):
            tiles = sort_into_tiles(chosen.to(device), 4, 16)
        assert torch.equal(tiles.cpu(), sort_into_tiles_torch(chosen, 4, 16))
        exists = (chosen >= 0) & (chosen < 4)
        assert sorted(tiles[tiles >= 0].tolist()) == exists.nonzero().flatten().tolist()


@pytest.mark.parametrize("options", [{"function": "mish"}, {"function": "gelu", "alpha": 2}])
def test_an_activation_that_the_kernel_lacks_is_refused(options):
    with pytest.raises(ValueError, match=options["function"]):
        Activation(**options)
