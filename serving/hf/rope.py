"""How far a model's positions reach, and whether its rotary frequencies stay constant."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

MAX_CONTEXT = 2**20


@dataclass(frozen=True)
class DynamicRope:
    """Frequencies that depend on the longest position in a forward pass."""

    constant_length: int  # up to here, they do not change
    switches: bool  # LongRoPE changes once, and keys cached before then must be recomputed


def dynamic_rope(model: PreTrainedModel) -> DynamicRope | None:
    for kind, parameters in _scalings(model):
        if kind == "longrope":
            return DynamicRope(parameters["original_max_position_embeddings"], switches=True)
        if "dynamic" in kind:
            return DynamicRope(_positions(model), switches=False)
    return None


def context_length(model: PreTrainedModel) -> int | None:
    """Model cards have users add YaRN to a config, and leave its count of positions as it is."""
    lengths = [_positions(model)]
    for kind, parameters in _scalings(model):
        if kind == "yarn":
            original = parameters.get("original_max_position_embeddings") or lengths[0]
            lengths.append(int(original * (parameters.get("factor") or 1)))
    return max(lengths) or None


def longest_context(model: PreTrainedModel) -> int:
    """The most that a user may ask for. Configs do not say if they count a linear stretch."""
    if (rope := dynamic_rope(model)) and not rope.switches:
        return MAX_CONTEXT
    factors = (parameters["factor"] for kind, parameters in _scalings(model) if kind == "linear")
    return min(int((context_length(model) or MAX_CONTEXT) * max([1, *factors])), MAX_CONTEXT)


def _positions(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0


def _scalings(model: PreTrainedModel) -> list[tuple[str, dict[str, Any]]]:
    """There is one set of parameters for the model, or one for each type of layer."""
    parameters = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    sets = [one for one in [parameters, *parameters.values()] if isinstance(one, dict)]
    return [(one.get("rope_type", ""), one) for one in sets]
