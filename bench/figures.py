"""Redraw the tables of docs/benchmarks.md, and the plot, from bench/results/."""

import inspect
import itertools
import json
from collections import defaultdict

from bench.kernels import ratios
from bench.result_files import RESULTS, ROOT, current_figures, current_invocations

PAGE = ROOT / "docs" / "benchmarks.md"
MARK = "<!-- `make figures` writes everything below this line. -->\n"
PLOTTED, PLOT = "bench/moe/test_cache_sizes.py", "moe-cache-size.svg"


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
    current = current_invocations(result)
    latest, older = current[-1], len(result["invocations"]) - len(current)
    conditions = f"{result['hardware']}; torch {latest['versions']['torch']}; {latest['date']}."
    if older:
        conditions += f" Earlier invocations, of other code or versions: {older}."
    figures = current_figures(result)
    if result["file"] == PLOTTED:
        shown = f"Runs a point: {len(figures[0].runs)}. See [the plot]({PLOT}).\n"
    else:
        shown = table(figures)
    return f"{conditions}\n\n{shown}"


def heading(result):
    method = inspect.cleandoc(current_invocations(result)[-1]["method"])
    return f"### `{result['file']}`\n\n{method}\n"


def results():
    """gpu-check's summaries, which lie in the same folder, have no figures."""
    files = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json")))
    return [result for result in files if "invocations" in result]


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
        yield f"{names}; {runs[-1]['datetime'][:10]}. Saved runs: {len(runs)}.\n"
        cases = [case for run in runs for case in run["benchmarks"]]
        yield markdown_table(ratios.HEADING, ratios.rows(cases))


def page():
    parts = [PAGE.read_text().partition(MARK)[0] + MARK, *kernel_tables()]
    for shared_heading, machines in itertools.groupby(results(), heading):
        parts += [shared_heading, *map(on_one_machine, machines)]
    return "\n".join(parts)


if __name__ == "__main__":
    from bench.moe import plot  # only the plot needs matplotlib

    PAGE.write_text(page())
    plot.draw([result for result in results() if result["file"] == PLOTTED], PAGE.parent / PLOT)
