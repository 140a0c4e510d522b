"""`load_model`: a transformers model on the paged cache, with its weights here or on servers."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
from huggingface_hub.errors import HFValidationError
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import is_gptqmodel_available

from slotwise.rdma import ExpertClient, ExpertServer
from slotwise.rdma.pack.checkpoint import Checkpoint, ModelConfig
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.rdma.pack.quant_formats import (
    UNQUANTIZED,
    QuantFormat,
    UnknownScheme,
    from_quantization_config,
)
from slotwise.rdma.transport.address import EXPERT_PORT, WEIGHT_PORT, Address, Addresses
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attach import attach
from slotwise.serving.moe.cached_experts import count_slots
from slotwise.serving.moe.experts_modules import check_streamable, experts_modules
from slotwise.serving.moe.meta_model import MetaModel, auto_class_for, load_config
from slotwise.serving.moe.sources import Connection, config_folder, open_weights, require_own_store
from slotwise.serving.moe.streamed_experts import StreamedExperts, match_layers, stream_experts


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
    A model that we stream or dequantise stays on transformers' own cache, with a warning, if we
    refuse its attention.
    """
    if unknown := connection.keys() - Connection.__optional_keys__:
        raise TypeError(f"load_model() got an unexpected keyword argument {min(unknown)!r}")
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name is a hub name or a folder, not {name!r}")
    if weights is not None:
        Address.parse_all(weights, WEIGHT_PORT, "weights")
    name, dtype, device = os.path.expanduser(name), _dtype(dtype), _device(device)
    is_local = experts is None and weights is None
    # transformers asks the current GPU what it can run, and leaves MXFP4 experts on that GPU.
    current_gpu = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current_gpu, ExitStack() as on_failure:
        folder = quant = None
        # A local adapter has no config, and `from_pretrained` will report any other fault.
        with suppress(OSError, ValueError) if is_local else _wrap_hub_errors(name):
            folder = config_folder(name, revision)
        if folder and (experts is not None or should_dequantize(folder, device)):
            quant = _quant_format(folder)
        if not folder or (is_local and quant in (None, UNQUANTIZED)):
            model = _from_pretrained(name, folder, revision, dtype)
            attach(model.to(device))
            return model

        meta = MetaModel(name, folder, dtype, quant)
        if experts is None:
            with open_weights(weights, name, folder, **connection) as source:
                model = meta.load_weights(source)
        else:
            check_streamable(meta.model)
            client = on_failure.enter_context(_connect(experts, **connection))
            layers = match_layers(meta.model, client.manifest)
            top_k = getattr(meta.model.config.get_text_config(), "num_experts_per_tok", 1)
            slots = count_slots(expert_cache, client, top_k, device)
            with open_weights(weights, name, folder, **connection) as source:
                require_own_store(client, f"the expert store at {experts}", source, folder)
                model = meta.load_weights(source, skip=layers)
            streamed = StreamedExperts(client, slots, device, on_failure.pop_all(), model.dtype)
            on_failure.callback(streamed.close)
            stream_experts(model, layers, streamed)
            model.save_pretrained = partial(_save_without_experts, model)
        try:
            attach(model.to(device))
        except UnsupportedFeature as refusal:
            warnings.warn(f"{refusal}. The model runs on transformers' own cache", stacklevel=2)
        on_failure.pop_all()
    return model


def _from_pretrained(
    name: str, folder: Path | None, revision: str | None, dtype: torch.dtype | str
) -> Any:
    config = load_config(folder) if folder else None
    auto_class: Any = auto_class_for(config) if config else AutoModelForCausalLM
    with _wrap_hub_errors(name), torch.device("cpu"):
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
    return model


@contextmanager
def _connect(
    experts: Addresses | os.PathLike[str], **connection: Unpack[Connection]
) -> Iterator[ExpertClient]:
    """Connects to HOST:PORT, or to a loopback server of our own over a store's folder."""
    where = os.fspath(experts) if isinstance(experts, os.PathLike) else experts
    with ExitStack() as stack:
        if isinstance(where, str) and os.path.exists(os.path.expanduser(where)):
            where = stack.enter_context(ExpertServer(where, rails=None)).address
            connection |= {"transport": "tcp", "tls": None}
        elif ":" not in str(where):
            raise ValueError(f"experts={where!r} is neither an expert store's folder nor HOST:PORT")
        Address.parse_all(where, EXPERT_PORT, "experts")
        yield stack.enter_context(ExpertClient(where, **connection))


@contextmanager
def _wrap_hub_errors(name: str) -> Iterator[None]:
    """Names the argument in a failure to find the model."""
    if Path(name).is_dir():
        yield
        return
    if not name or name.startswith(("/", ".")) or Path(name).exists():
        raise OSError(f"name={name!r} is not a model's folder")
    try:
        yield
    except (OSError, HFValidationError) as fault:
        reason = str(fault).strip().partition("\n")[0]
        raise OSError(
            f"name={name!r} is no folder, and the hub did not give it: {reason}"
        ) from fault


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


def _quant_format(folder: Path) -> QuantFormat:
    try:
        return from_quantization_config(ModelConfig(folder).quantization)
    except UnknownScheme as unknown:
        raise UnsupportedFeature(unknown.feature, unknown.advice) from None


def should_dequantize(folder: Path, device: torch.device) -> bool:
    """Whether we dequantise a model with no expert store, or leave it to transformers."""
    method = (ModelConfig(folder).quantization or {}).get("quant_method", "")
    try:
        quant = _quant_format(folder)
    except UnsupportedFeature as refusal:
        # Given a method that it does not know, transformers would load the codes as weights.
        if method not in AUTO_QUANTIZATION_CONFIG_MAPPING and "bitsandbytes" not in str(refusal):
            raise
        return False
    if method in ("awq", "gptq") and is_gptqmodel_available():
        # With that library transformers keeps linear layers quantised, but not stacks of experts.
        return bool(experts_modules(MetaModel(str(folder), folder, "auto", quant).model))
    return not (device.type != "cpu" and method in ("fp8", "mxfp4") and _has_hub_kernel(method))


def _has_hub_kernel(method: str) -> bool:
    """transformers needs one to keep weights quantised, and for FP8 finds out only at run time.

    It can fetch one only if its `kernels` extra is installed.
    """
    from transformers.integrations import finegrained_fp8, hub_kernels

    try:
        if method == "fp8":
            finegrained_fp8.load_finegrained_fp8_kernel()
        else:
            hub_kernels.get_kernel("kernels-community/gpt-oss-triton-kernels", version=1)
    except Exception as fault:  # It may come from `kernels`, the network or the hub's code.
        warnings.warn(
            f"the {method} weights are expanded to their full size, since transformers could not "
            f"get its kernel from the hub: {fault}",
            stacklevel=1,
        )
        return False
    return True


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
