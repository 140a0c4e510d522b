"""vLLM's attention layer, pool and metadata builder in this process, as a full graph holds them."""

import tests.engines.vllm.cpu  # noqa: F401

# isort: split
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.utils import flashinfer as flashinfer_utils
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import (
    get_global_kv_cache_groups,
    get_kv_cache_config_from_groups,
)
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

from tests.engines.replayed_step import (
    HEADS,
    MAX_LEN,
    MIXED_TOKENS,
    PAGE,
    PAGES,
    PLAIN,
    ROWS,
    sinks_for,
    write_config,
)
from tests.engines.traffic import DEVICE

OURS, FLASHINFER = "SLOTWISE", "FLASHINFER"
NAME = "model.layers.0.attn"
KV_NAMES = {torch.bfloat16: "auto", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}
_GRAPH_MODES = dict.fromkeys(["uniform", "ragged"], CUDAGraphMode.FULL_DECODE_ONLY)
_GRAPH_MODES |= {"mixed": CUDAGraphMode.FULL, "eager": CUDAGraphMode.NONE}

flashinfer_utils.has_nvidia_artifactory = lambda: False  # it would ask NVIDIA's server


def configuration(backend, tokens_per_row, kv_cache_dtype, spec=PLAIN):
    drafts = {"method": "ngram", "num_speculative_tokens": tokens_per_row - 1}
    with tempfile.TemporaryDirectory() as folder:
        config = EngineArgs(
            model=write_config(folder),
            hf_overrides={"head_dim": spec.head_dim},
            skip_tokenizer_init=True,
            attention_backend=backend,
            kv_cache_dtype=kv_cache_dtype,
            block_size=PAGE,
            max_model_len=MAX_LEN,
            max_num_seqs=ROWS,
            speculative_config=drafts if tokens_per_row > 1 else None,
            compilation_config={"mode": 0, "custom_ops": ["none"]},
        ).create_engine_config()
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    config.compilation_config.max_cudagraph_capture_size = ROWS * tokens_per_row
    return config


def _attention(spec, sinks, causal, **options):
    scale = spec.head_dim**-0.5
    if spec.latent:
        options["non_causal_multi_token_decode"] = not causal
        rotary, unused = spec.head_dim - spec.v_dim, torch.nn.Identity()
        return MLAAttention(HEADS, scale, 128, rotary, 128, None, spec.v_dim, unused, **options)
    shape = HEADS, spec.head_dim, scale
    if spec.chunk:
        return ChunkedLocalAttention(*shape, spec.chunk, spec.num_kv_heads, **options)
    options |= {"per_layer_sliding_window": spec.window, "head_size_v": spec.v_dim}
    return Attention(*shape, spec.num_kv_heads, sinks=sinks, **options)


def _dealt_evenly(counts, tokens_per_row):
    """What vLLM's host has for counts under adaptive verification, when it knows their sum."""
    manager = SimpleNamespace(_batch_budget=(None, None, int((counts - 1).sum())))
    manager.num_bonus_tokens, scheduled = 1, np.full(len(counts), tokens_per_row)
    even, _ = AdaptiveVerificationManager.compact_batch(
        manager, scheduled - 1, scheduled, scheduled
    )
    return torch.from_numpy(even)


def _starts_of(counts):
    return torch.nn.functional.pad(counts, (1, ROWS - len(counts))).cumsum(0).int()


