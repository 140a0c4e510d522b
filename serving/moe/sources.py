"""Where a model's tensors come from, and the checks that every source holds the same model.

A `WeightSource` is a folder or a weight server. Where both sides have digests, a server or an
expert store that differs from the model in any one byte is refused.
"""

import functools
import hashlib
import os
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn, TypedDict, Unpack

import msgspec
import torch
from safetensors import safe_open
from transformers.utils import cached_file

from slotwise.rdma import ExpertClient, WeightClient
from slotwise.rdma.arrays import as_bytes
from slotwise.rdma.pack.checkpoint import (
    MODELOPT_CONFIG,
    Checkpoint,
    ModelConfig,
    download,
    layer_number,
)
from slotwise.rdma.pack.moe_tensors import Matrix, ReadRows, by_layer, is_expert_weight, matrices_of
from slotwise.rdma.pack.provenance import difference, source_digests
from slotwise.rdma.store.checksums import (
    BLOCK_BYTES,
    Checksums,
    block_checksums,
    by_tensor,
    disk_cached,
)
from slotwise.rdma.store.manifest import Manifest
from slotwise.rdma.store.weight_manifest import TensorInfo
from slotwise.rdma.transport.address import Addresses
from slotwise.serving.errors import UnsupportedFeature

# The field of a record that holds each of an NVFP4 matrix's tensors, by the tensor's suffix.
_NVFP4_FIELDS = {"": "", "packed": "", "scale": "_scale", "scale_2": "_global_scale"}


class Connection(TypedDict, total=False):
    """The options of ExpertClient and WeightClient."""

    transport: str
    timeout: float
    rails: Sequence[str]
    tls: ssl.SSLContext | None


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


class WeightSource(NamedTuple):
    identity: Identity
    place: str  # a folder, or a name at a server
    stamp: str | None  # It changes whenever the tensors do. Metrale's servers have none.
    tensors: Mapping[str, TensorInfo]
    load: Callable[[Callable[[str], bool]], dict[str, torch.Tensor]]  # takes a filter on names
    read_rows: ReadRows
    checksums: Callable[[], Checksums]  # This may read every tensor.

    def has_experts(self) -> bool:
        return any(map(is_expert_weight, self.tensors))


def local_weights(folder: Path, partial: bool = False) -> WeightSource:
    """With `partial`, shards that were never downloaded are left out."""
    checkpoint = Checkpoint(folder, partial=partial)

    def load(wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        with ExitStack() as stack:
            shards = [stack.enter_context(safe_open(path, "pt")) for path in checkpoint.shards]
            checkpoint.check_unchanged()
            return {
                key: shards[info.shard_index].get_tensor(key)
                for key, info in checkpoint.tensors.items()
                if wanted(key)
            }

    return WeightSource(
        Identity(checkpoint.name, checkpoint.revision, checkpoint.fingerprint),
        str(checkpoint.folder.resolve()),
        checkpoint.stamp,
        checkpoint.tensors,
        load,
        checkpoint.read_rows,
        checkpoint.checksums,
    )


def served_weights(client: WeightClient) -> WeightSource:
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
        whole = disk_cached(place, client.stamp, size, read_checksums)
        return by_tensor(client.tensors.values(), whole)

    identity = Identity(client.name, client.revision, client.fingerprint)
    return WeightSource(
        identity, place, client.stamp, client.tensors, client.load, read_rows, checksums
    )


def _checksums_of(tensor: torch.Tensor) -> bytes:
    data = as_bytes(tensor).data
    return block_checksums(data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))


def config_folder(name: str, revision: str | None) -> Path:
    """The model's folder, or its snapshot in the hub cache. Downloads the configs only."""
    config = cached_file(name, "config.json", revision=revision)
    if config is None:
        raise ValueError(f"{name} is not a model folder: it has no config.json")
    folder = Path(config).parent
    for optional in ("generation_config.json", "adapter_config.json", MODELOPT_CONFIG):
        with suppress(OSError):
            cached_file(name, optional, revision=folder.name)
    return folder


def served_name(name: str) -> str:
    """A weight server knows a hub model by its hub name, and a folder by the folder's name."""
    return os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name


@contextmanager
def open_weights(
    address: Addresses | None, name: str, folder: Path, **connection: Unpack[Connection]
) -> Iterator[WeightSource]:
    """Opens the weight server at `address`, or else this host's files."""
    is_hub_model = not os.path.isdir(name)
    if (folder / "adapter_config.json").exists():
        _refuse_adapter(name)
    if address is None:
        if is_hub_model:
            download(name, revision=folder.name)
        yield local_weights(folder)
        return
    wanted = Identity(served_name(name), folder.name if is_hub_model else None)
    with WeightClient(address, wanted.name, **connection) as client:
        wanted.require(Identity(wanted.name, client.revision), f"the server at {client.address}")
        if client.adapter_config is not None:
            _refuse_adapter(name)
        weights = served_weights(client)
        require_own_weights(weights, folder)
        yield weights


