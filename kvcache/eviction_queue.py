"""The order in which a prefix index gives up one layer group's pages."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

import numpy as np


class EvictionQueue:
    """The indexed pages that no slot pins, by serial, least recently used first.

    A page joins when its last slot lets go, so eviction never has to pass over those in use. A pin
    is made after the slot takes the page and goes before the slot drops it, so an interrupt can
    lose a pin but leave no false one. The device's counts therefore have the last word.
    """

    def __init__(self, expires: bool) -> None:
        self._expires = expires
        self._unpinned: OrderedDict[int, None] = OrderedDict()
        self._pins: dict[int, list[tuple[int, int]]] = {}  # by slot: (column, serial), sorted
        self._pin_counts: Counter[int] = Counter()
        self._prefixes: dict[int, list[int]] = {}  # what each slot last touched

    def __iter__(self) -> Iterator[int]:
        return iter(self._unpinned)

    def __len__(self) -> int:
        return len(self._unpinned)

    def remove(self, serial: int) -> None:
        del self._unpinned[serial]

    def touch(self, slot: int, serials: list[int]) -> None:
        """A prefix is evicted from its end; but under a window, its end is all that a hit needs."""
        self._prefixes[slot] = serials
        for serial in self._in_eviction_order(serials):
            if serial in self._unpinned:
                self._unpinned.move_to_end(serial)

    def pin(self, slot: int, serials: dict[int, int]) -> None:
        """`serials` are keyed by their pages' columns in the slot's row of the page table."""
        self._add_pins(slot, list(serials.items()))

    def fork(self, parent: int, slot: int) -> None:
        self._add_pins(slot, self._pins.get(parent, []))

    def unpin(self, slot: int, kept: range) -> None:
        """The slot holds none of its indexed pages but those in these columns."""
        pins = self._pins.get(slot)
        if pins and not (pins[0][0] in kept and pins[-1][0] in kept):
            self._pins[slot] = [(column, serial) for column, serial in pins if column in kept]
            for serial in self._in_eviction_order([s for column, s in pins if column not in kept]):
                self._pin_counts[serial] -= 1
                if not self._pin_counts[serial]:
                    del self._pin_counts[serial]
                    self._unpinned[serial] = None
            # Where the slot computed a page that was indexed already, the index has another copy.
            self.touch(slot, self._prefixes.get(slot, []))
        if not kept:
            self._pins.pop(slot, None)
            self._prefixes.pop(slot, None)

    def catch_up(self, first_pages: np.ndarray, ends: np.ndarray) -> None:
        """The device lets go of pages too, when it retires a slot or moves its window."""
        for slot in list(self._pins):
            self.unpin(slot, range(first_pages[slot], ends[slot]))

    def unpin_all(self) -> None:
        for slot in list(self._pins):
            self.unpin(slot, range(0))

    def rebuild(self, serials: Collection[int]) -> None:
        """After an interrupt, from the pins and from the pages that are indexed."""
        self._pin_counts = Counter(serial for pins in self._pins.values() for _, serial in pins)
        unpinned = (s for s in [*self, *serials] if s in serials and s not in self._pin_counts)
        self._unpinned = OrderedDict.fromkeys(unpinned)

    def _add_pins(self, slot: int, pins: list[tuple[int, int]]) -> None:
        self._pins[slot] = sorted(self._pins.get(slot, []) + pins)
        for _, serial in pins:
            self._pin_counts[serial] += 1
            self._unpinned.pop(serial, None)

    def _in_eviction_order(self, serials: list[int]) -> list[int]:
        return serials if self._expires else serials[::-1]
