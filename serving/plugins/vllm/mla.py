"""`--attention-backend SLOTWISE_MLA`: decode and verification of latent attention.

vLLM folds the queries and stores the latents. As with its own MLA backends, prompts run on
expanded heads in its prefill kernels, which is less arithmetic.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    max_decode_query_len,
)

from slotwise.kvcache import LayerSpec
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.versions import warn_if_untested
from slotwise.serving.plugins.vllm import attention
from slotwise.serving.plugins.vllm.group import FP8_NAMES, Group, scales_of
from slotwise.serving.plugins.vllm.step import Step


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = attention.Backend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = attention.Backend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return "SLOTWISE_MLA"

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


@dataclass
class Metadata(MLACommonMetadata):
    group: Group = field(init=False)
    step: Step = field(init=False)  # of the rows that decode or verify


class Builder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    requires_block_table_width = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        block_table_width: int,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)
        self._group = Group(kv_cache_spec, layer_names, vllm_config, device, block_table_width)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM plans its prefill kernels on the host, so no graph holds a mixed batch."""
        return AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.group = self._group
        metadata.step = Step(self.vllm_config, common_attn_metadata, metadata.num_decodes)
        return metadata

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Metadata:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        self._group.prepare_capture(metadata.step)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        metadata.group.forget_plans()


class Impl(MLACommonImpl):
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
        attn_metadata: Metadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        q, step = torch.cat(q, dim=-1) if isinstance(q, tuple) else q, attn_metadata.step
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        tokens, k_scale = step.num_tokens, scales_of(layer)[0]
        attn_metadata.group.planned(step, self).run(
            q[:tokens], kv_c_and_k_pe_cache, self.scale, out[:tokens], k_scale=k_scale
        )
        if tokens < len(out):
            out[tokens:].zero_()
        return out, None
