"""Layers that differ, and the pages that they give up."""

import pytest
import torch

from slotwise.kvcache import DecodeGraph, LayerSpec, OutOfPages, PagedKvCache, PrefixIndex
from tests.kvcache.machine import Modelled
from tests.kvcache.reference import assert_attends, assert_pages_accounted, make_cache, snapshot

FULL, WINDOW, CHUNK = LayerSpec(2, 8), LayerSpec(2, 8, window=7), LayerSpec(2, 8, chunk=6)
MIXED = [
    LayerSpec(1, 16, window=7, sinks=True),
    LayerSpec(2, 8, v_head_dim=4, soft_cap=2.0),
    LayerSpec(1, 12, v_head_dim=8, latent=True),
    LayerSpec(4, 4, chunk=6),
    LayerSpec(1, 16, window=10, shares_kv_with=0),
]
TOKENS = list(range(64))


class Texts:
    """Fixed Q, K and V for each position of a few texts, and dense attention to check with."""

    def __init__(self, cache, count=2, length=64):
        def noise(*shape):
            return torch.randn(count, length, *shape).to(cache.device, cache.dtype)

        self.cache, self.sinks, self.layers = cache, noise(4)[0, 0], []
        for spec in cache.layers:
            k, v = noise(spec.num_kv_heads, spec.head_dim), noise(spec.num_kv_heads, spec.v_dim)
            if spec.shares_kv_with is not None:
                _, k, v = self.layers[spec.shares_kv_with]
            self.layers.append(
                (noise(4, spec.head_dim), k, k[..., : spec.v_dim] if spec.latent else v)
            )

    def attend(self, step, texts):
        """`texts` has each token's."""
        outs = []
        for layer, (spec, qkv) in enumerate(zip(self.cache.layers, self.layers, strict=True)):
            q, k, v = (part[texts, step.positions] for part in qkv)
            k, v = (k, None if spec.latent else v) if spec.shares_kv_with is None else (None, None)
            outs.append(step.attend(layer, q, k, v, sinks=self.sinks if spec.sinks else None))
        return outs

    def check(self, outs, tokens, text, start, end):
        for spec, out, (q, k, v) in zip(self.cache.layers, outs, self.layers, strict=True):
            options = {"window": spec.window, "chunk": spec.chunk, "soft_cap": spec.soft_cap}
            inputs = q[text, start:end], k[text, :end], v[text, :end]
            assert_attends(
                out[tokens], *inputs, sinks=self.sinks if spec.sinks else None, **options
            )

    def extend(self, request, count, text=0):
        if request not in self.cache.request_ids:
            self.cache.acquire(request)
        step = self.cache.step({request: count})
        start = int(step.positions[0])
        self.check(self.attend(step, text), slice(None), text, start, start + count)


def held(cache):
    return [table.num_pages - int(table.free_count) for table in cache.allocator.tables]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_mixed_layers_attend_right_through_a_fork_a_cut_and_a_prefix(device, layout):
    cache = make_cache(device, specs=MIXED, layout=layout)
    texts, prefixes = Texts(cache), PrefixIndex(cache)
    for count in 21, 16, 1, 3:
        texts.extend(0, count)
    assert held(cache) == [11, 5, 2]
    cache.fork(0, 1)
    cache.truncate(1, 38)
    texts.extend(1, 5)
    prefixes.publish(0, TOKENS[:41])
    cache.release(0)
    cache.acquire(2)
    assert prefixes.reuse(2, TOKENS) == 40
    texts.extend(2, 9)
    assert_pages_accounted(cache)


