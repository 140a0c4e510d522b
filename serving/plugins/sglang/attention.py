"""`--attention-backend slotwise`: SGLang's batches and pool, as `PagedAttention` takes them."""

from dataclasses import replace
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
from slotwise.serving.plugins.options import use_cascade_attention
from slotwise.serving.plugins.sglang import compat, steps
from slotwise.serving.plugins.sglang.layers import Kind, attention_layers, kinds_of
from slotwise.serving.plugins.sglang.support import require_supported
from slotwise.serving.plugins.versions import warn_if_untested

# One model's backends take turns: each plans only after the last has run, in stream order too.
_ATTENTIONS: WeakKeyDictionary[Any, dict[Kind, PagedAttention]] = WeakKeyDictionary()


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    extend_dummy_seqs_capped_by_req_pool = True
    supports_ragged_verify_graph = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        warn_if_untested("sglang")
        layers = attention_layers(runner)
        require_supported(runner, layers)
        if runner.use_mla_backend:
            compat.fold_latent_queries()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self._page_size, self._device = runner.page_size, runner.device
        self._is_draft, self._is_latent = runner.is_draft_worker, runner.use_mla_backend
        self._ids, self._planned_tokens = runner.runner_ids, 0
        self._verify_mask = self._window_slots = self._window_mapping = None

        kinds = kinds_of(runner, layers)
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
            self._plan(forward_batch, steps.extend_on_host(forward_batch))
        elif not mode.is_idle():
            self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """This runs on the host before each replay, when there is nothing to do."""
        if in_capture:
            for attention in self._attentions.values():
                attention.reserve(forward_batch.batch_size, steps.tokens_per_row(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_extend_without_speculative():
            step = steps.extend_on_device(forward_batch, self._qo_indptr)
        elif forward_batch.ragged_verify_layout is not None:
            step = steps.ragged_verify(forward_batch)
        else:
            step = steps.uniform(forward_batch)
        self._plan(forward_batch, step)

    def _gains_from_host(self, batch: Any) -> bool:
        """Its lengths may be missing, and then we do not wait for them."""
        gains = (attention.gains_from_lengths_cpu for attention in self._attentions.values())
        return batch.seq_lens_cpu is not None and any(gains)

    def _plan(self, batch: Any, step: steps.Step) -> None:
        """SGLang's table has an entry for each token, and a page's tokens are adjacent."""
        self._planned_tokens = step.tokens
        if self._window_mapping is not None:
            slots = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, batch.out_cache_loc)
            self._window_slots = window_write_locs(self._ids, slots)
        for kind, attention in self._attentions.items():
            attention.plan(
                self.req_to_token_pool.req_to_token,
                step.lengths,
                row_ids=batch.req_pool_indices[: len(step.lengths)],
                divisor=self._page_size,
                index_mapping=self._window_mapping if kind.in_window_pool else None,
                **step.options,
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
        if planned < len(out):  # DP attention padded the batch after it was planned
            out[planned:].zero_()
        return out.flatten(1)

    forward_decode = forward_extend

    def _store(self, layer: RadixAttention, batch: Any, k: torch.Tensor, v: Any) -> None:
        slots = KVWriteLoc.for_layer(batch, layer, window_locs=self._window_slots)
        if (planned := self._planned_tokens) < len(k):
            slots, k, v = replace(slots, loc=slots.loc[:planned]), k[:planned], v[:planned]
        pool = self.kv_layers.layer(layer.layer_id)
        if self._is_latent:  # its pool applies no scale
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


def _scales(layer: RadixAttention, kv_dtype: torch.dtype) -> tuple[float, float]:
    """A checkpoint's are tensors with a `_float` copy, and `--quantization-param-path`'s floats."""
    if kv_dtype != torch.float8_e4m3fn:  # SGLang stores such a pool unscaled, whatever it was given
        return 1.0, 1.0
    return layer.k_scale_float or layer.k_scale or 1.0, layer.v_scale_float or layer.v_scale or 1.0
