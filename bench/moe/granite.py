"""`python -m bench.moe.granite`: packs Granite, serves it, and prints what a 25% cache gives.

Each side runs in a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.moe import workload
from bench.moe.workload import GRANITE
from slotwise.serving import load_model

STEPS = 40
RESIDENT, WHOLE_CACHE, OFFLOAD = "the resident model", "a 100% cache", "accelerate's disk offload"


class Side(NamedTuple):
    runs: list[workload.Decode]
    weight_bytes: int
    peak_bytes: int
    record_bytes: int = 0

    def total(self, field):
        return sum(getattr(run, field) for run in self.runs)

    @property
    def rate(self):
        return self.total("tokens") / self.total("seconds")

    @property
    def tokens(self):
        return [token for run in self.runs for token in run.outputs[0]]


def peak_bytes():
    # Unlike getrusage's figure, this one does not inherit the parent's.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def on_slotwise(prompts, options, spare_cores=0):
    if spare_cores:
        torch.set_num_threads(max(1, torch.get_num_threads() - spare_cores))
    model = load_model(GRANITE, dtype=torch.bfloat16, **options)
    runs = [workload.decode(model, [prompt], STEPS) for prompt in prompts]
    held, record = workload.parameter_bytes(model), 0
    if options:
        record = model.streamed_experts.record_bytes
        held += model.streamed_experts.slots * record
    return Side(runs, held, peak_bytes(), record)


class Stopwatch(list):
    """A streamer that notes when the prompt and each token come."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def on_accelerate(prompts, weight_bytes):
    with tempfile.TemporaryDirectory() as folder:
        offload = {"max_memory": {"cpu": weight_bytes}, "offload_folder": folder}
        model = AutoModelForCausalLM.from_pretrained(
            GRANITE, dtype=torch.bfloat16, device_map="auto", **offload
        )
        assert "disk" in model.hf_device_map.values()
        runs, count = [], {"min_new_tokens": 1 + STEPS, "max_new_tokens": 1 + STEPS}
        for prompt in prompts:
            times = Stopwatch()
            out = model.generate(torch.tensor([prompt]), do_sample=False, streamer=times, **count)
            outputs = out[:, len(prompt) :].tolist()
            runs.append(workload.Decode(outputs, STEPS, times[-1] - times[1], 0, 0, 0))
    return Side(runs, weight_bytes, peak_bytes())


def apart(side, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(side, *arguments).result()


def measure(report):
    """Gives each figure to `report`, the fixture or the like. Returns the first answer's tokens."""
    prompts = workload.chat_prompts()
    with workload.granite_server() as address:
        link = {"experts": address, "transport": "tcp"}
        ours = apart(on_slotwise, prompts, link | {"expert_cache": "25%"})
        resident = apart(on_slotwise, prompts, {})
        sparing = apart(on_slotwise, prompts, link | {"expert_cache": "25%"}, 1)
        whole = apart(on_slotwise, prompts, link | {"expert_cache": "100%"})
    offload = apart(on_accelerate, prompts, ours.weight_bytes)
    assert ours.tokens == whole.tokens, "the size of the cache changed the tokens"

    def same(other):
        pairs = zip(ours.tokens, other.tokens, strict=True)
        return 100 * sum(mine == theirs for mine, theirs in pairs) / len(ours.tokens)

    def beside(work, field, other, peer, scale=1, side=ours, **target):
        mine, theirs = getattr(side, field) / scale, getattr(other, field) / scale
        report(work, mine / theirs, "x", peer=peer, ours=mine, theirs=theirs, **target)

    uses, reads = ours.total("uses"), ours.total("reads")
    memory, speed = "Granite, 25% cache: peak resident GiB", "Granite, 25% cache: decode tokens/s"
    report("Granite, 25% cache: equal tokens", same(whole), "%", peer=WHOLE_CACHE, at_least=100)
    report("Granite, 25% cache: equal tokens", same(resident), "%", peer=RESIDENT)
    beside(memory, "peak_bytes", resident, RESIDENT, 2**30, at_most=0.55)
    beside(memory, "peak_bytes", offload, OFFLOAD, 2**30)
    misses = 100 * ours.total("demand_misses") / uses
    report("Granite, 25% cache: demand misses", misses, "% of uses", at_most=10)
    report("Granite, 25% cache: records read", reads / uses, "a use", at_most=0.77)
    moved = reads * ours.record_bytes / ours.total("tokens") / 2**20
    report("Granite, 25% cache: bytes read", moved, "MiB a token")
    beside(speed, "rate", resident, RESIDENT, at_least=0.45)
    beside(speed, "rate", offload, OFFLOAD)
    beside(f"{speed}, a core left to the link", "rate", resident, RESIDENT, side=sparing)
    beside(f"{speed}, a core left to the link", "rate", offload, OFFLOAD, side=sparing)
    return ours.runs[0].outputs[0]


def print_figure(work, value, unit, *, peer="", at_least=None, at_most=None, **sides):
    line = f"{work}: {value:.3g} {unit}"
    if peer:
        line += f" against {peer}"
    if sides:
        line += " ({ours:.3g} and {theirs:.3g})".format(**sides)
    if at_least is not None:
        line += f"; target at least {at_least}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        line += f"; target at most {at_most}: {'met' if value <= at_most else 'MISSED'}"
    print(line)


if __name__ == "__main__":
    print("Running Granite five ways, which takes a few minutes.", flush=True)
    answer = measure(print_figure)
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, clean_up_tokenization_spaces=False)
    print(f"\n{workload.QUESTIONS[0]}\n{tokenizer.decode(answer)}")
