"""Fill an engine's model from a weight server or from files, and check that the two match."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from slotwise.rdma import ExpertClient, PeerError, WeightClient
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.serving.moe.matching import require_own_store, require_own_weights
from slotwise.serving.moe.sources import config_folder, open_weights
from slotwise.serving.moe.weights import Weights, served_weights
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.served_tensor import ServedTensor, Usage

NamedTensors = Iterator[tuple[str, torch.Tensor]]

_UNWRITTEN = 0x7FA5_C3E1_96D2_7FB4  # eight bytes that a checkpoint will not hold by chance


@dataclass(frozen=True)
class Target:
    """The model that an engine is loading, and this rank's share of it."""

    path: str  # a hub name or a folder
    revision: str | None = None
    ties_embeddings: bool = False
    is_draft: bool = False
    tp_rank: int = 0
    tp_size: int = 1
    has_every_layer: bool = True  # and every expert

    def folder(self) -> Path | None:
        """The model's folder, or its snapshot in the hub cache. It downloads nothing."""
        if os.path.isdir(self.path):
            return Path(self.path)
        config = try_to_load_from_cache(self.path, "config.json", revision=self.revision)
        return Path(config).parent if isinstance(config, str) else None


def connect(options: Options, target: Target) -> WeightClient:
    """Asks for a hub model by its hub name, and for a folder by the folder's name."""
    assert options.address is not None
    is_local, folder = os.path.isdir(target.path), target.folder()
    name = os.path.basename(os.path.abspath(target.path)) if is_local else target.path
    if options.name and not target.is_draft:
        name, folder = options.name, None  # the user has chosen other weights than the folder's
    with ExitStack() as on_failure:
        client = WeightClient(
            options.address,
            name,
            options.transport,
            options.timeout,
            rails=options.rails,
            tls=options.tls(),
        )
        on_failure.enter_context(client)
        if folder and not is_local and client.revision not in (None, folder.name):
            raise ValueError(
                f"{client.address} holds {name} at revision {client.revision}, "
                f"and the engine has the config of {folder.name}"
            )
        if folder:
            require_own_weights(served_weights(client), folder)
        on_failure.pop_all()
    return client


def load_weights(
    model: torch.nn.Module,
    load: Callable[[NamedTensors], object],
    options: Options,
    target: Target,
    experts: ExpertClient | None = None,
) -> None:
    """Calls `load`, the engine's own routine for `model`, on all tensors but remote `experts`."""
    # Weights that are quantised as they arrive start on "meta", and may be read after `load`.
    deferred = any(weight.is_meta for weight in model.parameters())
    on_demand = (target.tp_size > 1 or not target.has_every_layer) and not deferred
    usages: dict[str, Usage] = {}
    with _opened(options, target) as (weights, client):
        holder = weights.place if client else target.path
        if experts:
            store = f"the expert store at {experts.address}"
            require_own_store(experts, store, weights, target.folder())
        names = [name for name in weights.tensors if not (experts and is_expert_weight(name))]
        if client is None:
            source = _whole(weights.load(set(names).__contains__).items(), usages)
        elif on_demand:
            source = _on_demand(client, names, usages)
        else:
            source = _whole(client.stream(names, window=options.window), usages)
        with closing(source) as tensors:  # type: ignore[type-var]
            if target.is_draft:  # it may borrow the target's embeddings, or lie in its files
                load(tensors)
                return
            with _every_weight_written(model, options, holder), _naming_the_misfit(usages, holder):
                load(tensors)
    # Only the first rank is sure of a full share: padding falls to the last.
    if target.tp_rank == 0 and target.has_every_layer:
        for name in _wanted(names, options, target):
            _require_used(name, usages.get(name), target.tp_size, holder)


