"""Shapes from the command line, and `measure`, which checks a kernel's result and then times it.

A case is one side of one piece of work. Cases that differ only in their side form a group.
"""

import argparse
import time
from importlib import metadata

import pytest
import torch

from bench.compare import OURS
from bench.conftest import PACKAGES, hardware
from bench.kernels import ratios
from bench.kernels.setting import CALLS, GPU_PATH, ROUNDS, small
from bench.peers import recorded
from bench.rehearsal import rehearsing
from tests.conftest import HAS_GPU

OPTIONS = {
    "batch": "requests; for sampling and MoE, tokens",
    "kv_len": "keys of each request",
    "qo_len": "queries of each request, except in plain decode",
    "qo_heads": "query heads",
    "kv_heads": "KV heads",
    "head_dim": "size of a head",
    "groups": "groups of requests that share a prefix",
    "requests": "requests of each such group",
    "prefix_len": "keys that a group shares",
    "suffix_len": "keys of each request after its group's prefix",
    "vocab_size": "logits of each token",
    "experts": "experts in a MoE layer",
    "top_k": "experts that each token chooses",
    "hidden_size": "inputs of an expert",
    "intermediate_size": "inner size of an expert",
}
TIMED = "the Triton kernels" if HAS_GPU else "the torch twins, since there is no GPU"
MEASURED = pytest.StashKey[list]()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def pytest_addoption(parser):
    group = parser.getgroup("shapes", "shapes for bench/kernels, in place of the defaults")
    for name, meaning in OPTIONS.items():
        group.addoption(f"--{name.replace('_', '-')}", type=positive, metavar="N", help=meaning)


def pytest_generate_tests(metafunc):
    """The `shapes` marker lists a GPU's defaults. An option replaces a size wherever it appears."""
    given = {name: size for name in OPTIONS if (size := metafunc.config.getoption(name))}
    shapes = {}
    for default in metafunc.definition.get_closest_marker("shapes").args:
        shape = small(default) if rehearsing() or not HAS_GPU else dict(default)
        shape |= {name: given[name] for name in given.keys() & shape}
        if "kv_len" in given:
            shape.pop("spread", None)
        if "qo_len" in given.keys() & shape and "kv_len" not in given:
            shape["kv_len"] = max(shape["kv_len"], shape["qo_len"])
        elif "qo_len" in shape.keys() - given:
            shape["qo_len"] = min(shape["qo_len"], shape["kv_len"])
        shapes[name_of(shape)] = shape
    metafunc.parametrize("shape", shapes.values(), ids=shapes)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Only the cases that are selected must be possible."""
    for item in items:
        shape = item.callspec.params["shape"] if item.get_closest_marker("shapes") else {}
        if shape.get("qo_heads", 0) % shape.get("kv_heads", 1):
            raise pytest.UsageError(f"--qo-heads is no multiple of --kv-heads in {name_of(shape)}")
        if shape.get("qo_len", 0) > shape.get("kv_len", 0):
            raise pytest.UsageError(f"--qo-len is more than --kv-len in {name_of(shape)}")
        if shape.get("top_k", 0) > shape.get("experts", 0):
            raise pytest.UsageError(f"--top-k is more than --experts in {name_of(shape)}")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.compiled)
    item.add_marker(pytest.mark.benchmark(timer=clock_for_one_call))


def name_of(shape):
    return ",".join(f"{name}={size}" for name, size in shape.items())


def clock_for_one_call():
    """A round makes `CALLS` calls, so that a graph's launch and the wait for it hardly count."""
    return time.perf_counter() / CALLS


@pytest.fixture
def measure(request, benchmark, device):
    """`measure(call, is_right, ...)`, where `is_right` is given the last call's result.

    `plan` comes once before each round's calls, outside their graph, and is timed with them.
    `reset` comes before each round that is checked, so that no earlier call can pass for it.
    A call does `flops` operations, or else must move `nbytes`. A peer's `target` is the most that
    our time on a GPU may be, as a multiple of its own.
    """
    if GPU_PATH:
        request.getfixturevalue("flashinfer")
    params = dict(request.node.callspec.params)
    side, shape = params.pop("side"), params.pop("shape")
    work = " ".join([request.node.originalname.removeprefix("test_"), *params.values()])

    def check_and_time(
        call, is_right, *, plan=None, reset=None, nbytes=0, flops=0, in_graph=True, target=None
    ):
        results = []

        def queue():
            results.clear()
            for _ in range(CALLS - 1):
                call()
            results.append(call())

        run = recorded(queue, device) if in_graph and GPU_PATH else queue

        def one_round():
            if plan:
                plan()
            run()
            if HAS_GPU:
                torch.cuda.synchronize()

        def check():
            # A replay writes into the tensors that its capture filled.
            for stale in filter(torch.is_tensor, results):
                stale.fill_(torch.nan if stale.is_floating_point() else -1)
            if reset:
                reset()
            one_round()
            assert is_right(*results), f"{side} gave a wrong result"

        check()
        if rehearsing():  # Its times would mean nothing.
            benchmark.skipped = True
            return
        benchmark.group = f"{work}: {name_of(shape)}"
        benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=1)
        check()
        if benchmark.enabled:
            unit, amount = ("TFLOP/s", flops / 1e12) if flops else ("GB/s", nbytes / 1e9)
            benchmark.extra_info |= {
                unit: amount / benchmark.stats["median"],
                "target": target if HAS_GPU and side != OURS else None,
                "card": hardware(),
                "timed": TIMED,
            }
            request.config.stash.setdefault(MEASURED, []).append(benchmark.stats.as_dict())

    return check_and_time


def pytest_benchmark_update_machine_info(machine_info):
    versions = {name: metadata.version(name) for name in PACKAGES}
    machine_info |= {"card": hardware(), "timed": TIMED, "versions": versions}


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if measured := config.stash.get(MEASURED, None):
        terminalreporter.section(f"{hardware()}: timed {TIMED}")
        rows = [ratios.HEADING, *ratios.rows(measured)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())
