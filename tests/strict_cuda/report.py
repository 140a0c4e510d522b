"""What a test can ask of the strict device: its faults, its captures and its counts."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator


class Fault(RuntimeError):
    """What a GPU would refuse, or would get wrong some of the time."""


class Report:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.faults: list[Fault] = []  # kept, since the code under test may catch them
        self.spoilt_captures: list[str] = []  # the reason for each
        # As in torch 2.11, a spoilt capture leaves the allocator in its pool.
        self.allocating_pools: list[tuple[int, int]] = []
        self.blas_handles: set[int] = set()  # the devices on which cuBLAS has started
        self.graphs: list[Counter[str]] = []  # what each finished capture holds
        self._counters: list[Counter[str]] = []

    def fault(self, message: str) -> Fault:
        self.faults.append(Fault(message))
        return self.faults[-1]

    @contextlib.contextmanager
    def expecting(self, pattern: str) -> Iterator[None]:
        """The block must cause such a fault, caught or not, and that does not fail the test."""
        before = len(self.faults)
        with contextlib.suppress(Fault):
            yield
        others = [each for each in self.faults[before:] if not re.search(pattern, str(each))]
        assert len(others) < len(self.faults) - before, f"no fault like {pattern!r} in {others}"
        self.faults[before:] = others

    def count(self, kind: str) -> None:
        for counter in self._counters:
            counter[kind] += 1

    @contextlib.contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        """Counts "launches" of Triton and FlashInfer, "replays", torch's "operators", "copies" and
        "allocations" on a device, "uploads", "read_backs", FlashInfer's "plans", and "waits".
        """
        self._counters = [*self._counters, counts := Counter()]
        try:
            yield counts
        finally:
            self._counters = [each for each in self._counters if each is not counts]


report = Report()
