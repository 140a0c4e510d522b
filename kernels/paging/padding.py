"""Which tokens of a ragged batch are live, and zeros for the rest.

The host cannot check a `qo_indptr` that only the device knows. So requests count up to the first
one whose queries are out of order or end past the last row of Q. That request and all later ones
are padding: no kernel reads their queries, and their outputs are zeros.
"""

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, launch

_BLOCK = 1024
_MOST_PROGRAMS = 256


@triton.jit
def count_live_requests(qo_indptr, batch_size, num_tokens, BLOCK: tl.constexpr):
    """The number of live requests, and of their tokens."""
    requests = batch_size + tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < requests:
        request = first + tl.arange(0, BLOCK)
        start = tl.load(qo_indptr + request, request < batch_size, 0)
        end = tl.load(qo_indptr + request + 1, request < batch_size, 0)
        is_wrong = (end < start) | (end > num_tokens) | ((request == 0) & (start != 0))
        requests = tl.min(tl.where(is_wrong, request, batch_size))
        first += BLOCK
    return requests, tl.load(qo_indptr + requests, requests > 0, 0)


def live_requests_torch(
    qo_indptr: torch.Tensor, num_tokens: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether each request is live, and a `qo_indptr` in which the others have no queries.

    >>> [part.tolist() for part in live_requests_torch(torch.tensor([0, 2, 9, 9]), 8)]
    [[True, False, False], [0, 2, 2, 2]]
    """
    queries = qo_indptr.long().diff()
    is_wrong = (queries < 0) | (qo_indptr[1:] > num_tokens) | (qo_indptr[0] != 0)
    is_live = is_wrong.cumsum(0) == 0
    return is_live, torch.nn.functional.pad((queries * is_live).cumsum(0), (1, 0))


@triton.jit(
    do_not_specialize=["num_tokens", "lse_token_stride", "lse_head_stride"],
    do_not_specialize_on_alignment=["lse", "live_tokens"],
)
def _zero_padding(
    out, lse, live_tokens, num_tokens, lse_token_stride, lse_head_stride,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.load(live_tokens).to(tl.int64) + tl.program_id(0)
    while token < num_tokens:
        for first in range(0, HEADS * HEAD_DIM, BLOCK):
            number = first + tl.arange(0, BLOCK)
            tl.store(out + token * (HEADS * HEAD_DIM) + number, 0.0, number < HEADS * HEAD_DIM)
        if lse is not None:
            for first in range(0, HEADS, BLOCK):
                head = first + tl.arange(0, BLOCK)
                at = token * lse_token_stride + head * lse_head_stride
                tl.store(lse + at, float("-inf"), head < HEADS)
        token += tl.num_programs(0)


@Launcher
def zero_padding(out: torch.Tensor, lse: torch.Tensor | None, live_tokens: torch.Tensor) -> None:
    """From token `live_tokens[0]` on, write zeros to a contiguous `out`, and -inf to `lse`."""
    tokens, heads, head_dim = out.shape
    launch(
        _zero_padding, (min(tokens, _MOST_PROGRAMS),),
        out, lse, live_tokens, tokens, *((0, 0) if lse is None else lse.stride()),
        HEADS=heads, HEAD_DIM=head_dim, BLOCK=_BLOCK,
    )  # fmt: skip


@zero_padding.twin
def zero_padding_torch(
    out: torch.Tensor, lse: torch.Tensor | None, live_tokens: torch.Tensor
) -> None:
    is_padding = torch.arange(len(out), device=out.device)[:, None] >= live_tokens
    out.masked_fill_(is_padding[..., None], 0)
    if lse is not None:
        lse.masked_fill_(is_padding, -torch.inf)
