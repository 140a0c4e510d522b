"""Reads a model's context length from its config, and whether its RoPE frequencies change."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

MAX_CONTEXT = 2**20


@dataclass(frozen=True)
class DynamicRope:
    """RoPE whose frequencies depend on the largest position in a forward pass."""

    constant_length: int  # They do not change up to this length.
    switches: bool  # LongRoPE changes once, and keys cached before then must be recomputed.


def dynamic_rope(model: PreTrainedModel) -> DynamicRope | None:
    for kind, parameters in _scalings(model):
        if kind == "longrope":
            return DynamicRope(parameters["original_max_position_embeddings"], switches=True)
        if "dynamic" in kind:
            return DynamicRope(_positions(model), switches=False)
    return None


def context_length(model: PreTrainedModel) -> int | None:
    """Users add YaRN to a config, as model cards say, and leave `max_position_embeddings` alone."""
    lengths = [_positions(model)]
    for kind, parameters in _scalings(model):
        if kind == "yarn":
            original = parameters.get("original_max_position_embeddings") or lengths[0]
            lengths.append(int(original * (parameters.get("factor") or 1)))
    return max(lengths) or None


def longest_context(model: PreTrainedModel) -> int:
    """Returns the upper limit of `max_seq_len`. A config's length may omit linear scaling."""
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
