"""What the MoE benchmarks share: Granite, its store and server, prompts, and a timed decode."""

import os
import subprocess
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from slotwise.serving import Engine
from tests.rdma.hosts import SLOTWISE, ServerProcess

ROOT = Path(__file__).parents[2]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORE = Path(os.environ.get("SLOTWISE_STORE", ROOT / "build" / "granite-store"))
QUESTIONS = [
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
]
_TASKS = ["Explain {}.", "Write a poem about {}.", "List five facts on {}.", "Tell a story of {}."]
_TOPICS = ["tides", "sorting", "ancient Rome", "inflation", "jazz", "vaccines", "bread", "chess"]


@contextmanager
def granite_server():
    """The address of `slotwise serve-experts` in a process of its own. Packs the store once."""
    if not (STORE / "manifest.json").exists():
        subprocess.run([*SLOTWISE, "pack", GRANITE, STORE], check=True)
    # A server that has just started may have to fetch the store from disk.
    subprocess.run([*SLOTWISE, "verify", STORE], check=True, capture_output=True)
    with ServerProcess("serve-experts", STORE) as server:
        yield server.address


def chat_prompts():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def short_prompts(count):
    """Up to 32 different ones, with no chat template, whose prefill would outlast the decode."""
    texts = [
        _TASKS[(n + n // len(_TOPICS)) % len(_TASKS)].format(_TOPICS[n % len(_TOPICS)])
        for n in range(count)
    ]
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    return tokenizer([f"Question: {text}\nAnswer:" for text in texts]).input_ids


class Decode(NamedTuple):
    outputs: list[list[int]]
    tokens: int
    seconds: float
    uses: int
    reads: int
    demand_misses: int


def decode(model, prompts, steps):
    """Runs the prompts as one batch. Only the `steps` after the prefill are timed and counted."""
    longest = max(map(len, prompts))
    with warnings.catch_warnings(action="ignore"):  # that streamed experts run eagerly
        engine = Engine(
            model,
            max_batch=len(prompts),
            max_seq_len=longest + steps,
            prefill_tokens=longest * len(prompts),
            capture=False,
        )
    requests = [engine.submit(prompt, 1 + steps, stop_tokens=()) for prompt in prompts]
    engine.step()
    assert all(len(request.output) == 1 for request in requests)
    start = time.perf_counter()
    while engine.busy:
        engine.step()  # which reads its tokens back, and so waits for a GPU
    seconds, stats = time.perf_counter() - start, engine.stats
    counts = stats.expert_uses, stats.expert_reads, stats.expert_demand_misses
    return Decode([request.output for request in requests], steps * len(prompts), seconds, *counts)


def parameter_bytes(model: torch.nn.Module):
    return sum(parameter.nbytes for parameter in model.parameters())
