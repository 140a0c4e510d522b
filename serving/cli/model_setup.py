"""The steps of `slotwise generate` that need torch and transformers, which are slow to import."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.models.auto import tokenization_auto
from transformers.utils import cached_file

from slotwise.serving.engine.config import refused_settings
from slotwise.serving.hf.pool import affordable_pages
from slotwise.serving.hf.rope import longest_context
from slotwise.serving.moe.meta_model import load_config

MAX_BATCH = 256
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def apply_generation_options(model: Any, repetition_penalty: float | None, ignore: bool) -> None:
    if ignore:
        model.generation_config = GenerationConfig(
            eos_token_id=model.generation_config.eos_token_id
        )
    if names := refused_settings(model.generation_config):
        raise ValueError(
            f"the model's generation config sets {' and '.join(names)}, which this command cannot "
            "apply: pass --ignore-generation-config"
        )
    if repetition_penalty is not None:
        model.generation_config.repetition_penalty = repetition_penalty


def reserve_a_core_for_transfers() -> None:
    """Otherwise torch's parallel operations wait for a thread that the transfers displaced."""
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))


def choose_dtype(name: str, device: str, config: Any, streamed: bool) -> torch.dtype | str:
    if name != "auto":
        return getattr(torch, _SHORT_DTYPES.get(name, name))
    if streamed:
        return "auto"  # The server's dtype is kept.
    if device == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def open_config(name: str) -> PreTrainedConfig:
    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name!r} is not a model folder: it has no config.json")
    try:
        return load_config(name)
    except OSError as error:
        if Path(name).exists():
            raise
        raise ValueError(
            f"found no model {name!r}: it is not a folder, and the hub did not give it "
            "(check the name, your login and the network)"
        ) from error


def open_tokenizer(name: str, config: PreTrainedConfig) -> Any:
    try:
        if _needs_own_code(name):
            raise ValueError(
                "it needs the model's own code, which slotwise never runs. Pass --tokenizer with "
                "a name or a folder that has it as tokenizer.json"
            )
        tokenizer = AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"{name!r} has no usable tokenizer: {error}") from error
    # For some families transformers makes up an empty one when the files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name!r} has no usable tokenizer: its files are missing")
    return tokenizer


def _needs_own_code(name: str) -> bool:
    """transformers would guess how to split text for a bare vocabulary, and give wrong tokens."""
    stated = tokenization_auto.get_tokenizer_config(name)
    is_known = tokenization_auto.tokenizer_class_from_name(stated.get("tokenizer_class") or "")
    if is_known or "auto_map" not in stated:
        return False
    for file in ("tokenizer.json", "tokenizer.model"):
        with suppress(OSError):
            if cached_file(name, file):
                return False
    return True


def engine_sizes(
    model: Any, lengths: list[int], page_size: int, num_pages: int | None, memory: str | None
) -> dict[str, Any]:
    """Returns the sizes of an engine that is no larger than these requests need."""
    longest = max(1, min(max(lengths), longest_context(model)))
    if num_pages is None and memory is None:
        needed = sum(min(length, longest) // page_size + 2 for length in lengths)
        # Measuring costs a full step, which a job that plainly fits need not wait for.
        fits = needed <= affordable_pages(model, page_size)
        num_pages, memory = (needed, None) if fits else (None, "auto")
    return {
        "max_batch": min(len(lengths), MAX_BATCH),
        "max_seq_len": longest,
        "page_size": page_size,
        "num_pages": num_pages,
        "memory": memory,
    }
