"""Compile, with no GPU, the MoE kernels for Qwen3-30B-A3B's layer; print what came out as JSON.

python -m tests.kernels.moe.compile_moe 90 nvfp4 1 32 256
python -m tests.kernels.moe.compile_moe 90 variants    # small layers with what Qwen lacks
"""

import json
import sys
from functools import partial

import torch

from slotwise.kernels.moe.activation import Activation
from slotwise.kernels.moe.fused_moe import Experts, fused_moe
from tests.kernels.compile_kernels import compile_launches
from tests.kernels.moe.quantised import random_matrices

EXPERTS, TOP_K, HIDDEN, INTER = 128, 8, 2048, 768


def run_layer(scheme, batches):
    up = random_matrices(scheme, 1, INTER, HIDDEN, torch.bfloat16)
    down = random_matrices(scheme, 1, HIDDEN, INTER, torch.bfloat16)
    for tokens in batches:
        states = torch.zeros(tokens, HIDDEN, dtype=torch.bfloat16)
        chosen = torch.zeros(tokens, TOP_K, dtype=torch.int64)
        layer = Experts(up, up, down), EXPERTS, Activation()
        fused_moe(states, chosen, chosen.float(), *layer, lambda compute: compute({}))


VARIANTS = [  # the scheme, the dtype, whether it is gated, and the activation
    ("mxfp4", torch.bfloat16, True, Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)),
    ("int4 with zeros", torch.float16, True, Activation("gelu", limit=3.0, limit_after=True)),
    ("nvfp4 transposed", torch.float16, False, Activation("relu2")),
    ("fp8 in odd blocks", torch.float32, False, Activation("gelu_tanh")),
]


def run_variants():
    for scheme, dtype, gated, activation in VARIANTS:
        up, down = (
            random_matrices(scheme, 1, *shape, dtype, True) for shape in [(48, 96), (96, 48)]
        )
        states, chosen = torch.zeros(40, 96, dtype=dtype), torch.zeros(40, 2, dtype=torch.int64)
        experts = Experts(up if gated else None, up, down)
        fused_moe(states, chosen, chosen.float(), experts, 1, activation)


if __name__ == "__main__":
    capability, scheme, *batches = sys.argv[1:]
    workload = (
        run_variants if scheme == "variants" else partial(run_layer, scheme, map(int, batches))
    )
    print(json.dumps(compile_launches(int(capability), workload)))
