"""Compile, with no GPU, every page kernel that a workload launches; print what came out as JSON.

    python -m tests.kernels.compile_kernels 90

Triton's own launcher picks each kernel's variant, so alignment hints are those of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from slotwise.kernels import launch
from slotwise.kernels.append import FP8
from slotwise.kvcache import FlashInferKvMetadata, PagedKvCache, PrefixIndex, append_kv


def compile_launches(capability, workload):
    """Kernel name -> its variants, for a `workload` whose launches are compiled but not run."""
    target = GPUTarget("cuda", capability, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    variants, run = defaultdict(dict), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        compiled = run(kernel, *args, warmup=True, **options)
        variants[kernel.__name__][compiled.hash] = compiled

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "interpreting", return_value=True),
    ):
        workload()
    return {name: list(map(describe, found.values())) for name, found in variants.items()}


def describe(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    accesses = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", compiled.asm["ptx"])
    return {
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "accesses": sorted({f"{kind}{int(n or 1) * int(bits)}" for kind, n, bits in accesses}),
    }


def serve():
    """Awkward and round sizes alike: none may call for a second variant."""
    cache = PagedKvCache(2, 8, 128, 4096, max_slots=80, device="cpu", kernels="triton")
    cache._ledger.settle = lambda slots: None  # nothing ran, so there is nothing to learn
    prefixes, pages = PrefixIndex(cache), cache.layer_pages(1)
    for first, rows, length in (0, 1, 1), (1, 16, 32), (17, 3, 37):
        requests = range(first, first + rows)
        for request in requests:
            cache.acquire(request)
        step = cache.step(dict.fromkeys(requests, length))
        k = torch.zeros(step.num_tokens, 8, 128, dtype=torch.bfloat16)
        cache._kernels.append(k, k, step.places, *pages)
        cache._pool.read(1, cache._table.page_table[first], length)
        prefixes.publish(first, list(range(length)))
        cache.fork(first, 100 + first)
        cache.truncate(100 + first, length // 2)
        cache.release(100 + first)
        prefixes.clear()
        table, lengths = torch.zeros(rows, length).int(), torch.ones(rows).int()
        metadata = FlashInferKvMetadata.from_page_table(table, lengths, 16, "triton")
        append_kv(k[:rows], k[:rows], pages, metadata, kernels="triton")
        step = cache.decode_step(tokens_per_row=rows)
        step.rollback(torch.zeros(step.num_rows, dtype=torch.int64))
        step.retire(torch.zeros(step.num_rows, dtype=torch.int64))
    cache._kernels.append(k, k, step.places, *(pool[:1].to(FP8) for pool in pages), 0.5, 2.0)


if __name__ == "__main__":
    print(json.dumps(compile_launches(int(sys.argv[1]), serve)))
