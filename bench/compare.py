"""End-to-end figures: sides run in turn, their results are checked, and every run is kept.

It imports only the standard library, since it also runs in the Soft-RoCE guest.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS = "slotwise"

Measures = dict[str, float]  # by unit, such as {"tokens/s": 41.5}
Side = Callable[[], tuple[Measures, Any]]  # runs once, and gives its measures and its result


class WrongResult(AssertionError):
    pass


@dataclass(frozen=True)
class Figure:
    """With a peer, its values are our runs over the peer's, round by round."""

    work: str
    unit: str
    runs: list[float]
    peer: str = ""
    peer_runs: list[float] = field(default_factory=list)
    at_least: float | None = None
    at_most: float | None = None

    @property
    def values(self) -> list[float]:
        if not self.peer:
            return self.runs
        return [ours / theirs for ours, theirs in zip(self.runs, self.peer_runs, strict=True)]

    @property
    def verdict(self) -> str:
        """Met or missed only if every run agrees. Empty with no target."""
        if self.at_least is not None:
            meets = [value >= self.at_least for value in self.values]
        elif self.at_most is not None:
            meets = [value <= self.at_most for value in self.values]
        else:
            return ""
        return "met" if all(meets) else "inconclusive" if any(meets) else "missed"

    @property
    def summary(self) -> str:
        """The median, with the range if the runs differ, then each side's own median."""
        median, values = statistics.median, self.values
        text = rounded(median(values)) + ("x" if self.peer else "")
        if min(values) < max(values):
            text += f" ({rounded(min(values))} to {rounded(max(values))})"
        if self.peer:
            text += f": {rounded(median(self.runs))} vs {rounded(median(self.peer_runs))}"
        return f"{text} {self.unit}"

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}: {self.verdict}"
        return "" if self.at_most is None else f"≤ {self.at_most:g}: {self.verdict}"

    def __str__(self) -> str:
        against = f", against {self.peer}" if self.peer else ""
        target = f"; target {self.target}" if self.target else ""
        return f"{self.work}{against}: {self.summary}{target}"


@dataclass(frozen=True)
class Comparison:
    measures: dict[str, list[Measures]]  # by side, then by round

    def figure(
        self,
        work: str,
        unit: str,
        *,
        side: str = OURS,
        peer: str = "",
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> Figure:
        def runs(name: str) -> list[float]:
            return [float(measures[unit]) for measures in self.measures[name]]

        return Figure(work, unit, runs(side), peer, runs(peer) if peer else [], at_least, at_most)


def compare(
    sides: Mapping[str, Side],
    *,
    check: Callable[[dict[str, Any]], object],
    runs: int,
    warm_ups: int = 1,
) -> Comparison:
    """Runs each side once a round. Every other round is in reverse, so that drift favours none.

    `check` is given each round's results by side, and must return true. The `warm_ups` rounds come
    first, and are checked but not kept.
    """
    measures: dict[str, list[Measures]] = {name: [] for name in sides}
    for turn in range(warm_ups + runs):
        results = {}
        for name in reversed(list(sides)) if turn % 2 else sides:
            measured, results[name] = sides[name]()
            if turn >= warm_ups:
                measures[name].append(measured)
        if not check(results):
            raise WrongResult(f"round {turn} failed its check: {repr(results)[:2000]}")
    return Comparison(measures)


def all_equal(results: dict[str, Any]) -> bool:
    """A check: two sides or more gave the same result, and it is not empty."""
    first, *others = results.values()
    return bool(first and others) and all(other == first for other in others)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds that `work` takes on the host, and its result."""
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
