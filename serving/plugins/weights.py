"""Loads an engine's model from a weight server or from files, and checks that they fit it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slotwise.rdma import ExpertClient, PeerError, WeightClient
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.moe import sources
from slotwise.serving.plugins.options import Options

NamedTensors = Iterator[tuple[str, Tensor]]

_UNWRITTEN = 0x7FA5_C3E1_96D2_7FB4  # No checkpoint holds these eight bytes by chance.
_HOST = torch.device("cpu")
_NEED_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(Tensor.element_size, Tensor.is_floating_point),
}


@dataclass(frozen=True)
class Target:
    """The model that an engine is loading, and this rank's share of it."""

    path: str  # This is a hub name or a folder.
    revision: str | None = None
    ties_embeddings: bool = False
    is_draft: bool = False
    tp_rank: int = 0
    tp_size: int = 1
    has_every_layer: bool = True  # It is false under pipeline or expert parallelism.

    def folder(self) -> Path | None:
        """The model's folder, or its snapshot in the hub cache. It downloads nothing."""
        if os.path.isdir(self.path):
            return Path(self.path)
        config = try_to_load_from_cache(self.path, "config.json", revision=self.revision)
        return Path(config).parent if isinstance(config, str) else None


def connect_experts(options: Options) -> ExpertClient:
    assert options.experts is not None
    connection = options.connection()
    return ExpertClient(options.experts, **connection, outage_timeout=options.outage_timeout)


def connect(options: Options, target: Target) -> WeightClient:
    """Connects to the weight server, and refuses one that holds another model."""
    assert options.address is not None
    name, folder = sources.served_name(target.path), target.folder()
    if options.name and not target.is_draft:
        name, folder = options.name, None  # The user chose other weights than the folder's.
    with ExitStack() as on_failure:
        client = WeightClient(options.address, name, **options.connection())
        on_failure.enter_context(client)
        is_hub_model = not os.path.isdir(target.path)
        if folder and is_hub_model and client.revision not in (None, folder.name):
            raise ValueError(
                f"{client.address} holds {name} at revision {client.revision}, "
                f"and the engine has the config of {folder.name}"
            )
        if folder:
            sources.require_own_weights(sources.served_weights(client), folder)
        on_failure.pop_all()
    return client


def require_one_checkpoint(model: torch.nn.Module) -> None:
    if getattr(model, "secondary_weights", ()):
        raise UnsupportedFeature("a model whose weights lie in several checkpoints")


def load_weights(
    model: torch.nn.Module,
    load: Callable[[NamedTensors], object],
    options: Options,
    target: Target,
    experts: ExpertClient | None = None,
) -> None:
    """Calls `load`, the engine's own routine for `model`, on all tensors but remote `experts`."""
    require_one_checkpoint(model)
    # Weights that are quantised as they arrive start on "meta", and may be read after `load`.
    deferred = any(weight.is_meta for weight in model.parameters())
    on_demand = (target.tp_size > 1 or not target.has_every_layer) and not deferred
    usages: dict[str, Usage] = {}
    with ExitStack() as stack:
        client = None if options.address is None else stack.enter_context(connect(options, target))
        if client:
            weights = sources.served_weights(client)
        else:
            folder = sources.config_folder(target.path, target.revision)
            weights = stack.enter_context(sources.open_weights(None, target.path, folder))
        holder = weights.place if client else target.path
        if experts:
            store = f"the expert store at {experts.address}"
            sources.require_own_store(experts, store, weights, target.folder())
        names = [name for name in weights.tensors if not (experts and is_expert_weight(name))]
        if client is None:
            source = _whole(weights.load(set(names).__contains__).items(), usages)
        elif on_demand:
            source = _on_demand(client, names, usages)
        else:
            source = _whole(client.stream(names, window=options.window), usages)
        with closing(source) as tensors:  # type: ignore[type-var]
            if target.is_draft:  # It may borrow the target's embeddings, or lie in its files.
                load(tensors)
                return
            with _check_all_written(model, options, holder), _explain_errors(usages, holder):
                load(tensors)
    # Only the first rank is sure of a full share, since padding falls to the last. Under pipeline
    # or expert parallelism no rank is, so unused tensors go unnoticed.
    if target.tp_rank == 0 and target.has_every_layer:
        spare = [*options.unused, "*rotary_emb.*", *["*lm_head.weight"] * target.ties_embeddings]
        for name in names:
            if not _matches(name, spare):
                _require_used(name, usages.get(name), target.tp_size, holder)