def replay_with_drafts(cache, steps):
    """Two rows verify three tokens a step, and keep some. One retires on the way."""
    texts, lengths = Texts(cache), [21, 3]
    for text, length in enumerate(lengths):
        texts.extend(text, length, text)
    text_of = torch.arange(2, device=cache.device).repeat_interleave(3)
    accepted = torch.zeros(2, dtype=torch.int64, device=cache.device)
    cache.stop_when(1, length=3 + steps)

    def run_step(step):
        outs = texts.attend(step, text_of)
        step.rollback(accepted)
        step.retire(accepted)
        return outs

    graph = DecodeGraph(cache, run_step, tokens_per_row=3)
    for turn in range(steps):
        counts = [(3, 3, 0, 3)[turn % 4], 2]
        accepted.copy_(torch.tensor(counts))
        outs = graph.replay()
        for text in range(2 if lengths[1] < 3 + steps else 1):
            texts.check(outs, slice(3 * text, 3 * text + 3), text, lengths[text], lengths[text] + 3)
            lengths[text] += counts[text]
    assert (graph.num_graphs, cache.finished()) == (1, [1])
    assert_pages_accounted(cache)


@pytest.mark.cuda
def test_pages_go_back_inside_a_graph(device):
    cache = make_cache(device, "triton", [WINDOW, CHUNK], num_pages=8)
    replay_with_drafts(cache, steps=7)
    assert cache.slot(0).position == 36 > 8 * 4


def test_pages_go_back_inside_a_graph_on_flashinfer(device, flashinfer):
    specs = [LayerSpec(2, 64, window=7), LayerSpec(2, 64), LayerSpec(2, 64, chunk=8)]
    cache = make_cache(
        device, "triton", specs, dtype=torch.bfloat16, max_slots=2, max_step_tokens=1
    )
    replay_with_drafts(cache, steps=7)
    assert held(cache) == [9, 2, 1]
    assert cache.attention_backends == ["flashinfer-device", "flashinfer-prefill"]


def test_the_host_counts_the_pages_that_come_back_without_asking(device, strict_cuda):
    cache = make_cache(
        device, "triton", [FULL, WINDOW], max_slots=1, max_step_tokens=1, page_size=2
    )
    cache.acquire(0)
    accepted = torch.full((1,), 2, device=device)
    cache.decode_step(2)
    with strict_cuda.counting() as counts:
        for _ in range(12):
            cache.decode_step(2).rollback(accepted)
    assert (counts["read_backs"], counts["uploads"]) == (0, 0)
    assert (held(cache), len(cache.layer_pages(1)[0])) == ([13, 4], 8)


def test_a_request_that_fits_num_pages_fits_in_one_step(device):
    cache = make_cache(device, specs=[WINDOW, FULL, CHUNK], num_pages=16)
    Texts(cache).extend(0, 64)
    assert cache.free_pages == 0


@pytest.mark.parametrize("keep_every_page", [False, True])
def test_a_cut_past_what_was_kept_is_refused(device, keep_every_page):
    cache = make_cache(device, specs=[FULL, WINDOW], keep_every_page=keep_every_page)
    texts = Texts(cache)
    texts.extend(0, 30)
    texts.extend(0, 9)
    assert cache.shortest_cut(0) == (0 if keep_every_page else 28)
    assert len(cache.read(0, 1)[0]) == (39 if keep_every_page else 19)
    assert torch.equal(cache.read(0, 1)[0][-19:], texts.layers[1][1][0, 20:39])
    if not keep_every_page:
        before = snapshot(cache)
        with pytest.raises(ValueError, match="cannot be cut to 27 tokens, but to 28 at the least"):
            cache.truncate(0, 27)
        assert snapshot(cache) == before
    for length in 3 if keep_every_page else 28, 0:
        cache.truncate(0, length)
        texts.extend(0, 2)
    assert_pages_accounted(cache)


def test_a_prefix_ends_where_the_window_still_has_its_pages(device):
    cache = make_cache(device, specs=[FULL, WINDOW])
    texts, prefixes = Texts(cache), PrefixIndex(cache)
    for end, count in (12, 12), (36, 24), (41, 5):
        texts.extend(0, count)
        if end != 36:
            prefixes.publish(0, TOKENS[:end])
    for request, (length, reused) in enumerate([(64, 40), (37, 36), (36, 12), (9, 8)], 1):
        cache.acquire(request)
        assert prefixes.reuse(request, TOKENS[:length]) == reused
        texts.extend(request, 1)


