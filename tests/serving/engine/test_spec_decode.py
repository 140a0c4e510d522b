"""Drafts change how many steps a request takes, and never a token."""

import random

import pytest
import torch

from slotwise.kvcache import DecodeGraph
from slotwise.serving import Engine, Request
from slotwise.serving.engine.spec_decode import DraftPolicy, cost_on_a_cpu, cost_on_a_gpu
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model

FEW_WORDS = 5  # so that drafts are often right, and often wrong
PROMPTS = [[token % FEW_WORDS for token in prompt] for prompt in random_prompts(9, 2, 21)]


def terse_model(family="llama", device="cpu", **overrides):
    return tiny_model(family, device, vocab_size=FEW_WORDS, pad_token_id=None, **overrides)


def parrot(device="cpu"):
    """Says 1, 2, 3, 4, 0, 1 and so on."""
    model = terse_model(device=device, tie_word_embeddings=False)
    with torch.no_grad():
        words = 100 * torch.eye(FEW_WORDS, model.config.hidden_size)
        model.model.embed_tokens.weight.copy_(words)
        model.lm_head.weight.copy_(words.roll(1, 0))
    return model


def widths_of_passes(model):
    widths = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: widths.append(ids[0].shape[1])
    )
    return widths


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral"])
def test_greedy_tokens_are_stock_in_a_pool_that_preempts(family, device):
    model = terse_model(family, device)
    engine = Engine(model, num_pages=16, page_size=4, max_batch=4, burst=3, draft_tokens=3)
    assert engine.generate(PROMPTS, 24) == [alone(model, prompt, 24) for prompt in PROMPTS]
    assert engine.stats.preemptions
    assert engine.stats.accepted_draft_tokens
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_gives_the_tokens_and_logprobs_of_plain_steps(seed, device, monkeypatch):
    rng, model = random.Random(seed), terse_model(("llama", "mistral")[seed % 2], device)
    plain, pairs = Engine(model, max_batch=1, share_prefixes=False), []
    if seed > 1:  # bursts are queued ahead, as on a GPU
        monkeypatch.setattr(DecodeGraph, "captures", True)
    page_size = rng.choice([1, 3, 4, 16])
    engine = Engine(
        model,
        num_pages=-(-rng.randint(40, 90) // page_size),
        page_size=page_size,
        max_seq_len=40,
        prefill_tokens=rng.choice([5, 64]),
        max_batch=rng.choice([2, 5]),
        burst=rng.choice([1, 4]),
        draft_tokens=rng.choice([1, 3, 6]),
    )
    for _ in range(10):
        prompt = rng.choice(PROMPTS) + rng.choices(range(FEW_WORDS), k=rng.randrange(4))
        options = {
            "max_new_tokens": rng.choice([rng.randint(1, 16), 41 - len(prompt)]),
            "stop_tokens": rng.sample(range(3 * FEW_WORDS), 1),
            "temperature": rng.choice([0, 0.7, 2]),
            "top_p": rng.choice([1, 0.8]),
            "top_k": rng.choice([0, 2]),
            "seed": rng.getrandbits(63),
            "logprobs": True,
        }
        pairs.append((engine.submit(prompt, **options), plain.submit(prompt, **options)))
        for _ in range(rng.randrange(4)):
            engine.step()
    for request, expected in pairs:
        assert list(engine.stream(request)) == list(plain.stream(expected))
        assert request.finish_reason == expected.finish_reason
        assert request.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert engine.stats.accepted_draft_tokens
    assert_nothing_leaked(engine)


def test_right_drafts_save_steps(device):
    model = parrot(device)
    engine = Engine(model, draft_tokens=3, capture=False)
    widths = widths_of_passes(model)
    assert engine.generate([[0, 1, 2, 3, 4]], 13) == [[0, 1, 2, 3, 4] * 2 + [0, 1, 2]]
    assert widths == [5, 4, 4, 4]
    assert engine.stats.accepted_draft_tokens == 9


@pytest.mark.parametrize("new_tokens", [2, 3, 4, 5, 6])
@pytest.mark.parametrize("limit", ["max_new_tokens", "max_seq_len", "num_pages"])
def test_right_drafts_end_at_every_limit(limit, new_tokens, device):
    room = {limit: 5 + new_tokens - 1} if limit != "max_new_tokens" else {}
    engine = Engine(parrot(device), page_size=1, burst=4, draft_tokens=3, **room)
    assert engine.generate([[0, 1, 2, 3, 4]], new_tokens) == [[0, 1, 2, 3, 4, 0][:new_tokens]]
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_stop_token_among_right_drafts_ends_the_request(stop, device):
    engine = Engine(parrot(device), burst=4, draft_tokens=3)
    request = engine.submit([0, 1, 2, 3, 4], 20, stop_tokens=[stop])
    assert (list(engine.stream(request)), request.finish_reason) == ([*range(stop + 1)], "stop")
    assert_nothing_leaked(engine)


def test_the_next_turn_reuses_no_rejected_draft(device):
    model = terse_model(device=device)
    engine = Engine(model, page_size=2, draft_tokens=3)
    chat = PROMPTS[0] + engine.generate(PROMPTS[:1], 20)[0] + [1, 2]
    assert engine.generate([chat], 10) == [alone(model, chat, 10)]
    assert engine.stats.prefix_hit_tokens


@pytest.mark.cuda
@pytest.mark.integration
def test_replays_speculate_across_pages_a_stop_and_a_full_pool(device):
    model = terse_model(device=device, num_hidden_layers=1)

    def run(**settings):
        engine = Engine(model, num_pages=5, page_size=4, max_batch=2, **settings)
        requests = [
            engine.submit(PROMPTS[0], 8),
            engine.submit(PROMPTS[1], 9, temperature=0.5, top_k=2, seed=1),
            engine.submit(PROMPTS[1], 5, temperature=2, seed=3, stop_tokens=[2]),
        ]
        outputs = [list(engine.stream(request)) for request in requests]
        assert_nothing_leaked(engine)
        return outputs, engine.stats.accepted_draft_tokens > 0

    assert run(kernels="triton", burst=2, draft_tokens=2) == (run(capture=False)[0], True)


def test_a_burst_of_drafts_has_no_upload_and_one_read_back(device, strict_cuda):
    engine = Engine(parrot().to(device), max_batch=2, burst=2, kernels="triton", draft_tokens=3)
    request = engine.submit([0, 1, 2, 3, 4], 40)
    engine.step()
    engine.step()
    with strict_cuda.counting() as burst:
        engine.step()
    assert (burst["uploads"], burst["read_backs"]) == (0, 1)
    assert len(request.output) == 1 + 2 * 2 * 4


def test_dynamic_rope_gets_no_drafts():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = terse_model(max_position_embeddings=24, rope_parameters=rope)
    with pytest.warns(UserWarning, match="with no drafts: RoPE is dynamic"):
        engine = Engine(model, max_seq_len=64, draft_tokens=3, capture=False)
    widths = widths_of_passes(model)
    engine.generate(PROMPTS[:1], 4)
    assert widths == [9, 1, 1, 1]


@pytest.mark.parametrize("draft_tokens", [-1, 64, 1.5, True])
def test_a_bad_number_of_drafts_is_refused(draft_tokens):
    with pytest.raises((TypeError, ValueError), match="draft_tokens must be"):
        Engine(terse_model(), draft_tokens=draft_tokens)


def verified_steps(cost, matches, accepted, rows=1):
    """Whether each step verifies, if the rows find these matches and verifying gives `accepted`."""
    policy, verified = DraftPolicy(3, cost), []
    requests = [Request(row, [1], 9, 0, 1, 0, frozenset(), None) for row in range(rows)]
    for match in matches:
        verified.append(pays := policy.pays(requests))
        for request in requests:
            policy.learn(request, 1 + accepted * pays, accepted * pays, match)
    return verified


def test_a_cpu_pays_only_for_drafts_that_promise():
    cost = cost_on_a_cpu(torch.nn.Linear(4096, 1024, device="meta"), layers=1)
    assert not any(verified_steps(cost, [0] * 9, accepted=0))
    assert verified_steps(cost, [8] * 9, accepted=3) == [False] + [True] * 8
    failing_then_long = verified_steps(cost, [2] * 30 + [8, 8], accepted=0)
    assert failing_then_long[4:] == [False] * 27 + [True]
    assert not any(verified_steps(cost, [8] * 9, accepted=3, rows=1024))


def test_a_gpu_verifies_a_few_rows_always_and_many_if_they_match():
    cost = cost_on_a_gpu
    assert all(verified_steps(cost, [0, 1, 2] * 9, accepted=0, rows=4))
    assert not any(verified_steps(cost, [1] * 9, accepted=0, rows=256))
    assert all(verified_steps(cost, [8] * 9, accepted=3, rows=256)[1:])
