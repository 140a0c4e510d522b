import gc
import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from slotwise.serving import Engine, attach
from tests.interrupts import interrupt
from tests.serving.tiny import (
    FAMILIES,
    VOCABULARY,
    alone,
    assert_nothing_leaked,
    random_prompts,
    tiny_model,
)

PROMPTS = random_prompts(11, 1, 4, 23, 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_stock_tokens(family, device):
    model = tiny_model(family, device)
    pages = 14 if device == "cpu" else 16  # with graphs, rows also decode between a prompt's chunks
    engine = Engine(model, num_pages=pages, page_size=4, prefill_tokens=7, max_batch=4, burst=3)
    assert engine.generate(PROMPTS, 16) == [alone(model, prompt, 16) for prompt in PROMPTS]
    # Where every layer has a window, the pages that they give back make the pool large enough.
    assert bool(engine.stats.preemptions) != all(layer.window for layer in engine.cache.layers)
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.integration
def test_any_mix_gives_each_request_the_tokens_it_gets_alone(seed, device):
    """Requests join and are cancelled at random, with shared prefixes and too few pages."""
    rng, model = random.Random(seed), tiny_model(("llama", "mistral")[seed % 2], device)
    page_size = rng.choice([1, 3, 4, 16])
    engine = Engine(
        model,
        num_pages=-(-rng.randint(44, 100) // page_size),
        page_size=page_size,
        prefill_tokens=rng.choice([1, 5, 64]),
        max_batch=rng.choice([2, 5, 16]),
        burst=rng.choice([1, 4, 8]),
    )
    solo = Engine(model, max_batch=1, share_prefixes=False, burst=1)
    stems, submitted = random_prompts(20, 20, seed=seed), []
    for tail in random_prompts(*(rng.randint(1, 8) for _ in range(14)), seed=seed + 100):
        prompt = rng.choice(stems)[: rng.choice([0, 7, 20])] + tail
        options = {
            "max_new_tokens": rng.randint(1, 16),
            "stop_tokens": rng.sample(range(VOCABULARY), 4),
            "temperature": rng.choice([0, 0.7, 2]),
            "top_p": rng.choice([1, 0.8]),
            "seed": rng.getrandbits(63),
        }
        submitted.append((engine.submit(prompt, **options), solo.generate([prompt], **options)[0]))
        for _ in range(rng.randrange(3)):
            engine.step()
        if rng.random() < 0.2:
            engine.cancel(rng.choice(submitted)[0])
    while engine.busy:
        engine.step()
    for request, expected in submitted:
        cancelled = request.finish_reason == "cancelled"
        assert request.output == (expected[: len(request.output)] if cancelled else expected)
    assert_nothing_leaked(engine)


def test_the_models_eos_ends_a_request_and_is_included(device):
    model = tiny_model(device=device)
    tokens = alone(model, PROMPTS[0], 12)
    model.generation_config.eos_token_id = [tokens[5], VOCABULARY - 1]
    engine = Engine(model, burst=8)
    stopped, unstopped = (
        engine.submit(PROMPTS[0], 12),
        engine.submit(PROMPTS[0], 12, stop_tokens=[]),
    )
    assert list(engine.stream(stopped)) == alone(model, PROMPTS[0], 12) != tokens
    assert list(engine.stream(unstopped)) == tokens
    assert (stopped.finish_reason, unstopped.finish_reason) == ("stop", "length")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 3, "top_k": 4, "seed": 1}])
def test_logprobs_are_of_the_unscaled_logits_and_draws_among_the_top_k(sampling, device):
    model = tiny_model(device=device)
    engine = Engine(model, prefill_tokens=8, burst=3)
    request, other = engine.submit(PROMPTS[0], 20, logprobs=True, **sampling), engine.submit([1])
    output = torch.tensor(list(engine.stream(request)), device=device)[:, None]
    stock = model(torch.tensor([request.tokens], device=device)).logits[0, -21:-1].log_softmax(-1)
    assert request.logprobs == pytest.approx(stock.gather(1, output)[:, 0].tolist(), abs=1e-3)
    ranks = (stock > stock.gather(1, output)).sum(1)
    assert ranks.max() == sampling.get("top_k", 1) - 1
    assert other.logprobs is None


def test_a_stream_is_lazy_and_ends_when_cancelled():
    engine = Engine(tiny_model())
    request = engine.submit(PROMPTS[0], 50)
    stream = engine.stream(request)
    assert [next(stream), next(stream)] == request.output
    engine.cancel(request)
    assert (list(stream), request.finish_reason) == ([], "cancelled")
    assert_nothing_leaked(engine)


