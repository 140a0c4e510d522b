"""`fused_moe`: a mixture-of-experts layer, on experts that lie in slots and may be quantised.

    row[token, k] = down(activation(gate(states[token]), up(states[token])))
    out[token]    = sum(topk_weights[token, k] * row[token, k] for k in range(top_k))

A pair is one (token, k), and uses the matrices of expert `topk_ids[token, k]`. An expert that does
not exist adds nothing. A cache that cannot hold all of a layer's experts supplies them in waves.
Each row is written once, by work that depends only on the routing, and the sum is in the router's
order. So the choice of waves and slots never changes a bit of the output.

`CachedExperts` in serving/moe/cached_experts.py calls this. `_project` dequantises with unpack.py.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from slotwise.kernels.launch import Launcher, ceil_div, launch, power_of_two
from slotwise.kernels.moe.activation import Activate, Activation, activate
from slotwise.kernels.moe.int4_cpu import linear_repacked
from slotwise.kernels.moe.tiles import sort_into_tiles, tile_of_program
from slotwise.kernels.moe.unpack import (
    Matrices,
    add_product,
    expand,
    finish_sums,
    in_unpacked_order,
    strides_of,
)

Wave = Mapping[int, int]  # The slot of each expert that is now in memory.
ForEachWave = Callable[[Callable[[Wave | None], None]], None]
FEW_PAIRS = 64  # Up to this many pairs need no sort.
_SUM_BLOCK = 512


@dataclass(eq=False)
class Experts:
    """Each tensor's first dimension is the slot. Gate and up have the same strides."""

    gate: Matrices | None
    up: Matrices
    down: Matrices
    repacked: bool = False  # `int4_cpu.repack` has rearranged every slot.
    _views: dict[int, "Experts"] = field(default_factory=dict, init=False, repr=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.gate, self.up, self.down))

    def at(self, slot: int) -> "Experts":
        """One slot's matrices. They are kept, because making views is slow beside a decode step."""
        if slot not in self._views:
            self._views[slot] = Experts(*(matrices and matrices.at(slot) for matrices in self))
        return self._views[slot]


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["topk_ids"])
def _project(
    out, inputs, topk_ids, tiles, expert_map, gate, up, pairs,
    N: tl.constexpr, K: tl.constexpr, NUM_EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    STRIDES: tl.constexpr, SCHEME: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ACTIVATION: tl.constexpr, FEW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
    num_stages: tl.constexpr,
):  # fmt: skip
    """Compute `BLOCK_N` outputs for one tile of pairs. `gate` and `up` are `Matrices.pointers`.

    `up` may be any one projection, the down one included. `expert_map` gives each expert's slot.
    `GATED` says whether there is a gate, because Triton 3.6 cannot compare a tuple that holds None.
    With `INTERLEAVED`, the gate's weights are read as one matrix whose odd rows are those of `up`.
    """
    PARTS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    first, pair = tile_of_program(tiles, topk_ids, pairs, tile, BLOCK_M, FEW)
    if first < 0:
        return
    slot = tl.load(topk_ids + first).to(tl.int64)  # Without a map, the expert's id is its slot.
    if slot < 0 or slot >= NUM_EXPERTS:
        return
    if expert_map is not None:
        slot = tl.load(expert_map + slot).to(tl.int64)
        if slot < 0:
            return

    # The weights are the left operand, which tensor cores take from registers. Split-K repeats
    # rows and pairs SPLITS times, each with its own part of K, so every warp has its own weights.
    ROWS: tl.constexpr = BLOCK_N << INTERLEAVED
    left, right = tl.arange(0, SPLITS * ROWS), tl.arange(0, SPLITS * BLOCK_M)
    rows = part * ROWS + left % ROWS
    if N % BLOCK_N:  # The clamp hides from Triton that a transposed matrix's rows are contiguous.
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


