"""`load_model`: a transformers model on the paged cache, with its weights here or elsewhere."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from slotwise.serving.attachment import attach
from slotwise.serving.expert_layers import experts_modules, place_layers
from slotwise.serving.experts import StreamedExperts, count_slots, stream_experts
from slotwise.serving.sources import (
    Connection,
    Identity,
    config_folder,
    expert_client,
    open_weights,
)


def load_model(
    name: str | os.PathLike[str],
    *,
    experts: str | os.PathLike[str] | None = None,
    expert_cache: int | str = "25%",
    weights: str | None = None,
    dtype: torch.dtype | str = "auto",
    device: torch.device | str = "cpu",
    revision: str | None = None,
    **connection: Unpack[Connection],
) -> PreTrainedModel:
    """A causal language model from a hub name or a folder, attached and in eval mode.

    experts:      an expert server's HOST:PORT, or a store's folder. The model then holds only
                  `expert_cache` of its experts: bytes, "2GiB", or "25%" of them.
    weights:      a weight server's HOST:PORT, for every tensor that `experts` does not give.
    connection:   `transport`, `timeout`, `rails` and `tls`, for both servers.
    """
    if unknown := connection.keys() - Connection.__optional_keys__:
        raise TypeError(f"load_model() got an unexpected keyword argument {min(unknown)!r}")
    name, device = os.path.expanduser(name), torch.device(device)
    if experts is None and weights is None:
        model: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, revision=revision, trust_remote_code=False
        )
        return _attached(model, device)

    folder = config_folder(name, revision)
    outline = _outline(name, folder, dtype)
    if experts is None:
        with open_weights(weights, name, folder, **connection) as source:
            # Two allocations, so that the experts' is freed once transformers has fused them.
            tensors = source.all_but_experts() | source.experts()
        return _attached(_filled(outline, tensors, hollow={}), device)

    modules = experts_modules(outline)
    with ExitStack() as on_failure:
        client, store = on_failure.enter_context(expert_client(experts, **connection))
        layers = place_layers(outline, store)
        top_k = getattr(outline.config, "num_experts_per_tok", 1)
        slots = count_slots(expert_cache, client, top_k, device)
        with open_weights(weights, name, folder, **connection) as source:
            stored = Identity(store.model, store.revision, store.fingerprint)
            source.identity.require(stored, f"the expert store at {experts}")
            model = _filled(outline, source.all_but_experts(), hollow=modules)
        streamed = StreamedExperts(client, slots, device, on_failure.pop_all())
        on_failure.callback(streamed.close)
        stream_experts(model, layers, streamed)
        _attached(model, device)
        on_failure.pop_all()
    return model


def _attached(model: Any, device: torch.device) -> PreTrainedModel:
    attach(model.to(device))
    return model


def _outline(name: str, folder: Path, dtype: torch.dtype | str) -> PreTrainedModel:
    """The model on the meta device: its class, settings and shapes, and no memory."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = name
    wanted = config.dtype if dtype == "auto" else dtype
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    outline.config.dtype = getattr(torch, wanted) if isinstance(wanted, str) else wanted
    if (folder / "generation_config.json").exists():
        outline.generation_config = GenerationConfig.from_pretrained(folder)
    return outline


def _filled(
    outline: Any, tensors: dict[str, torch.Tensor], hollow: dict[str, torch.nn.Module]
) -> PreTrainedModel:
    """A real model, by way of transformers' loader, which renames, fuses and ties tensors.

    The loader allocates whatever it is not given, so each weight of the `hollow` modules is given
    as one element, repeated.
    """
    dtype = outline.config.dtype or next(t.dtype for t in tensors.values() if t.is_floating_point())
    for path, module in hollow.items():
        for key, weight in module.named_parameters(path):
            tensors[key] = torch.zeros((), dtype=dtype).expand(weight.shape)
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        generation_config=outline.generation_config,
        state_dict=tensors,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers would carry on with random values.
    if wrong := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        raise ValueError(
            f"the weights do not fit the config of {outline.name_or_path}: "
            f"{min(wrong)} is missing or has another shape"
        )
    model.name_or_path = model.config.name_or_path = outline.name_or_path
    return model
