"""`--attention-backend slotwise`: SGLang's attention, on `PagedAttention`.

A graph saved by `--cuda-graph-persistence` must be saved again when `SLOTWISE_CASCADE` changes.
"""

import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, resolve_window_kv_pool
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.layers.dp_attention import get_cuda_graph_max_batch_size
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_spec

from slotwise.kvcache import PagedAttention
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import warn_if_untested
from slotwise.serving.plugins.options import use_cascade_attention
from slotwise.serving.plugins.sglang import compat
from slotwise.serving.plugins.sglang.layers import AttentionKind, attention_kinds

# One model's backends share these, because each plans only after the previous one has run.
_ATTENTIONS: WeakKeyDictionary[Any, dict[AttentionKind, PagedAttention]] = WeakKeyDictionary()


class SlotwiseAttnBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    extend_dummy_seqs_capped_by_req_pool = True
    supports_ragged_verify_graph = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        warn_if_untested("sglang")
        if runner.use_mla_backend:
            compat.absorb_mla_queries()
        kinds = attention_kinds(runner)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self._page_size, self._device = runner.page_size, runner.device
        self._is_draft, self._is_latent = runner.is_draft_worker, runner.use_mla_backend
        self._ids, self._planned_tokens = runner.runner_ids, 0
        self._verify_mask = self._window_slots = self._window_mapping = None

        if any(kind.in_window_pool for kind in kinds.values()):
            self._window_mapping = compat.window_mapping(resolve_window_kv_pool(runner))
        requests, max_seq_len = self.req_to_token_pool.req_to_token.shape
        max_rows = get_cuda_graph_max_batch_size(requests)
        self._qo_indptr = torch.zeros(max_rows + 1, dtype=torch.int32, device=runner.device)
        if runner not in _ATTENTIONS:
            _ATTENTIONS[runner] = {
                kind: PagedAttention(
                    kind.spec,
                    kind.num_qo_heads,
                    runner.page_size,
                    max_rows,
                    max_seq_len,
                    runner.dtype,
                    runner.device,
                    kv_dtype=runner.kv_cache_dtype,
                    causal=kind.causal,
                    cascade=use_cascade_attention(),
                )
                for kind in dict.fromkeys(kinds.values())
            }
        self._attentions = _ATTENTIONS[runner]
        self._attention_of = {layer: self._attentions[kind] for layer, kind in kinds.items()}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode = forward_batch.forward_mode
        if mode.is_extend_without_speculative() and self._gains_from_host(forward_batch):
            self._plan_extend_on_host(forward_batch)
        elif not mode.is_idle():
            self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """This runs on the host before each replay, when there is nothing to do."""
        if in_capture:
            for attention in self._attentions.values():
                attention.reserve(forward_batch.batch_size, _tokens_per_row(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_extend_without_speculative():
            self._plan_extend(forward_batch)
        elif forward_batch.ragged_verify_layout is not None:
            self._plan_ragged_verify(forward_batch)
        else:
            self._plan_uniform(forward_batch)

    def _gains_from_host(self, batch: Any) -> bool:
        """`seq_lens_cpu` may be missing, and then we do not sync to get it."""
        gains = (attention.gains_from_lengths_cpu for attention in self._attentions.values())
        return batch.seq_lens_cpu is not None and any(gains)

    def _plan_uniform(self, batch: Any, draft_step: int = 0) -> None:
        """`draft_step` counts a draft model's decode steps from 1, and adds to each length."""
        tokens, lengths = _tokens_per_row(batch), batch.seq_lens
        # Only in verification does `seq_lens` leave out the step's own tokens.
        offset = tokens if batch.forward_mode.is_target_verify() else draft_step
        total = len(lengths) * tokens
        self._plan(batch, lengths, total, tokens_per_row=tokens, length_offset=offset)

    def _plan_ragged_verify(self, batch: Any) -> None:
        """The device has chosen each request's number of drafts. DP padding has no layout."""
        layout = batch.ragged_verify_layout
        lengths = batch.seq_lens[: layout.bs] + layout.verify_lens
        queries = {"qo_indptr": layout.qo_indptr_device, "max_query_len": _tokens_per_row(batch)}
        self._plan(batch, lengths, len(batch.out_cache_loc), **queries)

    def _plan_extend(self, batch: Any) -> None:
        qo_indptr = self._qo_indptr[: len(batch.seq_lens) + 1]
        torch.cumsum(batch.extend_seq_lens, 0, dtype=qo_indptr.dtype, out=qo_indptr[1:])
        queries = {"qo_indptr": qo_indptr, "max_query_len": max(1, *batch.extend_seq_lens_cpu)}
        self._plan(batch, batch.seq_lens, len(batch.out_cache_loc), **queries)

    def _plan_extend_on_host(self, batch: Any) -> None:
        qo_indptr = torch.tensor([0, *accumulate(batch.extend_seq_lens_cpu)], dtype=torch.int32)
        on_host = {"qo_indptr_cpu": qo_indptr, "lengths_cpu": batch.seq_lens_cpu}
        self._plan(batch, batch.seq_lens, len(batch.out_cache_loc), **on_host)

    def _plan(self, batch: Any, lengths: torch.Tensor, num_tokens: int, **options: Any) -> None:
        """`req_to_token` serves as the block table, because a page's tokens are adjacent in it."""
        self._planned_tokens = num_tokens  # SGLang may pad Q, K and V beyond these afterwards.
        if self._window_mapping is not None:
            slots = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, batch.out_cache_loc)
            self._window_slots = window_write_locs(self._ids, slots)
        for kind, attention in self._attentions.items():
            attention.plan(
                self.req_to_token_pool.req_to_token,
                lengths,
                row_ids=batch.req_pool_indices[: len(lengths)],
                divisor=self._page_size,
                index_mapping=self._window_mapping if kind.in_window_pool else None,
                **options,
            )

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> torch.Tensor:
        for name, value in extras.items():
            if value is not None:
                raise UnsupportedFeature(f"attention that takes {name}")
        if save_kv_cache and k is not None:
            self._store(layer, forward_batch, k, v)

        k_pages, v_pages = map(self._as_pages, self.kv_layers.read(layer.layer_id).kv())
        k_scale, v_scale = _scales(layer, k_pages.dtype)
        q, planned = q.reshape(-1, layer.tp_q_head_num, layer.head_dim), self._planned_tokens
        out = q.new_empty(*q.shape[:2], layer.v_head_dim)
        self._attention_of[layer].run(
            q[:planned],
            k_pages if self._is_latent else (k_pages, v_pages),
            layer.scaling,
            out[:planned],
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=sinks,
        )
        if planned < len(out):  # DP attention padded the batch after it was planned.
            out[planned:].zero_()
        return out.flatten(1)

    forward_decode = forward_extend

    def _store(self, layer: RadixAttention, batch: Any, k: torch.Tensor, v: Any) -> None:
        slots = KVWriteLoc.for_layer(batch, layer, window_locs=self._window_slots)
        if (planned := self._planned_tokens) < len(k):
            slots, k, v = replace(slots, loc=slots.loc[:planned]), k[:planned], v[:planned]
        pool = self.kv_layers.layer(layer.layer_id)
        if self._is_latent:  # The MLA pool applies no scale.
            scale, _ = _scales(layer, self.token_to_kv_pool.dtype)
            pool.store(layer, slots, k if scale == 1 else k / scale, v)
        else:
            pool.store(layer, slots, k, v, layer.k_scale, layer.v_scale)

    def _as_pages(self, tokens: torch.Tensor) -> torch.Tensor:
        pages = len(tokens) // self._page_size
        return tokens[: pages * self._page_size].unflatten(0, (pages, self._page_size))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # A chain needs no mask. Unless told so, SGLang fills one as wide as the context each step.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=self._is_draft,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=self.req_to_token_pool.row_width,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=self._device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """The plan depends on no draft."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value


class SlotwiseDraftStepBackend(SlotwiseAttnBackend):
    """One decode step of a chain of drafts, counted from 1.

    SGLang asks for all their plans before the first runs. Each waits for its step's first layer,
    so that they can take turns with the same buffers.
    """

    def __init__(self, runner: Any, step: int) -> None:
        super().__init__(runner)
        self._step, self._unplanned = step, None

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._unplanned = copy.copy(forward_batch)  # SGLang will rebind its tensors.

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._plan_once()
        return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def _plan_once(self) -> None:
        batch, self._unplanned = self._unplanned, None
        if batch is not None:
            self._plan_uniform(batch, self._step)


class SlotwiseMultiStepDraftBackend:
    """The backends of a draft model's decode steps."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, num_steps: int) -> None:
        self.attn_backends = [
            SlotwiseDraftStepBackend(runner, step) for step in range(1, num_steps)
        ]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each size is reserved as it is captured."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)


class SlotwiseDraftExtendBackend(SlotwiseAttnBackend):
    """The draft model's pass over the tokens that were just verified."""


def _scales(layer: RadixAttention, kv_dtype: torch.dtype) -> tuple[float, float]:
    """Scales from a checkpoint have a `_float` copy, and those from a flag are floats."""
    if kv_dtype != torch.float8_e4m3fn:  # SGLang never scales such a pool.
        return 1.0, 1.0
    return layer.k_scale_float or layer.k_scale or 1.0, layer.v_scale_float or layer.v_scale or 1.0


def _tokens_per_row(batch: Any) -> int:
    if batch.forward_mode.is_target_verify():
        return batch.spec_info.draft_token_num
    if batch.forward_mode.is_draft_extend_v2():
        return batch.spec_info.num_tokens_per_req
    return 1
