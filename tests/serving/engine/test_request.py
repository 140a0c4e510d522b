"""What `Engine` and `submit` are given, as people really pass it."""

import numpy as np
import pytest
import torch

from slotwise.serving import Engine
from tests.serving.tiny import VOCABULARY, alone, random_prompts, tiny_model

PROMPTS = random_prompts(23, 5)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 30, {"max_new_tokens": 4}, "need 9 pages, and the pool has 8"),
        ([1], {"max_new_tokens": 10**9}, "maximum length of 256"),
        ([], {}, "empty"),
        ([1, VOCABULARY], {}, "token id"),
        ([-1], {}, "token id"),
        ([2**70], {}, "token id"),
        ([[1, 2]], {}, "flat list"),
        ([1.0], {}, "flat list"),
        (torch.ones(1, 3, dtype=torch.long), {}, "flat list"),
        (7, {}, "list of token ids"),
        ("text", {}, "tokenize"),
        (b"\x01", {}, "tokenize"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": 1e39}, "temperature"),
        ([1], {"temperature": np.array([0.7])}, "temperature"),
        ([1], {"temperature": "0.7"}, "temperature"),
        ([1], {"top_p": np.array([0.7])}, "top_p"),
        ([1], {"top_p": None}, "top_p"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"top_k": 0.5}, "top_k"),
        ([1], {"logprobs": 5}, "logprobs must be True or False"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"repetition_penalty": float("nan")}, "repetition_penalty"),
        ([1], {"repetition_penalty": "1.1"}, "repetition_penalty"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"stop_tokens": range(10**12)}, "at most 16"),
        ([1], {"stop_tokens": 5}, "stop_tokens"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_harms_no_other(model, prompt, options, message):
    engine = Engine(model, num_pages=8, page_size=4)
    fills_the_pool = engine.submit(PROMPTS[0], 10)
    with pytest.raises((ValueError, TypeError), match=message):
        engine.submit(prompt, **{"max_new_tokens": 2} | options)
    assert list(engine.stream(fills_the_pool)) == alone(model, PROMPTS[0], 10)


def test_prompts_of_any_integer_type(model):
    prompt = PROMPTS[1]
    arrays = [np.array(prompt, kind) for kind in (np.uint8, np.uint16, np.int32, np.uint64)]
    forms = [*arrays, *map(torch.from_numpy, arrays), tuple(prompt), list(arrays[1])]
    assert Engine(model).generate(forms, 3) == [alone(model, prompt, 3)] * len(forms)


def test_numbers_of_any_type(model):
    engine = Engine(model)
    kinds = float, np.float32, np.array, torch.tensor
    runs = [engine.generate(PROMPTS, 4, temperature=k(2.0), top_p=k(0.75), seed=1) for k in kinds]
    assert runs == runs[:1] * len(kinds)


def test_an_iterator_of_stop_tokens_serves_every_prompt(model):
    stops = [alone(model, prompt, 3)[-1] for prompt in PROMPTS]
    expected = [alone(model, prompt, 9, eos_token_id=stops) for prompt in PROMPTS]
    assert Engine(model).generate(PROMPTS, 9, stop_tokens=iter(stops)) == expected


def test_default_seeds_follow_torch_and_differ_between_prompts(model):
    def sampled(seed):
        torch.manual_seed(seed)
        return Engine(model).generate(PROMPTS[1:] * 2, 8, temperature=5)

    first = sampled(1)
    assert first == sampled(1) != sampled(2)
    assert first[0] != first[1]


def test_greedy_requests_leave_torchs_generator_alone(model):
    before = torch.get_rng_state()
    Engine(model).generate(PROMPTS, 2)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seq_len": 257}, "max_seq_len must be from 1 to 256"),
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"num_pages": 2 * 10**9}, "num_pages=2000000000 does not fit"),
        ({"max_slots": 4}, r"Engine\(\) got an unexpected keyword argument 'max_slots'"),
        ({"share_prefixes": "false"}, "share_prefixes must be True or False"),
        ({"capture": "false"}, "capture must be True or False"),
        ({"model": "gpt2"}, "model must be a loaded transformers model"),
    ],
)
def test_a_bad_setting_is_named(model, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        Engine(**{"model": model} | options)


def test_another_engines_request_is_refused(model):
    ours, request = Engine(model), Engine(model).submit([1], 2)
    ours.submit([1], 2)
    for misuse in ours.cancel, lambda request: list(ours.stream(request)):
        with pytest.raises(ValueError, match="another engine"):
            misuse(request)
    assert not request.done
