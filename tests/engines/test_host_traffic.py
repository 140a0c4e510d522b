"""What an engine's host does for attention before a replay, with our backend and FlashInfer's.

These are counts on the emulator, the same on any machine, so docs/engines.md is held to them.
"""

from functools import partial
from importlib import import_module

import pytest

from bench.compare import OURS, compare
from bench.result_files import ROOT
from tests.engines.installed import ENGINE

pytestmark = pytest.mark.skipif(not ENGINE, reason="run by `make test-engines`")

NAMES = {"sglang": "SGLang", "vllm": "vLLM"}
LENGTHS = [600, 17, 257]


@pytest.mark.parametrize(("work", "tokens_per_row"), [("decode", 1), ("verify", 4)])
def test_traffic_before_a_replay(flashinfer, work, tokens_per_row):
    engine = import_module(f"tests.engines.{ENGINE}.layer")
    from tests.engines.replayed_step import TOLERANCE, ReplayedStep
    from tests.engines.traffic import Traffic

    def are_right(errors):
        return all(error < TOLERANCE for error in errors.values())

    with Traffic() as traffic:
        steps = {
            side: ReplayedStep(engine.Layer(backend, tokens_per_row), tokens_per_row, traffic)
            for side, backend in {OURS: engine.OURS, "FlashInfer": engine.FLASHINFER}.items()
        }
        sides = {side: partial(step.replay, LENGTHS) for side, step in steps.items()}
        comparison = compare(sides, check=are_right, runs=1)

    rows = []
    for side, (counts,) in comparison.measures.items():
        inside = steps[side].in_graph["kernels"]
        cells = counts["kernels"] + counts["operators"], counts["uploads"], counts["waits"], inside
        rows.append(f"| {NAMES[ENGINE]}, {work} | {side} | {' | '.join(map(str, cells))} |\n")
    print("\n", *rows, sep="", end="")
    assert "".join(rows) in (ROOT / "docs/engines.md").read_text()
