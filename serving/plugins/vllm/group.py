"""Which `PagedAttention` serves each of vLLM's layers, and when it is planned."""

from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from slotwise.kvcache import LayerSpec, PagedAttention
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.options import use_cascade_attention
from slotwise.serving.plugins.vllm import compat
from slotwise.serving.plugins.vllm.step import Step

FP8_NAMES = ("fp8", "fp8_e4m3")


class _Kind(NamedTuple):
    """`PagedAttention`'s arguments."""

    spec: LayerSpec
    num_qo_heads: int
    page_size: int
    max_rows: int
    max_seq_len: int
    dtype: torch.dtype
    device: torch.device
    kv_dtype: torch.dtype
    cascade: bool


class _Planner:
    """Serves layers of one kind. The first to run a step plans it, so a capture holds the plan."""

    def __init__(self, kind: _Kind) -> None:
        self._kind = kind
        # By causality, which only a step tells. vLLM also has builders whose steps never run.
        self.attentions: dict[bool, PagedAttention] = {}
        self._step: Step | None = None
        self._served: set[object] = set()

    def forget_plan(self) -> None:
        self._step = None

    def planned(self, step: Step, impl: object) -> PagedAttention:
        if step.causal not in self.attentions:
            self.attentions[step.causal] = PagedAttention(
                **self._kind._asdict(), causal=step.causal
            )
        attention = self.attentions[step.causal]
        # A layer that comes again begins a second pass, as a capture is after its warm-up.
        if step is not self._step or impl in self._served:
            self._check_window(step)
            on_host = step.on_host if attention.gains_from_lengths_cpu else None
            attention.plan(**on_host or step.on_device)
            self._step, self._served = step, set()
        self._served.add(impl)
        return attention

    def _check_window(self, step: Step) -> None:
        """Most of vLLM's backends let a window hide later keys too, and ours never does."""
        window = self._kind.spec.window
        if not step.causal and window is not None and step.max_query_len > window:
            raise UnsupportedFeature(
                f"non-causal attention among {step.max_query_len} tokens in a window of {window}"
            )


# A draft model's layers have a builder of their own, and one among the target's.
_planners: WeakValueDictionary[tuple[object, _Kind], _Planner] = WeakValueDictionary()


class Group:
    """Layers with the same page table and head counts."""

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        block_table_width: int,
    ) -> None:
        page_size, impls_of = kv_cache_spec.block_size, defaultdict(list)
        sizes = page_size, vllm_config.scheduler_config.max_num_seqs, block_table_width * page_size
        cascade = use_cascade_attention()
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            scales_of(layer)  # A misfit is refused now, and not in the first step.
            kv_dtype = torch.float8_e4m3fn if layer.impl.is_fp8 else kv_cache_spec.dtype
            shape = layer.impl.spec_of(layer), layer.num_heads, *sizes
            impls_of[_Kind(*shape, layer.act_dtype, device, kv_dtype, cascade)].append(layer.impl)

        # Microbatches take turns at each layer, so with one planner each turn would need a plan.
        known = {} if vllm_config.parallel_config.use_ubatching else _planners
        self._planner_of: dict[object, _Planner] = {}
        for kind, impls in impls_of.items():
            planner = known.get((impls[0], kind)) or _Planner(kind)
            for impl in impls:
                self._planner_of[impl] = known[impl, kind] = planner

    def planned(self, step: Step, impl: object) -> PagedAttention:
        return self._planner_of[impl].planned(step, impl)

    def forget_plans(self) -> None:
        """For when the lengths have grown in place, as between a draft's steps."""
        for planner in self._planner_of.values():
            planner.forget_plan()

    def prepare_capture(self, step: Step) -> None:
        """vLLM runs its largest graph's step before it captures, but may not run the others'."""
        step.is_captured = True
        rows, tokens = len(step.on_device["lengths"]), step.on_device.get("tokens_per_row", 1)
        for planner in set(self._planner_of.values()):
            if attention := planner.attentions.get(step.causal):
                attention.reserve(rows, tokens)


def scales_of(layer: Any) -> tuple[float, float]:
    return compat.kv_scales(layer) if layer.impl.is_fp8 else (1.0, 1.0)