class Layer:
    def __init__(
        self,
        backend,
        tokens_per_row,
        step="uniform",
        causal=True,
        kv_dtype=torch.bfloat16,
        scales=(1.0, 1.0),
        spec=PLAIN,
        **options,
    ):
        backend += "_MLA" * spec.latent
        self.spec, self.sinks, self.causal, self.scales = spec, sinks_for(spec), causal, scales
        self.num_tokens = MIXED_TOKENS if step in ("mixed", "eager") else ROWS * tokens_per_row
        self._tokens_per_row, self._step = tokens_per_row, step
        self.config = config = configuration(backend, tokens_per_row, KV_NAMES[kv_dtype], spec)
        config.attention_config.use_non_causal = not causal
        config.compilation_config.cudagraph_mode = _GRAPH_MODES[step]
        if step == "ragged":
            config.speculative_config.enable_adaptive_verification = True
        options |= {"cache_config": config.cache_config, "prefix": NAME}
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            self._layer = _attention(spec, self.sinks, causal, **options)
            self._layer._k_scale_float, self._layer._v_scale_float = scales
            self._allocate_pool(config)
        pool = self._layer.kv_cache.view(kv_dtype)
        if spec.latent:
            self.pages = [pool[:, :, None]]
        else:
            self.pages = pool.transpose(1, 2).split([spec.head_dim, spec.v_dim], dim=-1)
        if backend == FLASHINFER:  # its append is among the compiled kernels that a CPU lacks
            self._layer.impl.do_kv_cache_update = self._append

        self._table = torch.zeros(ROWS, MAX_LEN // PAGE, dtype=torch.int32, device=DEVICE)
        self._lengths = torch.zeros(ROWS, dtype=torch.int32, device=DEVICE)
        self._starts = torch.zeros(ROWS + 1, dtype=torch.int32, device=DEVICE)
        self._slots = torch.zeros(1, self.num_tokens, dtype=torch.int64, device=DEVICE)

    def _allocate_pool(self, config):
        """As vLLM's engine core and model runner do."""
        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts([self._layer.attn_backend])
        resolve_kv_cache_layout(config, [[x.name for x in layouts]], list(layers.values()))
        groups = get_global_kv_cache_groups(config, [layers])
        self._pool = get_kv_cache_config_from_groups(config, groups, PAGES)
        self.groups, support, sizes = attn_utils.init_attn_backend(self._pool, config, DEVICE)
        config.compilation_config.resolve_cudagraph_mode_and_sizes(
            support.min_cg_support, support.min_cg_attn_backend, self._tokens_per_row
        )
        context = config.compilation_config.static_forward_context
        attn_utils.init_kv_cache(context, self._pool, DEVICE, sizes, config)

    def _append(self, layer, k, v, kv_cache, slots):
        torch.ops.slotwise.append(k, v, slots, *self.pages, *self.scales, "auto")

    @property
    def backends(self):
        plan = self._metadata[NAME].planner._plan_of[self._layer.impl]
        return plan.attentions[self.causal].backends

    def load(self, table, lengths, counts, slots):
        self._table.zero_()[: len(table)] = table
        self._slots.fill_(-1)[0, : len(slots)] = slots
        self._lengths.zero_()[: len(table)] = lengths.int()
        self._starts.copy_(_starts_of(counts))
        if self._step == "ragged":
            lengths = lengths - counts + self._tokens_per_row
            counts = _dealt_evenly(counts, self._tokens_per_row)
        self._counts_cpu, self._bounds_cpu = counts, lengths

    def before_capture(self):
        self._metadata = self._build(for_cudagraph_capture=True)

    def before_replay(self):
        metadata = self._build()
        if self._step == "eager":
            self._metadata = metadata

    def _build(self, for_cudagraph_capture=False):
        """As vLLM's `prepare_attn` does: only a full graph's batch is padded."""
        counts, is_eager = self._counts_cpu, self._step == "eager"
        rows, tokens = (len(counts), int(counts.sum())) if is_eager else (ROWS, self.num_tokens)
        longest = max(int(counts.max()), self._tokens_per_row)
        if for_cudagraph_capture and self._step == "mixed":
            longest = tokens
        padding = 0, rows - len(counts)
        with set_current_vllm_config(self.config):
            return attn_utils.build_attn_metadata(
                attn_groups=self.groups,
                num_reqs=rows,
                num_tokens=tokens,
                query_start_loc_gpu=self._starts[: rows + 1],
                query_start_loc_cpu=_starts_of(counts)[: rows + 1],
                max_query_len=longest,
                seq_lens=self._lengths,
                max_seq_len=MAX_LEN,
                block_tables=[self._table[:rows]],
                slot_mappings=self._slots[:, :tokens],
                kv_cache_config=self._pool,
                seq_lens_cpu_upper_bound=torch.nn.functional.pad(self._bounds_cpu, padding).int(),
                is_prefilling=torch.nn.functional.pad(counts > self._tokens_per_row, padding),
                causal=self.causal,
                for_cudagraph_capture=for_cudagraph_capture,
            )

    def forward(self, q, k, v=None):
        if self.spec.latent:
            return self._attend_to_latents(q.unflatten(1, (HEADS, -1)), k[:, None])
        slots = {NAME: self._slots[0, : len(q)]}
        with set_forward_context(self._metadata, self.config, slot_mapping=slots):
            return self._layer(q, k, v)

    def _attend_to_latents(self, q, k):
        """What lies between vLLM's two projections. Its append is a compiled kernel."""
        torch.ops.slotwise.append(k, None, self._slots[0], *self.pages, None, *self.scales, "auto")
        layer, parts = self._layer, q.tensor_split([self.spec.v_dim], dim=-1)
        return layer.impl.forward_mqa(parts, layer.kv_cache, self._metadata[NAME], layer)[0]
