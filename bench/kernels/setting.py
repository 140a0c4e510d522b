"""What runs on this machine, how often, and at which sizes if none are given."""

import pytest

from bench.compare import OURS
from tests.conftest import EMULATED, HAS_GPU

GPU_PATH = HAS_GPU or EMULATED
KERNELS = "triton" if GPU_PATH else "torch"
CALLS, ROUNDS = (48, 15) if HAS_GPU else (1, 15)
# Calls take turns among copies of their inputs, which then come from memory and not from L2.
COPIES = 4 if HAS_GPU else 1

HEADS = {"qo_heads": 32, "kv_heads": 8, "head_dim": 128}
DECODE_SHAPES = [
    {"batch": 1, "kv_len": 16384},
    {"batch": 32, "kv_len": 4096},
    {"batch": 256, "kv_len": 1024},
    {"batch": 16, "kv_len": 32768, "spread": "skewed"},
    {"batch": 32, "kv_len": 8192, "spread": "random"},
]
# With no GPU, no default is larger than these.
SMALL = {"batch": 3, "kv_len": 140, "qo_len": 32, "qo_heads": 6, "kv_heads": 2, "head_dim": 64}
SMALL |= {"vocab_size": 4096, "experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 32}
# With fewer shared keys, the emulated H100 would find that a step gains nothing from its groups.
SMALL |= {"groups": 2, "requests": 16, "root_len": 32, "prefix_len": 1216, "suffix_len": 20}


def small(shape):
    return {name: min(size, SMALL[name]) if name in SMALL else size for name, size in shape.items()}


def sides(*peers, on_gpu=()):
    """Parametrises a case with ours and its peers."""
    return pytest.mark.parametrize("side", [OURS, *peers, *(on_gpu if GPU_PATH else ())])


# A peer that cannot be captured runs eagerly in both modes.
each_mode = pytest.mark.parametrize("mode", ["graph", "eager"] if GPU_PATH else ["eager"])
