"""The scales that a checkpoint gives for an FP8 KV cache. transformers drops them as it loads."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import cached_file

from slotwise.rdma.pack.checkpoint import Checkpoint

# As llm-compressor, ModelOpt and Quark write them. One `kv_scale` serves both K and V.
_SCALE = re.compile(
    r"(?P<stack>.*?)\.(?P<layer>\d+)\..*\b(?P<kinds>k|v|kv)_(scale|proj\.output_scale)"
)


def kv_scales_in(tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Where each head has a scale, the largest stands for the layer: it clamps no head."""
    return {
        name: tensor.float().max().item()
        for name, tensor in tensors.items()
        if _SCALE.fullmatch(name)
    }


def keep_kv_scales(model: PreTrainedModel, scales: dict[str, float]) -> None:
    """For a model whose checkpoint is not on this host."""
    vars(model)["_slotwise_kv_scales"] = scales


def layer_scales(model: PreTrainedModel, numbers: Sequence[int]) -> dict[str, list[float]]:
    """The cache's arguments `k_scale` and `v_scale`, for these layers. One that has none gets 1."""
    scales = kv_scales_in(model.state_dict()) or vars(model).get("_slotwise_kv_scales")
    stacks: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    for name, scale in (_read_from_files(model) if scales is None else scales).items():
        if match := _SCALE.fullmatch(name):
            stacks[match["stack"]] |= {(k, int(match["layer"])): scale for k in match["kinds"]}
    # A vision tower or a draft head may have scales too.
    whole = [stack for stack in stacks.values() if len(stack) == 2 * len(set(numbers))]
    if len(stacks) > 1 and len(whole) != 1:
        raise ValueError(
            f"the checkpoint has KV scales under {' and '.join(stacks)}: "
            "pass the decoder's as k_scale and v_scale"
        )
    found = next(iter(whole or stacks.values()), {})
    return {f"{k}_scale": [found.get((k, i), 1.0) for i in numbers] for k in "kv"}


def _read_from_files(model: PreTrainedModel) -> dict[str, float]:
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
    """Those that the model may have been loaded from."""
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
