"""The manual agrees with the code: its examples, signatures, options, links and paths."""

import doctest
import importlib
import inspect
import operator
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.main import get_command

from bench import figures
from slotwise import kvcache, rdma, serving
from slotwise.kvcache import testing
from slotwise.serving.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]  # That also names what has gone.
PACKAGES = "kernels", "kvcache", "rdma", "serving"
FOLDERS = *PACKAGES, "bench", "docs", "tests"
SOURCES = [path for package in PACKAGES for path in ROOT.glob(f"{package}/**/*.py")]
PUBLIC = {
    name: getattr(module, name) for module in (kvcache, rdma, serving) for name in module.__all__
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    """A block fenced as `py` needs a GPU or a second host, and is left out."""
    return blocks(page, "python")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    command = [sys.executable, "-c", "".join(examples(page))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_toy_engine_decodes_in_a_replayed_step(flashinfer, device):
    from tests.kvcache.flashinfer_harness import capture_own_graph
    from tests.kvcache.reference import dense_attention

    source = examples(ROOT / "docs/attention.md")[0]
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


def test_a_missed_shape_keeps_a_row_of_its_own():
    def case(batch, side, microseconds):
        return {
            "group": f"decode: batch={batch},heads=8",
            "params": {"side": side},
            "stats": dict.fromkeys(["q1", "median", "q3"], microseconds / 1e6),
            "extra_info": {"GB/s": batch, "target": 1},
        }

    times = {1: 2, 2: 8, 3: 3}
    cases = [case(batch, "slotwise", time) for batch, time in times.items()]
    cases += [case(batch, "FA2", 4) for batch in times]
    assert figures.kernel_table(cases).splitlines()[2:] == [
        "|decode|2 of 3|2 to 3|1 to 3 GB/s|FA2|0.5 to 0.75x|≤ 1: met|",
        "|decode|batch=2|8|2 GB/s|FA2|2x|≤ 1: missed|",
    ]


def test_docstring_examples_are_right():
    paths = [path.relative_to(ROOT) for path in SOURCES if ">>>" in path.read_text()]
    names = [".".join(["slotwise", *path.with_suffix("").parts]) for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_readme_shows_counts_that_the_engines_tests_check():
    rows = re.findall(r"^\| (?:vLLM|SGLang), .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert rows
    assert set(rows) <= set((ROOT / "docs/engines.md").read_text().splitlines())


def test_signatures_are_those_of_the_code():
    public = SimpleNamespace(**PUBLIC, random_batch=testing.random_batch)
    text = "".join(block for page in MANUAL for block in blocks(page, "text"))
    signatures = re.findall(r"^([\w.]+)\((.*?)\)$", text, re.DOTALL | re.MULTILINE)
    assert signatures
    for name, arguments in signatures:
        shown = eval(f"(lambda {arguments}: None)", {"torch": torch})
        assert parameters(shown) == parameters(operator.attrgetter(name)(public)), name


def test_every_public_name_and_option_is_in_the_manual():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in MANUAL)))
    commands = get_command(app).commands
    options = [option for command in commands.values() for option in command.params]
    flags = [(each.secondary_opts or each.opts)[0] for each in options if each.opts[0][0] == "-"]
    assert {*PUBLIC, *commands, *flags} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_code_names_exist():
    files = [path for folder in FOLDERS for path in ROOT.glob(f"{folder}/**/*.py")]
    scripts = [path for path in ROOT.glob("tests/*") if path.is_file()]
    missing = [
        (file, path)
        for file in {*files, *scripts, ROOT / "Makefile"}
        for path in re.findall(r"\bdocs/[\w-]+\.\w+", file.read_text())
        if not (ROOT / path).exists()
    ]
    assert missing == []
