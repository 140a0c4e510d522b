"""Mistakes that a CPU forgives, planted in slotwise itself. Each scene first passes without one.

tests/rdma/expert_cache/test_streams.py plants the expert arena's.
"""

import gc
from functools import cache

import numpy as np
import pytest
import torch

from ptx_emulator.card import replaced_throughout
from slotwise.kernels import launch
from slotwise.kvcache import DecodeGraph, transfer
from slotwise.kvcache.attention import backend, fa2, selector
from slotwise.serving import Engine
from slotwise.serving.engine.input_batch import AsyncOutput
from tests.kvcache.flashinfer_harness import Layers, flashinfer_cache, load
from tests.kvcache.reference import fill, make_cache
from tests.serving.tiny import random_prompts, tiny_model

pytestmark = pytest.mark.usefixtures("strict_cuda")

SECOND = "cuda:1"


def decode(run_step=lambda step: step.positions + 1):
    kv_cache = make_cache(SECOND, "triton")
    for _ in range(3):
        fill(kv_cache, {1: 3, 2: 1})
    graph = DecodeGraph(kv_cache, run_step)
    graph.replay()
    return graph


def test_a_launch_on_the_current_device(strict_cuda):
    def unguarded(kernel, grid, *args, **constants):
        kernel[grid](*args, **constants)

    decode()
    with replaced_throughout("slotwise", launch.launch, unguarded):  # noqa: SIM117
        with strict_cuda.expecting("got cuda:0 and cuda:1"):
            decode()


def test_a_recorder_that_does_not_wait_for_its_caller(strict_cuda, monkeypatch):
    assert decode().captures
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with strict_cuda.expecting("does not wait for earlier work on another stream"):
        decode()


def test_a_pageable_copy_in_a_step_that_falls_back(strict_cuda):
    """torch's debug mode does not see it, so only the capture fails."""
    with strict_cuda.expecting("pageable"), pytest.warns(UserWarning, match="decoding eagerly"):
        graph = decode(lambda step: torch.ones(2).to(SECOND, non_blocking=True))
    assert (graph.captures, len(strict_cuda.spoilt_captures)) == (False, 1)


def test_a_sync_in_a_step_that_falls_back(strict_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    with strict_cuda.expecting("item"), pytest.warns(UserWarning, match="decoding eagerly"):
        decode(lambda step: step.positions.max().item())
    assert strict_cuda.spoilt_captures == ["item"]


def test_uploads_through_one_pinned_buffer(strict_cuda):
    @cache
    def staging():
        pinned = torch.zeros(256, dtype=torch.int32, pin_memory=True)
        return pinned, pinned.numpy()

    def upload(values, device):
        (pinned, array), values = staging(), np.asarray(values)
        array[: values.size] = values.ravel()
        return pinned[: values.size].view(values.shape).to(device, non_blocking=True)

    decode()
    with replaced_throughout("slotwise", transfer.upload, upload):  # noqa: SIM117
        with strict_cuda.expecting("pinned memory was rewritten"):
            decode()


def test_tokens_that_are_read_before_their_copy_ends(strict_cuda, monkeypatch):
    engine = Engine(tiny_model(device=SECOND), num_pages=8, max_batch=1, capture=False)
    engine.generate(random_prompts(3), 2)
    monkeypatch.setattr(AsyncOutput, "_wait", lambda output: None)
    with strict_cuda.expecting("numpy does not wait"):
        engine.generate(random_prompts(4), 2)


@pytest.mark.usefixtures("flashinfer")
class TestFlashInfer:
    @pytest.fixture(autouse=True)
    def _no_self_test(self, monkeypatch):
        """It waits after every launch."""
        monkeypatch.setattr(selector, "failure", lambda *_: None)

    def attend(self, decode):
        kv_cache = flashinfer_cache(SECOND, decode)
        layers = Layers(kv_cache)
        load(kv_cache, {1: 5})
        for count in 2, 3, 4:  # newer releases take turns with two pinned buffers
            layers(kv_cache.step({1: count}))

    def test_a_workspace_on_the_current_device(self, strict_cuda, monkeypatch):
        self.attend("device")
        zeros = backend._zeros
        monkeypatch.setattr(
            backend, "_zeros", lambda size, device: zeros(size, torch.device("cuda"))
        )
        monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
        with strict_cuda.expecting("same device"):
            self.attend("device")

    def test_a_plan_that_does_not_wait_for_the_last_upload(self, strict_cuda, monkeypatch):
        self.attend("each")
        gc.collect()
        with monkeypatch.context() as patch, strict_cuda.expecting("was rewritten"):
            patch.setattr(torch.cuda.Event, "synchronize", lambda event: None)
            self.attend("each")
            torch.cuda.synchronize(SECOND)

    def test_a_plan_that_dies_before_its_upload(self, strict_cuda, monkeypatch):
        monkeypatch.setattr(fa2, "_await_upload", lambda *_: None)
        with strict_cuda.counting() as counts:
            self.attend("each")
            gc.collect()
        assert counts["freed_in_flight"]
