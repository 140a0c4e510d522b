"""What needs no engine: the warning about versions, and that the tiny models can show faults."""

import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from slotwise.serving.plugins import compat
from tests.engines import block_drafter, eagle_head, models


@pytest.mark.parametrize("engine", compat.TESTED)
def test_the_newest_tested_version_is_the_one_installed_and_documented(engine, pytestconfig):
    pin = f"{engine}=={compat.TESTED[engine][-1]}"
    assert pin in (Path(__file__).parent / engine / "bare.txt").read_text().split()
    assert pin in (pytestconfig.rootpath / "docs/engines.md").read_text()


@pytest.mark.parametrize(
    ("installed", "count"),
    [("0.35.0", 0), ("0.36.0", 0), ("0.36.0+cu130", 0), ("0.36.0.post1", 1), ("0.3", 1)],
)
def test_an_untested_version_gets_one_warning(monkeypatch, installed, count):
    monkeypatch.setattr(compat.metadata, "version", lambda name: installed)
    compat.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        compat.warn_if_untested("vllm")
        compat.warn_if_untested("vllm")
    assert len(caught) == count


@pytest.mark.hub
@pytest.mark.parametrize(
    "fault", [{"sliding_window": 7}, {"sliding_window": 9}, {"attn_logit_softcapping": None}]
)
def test_the_windowed_models_tokens_depend_on_its_window_and_cap(windowed, fault):
    faulty = models.stock(windowed.checkpoint, **fault)
    assert models.greedy(faulty, windowed.prompts) != windowed.expected


@pytest.mark.hub
def test_tokens_depend_on_the_chunk(tiny):
    model = tiny("llama4")
    faulty = models.stock(model.checkpoint, attention_chunk_size=17)
    assert models.greedy(faulty, model.prompts) != model.expected


@pytest.mark.hub
def test_tokens_depend_on_the_sinks(tiny):
    model = tiny("gpt_oss")
    faulty = models.stock(model.checkpoint)
    for layer in faulty.model.layers:
        layer.self_attn.sinks.data.fill_(-100)
    assert models.greedy(faulty, model.prompts) != model.expected


@pytest.mark.hub
@torch.no_grad()
def test_the_eagle_heads_drafts_depend_on_its_newest_and_oldest_keys(tmp_path):
    with models.served(block_drafter.target(tmp_path / "checkpoint" / "target"), tmp_path) as model:
        weights = load_file(eagle_head.eagle(tmp_path / "head", model) / "model.safetensors")
    stock = models.stock(model.checkpoint)
    head = eagle_head.Head(stock.config)
    head.load_state_dict(weights)
    texts = list(eagle_head.continuations(stock, model))

    def share_right(sees):
        right = []
        for first, embeddings, states in texts:
            keys = torch.arange(states.shape[1] - 1)
            mask = torch.where(sees(keys[:, None], keys), 0, -1e30)[None, None]
            drafted = head(embeddings[:, 1:], states[:, :-1], attention_mask=mask)
            drafts, tokens = (stock.lm_head(x[0, first:]) for x in (drafted, states[:, 1:]))
            right += (drafts.argmax(1) == tokens.argmax(1)).tolist()
        return sum(right) / len(right)

    assert share_right(lambda query, key: key <= query) == 1
    assert share_right(lambda query, key: key < query) < 0.9
    assert share_right(lambda query, key: (key <= query) & (key > 0)) < 0.9
