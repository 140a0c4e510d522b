"""Computes MoE layers on the slots of an expert cache, for transformers and for vLLM.

Each MoE layer calls `CachedExperts.run`: from streamed_experts.py under transformers, and from
serving/plugins/vllm/experts.py under vLLM. `fused_moe`, in kernels/moe/fused_moe.py, then reads the
weights in place, through views of the slots.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import linear

from slotwise.kernels.launch import ceil_div, choose
from slotwise.kernels.moe.activation import Activate
from slotwise.kernels.moe.fused_moe import Experts, Wave, fused_moe
from slotwise.kernels.moe.int4_cpu import can_repack, repack
from slotwise.kernels.moe.unpack import Matrices
from slotwise.kvcache.sizes import free_memory, parse_size
from slotwise.rdma import ExpertCache, ExpertClient
from slotwise.rdma.expert_cache.cache import Counters
from slotwise.rdma.store.manifest import Manifest


class Guess(NamedTuple):
    """The experts that a later layer will probably use, which are prefetched."""

    layer: int
    experts: torch.Tensor  # [tokens, any number], each token's best first


class CachedExperts:
    """A store's layers, computed in `dtype` on a cache of `slots` records.

    On a CPU, a `dtype` other than a dense store's converts an expert at each use, which is slow.
    """

    def __init__(
        self,
        client: ExpertClient,
        slots: int,
        device: torch.device,
        dtype: torch.dtype,
        kernels: str = "auto",
    ) -> None:
        manifest, kernels = client.manifest, choose(kernels, device)
        if dtype == torch.float64:
            kernels = "torch"
        is_bf16_on_cpu = (kernels, device.type, dtype) == ("torch", "cpu", torch.bfloat16)
        repacked = is_bf16_on_cpu and _suits_cpu_kernel(manifest)
        prepare = partial(_repack_record, manifest) if repacked else None
        self.slots = slots
        self.record_bytes = client.record_stride
        self._num_experts = manifest.num_experts
        self._cache = ExpertCache(client, slots, device, prepare=prepare)
        self._experts = replace(experts_in(manifest, self._cache.records), repacked=repacked)
        self._fused_moe = fused_moe.using(kernels)

    def counters(self) -> Counters:
        """Running totals of uses, reads and demand misses, over prefill and decode alike."""
        return self._cache.counters()

    def run(
        self,
        layer: int,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        activation: Activate,
        guess: Guess | None = None,
    ) -> torch.Tensor:
        """Computes one layer on `[tokens, hidden]`, with routing of `[tokens, top_k]`.

        `fused_moe` sorts the tokens by expert once, and calls `for_each_wave`. That reads the
        routing back, which is a host sync, and gives it to `ExpertCache.visit`. As records arrive,
        the cache calls `compute` with each wave of `{expert: slot}`. `fused_moe` then sums once.

        `layer` is an index among the store's layers, and an expert of -1 is padding. The caller
        gets `guess` from `predict_next_experts`.
        """

        def for_each_wave(compute: Callable[[Wave], None]) -> None:
            uses, guesses = self._read_routing(topk_ids, guess)
            self._cache.visit(layer, uses, compute, guesses)

        return self._fused_moe(
            hidden_states,
            topk_ids,
            topk_weights,
            self._experts,
            self._num_experts,
            activation,
            for_each_wave,
        )

    def _read_routing(
        self, topk_ids: torch.Tensor, guess: Guess | None
    ) -> tuple[dict[int, int], list[tuple[int, int]]]:
        """Each chosen expert's number of tokens, and what to prefetch, in one read-back."""
        top_k = topk_ids.shape[1]
        both = torch.cat([topk_ids, guess.experts], dim=1) if guess else topk_ids
        self._cache.poll()  # This starts copies to the GPU, which then run while we wait for it.
        routing = both.cpu().numpy()
        experts, counts = np.unique(routing[:, :top_k], return_counts=True)
        uses = dict(zip(experts.tolist(), counts.tolist(), strict=True))
        uses.pop(-1, None)
        best_first = dict.fromkeys(routing[:, top_k:].T.ravel().tolist())
        return uses, [(guess.layer, expert) for expert in best_first] if guess else []


