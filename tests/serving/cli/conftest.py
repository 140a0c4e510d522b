import io
import sys
from types import SimpleNamespace

import pytest

from slotwise.serving.cli import main
from tests.serving.cli.words import save_tokenizer
from tests.serving.tiny import VOCABULARY, tiny_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny model in a folder, whose tokenizer reads "w5" as token 5."""
    folder = tmp_path_factory.mktemp("a [bold] model")
    template = (
        "{% for message in messages %}"
        "{{ {'user': 'w1', 'assistant': 'w2'}.get(message.role) or raise_exception('bad role') }}"
        " {{ message.content }} {% endfor %}{% if add_generation_prompt %}w2{% endif %}"
    )
    save_tokenizer(folder, VOCABULARY, chat_template=template)
    model = tiny_model(eos_token_id=list(range(60, 66)))
    model.save_pretrained(folder)
    return SimpleNamespace(model=model, options=["--model", str(folder), "--dtype", "float32"])


@pytest.fixture
def slotwise(monkeypatch, capsys):
    monkeypatch.setattr("warnings.formatwarning", None)  # main() sets it: put it back afterwards

    def run(*arguments, stdin=None):
        monkeypatch.setattr(sys, "argv", ["slotwise", *map(str, arguments)])
        piped = None if stdin is None else io.TextIOWrapper(io.BytesIO(stdin))
        monkeypatch.setattr(sys, "stdin", piped)
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_.value.code or 0, out=out, err=err)

    return run
