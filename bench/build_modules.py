"""Build the FlashInfer modules that the GPU tests and benchmarks load, several at a time.

    python -m bench.build_modules [NAME...]    # by default, all
    python -m bench.build_modules --emulated   # for the emulator, those of a rehearsal

FlashInfer would build each at its first use, one after another. One left out here still is.
"""

import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from slotwise.kvcache.attention.backend import load_flashinfer
from slotwise.kvcache.attention.plan_layout import has_fa3

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# dtype, KV dtype, head size, window, soft cap
FA2 = {
    "head-128": (BF16, BF16, 128, False, False),
    "head-64": (BF16, BF16, 64, False, False),
    "window": (BF16, BF16, 64, True, False),
    "fp8": (BF16, FP8, 64, False, False),
    "soft-cap": (FP16, FP16, 64, True, True),
}
FA3 = {name: FA2[name] for name in ("head-128", "head-64")}
# The benchmarks' peer: dtype, KV dtype, page size, head size, query heads a KV head, window
XQA = {
    "xqa-128": (BF16, BF16, 16, 128, 4, False),
    "xqa-64": (BF16, BF16, 16, 64, 4, False),
    "xqa-64-group-3": (BF16, BF16, 16, 64, 3, False),
}
LATENT = BF16, BF16, BF16, torch.int32, 512, 64, False
REHEARSED = ("head-64", "xqa-64-group-3", "cascade")


def builders():
    """By name and kind. The samplers and FA3 come first, since they take the longest."""
    load_flashinfer()
    from flashinfer.cascade import get_cascade_module
    from flashinfer.mla._core import get_batch_mla_module
    from flashinfer.page import get_page_module
    from flashinfer.prefill import get_batch_prefill_module
    from flashinfer.sampling import get_sampling_module
    from flashinfer.topk import get_topk_module
    from flashinfer.xqa import get_xqa_module

    kernels = {"fa2": FA2}
    if has_fa3(torch.device("cuda", 0)):
        kernels = {"fa3": FA3} | kernels
    found = {("sampling", "top-k"): get_topk_module, ("sampling", "top-p"): get_sampling_module}
    for kernel, modules in kernels.items():
        for name, (dtype, kv_dtype, size, window, cap) in modules.items():
            options = dtype, kv_dtype, dtype, torch.int32, size, size, 0, window, cap, False
            found[name, kernel] = partial(get_batch_prefill_module, kernel, *options)
        found["latent", kernel] = partial(get_batch_mla_module, kernel, *LATENT)
    for name, options in XQA.items():
        found[name, "decode"] = partial(get_xqa_module, *options, options[0], 1)
    return found | {("page", "append"): get_page_module, ("cascade", "merge"): get_cascade_module}


def build(name, builder):
    start = time.monotonic()
    try:
        builder()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"built {name} in {time.monotonic() - start:.0f} s", flush=True)
    return True


def build_all(names, at_once):
    found = builders()
    if unknown := set(names) - (known := {name for name, _ in found}):
        sys.exit(f"there is no module {min(unknown)}, only {', '.join(sorted(known))}")
    chosen = {
        " ".join(key): builder for key, builder in found.items() if key[0] in (names or known)
    }
    with ThreadPoolExecutor(at_once) as pool:
        return all(list(pool.map(build, chosen, chosen.values())))


def main(names):
    if names == ["--emulated"]:
        from tests.emulator.ptx_emulator import emulated_gpu

        with emulated_gpu():
            return build_all(REHEARSED, at_once=1)
    os.environ.setdefault("MAX_JOBS", "8")  # compilers for each module: one for each kernel file
    return build_all(names, max(os.cpu_count() // 2, 1))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
