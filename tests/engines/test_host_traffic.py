"""What an engine's host does for attention in a step, with our backend and FlashInfer's.

These are counts on the emulator, the same on any machine, so docs/engines.md is held to them.
"""

from importlib import import_module

import pytest

from bench.result_files import ROOT
from tests.engines.installed import ENGINE

pytestmark = pytest.mark.skipif(not ENGINE, reason="run by `make test-engines`")

NAMES = {"sglang": "SGLang", "vllm": "vLLM"}
LENGTHS = [600, 17, 257]
# Each has the rig's kind of step, the tokens of a decoding row, and each row's tokens.
STEPS = {
    "decode": ("uniform", 1, [1, 1, 1]),
    "verify": ("uniform", 4, [4, 4, 4]),
    "adaptive verify": ("ragged", 4, [2, 4, 1]),
    "mixed, no graph": ("eager", 1, [1, 1, 70]),
    "mixed, full graph": ("mixed", 1, [1, 1, 70]),
}
BACKENDS = {
    "slotwise": STEPS,
    "slotwise, cascade": ["decode", "verify"],
    "FlashInfer": ["decode", "verify", "mixed, no graph"],
}


@pytest.mark.parametrize(
    ("work", "backend"), [(work, backend) for backend in BACKENDS for work in BACKENDS[backend]]
)
def test_the_manual_has_the_traffic_of_a_step(flashinfer, monkeypatch, work, backend):
    engine = import_module(f"tests.engines.{ENGINE}.layer")
    from tests.engines.replayed_step import TOLERANCE, EagerStep, ReplayedStep
    from tests.engines.traffic import Traffic

    monkeypatch.setenv("SLOTWISE_CASCADE", str("cascade" in backend))
    kind, tokens_per_row, counts = STEPS[work]
    with Traffic() as traffic:
        name = engine.FLASHINFER if backend == "FlashInfer" else engine.OURS
        layer = engine.Layer(name, tokens_per_row, step=kind)
        is_eager = kind == "eager"
        step = (
            EagerStep(layer, traffic) if is_eager else ReplayedStep(layer, tokens_per_row, traffic)
        )
        step.run(LENGTHS, counts)  # The first step also sets the backend up.
        seen, error = step.run(LENGTHS, counts)
    assert error < TOLERANCE

    inside = 0 if is_eager else step.in_graph["kernels"]
    cells = seen["kernels"] + seen["operators"], seen["uploads"], seen["waits"], inside
    row = f"| {NAMES[ENGINE]}, {work} | {backend} | {' | '.join(map(str, cells))} |"
    print("\n" + row)
    assert row in (ROOT / "docs/engines.md").read_text().splitlines()
