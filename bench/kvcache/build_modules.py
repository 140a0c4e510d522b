"""Build the FlashInfer modules that the GPU tests and benchmarks load, several at a time.

    python -m bench.kvcache.build_modules [WORD...]    # only those with every WORD in their name

FlashInfer would build each at its first use, one after another. One left out here still is.
"""

import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from slotwise.kvcache.flashinfer_base import load_flashinfer

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# dtype, KV dtype, head size, window, soft cap
FA2 = [
    (BF16, BF16, 128, False, False),
    (BF16, BF16, 64, False, False),
    (BF16, BF16, 64, True, False),
    (BF16, BF16, 64, True, True),
    (BF16, FP8, 64, False, False),
    (FP16, FP16, 64, False, False),
]
# dtype, KV dtype, page size, head size, query heads a KV head, window
XQA = [
    (BF16, BF16, 16, 128, 4, False),
    (BF16, BF16, 16, 64, 3, False),
    (BF16, BF16, 16, 64, 3, True),
    (BF16, FP8, 16, 64, 3, False),
    (BF16, BF16, 16, 64, 2, False),
    (BF16, FP8, 16, 64, 2, False),
]


def builders():
    load_flashinfer()
    from flashinfer.page import get_page_module
    from flashinfer.prefill import get_batch_prefill_module
    from flashinfer.xqa import get_xqa_module

    found = {}
    for dtype, kv_dtype, size, window, cap in FA2:
        options = dtype, kv_dtype, dtype, torch.int32, size, size, 0, window, cap, False
        name = f"fa2 {dtype} {kv_dtype} {size=} {window=} {cap=}"
        found[name] = partial(get_batch_prefill_module, "fa2", *options)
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


if __name__ == "__main__":
    chosen = {name: b for name, b in builders().items() if all(w in name for w in sys.argv[1:])}
    if not chosen:
        sys.exit(f"no module's name has all of {sys.argv[1:]}")
    os.environ.setdefault("MAX_JOBS", "3")  # compilers for each module
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(0 if all(list(pool.map(build, chosen, chosen.values()))) else 1)
