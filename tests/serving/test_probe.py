import pytest
from transformers import T5Config, T5ForConditionalGeneration

from slotwise.serving import UnsupportedFeature, attach
from slotwise.serving.probe import KvShape, kv_shape
from tests.serving.tiny import alone, tiny_model

MOE = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gpt2", KvShape(2, 4, 8, None)),
        ("qwen3", KvShape(2, 2, 16, None)),
        ("gemma2", KvShape(2, 2, 8, 6)),
    ],
)
def test_the_shape_is_what_the_model_caches(family, shape):
    assert kv_shape(tiny_model(family)) == shape


@pytest.mark.parametrize(
    ("family", "options", "feature"),
    [
        ("gpt_oss", MOE | {"head_dim": 8}, "attention sinks"),
        ("mamba", {}, "recurrent state|linear_attention"),
        ("deepseek_v3", {"num_key_value_heads": 4}, "latent attention"),
        ("llama4_text", MOE | {"head_dim": 8, "intermediate_size_mlp": 8}, "chunked_attention"),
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


def test_an_encoder_decoder_is_refused():
    config = T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(UnsupportedFeature, match="cross-attention"):
        attach(T5ForConditionalGeneration(config))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(
        ValueError, match="LlamaModel is not a transformers model that can generate"
    ):
        attach(tiny_model().model)


def test_dropout_is_refused_only_while_training():
    model = tiny_model(attention_dropout=0.5).train()
    attach(model)
    assert model.training
    with pytest.raises(UnsupportedFeature, match=r"model\.eval"):
        alone(model, [5, 6], 2)
    assert len(alone(model.eval(), [5, 6], 2)) == 2
