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


class Reach(NamedTuple):
    window: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class MaskKind:
    """Travels from the mask function to each layer, in place of a mask tensor.

    `reaches` are those of the causal masks that it equals. A short prompt may fit several.
    """

    reaches: tuple[Reach, ...]

    def __getitem__(self, index: Any) -> "MaskKind":
        """Layers that store no keys may drop the queries whose logits nobody wants."""
        match index:
            case (*before, slice(start=int(first), stop=None, step=None), after):
                if first <= 0 and [*before, after] == [slice(None)] * 3:
                    return self
        raise UnsupportedFeature(READS_MASK)


class Evidence(Enum):
    """What a pass may look at to judge a mask."""

    CODE = auto()  # in the engine's decode step, which reads nothing back
    BLOCKS = auto()  # also which tokens see each other in both directions
    VALUES = auto()  # also the mask itself, which means nothing for packed tokens


def mask_kind(arguments: dict[str, Any], evidence: Evidence) -> MaskKind:
    """`arguments` are those of a mask function of transformers.

    Some models ask for masks that no layer uses, so none is refused here. The window is read here
    because not every windowed model tells its attention function.
    """
    size = arguments.get("local_size") or None
    if not arguments.get("use_vmap"):
        recipe = _recipe(_without_empty_blocks(arguments["mask_function"], evidence))
        if recipe == _CAUSAL:
            return MaskKind((Reach(),))
        if recipe == _WINDOWED:
            return MaskKind((Reach(window=size),))
        if recipe == _CHUNKED:
            return MaskKind((Reach(chunk=size),))
    if evidence is not Evidence.VALUES:
        return MaskKind(())
    # An overlay may change nothing, as that for images does in a prompt with none.
    asked = _values(arguments)
    windows = {size, getattr(arguments.get("config"), "sliding_window", None) or None}
    equal = (each for each in windows if torch.equal(asked, _values(arguments | _plain(each))))
    return MaskKind(tuple(map(Reach, equal)))


def _without_empty_blocks(function: Callable, evidence: Evidence) -> Callable:
    """An image's tokens form a block. Text is in none, and a decoded token has nobody to join."""
    if _recipe(function)[::2] != _WITH_BLOCKS or len(parts := _parts(function)) > 2:
        return function
    (block_ids,) = _held_by(parts[1])
    return parts[0] if evidence is Evidence.CODE or (block_ids < 0).all() else function


def _recipe(function: Callable) -> tuple:
    """The code of a mask function, and of those that it combines."""
    return function.__code__, *(getattr(part, "__code__", None) for part in _parts(function))


def _parts(function: Callable) -> list[Callable]:
    return [part for value in _held_by(function) if isinstance(value, tuple) for part in value]


def _held_by(function: Callable) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


_UNUSED = torch.empty(0, device="cpu")
_CAUSAL = _recipe(causal_mask_function)
_WINDOWED = _recipe(sliding_window_causal_mask_function(1))
_CHUNKED = _recipe(chunked_causal_mask_function(1, _UNUSED))
_WITH_BLOCKS = _recipe(or_masks(causal_mask_function, blockwise_overlay(_UNUSED)))[::2]


def _plain(window: int | None) -> dict[str, Any]:
    function = sliding_window_causal_mask_function(window) if window else causal_mask_function
    return {"mask_function": function, "use_vmap": False}


def _values(arguments: dict[str, Any]) -> torch.Tensor:
    always: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = sdpa_mask(**arguments | always)
    return mask
