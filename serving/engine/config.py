"""The engine's options, and the settings that it takes from a model's generation config."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedModel

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.serving.engine.request import checked_repetition_penalty
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.inspection import ModelInfo
from slotwise.serving.hf.rope import MAX_CONTEXT, context_length, dynamic_rope, longest_context

_CACHE_OPTIONS = (
    "num_pages", "memory", "kernels", "decode", "cascade", "layout",
    "kv_dtype", "k_scale", "v_scale",
)  # fmt: skip


@dataclass
class EngineConfig:
    """The arguments of `Engine`, checked, and lowered to what the model allows."""

    max_batch: int
    max_seq_len: int
    page_size: int
    prefill_tokens: int
    share_prefixes: bool
    capture: bool
    burst: int | None
    draft_tokens: int
    compile: bool
    cache_options: dict[str, Any]
    rope_switch: int | None = None  # LongRoPE changes its frequencies at this length.

    def __post_init__(self) -> None:
        if unknown := self.cache_options.keys() - _CACHE_OPTIONS:
            raise TypeError(f"Engine() got an unexpected keyword argument {min(unknown)!r}")
        self.max_batch = whole_number("max_batch", self.max_batch, 1, 4096)
        self.page_size = whole_number("page_size", self.page_size, 1)
        self.prefill_tokens = whole_number("prefill_tokens", self.prefill_tokens, 1)
        self.share_prefixes = true_or_false("share_prefixes", self.share_prefixes)
        self.capture = true_or_false("capture", self.capture)
        self.burst = None if self.burst is None else whole_number("burst", self.burst, 1)
        most_drafts = MAX_TOKENS_PER_ROW - 1
        self.draft_tokens = whole_number("draft_tokens", self.draft_tokens, 0, most_drafts)

    @property
    def pool_sizes(self) -> dict[str, int]:
        return {
            "max_slots": self.max_batch,
            "max_seq_len": self.max_seq_len,
            "page_size": self.page_size,
            "max_step_tokens": self.prefill_tokens + self.max_batch * (1 + self.draft_tokens),
        }

    def fit_model(self, model: PreTrainedModel, info: ModelInfo) -> None:
        """Switches off, with a warning, whatever would give this model wrong tokens."""
        self.max_seq_len = whole_number("max_seq_len", self.max_seq_len, 1, longest_context(model))
        rope = dynamic_rope(model)
        if rope and self.max_seq_len > rope.constant_length:
            # Frequencies follow a pass's last position, so no pass may mix or split prompts.
            drafts = ", with no drafts" if self.draft_tokens else ""
            self.max_batch, self.prefill_tokens = 1, self.max_seq_len
            self.share_prefixes, self.draft_tokens = False, 0
            self.rope_switch = rope.constant_length if rope.switches else None
            cause = f"RoPE is dynamic past {rope.constant_length:,} tokens"
            warnings.warn(f"one request at a time{drafts}: {cause}", stacklevel=3)
        # Recurrent state can neither start from a prefix's pages nor be rolled back.
        features = {"prefix sharing": self.share_prefixes, "drafts": self.draft_tokens}
        if info.mixers and (lost := " or ".join(name for name, on in features.items() if on)):
            self.share_prefixes, self.draft_tokens = False, 0
            warnings.warn(f"no {lost}: the model has recurrent layers", stacklevel=3)


def default_max_seq_len(model: PreTrainedModel) -> int:
    rope = dynamic_rope(model)
    return min(rope.constant_length if rope else context_length(model) or 8192, MAX_CONTEXT)


_APPLIED = {"eos_token_id", "repetition_penalty", "suppress_tokens"}
# These concern sampling, beams, speed or the form of the result, or `submit` replaces them. Any
# setting that is listed nowhere is refused, so one that transformers adds is not ignored.
_HARMLESS = {
    "max_length", "max_new_tokens", "pad_token_id", "bos_token_id", "decoder_start_token_id",
    "do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff",
    "eta_cutoff", "renormalize_logits",
    "early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory",
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
    "compile_config", "disable_compile", "continuous_batching_config",
    "num_return_sequences", "output_attentions", "output_hidden_states", "output_scores",
    "output_logits", "return_dict_in_generate",
    "use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash",
}  # fmt: skip
# Besides None, False and an empty list, these values switch a setting off.
_NEUTRAL = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
}
_REFUSED = sorted(vars(GenerationConfig()).keys() - _APPLIED - _HARMLESS)


class GenerationDefaults(NamedTuple):
    stop_tokens: list[int]
    repetition_penalty: float
    suppress_tokens: frozenset[int]

    def suppressed_in(self, vocabulary: int) -> list[int]:
        """Leaves out the tokens that have no logit, as `model.generate` does."""
        return sorted(token for token in self.suppress_tokens if 0 <= token < vocabulary)


def generation_defaults(model: Any) -> GenerationDefaults:
    """Returns the settings that we apply, and refuses by name any other that affects tokens."""
    config = model.generation_config
    if names := refused_settings(config):
        advice = "; ".join(f"model.generation_config.{name} = None" for name in names)
        raise UnsupportedFeature(
            f"the generation config's {' and '.join(names)} in the engine",
            f"use attach, or set {advice}",
        )
    eos, penalty = config.eos_token_id, config.repetition_penalty
    return GenerationDefaults(
        [eos] if isinstance(eos, int) else eos or [],
        checked_repetition_penalty(1.0 if penalty is None else penalty),
        frozenset(map(int, () if config.suppress_tokens is None else config.suppress_tokens)),
    )


def refused_settings(config: GenerationConfig) -> list[str]:
    """Names the settings that would change greedy tokens, and that we do not apply."""
    names = [name for name in _REFUSED if _is_on(name, getattr(config, name, None))]
    return names + ["cache_implementation"] * (config.cache_implementation == "quantized")


def _is_on(name: str, value: Any) -> bool:
    return value is not False and value not in (None, [], {}, _NEUTRAL.get(name))
