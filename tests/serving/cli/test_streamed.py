"""`slotwise generate` on a streamed model, and on one that the engine refuses."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from slotwise.rdma import ExpertServer, WeightServer
from slotwise.rdma.transport.tls import server_context
from slotwise.serving import Engine, UnsupportedFeature, load_model
from slotwise.serving.cli.run import RequestSampler
from tests.certificates import mutual_tls, self_signed
from tests.mock_hub import mock_hub
from tests.serving.cli.words import save_tokenizer, text_of
from tests.serving.shipped import edit_config, ship
from tests.serving.tiny import VOCABULARY, alone, random_prompts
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
        ["--temperature", 1.5, "--seed", 7, "--repetition-penalty", 1.4],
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


@pytest.mark.filterwarnings("ignore:.*(ALiBi|one at a time)")
def test_text_streams_and_a_signal_keeps_what_has_come(slotwise, moe, monkeypatch, capsys):
    first, second = (alone(moe.stock(), [9, token], 4) for token in (8, 7))
    sample, printed = RequestSampler.__call__, []

    def sample_until_the_seventh(self, input_ids, scores):
        printed.append(capsys.readouterr().out)
        if len(printed) == 7:
            signal.raise_signal(signal.SIGTERM)
        return sample(self, input_ids, scores)

    monkeypatch.setattr(RequestSampler, "__call__", sample_until_the_seventh)
    options = "--model", moe.folder.with_name("refused"), "--experts", moe.store, "--raw"
    run = slotwise("generate", "w9 w8", "w9 w7", "w9", *options, "--max-new-tokens", 4)
    assert printed[:3] == ["", f"> w9 w8\n w{first[0]}", f" w{first[1]}"]
    whole = f"> w9 w8\n {text_of(first)}\n> w9 w7\n {text_of(second[:2])}\n"
    assert "".join(printed) + run.out == whole
    assert ("2 of 3 unfinished" in run.err, run.status) == (True, 143)


@pytest.mark.filterwarnings("ignore:.*(ALiBi|one at a time)")
def test_nan_logits_fail_one_prompt_of_a_refused_model(slotwise, moe, tmp_path):
    folder = shutil.copytree(moe.folder.with_name("refused"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    store = tmp_path / "store"
    assert slotwise("pack", folder, store).status == 0
    options = "--model", folder, "--experts", store, "--raw", "--max-new-tokens", 2, "--json"
    run = slotwise("generate", "w7", "w3", *options)
    failed, served = json.loads(run.out)["outputs"]
    assert (failed["token_ids"], "NaN" in failed["error"], run.status) == ([], True, 1)
    assert served["token_ids"] == alone(moe.stock(), [3], 2)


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


@pytest.mark.filterwarnings("ignore:.*(ALiBi|one at a time)")
def test_the_generation_config_changes_no_token_of_a_seed(slotwise, moe, tmp_path):
    folder = shutil.copytree(moe.folder.with_name("refused"), tmp_path / "model")
    sampling = {"do_sample": True, "temperature": 0.1, "top_k": 2, "top_p": 0.3, "min_p": 0.5}
    others = {"num_return_sequences": 2, "prompt_lookup_num_tokens": 3, "max_new_tokens": 2}
    special = {"pad_token_id": 9, "eos_token_id": moe.stock().config.eos_token_id}
    GenerationConfig(**sampling, **others, **special).save_pretrained(folder)
    options = "--experts", moe.store, "--temperature", 1.5, "--seed", 3, "--model"
    assert answer(slotwise, *options, folder) == answer(slotwise, *options, moe.folder)


@pytest.mark.filterwarnings("ignore:.*(ALiBi|one at a time)")
def test_a_refused_model_recomputes_its_keys_when_longrope_switches(slotwise, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope["original_max_position_embeddings"] = 8
    moe = save_moe(tmp_path, head_dim=8, rope_parameters=rope)
    save_tokenizer(moe.folder, VOCABULARY)
    stock, prompts = moe.stock(), random_prompts(3, 8, 9, 5)
    edit_config(moe.folder, alibi=True)
    options = "--model", moe.folder, "--experts", moe.store, "--raw", "--json", "--logprobs"
    run = slotwise("generate", *map(text_of, prompts), *options, "--max-new-tokens", 10)
    for prompt, output in zip(prompts, json.loads(run.out)["outputs"], strict=True):
        tokens = output["token_ids"]
        assert tokens == alone(stock, prompt, 10, use_cache=False)
        logits = stock(torch.tensor([prompt + tokens[:-1]])).logits[0, -1]
        assert output["logprobs"][-1] == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)


def test_a_streamed_model_that_only_the_engine_refuses_gets_the_cause(slotwise, moe, monkeypatch):
    def refuse(*_, **__):
        raise UnsupportedFeature("this model in the engine")

    monkeypatch.setattr(Engine, "__init__", refuse)
    with pytest.warns(UserWarning, match="this model in the engine. Prompts run one at a time"):
        tokens = answer(slotwise, "--model", moe.folder, "--experts", moe.store)
    assert tokens == alone(moe.stock(), [9, 8], 6)


def test_a_model_that_is_not_streamed_is_still_refused(slotwise, moe):
    run = slotwise("generate", "w9", "--model", moe.folder.with_name("refused"))
    assert (run.status, run.out) == (1, "")
    assert "ALiBi" in run.err


def test_an_expanded_model_answers_with_no_store(slotwise, moe, tmp_path):
    twin = shutil.copytree(moe.folder, tmp_path / "twin")
    edit_config(folder := ship(twin, tmp_path / "model", "fp8"), alibi=True)
    with pytest.warns(UserWarning, match="ALiBi|one at a time"):
        assert answer(slotwise, "--model", folder) == answer(slotwise, "--model", twin)


@pytest.mark.parametrize(
    ("streamed", "variable", "threads"),
    [(True, None, [3]), (True, "OMP_NUM_THREADS", []), (False, None, [])],
)
def test_a_core_is_left_for_transfers(slotwise, moe, monkeypatch, streamed, variable, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv(variable, "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    command = ["generate", "w9", "--model", moe.folder, "--device", "cpu", "--max-new-tokens", 1]
    assert slotwise(*command, *["--experts", moe.store] * streamed).status == 0
    assert asked == threads


def answer(slotwise, *options):
    run = slotwise("generate", "w9 w8", "--raw", "--max-new-tokens", 6, "--json", *options)
    assert run.status == 0, run.err
    return json.loads(run.out)["outputs"][0]["token_ids"]


@pytest.mark.integration
def test_experts_and_weights_over_mutual_tls(slotwise, moe, tmp_path):
    files, (cert, key, ca) = mutual_tls(tmp_path)
    stranger, _ = self_signed(tmp_path, "stranger")
    tls = server_context(*files)
    with ExpertServer(moe.store, tls=tls) as experts, WeightServer(moe.folder, tls=tls) as weights:
        options = ["--model", moe.config_only(tmp_path), "--tls-cert", cert, "--tls-key", key]
        options += ["--experts", experts.address, "--weights", weights.address]
        assert answer(slotwise, *options, "--tls-ca", ca) == alone(moe.stock(), [9, 8], 6)
        refused = slotwise("generate", "w9", *options, "--tls-ca", stranger)
    assert refused.status == 1
    assert "certificate verify failed" in refused.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tls-key", "a"], "the TLS key a was given without its certificate"),
        (["--tls-cert", "a", "--tls-key", "b"], "cannot load the TLS files a, b: "),
        (["--tls-ca", __file__], f"cannot load the TLS files {__file__}: "),
    ],
)
def test_wrong_tls_files_are_named_before_a_model_is_sought(slotwise, options, cause):
    run = slotwise("generate", "w9", "--model", "./nowhere", *options)
    assert (run.status, run.err.startswith(f"slotwise: {cause}")) == (1, True)


@pytest.fixture
def own_code(moe, tmp_path):
    """As Kimi K2 ships: an unknown model type, and classes of its own."""
    folder = shutil.copytree(moe.folder, tmp_path / "acme/tiny")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    stated = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    (folder / "own.py").write_text("raise SystemExit('the code of the model ran')")
    return folder


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hub_model_of_an_unknown_type_in_oddly_named_shards(
    slotwise, moe, own_code, tmp_path, streamed
):
    shard = shutil.move(own_code / "model.safetensors", own_code / "layers-0.safetensors")
    shutil.copy(shard, own_code / "model-unused.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (own_code / "model.safetensors.index.json").write_text(json.dumps(index))
    with mock_hub(tmp_path) as downloaded:
        options = ["--model", "acme/tiny", *["--experts", moe.store] * streamed]
        assert answer(slotwise, *options) == alone(moe.stock(), [9, 8], 6)
        assert {name for name in downloaded() if not name.endswith(".json")} == {shard.name}


def test_pack_downloads_what_the_index_names(slotwise, moe, tmp_path):
    moe.stock().save_pretrained(repo := tmp_path / "acme/tiny", max_shard_size=100_000)
    index = repo / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"shards/layers-'))
    (repo / "shards").mkdir()
    for shard in repo.glob("model-*"):
        shutil.copy(shard, repo / shard.name.replace("model-", "shards/layers-"))
    with mock_hub(tmp_path) as downloaded:
        assert slotwise("pack", "acme/tiny", tmp_path / "store").status == 0
        tokens = alone(load_model("acme/tiny", experts=tmp_path / "store"), [9, 8], 6)
        assert not [name for name in downloaded() if name.startswith("model-")]
    assert tokens == alone(moe.stock(), [9, 8], 6)


def test_a_tokenizer_that_is_only_code_is_refused_and_can_be_replaced(slotwise, moe, own_code):
    (own_code / "tokenizer.json").rename(own_code / "tiktoken.model")
    run = slotwise("generate", "w9", "--model", own_code)
    [line] = run.err.splitlines()
    assert (run.status, "own code" in line, "--tokenizer" in line) == (1, True, True)
    tokens = answer(slotwise, "--model", own_code, "--tokenizer", moe.folder)
    assert tokens == alone(moe.stock(), [9, 8], 6)


def test_a_missing_tokenizer_folder_gets_one_line(slotwise, moe):
    run = slotwise("generate", "w9", "--model", moe.folder, "--tokenizer", "./nowhere")
    [line] = run.err.splitlines()
    assert (run.status, "'./nowhere' has no usable tokenizer" in line) == (1, True)