def _refuse_adapter(name: str) -> NoReturn:
    """transformers would apply an adapter that lies beside the weights."""
    raise UnsupportedFeature(
        f"streaming {name}, whose folder holds an adapter",
        "move the adapter to a folder of its own, and use load_adapter",
    )


def require_own_weights(served: WeightSource, folder: Path) -> None:
    """Refuses a server that disagrees with any tensor in the model's own `folder`."""
    own = local_weights(folder, partial=True)
    if not own.tensors or _same_commit(own.identity.revision, served):
        return
    stripped = not served.has_experts()  # A server need not hold what a store does.
    names = [name for name in own.tensors if not (stripped and is_expert_weight(name))]
    refusal = f"{served.place} is not the model in {folder}: their weights differ"
    if absent := names - served.tensors.keys():
        raise ValueError(f"{refusal}, as the server has no {min(absent)}")
    ours, theirs = own.checksums(), served.checksums()
    for name in names:
        if (own.tensors[name].label(), ours[name]) != (served.tensors[name].label(), theirs[name]):
            raise ValueError(f"{refusal}, as {name} does")


def require_own_store(
    client: ExpertClient, holder: str, weights: WeightSource, folder: Path | None
) -> None:
    """Refuses a store that was not made from `weights`. `folder` has the model's config."""
    store, source = client.manifest, weights
    if folder and not weights.has_experts():  # Our copy may have the experts that a server lacks.
        own = local_weights(folder, partial=True)
        source = own if own.identity.fingerprint == weights.identity.fingerprint else weights
    if not store.is_packed:  # Metrale's manifest names no model.
        if name := _compare_once(source, client.stamp, lambda: _differing_nvfp4(client, source)):
            raise ValueError(f"{holder} is not of {weights.identity}: its {name} differs")
        return
    weights.identity.require(Identity(store.model, store.revision, store.base_fingerprint), holder)
    if not _same_commit(store.revision, source) and (found := _difference(store, source, folder)):
        raise ValueError(
            f"{holder} holds {store.model}, and the model is {weights.identity}: {found}; "
            "pack this model"
        )


def _same_commit(revision: str | None, weights: WeightSource) -> bool:
    return revision is not None and revision == weights.identity.revision


def _difference(store: Manifest, weights: WeightSource, folder: Path | None) -> str | None:
    """Says how the model differs from the one that was packed. It may lack its experts."""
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
    inputs = msgspec.json.encode([store.document, config and config.quantization])
    stamp = hashlib.sha256(inputs).hexdigest()
    return _compare_once(
        weights, stamp, lambda: difference(store, weights.tensors, weights.read_rows, config)
    )


def _compare_once(
    weights: WeightSource, store_stamp: str | None, compare: Callable[[], str | None]
) -> str:
    """`compare` reads every expert, so its result is cached for each model and store."""
    size = sum(tensor.len for tensor in weights.tensors.values())
    stamp = weights.stamp if store_stamp else None
    key = f"{weights.place} against {store_stamp}"
    return disk_cached(key, stamp, size, lambda: (compare() or "").encode()).decode()


def _differing_nvfp4(client: ExpertClient, weights: WeightSource) -> str | None:
    """Names a tensor that is not in Metrale's store, which copies an NVFP4 checkpoint's bytes."""
    store, experts = client.manifest, defaultdict(list)
    for name in filter(is_expert_weight, weights.tensors):
        experts[layer_number(name)].append(weights.tensors[name])
    for index, number in enumerate(store.moe_layer_to_model_layer):
        if all(tensor.dtype != "U8" for tensor in experts[number]):
            continue
        [layer] = by_layer(experts[number]).values()
        for expert in range(store.num_experts):
            fields = store.weights(client.fetch(index, expert))
            for name, field in _nvfp4_fields(matrices_of(layer, expert)):
                stored = as_bytes(fields[field].contiguous()).tobytes()
                if bytes(weights.read_rows(name, None)) != stored:
                    return name
    return None


def _nvfp4_fields(matrices: list[Matrix]) -> Iterator[tuple[str, str]]:
    """Each tensor's name and field. Metrale packs no stacked or fused matrices."""
    for matrix in matrices:
        if not matrix.stacked and len(matrix.projections) == 1:
            for suffix in matrix.tensors.keys() & _NVFP4_FIELDS.keys():
                yield matrix.tensors[suffix].name, matrix.projections[0] + _NVFP4_FIELDS[suffix]
