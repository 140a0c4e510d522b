import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

from slotwise.serving.cli.prompts import gather_stops
from slotwise.serving.engine.engine import Engine
from tests.serving.cli.words import save_tokenizer, text_of
from tests.serving.tiny import VOCABULARY, alone, random_prompts, tiny_model


def test_a_hundred_prompts_through_a_pool_too_small_for_them(slotwise, saved):
    (stem,) = random_prompts(9, seed=5)
    tails = random_prompts(*(1 + i % 13 for i in range(100)))
    prompts = [stem * (i % 2) + tail for i, tail in enumerate(tails)]
    sizes = "--max-new-tokens", 10, "--page-size", 4, "--num-pages", 24
    run = slotwise("generate", *map(text_of, prompts), *saved.options, *sizes, "--raw", "--json")
    result = json.loads(run.out)
    expected = [alone(saved.model, prompt, 10) for prompt in prompts]
    reasons = [output.pop("finish_reason") for output in result["outputs"]]
    assert result["outputs"] == [
        {"prompt": text_of(prompt), "text": " " + text_of(tokens), "token_ids": tokens}
        for prompt, tokens in zip(prompts, expected, strict=True)
    ]
    eos = saved.model.config.eos_token_id
    assert reasons == ["stop" if tokens[-1] in eos else "length" for tokens in expected]
    assert set(reasons) == {"stop", "length"}
    stats = result["stats"]
    assert stats["free_pages"] == 24
    assert min(stats["preemptions"], stats["prefix_hit_tokens"], stats["tokens_per_second"]) > 0
    assert stats["expert_uses"] == stats["expert_reads"] == stats["expert_demand_misses"] == 0
    assert run.status == 0


def test_text_follows_the_chat_template_and_the_summary_says_what_ran(slotwise, saved):
    run = slotwise("generate", "w9 w8", *saved.options, "--max-new-tokens", 6, "--device", "cpu")
    assert run.out == text_of(alone(saved.model, [1, 9, 8, 2], 6)) + "\n"
    assert run.err.endswith("tokens/s; kernels: torch on cpu; attention: torch\n")


def test_prompts_are_printed_as_typed(slotwise, saved):
    run = slotwise("generate", "[/bold] w3", "w4 {x}", *saved.options, "--max-new-tokens", 2)
    assert run.out.splitlines()[::2] == ["> [/bold] w3", "> w4 {x}"]


def test_raw_text_joins_its_prompt(slotwise, saved):
    run = slotwise("generate", "w9 w8", *saved.options, "--max-new-tokens", 3, "--raw")
    assert "w9 w8" + run.out == text_of([9, 8, *alone(saved.model, [9, 8], 3)]) + "\n"


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_nan_logits_fail_one_prompt(slotwise, saved, tmp_path, form):
    AutoTokenizer.from_pretrained(saved.options[1]).save_pretrained(tmp_path)
    model = tiny_model()
    model.get_input_embeddings().weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    run = slotwise("generate", "w7", "w3", "--model", tmp_path, "--max-new-tokens", 2, *form)
    assert text_of(alone(model, [1, 3, 2], 2)) in run.out
    assert ("'w7' failed: the logits after 3 tokens are NaN" in run.err, run.status) == (True, 1)


def test_a_seed_repeats_a_run_and_differs_between_prompts(slotwise, saved):
    arguments = "generate", "w3", "w3", *saved.options, "--temperature", 5, "--seed", 1, "--json"
    first, second = (
        json.loads(slotwise(*arguments, "--max-new-tokens", 8).out)["outputs"] for _ in range(2)
    )
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize("drafts", [0, 3])
def test_stop_strings_end_each_answer_and_its_request(slotwise, saved, drafts):
    first, second = (alone(saved.model, [token], 12) for token in (3, 4))
    stops = "--stop", text_of(first[:2])[2:], "--stop", " " + text_of(second[1:3])
    options = *saved.options, *stops, "--raw", "--draft-tokens", drafts
    texts = [f" {text_of(first)[:2]}", f" {text_of(second[:1])}"]
    assert slotwise("generate", "w3", "w4", *options).out.splitlines()[1::2] == texts
    result = json.loads(slotwise("generate", "w3", "w4", *options, "--json", "--logprobs").out)
    outputs = [
        (each["text"], each["token_ids"], len(each["logprobs"])) for each in result["outputs"]
    ]
    assert outputs == [(texts[0], first[:2], 2), (texts[1], second[:3], 3)]
    assert [each["finish_reason"] for each in result["outputs"]] == ["stop", "stop"]
    assert result["stats"]["generated_tokens"] == 2 + 3