def test_a_small_group_evicts_the_start_of_a_prefix_and_leaves_the_others_alone(device):
    cache = make_cache(device, specs=[FULL, WINDOW], max_slots=1, max_step_tokens=4)
    texts, prefixes = Texts(cache), PrefixIndex(cache)
    for end in range(4, 61, 4):
        assert prefixes.evict(1)
        texts.extend(0, 4)
        prefixes.publish(0, TOKENS[:end])
    cache.release(0)
    assert prefixes.evict(16)
    assert (len(prefixes), held(cache)) == (15, [15, 5])
    cache.acquire(1)
    assert prefixes.reuse(1, TOKENS) == 60
    cache.widen(1, 128)
    with pytest.raises(OutOfPages, match="for the layers with a window or chunk"):
        cache.step({1: 12})


@pytest.mark.parametrize("length", [0, 24, 37])
def test_a_request_is_copied_to_another_cache_and_survives_widening(device, length):
    source, target = (make_cache(device, specs=MIXED, num_pages=pages) for pages in (11, 14))
    texts = Texts(source)
    source.acquire(0)
    for _ in range(length):
        texts.attend(source.step({0: 1}), 0)
    target.acquire(5)
    target.copy_request(source, 0, 5)
    assert held(target) == held(source)
    target.widen(9, 80)
    texts.cache = target
    texts.extend(5, 4)
    assert_pages_accounted(target)


def test_memory_buys_as_many_pages_as_fit(device):
    specs = [FULL, WINDOW, LayerSpec(2, 8, window=7, shares_kv_with=1)]
    options = {"max_slots": 2, "max_step_tokens": 8, "num_pages": None}
    cache = make_cache(device, specs=specs, memory=100 * 512 + 511, **options)
    assert [len(cache.layer_pages(layer)[0]) for layer in range(3)] == [86, 14, 14]
    assert cache.pool.tensor.nbytes == 100 * 512


@pytest.mark.parametrize(
    ("specs", "error", "message"),
    [
        ([], ValueError, "number of layers"),
        ([FULL, (2, 8)], TypeError, "layer 1 must be a LayerSpec"),
        ([LayerSpec(2, 8, shares_kv_with=0)], ValueError, "not before it"),
        ([FULL, LayerSpec(1, 8, shares_kv_with=0)], ValueError, "whose shape differs"),
    ],
)
def test_bad_layers_are_refused(device, specs, error, message):
    with pytest.raises(error, match=message):
        PagedKvCache.for_layers(specs, 4, device=device)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (0, {"window": 18}, "too few pages for a window of 18"),
        (0, {"sinks": None}, "no sinks were given"),
        (4, {}, "k and v must be None"),
    ],
)
def test_a_call_that_its_layer_cannot_serve_is_refused(device, layer, options, message):
    cache = make_cache(device, specs=MIXED)
    step, x = cache.step({cache.acquire(0).request_id: 1}), torch.ones(1, 1, 16, device=device)
    before = snapshot(cache)
    with pytest.raises(ValueError, match=message):
        step.attend(layer, x, x, x, **{"sinks": x[0, 0, :1]} | options)
    assert snapshot(cache) == before


@pytest.mark.parametrize("reach", [{"window": 2}, {"chunk": 2}], ids=str)
def test_a_retired_request_with_tightened_bounds_makes_no_room(device, reach):
    """The host still takes its first page for a late one, which lies past its new length."""
    model = Modelled(device, "torch", 2, num_pages=12, max_seq_len=40, reaches=[reach])
    model.acquire()
    (request,) = model.tokens
    model.step({request: 20})
    model.decode(1, stall=False, accepted=None, stopping=request)
    model.tighten(slack=0)
    model.decode(1, stall=True, accepted=None, stopping=None)
    assert not model.cache.has_room(13)
    model.check()
