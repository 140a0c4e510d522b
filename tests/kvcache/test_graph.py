"""One recorded step, replayed unchanged, must do what eager steps do."""

import pytest
import torch

from slotwise.kvcache import DecodeGraph, KvCacheError, own_pool, paged_attention, transfer
from slotwise.kvcache import cache as cache_module
from tests.kvcache.reference import HEAD_DIM, assert_pages_accounted, make_cache, random_qkv
from tests.kvcache.replay import record_graphs

VOCABULARY = 50


class TinyModel:
    """Each token depends on every earlier one, through a full and a windowed layer."""

    def __init__(self, cache, prompts):
        self.cache = cache
        seeded = torch.Generator().manual_seed(0)
        self.embedding = torch.randn(VOCABULARY, 6, HEAD_DIM, generator=seeded).to(cache.device)
        self.head = torch.randn(2 * HEAD_DIM, VOCABULARY, generator=seeded).to(cache.device)
        self.latest = torch.zeros(cache.max_slots, dtype=torch.int64, device=cache.device)
        for request, length in enumerate(prompts):
            cache.acquire(request)
            prompt = (torch.arange(length, device=cache.device) * 7 + request) % VOCABULARY
            self.latest[request] = self.forward(cache.step({request: length}), prompt)[-1]

    def forward(self, step, tokens):
        q, k, v = (self.embedding[tokens] + step.positions[:, None, None].sin()).split(2, dim=1)
        hidden = step.attend(0, q, k, v) + step.attend(1, q, k, v, window=3)
        return (hidden.flatten(1) @ self.head).argmax(1)

    def run_step(self, step):
        latest = self.latest[: step.num_rows]
        sampled = torch.where(step.active, self.forward(step, latest), -1)
        latest.copy_(torch.where(step.active, sampled, latest))
        step.retire(sampled)
        return sampled

    def decode(self, steps, capture):
        graph = DecodeGraph(self.cache, self.run_step, capture)
        rows = len(self.cache.request_ids)
        return torch.stack([graph.replay()[:rows].clone() for _ in range(steps)]).T.tolist()


def test_replays_cross_pages_an_eos_and_a_full_pool(device, monkeypatch):
    alone = TinyModel(make_cache(device), [3, 4, 2]).decode(14, capture=False)
    eos = next(token for token in alone[1][7:] if token not in alone[1][:7])
    recorder, runs = record_graphs(monkeypatch), []
    for capture in False, True:
        cache = make_cache(device, "triton", num_pages=7)
        model = TinyModel(cache, [3, 4, 2])
        cache.stop_when(1, tokens=[eos])
        runs.append(model.decode(14, capture))
        idle = [request for request in (0, 2) if runs[-1][request][-1] == -1]
        assert idle, "17 and 16 tokens cannot fit in 7 pages"
        assert (cache.finished(), cache.stalled()) == ([1], idle)
        assert_pages_accounted(cache)

    assert runs[0] == runs[1]
    assert -1 in runs[1][0][:9], "the pool was never full"
    for got, expected in zip(runs[1], alone, strict=True):
        tokens = [token for token in got if token >= 0]
        assert len(tokens) > 7
        assert tokens == expected[: len(tokens)]
    assert len(recorder.recordings) == (device == "cpu")


def test_a_longer_row_gets_a_new_graph_before_it_could_lose_a_key(device, monkeypatch):
    sizes = {"num_pages": 80, "max_seq_len": 300}
    recorder = record_graphs(monkeypatch)
    eager = TinyModel(make_cache(device, **sizes), [254, 1]).decode(5, capture=False)
    assert TinyModel(make_cache(device, "triton", **sizes), [254, 1]).decode(5, True) == eager
    assert len(recorder.recordings) == 2 * (device == "cpu")


def test_drafts_are_verified_and_rolled_back_inside_a_graph(device, monkeypatch):
    record_graphs(monkeypatch)
    cache = make_cache(device, "triton")
    TinyModel(cache, [3, 4])
    accepted = torch.zeros(2, dtype=torch.int32, device=device)
    graph = DecodeGraph(cache, lambda step: step.rollback(accepted), tokens_per_row=4)
    for counts in [1, 4], [4, 0], [2, 3]:
        accepted.copy_(torch.tensor(counts))
        graph.replay()
    assert_pages_accounted(cache)
    assert cache.step({0: 1, 1: 1}).positions.tolist() == [10, 11]


def test_a_failed_capture_loses_no_row(device, monkeypatch):
    record_graphs(monkeypatch)
    cache = make_cache(device, "triton")
    TinyModel(cache, [3, 4])
    with pytest.raises(ZeroDivisionError):
        DecodeGraph(cache, lambda step: 1 / 0).replay()
    assert cache.decode_step().positions.tolist() == [3, 4]


def test_after_a_callers_own_capture_the_host_trusts_no_bound(device, monkeypatch):
    recorder = record_graphs(monkeypatch)
    cache = make_cache(device, "triton", num_pages=3)
    TinyModel(cache, [1])
    cache.decode_step()
    if device == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            cache.decode_step()
        replay = captured.replay
    else:
        with monkeypatch.context() as patch:
            patch.setattr(cache_module, "capturing", lambda device: True)
            replay = recorder.record(cache.decode_step)
    for _ in range(2):
        cache.truncate(0, 1)
        for _ in range(12):
            replay()
        assert not cache.has_room(1)
        assert cache.stalled() == [0]


def test_a_look_up_in_the_warm_up_does_not_hide_the_step(device, monkeypatch):
    record_graphs(monkeypatch)
    cache, seen = make_cache(device, "triton"), []
    TinyModel(cache, [4])
    DecodeGraph(cache, lambda step: seen or seen.append(cache.free_pages)).replay()
    assert_pages_accounted(cache)
    assert cache.fork(0, 1).position == 5


def test_what_a_graph_would_freeze_is_refused(device, monkeypatch):
    cache = make_cache(device, "triton")
    TinyModel(cache, [4])
    step, tensors = cache.decode_step(), random_qkv(cache, 1)
    for module in transfer, cache_module, own_pool:
        monkeypatch.setattr(module, "capturing", lambda device: True)
    for message, action in {
        "together with its `decode_step`": lambda: step.attend(0, *tensors),
        "run one decode_step like it": lambda: cache.decode_step(2),
        "uploads its batch": lambda: cache.step({0: 1}),
        "plans on the host": lambda: paged_attention(
            tensors[0], cache.layer_pages(0), step.metadata
        ),
    }.items():
        with pytest.raises(KvCacheError, match=message):
            action()


def test_the_twins_are_never_captured(device, monkeypatch):
    record_graphs(monkeypatch)
    assert not DecodeGraph(make_cache(device, "torch"), print).captures


def test_the_recorder_refuses_a_read_back(device, monkeypatch):
    if device == "cuda":
        pytest.skip("CUDA itself refuses")
    record_graphs(monkeypatch)
    cache = make_cache(device, "triton")
    cache.acquire(0)
    with pytest.raises(AssertionError, match="read-back"):
        DecodeGraph(cache, lambda step: step.positions.max().item()).replay()