def test_a_special_token_that_is_not_eos_stops_an_answer(slotwise, saved, tmp_path):
    tokens = alone(saved.model, [3], 3)
    special = text_of(tokens[2:])
    save_tokenizer(tmp_path, VOCABULARY, extra_special_tokens=[special])
    saved.model.save_pretrained(tmp_path)
    run = slotwise("generate", "w3", "--model", tmp_path, "--stop", special, "--json")
    (output,) = json.loads(run.out)["outputs"]
    assert (output["text"], output["token_ids"]) == (" " + text_of(tokens[:2]), tokens)
    assert output["finish_reason"] == "stop"


def test_a_stop_string_may_name_a_new_line_as_a_shell_passes_it():
    assert set(gather_stops([r"\n\n", "é"])) == {r"\n\n", "\n\n", "é"}


@pytest.mark.integration
def test_compile_traces_the_layers_and_changes_no_token(slotwise, saved):
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="eager"):  # generating C++ takes long
        run = slotwise("generate", "w9 w8", *saved.options, "--max-new-tokens", 6, "--compile")
    assert run.out == text_of(alone(saved.model, [1, 9, 8, 2], 6)) + "\n"
    assert counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("cascade", [False, True])
def test_cascade_reaches_the_engine_and_changes_no_token(slotwise, saved, cascade):
    (stem,) = random_prompts(40)
    prompts = [[*stem, token] for token in (3, 4, 5)]
    options = *saved.options, "--max-new-tokens", 6, "--raw", "--json", *["--cascade"] * cascade
    with mock.patch.object(Engine, "__init__", autospec=True, side_effect=Engine.__init__) as built:
        result = json.loads(slotwise("generate", *map(text_of, prompts), *options).out)
    assert built.call_args.kwargs["cascade"] is cascade
    expected = [alone(saved.model, prompt, 6) for prompt in prompts]
    assert [output["token_ids"] for output in result["outputs"]] == expected
    assert result["stats"]["prefix_hit_tokens"] == 2 * 32  # The first prompt's two whole pages.


def test_a_top_k_of_one_is_greedy(slotwise, saved):
    sampling = "--temperature", 50, "--top-k", 1, "--max-new-tokens", 6
    run = slotwise("generate", "w3", *saved.options, *sampling)
    assert run.out == text_of(alone(saved.model, [1, 3, 2], 6)) + "\n"


@pytest.mark.parametrize(("length", "cause"), [(40, "the pool has 2"), (300, "maximum length")])
def test_a_prompt_that_cannot_fit_is_refused_and_the_others_finish(slotwise, saved, length, cause):
    sizes = "--max-new-tokens", 4, "--num-pages", 2
    run = slotwise("generate", "w5 " * length, "w3", *saved.options, *sizes, "--raw", "--json")
    refused, served = json.loads(run.out)["outputs"]
    assert cause in refused["error"]
    assert refused["finish_reason"] == "error"
    assert cause in run.err
    assert (served["token_ids"], run.status) == (alone(saved.model, [3], 4), 1)


@pytest.mark.parametrize(
    ("size", "pages"), [("2mb", 488), ("2 MiB", 512), (" 0.001GB ", 244), ("8192", 2)]
)
def test_sizes_as_people_type_them(slotwise, saved, size, pages):
    run = slotwise(
        "generate", "w3", *saved.options, "--memory", size, "--json", "--max-new-tokens=1"
    )
    assert json.loads(run.out)["stats"]["num_pages"] == pages


