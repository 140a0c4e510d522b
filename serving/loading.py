"""`load_model`: a transformers model on the paged cache."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from slotwise.serving.attachment import attach


def load_model(
    name: str,
    *,
    experts: str | None = None,
    expert_cache: int | str = "25%",
    weights: str | None = None,
    dtype: torch.dtype | str = "auto",
    device: torch.device | str = "cpu",
) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    attach(model.to(device))
    return model
