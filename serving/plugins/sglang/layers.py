"""An SGLang model's attention layers, and the kind of plan that each needs."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from slotwise.kvcache import LayerSpec


class Kind(NamedTuple):
    spec: LayerSpec
    num_qo_heads: int
    causal: bool
    in_window_pool: bool  # where pages behind the window are freed, and have ids of their own


def attention_layers(runner: Any) -> list[RadixAttention]:
    """Those that will run. A latent layer also has a twin with expanded heads, which will not."""
    # SGLang's wrapper for transformers models keeps its layers outside the tree of modules.
    modules = *runner.model.modules(), *getattr(runner.model, "attention_instances", {}).values()
    twins = {getattr(module, "attn_mha", None) for module in modules if runner.use_mla_backend}
    return [x for x in modules if isinstance(x, RadixAttention) and x not in twins]


def sinks_of(model: torch.nn.Module) -> dict[RadixAttention, torch.nn.Parameter]:
    """Sinks reach a backend only with each call, so they are found beside their layer."""
    return {
        layer: weight
        for block in model.modules()
        for name, weight in block.named_parameters(recurse=False)
        for layer in block.children()
        if isinstance(layer, RadixAttention)
        if "sink" in name and weight.shape == (layer.tp_q_head_num,)
    }


def kinds_of(runner: Any, layers: list[RadixAttention]) -> dict[RadixAttention, Kind]:
    sinks, pools = sinks_of(runner.model), runner.token_to_kv_pool.layer_router

    def kind(layer: RadixAttention) -> Kind:
        earlier = layer.sliding_window_size  # -1 for none; it leaves out the query's own key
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
        return Kind(spec, layer.tp_q_head_num, causal, in_window_pool)

    return {layer: kind(layer) for layer in layers}
