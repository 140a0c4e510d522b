import warnings

import pytest

from slotwise.serving import Engine, UnsupportedFeature, attach
from tests.serving.tiny import alone, random_prompts, tiny_model

(PROMPT,) = random_prompts(33)


def attached(model):
    attach(model)
    return lambda: alone(model, PROMPT, 2)


def in_engine(model):
    engine = Engine(model)
    return lambda: engine.generate([PROMPT], 2)[0]


@pytest.mark.parametrize("serve", [attached, in_engine])
@pytest.mark.parametrize("trains_from_the_start", [True, False])
@pytest.mark.parametrize(
    ("family", "rates", "count"),
    [
        ("gpt2", {"attn_pdrop": 0.0}, 1),
        ("starcoder2", {"residual_dropout": 0.5}, 1),
        ("llama", {}, 0),
    ],
)
def test_one_warning_and_the_mode_is_left_alone(serve, trains_from_the_start, family, rates, count):
    model = tiny_model(family, **rates)
    expected = alone(model, PROMPT, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate = serve(model.train(trains_from_the_start))
        assert model.training == trains_from_the_start
        model.train()
        generate()
        generate()
    assert sum("model.eval()" in str(warning.message) for warning in caught) == count
    assert all(module.training for module in model.modules())
    model.eval()
    assert generate() == expected, "no prefix computed under dropout is reused"


def test_attention_dropout_is_refused_while_training():
    model = tiny_model(attention_dropout=0.5).train()
    with pytest.warns(UserWarning, match="training mode"):
        attach(model)
    with pytest.raises(UnsupportedFeature, match=r"model\.eval"):
        alone(model, [5, 6], 2)
    assert len(alone(model.eval(), [5, 6], 2)) == 2
