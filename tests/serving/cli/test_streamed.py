"""`slotwise generate` on a streamed model, and on one that the engine refuses."""

import json
import shutil

import pytest
import torch
from transformers import GenerationConfig

from tests.serving.cli.words import save_tokenizer
from tests.serving.shipped import edit_config
from tests.serving.tiny import VOCABULARY, alone
from tests.serving.tiny_moe import save_moe


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Beside it lies `refused`: the same model, with a config that claims ALiBi."""
    moe = save_moe(tmp_path_factory.mktemp("moe"), eos_token_id=list(range(60, 66)))
    save_tokenizer(moe.folder, VOCABULARY)
    edit_config(shutil.copytree(moe.folder, moe.folder.with_name("refused")), alibi=True)
    return moe


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--temperature", 1.5, "--top-k", 20, "--top-p", 0.9, "--seed", 3],
        ["--stop", "w2"],
        ["--cascade"],
    ],
)
def test_it_answers_as_the_engine_would(slotwise, moe, options):
    command = ["generate", "w9 w8", "w5 " * 300, "w7 w3 w4", "--experts", moe.store, *options]
    command += ["--max-new-tokens", 12, "--json", "--logprobs", "--model"]
    paged = json.loads(slotwise(*command, moe.folder).out)
    with pytest.warns(UserWarning, match="ALiBi|one at a time") as notices:
        unpaged = json.loads(slotwise(*command, moe.folder.with_name("refused")).out)
    assert sum("ALiBi" in str(notice.message) for notice in notices) == 1
    for ours, theirs in zip(unpaged["outputs"], paged["outputs"], strict=True):
        assert ours.pop("logprobs", []) == pytest.approx(theirs.pop("logprobs", []), abs=1e-4)
        assert ours == theirs
    assert unpaged["stats"].keys() == paged["stats"].keys()
    assert unpaged["stats"]["attention"] == ["transformers"]
    assert unpaged["stats"]["expert_uses"] > 0


@pytest.mark.parametrize("name", ["model", "refused"])
def test_the_generation_config_is_applied_or_refused(slotwise, moe, name, tmp_path):
    source = moe.folder if name == "model" else moe.folder.with_name(name)
    folder, stock = shutil.copytree(source, tmp_path / name), moe.stock()
    command = ["generate", "w9 w8", "--raw", "--model", folder, "--experts", moe.store, "--json"]

    def run(*options, **settings):
        GenerationConfig(**settings).save_pretrained(folder)
        return slotwise(*command, "--max-new-tokens", 30, *options)

    def tokens(*options, **settings):
        return json.loads(run(*options, **settings).out)["outputs"][0]["token_ids"]

    stock.generation_config = GenerationConfig()
    plain = alone(stock, [9, 8], 30)
    settings = {"repetition_penalty": 1.5, "suppress_tokens": plain[:1]}
    assert tokens(**settings) == alone(stock, [9, 8], 30, **settings)
    assert tokens("--repetition-penalty", 1, repetition_penalty=1.5) == plain
    refused = run(no_repeat_ngram_size=2)
    assert (refused.status, refused.out) == (1, "")
    assert "no_repeat_ngram_size" in refused.err
    assert "--ignore-generation-config" in refused.err
    assert tokens("--ignore-generation-config", no_repeat_ngram_size=2, **settings) == plain


def test_a_model_that_is_not_streamed_is_still_refused(slotwise, moe):
    run = slotwise("generate", "w9", "--model", moe.folder.with_name("refused"))
    assert (run.status, run.out) == (1, "")
    assert "ALiBi" in run.err


@pytest.mark.parametrize(
    ("streamed", "variable", "threads"),
    [(True, None, [3]), (True, "OMP_NUM_THREADS", []), (False, None, [])],
)
def test_a_core_is_left_to_the_link(slotwise, moe, monkeypatch, streamed, variable, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv(variable, "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    command = ["generate", "w9", "--model", moe.folder, "--device", "cpu", "--max-new-tokens", 1]
    assert slotwise(*command, *["--experts", moe.store] * streamed).status == 0
    assert asked == threads
