from dataclasses import replace
from functools import partial
from types import FunctionType

import pytest
import torch
from numpy import s_
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.llama import modeling_llama

from slotwise.kvcache import LayerSpec
from slotwise.serving import Engine, UnsupportedFeature, attach
from slotwise.serving.hf import inspection
from slotwise.serving.hf.inspection import inspect_model
from tests.serving.architectures import build
from tests.serving.tiny import FAMILIES, alone, tiny_model


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("gpt2", (LayerSpec(4, 8),) * 2),
        ("qwen3", (LayerSpec(2, 16),) * 2),
        ("gemma2", (LayerSpec(2, 8, window=6, soft_cap=1.0), LayerSpec(2, 8, soft_cap=1.0))),
    ],
)
def test_the_specs_are_what_the_model_caches(family, layers):
    assert inspect_model(tiny_model(family)).layers == layers


WINDOWED, FULL = LayerSpec(2, 16, window=7), LayerSpec(2, 16)


@pytest.mark.parametrize(
    ("name", "layers", "indices"),
    [
        ("deepseek_v3", [LayerSpec(1, 16 + 8, v_head_dim=16, latent=True)] * 4, (0, 1, 2, 3)),
        ("gpt_oss", [replace(each, sinks=True) for each in (WINDOWED, FULL) * 2], (0, 1, 2, 3)),
        ("llama4_text", [LayerSpec(2, 16, chunk=7)] * 3 + [FULL], (0, 1, 2, 3)),
        ("granitemoehybrid", [FULL] * 2, (1, 3)),
        (
            "gemma3n_text",
            [WINDOWED, FULL, replace(WINDOWED, shares_kv_with=0), replace(FULL, shares_kv_with=1)],
            (0, 1, 0, 1),
        ),
    ],
)
def test_each_layer_has_a_spec_of_its_own(name, layers, indices):
    info = inspect_model(build(name))
    assert (list(info.layers), info.layer_indices) == (layers, indices)


def test_a_latent_that_is_not_expanded_by_a_linear_map_is_refused():
    model = build("deepseek_v3")
    layer = model.model.layers[1].self_attn
    layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.ReLU())
    with pytest.raises(UnsupportedFeature, match="transformed after they are cached"):
        attach(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "resumes"), [("qwen3_next", True), ("jamba", False)])
def test_a_mixer_that_forgets_its_state_between_chunks_is_found(name, resumes, dtype):
    mixers = inspect_model(build(name).to(dtype), packed=True).mixers
    assert {mixer.resumes for mixer in mixers} == {resumes}


