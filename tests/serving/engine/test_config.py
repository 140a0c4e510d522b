"""Greedy tokens are those of `generate()`, whatever the model's generation config says."""

import pytest
import torch

from slotwise.serving import Engine, UnsupportedFeature
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

WORDS = 12  # So few that tokens recur, and drafts are often right.
PROMPTS = [[token % WORDS for token in prompt] for prompt in random_prompts(9, 2, 21)]


def model_with(device="cpu", **settings):
    model = tiny_model(device=device, vocab_size=WORDS, pad_token_id=None, initializer_range=0.15)
    vars(model.generation_config).update(settings)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.7},
        {"suppress_tokens": [1, 2, 3, 4, 5, 999]},
        {"repetition_penalty": 1.3, "suppress_tokens": [1, 2, 3]},
    ],
    ids=str,
)
@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_the_config_is_applied_through_chunks_prefixes_and_preemption(
    settings, draft_tokens, device
):
    model = model_with(device, **settings)
    expected = [alone(model, prompt, 20) for prompt in PROMPTS]
    assert expected != [alone(model_with(device), prompt, 20) for prompt in PROMPTS]
    options = {"num_pages": 14, "page_size": 4, "prefill_tokens": 8, "burst": 3}
    engine = Engine(model, draft_tokens=draft_tokens, **options)
    assert [engine.generate(PROMPTS, 20) for _ in range(2)] == [expected] * 2
    assert engine.stats.preemptions
    assert engine.stats.prefix_hit_tokens
    assert bool(engine.stats.accepted_draft_tokens) == bool(draft_tokens)
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("draft_tokens", [0, 2])
@pytest.mark.cuda
@pytest.mark.integration
def test_in_graphs_each_request_has_its_own_penalty(draft_tokens, device):
    model = model_with(device, suppress_tokens=[4])
    options = {"max_batch": 4, "max_seq_len": 40, "burst": 2, "kernels": "triton"}
    engine, requests = Engine(model, draft_tokens=draft_tokens, **options), []
    penalties = [1.0, 2.0, 0.8]
    for prompt, penalty in zip(PROMPTS, penalties, strict=True):  # The first graphs have none.
        requests.append(engine.submit(prompt, 14, repetition_penalty=penalty))
        engine.step()
        engine.step()
    assert [list(engine.stream(request)) for request in requests] == [
        alone(model, prompt, 14, repetition_penalty=penalty)
        for prompt, penalty in zip(PROMPTS, penalties, strict=True)
    ]
    assert engine.eager_reason is None
    assert engine._runner.captures


def test_submit_overrides_the_penalty_and_a_changed_config_is_followed():
    model = model_with(repetition_penalty=1.5)
    engine, prompt = Engine(model), PROMPTS[0]
    assert engine.generate([prompt], 12, repetition_penalty=1) == [alone(model_with(), prompt, 12)]
    first = engine.submit(prompt, 12)
    expected = alone(model, prompt, 12)
    model.generation_config.suppress_tokens = expected[:2]
    with pytest.raises(ValueError, match="suppress_tokens holds for all"):
        engine.submit(prompt, 12)
    assert list(engine.stream(first)) == expected
    assert engine.generate([prompt], 12) == [alone(model, prompt, 12)]


def test_a_token_that_the_vocabulary_gains_is_suppressed():
    model = model_with(suppress_tokens=[*range(1, WORDS + 4)])
    engine = Engine(model)
    model.resize_token_embeddings(WORDS + 4)
    assert engine.generate(PROMPTS[:1], 30, temperature=50, seed=0) == [[0] * 30]


def test_sampling_heeds_both_and_logprobs_are_the_models_own():
    model = model_with(repetition_penalty=3.0, suppress_tokens=[0, 1, 2, 3, 4, 5])
    engine, prompt = Engine(model), PROMPTS[0]
    narrow = engine.submit(prompt, 12, temperature=2, top_k=1, logprobs=True)
    wide = engine.submit(prompt, 60, temperature=50, seed=0)
    assert list(engine.stream(narrow)) == alone(model, prompt, 12)
    assert set(engine.stream(wide)) == set(range(6, WORDS))
    logits = model(torch.tensor([narrow.tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(1)[range(12), narrow.output]
    assert narrow.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("no_repeat_ngram_size", 2), ("encoder_no_repeat_ngram_size", 1), ("num_beams", 2),
        ("encoder_repetition_penalty", 1.5), ("bad_words_ids", [[1, 2]]), ("min_length", 9),
        ("sequence_bias", [[[1], 5.0]]), ("min_new_tokens", 1), ("begin_suppress_tokens", [0]),
        ("forced_bos_token_id", 0), ("forced_eos_token_id", 0), ("guidance_scale", 0),
        ("exponential_decay_length_penalty", (2, 1.5)), ("penalty_alpha", 0.6), ("max_time", 1.0),
        ("stop_strings", ["."]), ("token_healing", True), ("remove_invalid_values", True),
        ("watermarking_config", {"bias": 2}), ("cache_implementation", "quantized"),
    ],
)  # fmt: skip
def test_any_other_setting_is_refused_with_the_way_to_switch_it_off(name, value):
    model = model_with()
    engine = Engine(model)
    setattr(model.generation_config, name, value)
    for use in lambda: Engine(model), lambda: engine.submit([1], 1):
        with pytest.raises(UnsupportedFeature, match=f"model.generation_config.{name} = None"):
            use()
    setattr(model.generation_config, name, None)
    assert engine.generate([[1]], 2) == [alone(model, [1], 2)]


def test_settings_that_change_no_greedy_token_are_accepted():
    model = model_with(
        do_sample=True, temperature=0.7, top_k=20, top_p=0.8, min_p=0.1, max_length=5, num_beams=1,
        length_penalty=2.0, min_length=0, no_repeat_ngram_size=0, bad_words_ids=None,
        suppress_tokens=[], token_healing=False, cache_implementation="hybrid", chat_format="mine",
    )  # fmt: skip
    assert Engine(model).generate(PROMPTS[:1], 8) == [alone(model_with(), PROMPTS[0], 8)]
