"""FlashInfer's real Python wrappers over modules that compute nothing, to count uploads and waits.

The emulator runs all work at once, so it cannot show a plan that overwrites its pinned buffer while
a copy of it is still queued. Here the stream is always stalled: an upload runs only when awaited.
"""

import contextlib
import functools
import importlib
import weakref
from types import SimpleNamespace

import pytest
import torch

from ptx_emulator.card import replaced_throughout
from slotwise.kernels.schedule import PlanInfo
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import csr_attention, own_pool
from slotwise.kvcache.attention.flashinfer import choice
from slotwise.kvcache.attention.flashinfer.base import load_flashinfer
from tests.conftest import HAS_GPU

MULTIPROCESSORS = 16


@pytest.fixture
def stand_in(monkeypatch):
    if HAS_GPU:
        pytest.skip("FlashInfer would keep the stand-in's answers for the real GPU")
    utils, prefill = load_flashinfer().utils, importlib.import_module("flashinfer.prefill")
    card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS, major=9, minor=0)
    counts, empty, patch = StandIn(), torch.empty, monkeypatch.setattr
    patch(utils, "is_sm90a_supported", lambda device: False)
    patch(choice, "failure", lambda *_: None)
    patch(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    patch(torch.cuda, "Event", functools.partial(_Event, counts))
    patch(torch.cuda, "device", lambda device: contextlib.nullcontext())
    patch(torch.cuda, "current_stream", lambda device=None: None)
    patch(torch.cuda, "get_device_properties", lambda device=None: card)
    fa2 = _module(plan=counts.plan, paged_run=lambda *_: None, ragged_run=None)
    patch(prefill, "_gen_batch_prefill_primary_module", fa2)
    patch(prefill, "_gen_batch_prefill_independent_paged_module", lambda *args: None)
    own_pool._attention.cache_clear()
    with replaced_throughout("slotwise", csr_attention.runs_flashinfer, lambda device: True):
        yield counts
    own_pool._attention.cache_clear()
    prefill.get_batch_prefill_module.cache_clear()


class StandIn:
    def __init__(self):
        self.plans = self.waits = self.freed_while_uploading = 0
        self.uploads_done = 0
        self._latest_upload = {}

    def plan(self, scratch, workspace, staging, qo_indptr, indptr, lengths, tokens, rows, *_):
        assert not transfer.capturing(workspace.device), "plan() inside a capture"
        if id(staging) not in self._latest_upload:
            weakref.finalize(staging, self._freed, id(staging))
        waiting = self._latest_upload.get(id(staging), 0) > self.uploads_done
        assert not waiting, "the staging buffer was rewritten before its upload had run"
        self.plans += 1
        self._latest_upload[id(staging)] = self.plans
        # No kernel reads the schedule, so all its arrays may lie at offset 0.
        sizes = {"padded_batch_size": rows, "total_num_rows": tokens, "cta_tile_q": 16}
        return list(PlanInfo(**dict.fromkeys(PlanInfo._fields, 0) | sizes))

    def _freed(self, staging_id):
        self.freed_while_uploading += self._latest_upload.pop(staging_id) > self.uploads_done


class _Event:
    def __init__(self, stand_in, **_):
        self._stand_in, self._follows = stand_in, 0

    def record(self, stream=None):
        self._follows = self._stand_in.plans

    def query(self):
        return self._follows <= self._stand_in.uploads_done

    def synchronize(self):
        self._stand_in.waits += not self.query()
        self._stand_in.uploads_done = max(self._stand_in.uploads_done, self._follows)


def _module(**functions):
    built = SimpleNamespace(name="stand_in", build_and_load=lambda: SimpleNamespace(**functions))
    return lambda *_, **__: built
