"""A model on the meta device, and the real one made from it and a source of tensors."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)

from slotwise.rdma.pack.model_config import layer_number
from slotwise.rdma.pack.quant_formats import Shipped
from slotwise.serving.hf.kv_scales import keep_kv_scales, kv_scales_in
from slotwise.serving.moe.dequantize import expand_in_place
from slotwise.serving.moe.expert_layers import experts_modules
from slotwise.serving.moe.sources import load_config
from slotwise.serving.moe.stacking import stack_in_place
from slotwise.serving.moe.weights import Weights


def auto_class_for(config: PreTrainedConfig) -> Any:
    """A multimodal wrapper loads whole, unless transformers has a class for its text alone."""
    kind = type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def on_the_host() -> torch.device:
    """transformers loads onto torch's default device, and would fill hollow experts in there."""
    return torch.device("cpu")


class Outline:
    """`model` has the class, settings and shapes, and takes no memory.

    Tensors in the forms `shipped` are expanded. With None, transformers' quantiser gets them.
    """

    def __init__(
        self, name: str, folder: Path, dtype: torch.dtype | str, shipped: Shipped | None
    ) -> None:
        config = load_config(folder)
        text = config.get_text_config()
        self._dtype = (config.dtype or text.dtype) if dtype == "auto" else dtype
        self._name, self._shipped = name, shipped
        if shipped:
            for each in (config, text):
                vars(each).pop("quantization_config", None)
        with torch.device("meta"):
            self.model = auto_class_for(config).from_config(config, trust_remote_code=False)
        self.model.name_or_path = name
        if (folder / "generation_config.json").exists():
            self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def filled(self, source: Weights, hollow: Collection[str] = ()) -> Any:
        """A real model, by way of transformers' loader, which renames, fuses and ties tensors.

        The loader allocates whatever it is not given, so each weight of the experts modules at
        the paths `hollow` is given as one element, repeated, and is not read from the source.
        """
        held = None
        if hollow:
            held = {layer_number(path) for path in experts_modules(self.model).keys() - hollow}
        with on_the_host():
            # Two allocations, so that the experts' is freed once transformers has fused them.
            tensors = source.all_but_experts() | source.experts(held)
            dtype: Any = self._dtype or _plain_dtype(tensors)
            faults = []
            if self._shipped:
                faults = expand_in_place(tensors, source.tensors, self._shipped, dtype)
                stack_in_place(tensors, self.model)
            for path in hollow:
                for key, weight in self.model.get_submodule(path).named_parameters(path):
                    tensors[key] = torch.zeros((), dtype=dtype).expand(weight.shape)
            return self._loaded(tensors, dtype, faults)

    def _loaded(self, tensors: dict[str, torch.Tensor], dtype: Any, faults: list[str]) -> Any:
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
        except RuntimeError as error:  # It cannot fuse experts if one of them was left out.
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


def _plain_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    floats = (
        t.dtype for name, t in tensors.items() if t.is_floating_point() and "scale" not in name
    )
    return next(dtype for dtype in floats if dtype.itemsize > 1)
