"""Redraw the tables of docs/benchmarks.md, and the plot, from bench/results/."""

import inspect
import itertools
import json
import operator
from collections import defaultdict

from bench.compare import OURS, rounded
from bench.kernels import ratios
from bench.result_files import RESULTS, ROOT, current_figures

PAGE = ROOT / "docs" / "benchmarks.md"
MARK = "<!-- `make figures` writes everything below this line. -->\n"
PLOTTED, PLOT = "bench/moe/test_cache_sizes.py", "moe-cache-size.svg"
KERNEL_HEADING = "Work", "Shapes", "µs", "Rate", "Against", "Our time", "Target"


def markdown_table(heading, rows):
    lines = heading, ("---",) * len(heading), *rows
    return "".join(f"|{'|'.join(map(str, line))}|\n" for line in lines)


def table(figures):
    """Figures of one work and peer share a row, and a work is named on the first of its rows."""
    rows, named = [], None
    for (work, peer), group in itertools.groupby(figures, lambda each: (each.work, each.peer)):
        group = list(group)
        summaries = "; ".join(figure.summary for figure in group)
        targets = "; ".join(figure.target for figure in group if figure.target)
        rows.append(("" if work == named else work, peer, summaries, len(group[0].runs), targets))
        named = work
    return markdown_table(("Work", "Against", "Figure", "Runs", "Target"), rows)


def on_one_machine(result):
    latest = result["invocations"][-1]
    conditions = f"{result['hardware']}; torch {latest['versions']['torch']}; {latest['date']}."
    figures = current_figures(result)
    if result["file"] == PLOTTED:
        shown = f"Runs a point: {len(figures[0].runs)}. See [the plot]({PLOT}).\n"
    else:
        shown = table(figures)
    return f"{conditions}\n\n{shown}"


def heading(result):
    method = inspect.cleandoc(result["invocations"][-1]["method"])
    return f"### `{result['file']}`\n\n{method}\n"


def results():
    """gpu-check's summaries, which lie in the same folder, have no figures."""
    files = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json")))
    return [result for result in files if "invocations" in result]


def span(values, unit=""):
    low, high = rounded(min(values)), rounded(max(values))
    return (low if low == high else f"{low} to {high}") + unit


def name_shapes(shapes, all_shapes, verdict):
    """Shapes are counted, except that those short of a target are named by the sizes that vary."""
    if len(all_shapes) == 1:
        return shapes[0].replace(",", " ")
    if len(shapes) == len(all_shapes):
        return len(shapes)
    if verdict in ("met", ""):
        return f"{len(shapes)} of {len(all_shapes)}"
    common = set.intersection(*(set(shape.split(",")) for shape in all_shapes))
    varying = ([size for size in shape.split(",") if size not in common] for shape in shapes)
    return "; ".join(map(" ".join, varying))


def kernel_rows(work, by_shape):
    """Shapes share a row only if they share a peer, a target and a verdict, so misses show."""
    comparisons = defaultdict(list)
    for shape, sides in by_shape.items():
        for name, peer in sides.items():
            if name != OURS:
                verdict = ratios.verdict(sides[OURS]["stats"], peer)
                comparisons[name, peer["extra_info"]["target"], verdict].append(shape)
        if len(sides) == 1:
            comparisons["", None, ""].append(shape)

    for (name, target, verdict), shapes in comparisons.items():
        ours = [by_shape[shape][OURS] for shape in shapes]
        times = [case["stats"]["median"] for case in ours]
        unit = "TFLOP/s" if "TFLOP/s" in ours[0]["extra_info"] else "GB/s"
        theirs = [by_shape[shape][name]["stats"]["median"] for shape in shapes if name]
        yield (
            work,
            name_shapes(shapes, by_shape, verdict),
            span([1e6 * time for time in times]),
            span([case["extra_info"][unit] for case in ours], f" {unit}"),
            name,
            span(list(map(operator.truediv, times, theirs)), "x") if name else "",
            f"≤ {target:.3g}: {verdict}" if verdict else "",
        )


def kernel_table(cases):
    groups, by_work = defaultdict(dict), defaultdict(dict)
    for case in cases:
        groups[case["group"]][case["params"]["side"]] = case
    for group, sides in groups.items():
        if OURS in sides:
            work, _, shape = group.partition(": ")
            by_work[work][shape] = sides
    rows = [row for work, by_shape in by_work.items() for row in kernel_rows(work, by_shape)]
    return markdown_table(KERNEL_HEADING, rows)


def kernel_tables():
    """For each card, the latest run of each group that pytest-benchmark saved."""
    saved = (json.loads(path.read_text()) for path in RESULTS.glob("kernels/*/*.json"))
    by_card = defaultdict(list)
    for run in sorted(saved, key=lambda run: run["datetime"]):
        by_card[run["machine_info"]["card"]].append(run)
    for card, runs in sorted(by_card.items()):
        versions = runs[-1]["machine_info"]["versions"]
        names = "; ".join(f"{name} {version}" for name, version in versions.items())
        yield f"### `bench/kernels` on {card}\n"
        yield f"{names}; {runs[-1]['datetime'][:10]}.\n"
        yield kernel_table(case for run in runs for case in run["benchmarks"])


def page():
    parts = [PAGE.read_text().partition(MARK)[0] + MARK, *kernel_tables()]
    for shared_heading, machines in itertools.groupby(results(), heading):
        parts += [shared_heading, *map(on_one_machine, machines)]
    return "\n".join(parts)


if __name__ == "__main__":
    from bench.moe import plot  # only the plot needs matplotlib

    PAGE.write_text(page())
    plot.draw([result for result in results() if result["file"] == PLOTTED], PAGE.parent / PLOT)
