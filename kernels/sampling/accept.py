"""Verify a decode step's draft tokens, and append the accepted tokens to each request.

A step feeds a request its last token and then its drafts, and samples a token after each of them.
A sampled token is accepted if every draft before it was sampled too, and the request has not ended.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, launch, power_of_two

NO_TOKEN = -1


class InputBuffers(NamedTuple):
    """The requests that are being decoded. The tensors are contiguous, and int32 but `inputs`."""

    inputs: torch.Tensor  # [rows, num_draft_tokens + 1] int64: the last token, then the drafts
    lengths: torch.Tensor  # [rows] tokens in the prompt and the output together
    max_lengths: torch.Tensor  # [rows] the length at which the request ends
    stop_tokens: torch.Tensor  # [rows, a power of two] padded with NO_TOKEN
    req_index: torch.Tensor  # [rows] the row's index in `history`, distinct among active rows
    history: torch.Tensor | None  # [max requests, max length] all of each request's tokens


class Accepted(NamedTuple):
    tokens: torch.Tensor  # [rows, num_draft_tokens + 1] padded with NO_TOKEN
    counts: torch.Tensor  # [rows] 0 if the row is idle
    last: torch.Tensor  # [rows] NO_TOKEN if the row is idle


@triton.jit(do_not_specialize=["history_width"])
def _accept(
    sampled, active, inputs, lengths, max_lengths, stop_tokens, req_index, history,
    tokens, counts, lasts, history_width,
    SAMPLED: tl.constexpr, LANES: tl.constexpr, INPUTS: tl.constexpr, STOPS: tl.constexpr,
    NONE: tl.constexpr,
):  # fmt: skip
    row, nth = tl.program_id(0), tl.arange(0, LANES)
    token = tl.load(sampled + row * SAMPLED + nth, nth < SAMPLED, other=NONE).to(tl.int32)
    draft = tl.load(inputs + row * INPUTS + 1 + nth, nth < SAMPLED - 1, other=NONE)
    stops = tl.load(stop_tokens + row * STOPS + tl.arange(0, STOPS))
    length = tl.load(lengths + row)
    is_stop = tl.max((token[:, None] == stops[None, :]).to(tl.int32), 1) > 0
    is_last = (token != draft) | is_stop | (length + nth + 1 >= tl.load(max_lengths + row))
    count = tl.min(tl.where(is_last, nth + 1, SAMPLED), 0) * tl.load(active + row).to(tl.int32)
    last = tl.sum(tl.where(nth == count - 1, token - NONE, 0), 0) + NONE

    tl.store(tokens + row * SAMPLED + nth, tl.where(nth < count, token, NONE), nth < SAMPLED)
    tl.store(counts + row, count)
    tl.store(lasts + row, last)
    if history is not None:
        row_history = history + tl.load(req_index + row).to(tl.int64) * history_width
        tl.store(row_history + length + nth, tl.maximum(token, 0), nth < count)
    tl.debug_barrier()  # Every thread has read the old length.
    tl.store(lengths + row, length + count)
    tl.store(inputs + row * INPUTS, tl.maximum(last, 0), count > 0)


@Launcher
def accept(batch: InputBuffers, sampled: torch.Tensor, active: torch.Tensor) -> Accepted:
    """Extend the first rows of `batch` from `sampled`, which is `[rows, num_draft_tokens + 1]`.

    A negative token marks a failure. It is reported, but stored as 0, which a model can take.
    """
    rows, width = sampled.shape
    new = batch.lengths.new_empty
    accepted = Accepted(new(rows, width), new(rows), new(rows))
    launch(
        _accept, (rows,), sampled, active, *batch, *accepted,
        0 if batch.history is None else batch.history.shape[1],
        SAMPLED=width, LANES=power_of_two(width), INPUTS=batch.inputs.shape[1],
        STOPS=batch.stop_tokens.shape[1], NONE=NO_TOKEN, num_warps=1,
    )  # fmt: skip
    return accepted


@accept.twin
def accept_torch(batch: InputBuffers, sampled: torch.Tensor, active: torch.Tensor) -> Accepted:
    rows, width = sampled.shape
    inputs, lengths, max_lengths, stop_tokens, req_index = (column[:rows] for column in batch[:-1])
    nth = torch.arange(width, device=sampled.device)
    is_last = (sampled[:, :, None] == stop_tokens[:, None]).any(2)
    is_last |= lengths[:, None] + nth + 1 >= max_lengths[:, None]
    is_last[:, :-1] |= sampled[:, :-1] != inputs[:, 1:width]
    counts = torch.where(is_last, nth + 1, width).amin(1) * active
    is_kept = nth < counts[:, None]
    tokens = torch.where(is_kept, sampled, NO_TOKEN).int()
    last = tokens.gather(1, (counts[:, None] - 1).clamp(min=0))[:, 0]

    if batch.history is not None:
        row, column = is_kept.nonzero(as_tuple=True)
        batch.history[req_index[row], lengths[row] + column] = tokens[row, column].clamp(min=0)
    lengths += counts
    inputs[:, 0] = torch.where(active, last.clamp(min=0), inputs[:, 0])
    return Accepted(tokens, counts.int(), last)
