"""After an exception, the CUDA arena waits for its own work, and for nobody else's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slotwise.rdma import ExpertCache
from tests.rdma.scripted_client import ScriptedClient


def interrupted_cache(stream):
    """Its one slot is still being read on `stream`, by work that left no event."""
    cache = ExpertCache(ScriptedClient(layers=1, experts=2), 1, "cuda:1")
    seen = []

    def compute(wave):
        seen.append(cache.records[0].clone())
        raise KeyboardInterrupt

    with torch.cuda.stream(stream), pytest.raises(KeyboardInterrupt):
        cache.visit(0, {0: 1}, compute)
    return cache, seen[0]


def test_a_slot_is_not_refilled_under_a_use_that_was_cut_short(strict_cuda):
    stream = torch.cuda.Stream("cuda:1")
    cache, first = interrupted_cache(stream)
    second = []
    cache.visit(0, {1: 1}, lambda wave: second.append(cache.records[0].clone()))
    stream.synchronize()
    assert (first.tolist(), second[0].tolist()) == ([0, 0], [0, 1])


def test_recovering_does_not_spoil_another_threads_capture(strict_cuda):
    cache, _ = interrupted_cache(torch.cuda.Stream("cuda:1"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(1), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        torch.ones(2, device="cuda:1")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(cache.poll).result()
    assert (len(strict_cuda.graphs), strict_cuda.spoilt_captures) == (1, [])
