"""A row for each group of pytest-benchmark's cases: our rate, and our time over each peer's."""

from collections import defaultdict

from bench.compare import OURS, rounded

HEADING = "Work", "Shape", "µs", "Rate", "Our time over the peer's"


def rows(cases):
    """`cases` are as pytest-benchmark saves them."""
    groups = defaultdict(dict)
    for case in cases:
        groups[case["group"]][case["params"]["side"]] = case
    for group, by_side in groups.items():
        for side in [OURS] if OURS in by_side else by_side:
            case, (work, _, shape) = by_side[side], group.partition(": ")
            unit = "TFLOP/s" if "TFLOP/s" in case["extra_info"] else "GB/s"
            peers = [peer for name, peer in by_side.items() if side == OURS != name]
            yield (
                work if side == OURS else f"{work}, by {side}",
                shape.replace(",", " "),
                rounded(1e6 * case["stats"]["median"]),
                f"{rounded(case['extra_info'][unit])} {unit}",
                "; ".join(against(case["stats"], peer) for peer in peers),
            )


def against(ours, peer):
    theirs, target = peer["stats"], peer["extra_info"]["target"]
    text = f"{peer['params']['side']} {rounded(ours['median'] / theirs['median'])}x"
    return text if target is None else f"{text} (≤ {target:.3g}: {verdict(ours, peer)})"


def verdict(ours, peer):
    """A target is met or missed only if the middle halves of both sides' rounds agree."""
    theirs, target = peer["stats"], peer["extra_info"]["target"]
    if target is None:
        return ""
    best, worst = ours["q1"] / theirs["q3"], ours["q3"] / theirs["q1"]
    return "met" if worst <= target else "missed" if best > target else "inconclusive"
