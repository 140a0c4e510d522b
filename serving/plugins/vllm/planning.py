"""Turns vLLM's `CommonAttentionMetadata` into a planned `PagedAttention` for each layer."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache import LayerSpec, PagedAttention
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.options import use_cascade_attention
from slotwise.serving.plugins.vllm import compat


class PlanInputs:
    """The arguments of `PagedAttention.plan` for a batch's first `num_reqs` requests.

    They are computed only when a layer asks, because vLLM builds metadata before each replay of a
    graph and then drops it.
    """

    def __init__(self, vllm_config: Any, common: CommonAttentionMetadata, num_reqs: int) -> None:
        if not isinstance(common.causal, bool):
            raise UnsupportedFeature("attention that is causal in only some of a batch's requests")
        self.causal, self.max_query_len = common.causal, common.max_query_len
        self.is_captured = False
        self._config, self._common, self._num_reqs = vllm_config, common, num_reqs

    @cached_property
    def num_tokens(self) -> int:
        """vLLM may pad a batch with tokens that belong to no request."""
        if self._query_lens is None:
            return self._common.num_actual_tokens
        return int(self._query_lens.sum())

    @cached_property
    def on_device(self) -> dict[str, Any]:
        """The arguments of a plan that reads its lengths on the device."""
        query_lens = self._query_lens
        if query_lens is not None and (query_lens == self._tokens_per_row(query_lens)).all():
            return self._block_table(len(query_lens)) | {"tokens_per_row": int(query_lens[0])}
        return self._block_table(self._num_reqs) | {
            "qo_indptr": self._common.query_start_loc[: self._num_reqs + 1],
            "max_query_len": self.max_query_len,
        }

    @cached_property
    def on_host(self) -> dict[str, Any] | None:
        """The arguments of a plan on the host, if the batch has prefills and exact lengths."""
        query_lens, bounds = self._query_lens, self._common.seq_lens_cpu_upper_bound
        if query_lens is None or bounds is None or self.is_captured:
            return None
        num_reqs, tokens = len(query_lens), self._tokens_per_row(query_lens)
        is_decoding = np.logical_and.accumulate(query_lens == tokens)
        if is_decoding.all() or not (is_decoding | self._has_exact_length(query_lens)).all():
            return None
        return self._block_table(num_reqs) | {
            "tokens_per_row": tokens,
            "qo_indptr_cpu": self._common.query_start_loc_cpu[: num_reqs + 1],
            "lengths_cpu": bounds[:num_reqs],
        }

    @cached_property
    def _query_lens(self) -> np.ndarray | None:
        """The query lengths, without padding requests. None if the device may have others."""
        starts = self._common.query_start_loc_cpu.numpy()[: self._num_reqs + 1]
        query_lens = np.trim_zeros(np.diff(starts), "b")
        # A graph for mixed batches is captured on equal query lengths, and replayed on any.
        mode = self._config.compilation_config.cudagraph_mode
        speculation = self._config.speculative_config
        is_mixed_graph = self.is_captured and mode.mixed_mode() == CUDAGraphMode.FULL
        # Adaptive verification divides the drafts on the device. The host has only their sum.
        is_adaptive = speculation is not None and speculation.enable_adaptive_verification
        may_be_trimmed = is_adaptive and not self._are_prefills(query_lens).all()
        return None if (is_mixed_graph or may_be_trimmed) and self.max_query_len > 1 else query_lens

    def _block_table(self, num_reqs: int) -> dict[str, Any]:
        table, seq_lens = self._common.block_table_tensor, self._common.seq_lens
        return {"page_table": table[:num_reqs], "lengths": seq_lens[:num_reqs]}

    def _tokens_per_row(self, query_lens: np.ndarray) -> int:
        """The query length of the decode requests, which vLLM puts first."""
        most = min(max_decode_query_len(self._config), MAX_TOKENS_PER_ROW)
        return int(query_lens[0]) if query_lens[0] <= most else 1

    def _are_prefills(self, query_lens: np.ndarray) -> np.ndarray:
        return query_lens > max_decode_query_len(self._config)

    def _has_exact_length(self, query_lens: np.ndarray) -> np.ndarray:
        """vLLM's upper bounds assume that every draft was accepted. A draft model is told that no
        request is prefilling, so there only a long query shows that a request has no drafts.
        """
        is_exact = self._are_prefills(query_lens) | (self._config.speculative_config is None)
        if (is_prefilling := self._common.is_prefilling) is not None:
            is_exact |= is_prefilling.numpy()[: len(query_lens)]
        return is_exact


class _AttentionArgs(NamedTuple):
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


class _SharedPlan:
    """Serves layers that are alike. The first to run plans, so that a graph holds the plan."""

    def __init__(self, args: _AttentionArgs) -> None:
        self._args = args
        # Only a batch says if it is causal, and some builders never get one, so this fills late.
        self.attentions: dict[bool, PagedAttention] = {}
        self.inputs: PlanInputs | None = None
        self._served: set[object] = set()

    def planned(self, inputs: PlanInputs, impl: object) -> PagedAttention:
        causal = inputs.causal
        if causal not in self.attentions:
            self.attentions[causal] = PagedAttention(**self._args._asdict(), causal=causal)
        attention = self.attentions[causal]
        # A layer that comes again begins a second pass, as when a capture follows its warm-up.
        if inputs is not self.inputs or impl in self._served:
            self._check_window(inputs)
            on_host = inputs.on_host if attention.gains_from_lengths_cpu else None
            attention.plan(**on_host or inputs.on_device)
            self.inputs, self._served = inputs, set()
        self._served.add(impl)
        return attention

    def _check_window(self, inputs: PlanInputs) -> None:
        """Most of vLLM's backends let a window hide later keys too, and ours never does."""
        window = self._args.spec.window
        if not inputs.causal and window is not None and inputs.max_query_len > window:
            raise UnsupportedFeature(
                f"non-causal attention among {inputs.max_query_len} tokens in a window of {window}"
            )