def test_a_request_is_checked_with_no_effect_on_a_step_in_another_thread():
    engine = Engine(tiny_model(), num_pages=4)
    with (allocator := engine.cache.allocator):
        with pytest.raises(ValueError, match="the pool has 4"):
            engine.submit([1], 100)
        assert allocator.epoch == 0


def test_a_hook_may_submit_in_the_middle_of_a_step():
    model, requests = tiny_model(), []
    expected, engine = [alone(model, prompt, 6) for prompt in PROMPTS], Engine(model)

    def submit_the_next(*_):
        if len(requests) < len(PROMPTS):
            requests.append(engine.submit(PROMPTS[len(requests)], 6))

    submit_the_next()
    model.model.layers[0].register_forward_hook(submit_the_next)
    while engine.busy:
        engine.step()
    assert [request.output for request in requests] == expected
    assert engine.stats.prefill_tokens == sum(map(len, PROMPTS))


def at_pass(model, number, action):
    passes = itertools.count(1)

    def hook(*_):
        if next(passes) == number:
            action()

    model.model.layers[0].register_forward_hook(hook)


@pytest.mark.parametrize(("victim", "number", "tokens"), [(0, 1, 1), (0, 3, 3), (4, 3, 0)])
def test_a_hook_may_cancel_and_clear_prefixes_in_the_middle_of_a_step(victim, number, tokens):
    model = tiny_model()
    expected, engine = [alone(model, p, 6) for p in PROMPTS], Engine(model, max_batch=4)
    requests = [engine.submit(prompt, 6) for prompt in PROMPTS]
    at_pass(model, number, lambda: (engine.cancel(requests[victim]), engine.clear_prefixes()))
    for _ in range(number):
        engine.step()
    assert requests[victim].finish_reason == "cancelled"
    del expected[victim][tokens:]
    assert [list(engine.stream(request)) for request in requests] == expected
    assert engine.stats.prefill_tokens == sum(len(r.prompt) for r in requests if r.output)
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("method", ["step", "warm_up"])
def test_a_hook_that_runs_the_engine_is_refused_and_its_cancel_still_holds(method):
    model = tiny_model()
    expected, engine = [alone(model, prompt, 6) for prompt in PROMPTS], Engine(model)
    first, *others = (engine.submit(prompt, 6) for prompt in PROMPTS)
    at_pass(model, 3, lambda: (engine.cancel(first), getattr(engine, method)()))
    with pytest.raises(RuntimeError, match="within its step"):
        list(engine.stream(first))
    assert (first.output, first.finish_reason) == (expected[0][:2], "cancelled")
    assert [list(engine.stream(request)) for request in others] == expected[1:]
    assert_nothing_leaked(engine)


def test_threads_may_stream_from_one_engine():
    model = tiny_model()
    expected, engine = [alone(model, prompt, 20) for prompt in PROMPTS], Engine(model)
    with ThreadPoolExecutor(5) as threads:
        results = threads.map(lambda p: list(engine.stream(engine.submit(p, 20))), PROMPTS)
    assert list(results) == expected


def test_decoding_goes_on_while_a_long_prompt_is_read_in_chunks():
    model, widths = tiny_model(), []
    engine = Engine(model, prefill_tokens=8)
    short = engine.submit(PROMPTS[2], 20)
    engine.step()
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape))
    next(engine.stream(engine.submit(PROMPTS[3], 5)))
    assert widths == [(1, 1 + 8), (1, 1 + 8), (1, 1 + 7)]
    assert len(short.output) == 4


def test_requests_that_arrive_together_compute_their_prefix_once(device):
    model, (stem,) = tiny_model(device=device), random_prompts(26)
    prompts = [stem + tail for tail in random_prompts(3, 5, 4, seed=1)]
    engine = Engine(model, page_size=4, prefill_tokens=10)
    assert engine.generate(prompts, 5) == [alone(model, prompt, 5) for prompt in prompts]
    assert engine.stats.prefix_hit_tokens == 2 * 24
    assert engine.stats.prefill_tokens == sum(map(len, prompts)) - 2 * 24


def test_namespaces_share_nothing():
    engine = Engine(tiny_model(), page_size=4)
    for namespace, hits in [("a", 0), ("b", 0), (None, 0), ("a", 20)]:
        engine.generate([PROMPTS[3]], 2, namespace=namespace)
        assert engine.stats.prefix_hit_tokens == hits


def test_recomputing_after_a_preemption_is_no_prefix_hit():
    engine = Engine(tiny_model(), num_pages=24)
    engine.generate(random_prompts(*[64] * 8), 64)
    assert engine.stats.preemptions
    assert engine.stats.prefix_hit_tokens == 0


