"""`--attention-backend SLOTWISE_MLA`: the decode and verification steps of MLA.

vLLM absorbs the up-projection into the queries, and stores the latents. As with its own MLA
backends, prompts run on expanded heads in its prefill kernels, which is less arithmetic.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from slotwise.kvcache import LayerSpec
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import warn_if_untested
from slotwise.serving.plugins.vllm import compat
from slotwise.serving.plugins.vllm.attention import FP8_NAMES, BackendMixin, BuilderMixin
from slotwise.serving.plugins.vllm.planning import AttentionPlanner, PlanInputs


class SlotwiseMLABackend(BackendMixin, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "SLOTWISE_MLA"

    @staticmethod
    def get_impl_cls() -> type["SlotwiseMLAImpl"]:
        return SlotwiseMLAImpl

    @staticmethod
    def get_builder_cls() -> type["SlotwiseMLAMetadataBuilder"]:
        return SlotwiseMLAMetadataBuilder


@dataclass
class SlotwiseMLAMetadata(MLACommonMetadata):
    planner: AttentionPlanner = field(init=False)
    inputs: PlanInputs = field(init=False)  # These cover only the decode requests.


class SlotwiseMLAMetadataBuilder(BuilderMixin, MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, metadata_cls=SlotwiseMLAMetadata)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM plans its prefill kernels on the host, so no graph holds a mixed batch."""
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SlotwiseMLAMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.planner = self._planner
        metadata.inputs = PlanInputs(self.vllm_config, common_attn_metadata, metadata.num_decodes)
        return metadata


class SlotwiseMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        warn_if_untested("vllm")
        for name in "alibi_slopes", "sliding_window", "logits_soft_cap", "sinks":
            if layer.get(name) is not None:
                raise UnsupportedFeature(f"latent attention that takes {name}")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self.is_fp8 = self.kv_cache_dtype in FP8_NAMES

    def spec_of(self, layer: Any) -> LayerSpec:
        return LayerSpec(1, self.head_size, v_head_dim=self.kv_lora_rank, latent=True)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: SlotwiseMLAMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        q, inputs = torch.cat(q, dim=-1) if isinstance(q, tuple) else q, attn_metadata.inputs
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        tokens, k_scale = inputs.num_tokens, compat.kv_scales(layer)[0]
        attn_metadata.planner.planned(inputs, self).run(
            q[:tokens], kv_c_and_k_pe_cache, self.scale, out[:tokens], k_scale=k_scale
        )
        if tokens < len(out):
            out[tokens:].zero_()
        return out, None
