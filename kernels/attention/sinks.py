"""Give attention's output its sinks afterwards, from the log-sum-exp of its logits.

A sink adds `exp(sink)` to the softmax's sum and nothing to the output, which therefore shrinks by
`sum / (sum + exp(sink))`. FlashInfer gives the sum's logarithm in base 2.
"""

import math

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, launch
from slotwise.kernels.paging.append import tile

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["num_vectors"], do_not_specialize_on_alignment=["sinks"])
def _apply_sinks(
    out, log2_sums, sinks, num_vectors, sink_stride,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    given = vector < num_vectors
    log2_sum = tl.load(log2_sums + vector, given, 0.0)
    log2_sink = tl.load(sinks + vector % HEADS * sink_stride).to(tl.float32) * LOG2_E
    # An empty row's logarithm is -inf, and so may a sink be.
    excess = log2_sink - tl.maximum(log2_sum, -1e30)
    kept = 1 / (1 + tl.exp2(tl.minimum(excess, 126.0, tl.PropagateNan.ALL)))
    out += vector * HEAD_DIM + dim
    wanted = given & (dim < HEAD_DIM)
    tl.store(out, (tl.load(out, wanted).to(tl.float32) * kept).to(out.dtype.element_ty), wanted)


@Launcher
def apply_sinks(out: torch.Tensor, log2_sums: torch.Tensor, sinks: torch.Tensor) -> None:
    """Scale `out`, `[tokens, heads, dim]`, in place. It and `log2_sums` are contiguous."""
    tokens, heads, head_dim = out.shape
    vectors, block_dim = tile(head_dim)
    launch(
        _apply_sinks, (ceil_div(tokens * heads, vectors),),
        out, log2_sums, sinks, tokens * heads, sinks.stride(0),
        HEADS=heads, HEAD_DIM=head_dim, VECTORS=vectors, BLOCK_DIM=block_dim,
    )  # fmt: skip


@apply_sinks.twin
def apply_sinks_torch(out: torch.Tensor, log2_sums: torch.Tensor, sinks: torch.Tensor) -> None:
    out.mul_(torch.sigmoid(log2_sums.clamp(min=-1e30) / LOG2_E.value - sinks)[..., None])