# A draft model's layers belong to two builders: their own, and one of the target model's.
_shared_plans: WeakValueDictionary[tuple, _SharedPlan] = WeakValueDictionary()


class AttentionPlanner:
    """Plans for one of vLLM's attention groups: layers with one block table and head counts."""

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
            compat.kv_scales(layer)  # This refuses a changed vLLM before the first step.
            kv_dtype = torch.float8_e4m3fn if layer.impl.is_fp8 else kv_cache_spec.dtype
            shape = layer.impl.spec_of(layer), layer.num_heads, *sizes
            args = _AttentionArgs(*shape, layer.act_dtype, device, kv_dtype, cascade)
            impls_of[args].append(layer.impl)

        # Microbatches take turns at each layer, so if they shared, each turn would plan again.
        known = {} if vllm_config.parallel_config.use_ubatching else _shared_plans
        self._plan_of: dict[object, _SharedPlan] = {}
        for args, impls in impls_of.items():
            plan = known.get((impls[0], args)) or _SharedPlan(args)
            for impl in impls:
                self._plan_of[impl] = known[impl, args] = plan

    def planned(self, inputs: PlanInputs, impl: object) -> PagedAttention:
        return self._plan_of[impl].planned(inputs, impl)

    def forget_plans(self) -> None:
        """vLLM has advanced the lengths in place, as it does between a draft model's steps."""
        for plan in self._plan_of.values():
            plan.inputs = None

    def prepare_capture(self, inputs: PlanInputs) -> None:
        """vLLM runs its largest graph's batch before it captures, but may skip the others."""
        inputs.is_captured = True
        sizes = len(inputs.on_device["lengths"]), inputs.on_device.get("tokens_per_row", 1)
        for plan in set(self._plan_of.values()):
            if attention := plan.attentions.get(inputs.causal):
                attention.reserve(*sizes)
