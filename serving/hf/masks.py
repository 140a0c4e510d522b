"""Tells whether the mask that a model asks for is causal, and how far it lets a query see."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import (
    blockwise_overlay,
    causal_mask_function,
    chunked_causal_mask_function,
    or_masks,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

from slotwise.serving.errors import UnsupportedFeature

READS_MASK = "layers that read the attention mask themselves"


class CausalMask(NamedTuple):
    """A causal mask, which a sliding window or chunks may narrow."""

    window: int | None = None
    chunk: int | None = None

    def hidden(self, length: int, device: torch.device) -> torch.Tensor:
        """Returns `[queries, keys]`, which is true where the query may not see the key."""
        key = torch.arange(length, device=device)
        query = key[:, None]
        hidden = (key > query) | (query - key >= (self.window or length))
        return hidden | (query // self.chunk != key // self.chunk) if self.chunk else hidden


@dataclass(frozen=True)
class MaskKind:
    """Our mask function returns this instead of a tensor, and the model hands it to each layer."""

    equals: tuple[CausalMask, ...]  # A short prompt's mask may equal several.

    def __getitem__(self, index: Any) -> "MaskKind":
        """Layers that store no keys may drop the queries whose logits nobody wants."""
        match index:
            case (*before, slice(start=int(first), stop=None, step=None), after):
                if first <= 0 and [*before, after] == [slice(None)] * 3:
                    return self
        raise UnsupportedFeature(READS_MASK)


class MaskCheck(Enum):
    """Says how much of a mask may be read to tell its kind. Each level includes those above."""

    CODE = auto()  # the mask function's code, which needs nothing from the device
    BLOCKS = auto()  # which tokens see each other in both directions, as an image's do
    VALUES = auto()  # the mask itself, which means nothing for packed tokens


def mask_kind(arguments: dict[str, Any], check: MaskCheck) -> MaskKind:
    """`arguments` are those of a mask function of transformers.

    Some models ask for masks that no layer uses, so none is refused here. The window is read here
    because not every windowed model passes it to its attention function.
    """
    size = arguments.get("local_size") or None
    if not arguments.get("use_vmap"):
        code = _code_of(_without_empty_blocks(arguments["mask_function"], check))
        if code == _CAUSAL:
            return MaskKind((CausalMask(),))
        if code == _WINDOWED:
            return MaskKind((CausalMask(window=size),))
        if code == _CHUNKED:
            return MaskKind((CausalMask(chunk=size),))
    if check is not MaskCheck.VALUES:
        return MaskKind(())
    # An overlay may change nothing, as the one for images does in a prompt without any.
    asked = _values(arguments)
    windows = {size, getattr(arguments.get("config"), "sliding_window", None) or None}
    equal = (each for each in windows if torch.equal(asked, _values(arguments | _causal(each))))
    return MaskKind(tuple(map(CausalMask, equal)))


def _without_empty_blocks(function: Callable, check: MaskCheck) -> Callable:
    """An image's tokens form a block. Text is in none, and a decoded token is alone in its own."""
    if _code_of(function)[::2] != _WITH_BLOCKS or len(parts := _parts(function)) > 2:
        return function
    (block_ids,) = _closure_of(parts[1])
    return parts[0] if check is MaskCheck.CODE or (block_ids < 0).all() else function


def _code_of(function: Callable) -> tuple:
    """Returns the code objects of a mask function and of those that it combines."""
    return function.__code__, *(getattr(part, "__code__", None) for part in _parts(function))


def _parts(function: Callable) -> list[Callable]:
    return [part for value in _closure_of(function) if isinstance(value, tuple) for part in value]


def _closure_of(function: Callable) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


_UNUSED = torch.empty(0, device="cpu")
_CAUSAL = _code_of(causal_mask_function)
_WINDOWED = _code_of(sliding_window_causal_mask_function(1))
_CHUNKED = _code_of(chunked_causal_mask_function(1, _UNUSED))
_WITH_BLOCKS = _code_of(or_masks(causal_mask_function, blockwise_overlay(_UNUSED)))[::2]


def _causal(window: int | None) -> dict[str, Any]:
    function = sliding_window_causal_mask_function(window) if window else causal_mask_function
    return {"mask_function": function, "use_vmap": False}


def _values(arguments: dict[str, Any]) -> torch.Tensor:
    always: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = sdpa_mask(**arguments | always)
    return mask
