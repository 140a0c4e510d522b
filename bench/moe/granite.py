"""`python -m bench.moe.granite`: packs Granite, serves it, and prints what a 25% cache gives."""

import functools
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.compare import OURS, compare
from bench.moe import workload
from bench.rehearsal import sized
from slotwise.serving import load_model
from tests.judge import is_greedy
from tests.serving.tiny import alone

ALL_CORES, RESIDENT, OFFLOAD = "no core left to the link", "the resident model", "disk offload"


class OnSlotwise:
    def __init__(self, name, options, spare_cores=0):
        torch.set_num_threads(max(1, torch.get_num_threads() - spare_cores))
        self._model = load_model(name, dtype=torch.bfloat16, **options)

    def weight_bytes(self):
        experts = self._model.streamed_experts
        return workload.parameter_bytes(self._model) + experts.slots * experts.record_bytes

    def answer(self, prompt, steps):
        run = workload.decode(self._model, [prompt], steps)
        measures = {"tokens/s": run.tokens / run.seconds, "GiB": peak_gib()}
        if run.uses:
            measures["reads a use"] = run.reads / run.uses
            measures["% missed"] = 100 * run.demand_misses / run.uses
        return measures, (prompt, run.outputs[0])


class OnAccelerate:
    def __init__(self, name, weight_bytes, folder):
        offload = {"max_memory": {"cpu": weight_bytes}, "offload_folder": folder}
        self._model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, device_map="auto", **offload
        )
        assert "disk" in self._model.hf_device_map.values()
        self._model.generation_config.eos_token_id = None

    def answer(self, prompt, steps):
        times = Stopwatch()
        output = alone(self._model, prompt, 1 + steps, streamer=times)
        return {"tokens/s": steps / (times[-1] - times[1]), "GiB": peak_gib()}, (prompt, output)


class Stopwatch(list):
    """A streamer that notes when the prompt and each token come."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def peak_gib():
    # Unlike getrusage's figure, this one does not inherit the parent's.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


class Apart(ProcessPoolExecutor):
    """`kind(*arguments)` in a process of its own, so that its peak memory is its own."""

    held = None  # in that process

    def __init__(self, kind, *arguments):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.ready = self.submit(self._make, kind, arguments)

    def call(self, method, *arguments):
        self.ready.result()
        return self.submit(self._call, method, arguments).result()

    @classmethod
    def _make(cls, kind, arguments):
        cls.held = kind(*arguments)

    @classmethod
    def _call(cls, method, arguments):
        return getattr(cls.held, method)(*arguments)


def measure(report):
    """Gives each figure to `report`. Returns the tokens of our first answer."""
    prompts, steps, answers = workload.chat_prompts(), sized(40, 2), []

    def side(process):
        asked = iter(prompts)
        return lambda: process.call("answer", next(asked), steps)

    def check(results):
        answers.append(results[OURS][1])
        others = [result for result in results.values() if result != results[RESIDENT]]
        return all(is_greedy(stock(), *result) for result in others)

    with ExitStack() as stack:
        name, store = stack.enter_context(workload.granite())
        stock = functools.cache(lambda: load_model(name, dtype=torch.bfloat16))
        options = stack.enter_context(workload.served(store)) | {"expert_cache": "25%"}
        processes = {
            OURS: stack.enter_context(Apart(OnSlotwise, name, options, 1)),
            ALL_CORES: stack.enter_context(Apart(OnSlotwise, name, options)),
            RESIDENT: stack.enter_context(Apart(OnSlotwise, name, {})),
        }
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        offload = processes[OURS].call("weight_bytes"), folder
        processes[OFFLOAD] = stack.enter_context(Apart(OnAccelerate, name, *offload))
        for process in processes.values():
            process.ready.result()  # so that none is timed while another loads
        sides = {key: side(process) for key, process in processes.items()}
        measured = compare(sides, check=check, runs=len(prompts), warm_ups=0)

    report(measured.figure("Peak memory", "GiB", peer=RESIDENT, at_most=0.55))
    report(measured.figure("Peak memory", "GiB", peer=OFFLOAD))
    report(measured.figure("Demand misses", "% missed", at_most=10))
    report(measured.figure("Records read", "reads a use", at_most=0.77))
    report(measured.figure("Decode", "tokens/s", peer=RESIDENT, at_least=0.55))
    report(measured.figure("Decode", "tokens/s", peer=OFFLOAD))
    report(measured.figure(f"Decode, {ALL_CORES}", "tokens/s", side=ALL_CORES, peer=RESIDENT))
    return answers[0]


if __name__ == "__main__":
    print("Running Granite four ways, which takes a few minutes.", flush=True)
    answer = measure(print)
    tokenizer = AutoTokenizer.from_pretrained(workload.GRANITE, clean_up_tokenization_spaces=False)
    print(f"\n{workload.QUESTIONS[0]}\n{tokenizer.decode(answer)}")
