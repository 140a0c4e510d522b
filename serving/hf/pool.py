"""A page pool that fits a model."""

from typing import Any

import torch
from transformers import PreTrainedModel

from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.checks import MAX_SEQ_LEN
from slotwise.kvcache.groups import LayerGroups
from slotwise.kvcache.sizes import free_memory, parse_size
from slotwise.serving.hf.attention import inference
from slotwise.serving.hf.inspection import kv_shape
from slotwise.serving.hf.kv_scales import layer_scales


def new_pool(model: PreTrainedModel, **options: Any) -> PagedKvCache:
    """In FP8, scales that are not among the `options` come from the model's checkpoint."""
    shape = kv_shape(model)
    check_memory(options.get("memory"))
    is_fp8 = options.get("kv_dtype") == torch.float8_e4m3fn
    if is_fp8 and not options.keys() >= {"k_scale", "v_scale"}:
        options = layer_scales(model, shape.numbers) | options
    try:
        with inference():
            return PagedKvCache.for_layers(
                shape.layers, dtype=model.dtype, device=model.device, **options
            )
    except (MemoryError, torch.OutOfMemoryError) as error:
        size = "num_pages" if options.get("memory") is None else "memory"
        kind = MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError
        raise kind(f"a pool of {size}={options[size]!r} does not fit on {model.device}") from error


def check_memory(memory: int | str | None, name: str = "memory") -> None:
    try:
        if memory is not None:
            parse_size(memory, whole=2**40)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def default_budget(device: torch.device) -> int:
    """Half of the free memory, which leaves the rest to the steps."""
    return free_memory(device) // 2


def affordable_pages(
    model: PreTrainedModel,
    page_size: int,
    budget: int | None = None,
    kv_dtype: torch.dtype | None = None,
    **sizes: Any,
) -> int:
    """As many pages as fill `budget` bytes, or the default budget.

    Given the pool's `max_slots` and `max_step_tokens`, it counts on windows needing fewer.
    """
    sizes = {"max_slots": 1, "max_seq_len": MAX_SEQ_LEN} | sizes
    groups = LayerGroups(kv_shape(model).layers, page_size, **sizes)
    budget = default_budget(model.device) if budget is None else budget
    return max(1, groups.pages_in(budget, (kv_dtype or model.dtype).itemsize))
