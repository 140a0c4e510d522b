"""What an SGLang server asks of attention: each layer's spec, and what we refuse at start-up."""

from collections.abc import Iterator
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

# A check says whether a feature is asked for, names it, and says what to do instead.
Check = tuple[object, str, str]


class AttentionKind(NamedTuple):
    """Layers of one kind share a `PagedAttention` and its plan."""

    spec: LayerSpec
    num_qo_heads: int
    causal: bool
    in_window_pool: bool  # SGLang's SWA pool frees pages behind the window, and has its own ids.


def attention_kinds(runner: Any) -> dict[RadixAttention, AttentionKind]:
    """Raises UnsupportedFeature if the server or its model needs what we lack."""
    layers = _attention_layers(runner)
    _require_supported(runner, layers)
    sinks, pools = _sinks_of(runner.model), runner.token_to_kv_pool.layer_router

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


def _require_supported(runner: Any, layers: list[RadixAttention]) -> None:
    for checks in _of_server(runner), _of_model(runner, layers), _of_pool(runner, layers):
        for needed, feature, advice in checks:
            if needed:
                raise UnsupportedFeature(feature, advice)
    if runner.spec_algorithm.supports_ragged_verify() and ragged_verify_compact_enabled():
        compat.STAGE_RAGGED_LAYOUT.checked()
    if get_exec().graph.cuda_graph_config.prefill.backend == "full":
        compat.require_static_prefill_inputs()


def _of_server(runner: Any) -> Iterator[Check]:
    algorithm, spec, execution = runner.spec_algorithm.name, get_spec(), get_exec()
    yield algorithm not in _CHAIN_ALGORITHMS, f"--speculative-algorithm {algorithm}", ""
    breadth = "ngram-max-bfs-breadth" if algorithm == "NGRAM" else "eagle-topk"
    is_tree = algorithm != "NONE" and spec.speculative_eagle_topk != 1
    yield is_tree, "trees of drafts", f"pass --speculative-{breadth} 1"
    is_long = (spec.speculative_num_draft_tokens or 0) > MAX_TOKENS_PER_ROW
    yield is_long, f"--speculative-num-draft-tokens above {MAX_TOKENS_PER_ROW}", ""
    flags = {
        "--enable-multi-layer-eagle": spec.enable_multi_layer_eagle,
        "--enable-two-batch-overlap": execution.overlap.enable_two_batch_overlap,
        "--enable-mis": execution.features.enable_mis,
        "--dllm-algorithm": execution.dllm.dllm_algorithm,
        "--enable-hisparse": get_memory().enable_hisparse,
        "--enable-prefill-cp": get_parallel().enable_prefill_cp,
        "--dcp-size": get_parallel().dcp_enabled,
        "--prefill-only-disable-kv-cache": get_schedule().prefill_only_disable_kv_cache,
    }
    yield from ((given, flag, "") for flag, given in flags.items())


def _of_model(runner: Any, layers: list[RadixAttention]) -> Iterator[Check]:
    yield getattr(runner.token_to_kv_pool, "use_dsa", False), "sparse attention", ""
    yield not layers, "a model with no RadixAttention layer", ""
    sinks = {weight for name, weight in runner.model.named_parameters() if "sink" in name}
    plain = {*_sinks_of(runner.model).values()}
    yield sinks - plain, "sinks that are not one logit a head", ""
    yield sinks and runner.use_mla_backend, "sinks in latent attention", ""
    two_way = hasattr(runner.model, "prepare_attn_masks") and runner.model_config.is_multimodal
    yield two_way, "two-way attention among image tokens", "pass --language-model-only"
    # An encoder needs its whole input in one step, and a drafter's block always is one.
    drafts_blocks = runner.is_draft_worker and runner.spec_algorithm.is_dflash_family()
    served = AttentionType.DECODER, *[AttentionType.ENCODER_ONLY] * drafts_blocks
    for layer in layers:
        yield layer.is_cross_attention, "cross-attention", ""
        yield layer.attn_type not in served, "attention that is not causal, outside a drafter", ""
        yield layer.window_anchor_at_start, "a window anchored at the start", ""
        yield layer.xai_temperature_len > 0, "an attention temperature by position", ""
        yield layer.pos_encoding_mode != "NONE", f"{layer.pos_encoding_mode} inside attention", ""
        yield layer.logit_cap and layer.logit_capping_method != "tanh", "a cap that is not tanh", ""


def _of_pool(runner: Any, layers: list[RadixAttention]) -> Iterator[Check]:
    translated = "a KV pool that translates its ids"
    yield runner.runner_ids.is_translating, translated, "leave out --enable-unified-memory"
    in_draft = runner.is_draft_worker and resolve_window_kv_pool(runner)
    yield in_draft, "a draft model's pool for windows", "pass --disable-hybrid-swa-memory"
    sub_pools = runner.token_to_kv_pool.layer_router.sub_pools()
    yield len(sub_pools) > 2, "several pools for windows", "pass --disable-hybrid-swa-memory"
    pool = runner.token_to_kv_pool.layer_router.layer(layers[0].layer_id)
    is_plain = runner.kv_cache_dtype in (runner.dtype, torch.float8_e4m3fn)
    is_plain &= not getattr(pool.view, "is_quantized_kv_cache", False)
    is_plain &= getattr(pool.view, "k_scale_buffer", None) is None
    yield not is_plain, "this --kv-cache-dtype", "pass auto or fp8_e4m3"
    yield pool.kv()[0].ndim != 3, "a head-major KV pool", "unset SGLANG_USE_HND_KVCACHE"
