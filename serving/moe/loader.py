"""`load_model`: a transformers model on the paged cache, with its weights here or elsewhere."""

import os
import warnings
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import is_gptqmodel_available

from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.model_config import ModelConfig
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.rdma.pack.quant_formats import PLAIN, Shipped, UnknownScheme, shipped_as
from slotwise.rdma.transport.address import WEIGHT_PORT, Address, Addresses
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attachment import attach
from slotwise.serving.moe.cached_experts import count_slots
from slotwise.serving.moe.expert_layers import (
    experts_modules,
    holds_experts,
    place_layers,
    ready_to_stream,
)
from slotwise.serving.moe.matching import require_own_store
from slotwise.serving.moe.meta_model import Outline, auto_class_for, on_the_host
from slotwise.serving.moe.sources import (
    Connection,
    config_folder,
    expert_client,
    finding,
    load_config,
    open_weights,
)
from slotwise.serving.moe.streamed_experts import StreamedExperts, stream_experts


def load_model(
    name: str | os.PathLike[str],
    *,
    experts: Addresses | os.PathLike[str] | None = None,
    expert_cache: int | str = "25%",
    weights: Addresses | None = None,
    dtype: torch.dtype | str = "auto",
    device: torch.device | str = "cpu",
    revision: str | None = None,
    **connection: Unpack[Connection],
) -> PreTrainedModel:
    """A causal language model from a hub name or a folder, attached and in eval mode.

    experts:      an expert server's HOST:PORT, or a store's folder. The model then holds only
                  `expert_cache` of its experts: bytes, "2GiB", or "25%" of them.
    weights:      a weight server's HOST:PORT, for every tensor that `experts` does not give.
    connection:   `transport`, `timeout`, `rails` and `tls`, for all servers.

    A list of addresses, or text with commas between them, names shards and replicas in any order.
    A model that we stream or expand stays on transformers' own cache, with a warning, if we
    refuse its attention.
    """
    if unknown := connection.keys() - Connection.__optional_keys__:
        raise TypeError(f"load_model() got an unexpected keyword argument {min(unknown)!r}")
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name is a hub name or a folder, not {name!r}")
    if weights is not None:
        Address.parse_all(weights, WEIGHT_PORT, "weights")
    name, dtype, device = os.path.expanduser(name), _dtype(dtype), _device(device)
    # transformers asks the current card what it can run, and puts MXFP4 experts there for good.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return _load(name, experts, expert_cache, weights, dtype, device, revision, connection)


def _load(
    name: str,
    experts: Addresses | os.PathLike[str] | None,
    expert_cache: int | str,
    weights: Addresses | None,
    dtype: torch.dtype | str,
    device: torch.device,
    revision: str | None,
    connection: Connection,
) -> PreTrainedModel:
    if experts is None and weights is None:
        return _local_model(name, revision, dtype, device)

    with finding(name):
        folder = config_folder(name, revision)
    if experts is None:
        outline = Outline(name, folder, dtype, _ours_to_expand(folder, device))
        with open_weights(weights, name, folder, **connection) as source:
            model = outline.filled(source)
        _attach_if_possible(model.to(device))
        return model

    outline = Outline(name, folder, dtype, _shipped(folder))
    experts_modules(outline.model)  # its refusals need no connection
    with ExitStack() as on_failure:
        client = on_failure.enter_context(expert_client(experts, **connection))
        layers = place_layers(outline.model, client.manifest)
        top_k = getattr(outline.model.config.get_text_config(), "num_experts_per_tok", 1)
        slots = count_slots(expert_cache, client, top_k, device)
        with open_weights(weights, name, folder, **connection) as source:
            require_own_store(client, f"the expert store at {experts}", source, folder)
            model = outline.filled(source, hollow=[layer.path for layer in layers])
        streamed = StreamedExperts(client, slots, device, on_failure.pop_all(), model.dtype)
        on_failure.callback(streamed.close)
        stream_experts(model, ready_to_stream(model, layers), streamed)
        model.save_pretrained = partial(_save_without_experts, model)
        _attach_if_possible(model.to(device))
        on_failure.pop_all()
    return model


