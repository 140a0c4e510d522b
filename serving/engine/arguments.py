"""Turns what `submit` is given into plain Python values, so that no step can fail on them."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS
from slotwise.kvcache.checks import whole_number

_MAX_SEED = 2**63 - 1


def checked_sampling(temperature: Any, top_p: Any) -> tuple[float, float]:
    temperature, top_p = _number("temperature", temperature), _number("top_p", top_p)
    if not 0 <= temperature <= torch.finfo(torch.float32).max:
        raise ValueError(f"temperature must be finite and 0 or more, not {temperature!r}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    return temperature, top_p


def checked_repetition_penalty(penalty: Any) -> float:
    penalty, limits = _number("repetition_penalty", penalty), torch.finfo(torch.float32)
    if not limits.tiny <= penalty <= limits.max:
        raise ValueError(f"repetition_penalty must be finite and above 0, not {penalty!r}")
    return penalty


def checked_top_k(top_k: int | None, vocabulary: int) -> int:
    """0 where it would keep every token."""
    top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
    return top_k if top_k < vocabulary else 0


def checked_seed(seed: int | None, temperature: float) -> int:
    """The default follows `torch.manual_seed`, so that processes which share one draw alike."""
    if seed is not None:
        return whole_number("seed", seed, 0, _MAX_SEED)
    return int(torch.randint(_MAX_SEED, (), device="cpu")) if temperature else 0


def prompt_length(prompt: Any) -> int:
    if isinstance(prompt, str | bytes):
        raise TypeError("a prompt is a list of token ids: tokenize the text first")
    try:
        return len(prompt)
    except TypeError:
        raise TypeError(f"a prompt is a list of token ids, not {prompt!r}") from None


def checked_prompt(prompt: Any, vocabulary: int) -> list[int]:
    try:
        ids = list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise ValueError("a prompt is a flat list of integer token ids") from None
    if not ids:
        raise ValueError("the prompt is empty")
    # On a GPU, an id out of range would end every request with a device assertion.
    for extreme in min(ids), max(ids):
        whole_number("a token id", extreme, 0, vocabulary - 1)
    return ids


def checked_stop_tokens(tokens: Iterable[int]) -> frozenset[int]:
    if not isinstance(tokens, Iterable):
        raise TypeError(f"stop_tokens must be a list of token ids, not {tokens!r}")
    stops = set()
    for token in tokens:
        stops.add(whole_number("a stop token", token, 0))
        if len(stops) > MAX_STOP_TOKENS:
            raise ValueError(f"a request has at most {MAX_STOP_TOKENS} stop tokens")
    return frozenset(stops)


def _number(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be one number, not {value!r}")
    return float(value)