@dataclass
class Usage:
    """How many elements of a tensor the engine has used, over all its slices."""

    shape: Sequence[int]
    elements: int = 0


class ServedTensor(Tensor):
    """A tensor that is read when an engine first uses it, and then only the rows that it uses.

    An engine's loader narrows each whole tensor to its rank's share. Given one of these, it shows
    us that share, and whether it used the tensor at all, so we need no knowledge of the model.
    `read(rows)` gives that slice of the first axis, and `read(None)` the whole.
    """

    _read: Callable[[slice | None], Tensor]
    _usage: Usage
    _rows: slice | None
    _data: Tensor | None

    def __new__(
        cls,
        read: Callable[[slice | None], Tensor],
        dtype: torch.dtype,
        usage: Usage,
        rows: slice | None = None,
    ) -> "ServedTensor":
        shape = (rows.stop - rows.start, *usage.shape[1:]) if rows else usage.shape
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_HOST)
        tensor._read, tensor._usage, tensor._rows, tensor._data = read, usage, rows, None
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_DATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda x: x._used(x._fetch()), (args, kwargs or {}))
        return func(*args, **kwargs)

    def narrow(self, dim: Any, start: Any, length: Any) -> Tensor:
        if self._data is not None or dim != 0 or not 0 <= start <= start + length <= len(self):
            return self._used(self._fetch().narrow(dim, start, length))
        first = start + (self._rows.start if self._rows else 0)
        return ServedTensor(self._read, self.dtype, self._usage, slice(first, first + length))

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice) and index.step is None:
            rows = range(len(self))[index]
            return self.narrow(0, rows.start, len(rows))
        return self._used(self._fetch())[index]

    def _fetch(self) -> Tensor:
        if self._data is None:
            self._data = self._read(self._rows)
        return self._data

    def _used(self, part: Tensor) -> Tensor:
        self._usage.elements += part.numel()
        return part


def _whole(tensors: Iterable[tuple[str, Tensor]], usages: dict[str, Usage]) -> NamedTensors:
    """Wraps tensors that are here already, or that are read ahead of the engine."""

    def part(tensor: Tensor, rows: slice | None) -> Tensor:
        return tensor[rows] if rows else tensor

    for name, tensor in tensors:
        usages[name] = Usage(tensor.shape)
        yield name, ServedTensor(partial(part, tensor), tensor.dtype, usages[name])


def _on_demand(client: WeightClient, names: list[str], usages: dict[str, Usage]) -> NamedTensors:
    """Nothing is read ahead, since only the engine knows which rows this rank wants."""

    def read(name: str, rows: slice | None) -> Tensor:
        return client.load(name, rows={name: rows} if rows else None)[name]

    # A slice of zero rows costs no read, and shows the dtype and other axes as torch has them.
    empties = client.load(names, rows={x: slice(0) for x in names if client.tensors[x].shape})
    for name, empty in empties.items():
        usages[name] = Usage((*client.tensors[name].shape[:1], *empty.shape[1:]))
        yield name, ServedTensor(partial(read, name), empty.dtype, usages[name])


@contextmanager
def _explain_errors(usages: dict[str, Usage], holder: str) -> Iterator[None]:
    """Names the tensor, since an engine meets a wrong name or shape with a bare assertion."""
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
def _check_all_written(model: torch.nn.Module, options: Options, holder: str) -> Iterator[None]:
    """Fills the weights with a mark, since an engine would serve uninitialised memory.

    `options.padded` exempts weights, such as SGLang's qkv_proj and k_norm in Gemma 4's KV sharing.
    """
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
        is_loaded &= not hasattr(weight, "filled_by_slotwise")  # Remote experts fill these later.
        if is_loaded and weight.is_contiguous() and not _matches(name, options.padded):
            data = weight.data.view(-1).view(torch.uint8)
            yield name, data[: len(data) // 8 * 8].view(torch.int64)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _require_used(name: str, usage: Usage | None, tp_size: int, holder: str) -> None:
    if usage is None or (not usage.elements and all(usage.shape)):
        raise ValueError(
            f"{holder} has {name}, which the model did not use. If that is expected, "
            f'add "unused": ["{name}"] to --model-loader-extra-config; * matches any text'
        )
    if usage.elements * tp_size < math.prod(usage.shape):
        raise ValueError(
            f"{holder} does not fit this model: its {name}, of shape {list(usage.shape)}, "
            "is too large"
        )
