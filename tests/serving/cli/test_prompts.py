"""Where `slotwise generate` takes its prompts from."""

import json
import os
import sys

import pytest

from slotwise.serving.cli.prompts import DEFAULT_PROMPT, gather_prompts
from tests.serving.tiny import alone

CHAT = [
    {"role": "user", "content": "w5"},
    {"role": "assistant", "content": "w6"},
    {"role": "user", "content": "w7"},
]


@pytest.mark.parametrize(
    ("data", "options", "prompts"),
    [
        (b"w3\n  w4\n\n", [], ["w3\n  w4\n"]),
        (b"\xef\xbb\xbfw3\r\nw4 \xc3\xa9\r\n", [], ["w3\nw4 é"]),
        (b"\xef\xbb\xbfw3\r\n \r\nw4", ["--lines"], ["w3", "w4"]),
    ],
)
def test_prompts_from_a_pipe_or_a_file(slotwise, saved, tmp_path, data, options, prompts):
    def served(*arguments):
        common = *saved.options, *options, "--max-new-tokens", 1, "--json"
        run = slotwise("generate", *arguments, *common, stdin=data)
        return [output["prompt"] for output in json.loads(run.out)["outputs"]]

    (path := tmp_path / "a prompt.txt").write_bytes(data)
    assert served() == served("--prompt-file", path) == prompts
    assert served("w5", "--prompt-file", "-") == ["w5", *prompts]
    assert served("w5") == ["w5"]


def test_a_pipe_that_is_not_utf8_is_refused(slotwise, saved):
    run = slotwise("generate", *saved.options, stdin="w3".encode("utf-16"))
    assert ("standard input is not UTF-8" in run.err, run.status) == (True, 1)


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("kind", ["pipe", "file"])
def test_empty_standard_input_is_refused(monkeypatch, tmp_path, kind, data):
    if kind == "pipe":
        source, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
    else:
        (source := tmp_path / "empty").write_bytes(data)
    with open(source) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(ValueError, match="standard input holds no prompt"):
            gather_prompts([], [], by_line=False)


@pytest.mark.parametrize("device_file", [os.devnull, "/dev/ptmx"])
def test_with_no_pipe_the_default_prompt_is_answered(monkeypatch, device_file):
    with open(device_file) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert [prompt.text for prompt in gather_prompts([], [], by_line=False)] == [DEFAULT_PROMPT]


@pytest.mark.parametrize(("name", "options"), [("a.jsonl", []), ("A.JSONL", ["--lines"])])
def test_json_lines_are_prompts_and_chats(slotwise, saved, tmp_path, name, options):
    typed = [{"role": "User ", "content": "w5"}, *CHAT[1:]]
    records = {"id": 7, "prompt": "w3\nw4\u2028"}, {"prompt": None, "messages": typed}
    text = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\r\n" for record in records)
    (path := tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    options = *saved.options, *options, "--max-new-tokens", 4, "--json"
    plain, chat = json.loads(slotwise("generate", "--prompt-file", path, *options).out)["outputs"]
    assert (plain["prompt"], chat["prompt"], chat["messages"]) == ("w3\nw4\u2028", "w7", CHAT)
    assert plain["token_ids"] == alone(saved.model, [1, 3, 4, 2], 4)
    assert chat["token_ids"] == alone(saved.model, [1, 5, 2, 6, 1, 7, 2], 4)


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ('{"prompt": "w3",}', [], "invalid JSON"),
        ('"w3"', [], 'one of "prompt" and "messages"'),
        ('{"text": "w3"}', [], 'one of "prompt" and "messages"'),
        (json.dumps({"prompt": "w3", "messages": CHAT}), [], 'one of "prompt" and "messages"'),
        ('{"prompt": [3, 4]}', [], "must be a string"),
        ('{"prompt": " "}', [], "not blank"),
        (r'{"prompt": "\ud83d"}', [], "utf-8"),
        ('{"messages": []}', [], "must list objects"),
        ('{"messages": [{"role": "user", "content": [{"text": "w3"}]}]}', [], "are strings"),
        ('{"messages": [{"role": "human", "content": "w3"}]}', [], "bad role"),
        (json.dumps({"messages": CHAT}), ["--raw"], "--raw skips it"),
    ],
)
def test_a_bad_json_line_is_named(slotwise, saved, tmp_path, line, options, cause):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "w3"}}\n\n{line}\n')
    run = slotwise("generate", "--prompt-file", path, *saved.options, *options)
    (message,) = run.err.splitlines()
    assert "a.jsonl, line 3" in message
    assert cause in message
    assert (run.out, run.status) == ("", 1)
