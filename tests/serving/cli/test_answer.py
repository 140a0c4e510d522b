import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from slotwise.serving.cli.answer import Answer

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
    answer, pieces = Answer(tokenizer, prompt, stops), []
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


@pytest.mark.parametrize("prompt", [[1], [1, 3]])
def test_an_invalid_byte_does_not_end_the_text(tokenizer, prompt):
    """Llama's decoder then rewrites the bytes before it."""
    pieces = text_pieces(tokenizer, prompt, [3, 8, 7, 1])
    assert pieces == ["\n", "\N{REPLACEMENT CHARACTER}1", " f"]


def test_a_prompt_that_ends_in_a_replacement_character_is_not_repeated(tokenizer):
    assert text_pieces(tokenizer, [1, 8], [7, 1]) == ["1", " f"]


def test_half_a_character_before_a_special_stop_is_shown(tokenizer):
    pieces = text_pieces(tokenizer, [1], [7, 8, 0, 1], ["<s>"])
    assert pieces == ["1", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(("stops", "pieces"), [([], [" ", "é", "b"]), (["</s>"], [" ", "é"])])
def test_a_tokenizer_that_is_plain_python(stops, pieces):
    tokenizer = ByT5Tokenizer()
    assert not hasattr(tokenizer, "backend_tokenizer")
    prompt, output = (tokenizer.encode(x, add_special_tokens=False) for x in ("a", " é"))
    output += [tokenizer.eos_token_id, *tokenizer.encode("b", add_special_tokens=False)]
    assert text_pieces(tokenizer, prompt, output, stops) == pieces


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
    answer = Answer(tokenizer, [1], stops)
    answer.follow([2, 0, 6, 7, 0, 2, 1], is_whole=True)
    assert (answer.text, answer.num_tokens) == (text, num_tokens)
