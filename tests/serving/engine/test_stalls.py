"""Requests wait for no capture, the device for no host, and rows that decode for no long prompt."""

from unittest import mock

import pytest
import torch

from slotwise.kvcache import DecodeGraph
from slotwise.serving import Engine
from slotwise.serving.engine.input_batch import AsyncOutput
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

PROMPTS = random_prompts(3, 6, 14)


@pytest.fixture
def events(monkeypatch):
    """Each "replay" of a graph, and each "wait" for tokens. A CPU's eager steps pose as replays."""
    events = []

    def watch(owner, name, event):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self: (events.append(event), method(self))[1])

    monkeypatch.setattr(DecodeGraph, "captures", True)
    watch(DecodeGraph, "replay", "replay")
    watch(AsyncOutput, "get_output", "wait")
    return events


@pytest.fixture
def model(device):
    return tiny_model(device=device, num_hidden_layers=1)


def engine_for(model, **settings):
    return Engine(model, **{"max_batch": 2, "burst": 2} | settings)


@pytest.mark.parametrize("draft_tokens", [0, 1])
@pytest.mark.cuda
@pytest.mark.integration
def test_nothing_is_captured_after_warming_up(model, draft_tokens):
    def captured():
        return sum(graph.num_graphs for graph in engine._runner.graphs.values())

    engine = engine_for(model, max_seq_len=8, draft_tokens=draft_tokens, kernels="triton")
    engine.warm_up()
    assert captured() == 3 * 2, "three for each power of two of rows"
    assert_nothing_leaked(engine)
    assert engine.generate(PROMPTS[:2], 3) == [alone(model, prompt, 3) for prompt in PROMPTS[:2]]
    engine.generate(PROMPTS[:1], 2, temperature=1, top_k=5)
    assert captured() == 3 * 2
    assert engine.stats.prefill_tokens == 3 + 6 + 3


def test_a_burst_is_queued_before_the_last_is_collected(model, events):
    engine = engine_for(model)
    assert engine.generate(PROMPTS[:1], 7) == [alone(model, PROMPTS[0], 7)]
    burst = ["replay"] * 2
    assert events == ["wait", *burst, *burst, "wait", *burst, "wait", "wait"]


def cancel_one(engine, requests):
    engine.cancel(requests[0])


def cancel_all_and_start_again(engine, requests):
    for request in requests:
        engine.cancel(request)
    requests.append(engine.submit(PROMPTS[0], 7))


def add_a_prompt(engine, requests):
    requests.append(engine.submit(PROMPTS[2], 7))


def warm_up(engine, requests):
    engine.warm_up()


@pytest.mark.parametrize("change", [cancel_one, cancel_all_and_start_again, add_a_prompt, warm_up])
def test_a_change_while_a_burst_is_queued_alters_no_token(model, events, change):
    engine = engine_for(model, page_size=4)
    requests = [engine.submit(prompt, 7) for prompt in PROMPTS[:2]]
    engine.step()
    engine.step()
    assert events.count("replay") == 4
    change(engine, requests)
    for request in requests:
        count = 3 if request.finish_reason == "cancelled" else 7
        assert list(engine.stream(request)) == alone(model, request.prompt, count)
    assert_nothing_leaked(engine)


def test_a_burst_that_old_weights_computed_is_dropped(model, events):
    engine = engine_for(model)
    request = engine.submit(PROMPTS[0], 7)
    engine.step()
    engine.step()
    with torch.no_grad():
        model.lm_head.weight.neg_()
    expected = request.output + alone(model, request.tokens, 4)
    assert list(engine.stream(request)) == expected


def test_rows_decode_in_their_graph_between_the_chunks_of_a_long_prompt(model, events):
    engine = engine_for(model, prefill_tokens=5)
    short = engine.submit(PROMPTS[0], 9)
    engine.step()
    long = engine.submit(PROMPTS[2], 2)
    next(engine.stream(long))
    assert (events.count("replay"), len(short.output)) == (2 + 2, 1 + 3 + 4)
    outputs = [list(engine.stream(request)) for request in (short, long)]
    assert outputs == [alone(model, PROMPTS[0], 9), alone(model, PROMPTS[2], 2)]


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_requests_that_end_together_are_released_together(model, share_prefixes):
    engine = engine_for(model, max_batch=3, page_size=4, share_prefixes=share_prefixes)
    allocator = engine.cache.allocator
    with mock.patch.object(allocator, "_shrink", wraps=allocator._shrink) as shrink:
        assert engine.generate(PROMPTS, 6) == [alone(model, prompt, 6) for prompt in PROMPTS]
    assert [sorted(call.args[0]) for call in shrink.call_args_list] == [[0, 1, 2]]
    assert_nothing_leaked(engine)
