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
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [
    path for part in ("kernels", "kvcache", "rdma", "serving") for path in ROOT.glob(f"{part}/*.py")
]


def examples(page):
    """A block fenced as `py` needs a GPU or a second host, and is left out."""
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    command = [sys.executable, "-c", examples(page)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_benchmarks_page_shows_the_recorded_figures():
    assert figures.PAGE.read_text() == figures.page(), "run `make figures`"


def test_docstring_examples_are_right():
    names = [f"slotwise.{p.parent.name}.{p.stem}" for p in SOURCES if ">>>" in p.read_text()]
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
