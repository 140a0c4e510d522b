"""What a request generated serves the next turn, unless it cannot be trusted."""

import pytest
import torch

from slotwise.serving import Engine
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

PROMPT, QUESTION, OTHER = random_prompts(40, 5, 7)


def reused_by_the_next_turn(engine, model, request):
    before, turn = engine.stats.prefix_hit_tokens, request.tokens + QUESTION
    assert engine.generate([turn], 4) == [alone(model, turn, 4)]
    return engine.stats.prefix_hit_tokens - before


def answered(engine, *arguments, **options):
    request = engine.submit(*arguments, **options)
    list(engine.stream(request))
    return request


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"burst": 8}, {"burst": 8, "draft_tokens": 3}], ids=str)
def test_the_next_turn_reuses_the_answer(device, family, options):
    model = tiny_model(family, device)
    engine = Engine(model, **options)
    assert reused_by_the_next_turn(engine, model, answered(engine, PROMPT, 80)) == 112
    assert_nothing_leaked(engine)


@pytest.mark.cuda
def test_a_row_that_retired_in_a_graph_keeps_its_pages_from_the_others(device):
    model = tiny_model(device=device)
    answer = alone(model, OTHER, 12)
    stop = next(token for at, token in enumerate(answer) if at > 5 and token not in answer[:at])
    options = {"page_size": 4, "max_batch": 2, "max_seq_len": 40, "kernels": "triton"}
    engine = Engine(model, burst=4, **options)
    other = engine.submit(QUESTION, 22)
    request = answered(engine, OTHER, 20, stop_tokens=[stop])
    assert (request.finish_reason, other.done) == ("stop", False)
    assert list(engine.stream(other)) == alone(model, QUESTION, 22)
    assert reused_by_the_next_turn(engine, model, request) == (len(request.tokens) - 1) // 4 * 4
    assert_nothing_leaked(engine)


def test_a_cancelled_answer_is_reused_and_its_slot_is_free_at_once(device):
    model = tiny_model(device=device)
    engine = Engine(model)
    other, request = engine.submit(OTHER, 40), engine.submit(PROMPT, 80)
    while len(request.output) < 10:
        engine.step()
    engine.cancel(request)
    assert engine.cache.request_ids == [other.id]
    assert reused_by_the_next_turn(engine, model, request) == 48


def test_an_answer_that_ended_in_nan_is_not_reused(device):
    model = tiny_model(device=device)
    answer = alone(model, OTHER, 30)
    at = next(at for at in range(8, 30) if answer[at] not in OTHER + QUESTION + answer[:at])
    model.get_input_embeddings().weight.data[answer[at]] = torch.nan
    engine = Engine(model, page_size=2, burst=8)
    request = answered(engine, OTHER, 30)
    assert request.finish_reason == "error"
    del request.output[at:]
    assert reused_by_the_next_turn(engine, model, request) == 6


def test_a_prompt_cancelled_after_a_chunk_of_nan_is_not_reused(device):
    model = tiny_model(device=device)
    poison = next(token for token in range(1, 96) if token not in PROMPT)
    model.get_input_embeddings().weight.data[poison] = torch.nan
    engine = Engine(model, page_size=4, prefill_tokens=12)
    request = engine.submit([*PROMPT[:11], poison, *PROMPT], 2)
    engine.step()
    engine.cancel(request)
    assert engine.generate([PROMPT[:9]], 1) == [alone(model, PROMPT[:9], 1)]
    assert engine.stats.prefix_hit_tokens == 0


def test_an_answer_from_weights_that_came_and_went_is_not_reused(device):
    model = tiny_model(device=device)
    keys = model.model.layers[0].self_attn.k_proj.weight.data
    engine = Engine(model)
    request = engine.submit(PROMPT, 30)
    engine.step()
    keys.neg_()
    list(engine.stream(request))
    keys.neg_()
    assert reused_by_the_next_turn(engine, model, request) == 0


def test_nothing_is_reused_once_rope_is_dynamic(device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model(device=device, rope_parameters=rope, max_position_embeddings=48)
    with pytest.warns(UserWarning, match="RoPE is dynamic"):
        engine = Engine(model, max_seq_len=128, capture=False)
    assert reused_by_the_next_turn(engine, model, answered(engine, PROMPT, 30)) == 0
