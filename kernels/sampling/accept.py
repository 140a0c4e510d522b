"""Keep the tokens that a decode step has drawn, as far as each row's drafts were right.

A step feeds a row its last token and then its drafts, and draws a token after each. A draw counts
if every draft before it equals the draw that it guessed, and the request has not ended sooner.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, launch, power_of_two

NO_TOKEN = -1


class Texts(NamedTuple):
    """The requests that are being decoded. All int32 but `inputs`, and contiguous."""

    inputs: torch.Tensor  # [rows, 1 + drafts] int64: the last token, then the drafts
    lengths: torch.Tensor  # [rows] of the prompt and the output together
    max_lengths: torch.Tensor  # [rows] the length at which the request ends
    stop_tokens: torch.Tensor  # [rows, a power of two] padded with NO_TOKEN
    seats: torch.Tensor  # [rows] distinct among active rows
    history: torch.Tensor | None  # [seats, the longest length] all of a row's tokens


class Accepted(NamedTuple):
    tokens: torch.Tensor  # [rows, draws a row] padded with NO_TOKEN
    counts: torch.Tensor  # [rows] 0 if the row is idle
    last: torch.Tensor  # [rows] NO_TOKEN if the row is idle


@triton.jit(do_not_specialize=["history_width"])
def _accept(
    drawn, active, inputs, lengths, max_lengths, stop_tokens, seats, history,
    tokens, counts, lasts, history_width,
    DRAWS: tl.constexpr, LANES: tl.constexpr, INPUTS: tl.constexpr, STOPS: tl.constexpr,
    NONE: tl.constexpr,
):  # fmt: skip
    row, nth = tl.program_id(0), tl.arange(0, LANES)
    token = tl.load(drawn + row * DRAWS + nth, nth < DRAWS, other=NONE).to(tl.int32)
    guess = tl.load(inputs + row * INPUTS + 1 + nth, nth < DRAWS - 1, other=NONE)
    stops = tl.load(stop_tokens + row * STOPS + tl.arange(0, STOPS))
    length = tl.load(lengths + row)
    is_stop = tl.max((token[:, None] == stops[None, :]).to(tl.int32), 1) > 0
    is_last = (token != guess) | is_stop | (length + nth + 1 >= tl.load(max_lengths + row))
    count = tl.min(tl.where(is_last, nth + 1, DRAWS), 0) * tl.load(active + row).to(tl.int32)
    last = tl.sum(tl.where(nth == count - 1, token - NONE, 0), 0) + NONE

    tl.store(tokens + row * DRAWS + nth, tl.where(nth < count, token, NONE), nth < DRAWS)
    tl.store(counts + row, count)
    tl.store(lasts + row, last)
    if history is not None:
        text = history + tl.load(seats + row).to(tl.int64) * history_width
        tl.store(text + length + nth, tl.maximum(token, 0), nth < count)
    tl.debug_barrier()  # every thread has read the old length
    tl.store(lengths + row, length + count)
    tl.store(inputs + row * INPUTS, tl.maximum(last, 0), count > 0)


@Launcher
def accept(texts: Texts, drawn: torch.Tensor, active: torch.Tensor) -> Accepted:
    """Extend the first rows of `texts` with what counts of `drawn`, `[rows, draws a row]`.

    A negative draw marks a failure. It is reported, and the text gets 0, which a model can take.
    """
    rows, draws = drawn.shape
    new = texts.lengths.new_empty
    accepted = Accepted(new(rows, draws), new(rows), new(rows))
    launch(
        _accept, (rows,), drawn, active, *texts, *accepted,
        0 if texts.history is None else texts.history.shape[1],
        DRAWS=draws, LANES=power_of_two(draws), INPUTS=texts.inputs.shape[1],
        STOPS=texts.stop_tokens.shape[1], NONE=NO_TOKEN, num_warps=1,
    )  # fmt: skip
    return accepted


@accept.twin
def accept_torch(texts: Texts, drawn: torch.Tensor, active: torch.Tensor) -> Accepted:
    rows, draws = drawn.shape
    inputs, lengths, max_lengths, stop_tokens, seats = (column[:rows] for column in texts[:-1])
    nth = torch.arange(draws, device=drawn.device)
    is_last = (drawn[:, :, None] == stop_tokens[:, None]).any(2)
    is_last |= lengths[:, None] + nth + 1 >= max_lengths[:, None]
    is_last[:, :-1] |= drawn[:, :-1] != inputs[:, 1:draws]
    counts = torch.where(is_last, nth + 1, draws).amin(1) * active
    is_kept = nth < counts[:, None]
    tokens = torch.where(is_kept, drawn, NO_TOKEN).int()
    last = tokens.gather(1, (counts[:, None] - 1).clamp(min=0))[:, 0]

    if texts.history is not None:
        row, column = is_kept.nonzero(as_tuple=True)
        texts.history[seats[row], lengths[row] + column] = tokens[row, column].clamp(min=0)
    lengths += counts
    inputs[:, 0] = torch.where(active, last.clamp(min=0), inputs[:, 0])
    return Accepted(tokens, counts.int(), last)
