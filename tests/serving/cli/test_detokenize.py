import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from slotwise.serving.cli.detokenize import Answer, Detokenizer

WORDS = ["<s>", "▁f", ":", "<0x0A>", "▁", "▁▁▁", "▁return", "1", "<0xC3>", "<0xA9>"]


@pytest.fixture(scope="module")
def tokenizer():
    """Decodes as Llama's does: with bytes as tokens, and with no leading space."""
    llama = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<s>"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    llama.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return PreTrainedTokenizerFast(tokenizer_object=llama, bos_token="<s>")


def text_pieces(tokenizer, prompt, output, stops=()):
    """What is added to the answer as each token comes."""
    answer, pieces = Answer(Detokenizer(tokenizer, prompt), stops), []
    for count in range(1, len(output) + 1):
        answer.follow(output[:count], is_whole=count == len(output))
        pieces.append(answer.text.removeprefix("".join(pieces)))
    return list(filter(None, pieces))


def test_indentation_survives_the_prompts_end_and_every_new_line(tokenizer):
    pieces = text_pieces(tokenizer, [0, 1, 2, 3], [5, 6, 4, 7, 3, 5, 6, 4, 8, 9])
    assert list(pieces) == ["   ", " return", " ", "1", "\n", "   ", " return", " ", "é"]


def test_any_text_joins_as_the_whole_sequence_decodes(tokenizer):
    rng, units = random.Random(0), [[i] for i in range(8)] + [[8, 9]]
    for _ in range(300):
        prompt, output = (sum(rng.choices(units, k=rng.randrange(6)), []) for _ in range(2))  # noqa: RUF017
        start, whole = (tokenizer.decode(ids, True) for ids in (prompt, prompt + output))
        assert start + "".join(text_pieces(tokenizer, prompt, output)) == whole


def test_a_character_that_is_cut_short_is_shown(tokenizer):
    assert "".join(text_pieces(tokenizer, [1], [7, 8])) == "1\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["tur"], [":", " re"]),
        (["n 1é"], [":", " retur"]),
        (["n 2"], [":", " retur", "n 1", "é", ":"]),
        (["é:!"], [":", " return", " ", "1", "é:"]),
        (["urn", "ret"], [":", " "]),
        ([":"], []),
    ],
)
def test_text_is_held_back_while_it_may_become_a_stop_string(tokenizer, stops, pieces):
    assert text_pieces(tokenizer, [1], [2, 6, 4, 7, 8, 9, 2], stops) == pieces


@pytest.mark.parametrize(
    ("stops", "text", "num_tokens"),
    [
        (["<s>"], ":", 2),
        (["<s> return"], ":", 3),
        (["1<s>"], ": return", 5),
        (["<s>:"], ": return1", 6),
        (["<s>!"], ": return1: f", 7),
        (["s>", "<"], ": return1: f", 7),
        (["1:", "<s>!"], ": return", 6),
    ],
)
def test_a_special_token_is_seen_only_by_a_stop_that_names_it(tokenizer, stops, text, num_tokens):
    answer = Answer(Detokenizer(tokenizer, [1]), stops)
    answer.follow([2, 0, 6, 7, 0, 2, 1], is_whole=True)
    assert (answer.text, answer.num_tokens) == (text, num_tokens)