def test_admitting_many_requests_is_linear_work():
    model = tiny_model()

    def lines_run(count):
        engine = Engine(model, max_batch=count, page_size=2, max_seq_len=8, prefill_tokens=9999)
        for prompt in itertools.islice(itertools.product(range(VOCABULARY), repeat=2), count):
            engine.submit([*prompt, 1], 1)
        points = interrupt(engine.step, at=None, within=("slotwise.serving.engine",))
        assert engine.stats.generated_tokens == count
        return len(points)

    assert lines_run(640) < 8.5 * lines_run(80)


def test_a_dropped_engine_needs_no_garbage_collection(device):
    """A collection during another engine's capture would free this one's graphs, and spoil it."""
    gc.disable()
    try:
        engine = Engine(tiny_model(device=device))
        engine.generate(PROMPTS, 3)
        parts = engine, engine.cache, *engine._runner.graphs.values()
        references = list(map(weakref.ref, parts))
        del engine, parts
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_the_default_device_is_not_ours():
    model = tiny_model()

    def sampled():
        torch.manual_seed(0)
        return Engine(model, page_size=4, num_pages=12).generate(PROMPTS * 2, 5, temperature=1)

    with torch.device("meta"):
        outputs = sampled()
    assert outputs == sampled()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "linear", "factor": 4.0},
    ],
    ids=["yarn", "linear"],
)
def test_a_stretched_context_is_served(rope):
    model, (prompt,) = tiny_model(max_position_embeddings=32, rope_scaling=rope), random_prompts(48)
    engine = Engine(model, max_seq_len=None if rope["rope_type"] == "yarn" else 128)
    assert engine.cache.max_seq_len == 128
    assert engine.generate([prompt], 6) == [alone(model, prompt, 6)]
    with pytest.raises(ValueError, match="from 1 to 128"):
        Engine(model, max_seq_len=129)


@pytest.mark.parametrize("failing_call", [1, 2, 5])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_in_the_model_loses_no_request(failing_call, error):
    model = tiny_model()
    expected = [alone(model, prompt, 12) for prompt in PROMPTS]
    engine, calls = Engine(model, page_size=4, prefill_tokens=30, burst=4), []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise error

    model.model.layers[1].register_forward_pre_hook(fail_once)
    requests = [engine.submit(prompt, 12) for prompt in PROMPTS]
    with pytest.raises(error):
        list(engine.stream(requests[0]))
    assert [list(engine.stream(request)) for request in requests] == expected
    assert_nothing_leaked(engine)


def test_an_attached_model_serves_an_engine_too():
    model = tiny_model()
    expected = alone(model, PROMPTS[0], 8)
    attach(model)
    assert Engine(model).generate(PROMPTS[:1], 8) == [expected] == [alone(model, PROMPTS[0], 8)]


def test_streamed_experts_run_eagerly_and_count_only_decode_steps():
    model, passes = tiny_model("mixtral"), []
    model.register_forward_hook(lambda *_: passes.append(None))
    model.streamed_experts = SimpleNamespace(
        counters=lambda: SimpleNamespace(uses=4 * len(passes), reads=len(passes), demand_misses=0)
    )
    with pytest.warns(UserWarning, match="eagerly: streamed experts"):
        engine = Engine(model, prefill_tokens=4)
    engine.generate(PROMPTS[:1], 6)
    assert (engine.stats.expert_uses, engine.stats.expert_reads) == (4 * 5, 5)


def test_dynamic_rope_is_eager_and_unbatched_where_it_stretches(device):
    def model():  # its RoPE keeps state between calls
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        return tiny_model(device=device, max_position_embeddings=24, rope_parameters=rope)

    with pytest.warns(UserWarning, match="eagerly: dynamic RoPE"):
        assert Engine(model()).cache.max_slots > 1
    with pytest.warns(UserWarning, match="one request at a time|eagerly"):
        engine = Engine(model(), max_seq_len=64)
    assert engine.generate(PROMPTS, 25) == [alone(model(), prompt, 25) for prompt in PROMPTS]


def test_longrope_recomputes_when_its_frequencies_switch(device):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny_model("phi3", device, original_max_position_embeddings=16, rope_parameters=rope)
    with pytest.warns(UserWarning, match="one request at a time|eagerly"):
        engine = Engine(model, max_seq_len=64, burst=4)
    expected = [alone(model, prompt, 14, use_cache=False) for prompt in PROMPTS]
    assert engine.generate(PROMPTS, 14) == expected
