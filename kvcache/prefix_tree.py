"""Gives each page of tokens a serial number, which stands for it and all the tokens before it."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

# What comes before a page of tokens (a namespace, or the serial of the page before), and those.
_Key = tuple[Any, bytes]


class PrefixTree:
    """It keeps the pages of tokens that lead to one that `is_held`.

    No serial is reused, so none can follow a wrong one.
    """

    def __init__(self, page_size: int, is_held: Callable[[int], bool]) -> None:
        self._page_size, self._is_held = page_size, is_held
        self._serials: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}
        self._num_children: Counter[Hashable] = Counter()
        self._new_serials = itertools.count()

    def blocks(self, tokens: Sequence[int]) -> np.ndarray:
        """The whole pages of `tokens`, one in each row."""
        size = self._page_size
        return np.asarray(tokens, np.int64)[: len(tokens) // size * size].reshape(-1, size)

    def find(self, blocks: np.ndarray, namespace: Hashable, add: bool = False) -> list[int]:
        """The serials of the leading `blocks` that have one."""
        serials: list[int] = []
        for block in blocks:
            # The namespace is wrapped, so that it cannot equal a serial.
            key = serials[-1] if serials else (namespace,), block.tobytes()
            if key not in self._serials:
                if not add:
                    break
                self._serials[key] = serial = next(self._new_serials)
                self._keys[serial] = key
                self._num_children[key[0]] += 1
            serials.append(self._serials[key])
        return serials

    def prune(self, serial: int) -> None:
        """Forget this page and those before it, as far as they lead to none that is held."""
        while serial in self._keys and not (self._num_children[serial] or self._is_held(serial)):
            key = self._keys.pop(serial)
            del self._serials[key]
            serial = key[0]
            self._num_children[serial] -= 1
            if not self._num_children[serial]:
                del self._num_children[serial]

    def rebuild(self) -> None:
        """After an interrupt, from `_serials`."""
        self._keys = {serial: key for key, serial in self._serials.items()}
        self._num_children = Counter(before for before, _ in self._serials)
        for serial in list(self._keys):
            self.prune(serial)
