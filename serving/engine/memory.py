"""The size of an engine's pool."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.sizes import bytes_in, free_memory
from slotwise.serving.engine.limits import Limits
from slotwise.serving.engine.model_runner import Runner
from slotwise.serving.engine.packed import PackedModel
from slotwise.serving.engine.sampling import SamplingMode
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.packing import Packing
from slotwise.serving.hf.pool import affordable_pages, check_memory, default_budget, new_pool

_USABLE = 0.9  # of free memory. The rest is for fragments, kernels' code and longer contexts.


def pool_for(
    model: PreTrainedModel, packing: Packing, limits: Limits, options: dict[str, Any]
) -> PagedKvCache:
    """Room for a full batch at full length, as far as memory allows. It may lower `max_batch`."""
    memory = options.get("memory")
    if options.get("num_pages") is not None:
        if memory is not None:
            raise ValueError("size the pool with one of num_pages and memory")
        return new_pool(model, **limits.pool_sizes, **options)

    state_bytes = sum(mixer.state_bytes for mixer in packing.mixers)
    if memory is not None and not is_auto(memory):
        check_memory(memory)
        if state_bytes:
            memory = limits.fit_recurrent_state(state_bytes, bytes_in(memory, model.device))
        return new_pool(model, **limits.pool_sizes, **options | {"memory": memory})

    options = options | {"memory": None}
    budget = free_memory(model.device) if is_auto(memory) else default_budget(model.device)
    if state_bytes:
        budget = limits.fit_recurrent_state(state_bytes, budget)
    if is_auto(memory):
        budget = _measured_budget(model, packing, limits, options)
    affordable = affordable_pages(
        model, budget=budget, kv_dtype=options.get("kv_dtype"), **limits.pool_sizes
    )
    wanted = limits.max_batch * ceil_div(limits.max_seq_len, limits.page_size)
    return new_pool(model, **limits.pool_sizes, **options | {"num_pages": min(wanted, affordable)})


def is_auto(memory: int | str | None) -> bool:
    return isinstance(memory, str) and memory.strip().lower() == "auto"


def _measured_budget(
    model: PreTrainedModel, packing: Packing, limits: Limits, options: dict[str, Any]
) -> int:
    with inference():
        needed = _memory_beside_the_pool(model, packing, limits, options)
    free = free_memory(model.device)
    if needed >= _USABLE * free:
        raise MemoryError(
            f"steps need {needed:,} bytes beside the pool, and {free:,} are free: "
            "lower prefill_tokens, max_batch or draft_tokens"
        )
    return int(_USABLE * free) - needed


def _memory_beside_the_pool(
    model: PreTrainedModel, packing: Packing, limits: Limits, options: dict[str, Any]
) -> int:
    """Runs the largest step of each kind, on a pool that holds no more than they need."""
    rows = limits.max_batch
    # One token for every row, and the step's prompt tokens in as few rows as will hold them.
    longer = limits.max_seq_len - 1
    counts = [1 + min(max(limits.prefill_tokens - row * longer, 0), longer) for row in range(rows)]
    pages = sum(ceil_div(count + 1 + limits.draft_tokens, limits.page_size) for count in counts)
    runners = []

    def start_and_prefill() -> None:
        cache = new_pool(model, **limits.pool_sizes, **options | {"num_pages": pages})
        runners.append(
            Runner(PackedModel(model, cache, packing), cache, False, limits.draft_tokens)
        )
        runners[0].rehearse(counts)

    prefill = peak_bytes(start_and_prefill, model.device)
    draws = 1 + runners[0].draft_tokens
    decode = peak_bytes(lambda: runners[0].rehearse([1] * rows, draws), model.device)
    # The graphs of each sampling mode keep their own scratch memory.
    return prefill + decode * (len(SamplingMode) if model.device.type == "cuda" else 1)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` has allocated at once."""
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
