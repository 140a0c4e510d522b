"""One recorded step, replayed unchanged, must do what eager steps do."""

import contextlib
import gc

import pytest
import torch

from slotwise.kvcache import DecodeGraph, KvCacheError, paged_attention
from tests.kvcache.flashinfer_harness import capturing
from tests.kvcache.reference import HEAD_DIM, assert_pages_accounted, fill, make_cache, random_qkv

pytestmark = pytest.mark.cuda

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
        graph = self.graph = DecodeGraph(self.cache, self.run_step, capture)
        rows = len(self.cache.request_ids)
        return torch.stack([graph.replay()[:rows].clone() for _ in range(steps)]).T.tolist()


@pytest.mark.integration
def test_replays_cross_pages_an_eos_and_a_full_pool(device):
    alone = TinyModel(make_cache(device), [3, 4, 2]).decode(14, capture=False)
    eos = next(token for token in alone[1][7:] if token not in alone[1][:7])
    runs = []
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
    assert model.graph.num_graphs == 1


@pytest.mark.parametrize("by_length", [False, True])
def test_a_growing_row_needs_a_new_graph_only_if_attention_pads_it(device, monkeypatch, by_length):
    sizes = {"num_pages": 80, "max_seq_len": 300}
    monkeypatch.setattr("slotwise.kvcache.graph.pads_every_row", lambda cache: by_length)
    eager = TinyModel(make_cache(device, **sizes), [254, 1]).decode(5, capture=False)
    model = TinyModel(make_cache(device, "triton", **sizes), [254, 1])
    assert model.decode(5, capture=True) == eager
    assert model.graph.num_graphs == 1 + by_length


@pytest.mark.parametrize(("max_slots", "graphs"), [(1, 1), (4, 3), (5, 4)])
def test_after_a_warm_up_no_graph_is_captured(device, max_slots, graphs):
    cache = make_cache(device, "triton", max_slots=max_slots)
    graph = DecodeGraph(cache, lambda step: step.positions)
    graph.warm_up()
    assert graph.num_graphs == graphs
    for rows in range(1, max_slots + 1):
        cache.acquire(rows)
        graph.warm_up()
        assert graph.replay().tolist()[:rows] == list(reversed(range(rows)))
    assert graph.num_graphs == graphs


def test_drafts_are_verified_and_rolled_back_inside_a_graph(device):
    cache = make_cache(device, "triton")
    TinyModel(cache, [3, 4])
    accepted = torch.zeros(2, dtype=torch.int32, device=device)
    graph = DecodeGraph(cache, lambda step: step.rollback(accepted), tokens_per_row=4)
    for counts in [1, 4], [4, 0], [2, 3]:
        accepted.copy_(torch.tensor(counts))
        graph.replay()
    assert_pages_accounted(cache)
    assert cache.step({0: 1, 1: 1}).positions.tolist() == [10, 11]


def test_capture_is_true_or_false(device):
    with pytest.raises(TypeError, match="capture must be True or False"):
        DecodeGraph(make_cache(device, "triton"), lambda step: None, capture="false")


def test_a_failed_capture_loses_no_row(device):
    cache = make_cache(device, "triton")
    TinyModel(cache, [3, 4])
    with pytest.raises(ZeroDivisionError):
        DecodeGraph(cache, lambda step: 1 / 0).replay()
    assert cache.decode_step().positions.tolist() == [3, 4]


def test_after_a_callers_own_capture_the_host_trusts_no_bound(device):
    cache = make_cache(device, "triton", num_pages=3)
    TinyModel(cache, [1])
    cache.decode_step()
    with capturing(device) as graph:
        cache.decode_step()
    for _ in range(2):
        cache.truncate(0, 1)
        for _ in range(12):
            graph.replay()
        assert not cache.has_room(1)
        assert cache.stalled() == [0]


def test_a_look_up_in_the_warm_up_does_not_hide_the_step(device):
    cache, seen = make_cache(device, "triton"), []
    TinyModel(cache, [4])
    DecodeGraph(cache, lambda step: seen or seen.append(cache.free_pages)).replay()
    assert_pages_accounted(cache)
    assert cache.fork(0, 1).position == 5


@pytest.mark.parametrize("is_read_inside", [True, False])
def test_the_metadata_of_drafts_follows_replays(device, is_read_inside):
    cache = make_cache(device, "triton")
    fill(cache, {0: 3})

    def run_step(step):
        return step.metadata.lengths() if is_read_inside else step.metadata

    graph = DecodeGraph(cache, run_step, tokens_per_row=3)
    for expected in [4, 5, 6], [7, 8, 9]:
        result = graph.replay()
        assert (result if is_read_inside else result.lengths()).tolist() == expected


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_would_freeze_is_refused(device):
    cache = make_cache(device, "triton")
    TinyModel(cache, [4])
    step, tensors = cache.decode_step(), random_qkv(cache, 1)
    for message, action in {
        "together with its `decode_step`": lambda: step.attend(0, *tensors),
        "run one decode_step like it": lambda: cache.decode_step(2),
        "uploads its batch": lambda: cache.step({0: 1}),
        "checks its batch on the host": lambda: paged_attention(
            tensors[0], cache.layer_pages(0), step.metadata
        ),
    }.items():
        with capturing(device), pytest.raises(KvCacheError, match=message):
            action()


def test_the_twins_are_never_captured(device):
    assert not DecodeGraph(make_cache(device, "torch"), print).captures


def test_a_step_that_cannot_be_captured_runs_eagerly(device):
    cache = make_cache(device, "triton")
    TinyModel(cache, [3, 4, 1])
    graph = DecodeGraph(cache, lambda step: step.positions.max().item())
    with pytest.warns(UserWarning, match="decoding eagerly: the step cannot be captured"):
        assert graph.replay() == 4
    assert (graph.replay(), graph.captures) == (5, False)
    assert "waits for the device" in graph.eager_reason
    assert_pages_accounted(cache)
    assert torch.rand(1, device=device) < 1  # torch's generator was left capturing
    assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_during_a_capture(device, fails):
    cache, collecting = make_cache(device, "triton"), []
    TinyModel(cache, [3])
    graph = DecodeGraph(cache, lambda step: (collecting.append(gc.isenabled()), 1 / (not fails)))
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        graph.replay()
    assert collecting == [False] * (1 if fails else 3)
    assert gc.isenabled()


def test_a_graph_follows_its_cache_when_that_is_widened(device):
    expected = TinyModel(make_cache(device), [3, 4]).decode(9, capture=False)
    cache = make_cache(device, "triton", max_slots=2, max_seq_len=8)
    graph = DecodeGraph(cache, TinyModel(cache, [3, 4]).run_step)
    tokens = [graph.replay().tolist() for _ in range(3)]
    cache.widen(max_slots=5, max_seq_len=40)
    tokens += [graph.replay().tolist() for _ in range(6)]
    assert torch.tensor(tokens).T.tolist() == expected
    assert (cache.max_slots, cache.max_seq_len, cache.acquire(9).kv_cache_idx) == (5, 40, 2)
    assert_pages_accounted(cache)
