"""A request's text, decoded as its tokens come and cut at the first stop string."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple


class _Symbol(NamedTuple):
    """A character, or a whole special token."""

    text: str
    is_special: bool = False


class Answer:
    """`text` only ever grows, and it joins `context` as the whole sequence would decode.

    Special tokens are no part of the text, and only a stop string that names one sees it.
    """

    def __init__(self, tokenizer: Any, context: list[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.num_tokens = 0  # The token that completes a stop string is the last.
        self.has_stopped = False
        self._tokenizer, self.stops = tokenizer, stops
        self._held: list[_Symbol] = []  # These may be the start of a stop string.
        self._context = context
        self._pending: list[int] = []  # These have given no text yet.

    def follow(self, output: list[int], is_whole: bool) -> None:
        while self.num_tokens < len(output) and not self.has_stopped:
            self._add_token(output[self.num_tokens])
            self.num_tokens += 1
        if is_whole and not self.has_stopped:
            self._add(self._next_piece(flush=True))
            self._release(len(self._held))

    def _add_token(self, token: int) -> None:
        self._pending.append(token)
        name = self._tokenizer.decode([token]) if self.stops else ""
        if any(name in stop for stop in self.stops) and name != self._decode([token]):
            self._add(self._next_piece(flush=True), _Symbol(name, is_special=True))
        else:
            self._add(self._next_piece(flush=False))

    def _next_piece(self, flush: bool) -> str:
        """Many tokenizers drop a leading space, so tokens are decoded behind the previous piece.

        `DecodeStream` does the same, but it takes no tokenizer that is plain Python, raises after
        an invalid byte, and never gives up the half character that an answer may end with.
        """
        piece = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if not piece or (piece.endswith("\N{REPLACEMENT CHARACTER}") and not flush):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _add(self, piece: str, *special: _Symbol) -> None:
        self._held += [*map(_Symbol, piece), *special]
        sure = len(self._held)
        for start, stop in itertools.product(range(len(self._held)), self.stops):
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
