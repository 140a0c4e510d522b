"""Refusals, on SGLang's real model runner, and the reshaping of its n-gram drafts."""

import copy
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.sglang import compat


@pytest.fixture
def runner(engine):
    runner = copy.copy(engine.RUNNER)
    runner.model = torch.nn.Sequential(copy.copy(engine.ATTENTION))
    return runner


def create_backend(runner):
    return import_module("slotwise.serving.plugins.sglang.attention").SlotwiseAttnBackend(runner)


def test_a_plain_model_is_taken_and_needs_no_host_lengths(runner):
    overlap = import_module("sglang.srt.managers.overlap_utils")
    assert not overlap.decide_needs_cpu_seq_lens([create_backend(runner)])


@pytest.mark.parametrize(
    ("attribute", "value", "name"),
    [
        ("is_cross_attention", True, "cross-attention"),
        ("window_anchor_at_start", True, "anchored"),
        ("xai_temperature_len", 1024, "temperature"),
        ("pos_encoding_mode", "ALIBI", "ALIBI"),
    ],
)
def test_a_layer_that_we_cannot_serve_is_refused(runner, attribute, value, name):
    setattr(runner.model[0], attribute, value)
    with pytest.raises(UnsupportedFeature, match=name):
        create_backend(runner)


@pytest.mark.parametrize(
    ("attribute", "value", "name"),
    [
        ("kv_cache_dtype", torch.float8_e5m2, "--kv-cache-dtype"),
        ("spec_algorithm", SimpleNamespace(name="UNO"), "--speculative-algorithm UNO"),
        ("spec_algorithm", SimpleNamespace(name="EAGLE"), "--speculative-eagle-topk 1"),
    ],
)
def test_a_server_that_we_cannot_serve_is_refused(runner, attribute, value, name):
    setattr(runner, attribute, value)
    with pytest.raises(UnsupportedFeature, match=name):
        create_backend(runner)


@pytest.mark.parametrize(
    ("algorithm", "is_draft", "kind"),
    [
        ("NONE", False, "ENCODER_ONLY"),
        ("DFLASH", False, "ENCODER_ONLY"),
        ("EAGLE", True, "ENCODER_ONLY"),
        ("DFLASH", True, "DECODER_BIDIRECTIONAL"),
    ],
)
def test_only_a_block_drafter_may_be_an_encoder(engine, runner, algorithm, is_draft, kind):
    runner.spec_algorithm, runner.is_draft_worker = engine.SpeculativeAlgorithm[algorithm], is_draft
    runner.model[0].attn_type = engine.AttentionType[kind]
    chain = engine.get_spec().override(speculative_eagle_topk=1)
    with chain, pytest.raises(UnsupportedFeature, match="not causal"):
        create_backend(runner)


def test_a_mistyped_setting_is_refused_before_the_first_step(runner, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CASCADE", "ture")
    with pytest.raises(ValueError, match="SLOTWISE_CASCADE"):
        create_backend(runner)


def test_too_many_drafts_are_refused(engine, runner):
    many = engine.get_spec().override(speculative_num_draft_tokens=65)
    with many, pytest.raises(UnsupportedFeature, match="num-draft-tokens above 64"):
        create_backend(runner)


@pytest.mark.parametrize(
    ("shape", "latent", "name"),
    [((8, 64), False, "not one logit a head"), ((8,), True, "sinks in latent attention")],
)
def test_other_sinks_are_refused(runner, shape, latent, name):
    runner.model.sinks, runner.use_mla_backend = torch.nn.Parameter(torch.zeros(shape)), latent
    with pytest.raises(UnsupportedFeature, match=name):
        create_backend(runner)


def test_a_tree_of_ngram_drafts_becomes_a_chain_that_starts_with_its_longest_path(engine):
    tokens = np.array([10, 11, 12, 13])  # 11 and 12 follow 10, and 13 follows 12
    tree = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    worker = SimpleNamespace(draft_token_num=4)
    chain, mask = compat._as_chains(lambda *_: (tokens, tree.ravel()), worker, None)
    assert chain.tolist() == [10, 12, 13, 11]
    assert np.array_equal(mask.reshape(4, 4), np.tri(4))
