"""The setting that both engines' plug-ins read from the environment."""

import pytest

from slotwise.serving.plugins.options import use_cascade_attention


def test_cascade_attention_is_off_by_default(monkeypatch):
    monkeypatch.delenv("SLOTWISE_CASCADE", raising=False)
    assert use_cascade_attention() is False


@pytest.mark.parametrize(
    ("values", "meaning"),
    [(["1", "true", "True", "TRUE"], True), (["", "0", "false", "False", "FALSE"], False)],
)
def test_values_as_people_type_them(monkeypatch, values, meaning):
    for value in values:
        monkeypatch.setenv("SLOTWISE_CASCADE", value)
        assert use_cascade_attention() is meaning, value


@pytest.mark.parametrize("value", ["2", "-1", "yes", "off", "ture", "1 ", "null", "\udcff"])
def test_any_other_value_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv("SLOTWISE_CASCADE", value)
    with pytest.raises(ValueError, match="SLOTWISE_CASCADE") as refusal:
        use_cascade_attention()
    assert str(refusal.value).endswith(f"must be 1, 0, true or false, not {value!r}")
