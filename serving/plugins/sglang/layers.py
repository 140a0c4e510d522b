"""What an SGLang server asks of attention: each layer's spec, and what we refuse at start-up."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import resolve_window_kv_pool
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache import LayerSpec
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.sglang import compat

_CHAIN_ALGORITHMS = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM", "DFLASH", "DSPARK")


class AttentionKind(NamedTuple):
    """Layers of one kind share a `PagedAttention` and its plan."""

    spec: LayerSpec
    num_qo_heads: int
    causal: bool
    in_window_pool: bool  # SGLang's SWA pool frees pages behind the window, and has its own ids.


def attention_kinds(runner: Any) -> dict[RadixAttention, AttentionKind]:
    """Raises UnsupportedFeature if the server or its model needs what we lack."""
    layers = _attention_layers(runner)
    sinks = _sinks_of(runner.model)
    _check_server(runner)
    _check_model(runner, layers, sinks)
    _check_pool(runner, layers)
    pools = runner.token_to_kv_pool.layer_router

    def kind(layer: RadixAttention) -> AttentionKind:
        earlier = layer.sliding_window_size  # It is -1 for none, and omits the query's own key.
        spec = LayerSpec(
            layer.tp_k_head_num,
            layer.head_dim,
            window=earlier + 1 if earlier >= 0 else None,
            soft_cap=layer.logit_cap or None,
            v_head_dim=layer.v_head_dim,
            sinks=layer in sinks,
            chunk=runner.attention_chunk_size if layer.use_irope else None,
            latent=runner.use_mla_backend,
        )
        in_window_pool = pools.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        causal = layer.attn_type == AttentionType.DECODER
        return AttentionKind(spec, layer.tp_q_head_num, causal, in_window_pool)

    return {layer: kind(layer) for layer in layers}


def _attention_layers(runner: Any) -> list[RadixAttention]:
    """The layers that will run. An MLA layer also has an `attn_mha`, which we never use."""
    # SGLang's wrapper for transformers models keeps its layers outside the tree of modules.
    modules = *runner.model.modules(), *getattr(runner.model, "attention_instances", {}).values()
    unused = {getattr(module, "attn_mha", None) for module in modules if runner.use_mla_backend}
    return [x for x in modules if isinstance(x, RadixAttention) and x not in unused]


def _sinks_of(model: torch.nn.Module) -> dict[RadixAttention, torch.nn.Parameter]:
    """Sinks reach a backend only with each call, so they are found beside their layer."""
    return {
        layer: weight
        for block in model.modules()
        for name, weight in block.named_parameters(recurse=False)
        for layer in block.children()
        if isinstance(layer, RadixAttention)
        if "sink" in name and weight.shape == (layer.tp_q_head_num,)
    }


def _refuse_if(is_asked_for: object, feature: str, advice: str = "") -> None:
    if is_asked_for:
        raise UnsupportedFeature(feature, advice)


def _check_server(runner: Any) -> None:
    algorithm, spec, execution = runner.spec_algorithm.name, get_spec(), get_exec()
    _refuse_if(algorithm not in _CHAIN_ALGORITHMS, f"--speculative-algorithm {algorithm}")
    breadth = "ngram-max-bfs-breadth" if algorithm == "NGRAM" else "eagle-topk"
    is_tree = algorithm != "NONE" and spec.speculative_eagle_topk != 1
    _refuse_if(is_tree, "trees of drafts", f"pass --speculative-{breadth} 1")
    is_long = (spec.speculative_num_draft_tokens or 0) > MAX_TOKENS_PER_ROW
    _refuse_if(is_long, f"--speculative-num-draft-tokens above {MAX_TOKENS_PER_ROW}")
    _refuse_if(spec.enable_multi_layer_eagle, "--enable-multi-layer-eagle")
    _refuse_if(execution.overlap.enable_two_batch_overlap, "--enable-two-batch-overlap")
    _refuse_if(execution.features.enable_mis, "--enable-mis")
    _refuse_if(execution.dllm.dllm_algorithm, "--dllm-algorithm")
    _refuse_if(get_memory().enable_hisparse, "--enable-hisparse")
    _refuse_if(get_parallel().enable_prefill_cp, "--enable-prefill-cp")
    _refuse_if(get_parallel().dcp_enabled, "--dcp-size")
    _refuse_if(get_schedule().prefill_only_disable_kv_cache, "--prefill-only-disable-kv-cache")
    if runner.spec_algorithm.supports_ragged_verify() and ragged_verify_compact_enabled():
        compat.STAGE_RAGGED_LAYOUT.checked()
    if execution.graph.cuda_graph_config.prefill.backend == "full":
        compat.require_static_prefill_inputs()


def _check_model(runner: Any, layers: list[RadixAttention], sinks: dict[Any, Any]) -> None:
    _refuse_if(getattr(runner.token_to_kv_pool, "use_dsa", False), "sparse attention")
    _refuse_if(not layers, "a model with no RadixAttention layer")
    named_sinks = {weight for name, weight in runner.model.named_parameters() if "sink" in name}
    _refuse_if(named_sinks - {*sinks.values()}, "sinks that are not one logit a head")
    _refuse_if(sinks and runner.use_mla_backend, "sinks in latent attention")
    two_way = hasattr(runner.model, "prepare_attn_masks") and runner.model_config.is_multimodal
    _refuse_if(two_way, "two-way attention among image tokens", "pass --language-model-only")
    # An encoder needs its whole input in one step, and a drafter's block always is one.
    drafts_blocks = runner.is_draft_worker and runner.spec_algorithm.is_dflash_family()
    served = AttentionType.DECODER, *[AttentionType.ENCODER_ONLY] * drafts_blocks
    for layer in layers:
        _refuse_if(layer.is_cross_attention, "cross-attention")
        _refuse_if(layer.attn_type not in served, "attention that is not causal, outside a drafter")
        _refuse_if(layer.window_anchor_at_start, "a window anchored at the start")
        _refuse_if(layer.xai_temperature_len > 0, "an attention temperature by position")
        _refuse_if(layer.pos_encoding_mode != "NONE", f"{layer.pos_encoding_mode} inside attention")
        _refuse_if(layer.logit_cap and layer.logit_capping_method != "tanh", "a non-tanh logit cap")


def _check_pool(runner: Any, layers: list[RadixAttention]) -> None:
    translated = "a KV pool that translates its ids"
    _refuse_if(runner.runner_ids.is_translating, translated, "leave out --enable-unified-memory")
    pools, advice = runner.token_to_kv_pool.layer_router, "pass --disable-hybrid-swa-memory"
    in_draft = runner.is_draft_worker and resolve_window_kv_pool(runner)
    _refuse_if(in_draft, "a draft model's pool for windows", advice)
    _refuse_if(len(pools.sub_pools()) > 2, "several pools for windows", advice)
    pool = pools.layer(layers[0].layer_id)
    is_plain = runner.kv_cache_dtype in (runner.dtype, torch.float8_e4m3fn)
    is_plain &= not getattr(pool.view, "is_quantized_kv_cache", False)
    is_plain &= getattr(pool.view, "k_scale_buffer", None) is None
    _refuse_if(not is_plain, "this --kv-cache-dtype", "pass auto or fp8_e4m3")
    _refuse_if(pool.kv()[0].ndim != 3, "a head-major KV pool", "unset SGLANG_USE_HND_KVCACHE")