@triton.jit(do_not_specialize_on_alignment=["topk_ids", "weights"])
def _weighted_sum(
    out, rows, topk_ids, weights,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, NUM_EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(topk_ids + pair)
        exists = (expert >= 0) & (expert < NUM_EXPERTS)
        row = tl.load(rows + pair * HIDDEN + column, column < tl.where(exists, HIDDEN, 0), other=0)
        total += row.to(tl.float32) * tl.load(weights + pair, exists, other=0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


class Tiling(NamedTuple):
    BLOCK_M: int  # pairs in a tile
    BLOCK_N: int
    BLOCK_K: int
    SPLITS: int  # split-K among a program's warps
    num_warps: int
    num_stages: int


def choose_tiling(
    tokens: int, top_k: int, num_experts: int, dtype: torch.dtype, matrices: Matrices
) -> Tiling:
    """The tiling is not autotuned, because the output's last bits would then vary between runs.

    `BLOCK_M` does not depend on `matrices`, since all projections share the sorted tiles.
    """
    if dtype == torch.float32:  # Tensor cores are not used.
        return Tiling(16, 32, 32, 1, 4, 2)
    pairs, block_k = tokens * top_k, _block_k(matrices)
    if pairs <= FEW_PAIRS:  # Thin tiles spread one token's experts over every multiprocessor.
        # With split-K, a transposed matrix would be read from shared memory one number at a time.
        splits = 2 if matrices.shape[1] >= 1024 and matrices.weight.stride(-1) == 1 else 1
        return Tiling(1 if tokens == 1 else 4, 32 // splits, min(2 * block_k, 128), splits, 2, 4)
    # A tile holds twice an expert's mean number of pairs, since a second would reread its weights.
    size = min(max(power_of_two(ceil_div(2 * pairs, num_experts)), 16), 64)
    return Tiling(size, 64, min(block_k, 64) if size == 64 else block_k, 1, 4, 4)


def _block_k(matrices: Matrices) -> int:
    """The largest BLOCK_K at which four stages of 64 rows and their scales fit sm_86's 99 KiB."""
    weight, scale, columns = matrices.weight, matrices.scale, matrices.block[1]
    bytes_per_weight = weight.itemsize * weight.shape[-1] / matrices.shape[1]
    if scale is not None:
        bytes_per_weight += scale.itemsize / (columns & -columns)
    return next((block_k for block_k in (128, 64) if block_k * bytes_per_weight <= 128), 32)


def _are_interleaved(gate: Matrices, up: Matrices) -> bool:
    """Whether each weight of `up` lies right after the gate's, as in gpt-oss."""
    if gate.scale is not None or gate.weight.stride(1) != 2:
        return False
    return up.weight.data_ptr() == gate.weight.data_ptr() + gate.weight.itemsize


def _check_shapes(states: torch.Tensor, topk_ids: torch.Tensor, experts: Experts) -> None:
    if topk_ids.ndim != 2 or states.shape != (len(topk_ids), experts.up.shape[1]):
        raise ValueError(
            f"states must be [tokens, {experts.up.shape[1]}] and topk_ids [tokens, top_k], "
            f"not {list(states.shape)} and {list(topk_ids.shape)}"
        )


def _all_resident(compute: Callable[[None], None]) -> None:
    compute(None)


@Launcher
def fused_moe(
    states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    experts: Experts,
    num_experts: int,
    activation: Activate,
    for_each_wave: ForEachWave = _all_resident,
) -> torch.Tensor:
    """`states` and the result are `[tokens, hidden]`, and the routing is `[tokens, top_k]`.

    `for_each_wave(compute)` must call `compute(wave)` until each routed expert has been in a wave.
    By default, expert `e` is in slot `e`. This function never syncs, but `for_each_wave` may.
    """
    _check_shapes(states, topk_ids, experts)
    states, topk_ids = states.contiguous(), topk_ids.contiguous()
    (tokens, top_k), (gate, up, down), tiles = topk_ids.shape, experts, None
    if tokens * top_k > FEW_PAIRS:
        size = choose_tiling(tokens, top_k, num_experts, states.dtype, up).BLOCK_M
        tiles = sort_into_tiles(topk_ids.view(-1), num_experts, size)
    hidden = down.shape[0]
    rows = states.new_empty(tokens * top_k, hidden)

    def compute(wave: Wave | None) -> None:
        if not len(rows):
            return
        expert_map = None if wave is None else _upload_wave(wave, num_experts, rows.device)
        project = partial(_launch_project, topk_ids, num_experts, tiles, expert_map)
        if isinstance(activation, Activation):
            inner = project(states, up, gate, activation)
        else:
            inner = activation(gate and project(states, gate), project(states, up)).contiguous()
        project(inner, down, out=rows)

    for_each_wave(compute)
    out = rows.new_empty(tokens, hidden)
    weights = topk_weights.expand(tokens, top_k).contiguous()  # This refuses a wrong shape.
    launch(
        _weighted_sum, (tokens, ceil_div(hidden, _SUM_BLOCK)), out, rows, topk_ids, weights,
        HIDDEN=hidden, TOP_K=top_k, NUM_EXPERTS=num_experts, BLOCK=_SUM_BLOCK, num_warps=2,
    )  # fmt: skip
    return out


def _upload_wave(wave: Wave, num_experts: int, device: torch.device) -> torch.Tensor:
    slots = [wave.get(expert, -1) for expert in range(num_experts)]
    table = torch.tensor(slots, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


def _launch_project(
    topk_ids: torch.Tensor,
    num_experts: int,
    tiles: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    inputs: torch.Tensor,
    matrices: Matrices,
    gate: Matrices | None = None,
    activation: Activation | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`inputs` has a row for each token or for each pair, and the result one for each pair."""
    (tokens, top_k), pairs, (n, k) = topk_ids.shape, topk_ids.numel(), matrices.shape
    as_words = matrices.has_whole_words and (gate is None or gate.has_whole_words)
    up, gates = matrices.pointers(as_words), gate and gate.pointers(as_words)
    strides = strides_of(up)
    if gates and strides_of(gates) != strides:
        raise ValueError("gate and up must have the same fields and strides")
    if interleaved := gate is not None and _are_interleaved(gate, matrices):
        (slot_stride, _, column_stride), *others = strides
        strides = (slot_stride, 1, column_stride), *others
    out = inputs.new_empty(pairs, n) if out is None else out
    tiling = choose_tiling(tokens, top_k, num_experts, out.dtype, matrices)
    launch(
        _project, ((pairs if tiles is None else len(tiles)) * ceil_div(n, tiling.BLOCK_N),),
        out, inputs, topk_ids, tiles, expert_map, gates, up, pairs,
        N=n, K=k, NUM_EXPERTS=num_experts, PAIRS_PER_INPUT=pairs // len(inputs),
        STRIDES=strides, SCHEME=matrices.scheme, SCALE_BLOCK=matrices.block,
        GATED=gate is not None, INTERLEAVED=interleaved, FEW=FEW_PAIRS,
        ACTIVATION=activation and activation.constants(), **tiling._asdict(),
    )  # fmt: skip
    return out


@fused_moe.twin
def fused_moe_torch(
    states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    experts: Experts,
    num_experts: int,
    activation: Activate,
    for_each_wave: ForEachWave = _all_resident,
) -> torch.Tensor:
    """It reads the routing back. Each expert has its own matmuls, whose shapes no wave changes."""
    _check_shapes(states, topk_ids, experts)
    pairs_of = defaultdict(list)
    for pair, expert in enumerate(topk_ids.flatten().tolist()):
        if 0 <= expert < num_experts:
            pairs_of[expert].append(pair)
    by_expert = [pair for pairs in pairs_of.values() for pair in pairs]
    order = torch.tensor(by_expert, dtype=torch.int64, device=states.device)
    inputs = states[order // topk_ids.shape[1]].split([*map(len, pairs_of.values())])
    linear, outputs = linear_repacked if experts.repacked else _linear_torch, {}

    def compute(wave: Wave | None) -> None:
        for expert, x in zip(pairs_of, inputs, strict=True):
            if (slot := expert if wave is None else wave.get(expert)) is not None:
                gate, up, down = experts.at(slot)
                outputs[expert] = linear(activation(gate and linear(x, gate), linear(x, up)), down)

    for_each_wave(compute)
    rows, weights = states.new_zeros(*topk_ids.shape, experts.down.shape[0]), topk_weights
    if pairs_of:
        rows.flatten(0, 1).index_copy_(0, order, torch.cat([outputs[each] for each in pairs_of]))
    if len(order) < weights.numel():  # A padding row's weights may be NaN.
        kept = weights.new_zeros(weights.numel())
        weights = kept.index_copy_(0, order, weights.flatten()[order]).view_as(weights)
    return (rows * weights[..., None]).sum(dim=1).to(rows.dtype)


def _linear_torch(inputs: torch.Tensor, matrix: Matrices) -> torch.Tensor:
    weight, dtype = expand(matrix), inputs.dtype
    if weight.dtype == dtype and matrix.bias is None:
        return functional.linear(inputs, weight)
    if matrix.scale is not None:  # It was expanded to float32, and rounding would only cost time.
        dtype = torch.promote_types(dtype, weight.dtype)
    bias = None if matrix.bias is None else matrix.bias.to(dtype)
    return functional.linear(inputs.to(dtype), weight.to(dtype), bias).to(inputs.dtype)
