"""A private name of SGLang's that no longer fits refuses its own feature, and no other."""

import copy
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins import sglang as plugin
from slotwise.serving.plugins.compat import PrivateName
from slotwise.serving.plugins.sglang import NAME, compat
from tests.engines.replayed_step import write_config

NAMES = [value for value in vars(compat).values() if isinstance(value, PrivateName)]


def srt(module):
    return import_module(f"sglang.srt.{module}")


@pytest.fixture
def remove(engine, monkeypatch):
    def remove(name):
        owner, attribute = name._place()
        if name.parameters:
            monkeypatch.setattr(owner, attribute, lambda renamed, *args, **kwargs: None)
        else:
            monkeypatch.delattr(owner, attribute)

    return remove


@pytest.fixture
def create_backend(engine):
    def create_backend(algorithm=None, **changes):
        runner = copy.copy(engine.RUNNER)
        runner.model = torch.nn.Sequential(copy.copy(engine.ATTENTION))
        runner.spec_algorithm = engine.SpeculativeAlgorithm.from_string(algorithm)
        vars(runner).update(changes)
        with engine.get_spec().override(speculative_eagle_topk=1):
            return engine.ATTENTION_BACKENDS[NAME](runner)

    return create_backend


@pytest.fixture
def resolve(engine, tmp_path):
    def resolve(**flags):
        flags = {"attention_backend": "torch_native"} | flags
        engine.ServerArgs(model_path=write_config(tmp_path), device="cpu", **flags).resolve_once()

    return resolve


def test_every_name_fits_the_tested_version(engine):
    assert len(NAMES) > 20
    for name in NAMES:
        name.checked()


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        (compat._PREPARE_NGRAMS, {"algorithm": "NGRAM"}),
        (compat._CREATE_DRAFT_BACKEND, {"algorithm": "EAGLE"}),
        (compat.STAGE_RAGGED_LAYOUT, {"algorithm": "DSPARK"}),
        (compat._LATENT_HANDLERS, {"use_mla_backend": True}),
    ],
    ids=lambda value: getattr(value, "feature", ""),
)
def test_a_mismatch_refuses_one_feature_of_attention(
    remove, create_backend, monkeypatch, name, asks
):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    remove(name)
    with pytest.raises(UnsupportedFeature, match=f"{name.feature}: sglang .*{name.path}"):
        create_backend(**asks)
    create_backend()
    create_backend("STANDALONE" if name is compat._PREPARE_NGRAMS else "NGRAM")


def test_a_full_prefill_graph_is_served_if_its_inputs_stay_put(create_backend, monkeypatch):
    prefill = srt("runtime_context").get_exec().graph.cuda_graph_config.prefill
    with compat._PREFILL_INPUTS.replaced(("seq_lens", "req_pool_indices")):
        create_backend()
        monkeypatch.setattr(prefill, "backend", "full")
        with pytest.raises(UnsupportedFeature, match=r"prefill in one CUDA graph.*extend_seq_lens"):
            create_backend()
    create_backend()


def test_a_pool_that_finds_its_windows_in_another_way_is_refused(engine):
    class Pool(engine.SWAKVPool):
        def translate_loc_from_full_to_swa(self, slots):
            return slots

    pool = Pool.__new__(Pool)
    pool.register_mapping(torch.arange(4))
    with pytest.raises(UnsupportedFeature, match="this pool for windows"):
        compat.window_mapping(pool)


def test_a_mismatch_load_format_stops_only_those_who_chose_it(remove, resolve, monkeypatch):
    """SGLang would log an exception in `register`, and start without the rest of it."""
    monkeypatch.setattr(srt("arg_groups.resolution_hooks"), "_HOOKS", {})
    remove(compat._VERIFY_FORMAT)
    plugin.register()
    resolve()
    resolve(attention_backend=NAME)
    with pytest.raises(UnsupportedFeature, match="--load-format slotwise: sglang"):
        resolve(load_format=NAME)


def test_changed_paged_experts_refuse_only_remote_experts(remove, monkeypatch):
    remove(compat._HOST_ROWS)
    monkeypatch.setattr(srt("model_loader.loader").DefaultModelLoader, "construct_model", dict)

    def construct(**options):
        config = srt("configs.load_config").LoadConfig(NAME, model_loader_extra_config=options)
        model = SimpleNamespace(is_draft_model=False)
        return config.load_format(config).construct_model(model_config=model, device_config=None)

    assert construct(address="127.0.0.1:1")
    with pytest.raises(UnsupportedFeature, match=r"remote experts: sglang .*_host_rows"):
        construct(experts="127.0.0.1:1")


def test_changed_allowlists_refuse_only_a_model_that_has_one(remove):
    def with_a_list(args):
        raise AssertionError(f"This model requires fa3, but got {NAME}")

    def with_another_fault(args):
        raise ValueError("no such model")

    remove(compat._RESOLVED_VIEW)
    args = SimpleNamespace(load_format="auto", attention_backend=NAME)
    args.prefill_attention_backend = args.decode_attention_backend = None
    plugin._adjust_for_model(args, (adjusted := []).append)
    assert adjusted == [args]
    with pytest.raises(UnsupportedFeature, match="admits only listed attention backends"):
        plugin._adjust_for_model(args, with_a_list)
    with pytest.raises(ValueError, match="no such model"):
        plugin._adjust_for_model(args, with_another_fault)


@pytest.mark.parametrize("is_sm120", [False, True])
def test_a_hybrid_gdn_model_admits_us_on_blackwell(engine, monkeypatch, is_sm120):
    """SGLang's own check runs. Its linear attention, which needs a GPU, is left unbuilt."""
    registry = srt("layers.attention.attention_registry")
    setup = srt("model_executor.model_runner_components.attention_backend_setup")
    config = SimpleNamespace(full_attention_layer_ids=[0])
    stand_ins = {
        (srt("utils"), "is_blackwell"): lambda: True,
        (srt("configs.hybrid_arch"), "hybrid_gdn_config"): lambda _: config,
        (registry, "hybrid_gdn_config"): lambda _: config,
        (registry, "mambaish_config"): lambda _: config,
        (registry, "get_platform"): lambda: SimpleNamespace(is_sm120=is_sm120),
        (registry, "_check_runner_linear_attn_facts"): lambda _: None,
        (registry, "_create_linear_attention_backend"): lambda *_: None,
        (srt("layers.attention.hybrid_linear_attn_backend"), "HybridLinearAttnBackend"): (
            lambda full, *_: full
        ),
        (setup, "attn_backend_wrapper"): setup.attn_backend_wrapper,  # so that it is restored
    }
    for place, value in stand_ins.items():
        monkeypatch.setattr(*place, value)
    gdn = "sglang.srt.layers.attention.linear.gdn_backend"
    monkeypatch.setitem(sys.modules, gdn, SimpleNamespace(GDNAttnBackend=None))
    runner = copy.copy(engine.RUNNER)
    runner.model = torch.nn.Sequential(copy.copy(engine.ATTENTION))
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = NAME

    with pytest.raises(AssertionError, match="supported on Blackwell"):
        setup.attn_backend_wrapper(runner, None)
    backend = setup.build_attention_backends(model_runner=runner).attn_backend
    assert type(backend).__module__.startswith("slotwise")
    assert runner.prefill_attention_backend_str == runner.decode_attention_backend_str == NAME
