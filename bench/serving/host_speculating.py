"""The least that an engine scheduled by the host must do to speculate in a graph."""

import numpy as np
import torch

from bench.peers import PAGE_SIZE, FastPlanned, StepInputs, pinned
from bench.serving.host_scheduled import HostScheduledDecoder
from bench.serving.llama import HEADS
from slotwise.kernels.launch import ceil_div
from slotwise.kernels.sampling.accept import NO_TOKEN, InputBuffers, accept
from slotwise.kernels.sampling.draft import draft


class VerifyScheduler:
    """Steps of `draws` tokens a row, from lengths that the host has read back.

    Rows are given all their pages beforehand. A read-back precedes each step, so one pinned buffer
    is enough.
    """

    def __init__(self, rows, longest, draws, device):
        width = ceil_div(longest + draws, PAGE_SIZE)
        self.num_pages = rows * width
        pages = np.random.default_rng(0).permutation(self.num_pages).astype(np.int32)
        self._table = pages.reshape(rows, width)
        self._draws, self._columns = np.arange(draws), np.arange(width)
        self.page_table = torch.tensor(self._table, device=device)
        sizes = [0, rows * draws, rows * draws, rows, rows + 1, self.num_pages]
        self._staging = pinned(sum(sizes))
        self._staged = StepInputs(*self._staging.split(sizes))
        self._arrays = StepInputs(*(tensor.numpy() for tensor in self._staged))
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.inputs = inputs = StepInputs(*self._buffer.split(sizes))
        self._upload(np.full(rows, longest))
        csr = inputs.indptr, inputs.indices, inputs.last_page_len
        self._planned = FastPlanned(csr, HEADS, q_len_per_req=draws)
        self.attend = self._planned.attend

    def step(self, cached):
        self._upload(cached)
        self._planned.plan(self._staged.indptr, self._staged.last_page_len)

    def _upload(self, cached):
        staged, positions = self._arrays, cached[:, None] + self._draws
        page, offset = np.divmod(positions, PAGE_SIZE)
        staged.positions[:] = positions.ravel()
        pages = np.take_along_axis(self._table, page, 1)
        staged.slot_mapping[:] = (pages * PAGE_SIZE + offset).ravel()
        staged.last_page_len[:] = offset[:, -1] + 1
        np.cumsum(page[:, -1] + 1, out=staged.indptr[1:])
        indices = self._table[self._columns <= page[:, -1:]]
        staged.indices[: len(indices)] = indices
        used = len(self._buffer) - self.num_pages + len(indices)
        self._buffer[:used].copy_(self._staging[:used], non_blocking=True)


class HostSpeculatingDecoder(HostScheduledDecoder):
    """It drafts and accepts on the device with our kernels, so only the scheduling differs."""

    def __init__(self, model, batch, prompt_length, steps, drafts):
        def filled(value, *shape):
            return torch.full((batch, *shape), value, dtype=torch.int32, device=model.device)

        self._final_length = final = prompt_length + 1 + steps
        req_index = torch.arange(batch, dtype=torch.int32, device=model.device)
        columns = filled(2), filled(final), filled(NO_TOKEN, 1), req_index, filled(0, final)
        self._buffers = InputBuffers(filled(0, 1 + drafts).long(), *columns)
        self._lengths = pinned(batch)
        super().__init__(VerifyScheduler(batch, final, 1 + drafts, model.device), model, steps)

    def _start(self, prompts, first_tokens):
        buffers, length = self._buffers, prompts.shape[1] + 1
        buffers.history[:, :length] = torch.cat([prompts, first_tokens[:, None]], 1)
        buffers.inputs[:, 0] = first_tokens
        buffers.lengths.fill_(length)
        self._lengths.fill_(length)
        draft(buffers.history, buffers.req_index, buffers.lengths, buffers.inputs)

    def _decode(self):
        lengths = self._lengths.numpy()
        while lengths.min() < self._final_length:
            self._scheduler.step(lengths - 1)
            self._replay()
            self._lengths.copy_(self._buffers.lengths)
        return self._buffers.history[:, -1 - self._steps :].tolist()

    def _step(self):
        buffers = self._buffers
        drawn = self._logits(buffers.inputs.flatten()).argmax(-1).view_as(buffers.inputs)
        accept(buffers, drawn, buffers.lengths < buffers.max_lengths)
        draft(buffers.history, buffers.req_index, buffers.lengths, buffers.inputs)
