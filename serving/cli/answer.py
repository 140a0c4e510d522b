"""A request's text, decoded as its tokens come and cut at the first stop string."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast


def backend_tokenizer(tokenizer: Any) -> Tokenizer:
    """The `tokenizers` object that `DecodeStream` needs.

    A few tokenizers, such as BioGPT's, are plain Python. They get one that calls their `decode`.
    """
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        return tokenizer.backend_tokenizer
    backend = Tokenizer(WordLevel({str(token): token for token in range(len(tokenizer))}))
    backend.add_special_tokens(list(map(str, tokenizer.all_special_ids)))
    decoder = SimpleNamespace(decode_chain=lambda ids: [tokenizer.decode(list(map(int, ids)))])
    backend.decoder = Decoder.custom(decoder)
    return backend


class _Symbol(NamedTuple):
    """A character, or a whole special token."""

    text: str
    is_special: bool = False


class Answer:
    """`text` only ever grows, and it joins `context` as the whole sequence would decode.

    Special tokens are no part of the text, and only a stop string that names one sees it.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.num_tokens = 0  # The token that completes a stop string is the last.
        self.has_stopped = False
        self._tokenizer, self.stops = tokenizer, stops
        self._held: list[_Symbol] = []  # These may be the start of a stop string.
        self._start_stream(context)

    def follow(self, output: list[int], is_whole: bool) -> None:
        while self.num_tokens < len(output) and not self.has_stopped:
            self._add_token(output[self.num_tokens])
            self.num_tokens += 1
        if is_whole and not self.has_stopped:
            self._add(self._flush())
            self._release(len(self._held))

    def _add_token(self, token: int) -> None:
        piece = self._decode(token)
        is_special = not piece and not self._tokenizer.decode([token])
        name = self._tokenizer.decode([token], skip_special_tokens=False) if is_special else ""
        if name and any(name in stop for stop in self.stops):
            self._add(self._flush(), _Symbol(name, is_special=True))
        else:
            self._add(piece)

    def _start_stream(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, skip_special_tokens=True)
        self._pending: list[int] = []  # The stream has given no text for these yet.
        # The stream takes such a context for unfinished, and repeats it in its first piece.
        text = self._tokenizer.decode(context)
        self._repeated = len(text) if text.endswith("\N{REPLACEMENT CHARACTER}") else 0

    def _decode(self, token: int) -> str:
        self._pending.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # It has no narrower type. An invalid byte has changed earlier text.
            return self._flush()
        if piece is None:
            return ""
        piece, self._pending, self._repeated = piece[self._repeated :], [], 0
        return piece

    def _flush(self) -> str:
        """The text that the stream holds back, such as half of a UTF-8 character."""
        if piece := self._tokenizer.decode(self._pending):
            self._start_stream(self._pending)
        return piece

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
