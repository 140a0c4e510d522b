"""What a model's generation config asks of greedy decoding: we apply it, or refuse it by name."""

from typing import Any, NamedTuple

from transformers import GenerationConfig

from slotwise.serving.engine.arguments import checked_repetition_penalty
from slotwise.serving.errors import UnsupportedFeature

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
        """`generate` ignores those that have no logit."""
        return sorted(token for token in self.suppress_tokens if 0 <= token < vocabulary)


def generation_defaults(model: Any) -> GenerationDefaults:
    config = model.generation_config
    if names := refused_settings(config):
        advice = "; ".join(f"model.generation_config.{name} = None" for name in names)
        raise UnsupportedFeature(
            f"the generation config's {' and '.join(names)} in the engine",
            f"use attach, or set {advice}",
        )
    eos, penalty, suppressed = (
        config.eos_token_id,
        config.repetition_penalty,
        config.suppress_tokens,
    )
    return GenerationDefaults(
        [eos] if isinstance(eos, int) else eos or [],
        checked_repetition_penalty(1.0 if penalty is None else penalty),
        frozenset(map(int, () if suppressed is None else suppressed)),
    )


def refused_settings(config: GenerationConfig) -> list[str]:
    """Those that would change greedy tokens, and that we do not apply."""
    names = [name for name in _REFUSED if _is_on(name, getattr(config, name, None))]
    return names + ["cache_implementation"] * (config.cache_implementation == "quantized")


def _is_on(name: str, value: Any) -> bool:
    return value is not False and value not in (None, [], {}, _NEUTRAL.get(name))
