"""Ties a store to the checkpoint that it was packed from, and compares the two byte for byte."""

import hashlib
from collections.abc import Iterable, Mapping

from slotwise.rdma.pack.checkpoint import EXPERT_TENSOR, ModelConfig, layer_number
from slotwise.rdma.pack.moe_tensors import (
    ExpertReader,
    Layer,
    MoeTensors,
    ReadRows,
    by_layer,
    find_experts,
    is_expert_weight,
    matrices_of,
)
from slotwise.rdma.store.checksums import Checksums, tensors_digest
from slotwise.rdma.store.manifest import Manifest, SourceDigests
from slotwise.rdma.store.records import DENSE, checksum_of
from slotwise.rdma.store.weight_manifest import TensorInfo

SAMPLE_BYTES = 256 << 20
_MIN_SAMPLED = 2


def source_digests(
    tensors: Mapping[str, TensorInfo], checksums: Checksums, packed: Iterable[str]
) -> SourceDigests:
    """`packed` names the tensors that became the store's experts."""
    experts = (tensors[name] for name in packed if name in tensors)
    others = (t for n, t in tensors.items() if not (is_expert_weight(n) or EXPERT_TENSOR.search(n)))
    return SourceDigests(tensors_digest(experts, checksums), tensors_digest(others, checksums))


def sample_size(moe: MoeTensors, source_bytes: int) -> int:
    """How many experts of each layer format 2's fingerprint covers."""
    expert_bytes = source_bytes // (len(moe.layers) * moe.num_experts)
    return min(max(SAMPLE_BYTES // (len(moe.layers) * expert_bytes), _MIN_SAMPLED), moe.num_experts)


def fingerprint(
    base: str, layers: Mapping[int, Layer], num_experts: int, sampled: int, read: ReadRows
) -> str:
    """Format 2's fingerprint. It digests the checkpoint, so quantising need not be repeatable."""
    digest = hashlib.sha256(base.encode())
    for index, layer in enumerate(layers.values()):
        # Each layer gives other experts, since a fine-tune may train only a few.
        for turn in range(index * sampled, (index + 1) * sampled):
            expert = turn % num_experts
            pieces = (p for matrix in matrices_of(layer, expert) for p in matrix.pieces(expert))
            for _, tensor, rows in sorted(pieces, key=lambda piece: piece[1].name):
                digest.update(read(tensor.name, rows))
    return digest.hexdigest()


def difference(
    store: Manifest,
    tensors: Mapping[str, TensorInfo],
    read: ReadRows,
    config: ModelConfig | None = None,
) -> str | None:
    """Says how the experts in `tensors` differ from the store's. It reads them, and no record."""
    if store.scheme != DENSE:
        layers = by_layer([tensors[name] for name in store.source_tensors if name in tensors])
        sizes = store.num_experts, store.fingerprint_experts
        if fingerprint(store.base_fingerprint, layers, *sizes, read) != store.fingerprint:
            return "their experts differ"
        if store.fingerprint_experts == store.num_experts:
            return None
    stored = set(store.moe_layer_to_model_layer)
    try:
        theirs = {name: tensor for name, tensor in tensors.items() if layer_number(name) in stored}
        moe = find_experts("it", theirs, config)
    except ValueError:
        return "their experts differ in form"
    found = differing_expert(store, moe, read)
    return found and f"their experts differ, as expert {found[1]} of layer {found[0]} does"


def differing_expert(store: Manifest, moe: MoeTensors, read: ReadRows) -> tuple[int, int] | None:
    """The model layer and expert of the first record that the checkpoint would not pack to.

    A layer that only the store has is one that the model never runs.
    """
    was_rounded = moe.layout.scheme == DENSE != store.scheme
    reader = ExpertReader(moe, read, store.scheme if was_rounded else None)
    for layer, checksums in zip(store.moe_layer_to_model_layer, store.checksums, strict=True):
        if layer not in moe.layers:
            continue
        for expert, checksum in enumerate(checksums):
            fields = reader.fields(layer, expert) if expert < moe.num_experts else {}
            body = store.layout.body(fields)
            if body is None or checksum_of(body) != checksum:
                return layer, expert
    return None
