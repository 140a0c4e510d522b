"""`--attention-backend SLOTWISE`: vLLM's attention, on `PagedAttention`."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import get_flashinfer_kv_cache_layouts

from slotwise.kvcache import LayerSpec
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import warn_if_untested
from slotwise.serving.plugins.vllm import compat
from slotwise.serving.plugins.vllm.planning import AttentionPlanner, PlanInputs

FP8_NAMES = ("fp8", "fp8_e4m3")


class BackendMixin:
    """What both of our backends support."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_NAMES]

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


class BuilderMixin:
    """How both of our builders plan, and take part in CUDA graphs and speculative decoding."""

    requires_block_table_width = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        block_table_width: int,
        **options: Any,
    ) -> None:
        group = kv_cache_spec, layer_names, vllm_config, device
        super().__init__(*group, **options)  # type: ignore[call-arg]
        self._planner = AttentionPlanner(*group, block_table_width)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)  # type: ignore[misc]
        metadata.planner.prepare_capture(metadata.inputs)
        return metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        metadata.planner.forget_plans()


class SlotwiseBackend(BackendMixin, AttentionBackend):
    """vLLM refuses at start-up, by name, each feature that is not claimed here."""

    forward_includes_kv_cache_update = False
    supported_kv_cache_layouts = staticmethod(get_flashinfer_kv_cache_layouts)

    @staticmethod
    def get_name() -> str:
        return "SLOTWISE"

    @staticmethod
    def get_impl_cls() -> type["SlotwiseImpl"]:
        return SlotwiseImpl

    @staticmethod
    def get_builder_cls() -> type["SlotwiseMetadataBuilder"]:
        return SlotwiseMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *args: Any, **layer: Any) -> list[str]:
        advice = ["latent attention needs --attention-backend SLOTWISE_MLA"]
        return super().validate_configuration(*args, **layer) + advice * layer.get("use_mla", 0)


class SlotwiseMetadata(NamedTuple):
    planner: AttentionPlanner
    inputs: PlanInputs


class SlotwiseMetadataBuilder(BuilderMixin, AttentionMetadataBuilder):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        compat.drop_chunked_overrides(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self) is not SlotwiseMetadataBuilder and not compat.is_chunked(type(self)):
            raise UnsupportedFeature(f"layers that need {type(self).__name__}")
        super().__init__(*args, **kwargs)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """Mixed batches go in a full graph only if the user asks. vLLM also turns its default mode
        into FULL when it compiles without splitting, as with `fuse_attn_quant` or no splitting ops.
        """
        config = vllm_config.compilation_config
        is_unsplit = config.mode == CompilationMode.VLLM_COMPILE and not config.splitting_ops
        if config.cudagraph_mode == CUDAGraphMode.FULL and not is_unsplit:
            return AttentionCGSupport.ALWAYS
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SlotwiseMetadata:
        inputs = PlanInputs(self.vllm_config, common_attn_metadata, common_attn_metadata.num_reqs)
        return SlotwiseMetadata(self._planner, inputs)


class SlotwiseImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> None:
        warn_if_untested("vllm")
        if attn_type != "decoder":
            raise UnsupportedFeature(f"{attn_type} attention")
        for name, value in {"alibi_slopes": alibi_slopes, **extras}.items():
            if value is not None:
                raise UnsupportedFeature(f"attention that takes {name}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self.is_fp8 = kv_cache_dtype, kv_cache_dtype in FP8_NAMES
        self.sinks = sinks
        self._spec = LayerSpec(
            self.num_kv_heads, head_size, sliding_window, logits_soft_cap or None
        )

    def spec_of(self, layer: Any) -> LayerSpec:
        """vLLM keeps V's size and the chunk on the layer, and tells neither to our constructor."""
        chunk, has_sinks = compat.chunk_of(layer), self.sinks is not None
        return replace(self._spec, v_head_dim=layer.head_size_v, sinks=has_sinks, chunk=chunk)

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(key), len(slot_mapping))  # Either may be padded.
            new = key[:tokens], value[:tokens], slot_mapping[:tokens]
            pages, scales = self._pages(kv_cache), compat.kv_scales(layer)
            torch.ops.slotwise.append(*new, *pages, *scales, "auto")

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: SlotwiseMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # This is the profile run, which has no KV cache.
            return output.zero_()
        k_scale, v_scale = compat.kv_scales(layer)
        planner, inputs = attn_metadata
        q, out = query[: inputs.num_tokens], output[: inputs.num_tokens]
        attention, pages = planner.planned(inputs, self), self._pages(kv_cache)
        attention.run(q, pages, self.scale, out, k_scale=k_scale, v_scale=v_scale, sinks=self.sinks)
        return output

    def _pages(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM gives `[page, head, offset, K then V]` in any layout, and FP8 as bytes."""
        pool = kv_cache.view(torch.float8_e4m3fn) if self.is_fp8 else kv_cache
        pool = pool.transpose(1, 2)
        return pool[..., : self.head_size], pool[..., self.head_size :]
