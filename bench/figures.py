"""Redraw the tables of docs/benchmarks.md, and the plots, from bench/results/."""

import inspect
import json
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "bench" / "results", ROOT / "docs" / "benchmarks.md"
MARK = "<!-- `make figures` writes everything below this line. -->\n"


def verdict(figure):
    value, least, most = figure["value"], figure["at_least"], figure["at_most"]
    if least is not None:
        return f"≥ {least:g}: {'met' if value >= least else '**missed**'}"
    if most is not None:
        return f"≤ {most:g}: {'met' if value <= most else '**missed**'}"
    return ""


def row(figure):
    value = figure["value"]
    number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    unit = figure["unit"] if figure["unit"][0] in "x%" else f" {figure['unit']}"
    return f"| {figure['work']} | {figure['peer']} | {number}{unit} | {verdict(figure)} |"


def section(result):
    machine = dict(result["machine"])
    hardware = machine.pop("hardware")
    versions = ", ".join(f"{name} {version}" for name, version in machine.items())
    lines = [
        f"### `{result['file']}`\n",
        inspect.cleandoc(result["method"]) + "\n",
        f"{hardware}; {versions}; {result['date']}.\n",
        "| Work | Against | Figure | Target |\n|---|---|---|---|",
        *map(row, result["figures"]),
    ]
    return "\n".join(lines) + "\n"


def page():
    results = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]
    sections = [section(result) for result in results if "figures" in result]
    return "\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *sections])


if __name__ == "__main__":
    from bench.moe import plot  # only the plot needs matplotlib

    PAGE.write_text(page())
    plot.draw(RESULTS, PAGE.parent)
