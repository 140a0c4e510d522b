"""Builds a `PagedKvCache` that fits a model, with the FP8 scales of the model's checkpoint."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import cached_file

from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.checks import MAX_SEQ_LEN
from slotwise.kvcache.config import LayerGroups
from slotwise.kvcache.sizes import free_memory, parse_size
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.inspection import inspect_model

# llm-compressor, ModelOpt and Quark name scales like this. One `kv_scale` serves both K and V.
_SCALE = re.compile(
    r"(?P<stack>.*?)\.(?P<layer>\d+)\..*\b(?P<kinds>k|v|kv)_(scale|proj\.output_scale)"
)


def new_pool(model: PreTrainedModel, **options: Any) -> PagedKvCache:
    """In FP8, scales that are not among the `options` come from the model's checkpoint."""
    info = inspect_model(model)
    check_memory(options.get("memory"))
    is_fp8 = options.get("kv_dtype") == torch.float8_e4m3fn
    if is_fp8 and not options.keys() >= {"k_scale", "v_scale"}:
        options = layer_scales(model, info.layer_indices) | options
    try:
        with inference():
            return PagedKvCache.for_layers(
                info.layers, dtype=model.dtype, device=model.device, **options
            )
    except (MemoryError, torch.OutOfMemoryError) as error:
        size = "num_pages" if options.get("memory") is None else "memory"
        kind = MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError
        raise kind(f"a pool of {size}={options[size]!r} does not fit on {model.device}") from error


def check_memory(memory: int | str | None, name: str = "memory") -> None:
    try:
        if memory is not None:
            parse_size(memory, whole=2**40)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def default_budget(device: torch.device) -> int:
    """The pool gets half of the free memory, which leaves the rest for activations."""
    return free_memory(device) // 2


def affordable_pages(
    model: PreTrainedModel,
    page_size: int,
    budget: int | None = None,
    kv_dtype: torch.dtype | None = None,
    **sizes: Any,
) -> int:
    """Returns the number of pages that fill `budget` bytes, or the default budget.

    If `sizes` has the pool's `max_slots` and `max_step_tokens`, windowed layers count for less.
    """
    sizes = {"max_slots": 1, "max_seq_len": MAX_SEQ_LEN} | sizes
    groups = LayerGroups(inspect_model(model).layers, page_size, **sizes)
    budget = default_budget(model.device) if budget is None else budget
    return max(1, groups.pages_in(budget, (kv_dtype or model.dtype).itemsize))


def kv_scales_in(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """If each head has a scale, the layer takes the largest, which clamps no head."""
    return {
        name: tensor.float().max().item()
        for name, tensor in tensors.items()
        if _SCALE.fullmatch(name)
    }


def keep_kv_scales(model: PreTrainedModel, scales: dict[str, float]) -> None:
    """Stores the scales on a model whose checkpoint is not on this host."""
    vars(model)["_slotwise_kv_scales"] = scales


def layer_scales(model: PreTrainedModel, indices: Sequence[int]) -> dict[str, list[float]]:
    """Returns `k_scale` and `v_scale` for these layers. A layer without a scale gets 1."""
    scales = kv_scales_in(model.state_dict()) or vars(model).get("_slotwise_kv_scales")
    stacks: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    for name, scale in (_read_from_files(model) if scales is None else scales).items():
        if match := _SCALE.fullmatch(name):
            stacks[match["stack"]] |= {(k, int(match["layer"])): scale for k in match["kinds"]}
    # A vision tower or a draft head may have scales too.
    whole = [stack for stack in stacks.values() if len(stack) == 2 * len(set(indices))]
    if len(stacks) > 1 and len(whole) != 1:
        raise ValueError(
            f"the checkpoint has KV scales under {' and '.join(stacks)}: "
            "pass the decoder's as k_scale and v_scale"
        )
    found = next(iter(whole or stacks.values()), {})
    return {f"{k}_scale": [found.get((k, i), 1.0) for i in indices] for k in "kv"}


def _read_from_files(model: PreTrainedModel) -> dict[str, float]:
    """transformers drops the scales as it loads a model."""
    if not model.name_or_path:  # The model was made in memory.
        return {}
    found = [kv_scales_in(dict(_tensors(each, _SCALE.fullmatch))) for each in _checkpoints(model)]
    if found and all(scales == found[0] for scales in found):
        return found[0]
    warnings.warn(
        f"cannot find the safetensors files that {model.name_or_path} was loaded from, so the FP8 "
        "cache has scales of 1: if the checkpoint has others, pass them as k_scale and v_scale",
        stacklevel=2,
    )
    return {}


def _checkpoints(model: PreTrainedModel) -> list[Checkpoint]:
    """Returns the checkpoints that the model may have been loaded from."""
    name, where = str(model.name_or_path), vars(model).get("_slotwise_files")
    if where and "variant" in where:  # A Checkpoint would read the plain files beside it.
        return []
    with suppress(OSError, ValueError):
        if where is not None or Path(name).is_dir():
            config = cached_file(name, "config.json", local_files_only=True, **where or {})
            return [Checkpoint(Path(config).parent)] if config else []
        # It was loaded before our import, so only its weights tell which revision it is.
        repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        folders = {file.parent for file in repo.glob("snapshots/**/*.safetensors")}
        return [each for each in map(Checkpoint, folders) if _holds_weights_of(model, each)]
    return []


def _holds_weights_of(model: PreTrainedModel, checkpoint: Checkpoint) -> bool:
    weights = model.state_dict()
    shared = weights.keys() & checkpoint.tensors.keys()
    stored = _tensors(checkpoint, shared.__contains__)
    return bool(shared) and all(
        torch.equal(t.to(weights[name]), weights[name]) for name, t in stored
    )


def _tensors(
    checkpoint: Checkpoint, is_wanted: Callable[[str], object]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name in filter(is_wanted, checkpoint.tensors):
        with safe_open(checkpoint.shards[checkpoint.tensors[name].shard_index], "pt") as shard:
            yield name, shard.get_tensor(name)
