"""Build the FlashInfer modules that the GPU tests and benchmarks load, several at a time.

    python -m bench.build_modules [WORD...]    # only those with every WORD in their name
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

from slotwise.kvcache.attention.flashinfer.base import load_flashinfer
from slotwise.kvcache.attention.flashinfer.private import has_fa3

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# dtype, KV dtype, head size, window, soft cap
FA2 = [
    (BF16, BF16, 128, False, False),
    (BF16, BF16, 64, False, False),
    (BF16, BF16, 64, True, False),
    (BF16, FP8, 64, False, False),
    (FP16, FP16, 64, True, True),
]
FA3 = FA2[:2]
# The benchmarks' peer: dtype, KV dtype, page size, head size, query heads a KV head, window
XQA = [
    (BF16, BF16, 16, 128, 4, False),
    (BF16, BF16, 16, 64, 4, False),
    (BF16, BF16, 16, 64, 3, False),
]
LATENT = BF16, BF16, BF16, torch.int32, 512, 64, False
REHEARSED = ("torch.bfloat16 torch.bfloat16 size=64", "window=False")


def builders():
    """The samplers and FA3 come first, since they take the longest."""
    load_flashinfer()
    from flashinfer.mla._core import get_batch_mla_module
    from flashinfer.page import get_page_module
    from flashinfer.prefill import get_batch_prefill_module
    from flashinfer.sampling import get_sampling_module
    from flashinfer.topk import get_topk_module
    from flashinfer.xqa import get_xqa_module

    kernels = {"fa2": FA2}
    if has_fa3(torch.device("cuda", 0)):
        kernels = {"fa3": FA3} | kernels
    found = {"top-k": get_topk_module, "sampling": get_sampling_module}
    for kernel, modules in kernels.items():
        for dtype, kv_dtype, size, window, cap in modules:
            options = dtype, kv_dtype, dtype, torch.int32, size, size, 0, window, cap, False
            name = f"{kernel} {dtype} {kv_dtype} {size=} {window=} {cap=}"
            found[name] = partial(get_batch_prefill_module, kernel, *options)
        found[f"{kernel} latent"] = partial(get_batch_mla_module, kernel, *LATENT)
    for options in XQA:
        dtype, kv_dtype, _, size, group, window = options
        found[f"xqa {dtype} {kv_dtype} {size=} {group=} {window=}"] = partial(
            get_xqa_module, *options, dtype, 1
        )
    return found | {"page": get_page_module}


def build(name, builder):
    start = time.monotonic()
    try:
        builder()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"built {name} in {time.monotonic() - start:.0f} s", flush=True)
    return True


def build_all(words, at_once):
    chosen = {name: b for name, b in builders().items() if all(word in name for word in words)}
    if not chosen:
        sys.exit(f"no module's name has all of {words}")
    with ThreadPoolExecutor(at_once) as pool:
        return all(list(pool.map(build, chosen, chosen.values())))


def main(words):
    if words == ["--emulated"]:
        from tests.emulator.ptx_emulator import emulated_gpu

        with emulated_gpu():
            return build_all(REHEARSED, at_once=1)
    os.environ.setdefault("MAX_JOBS", "8")  # compilers for each module: one for each kernel file
    return build_all(words, max(os.cpu_count() // 2, 1))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
