"""A program that follows the last release's manual keeps working.

manual.txt has that manual's examples. surface.json has the names that it shows, with the
`parameters` of each function. Replace both at a release, and at no other time.
"""

import functools
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from slotwise import kvcache, rdma, serving

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())


def parameters(function):
    """Each one's name, whether it may be passed by position, and its default."""
    return [
        [each.name, each.kind <= each.POSITIONAL_OR_KEYWORD, default_of(each)]
        for each in inspect.signature(function).parameters.values()
    ]


def default_of(parameter):
    if parameter.default is parameter.empty:
        return None
    return re.sub(r" at 0x\w+", "", repr(parameter.default))


def look_up(label):
    """`label` is a public name, or a public class and one of its members."""
    name, *member = label.split(".")
    (package,) = (each for each in (kvcache, rdma, serving) if name in each.__all__)
    return functools.reduce(getattr, [name, *member], package)


@pytest.mark.parametrize(("label", "released"), SURFACE.items(), ids=SURFACE)
def test_a_released_name_takes_its_released_arguments(label, released):
    found = look_up(label)
    if released:
        today = parameters(found)
        assert [each for each in released if each not in today] == []
        by_position = [each for each in released if each[1]]
        assert today[: len(by_position)] == by_position
        assert all(default is not None for *_, default in (x for x in today if x not in released))


@pytest.mark.parametrize(
    "call",
    [
        "build_csr(page_table, lengths, page_size, kernels)",
        "locate(qo_indptr, indptr, indices, last_page_len, page_size, num_tokens, kernels)",
        "append(k, v, places, k_pages, v_pages, k_scale, v_scale, kernels)",
    ],
)
def test_a_released_operator_takes_its_released_arguments(call):
    name, *released = re.findall(r"\w+", call)
    schema = getattr(torch.ops.slotwise, name).default._schema
    assert [argument.name for argument in schema.arguments] == released


@pytest.mark.hub
def test_the_last_releases_manual_runs(tmp_path):
    pages = re.findall(r"^```python\n(.*?)^```", (HERE / "manual.txt").read_text(), re.S | re.M)
    assert len(pages) == 6
    command = [sys.executable, "-c", "import sys\nfor page in sys.argv[1:]: exec(page, {})", *pages]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
