"""Sizes the engine's page pool, by a given budget or by profiling the largest steps."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.sizes import bytes_in, free_memory
from slotwise.serving.engine.config import EngineConfig
from slotwise.serving.engine.model_runner import ModelRunner
from slotwise.serving.engine.request import Stats
from slotwise.serving.engine.sampling import SamplingMode
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.inspection import ModelInfo
from slotwise.serving.hf.pool import affordable_pages, check_memory, default_budget, new_pool

# The rest of the free memory is left for fragmentation, kernels' code and longer contexts.
_MEMORY_UTILIZATION = 0.9


def pool_for(model: PreTrainedModel, info: ModelInfo, config: EngineConfig) -> PagedKvCache:
    """Holds a full batch at full length, as far as memory allows. It may lower `max_batch`."""
    options, memory = config.cache_options, config.cache_options.get("memory")
    if options.get("num_pages") is not None:
        if memory is not None:
            raise ValueError("size the pool with one of num_pages and memory")
        return _new_pool(model, config, num_pages=options["num_pages"])

    state_bytes = sum(mixer.state_bytes for mixer in info.mixers)
    if memory is not None and not is_auto(memory):
        check_memory(memory)
        if state_bytes:
            memory = _reserve_recurrent_state(config, state_bytes, bytes_in(memory, model.device))
        return _new_pool(model, config, memory=memory)

    budget = free_memory(model.device) if is_auto(memory) else default_budget(model.device)
    if state_bytes:
        budget = _reserve_recurrent_state(config, state_bytes, budget)
    if is_auto(memory):
        needed, free = _profile_run(model, info, config), free_memory(model.device)
        if needed >= _MEMORY_UTILIZATION * free:
            raise MemoryError(
                f"steps need {needed:,} bytes beside the pool, and {free:,} are free: "
                "lower prefill_tokens, max_batch or draft_tokens"
            )
        budget = int(_MEMORY_UTILIZATION * free) - needed
    kv_dtype = options.get("kv_dtype")
    affordable = affordable_pages(model, budget=budget, kv_dtype=kv_dtype, **config.pool_sizes)
    wanted = config.max_batch * ceil_div(config.max_seq_len, config.page_size)
    return _new_pool(model, config, num_pages=min(wanted, affordable))


def is_auto(memory: int | str | None) -> bool:
    return isinstance(memory, str) and memory.strip().lower() == "auto"


def _new_pool(model: PreTrainedModel, config: EngineConfig, **size: Any) -> PagedKvCache:
    return new_pool(model, **config.pool_sizes, **config.cache_options | {"memory": None} | size)


def _reserve_recurrent_state(config: EngineConfig, state_bytes: int, budget: int) -> int:
    """Returns what is left of `budget`. State takes up to half, or what one request needs."""
    # Idle rows write to a slot of their own.
    batch = max(1, min(config.max_batch, budget // 2 // state_bytes - 1))
    taken = (batch + 1) * state_bytes
    if taken >= budget:
        raise MemoryError(
            f"recurrent state takes {taken:,} bytes even with max_batch=1, and it counts "
            f"towards the {budget:,} of memory: raise memory"
        )
    if batch < config.max_batch:
        config.max_batch = batch
        cause = f"each has {state_bytes:,} bytes of recurrent state, which counts towards memory"
        warnings.warn(f"only {batch:,} requests run at once: {cause}", stacklevel=4)
    return budget - taken


@inference()
def _profile_run(model: PreTrainedModel, info: ModelInfo, config: EngineConfig) -> int:
    """Returns the peak memory of the largest steps, on a pool that holds no more than they need."""
    rows, config = config.max_batch, replace(config, capture=False, compile=False)
    # Every row gets one token, and the step's prompt tokens go in as few rows as will hold them.
    longer = config.max_seq_len - 1
    counts = [1 + min(max(config.prefill_tokens - row * longer, 0), longer) for row in range(rows)]
    pages = sum(ceil_div(count + 1 + config.draft_tokens, config.page_size) for count in counts)
    runner: ModelRunner

    def start_and_prefill() -> None:
        nonlocal runner
        cache = _new_pool(model, config, num_pages=pages)
        runner = ModelRunner(model, info, config, cache, Stats())
        runner.dummy_run(counts)

    prefill = peak_bytes(start_and_prefill, model.device)
    decode = peak_bytes(lambda: runner.dummy_run([1] * rows, then_decode=True), model.device)
    # The graphs of each sampling mode keep their own scratch memory.
    return prefill + decode * (len(SamplingMode) if model.device.type == "cuda" else 1)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Returns the most bytes that `work` has allocated at once."""
    if device.type != "cuda":
        with _Allocations() as allocations:
            work()
        return allocations.peak
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


class _Allocations(TorchDispatchMode):
    """torch keeps no count of the host's memory, so this watches what each operation returns."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self._held += change
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each)}
