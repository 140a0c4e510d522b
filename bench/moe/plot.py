"""Draws tokens/s against cache size from the figures that test_cache_sizes.py recorded."""

import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PLOT = "moe-cache-size.svg"


def draw(results_dir, docs_dir):
    """One row of panels for each machine that has results. With none, it draws nothing."""
    paths = sorted(Path(results_dir).glob("moe-cache_sizes.*.json"))
    if not paths:
        return
    figure = Figure(figsize=(10, 3.3 * len(paths)), layout="constrained")
    for row, path in zip(figure.subfigures(len(paths), squeeze=False).flat, paths, strict=True):
        result = json.loads(path.read_text())
        points = sorted((f["details"] for f in result["figures"]), key=lambda p: p["percent"])
        batches = sorted({point["batch"] for point in points})
        row.suptitle(f"Granite 1B-A400M, bf16, loopback TCP: {result['machine']['hardware']}")
        panels = row.subplots(1, len(batches), squeeze=False)[0]
        for axes, batch in zip(panels, batches, strict=True):
            _draw_batch(axes, batch, [point for point in points if point["batch"] == batch])
        panels[0].set_ylabel("decode tokens/s")
        panels[0].legend(loc="lower right")
    with rc_context({"svg.hashsalt": PLOT, "svg.fonttype": "none"}):  # the same bytes each time
        figure.savefig(Path(docs_dir) / PLOT, metadata={"Date": None, "Creator": None})


def _draw_batch(axes, batch, points):
    percents, rates = [point["percent"] for point in points], [point["ours"] for point in points]
    axes.plot(percents, rates, marker="o", label="streamed")
    axes.axhline(points[0]["theirs"], color="grey", linestyle="--", label="resident")
    axes.set(title=f"batch {batch}", xlabel="experts in the cache, %", xlim=(0, 105))
    axes.set_ylim(0, 1.15 * max(*rates, points[0]["theirs"]))
