"""A mixture-of-experts layer, on experts that lie in slots and may be quantised.

    row[token, rank] = down(activation(gate(states[token]), up(states[token])))
    out[token]       = sum(weights[token, rank] * row[token, rank] for rank in range(top_k))

with the matrices of expert `chosen[token, rank]`. An expert that does not exist adds nothing.
Experts may come in waves. A row is written once, by work that depends only on the routing, and
the sum is in the router's order: so no choice of waves or slots changes a bit.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from slotwise.kernels.launch import ceil_div, launch, power_of_two
from slotwise.kernels.moe.activation import Activate, Activation, activate
from slotwise.kernels.moe.tiles import sort_into_tiles, tile_of_program
from slotwise.kernels.moe.unpack import (
    Matrices,
    add_product,
    expand,
    finish_sums,
    in_unpacked_order,
    strides_of,
)

Wave = Mapping[int, int]  # expert -> slot
FEW_PAIRS = 64


class Experts(NamedTuple):
    """Each tensor's first dimension is the slot. Gate and up have the same strides."""

    gate: Matrices | None
    up: Matrices
    down: Matrices

    def at(self, slot: int) -> "Experts":
        return Experts(self.gate and self.gate.at(slot), self.up.at(slot), self.down.at(slot))


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["chosen"])
def _project(
    out, inputs, chosen, tiles, slot_of, gate, up, pairs,
    N: tl.constexpr, K: tl.constexpr, NUM_EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    STRIDES: tl.constexpr, SCHEME: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ACTIVATION: tl.constexpr, FEW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
    num_stages: tl.constexpr,
):  # fmt: skip
    """`BLOCK_N` outputs for one tile of pairs. `gate` and `up` are `Matrices.pointers`.

    `GATED` says whether there is a gate, because Triton 3.6 cannot compare a tuple that holds None.
    With `INTERLEAVED`, the gate's weights are read as one matrix whose odd rows are those of `up`.
    """
    PARTS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    first, pair = tile_of_program(tiles, chosen, pairs, tile, BLOCK_M, FEW)
    if first < 0:
        return
    slot = tl.load(chosen + first).to(tl.int64)
    if slot < 0 or slot >= NUM_EXPERTS:
        return
    if slot_of is not None:
        slot = tl.load(slot_of + slot).to(tl.int64)
        if slot < 0:
            return

    # The weights are the left operand, which tensor cores take from registers. Rows and pairs
    # each come SPLITS times, with another part of K each time, so every warp has its own weights.
    ROWS: tl.constexpr = BLOCK_N << INTERLEAVED
    left, right = tl.arange(0, SPLITS * ROWS), tl.arange(0, SPLITS * BLOCK_M)
    rows = part * ROWS + left % ROWS
    if N % BLOCK_N:  # only then, as it hides from Triton that a transposed matrix's rows adjoin
        rows = tl.minimum(rows, (N << INTERLEAVED) - 1)
    pair = pair.to(tl.int64)[None, :]
    pair_of_column = tl.broadcast_to(pair, SPLITS, BLOCK_M).reshape(1, SPLITS * BLOCK_M)
    inputs += pair_of_column // PAIRS_PER_INPUT * K
    WHOLE: tl.constexpr = K % (SPLITS * BLOCK_K) == 0
    ups = tl.zeros((SPLITS * ROWS, BLOCK_M), tl.float32)
    gates = ups if GATED else None
    # Triton fetches ahead only what feeds a product, unless the loop names its stages.
    for step in tl.range(0, (K + BLOCK_K - 1) // BLOCK_K, SPLITS, num_stages=num_stages):
        k = (step + right // BLOCK_M)[None, :] * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(
            inputs + k, pair_of_column >= 0 if WHOLE else (pair_of_column >= 0) & (k < K), 0
        )
        x, steps = in_unpacked_order(x, 0, SCHEME), step + left // ROWS
        if not INTERLEAVED:
            ups = add_product(ups, x, up, slot, rows, steps, K, STRIDES, SCHEME, SCALE_BLOCK, WHOLE)
        if GATED:
            gates = add_product(
                gates, x, gate, slot, rows, steps, K, STRIDES, SCHEME, SCALE_BLOCK, WHOLE
            )

    n = part * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        gates = tl.sum(tl.reshape(gates, SPLITS, ROWS, BLOCK_M), 0)
    if INTERLEAVED:
        gates, ups = tl.reshape(gates, BLOCK_N, 2, BLOCK_M).permute(0, 2, 1).split()
    else:
        ups = tl.sum(tl.reshape(ups, SPLITS, ROWS, BLOCK_M), 0)
    ups = finish_sums(ups, up, slot, tl.minimum(n, N - 1), STRIDES)
    if GATED:
        gates = finish_sums(gates, gate, slot, tl.minimum(n, N - 1), STRIDES)
    if ACTIVATION is not None:
        FUNCTION: tl.constexpr = ACTIVATION[0]  # Triton 3.6 cannot pass a bare string
        ups = activate(
            gates, ups, FUNCTION, ACTIVATION[1], ACTIVATION[2], ACTIVATION[3], ACTIVATION[4]
        )
    tl.store(out + pair * N + n[:, None], ups, (pair >= 0) & (n[:, None] < N))


@triton.jit(do_not_specialize_on_alignment=["chosen", "weights"])
def _weighted_sum(
    out, rows, chosen, weights,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, NUM_EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(chosen + pair)
        exists = (expert >= 0) & (expert < NUM_EXPERTS)
        row = tl.load(rows + pair * HIDDEN + column, column < tl.where(exists, HIDDEN, 0), other=0)
        total += row.to(tl.float32) * tl.load(weights + pair, exists, other=0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


class Tiling(NamedTuple):
    BLOCK_M: int  # pairs
    BLOCK_N: int
    BLOCK_K: int
    SPLITS: int  # of K, among a program's warps
    num_warps: int
    num_stages: int


def choose_tiling(
    tokens: int, top_k: int, num_experts: int, dtype: torch.dtype, matrices: Matrices
) -> Tiling:
    """By rule and not by timing, because a tiling decides the last bits.

    `BLOCK_M` does not depend on `matrices`, since all projections share the sorted tiles.
    """
    if dtype == torch.float32:  # no tensor cores
        return Tiling(16, 32, 32, 1, 4, 2)
    pairs, depth = tokens * top_k, _depth(matrices)
    if pairs <= FEW_PAIRS:  # thin tiles, so that one token's experts reach every multiprocessor
        # Split, a transposed matrix would be read from shared memory one number at a time.
        splits = 2 if matrices.shape[1] >= 1024 and matrices.weight.stride(-1) == 1 else 1
        return Tiling(1 if tokens == 1 else 4, 32 // splits, min(2 * depth, 128), splits, 2, 4)
    # Twice an expert's fair share, since its second tile would read its weights again.
    size = min(max(power_of_two(ceil_div(2 * pairs, num_experts)), 16), 64)
    return Tiling(size, 64, min(depth, 64) if size == 64 else depth, 1, 4, 4)


def _depth(matrices: Matrices) -> int:
    """Columns a step, so that four stages of 64 rows and their scales fit in sm_86's 99 KiB."""
    weight, scale, columns = matrices.weight, matrices.scale, matrices.block[1]
    bytes_a_weight = weight.itemsize * weight.shape[-1] / matrices.shape[1]
    if scale is not None:
        bytes_a_weight += scale.itemsize / (columns & -columns)
    return next((depth for depth in (128, 64) if depth * bytes_a_weight <= 128), 32)


def _are_interleaved(gate: Matrices, up: Matrices) -> bool:
    """Whether each weight of `up` lies right after the gate's, as in gpt-oss."""
    if gate.scale is not None or gate.weight.stride(1) != 2:
        return False
    return up.weight.data_ptr() == gate.weight.data_ptr() + gate.weight.itemsize


def _check_shapes(states: torch.Tensor, chosen: torch.Tensor, experts: Experts) -> None:
    if chosen.ndim != 2 or states.shape != (len(chosen), experts.up.shape[1]):
        raise ValueError(
            f"states must be [tokens, {experts.up.shape[1]}] and chosen [tokens, top_k], "
            f"not {list(states.shape)} and {list(chosen.shape)}"
        )


class LayerPass:
    """One layer's work on one batch: `run` each wave, then `sum`. Nothing is read back."""

    def __init__(
        self,
        states: torch.Tensor,
        chosen: torch.Tensor,
        num_experts: int,
        experts: Experts,
        activation: Activate,
    ) -> None:
        """`states` is `[tokens, hidden]`, and `chosen` `[tokens, top_k]`."""
        _check_shapes(states, chosen, experts)
        self._states, self._chosen = states.contiguous(), chosen.contiguous()
        self._num_experts, self._experts, self._activation = num_experts, experts, activation
        pairs = chosen.numel()
        self._tiling_of = partial(
            choose_tiling, len(chosen), chosen.shape[1], num_experts, states.dtype
        )
        self._tiles = None
        if pairs > FEW_PAIRS:
            size = self._tiling_of(experts.up).BLOCK_M
            self._tiles = sort_into_tiles(self._chosen.view(-1), num_experts, size)
        self._rows = states.new_empty(pairs, experts.down.shape[0])

    def run(self, wave: Wave | None = None) -> None:
        """With no wave, expert `e` is in slot `e`."""
        (gate, up, down), states = self._experts, self._states
        if not len(self._rows):
            return
        slot_of = None if wave is None else self._upload(wave)
        if isinstance(self._activation, Activation):
            inner = self._project(states, slot_of, up, gate, self._activation)
        else:
            gates = gate and self._project(states, slot_of, gate)
            inner = self._activation(gates, self._project(states, slot_of, up)).contiguous()
        self._project(inner, slot_of, down, out=self._rows)

    def sum(self, weights: torch.Tensor) -> torch.Tensor:
        (tokens, top_k), hidden, block = self._chosen.shape, self._rows.shape[1], 512
        out = self._rows.new_empty(tokens, hidden)
        weights = weights.expand(tokens, top_k)  # or refuses, as the twin does
        launch(
            _weighted_sum, (tokens, ceil_div(hidden, block)),
            out, self._rows, self._chosen, weights.contiguous(),
            HIDDEN=hidden, TOP_K=top_k, NUM_EXPERTS=self._num_experts, BLOCK=block, num_warps=2,
        )  # fmt: skip
        return out

    def _upload(self, wave: Wave) -> torch.Tensor:
        slots = [wave.get(expert, -1) for expert in range(self._num_experts)]
        table = torch.tensor(slots, dtype=torch.int32, device="cpu", pin_memory=self._rows.is_cuda)
        return table.to(self._rows.device, non_blocking=True)

    def _project(
        self,
        inputs: torch.Tensor,
        slot_of: torch.Tensor | None,
        matrices: Matrices,
        gate: Matrices | None = None,
        activation: Activation | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`inputs` has a row for each token, or for each pair."""
        pairs, (n, k), tiling = len(self._rows), matrices.shape, self._tiling_of(matrices)
        as_words = matrices.has_whole_words and (gate is None or gate.has_whole_words)
        up, gates = matrices.pointers(as_words), gate and gate.pointers(as_words)
        strides = strides_of(up)
        if gates and strides_of(gates) != strides:
            raise ValueError("gate and up must have the same fields and strides")
        if interleaved := gate is not None and _are_interleaved(gate, matrices):
            (slot_stride, _, column_stride), *others = strides
            strides = (slot_stride, 1, column_stride), *others
        out = self._rows.new_empty(pairs, n) if out is None else out
        tiles = pairs if self._tiles is None else len(self._tiles)
        launch(
            _project, (tiles * ceil_div(n, tiling.BLOCK_N),),
            out, inputs, self._chosen, self._tiles, slot_of,
            gates, up, pairs,
            N=n, K=k, NUM_EXPERTS=self._num_experts, PAIRS_PER_INPUT=pairs // len(inputs),
            STRIDES=strides, SCHEME=matrices.scheme, SCALE_BLOCK=matrices.block,
            GATED=gate is not None, INTERLEAVED=interleaved, FEW=FEW_PAIRS,
            ACTIVATION=activation and activation.constants(), **tiling._asdict(),
        )  # fmt: skip
        return out


def linear_torch(inputs: torch.Tensor, matrix: Matrices) -> torch.Tensor:
    weight = expand(matrix)
    if weight.dtype == inputs.dtype and matrix.bias is None:
        return functional.linear(inputs, weight)
    # Once it is expanded to float32, rounding a matrix would only cost time.
    dtype = (
        inputs.dtype if matrix.scale is None else torch.promote_types(inputs.dtype, weight.dtype)
    )
    bias: Any = matrix.bias if matrix.bias is None else matrix.bias.to(dtype)
    return functional.linear(inputs.to(dtype), weight.to(dtype), bias).to(inputs.dtype)


class LayerPassTorch:
    """Reads the routing back. Each expert has calls of its own, whose shapes no wave changes."""

    def __init__(
        self,
        states: torch.Tensor,
        chosen: torch.Tensor,
        num_experts: int,
        experts: Experts,
        activation: Activate,
        linear: Callable[[torch.Tensor, Matrices], torch.Tensor] = linear_torch,
        at: Callable[[int], Experts] | None = None,
    ) -> None:
        """`at` stands in for `experts.at`, so that views may be kept from one pass to the next."""
        _check_shapes(states, chosen, experts)
        self._at, self._activation, self._linear = at or experts.at, activation, linear
        pairs_of = defaultdict(list)
        for pair, expert in enumerate(chosen.flatten().tolist()):
            if 0 <= expert < num_experts:
                pairs_of[expert].append(pair)
        order = [pair for pairs in pairs_of.values() for pair in pairs]
        self._order = torch.tensor(order, dtype=torch.int64, device=states.device)
        inputs = states[self._order // chosen.shape[1]].split([*map(len, pairs_of.values())])
        self._inputs = dict(zip(pairs_of, inputs, strict=True))
        self._outputs: dict[int, torch.Tensor] = {}
        self._rows = states.new_zeros(*chosen.shape, experts.down.shape[0])

    def run(self, wave: Wave | None = None) -> None:
        linear = self._linear
        for expert, inputs in self._inputs.items():
            if (slot := expert if wave is None else wave.get(expert)) is not None:
                gate, up, down = self._at(slot)
                inner = self._activation(gate and linear(inputs, gate), linear(inputs, up))
                self._outputs[expert] = linear(inner, down)

    def sum(self, weights: torch.Tensor) -> torch.Tensor:
        rows, order = self._rows, self._order
        if self._inputs:
            by_expert = torch.cat([self._outputs[expert] for expert in self._inputs])
            rows.flatten(0, 1).index_copy_(0, order, by_expert)
        if len(order) < weights.numel():  # a padding row's weights may be NaN
            kept = weights.new_zeros(weights.numel())
            weights = kept.index_copy_(0, order, weights.flatten()[order]).view_as(weights)
        return (rows * weights[..., None]).sum(dim=1).to(rows.dtype)
