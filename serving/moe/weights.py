"""A model's tensors, on this host or on a server, behind one interface."""

import functools
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from slotwise.rdma import WeightClient
from slotwise.rdma.buffers import as_bytes
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.model_config import layer_number
from slotwise.rdma.pack.moe_tensors import ReadRows, is_expert_weight
from slotwise.rdma.store.checksums import BLOCK_BYTES, Checksums, block_checksums, by_tensor
from slotwise.rdma.store.memo import remembered
from slotwise.rdma.store.weight_manifest import TensorInfo


class Identity(NamedTuple):
    name: str
    revision: str | None
    fingerprint: str | None = None

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision}" if self.revision else self.name

    def require(self, other: "Identity", holder: str) -> None:
        """Contents decide where both sides know them, since a folder may be copied or renamed."""
        if self.fingerprint and other.fingerprint:
            same, cause = self.fingerprint == other.fingerprint, ": their weights differ"
        else:
            same, cause = Path(self.name).name == Path(other.name).name, ""
        if self.revision and other.revision and self.revision != other.revision:
            same, cause = False, ""
        if not same:
            raise ValueError(f"{holder} holds {other}, and the model is {self}{cause}")


@dataclass(frozen=True)
class Weights:
    identity: Identity
    place: str  # a folder, or a name at a server
    stamp: str | None  # changes whenever the tensors do; None if nothing tells
    tensors: Mapping[str, TensorInfo]
    load: Callable[[Callable[[str], bool]], dict[str, torch.Tensor]]  # those whose name passes
    read_rows: ReadRows
    checksums: Callable[[], Checksums]  # may read every tensor

    def experts(self, layers: Container[int | None] | None = None) -> dict[str, torch.Tensor]:
        """Of the model's `layers`, or else all."""
        return self.load(
            lambda key: is_expert_weight(key) and (layers is None or layer_number(key) in layers)
        )

    def all_but_experts(self) -> dict[str, torch.Tensor]:
        return self.load(lambda key: not is_expert_weight(key))

    def has_experts(self) -> bool:
        return any(map(is_expert_weight, self.tensors))


def local_weights(checkpoint: Checkpoint) -> Weights:
    def load(wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        with ExitStack() as stack:
            shards = [stack.enter_context(safe_open(path, "pt")) for path in checkpoint.shards]
            checkpoint.check_unchanged()
            return {
                key: shards[info.shard_index].get_tensor(key)
                for key, info in checkpoint.tensors.items()
                if wanted(key)
            }

    return Weights(
        Identity(checkpoint.name, checkpoint.revision, checkpoint.fingerprint),
        str(checkpoint.folder.resolve()),
        checkpoint.stamp,
        checkpoint.tensors,
        load,
        checkpoint.read_rows,
        checkpoint.checksums,
    )


def served_weights(client: WeightClient) -> Weights:
    place = f"{client.name} at {client.address}"

    def read_rows(key: str, rows: slice | None) -> memoryview:
        return as_bytes(client.load(key, rows={key: rows} if rows else None)[key]).data

    def read_checksums() -> bytes:
        found = {name: _checksums_of(tensor) for name, tensor in client.stream()}
        return b"".join(found[name] for name in client.tensors)

    @functools.cache
    def checksums() -> Checksums:
        if client.checksums is not None:
            return client.checksums
        size = sum(client.manifest.shard_lens)
        whole = remembered(place, client.stamp, size, read_checksums)
        return by_tensor(client.tensors.values(), whole)

    identity = Identity(client.name, client.revision, client.fingerprint)
    return Weights(identity, place, client.stamp, client.tensors, client.load, read_rows, checksums)


def _checksums_of(tensor: torch.Tensor) -> bytes:
    data = as_bytes(tensor).data
    span = range(0, len(data), BLOCK_BYTES)
    return block_checksums(lambda length, start: data[start : start + length], span)
