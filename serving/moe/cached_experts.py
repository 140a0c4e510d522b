"""MoE layers computed on the slots of an expert cache. This knows nothing of transformers."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, choose
from slotwise.kernels.moe.activation import Activate
from slotwise.kernels.moe.fused_moe import Experts, LayerPass, LayerPassTorch, linear_torch
from slotwise.kernels.moe.int4_cpu import can_repack, linear_repacked, repack
from slotwise.kernels.moe.unpack import Matrices
from slotwise.kvcache.sizes import free_memory, parse_size
from slotwise.rdma import ExpertCache, ExpertClient
from slotwise.rdma.client.expert_client import Key
from slotwise.rdma.expert_cache.cache import Counters
from slotwise.rdma.store.manifest import ExpertManifest


class Guess(NamedTuple):
    layer: int
    experts: torch.Tensor  # [tokens, any number], each token's best first


def guess_width(top_k: int, num_experts: int) -> int:
    """How many of the next router's best experts to prefetch for a token that will use `top_k`."""
    return min(top_k + top_k // 8, num_experts)


def count_slots(size: int | str, client: ExpertClient, top_k: int, device: torch.device) -> int:
    """The records that fit in `size`. A percentage is a share of the store."""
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


def experts_in(manifest: ExpertManifest, records: torch.Tensor) -> Experts:
    """Views of the matrices in `records`, a uint8 tensor `[..., record_stride]`."""
    fields, scheme = manifest.weights(records), manifest.scheme

    def matrices(name: str) -> Matrices:
        scale, zero, global_scale, bias = (
            fields.get(f"{name}_{part}") for part in ("scale", "zero", "global_scale", "bias")
        )
        block = scheme.block or (1, 1)
        return Matrices(fields[name], scheme.name, scale, block, zero, global_scale, bias)

    return Experts(matrices("gate") if "gate" in fields else None, matrices("up"), matrices("down"))


class CachedExperts:
    """A store's layers, computed in `dtype` on a cache of `slots` records."""

    def __init__(
        self,
        client: ExpertClient,
        slots: int,
        device: torch.device,
        dtype: torch.dtype,
        kernels: str = "auto",
    ) -> None:
        manifest = client.manifest
        in_triton = choose(kernels, device) == "triton" and dtype != torch.float64
        in_bf16_on_cpu = not in_triton and device.type == "cpu" and dtype == torch.bfloat16
        repacks = in_bf16_on_cpu and _suits_cpu_kernel(manifest)
        prepare = partial(_repack_record, manifest) if repacks else None
        self.slots = slots
        self.record_bytes = client.record_stride
        self._num_experts = manifest.num_experts
        self._cache = ExpertCache(client, slots, device, prepare=prepare)
        self._experts = experts_in(manifest, self._cache.records)
        self._start_pass: Callable[..., LayerPass | LayerPassTorch] = LayerPass
        if not in_triton:
            linear = linear_repacked if repacks else linear_torch
            self._start_pass = partial(LayerPassTorch, linear=linear, at=cache(self._experts.at))

    def counters(self) -> Counters:
        """Running totals of uses, reads and demand misses, over prefill and decode alike."""
        return self._cache.counters()

    def run(
        self,
        layer: int,
        states: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        activation: Activate,
        guess: Guess | None = None,
    ) -> torch.Tensor:
        """`states` is `[tokens, hidden]`; `chosen` and `weights` are `[tokens, top_k]`.

        `layer` counts the store's layers. An expert of -1 is padding. `guess` is prefetched.
        """
        work = self._start_pass(states, chosen, self._num_experts, self._experts, activation)
        uses, guesses = self._read_routing(chosen, guess)
        self._cache.visit(layer, uses, work.run, guesses)
        return work.sum(weights)

    def _read_routing(
        self, chosen: torch.Tensor, guess: Guess | None
    ) -> tuple[dict[int, int], list[Key]]:
        """Each chosen expert's number of tokens, and what to prefetch, in one read-back."""
        top_k = chosen.shape[1]
        both = torch.cat([chosen, guess.experts], dim=1) if guess else chosen
        self._cache.poll()  # so that copies to a GPU run while we wait for it
        routing = both.cpu().numpy()
        experts, counts = np.unique(routing[:, :top_k], return_counts=True)
        uses = dict(zip(experts.tolist(), counts.tolist(), strict=True))
        uses.pop(-1, None)
        best_first = dict.fromkeys(routing[:, top_k:].T.ravel().tolist())
        return uses, [(guess.layer, expert) for expert in best_first] if guess else []


def _suits_cpu_kernel(manifest: ExpertManifest) -> bool:
    outline = torch.empty(manifest.layout.stride, dtype=torch.uint8, device="meta")
    return all(map(can_repack, filter(None, experts_in(manifest, outline))))


def _repack_record(manifest: ExpertManifest, record: torch.Tensor) -> None:
    for matrix in filter(None, experts_in(manifest, record)):
        repack(matrix)
