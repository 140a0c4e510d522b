"""Refuses a weight server or an expert store that holds another model, by any one byte."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from slotwise.rdma import ExpertClient
from slotwise.rdma.buffers import as_bytes
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.model_config import ModelConfig, layer_number
from slotwise.rdma.pack.moe_tensors import Layer, by_layer, is_expert_weight, matrices_of
from slotwise.rdma.pack.provenance import difference, source_digests
from slotwise.rdma.store.manifest import Nvfp4Manifest, StoreManifest
from slotwise.rdma.store.memo import remembered
from slotwise.serving.moe.weights import Identity, Weights, local_weights

# The field of a record that holds each of an NVFP4 matrix's tensors, by the tensor's suffix.
_NVFP4_FIELDS = {"": "", "packed": "", "scale": "_scale", "scale_2": "_global_scale"}


def require_own_weights(served: Weights, folder: Path) -> None:
    """Refuses a server that disagrees with any tensor in the model's own `folder`."""
    own = _downloaded(folder)
    if not own.tensors or _hub_vouches(own.identity.revision, served):
        return
    stripped = not served.has_experts()  # as it may be, for use with a store
    names = [name for name in own.tensors if not (stripped and is_expert_weight(name))]
    refusal = f"{served.place} is not the model in {folder}: their weights differ"
    if absent := names - served.tensors.keys():
        raise ValueError(f"{refusal}, as the server has no {min(absent)}")
    ours, theirs = own.checksums(), served.checksums()
    for name in names:
        if (own.tensors[name].label(), ours[name]) != (served.tensors[name].label(), theirs[name]):
            raise ValueError(f"{refusal}, as {name} does")


def require_own_store(
    client: ExpertClient, holder: str, weights: Weights, folder: Path | None
) -> None:
    """Refuses a store that was not made from `weights`. `folder` has the model's config."""
    store, source = client.manifest, weights
    if folder and not weights.has_experts():  # a server's copy may be stripped, and ours whole
        own = _downloaded(folder)
        source = own if own.identity.fingerprint == weights.identity.fingerprint else weights
    if isinstance(store, Nvfp4Manifest):  # it does not say whose it is
        if name := _verdict(source, client.stamp, lambda: _differing_nvfp4(client, store, source)):
            raise ValueError(f"{holder} is not of {weights.identity}: its {name} differs")
        return
    weights.identity.require(Identity(store.model, store.revision, store.base_fingerprint), holder)
    if not _hub_vouches(store.revision, source) and (found := _difference(store, source, folder)):
        raise ValueError(
            f"{holder} holds {store.model}, and the model is {weights.identity}: {found}; "
            "pack this model"
        )


def _downloaded(folder: Path) -> Weights:
    return local_weights(Checkpoint(folder, partial=True))


def _hub_vouches(revision: str | None, weights: Weights) -> bool:
    return revision is not None and revision == weights.identity.revision


def _difference(store: StoreManifest, weights: Weights, folder: Path | None) -> str | None:
    """A checkpoint that has been stripped of its experts goes by its other tensors alone."""
    if stated := store.source_digests:
        found = source_digests(weights.tensors, weights.checksums(), store.source_tensors)
        if found.others != stated.others:
            return "their weights differ"
        if found.experts == stated.experts:
            return None
        if store.scheme.block and weights.has_experts():
            return "their experts differ"
    if not weights.has_experts():
        return None
    # The store has no digests, or its experts may have been saved again under other names.
    config = ModelConfig(folder) if folder else None
    stamp = hashlib.sha256(msgspec.json.encode([store, config and config.quantization])).hexdigest()
    return _verdict(
        weights, stamp, lambda: difference(store, weights.tensors, weights.read_rows, config)
    )


def _verdict(weights: Weights, store_stamp: str | None, compare: Callable[[], str | None]) -> str:
    """What `compare` finds by reading every expert, which it does once for each pair."""
    size = sum(tensor.len for tensor in weights.tensors.values())
    stamp = weights.stamp if store_stamp else None
    subject = f"{weights.place} against {store_stamp}"
    return remembered(subject, stamp, size, lambda: (compare() or "").encode()).decode()


def _differing_nvfp4(client: ExpertClient, store: Nvfp4Manifest, weights: Weights) -> str | None:
    """Upstream's store moves bytes whole, so a model shipped in NVFP4 has the same ones."""
    experts = defaultdict(list)
    for name in filter(is_expert_weight, weights.tensors):
        experts[layer_number(name)].append(weights.tensors[name])
    for place, number in enumerate(store.moe_layer_to_model_layer):
        if any(tensor.dtype == "U8" for tensor in experts[number]):
            [layer] = by_layer(experts[number]).values()
            for expert in range(store.num_experts):
                fields = store.weights(client.fetch(place, expert))
                if found := _differing_tensor(fields, layer, expert, weights):
                    return found
    return None


def _differing_tensor(
    fields: dict[str, torch.Tensor], layer: Layer, expert: int, weights: Weights
) -> str | None:
    """Upstream packs only checkpoints that have a tensor for each matrix."""
    for matrix in matrices_of(layer, expert):
        if matrix.stacked or len(matrix.projections) > 1:
            continue
        for suffix in matrix.tensors.keys() & _NVFP4_FIELDS.keys():
            name = matrix.tensors[suffix].name
            field = fields[matrix.projections[0] + _NVFP4_FIELDS[suffix]].contiguous()
            if bytes(weights.read_rows(name, None)) != as_bytes(field).tobytes():
                return name
    return None
