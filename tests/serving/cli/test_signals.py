"""A run of `slotwise generate` that ends early still prints the answers that it has."""

import json
import signal

import pytest

from slotwise.kvcache import KvCacheError
from slotwise.serving import Engine
from slotwise.serving.cli.answer import Answer
from slotwise.serving.engine.model_runner import ModelRunner
from tests.serving.cli.words import text_of
from tests.serving.tiny import alone

TOKENS = 6


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """The tests may themselves run in the background or under nohup, where signals are ignored."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def answers(saved):
    """By one-token prompt. The second ends after two tokens, and the others run on."""
    every = {prompt: alone(saved.model, [prompt], TOKENS) for prompt in range(3, 60)}
    first, third, *_ = (prompt for prompt in every if len(every[prompt]) == TOKENS)
    second = next(prompt for prompt in every if len(every[prompt]) == 2)
    return {prompt: every[prompt] for prompt in (first, second, third)}


@pytest.fixture
def generate(slotwise, saved, answers):
    options = *saved.options, "--raw", "--max-new-tokens", TOKENS, "--device", "cpu"
    return lambda *more: slotwise("generate", *(f"w{each}" for each in answers), *options, *more)


@pytest.fixture
def at_call(monkeypatch):
    def patch(owner, name, number, action):
        stock, calls = getattr(owner, name), []

        def counted(*args, **kwargs):
            calls.append(args)
            if len(calls) == number:
                action()
            return stock(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    return patch


def sending(number):
    return lambda: signal.raise_signal(number)


def fail():
    raise KvCacheError("the device is gone")


def outcomes(run):
    outputs = json.loads(run.out)["outputs"]
    return [(each["finish_reason"], each["token_ids"], each["text"]) for each in outputs]


ENDINGS = [
    pytest.param(sending(signal.SIGINT), 130, id="SIGINT"),
    pytest.param(sending(signal.SIGTERM), 143, id="SIGTERM"),
    pytest.param(sending(signal.SIGHUP), 129, id="SIGHUP"),
    pytest.param(fail, 1, id="fault"),
]


@pytest.mark.parametrize(("ending", "status"), ENDINGS)
def test_json_has_every_answer_so_far(generate, answers, at_call, ending, status):
    at_call(ModelRunner, "_decode", 3, ending)
    run = generate("--json")
    assert outcomes(run) == [
        (reason, tokens[:3], " " + text_of(tokens[:3]))
        for reason, tokens in zip(["cancelled", "stop", "cancelled"], answers.values(), strict=True)
    ]
    assert ("2 of 3 unfinished" in run.err, run.status) == (True, status)


@pytest.mark.parametrize(("ending", "status"), ENDINGS)
def test_text_has_the_answers_that_finished_behind_the_first(
    generate, answers, at_call, ending, status
):
    at_call(ModelRunner, "_decode", 3, ending)
    run = generate()
    printed = [f"> w{prompt}\n {text_of(tokens[:3])}\n" for prompt, tokens in answers.items()]
    assert (run.out, run.status) == ("".join(printed[:2]), status)


def test_an_engine_that_cannot_recover_loses_no_answer(generate, at_call, monkeypatch):
    def fail_for_good():
        monkeypatch.setattr(Engine, "_recover_if_dirty", lambda _: fail())
        fail()

    at_call(ModelRunner, "_decode", 3, fail_for_good)
    assert [each[0] for each in outcomes(generate("--json"))] == ["cancelled", "stop", "cancelled"]


def test_a_second_signal_does_not_cut_the_output_short(generate, answers, at_call):
    at_call(ModelRunner, "_decode", 3, sending(signal.SIGTERM))
    at_call(Answer, "follow", 2, sending(signal.SIGINT))
    run = generate("--json")
    assert [each[1] for each in outcomes(run)] == [tokens[:3] for tokens in answers.values()]
    assert run.status == 143


def test_a_signal_between_steps_ends_the_run_before_the_next(generate, answers, at_call):
    at_call(Answer, "follow", 1, sending(signal.SIGTERM))
    run = generate("--json", "--stop", "never")
    assert [each[1] for each in outcomes(run)] == [tokens[:1] for tokens in answers.values()]
    assert run.status == 143


def test_nohup_is_obeyed(generate, answers, at_call):
    at_call(ModelRunner, "_decode", 3, sending(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = generate("--json")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert ([each[1] for each in outcomes(run)], run.status) == (list(answers.values()), 0)
