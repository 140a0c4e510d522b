"""FlashInfer's own FA2 planner, compiled to run on the CPU."""

import ctypes
import functools
import importlib.util
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from ptx_emulator.building import make
from slotwise.kernels.planning.schedule import PlanInfo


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
    total_num_rows: int = 0  # in graph mode, if it is more than the queries
    # Newer decode wrappers promise equally many queries a row with these two.
    uniform_q_len: int = 0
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
    source = Path(__file__).with_name("planner.cu")
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", str(source)]
    command += [f"-I{headers() / include}" for include in includes]
    command += [f"-DHAS_FIXED_UNIFORM_Q_LEN={knows_fixed_query_length():d}"]
    scheduler = headers() / "include/flashinfer/attention/scheduler.cuh"
    return ctypes.CDLL(str(make("planner.so", command, [source, scheduler])))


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
    numbers = [len(workspace), 1 << 50, request.sms, request.total_num_rows or sum(request.queries)]
    numbers += [len(request.pages), request.qo_heads]
    numbers += [request.kv_heads, request.head_dim, request.page_size, request.graph]
    numbers += [request.window_left, request.no_split]
    numbers += [request.uniform_q_len, request.fixed_uniform_q_len]
    length = compiled_planner().plan(
        *(ctypes.c_void_p(array.data_ptr()) for array in arrays), *map(ctypes.c_int64, numbers)
    )
    assert length > 0, f"FlashInfer refused {request}"
    return PlanInfo(*info[:length].tolist())


def schedule_entries(workspace, info, batch_size):
    """All that FA2 and its merge read of a plan, whatever its layout."""

    def ints(offset, count):
        return workspace[offset : offset + 4 * count].view(torch.int32).tolist()

    info = PlanInfo(*info)
    items = info.padded_batch_size
    if info.block_valid_mask_offset:
        valid = workspace[info.block_valid_mask_offset :][:items].tolist()
        items = sum(valid)
        assert valid == [1] * items + [0] * (len(valid) - items)
    o_indptr = ints(info.o_indptr_offset, batch_size + 1)
    entries = {
        "cta_tile_q": info.cta_tile_q,
        "request_indices": ints(info.request_indices_offset, items),
        "qo_tile_indices": ints(info.qo_tile_indices_offset, items),
        "kv_tile_indices": ints(info.kv_tile_indices_offset, items),
        "o_indptr": o_indptr,
    }
    tokens = (
        ints(info.total_num_rows_offset, 1)[0] if info.enable_cuda_graph else info.total_num_rows
    )
    if any(entries["kv_tile_indices"]) or (info.split_kv and info.enable_cuda_graph):
        entries["merge_indptr"] = ints(info.merge_indptr_offset, tokens + 1)
        entries["kv_chunk_size"] = ints(info.kv_chunk_size_ptr_offset, 1)
    return entries | {"total_num_rows": tokens}
