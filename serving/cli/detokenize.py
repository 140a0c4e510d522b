"""Text from tokens as they come, so that the pieces join as the whole sequence decodes."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Many tokenizers drop a leading space, so a token is decoded behind the text before it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: list[int]) -> None:
        self._decode: Any = partial(tokenizer.decode, skip_special_tokens=True)
        self._start_behind(context)

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._pending.append(token)
        piece = self._rest()
        if not piece or piece.endswith(_PART_OF_A_CHARACTER):
            return ""
        self._start_behind(self._pending)
        return piece

    def flush(self) -> str:
        """What `add` has held back, which it then forgets."""
        piece = self._rest()
        self._start_behind(self._context + self._pending)
        return piece

    def special_text(self, token: int) -> str:
        """How a token is written, if it is a special one that `add` leaves out."""
        return "" if self._decode([token]) else self._decode([token], skip_special_tokens=False)

    def _rest(self) -> str:
        return self._decode(self._context + self._pending)[self._known :]

    def _start_behind(self, context: list[int]) -> None:
        self._context, self._known = context, len(self._decode(context))
        self._pending: list[int] = []


class _Symbol(NamedTuple):
    """A character, or a whole special token."""

    text: str
    is_special: bool = False


class Answer:
    """A request's text, up to the first stop string. `text` only ever grows.

    Special tokens are no part of the text, and only a stop string that names one sees it.
    """

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self.text = ""
        self.num_tokens = 0  # the one that completes a stop string is the last
        self.has_stopped = False
        self._detokenizer, self._stops = detokenizer, stops
        self._held: list[_Symbol] = []  # they may be the start of a stop string
        self._has_ended = False

    def follow(self, output: list[int], is_whole: bool) -> None:
        while self.num_tokens < len(output) and not self.has_stopped:
            self._add_token(output[self.num_tokens])
            self.num_tokens += 1
        if is_whole and not self.has_stopped and not self._has_ended:
            self._add(self._detokenizer.flush())
            self._release(len(self._held))
            self._has_ended = True

    def _add_token(self, token: int) -> None:
        piece = self._detokenizer.add(token)
        special = "" if piece else self._detokenizer.special_text(token)
        if special and any(special in stop for stop in self._stops):
            self._add(self._detokenizer.flush(), _Symbol(special, is_special=True))
        else:
            self._add(piece)

    def _add(self, piece: str, *special: _Symbol) -> None:
        self._held += [*map(_Symbol, piece), *special]
        sure = len(self._held)
        for start, stop in itertools.product(range(len(self._held)), self._stops):
            seen = "".join(s.text for s in self._held[start:] if not s.is_special or s.text in stop)
            if seen.startswith(stop):
                self._release(start)
                self._held, self.has_stopped = [], True
                return
            if seen and stop.startswith(seen):
                sure = min(sure, start)
        self._release(sure)

    def _release(self, count: int) -> None:
        self.text += "".join(symbol.text for symbol in self._held[:count] if not symbol.is_special)
        del self._held[:count]
