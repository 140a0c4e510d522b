"""Builds a transformers model on the meta device, and loads its weights from a `WeightSource`."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models import auto

from slotwise.rdma.pack.checkpoint import layer_number
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.rdma.pack.quant_formats import QuantFormat
from slotwise.serving.hf.pool import keep_kv_scales, kv_scales_in
from slotwise.serving.moe.dequantize import dequantize_in_place
from slotwise.serving.moe.experts_modules import as_linear, experts_modules
from slotwise.serving.moe.sources import WeightSource

_MATRIX = re.compile(r".*\.experts\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj\.weight")
_STACK = re.compile(r".*\.experts\.(?:gate_up|up|down)_proj\.weight")
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


class MetaModel:
    """`model` is on the meta device: it has the class, settings and shapes, and takes no memory.

    Tensors in the format `quant` are dequantised. None leaves them to transformers.
    """

    def __init__(
        self, name: str, folder: Path, dtype: torch.dtype | str, quant: QuantFormat | None
    ) -> None:
        config = load_config(folder)
        text = config.get_text_config()
        self._dtype = (config.dtype or text.dtype) if dtype == "auto" else dtype
        self._name, self._quant = name, quant
        if quant:
            for each in (config, text):
                vars(each).pop("quantization_config", None)
        with torch.device("meta"):
            self.model = auto_class_for(config).from_config(config, trust_remote_code=False)
        self.model.name_or_path = name
        if (folder / "generation_config.json").exists():
            self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def load_weights(self, source: WeightSource, skip: Collection[str] = ()) -> Any:
        """Returns a real model, from transformers' loader, which renames, fuses and ties tensors.

        The experts modules at the paths `skip` are not read. That loader allocates whatever it is
        not given, so each of their weights is given as one element, repeated.
        """
        kept = {layer_number(path) for path in experts_modules(self.model).keys() - skip}
        # transformers loads onto the default device, where it would expand those single elements.
        with torch.device("cpu"):
            # These are two allocations, so that the experts' is freed once they have been fused.
            tensors = source.load(lambda key: not is_expert_weight(key))
            tensors |= source.load(
                lambda key: is_expert_weight(key) and (not skip or layer_number(key) in kept)
            )
            dtype: Any = self._dtype or _checkpoint_dtype(tensors)
            faults = []
            if self._quant:
                faults = dequantize_in_place(tensors, source.tensors, self._quant, dtype)
                _stack_experts(tensors, self.model)
            for path in skip:
                for key, weight in self.model.get_submodule(path).named_parameters(path):
                    tensors[key] = torch.zeros((), dtype=dtype).expand(weight.shape)
            return self._from_state_dict(tensors, dtype, faults)

    def _from_state_dict(
        self, tensors: dict[str, torch.Tensor], dtype: Any, faults: list[str]
    ) -> Any:
        scales = kv_scales_in(tensors)
        self.model.config.dtype = dtype
        misfit = f"the weights do not fit the config of {self._name}"
        try:
            model, report = type(self.model).from_pretrained(
                None,
                config=self.model.config,
                generation_config=self.model.generation_config,
                state_dict=tensors,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except RuntimeError as error:  # transformers cannot fuse experts if one was dropped.
            if faults:
                raise ValueError(f"{misfit}: {faults[0]}") from error
            raise
        # transformers would carry on with random values.
        if wrong := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
            cause = faults[0] if faults else f"{min(wrong)} is missing or has another shape"
            raise ValueError(f"{misfit}: {cause}")
        keep_kv_scales(model, scales)
        model.name_or_path = model.config.name_or_path = self._name
        return model


def _checkpoint_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    floats = (
        t.dtype for name, t in tensors.items() if t.is_floating_point() and "scale" not in name
    )
    return next(dtype for dtype in floats if dtype.itemsize > 1)


def load_config(name: str | Path) -> PreTrainedConfig:
    """If transformers does not know the `model_type`, the class in `architectures` decides."""
    stated, _ = PreTrainedConfig.get_config_dict(name)
    if (model_type := stated.get("model_type")) in auto.CONFIG_MAPPING:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    architectures = stated.get("architectures") or []
    for architecture in architectures:
        model_class = getattr(transformers, str(architecture), None)
        if config_class := getattr(model_class, "config_class", None):
            stated.pop("auto_map", None)
            # transformers renames a checkpoint's tensors by the model type.
            stated["model_type"] = config_class.model_type
            return config_class.from_dict(stated, name_or_path=str(name))
    raise ValueError(
        f"{name} has model_type {model_type!r} and architectures {architectures!r}, which "
        f"transformers {transformers.__version__} does not know. A newer one may; slotwise never "
        "runs a model's own code"
    )


def auto_class_for(config: PreTrainedConfig) -> Any:
    """A multimodal wrapper loads whole, unless transformers has a class for its text alone."""
    is_multimodal = type(config) in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and type(config) not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        return auto.AutoModelForImageTextToText
    return auto.AutoModelForCausalLM


def _stack_experts(tensors: dict[str, torch.Tensor], model: PreTrainedModel) -> None:
    """Stacks experts in place, where transformers has no rule for the way that they were saved.

    Quantisers know only linear layers, so they save each stack, or each expert's part, as one.
    """
    for name in list(filter(_STACK.fullmatch, tensors)):
        tensors[name.removesuffix(".weight")] = tensors.pop(name)
    rules = get_model_conversion_mapping(model)
    if any("experts.*" in pattern for rule in rules for pattern in rule.source_patterns):
        return
    saved = {
        (layer_number(match[0]), int(match["expert"]), match["projection"]): match[0]
        for match in filter(None, map(_MATRIX.fullmatch, tensors))
    }
    for path, module in experts_modules(model).items():
        if not getattr(module, "is_concatenated", True):
            continue
        layer, transposed = layer_number(path), getattr(module, "is_transposed", True)
        for key in _PROJECTIONS.keys() & dict(module.named_parameters()):
            projections = _PROJECTIONS[key]
            experts, rows, columns = as_linear(module, key).shape
            names = [saved.get((layer, e, p), "") for e in range(experts) for p in projections]
            shape = (rows // len(projections), columns)
            if all(name in tensors and tensors[name].shape == shape for name in names):
                joined = torch.cat([tensors.pop(name) for name in names]).view(-1, rows, columns)
                tensors[f"{path}.{key}"] = joined.mT.contiguous() if transposed else joined
