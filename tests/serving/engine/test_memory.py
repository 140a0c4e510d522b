import warnings
from types import SimpleNamespace

import pytest
import torch

from slotwise.serving import Engine
from slotwise.serving.engine.memory import peak_bytes
from tests.serving.architectures import build
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

FREE = 2**24
PAGE_BYTES = 4096
LARGE = {"max_batch": 32, "max_seq_len": 4096, "prefill_tokens": 64}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=FREE))
    return tiny_model(max_position_embeddings=4096, intermediate_size=1024)


def test_the_peak_counts_what_is_alive_at_once_and_no_view(device):
    def work():
        kept = torch.zeros(1024, device=device)
        for _ in range(5):
            torch.zeros(2048, device=device)[:1024].add_(kept)

    assert peak_bytes(work, torch.device(device)) == 4 * (1024 + 2048)


def test_a_measured_pool_takes_what_the_largest_step_leaves(model):
    def pool_bytes(**settings):
        return Engine(model, **LARGE | settings).cache.num_pages * PAGE_BYTES

    assert pool_bytes() == FREE / 2
    small_steps = pool_bytes(memory="auto")
    assert 0.7 * FREE < small_steps < 0.9 * FREE
    # The MLP holds three rows of its width for each token.
    assert small_steps - pool_bytes(memory=" Auto", prefill_tokens=320) >= 256 * 3 * 1024 * 4
    assert pool_bytes(memory="auto", draft_tokens=3) < small_steps


def test_a_measured_pool_is_no_larger_than_a_full_batch_and_serves(model):
    engine, prompts = (
        Engine(model, max_batch=2, max_seq_len=32, memory="auto"),
        random_prompts(9, 4),
    )
    assert engine.cache.num_pages == 4
    assert engine.generate(prompts, 5) == [alone(model, prompt, 5) for prompt in prompts]
    assert_nothing_leaked(engine)


def test_steps_that_leave_no_room_for_a_pool_are_refused(model):
    with pytest.raises(MemoryError, match="lower prefill_tokens"):
        Engine(model, **LARGE | {"prefill_tokens": 1500}, memory="auto")


@pytest.mark.parametrize(("memory", "is_lowered"), [(2**20, True), (2**23, False), (None, True)])
def test_recurrent_state_counts_towards_memory(memory, is_lowered, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**21))
    model, prompts = build("qwen3_next"), random_prompts(9, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = Engine(model, memory=memory)
    mixers = engine._runner._states._states.values()
    state = sum(each.nbytes for states in mixers for each in states.values())
    pool = sum(each.nbytes for each in engine.cache.layer_pages(0))
    assert 0.99 < (state + pool) / (memory or 2**20) <= 1
    assert (engine.cache.max_slots < 64) == is_lowered
    assert any("requests run at once" in str(each.message) for each in caught) == is_lowered
    assert engine.generate(prompts, 3) == [alone(model, prompt, 3) for prompt in prompts]


def test_memory_that_holds_no_requests_state_is_refused():
    with pytest.raises(MemoryError, match="recurrent state takes"):
        Engine(build("qwen3_next"), memory="32KiB", share_prefixes=False)


def test_a_pool_has_one_size(model):
    with pytest.raises(ValueError, match="one of num_pages and memory"):
        Engine(model, memory="auto", num_pages=4)


def test_windowed_layers_get_only_the_pages_that_they_can_use():
    engine = Engine(tiny_model("gemma2"), max_batch=2, page_size=4, prefill_tokens=8)
    windowed, full = (len(engine.cache.layer_pages(layer)[0]) for layer in (0, 1))
    assert windowed < full / 4