@pytest.mark.parametrize(
    ("family", "options", "feature"),
    [
        ("mamba", {}, "recurrent state with no attention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "bypasses transformers' AttentionInterface"),
        ("llama", {"is_causal": False}, "not causal"),
    ],
)
def test_a_missing_feature_is_named_and_the_model_is_unharmed(family, options, feature):
    model = tiny_model(family, **options)
    expected = alone(model, [5, 6, 7], 3)
    with pytest.raises(UnsupportedFeature, match=feature):
        attach(model)
    assert alone(model, [5, 6, 7], 3) == expected


@pytest.mark.parametrize(
    "part", [s_[:, :, 1:, :], s_[:, :, :-1, :], s_[:, :, -1:, 1:], s_[:, 0], 0]
)
def test_a_layer_that_cuts_its_mask_is_refused(part):
    def cut(_, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"][part]}

    model = tiny_model()
    model.model.layers[1].register_forward_pre_hook(cut, with_kwargs=True)
    with pytest.raises(UnsupportedFeature, match="read the attention mask themselves"):
        attach(model)


def test_an_encoder_decoder_is_refused():
    config = T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(UnsupportedFeature, match="cross-attention"):
        attach(T5ForConditionalGeneration(config))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(
        ValueError, match="LlamaModel is not a transformers model that can generate"
    ):
        attach(tiny_model().model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("floor_scale", [2, 8192])
def test_a_layer_that_counts_positions_from_the_cache_is_found(floor_scale, dtype):
    model = build("llama4_text", floor_scale=floor_scale, attn_scale=1.0).to(dtype)
    assert inspect_model(model, packed=True).counts_positions


def test_a_window_that_only_the_cache_applies_is_served_up_to_its_length():
    model = tiny_model("llama", sliding_window=7)
    expected, engine = alone(model, [5, 6, 7], 5), Engine(model)
    attach(model)
    for generate in partial(alone, model), lambda prompt, n: engine.generate([prompt], n)[0]:
        assert generate([5, 6, 7], 5) == expected
        with pytest.raises(UnsupportedFeature, match="window that the cache applies"):
            generate([5, 6, 7], 6)


def test_moshi_has_such_a_window():
    model = tiny_model("moshi", ffn_dim=32, sliding_window=7)
    # In older transformers it builds no mask, and `attach` itself refuses it.
    with pytest.raises(UnsupportedFeature, match=r"cache applies|custom attention mask"):  # noqa: PT012
        attach(model)
        alone(model, [5, 6, 7], 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_of_an_unknown_kind_is_refused(dtype, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def sharpened(module, query, *args, **kwargs):
        return eager(module, 4 * query, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharpened)
    with pytest.raises(UnsupportedFeature, match="other logits"):
        attach(tiny_model().to(dtype))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_layer_that_mixes_neighbours_cannot_be_packed(name):
    model = build(name)
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    with pytest.raises(UnsupportedFeature, match="packing tokens"):
        Engine(model)


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_models_own_attention_that_differs_by_one_percent_is_refused(dtype, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def louder(*args, **kwargs):
        return 1.01 * eager(*args, **kwargs)[0], None

    as_in_its_file = FunctionType(louder.__code__, vars(modeling_llama), closure=louder.__closure__)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", as_in_its_file)
    with pytest.raises(UnsupportedFeature, match="attention that gives other logits"):
        attach(tiny_model().to(dtype))


def test_a_helper_of_eager_attention_that_is_patched_later_is_refused(monkeypatch):
    attach(model := tiny_model())
    repeat_kv = modeling_llama.repeat_kv
    monkeypatch.setattr(modeling_llama, "repeat_kv", lambda *args: 2 * repeat_kv(*args))
    with pytest.raises(UnsupportedFeature, match="other logits"):
        alone(model, [5, 6], 2)


def far_biased(module, query, key, value, attention_mask, **kwargs):
    """No dummy run on a few tokens could show this bias."""
    places = torch.arange(key.shape[2])
    distance = places[-query.shape[2] :, None] - places
    bias = (5.0 * (distance > 8)).masked_fill(distance < 0, -torch.inf)
    return sdpa_attention_forward(module, query, key, value, bias[None, None], **kwargs)


@pytest.mark.parametrize("name", ["far_biased", "sdpa"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_users_attention_function_is_refused(name, is_late, monkeypatch):
    model = tiny_model()
    engine = Engine(model)
    if is_late:
        attach(model)
    monkeypatch.setitem(AttentionInterface._global_mapping, name, far_biased)
    model.set_attn_implementation(name)
    late = partial(alone, model, [5, 6], 2), partial(engine.generate, [[5, 6]], 2)
    for use in late if is_late else (partial(attach, model), partial(Engine, model)):
        with pytest.raises(UnsupportedFeature, match=f"attn_implementation='{name}'"):
            use()


def test_a_users_mask_function_is_refused(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "masked", sdpa_attention_forward)
    monkeypatch.setitem(
        AttentionMaskInterface._global_mapping, "masked", lambda **k: sdpa_mask(**k)
    )
    model = tiny_model()
    model.set_attn_implementation("masked")
    with pytest.raises(UnsupportedFeature, match="attn_implementation='masked'"):
        attach(model)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0.02, 0.15])
def test_recurrent_gemma_cannot_be_packed_in_any_dtype(dtype, spread):
    model = build("recurrent_gemma")
    for weight in model.parameters():
        weight.data *= spread / 0.15
    expected = alone(model.to(dtype), [5, 6, 7], 3)
    with pytest.raises(UnsupportedFeature, match="packing tokens"):
        Engine(model)
    assert alone(model, [5, 6, 7], 3) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fault",
    [
        lambda out: out + 1e-7 * out.roll(1, 1),
        lambda out: out + 1e-7 * out.mean(1, keepdim=True),
        lambda out: out * (1 + 0.02 * torch.arange(out.shape[1])[:, None]).to(out.dtype),
    ],
    ids=["a neighbour", "the mean", "its place"],
)
def test_the_faintest_dependence_on_the_row_is_found(fault, dtype):
    model = tiny_model(initializer_range=0.05).to(dtype)
    model.model.layers[0].register_forward_hook(lambda _, __, out: fault(out))
    with pytest.raises(UnsupportedFeature, match="packing tokens"):
        Engine(model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_latent_map_that_is_nearly_linear_is_refused(dtype):
    model = build("deepseek_v3").to(dtype)
    expand = model.model.layers[1].self_attn.kv_b_proj
    with expand.register_forward_hook(lambda _, __, out: out * 1.5):
        attach(model)
    expand.register_forward_hook(lambda _, __, out: out + 0.01)
    with pytest.raises(UnsupportedFeature, match="transformed after they are cached"):
        attach(model)


@pytest.mark.parametrize("way", ["attach", "engine"])
def test_a_layer_that_comes_to_bypass_our_attention_is_refused(way):
    model = tiny_model()
    engine, layer = Engine(model), model.model.layers[0].self_attn
    attach(model)

    def attend_to_itself(hidden_states, **arguments):
        keys = layer.k_proj(hidden_states).unflatten(2, (2, -1)).transpose(1, 2)
        if (cache := arguments.get("cache", arguments.get("past_key_values"))) is not None:
            cache.update(keys, keys, 0)
        return hidden_states, None

    layer.forward = attend_to_itself
    with pytest.raises(UnsupportedFeature):
        alone(model, [5, 6], 2) if way == "attach" else engine.generate([[5, 6]], 2)


def test_nan_is_no_agreement():
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UnsupportedFeature, match="NaN on trial tokens"):
        attach(model)


def test_logits_that_a_model_masks_hide_no_difference():
    for lowest in -torch.inf, torch.finfo(torch.float32).min:
        ours, theirs = torch.tensor([[lowest, 1.5], [lowest, 1.0]])
        assert inspection._max_error([(ours, theirs)]) == 0.5


@pytest.mark.parametrize("dtype", DTYPES)
def test_runs_that_round_differently_are_judged_in_a_wider_dtype(dtype):
    """This hook rounds by a token's place, as a matrix product may, and changes nothing else."""
    big = 0.25 / torch.finfo(dtype).eps

    def round_by_place(_, __, out):
        shift = big * (torch.arange(out.shape[1])[:, None] % 2).to(out.dtype)
        return (out + shift) - shift

    model = tiny_model(initializer_range=0.1).to(dtype)
    model.model.layers[0].register_forward_hook(round_by_place)
    assert not inspect_model(model, packed=True).needs_cache
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4_text", "qwen3_next", "gemma3n_text"]
)
def test_the_usual_models_need_no_wider_run(name, monkeypatch):
    """Their kernels on a GPU may take 16 bits alone."""
    monkeypatch.setattr(inspection, "_Upcast", lambda _: pytest.fail("the runs differ"))
    info = inspect_model(build(name, floor_scale=8192).bfloat16(), packed=True)
    assert info.counts_positions == (name == "llama4_text")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_in_16_bits_is_no_reason_to_refuse(family, dtype):
    model = tiny_model(family, num_hidden_layers=12).to(dtype)
    assert len(inspect_model(model).layers) == 12
    assert not inspect_model(model, packed=True).needs_cache


def test_attach_inspects_once_and_never_for_packing():
    model, passes = tiny_model(), []
    model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    attach(model)
    attach(model)
    assert len(passes) == 2  # one on our attention, and one on the model's own


def test_an_inspection_is_current_until_the_model_changes():
    model = tiny_model("mistral")
    info = inspect_model(model, packed=True)
    inspect_model(model, packed=True)
    assert info.is_current(model)
    model.config.sliding_window = 3
    assert not info.is_current(model)
