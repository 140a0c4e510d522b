"""The engine's own graph, scheduled as other engines do it: by the host, before every replay."""

import itertools

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import flashinfer_attention
from slotwise.kvcache.flashinfer_fa2 import host_csr
from slotwise.serving import Engine


def host_scheduled_engine(model, monkeypatch, *, num_pages, **settings):
    """For runs in which all `max_batch` prompts are equally long and are read in one step."""
    engine = Engine(model, num_pages=2 * num_pages, decode="each", **settings)
    cache, attention = engine.cache, engine.cache._pool.attention
    # Our cache would skip planning once the rows alone fill the GPU.
    monkeypatch.setattr(flashinfer_attention, "worth_splitting", lambda *_: True)

    step_kernels, decode_calls = cache._kernels.step, itertools.count()
    host = _Host(cache, first_page=num_pages)

    def step_unless_captured(table, arrays, longest):
        if arrays.slots.data_ptr() != cache._rows.slots.data_ptr():  # a prefill
            step_kernels(table, arrays, longest)
            host.page_table = None
        elif next(decode_calls) % 2 == 0:  # the warm-up that comes before each capture
            step_kernels(table, arrays, longest)

    def upload_then_plan(captured, lengths, plan=attention.before_replay):
        host.upload_step(lengths)
        plan(captured, lengths)

    cache._kernels = cache._kernels._replace(step=step_unless_captured)
    attention.before_replay = upload_then_plan
    return engine


class _Host:
    def __init__(self, cache, first_page):
        self.page_table = None
        self._cache, self._first_page = cache, first_page
        self._arrays = cache._rows.arrays(cache.max_slots, 1)

    def upload_step(self, lengths):
        """Three CSR arrays, positions and places: five uploads."""
        size, arrays = self._cache.page_size, self._arrays
        if self.page_table is None:
            self._take_over(prompt_length=lengths[0] - 1)
        indptr, last_page_len = host_csr(lengths, size)
        positions, pages = lengths - 1, np.diff(indptr.numpy())
        indices = self.page_table[np.arange(self.page_table.shape[1]) < pages[:, None]]
        last_pages = self.page_table[np.arange(len(lengths)), positions // size]
        for target, values in [
            (arrays.indptr, indptr.numpy()),
            (arrays.indices[: len(indices)], indices),
            (arrays.last_page_len, last_page_len.numpy()),
            (arrays.positions, positions),
            (arrays.places, last_pages * size + positions % size),
        ]:
            dtype, pinned = target.dtype, target.is_cuda
            target.copy_(torch.tensor(values, dtype=dtype, pin_memory=pinned), non_blocking=True)

    def _take_over(self, prompt_length):
        """Later pages come from the half of the pool that the device never reaches."""
        cache = self._cache
        table = cache._table.page_table.cpu().numpy()[cache._rows.slots_cpu]
        later = table[:, ceil_div(prompt_length, cache.page_size) :]
        later[:] = self._first_page + np.arange(later.size).reshape(later.shape)
        self.page_table = table
        self._arrays.active.fill_(True)
