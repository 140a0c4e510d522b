"""FlashInfer as other engines call it, at its best, with none of slotwise between."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from bench.rehearsal import sized
from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import graph
from slotwise.kvcache.attention.backend import load_flashinfer

PAGE_SIZE, DTYPE = 16, torch.bfloat16


def recorded(work, device):
    """Runs `work`, then captures it as `DecodeGraph` would. Returns what replays it."""
    return graph.recorder_for(torch.device(device)).record(work)


def scratch(device, megabytes=256):
    return torch.zeros(sized(megabytes, 64) << 20, dtype=torch.uint8, device=device)


def pinned(count, dtype=torch.int32):
    return torch.empty(count, dtype=dtype, pin_memory=True).zero_()


def has_xqa():
    return torch.cuda.get_device_capability()[0] in (9, 10, 12)


def xqa(page_table, lengths):
    """The decode that needs no plan: it reads the device's table and lengths."""
    flashinfer = load_flashinfer()
    workspace, longest = scratch(lengths.device), page_table.shape[1] * PAGE_SIZE

    def attend(q, pages):
        return flashinfer.decode.xqa_batch_decode_with_kv_cache(
            q, pages, workspace, page_table, lengths, longest, bmm1_scale=q.shape[2] ** -0.5
        )

    return attend


class FastPlanned:
    """FA2 decode for a graph, over the CSR arrays `csr`, replanned by `fast_decode_plan`.

    `heads` is the number of query heads, that of KV heads, and their size.
    """

    def __init__(self, csr, heads, **options):
        flashinfer = load_flashinfer()
        self._wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch(csr[0].device), "NHD", True, True, *csr, backend="fa2"
        )
        self._shape, self._no_indices = (*heads, PAGE_SIZE), csr[1][:0]
        self._options = options | {"q_data_type": DTYPE}
        self._wrapper.plan(*csr, *self._shape, **self._options)  # the fast one needs a first
        torch.cuda.synchronize()
        self._fast_plan, self.attend = flashinfer.decode.fast_decode_plan, self._wrapper.run
        self._schedules = itertools.cycle([pinned(8 << 20, torch.uint8) for _ in range(2)])

    def plan(self, indptr_cpu, last_page_len_cpu):
        """The upload of the last plan but one must have run."""
        wrapper = self._wrapper
        wrapper._pin_memory_int_workspace_buffer = next(self._schedules)
        csr = indptr_cpu, self._no_indices, last_page_len_cpu
        self._fast_plan(wrapper, *csr, *self._shape, **self._options)


class StepInputs(NamedTuple):
    """Views of one buffer, so that a step is one upload. XQA needs only the first three."""

    lengths: torch.Tensor
    positions: torch.Tensor
    slot_mapping: torch.Tensor
    last_page_len: torch.Tensor
    indptr: torch.Tensor
    indices: torch.Tensor


class _Staging:
    def __init__(self, sizes):
        self.buffer = pinned(sum(sizes))
        self.tensors = StepInputs(*self.buffer.split(sizes))
        self.arrays = StepInputs(*(tensor.numpy() for tensor in self.tensors))
        self.uploaded = torch.cuda.Event()


class HostScheduler:
    """Decode steps of rows that start at `length`, prepared by the host for "fa2" or "xqa".

    Rows are given all their pages beforehand. Two pinned buffers take turns, so the host works
    ahead of the GPU.
    """

    def __init__(self, backend, rows, length, room, heads, device):
        width = ceil_div(length + room, PAGE_SIZE)
        self.num_pages, self._length = rows * width, length
        pages = np.random.default_rng(0).permutation(self.num_pages).astype(np.int32)
        self._table = pages.reshape(rows, width)
        self._rows, self._columns = np.arange(rows), np.arange(width)
        self.page_table = torch.tensor(self._table, device=device)
        sizes = [rows, rows, rows, rows, rows + 1, self.num_pages]
        self._stagings = itertools.cycle([_Staging(sizes), _Staging(sizes)])
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.inputs = inputs = StepInputs(*self._buffer.split(sizes))
        self.csr = inputs.indptr, inputs.indices, inputs.last_page_len
        self._needs_csr, self._planned = backend == "fa2", None
        self.restart()
        self.step()
        if self._needs_csr:
            self._planned = FastPlanned(self.csr, heads)
            self.attend = self._planned.attend
        else:
            self.attend = xqa(self.page_table, inputs.lengths)

    def restart(self):
        self._lengths = np.full(len(self._rows), self._length, np.int32)

    def step(self):
        staging = next(self._stagings)
        staging.uploaded.synchronize()
        staged, used = staging.arrays, 3 * len(self._rows)
        page, offset = np.divmod(self._lengths, PAGE_SIZE)
        staged.positions[:] = self._lengths
        staged.slot_mapping[:] = self._table[self._rows, page] * PAGE_SIZE + offset
        self._lengths += 1
        staged.lengths[:] = self._lengths
        if self._needs_csr:
            np.add(offset, 1, out=staged.last_page_len)
            np.cumsum(page + 1, out=staged.indptr[1:])
            indices = self._table[self._columns <= page[:, None]]
            staged.indices[: len(indices)] = indices
            used = len(self._buffer) - self.num_pages + len(indices)
        self._buffer[:used].copy_(staging.buffer[:used], non_blocking=True)
        if self._planned:
            self._planned.plan(staging.tensors.indptr, staging.tensors.last_page_len)
        staging.uploaded.record()