def _local_model(
    name: str, revision: str | None, dtype: torch.dtype | str, device: torch.device
) -> Any:
    auto_class: Any = AutoModelForCausalLM
    folder = config = None
    with suppress(OSError, ValueError):  # an adapter has none; of other faults transformers tells
        folder = config_folder(name, revision)
    if folder:
        if (shipped := _ours_to_expand(folder, device)) not in (None, PLAIN):
            with open_weights(None, name, folder) as source:
                model = Outline(name, folder, dtype, shipped).filled(source)
            _attach_if_possible(model.to(device), stacklevel=5)
            return model
        config = load_config(folder)
        auto_class = auto_class_for(config)
    with finding(name), on_the_host():
        model, report = auto_class.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            revision=revision,
            trust_remote_code=False,
            output_loading_info=True,
        )
    # A streamed model is saved without its experts, and transformers would make up random ones.
    if missing := sorted(filter(is_expert_weight, report["missing_keys"])):
        raise ValueError(f"{name} has no {missing[0]}: name the store that holds its experts")
    attach(model.to(device))
    return model


def _save_without_experts(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """A streamed model has no experts to write, so it must not replace files that have them."""
    saves_only_its_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if not saves_only_its_adapter and any(Path(save_directory).glob("model*.safetensors")):
        replaced = Checkpoint(save_directory, partial=True).tensors
        if any(map(is_expert_weight, replaced)):
            raise ValueError(
                f"{save_directory} holds experts, which saving a streamed model there would "
                "delete: choose another folder"
            )
    type(model).save_pretrained(model, save_directory, *args, **kwargs)


def _shipped(folder: Path) -> Shipped:
    try:
        return shipped_as(ModelConfig(folder).quantization)
    except UnknownScheme as unknown:
        raise UnsupportedFeature(unknown.feature, unknown.advice) from None


def _ours_to_expand(folder: Path, device: torch.device) -> Shipped | None:
    """For a model that is held whole. None leaves it to one of transformers' quantisers."""
    method = (ModelConfig(folder).quantization or {}).get("quant_method", "")
    try:
        shipped = _shipped(folder)
    except UnsupportedFeature as refusal:
        # Given a method that it does not know, transformers would load the codes as weights.
        if method not in AUTO_QUANTIZATION_CONFIG_MAPPING and "bitsandbytes" not in str(refusal):
            raise
        return None
    if method in ("awq", "gptq") and is_gptqmodel_available():
        # With that library transformers keeps linear layers small, but stacks of experts are none.
        modules = Outline(str(folder), folder, "auto", shipped).model.modules()
        return shipped if any(map(holds_experts, modules)) else None
    if device.type != "cpu" and method in ("fp8", "mxfp4") and _has_hub_kernel(method):
        return None
    return shipped


def _has_hub_kernel(method: str) -> bool:
    """transformers needs one to keep weights small, and for FP8 looks only in a forward pass."""
    from transformers.integrations import finegrained_fp8, hub_kernels

    try:
        if method == "fp8":
            finegrained_fp8.load_finegrained_fp8_kernel()
        else:
            hub_kernels.get_kernel("kernels-community/gpt-oss-triton-kernels", version=1)
    except Exception as fault:  # of the `kernels` package, the network, or the hub's own code
        warnings.warn(
            f"the {method} weights are expanded to their full size, since transformers could not "
            f"get its kernel from the hub: {fault}",
            stacklevel=1,
        )
        return False
    return True


def _attach_if_possible(model: Any, stacklevel: int = 4) -> None:
    try:
        attach(model)
    except UnsupportedFeature as refusal:
        warnings.warn(
            f"{refusal}. The model runs on transformers' own cache", stacklevel=stacklevel
        )


def _dtype(dtype: torch.dtype | str) -> torch.dtype | str:
    found: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if not (found in ("auto", None) or isinstance(found, torch.dtype | dict)):
        raise ValueError(f'dtype={dtype!r} is neither "auto" nor a dtype, such as "bfloat16"')
    return found


def _device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f'device={device!r} is not a device, such as "cpu" or "cuda:0"') from None
