"""Rotary embeddings whose frequencies depend on the longest position in a forward pass."""

from dataclasses import dataclass

from transformers import PreTrainedModel


@dataclass(frozen=True)
class DynamicRope:
    steady_length: int  # up to here, the frequencies are constant
    switches: bool  # LongRoPE changes once, and keys cached before then must be recomputed


def dynamic_rope(model: PreTrainedModel) -> DynamicRope | None:
    config = model.config.get_text_config(decoder=True)
    parameters = getattr(config, "rope_parameters", None) or {}
    # There is one set for the model, or one for each type of layer.
    for one in [parameters, *parameters.values()]:
        kind = one.get("rope_type", "") if isinstance(one, dict) else ""
        if kind == "longrope":
            return DynamicRope(one["original_max_position_embeddings"], switches=True)
        if "dynamic" in kind:
            return DynamicRope(config.max_position_embeddings, switches=False)
    return None
