"""The text that `slotwise generate` is given: in arguments, files and standard input."""

import io
import json
import os
import stat
import sys
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."
_STDIN = Path("-")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


class Prompt(NamedTuple):
    text: str  # For a chat, this is the last message.
    source: str  # An error names this as the place where the prompt was given.
    messages: list[dict[str, Any]] | None = None


def gather_prompts(typed: list[str], files: list[Path], by_line: bool) -> list[Prompt]:
    """Standard input is read unasked only if there is no other prompt: it may never end."""
    if not typed and not files:
        typed, files = ([], [_STDIN]) if _is_piped() else ([DEFAULT_PROMPT], [])
    prompts = [Prompt(text, f"prompt {number}") for number, text in enumerate(typed, 1)]
    for path in files:
        prompts += _read(path, by_line)
    return prompts


def gather_stops(typed: list[str]) -> list[str]:
    r"""A shell passes "\n" on as two characters. Either may be meant, so both end an answer."""
    if "" in typed:
        raise ValueError("--stop is empty")
    return typed + [stop.replace(r"\n", "\n").replace(r"\t", "\t") for stop in typed]


def encode(tokenizer: Any, prompt: Prompt, raw: bool) -> list[int]:
    from jinja2 import TemplateError

    if raw and prompt.messages:
        cause = "--raw skips it" if tokenizer.chat_template else "this model has none"
        raise ValueError(f'{prompt.source}: "messages" need a chat template, and {cause}')
    chat = prompt.messages or [{"role": "user", "content": prompt.text}]
    try:
        for message in chat:
            message["content"].encode()  # A tokenizer would not say what is wrong.
        encoded = (
            tokenizer(prompt.text)
            if raw
            else tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        )
    except (TemplateError, UnicodeError) as error:
        raise ValueError(f"{prompt.source}: {error}") from None
    return encoded.input_ids


def _is_piped() -> bool:
    """A terminal and /dev/null are character devices, and nobody sends prompts through those."""
    try:
        return bool(sys.stdin) and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except io.UnsupportedOperation:  # A program that calls us has put its own stream there.
        return True


def _read(path: Path, by_line: bool) -> list[Prompt]:
    source = "standard input" if path == _STDIN else f"--prompt-file {path}"
    try:
        data = sys.stdin.buffer.read() if path == _STDIN else path.expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise ValueError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{source} holds no prompt")
    is_json = path.suffix.lower() in _JSON_LINES_SUFFIXES
    if not (by_line or is_json):
        # Editors and `echo` end the last line, which is no part of the prompt.
        return [Prompt(text.removesuffix("\n"), source)]
    parse = _parse_json if is_json else Prompt
    lines = enumerate(text.split("\n"), 1)
    return [parse(line, f"{source}, line {number}") for number, line in lines if line.strip()]


def _parse_json(line: str, source: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{source}, column {error.colno}: invalid JSON: {error.msg}") from None
    fields = record if isinstance(record, dict) else {}
    # A table that is exported with both columns has null in the one that a row does not use.
    text, messages = fields.get("prompt"), fields.get("messages")
    if (text is None) == (messages is None):
        raise ValueError(f'{source}: expected an object with one of "prompt" and "messages"')
    if messages is None:
        if not (isinstance(text, str) and text.strip()):
            raise ValueError(f'{source}: "prompt" must be a string that is not blank')
        return Prompt(text, source)
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError(
            f'{source}: "messages" must list objects whose "role" and "content" are strings'
        )
    for message in messages:  # Some templates skip a message whose role is "User".
        message["role"] = message["role"].strip().lower()
    return Prompt(messages[-1]["content"], source, messages)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