def experts_in(manifest: Manifest, records: torch.Tensor) -> Experts:
    """Views of the matrices in `records`, a uint8 tensor `[..., record_stride]`."""
    fields, scheme = manifest.weights(records), manifest.scheme

    def matrices(name: str) -> Matrices:
        scale, zero, global_scale, bias = (
            fields.get(f"{name}_{part}") for part in ("scale", "zero", "global_scale", "bias")
        )
        block = scheme.block or (1, 1)
        return Matrices(fields[name], scheme.name, scale, block, zero, global_scale, bias)

    return Experts(matrices("gate") if "gate" in fields else None, matrices("up"), matrices("down"))


def predict_next_experts(
    hidden_states: torch.Tensor,
    layer: int,
    router: torch.Tensor,
    top_k: int,
    rank: int = 0,
    ranks: int = 1,
) -> Guess:
    """Applies the next layer's `router`, `[experts, hidden]`, to this layer's input.

    The residual stream changes slowly, so that input can stand in for the next layer's. Guesses
    two layers ahead are worse, and hold their slots twice as long. With several ranks, each
    predicts only among its own experts, those with `expert % ranks == rank`.
    """
    own = router if ranks == 1 else router[rank::ranks]
    width = guess_width(ceil_div(top_k, ranks), len(own))
    best = linear(hidden_states.to(own.dtype), own).topk(width).indices
    return Guess(layer, best if ranks == 1 else best * ranks + rank)


def guess_width(top_k: int, num_experts: int) -> int:
    """How many of the next router's best experts to prefetch for a token that will use `top_k`.

    This keeps both misses and wasted reads low on Granite's routing (bench/moe/test_policy.py).
    """
    return min(top_k + top_k // 8, num_experts)


class ExpertShape(NamedTuple):
    """What a store and an MoE layer must agree on."""

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    biased: bool


def check_store_fits(
    store: Manifest, layer: int | None, shape: ExpertShape, mismatch: str, name: str = ""
) -> int:
    """Returns the store's index of the model's `layer`, or raises ValueError.

    The error begins with `mismatch`, and calls the layer `name` if that is given.
    """
    name = name or f"layer {layer}"
    gated = any(field.startswith("gate") for field in store.fields)
    biased = any(field.endswith("_bias") for field in store.fields)
    stored = ExpertShape(store.num_experts, store.hidden, store.inter, gated, biased)
    for key, theirs, ours in zip(ExpertShape._fields, stored, shape, strict=True):
        if theirs != ours:
            raise ValueError(f"{mismatch}: its shape has {key}={theirs}, and {name} {ours}")
    if layer not in store.moe_layer_to_model_layer:
        raise ValueError(f"{mismatch}: it has nothing for {name}")
    return store.moe_layer_to_model_layer.index(layer)


def count_slots(size: int | str, client: ExpertClient, top_k: int, device: torch.device) -> int:
    """How many records fit in `size`. A percentage is a share of the store."""
    stride = client.record_stride
    records = client.manifest.num_moe_layers * client.manifest.num_experts
    try:
        slots = min(parse_size(size, records * stride) // stride, records)
    except ValueError as fault:
        raise ValueError(f"expert_cache: {fault}") from None
    if slots < top_k:
        raise ValueError(
            f"expert_cache={size!r} holds {slots} experts, and one token needs {top_k} in a "
            f"layer: the minimum is {top_k * stride} bytes ({ceil_div(100 * top_k, records)}%)"
        )
    if slots * stride > (free := free_memory(device)):
        raise ValueError(
            f"expert_cache={size!r} takes {slots * stride:,} bytes, and {device} has {free:,} free"
        )
    return slots


def _suits_cpu_kernel(manifest: Manifest) -> bool:
    record = torch.empty(manifest.record_stride, dtype=torch.uint8, device="meta")
    return all(map(can_repack, filter(None, experts_in(manifest, record))))


def _repack_record(manifest: Manifest, record: torch.Tensor) -> None:
    for matrix in filter(None, experts_in(manifest, record)):
        repack(matrix)
