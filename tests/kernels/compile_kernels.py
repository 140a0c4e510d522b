"""Compile, with no GPU, every kernel that a workload launches; print what came out as JSON.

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
from slotwise.kernels.attention.cascade import attend_to_prefixes, merge_prefixes
from slotwise.kernels.attention.sinks import apply_sinks
from slotwise.kernels.checksum import checksum
from slotwise.kernels.paging.append import FP8, append
from slotwise.kernels.paging.chunk_csr import write_chunk_csr
from slotwise.kernels.paging.csr import empty_csr
from slotwise.kernels.paging.padding import zero_padding
from slotwise.kernels.planning.cascade_plan import CascadePlan, array_sizes, write_cascade_plan
from slotwise.kernels.planning.schedule import write_schedule
from slotwise.kernels.planning.work_list import WorkList, write_work_list
from slotwise.kernels.sampling.accept import InputBuffers, accept
from slotwise.kernels.sampling.cutoff import find_cutoffs
from slotwise.kernels.sampling.draft import draft
from slotwise.kernels.sampling.penalty import Penalties, penalize
from slotwise.kernels.sampling.sample import Draw, draw_tokens
from slotwise.kvcache import (
    FlashInferKvMetadata,
    LayerSpec,
    PagedAttention,
    PagedKvCache,
    PrefixIndex,
    append_kv,
)
from slotwise.kvcache.attention.fa2 import schedule_in
from slotwise.kvcache.attention.plan_layout import fa2_plan_info, mla_plan_info
from slotwise.kvcache.attention.spec import PlanParams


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
        "shared_bytes": compiled.metadata.shared,
        "accesses": sorted({f"{kind}{int(n or 1) * int(bits)}" for kind, n, bits in accesses}),
    }


def serve():
    """Awkward and round sizes alike: none may call for a second variant."""
    cache = PagedKvCache(2, 8, 128, 4096, max_slots=80, device="cpu", kernels="triton")
    cache.allocator.bounds.settle = mock.Mock()  # nothing ran, so there is nothing to learn
    mock.patch.object(torch.Tensor, "index_add_").start()  # and no page number to count by
    prefixes, pages = PrefixIndex(cache), cache.layer_pages(1)
    attention = PagedAttention(LayerSpec(8, 128), 32, device="cpu", kernels="triton")
    for first, rows, length in (0, 1, 1), (1, 16, 32), (17, 3, 37):
        requests = range(first, first + rows)
        for request in requests:
            cache.acquire(request)
        step = cache.step(dict.fromkeys(requests, length))
        k = torch.zeros(step.num_tokens, 8, 128, dtype=torch.bfloat16)
        append.using(cache.kernels)(k, k, step.places, *pages)
        prefixes.publish(first, list(range(length)))
        cache.fork(first, 100 + first)
        cache.truncate(100 + first, length // 2)
        cache.release(100 + first)
        prefixes.clear()
        table, lengths = torch.zeros(rows, length).int(), torch.ones(rows).int()
        metadata = FlashInferKvMetadata.from_page_table(table, lengths, 16, "triton")
        append_kv(k[:rows], k[:rows], pages, metadata, kernels="triton")
        attention.plan(table[rows // 2 :], lengths[rows // 2 :], rows, length_offset=first)
        attention.plan(table, lengths, qo_indptr=step._batches[0].qo_indptr, max_query_len=length)
        attention.plan(table, lengths, index_mapping=step.places[rows // 2 :])
        step = cache.decode_step(tokens_per_row=rows)
        step.rollback(torch.zeros(step.num_rows, dtype=torch.int64))
        step.retire(torch.zeros(step.num_rows, dtype=torch.int64))
    specs = [LayerSpec(8, 128, window=17), LayerSpec(8, 128, chunk=256), LayerSpec(8, 128)]
    mixed = PagedKvCache.for_layers(specs, 64, device="cpu", kernels="triton")
    mixed.step({mixed.acquire(0).request_id: 5}).retire(step.places[:1])
    mixed.release(0)
    quantised = (pool[:1].to(FP8) for pool in pages)
    append.using(cache.kernels)(k, k, step.places, *quantised, 0.5, 2.0, cache.saturated[1])
    sample()
    speculate()
    other_layers()
    plan()
    cascade()


def cascade():
    """Each size of head has a tile, and small heads another for drafts. FP8 has a soft cap too."""
    for rows, tokens, dim, kv_dtype, soft_cap in (
        (2, 1, 128, torch.bfloat16, None),
        (16, 2, 128, torch.bfloat16, None),
        (37, 3, 128, torch.bfloat16, None),
        (1040, 4, 128, torch.bfloat16, None),
        (2, 1, 128, FP8, 50.0),
        (2, 1, 256, torch.bfloat16, None),
        (2, 1, 512, torch.bfloat16, None),
    ):
        q, pool = torch.zeros(rows, 8, dim).bfloat16(), torch.zeros(1, 16, 2, dim).to(kv_dtype)
        csr = [array[rows % 2 :] for array in empty_csr(rows + rows % 2, 64, "cpu")]
        sizes = array_sizes(rows, rows)
        arrays = torch.zeros(sum(sizes)).int().split(sizes)
        groups = CascadePlan(*arrays, tokens, tokens + 1, rows)
        write_cascade_plan(csr[0], csr, rows * tokens, rows, groups)
        partials = attend_to_prefixes(q, pool, pool, csr[0], *csr[:2], groups, 1.0, soft_cap)
        merge_prefixes(q, torch.zeros(rows + 1)[rows % 2 :], partials, csr[0], groups, 1.0)


def other_layers():
    latents = torch.zeros(4, 16, 1, 576, dtype=torch.bfloat16)
    for rows, tokens_per_row in (1, 1), (16, 4), (37, 3):
        tokens, csr = rows * tokens_per_row, empty_csr(rows, 64, "cpu")
        write_chunk_csr(csr, 16, 8192, empty_csr(tokens, 64, "cpu"))
        out = torch.zeros(tokens, 64, 64, dtype=torch.bfloat16)
        apply_sinks(out, torch.zeros(tokens, 64), out[0, 0])
        zero_padding(out, torch.zeros(tokens, 64), csr[0][rows:])
        append(out.new_zeros(tokens, 1, 576), None, torch.zeros(tokens).long(), latents, None)


def plan():
    """Every model and size shares one variant of each planner."""
    workspace = torch.zeros(1 << 20, dtype=torch.uint8)
    for rows, tokens, heads, window, budget in (
        (1, 1, 1, None, 0),
        (16, 64, 32, 9, 33),
        (37, 900, 3, 1, 1),
    ):
        layer = PlanParams(
            LayerSpec(1, 128, window), heads, rows, torch.half, torch.half, "NHD", rows > 16
        )
        csr = [array[rows % 2 :] for array in empty_csr(rows + rows % 2, 64, "cpu")]
        info, _ = fa2_plan_info(layer, rows, tokens, 16, tokens, budget)
        write_schedule(csr[0], csr, schedule_in(workspace, info, layer, budget, tokens))
        info, _ = mla_plan_info(layer, rows, tokens, 1 + rows % 2, 132)
        write_work_list(csr[0], csr[0], csr[2], WorkList(workspace, info, tokens, heads), rows - 1)


def sample():
    for rows in 1, 3, 16:
        logits = torch.zeros(rows, 151936, dtype=torch.bfloat16)
        floats, integers = torch.ones(rows), torch.ones(rows, dtype=torch.int64)
        draw = Draw(floats, integers, integers.int())
        draw_tokens(logits, None)
        draw_tokens(logits, draw)
        draw_tokens(logits, draw._replace(cutoffs=find_cutoffs(logits, floats, integers, floats)))


def speculate():
    for rows, longest in (1, 33), (3, 4096), (16, 1000):
        columns = (torch.zeros(rows, *shape).int() for shape in ((), (), (16,), (), (longest,)))
        texts = InputBuffers(torch.zeros(rows, 4).long(), *columns)
        draft(texts.history, texts.req_index, texts.lengths, texts.inputs)
        accept(texts, texts.inputs, torch.ones(rows).bool())
        logits = torch.zeros(4 * rows, 151936, dtype=torch.bfloat16)
        own = texts.history, texts.req_index, texts.lengths, texts.inputs
        penalize(logits, Penalties(torch.ones(rows), *own))
        checksum(logits.view(-1).view(torch.uint8))


if __name__ == "__main__":
    print(json.dumps(compile_launches(int(sys.argv[1]), serve)))
