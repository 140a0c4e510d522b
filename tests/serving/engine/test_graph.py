"""The engine's decode step as a graph: on a GPU or on the strict device."""

import pytest
import torch

from slotwise.serving import Engine
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

pytestmark = [pytest.mark.integration, pytest.mark.cuda]

PROMPTS = random_prompts(3, 6, 5)


def count_forward_passes(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))
    return passes


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral"])
def test_replays_cross_pages_an_eos_and_a_full_pool(family, device):
    model = tiny_model(family, device)
    eos = alone(model, PROMPTS[0], 4)[-1]
    expected = [alone(model, PROMPTS[0], 12, eos_token_id=eos)]
    expected += [alone(model, prompt, 12) for prompt in PROMPTS[1:]]
    engine = Engine(model, num_pages=7, page_size=4, max_batch=4, burst=8, kernels="triton")
    requests = [engine.submit(PROMPTS[0], 12, stop_tokens=[eos])]
    requests += [engine.submit(prompt, 12) for prompt in PROMPTS[1:]]
    engine.step()
    passes = count_forward_passes(model)
    engine.step()
    assert len(passes) == 3, "eight steps ran the model's Python only to warm up twice and record"
    assert requests[0].finish_reason == "stop"
    assert min(len(r.output) for r in requests[1:]) < 1 + 8, "a row stalled for want of a page"
    assert [list(engine.stream(request)) for request in requests] == expected
    assert engine.stats.preemptions
    assert_nothing_leaked(engine)


def test_sampling_inside_a_graph_draws_what_eager_steps_draw(device):
    model = tiny_model(device=device)

    def run(**settings):
        engine = Engine(model, num_pages=16, page_size=4, max_batch=4, **settings)
        requests = [
            engine.submit(PROMPTS[0], 5, temperature=3, top_p=0.9, seed=1),
            engine.submit(PROMPTS[1], 9, temperature=3, seed=2),
            engine.submit(PROMPTS[2], 12),
        ]
        return [list(engine.stream(request)) for request in requests]

    assert run(kernels="triton", burst=4) == run(capture=False)


def test_a_model_that_cannot_be_captured_decodes_eagerly(device):
    def read_back(_, inputs):
        inputs[0].sum().item()

    model = tiny_model("mixtral", device)
    model.model.layers[1].mlp.gate.register_forward_pre_hook(read_back)
    expected = [alone(model, prompt, 4) for prompt in PROMPTS]
    engine = Engine(model, num_pages=8, page_size=4, max_batch=4, kernels="triton")
    with pytest.warns(UserWarning, match="decoding eagerly") as caught:  # noqa: PT031
        assert engine.generate(PROMPTS, 4) == expected
        assert engine.generate(PROMPTS, 4, temperature=1e-6) == expected
    (reason,) = [str(each.message) for each in caught if "eagerly" in str(each.message)]
    assert reason == f"decoding eagerly: {engine.eager_reason}"
    assert_nothing_leaked(engine)


def test_a_steady_step_has_no_upload_and_no_read_back(device, strict_cuda):
    """A burst's whole traffic is the one copy of its tokens, however many steps it has."""
    engine = Engine(tiny_model(device=device), num_pages=32, page_size=4, max_batch=4, burst=6)
    requests = [engine.submit(prompt, 30, temperature=1, top_p=0.9) for prompt in PROMPTS]
    engine.step()
    engine.step()
    (step,) = strict_cuda.graphs
    assert (step["uploads"], step["read_backs"]) == (0, 0)
    assert step["launches"] == 2 + 2 + 4 + 2  # pages, appends, sampling, accepting and retiring
    with strict_cuda.counting() as burst:
        engine.step()
    assert (burst["uploads"], burst["read_backs"]) == (0, 1)
    assert [len(request.output) for request in requests] == [1 + 6 + 6] * 3


def test_a_burst_waits_only_for_the_event_behind_its_tokens(device, flashinfer):
    engine = Engine(tiny_model(device=device, head_dim=64).bfloat16(), num_pages=32)
    requests = [engine.submit(prompt, 30, temperature=1, top_p=0.9) for prompt in PROMPTS]
    engine.step()
    engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(request.output) for request in requests] == [1 + 8 + 8] * 3