def test_a_job_that_needs_over_half_of_memory_gets_a_measured_pool(slotwise, saved, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**22))
    sizes = "--page-size", 256, "--max-new-tokens", 1, "--device", "cpu"
    run = slotwise("generate", *["w3"] * 60, *saved.options, *sizes, "--json")
    assert 32 < json.loads(run.out)["stats"]["num_pages"] < 60  # of 64 KiB each


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "./no/such/folder"], "found no model './no/such/folder'"),
        (["--model", "two words"], "found no model 'two words'"),
        (["--model", os.path.dirname(__file__)], "no config.json"),
        (["--max-tokens", "5"], "--max-new-tokens"),
        (["--max-new-tokens", "ten"], "integer"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--page-size", "-4"], "--page-size"),
        (["--page-size", "9" * 30], "page_size"),
        (["--dtype", "float33"], "float32"),
        (["--kernels", "cuda"], "triton"),
        (["--device", "gpu0"], "no device 'gpu0'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--memory", "2 gigs"], "--memory: '2 gigs' is not a size"),
        (["--memory", "250%"], "100%"),
        (["--memory", "10"], "page"),
        (["--memory", "1GB", "--num-pages", "4"], "not both"),
        (["--num-pages", "2000000000"], "out of memory. a pool of num_pages="),
        (["--top-p", "0"], "top_p"),
        (["--temperature", "nan"], "temperature"),
        (["\udcff"], "utf-8"),
        (["--prompt-file", "absent.txt"], "--prompt-file absent.txt: No such file"),
        (["--prompt-file", os.devnull], "holds no prompt"),
        (["--experts", "localhost:1", "--expert-cache", "half"], "--expert-cache: 'half'"),
        (["--top-k", "-1"], "--top-k"),
        (["--draft-tokens", "64"], "--draft-tokens"),
        (["--stop", ""], "--stop is empty"),
        (["--logprobs"], "only with --json"),
        (["--seed"], "requires an argument"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(slotwise, saved, arguments, cause):
    run = slotwise("generate", *saved.options, *arguments)
    (line,) = run.err.splitlines()
    assert line.startswith("slotwise: ")
    assert cause in line
    assert run.status in (1, 2)
    assert not run.out


def test_damaged_weights_get_one_line(slotwise, saved, tmp_path):
    AutoTokenizer.from_pretrained(saved.options[1]).save_pretrained(tmp_path)
    saved.model.config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    run = slotwise("generate", "--model", tmp_path)
    (line,) = run.err.splitlines()
    assert ("weights" in line, run.status) == (True, 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_folder_without_a_tokenizer_gets_one_line(slotwise, family, tmp_path):
    tiny_model(family).config.save_pretrained(tmp_path)
    run = slotwise("generate", "--model", tmp_path)
    (line,) = run.err.splitlines()
    assert ("no usable tokenizer" in line, run.status) == (True, 1)


@pytest.mark.integration
def test_triton_kernels_need_no_environment_variable(saved):
    options = *saved.options, "--kernels", "triton", "--max-new-tokens", "5", "--raw", "--json"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "slotwise", "generate", "w3 w4", *options]
    result = json.loads(subprocess.check_output(command, env=environment))
    assert result["stats"]["kernels"] == "triton"
    assert result["outputs"][0]["token_ids"] == alone(saved.model, [3, 4], 5)


@pytest.mark.hub
def test_the_default_model_answers_as_it_does_in_transformers(slotwise):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    run = slotwise("generate", question, "--max-new-tokens", 16, "--dtype", "fp32", "--json")
    (output,) = json.loads(run.out)["outputs"]
    chat = [{"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert output["token_ids"] == alone(model, prompt.input_ids, 16)
    assert "Paris" in output["text"]
