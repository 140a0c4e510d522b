"""FA2's planner twice over: FlashInfer's own, compiled to run on the CPU, and a Python model."""

import ctypes
import functools
import importlib.util
import itertools
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from slotwise.kernels.launch import ceil_div


@dataclass(frozen=True)
class PlanRequest:
    queries: list[int]
    pages: list[int]
    sms: int
    qo_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    graph: bool
    window_left: int
    no_split: bool = False
    uniform_q_len: int = 0  # newer decode wrappers promise one query a row with these two
    fixed_uniform_q_len: bool = False


def running_total(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def headers():
    return Path(importlib.util.find_spec("flashinfer").origin).parent / "data"


@functools.cache
def knows_fixed_query_length():
    scheduler = headers() / "include/flashinfer/attention/scheduler.cuh"
    return "fixed_uniform_q_len" in scheduler.read_text()


@functools.cache
def compiled_planner():
    if not shutil.which("nvcc"):
        stop = pytest.fail if os.environ.get("REQUIRE_NVCC") == "1" else pytest.skip
        stop("nvcc is needed to compile FlashInfer's planner")
    includes = ["include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "planner.so")
        command = ["nvcc", "-std=c++17", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC"]
        command += [f"-I{headers() / include}" for include in includes]
        command += [f"-DHAS_FIXED_UNIFORM_Q_LEN={knows_fixed_query_length():d}"]
        subprocess.run(
            [*command, Path(__file__).with_name("planner.cu"), "-o", library], check=True
        )
        return ctypes.CDLL(str(library))


def real_plan(request, workspace):
    """Write FlashInfer's plan into `workspace`, and return its `plan_info`."""
    info = torch.zeros(32, dtype=torch.int64)
    staging = torch.zeros_like(workspace)
    arrays = [
        info,
        workspace,
        staging,
        running_total(request.queries),
        running_total(request.pages),
    ]
    numbers = [len(workspace), 1 << 50, request.sms, len(request.pages), request.qo_heads]
    numbers += [request.kv_heads, request.head_dim, request.page_size, request.graph]
    numbers += [request.window_left, request.no_split]
    numbers += [request.uniform_q_len, request.fixed_uniform_q_len]
    length = compiled_planner().plan(
        *(ctypes.c_void_p(array.data_ptr()) for array in arrays), *map(ctypes.c_int64, numbers)
    )
    assert length > 0, f"FlashInfer refused {request}"
    return info[:length].tolist()


def model_plan(request, workspace):
    """Do as `real_plan` does, without nvcc. Also return the bytes of float workspace needed.

    The float sizes are those of FlashInfer 0.7.0, which asks for the most.
    """
    batch, tokens = len(request.pages), sum(request.queries)
    group = request.qo_heads // request.kv_heads
    budget = 2 * request.sms // request.kv_heads
    tile, tile_bound = _query_tile(request, group)
    tiles = [ceil_div(queries * group, tile) for queries in request.queries]

    reach = ceil_div(request.window_left + tile, request.page_size)
    pages = [max(min(p, reach) if request.window_left >= 0 else p, 1) for p in request.pages]
    size, high = max(128 // request.page_size, 1), max(pages)
    while size < high:
        middle = (size + high) // 2
        if sum(t * ceil_div(p, middle) for t, p in zip(tiles, pages, strict=True)) > budget:
            size = middle + 1
        else:
            high = middle
    splits = request.graph or size < max(pages)
    if request.no_split or (request.graph and request.fixed_uniform_q_len and tile_bound > budget):
        splits = False
    counts = [1 if request.no_split else ceil_div(p, size) for p in pages]
    items = [(r, t, c) for r in range(batch) for t in range(tiles[r]) for c in range(counts[r])]
    capacity = max(budget, tile_bound) if request.graph else len(items)

    used = 0

    def put(values, count=None, dtype=torch.int32, alignment=16):
        nonlocal used
        offset = ceil_div(used, alignment) * alignment
        used = offset + (count or len(values)) * dtype.itemsize
        if used > len(workspace):
            raise RuntimeError("Buffer overflow when allocating the int workspace")
        data = torch.as_tensor(values, dtype=dtype).view(torch.uint8)
        workspace[offset : offset + len(data)] = data
        return offset

    rows, query_tiles, chunks = (put(column, capacity) for column in zip(*items, strict=True))
    output = put(running_total(q * c for q, c in zip(request.queries, counts, strict=True)))
    chunk_tokens = put([(-1 if request.no_split else size) * request.page_size], alignment=1)
    num_tokens = put([tokens]) if request.graph else 0
    merge = valid = values_bytes = sums_bytes = 0
    if splits:
        each = (c for q, c in zip(request.queries, counts, strict=True) for _ in range(q))
        merge = put(running_total(each))
        sums_bytes = request.qo_heads * capacity * tile * 4
        values_bytes = sums_bytes * request.head_dim
    if request.graph if knows_fixed_query_length() else splits:
        valid = put([i < len(items) for i in range(capacity)], dtype=torch.uint8)
    info = [capacity, tokens, num_tokens, tile, rows, query_tiles, chunks, merge, output]
    info += [chunk_tokens, 0, values_bytes, valid, int(request.graph), int(splits)]
    return info, values_bytes + sums_bytes


def _query_tile(request, group):
    """The query tile's size, and the bound on the number of tiles that a graph is sized by."""
    batch, tokens = len(request.pages), sum(request.queries)
    packed = (tokens - batch + 1) * group if request.graph else tokens * group // batch
    if request.head_dim >= 512:
        tile = 16 if packed <= 32 else 32
    elif packed > 64 and request.head_dim < 256:
        tile = 128
    else:
        tile = 64 if packed > 16 else 16
    if request.uniform_q_len:
        return tile, batch * ceil_div(group, tile)
    return tile, ceil_div(tokens * group, tile) + batch - 1