@contextmanager
def _opened(options: Options, target: Target) -> Iterator[tuple[Weights, WeightClient | None]]:
    if options.address is None:
        with open_weights(None, target.path, config_folder(target.path, target.revision)) as files:
            yield files, None
    else:
        with connect(options, target) as client:
            yield served_weights(client), client


def _whole(tensors: Iterable[tuple[str, torch.Tensor]], usages: dict[str, Usage]) -> NamedTensors:
    """Tensors that are here already, or are read ahead of the engine."""

    def part(tensor: torch.Tensor, rows: slice | None) -> torch.Tensor:
        return tensor[rows] if rows else tensor

    for name, tensor in tensors:
        usages[name] = Usage(tensor.shape)
        yield name, ServedTensor(partial(part, tensor), tensor.dtype, usages[name])


def _on_demand(client: WeightClient, names: list[str], usages: dict[str, Usage]) -> NamedTensors:
    """Nothing is read ahead, since only the engine knows which rows this rank wants."""

    def read(name: str, rows: slice | None) -> torch.Tensor:
        return client.load(name, rows={name: rows} if rows else None)[name]

    # No rows of a tensor cost no read, and tell its dtype and its other axes as torch has them.
    forms = client.load(names, rows={x: slice(0) for x in names if client.tensors[x].shape})
    for name, form in forms.items():
        usages[name] = Usage((*client.tensors[name].shape[:1], *form.shape[1:]))
        yield name, ServedTensor(partial(read, name), form.dtype, usages[name])


@contextmanager
def _naming_the_misfit(usages: dict[str, Usage], holder: str) -> Iterator[None]:
    """An engine meets a wrong name or shape with a bare assertion."""
    try:
        yield
    except (AssertionError, KeyError, RuntimeError, ValueError) as fault:
        if not usages or isinstance(fault, PeerError | torch.OutOfMemoryError):
            raise
        name, usage = next(reversed(usages.items()))
        raise ValueError(
            f"{holder} does not fit this model: the engine stopped at {name}, "
            f"of shape {list(usage.shape)}, with {fault!r}"
        ) from fault


@contextmanager
def _every_weight_written(model: torch.nn.Module, options: Options, holder: str) -> Iterator[None]:
    """Fills weights with a mark for the load to overwrite. An engine serves what memory holds."""
    for _, words in _words(model, options):
        words.fill_(_UNWRITTEN)
    yield
    for name, words in _words(model, options):
        if (words == _UNWRITTEN).any():
            raise ValueError(
                f"{holder} lacks a tensor for the model's {name}, or a part of it. If the engine "
                f'only pads it, add "padded": ["{name}"] to --model-loader-extra-config'
            )


def _words(model: torch.nn.Module, options: Options) -> NamedTensors:
    """Each weight as 64-bit words, whatever its dtype. Scales are left out: some have defaults."""
    for name, weight in model.named_parameters():
        is_loaded = name.endswith(("weight", "bias", "packed")) and not weight.is_meta
        is_loaded &= not hasattr(weight, "filled_by_slotwise")  # slots for remote experts
        if is_loaded and weight.is_contiguous() and not _matches(name, options.padded):
            data = weight.data.view(-1).view(torch.uint8)
            yield name, data[: len(data) // 8 * 8].view(torch.int64)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _wanted(names: list[str], options: Options, target: Target) -> list[str]:
    spare = [*options.unused, "*rotary_emb.*", *["*lm_head.weight"] * target.ties_embeddings]
    return [name for name in names if not _matches(name, spare)]


def _require_used(name: str, usage: Usage | None, tp_size: int, holder: str) -> None:
    if usage is None or (not usage.elements and usage.size):
        raise ValueError(
            f"{holder} has {name}, which the model did not use. If that is expected, "
            f'add "unused": ["{name}"] to --model-loader-extra-config; * matches any text'
        )
    if usage.elements * tp_size < usage.size:
        raise ValueError(
            f"{holder} does not fit this model: its {name}, of shape {list(usage.shape)}, "
            "is too large"
        )
