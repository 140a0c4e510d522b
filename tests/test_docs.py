"""The examples in the manual and in docstrings run, and the manual's links lead somewhere."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import figures

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [
    path
    for part in ("kernels", "kvcache", "rdma", "serving")
    for path in ROOT.glob(f"{part}/**/*.py")
]


def examples(page):
    """A block fenced as `py` needs a GPU or a second host, and is left out."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    command = [sys.executable, "-c", "".join(examples(page))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_toy_engine_decodes_in_a_replayed_step(flashinfer, device):
    import torch

    from tests.kvcache.flashinfer_harness import capture_own_graph
    from tests.kvcache.reference import dense_attention

    source = examples(ROOT / "docs/own-engine.md")[0]
    assert len(source.splitlines()) < 60
    torch.manual_seed(0)
    exec(source.partition("engine = ToyEngine()")[0], toy := {})
    if device == "cpu":
        toy["capture"] = lambda step: capture_own_graph(device, step)[0]
    engine, prompts, texts = toy["ToyEngine"](), [[5, 17], [*range(90), *range(60)], [9] * 14], {}

    for request, (row, prompt) in enumerate(zip([0, 2, 0], prompts, strict=True)):
        if request == 2:
            engine.release(row)
        engine.admit(row, prompt, 12)
        texts[row] = [*prompt, int(engine.latest[row])]
        for _ in range(4):
            engine.replay()
            for row, text in texts.items():
                q, k, v = toy["embedding"][text].split([8, 2, 2], dim=1)
                logits = dense_attention(q[-1:], k, v).flatten() @ toy["lm_head"].double()
                text.append(int(engine.latest[row]))
                assert logits.max() - logits[text[-1]] < 0.05 * logits.std()  # bf16 may flip a tie
    assert engine.attention.backends == ["flashinfer-device", "flashinfer-prefill"]


def test_the_benchmarks_page_shows_the_recorded_figures():
    assert figures.PAGE.read_text() == figures.page(), "run `make figures`"


def test_docstring_examples_are_right():
    paths = [path.relative_to(ROOT) for path in SOURCES if ">>>" in path.read_text()]
    names = [".".join(["slotwise", *path.with_suffix("").parts]) for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)",
        re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL),
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
