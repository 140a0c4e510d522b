"""Every patch of vLLM, and every private name of its that we read.

Each is checked when its feature starts, so a change in vLLM refuses that feature alone.
"""

from collections.abc import Callable
from typing import Any

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import PrivateName

_CHUNKED_BACKEND = PrivateName(
    "chunked attention",
    "vllm.model_executor.layers.attention.chunked_local_attention"
    ":create_chunked_local_attention_backend",
    ("underlying_attn_backend", "attention_chunk_size"),
)
_CHUNKED_BUILDER = "ChunkedLocalAttentionBuilder"
_CHUNKED_OVERRIDES = {"build", "get_cudagraph_support", "update_block_table"}
_QUANT_METHOD = PrivateName(
    "remote experts",
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
    ("self", "prefix", "quant_config", "moe_config"),
)


def backend_name(name: str, path: str) -> Any:
    """A member of `AttentionBackendEnum`, which is added if this process lacks it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, path)
        # A spawned process unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (backend_name, (name, path))
    return AttentionBackendEnum[name]


def drop_chunked_overrides(builder: type) -> None:
    """For chunked local attention, vLLM subclasses a builder to split batches on the host, which
    rules out CUDA graphs. Our plan handles chunks, so we remove that subclass's overrides.
    """
    if is_chunked(builder):
        _CHUNKED_BACKEND.checked()
        overrides = {name for name in vars(builder) if not name.startswith(("__", "_abc"))}
        if overrides != _CHUNKED_OVERRIDES:
            mismatch = f"vLLM's {_CHUNKED_BUILDER} overrides {sorted(overrides)}"
            raise UnsupportedFeature(_CHUNKED_BACKEND.feature, mismatch)
        for name in overrides:
            delattr(builder, name)


def is_chunked(builder: type) -> bool:
    return builder.__name__ == _CHUNKED_BUILDER


def chunk_of(layer: Any) -> int | None:
    """vLLM tells a backend of the chunk only through the overrides that we drop."""
    if is_chunked(layer.get_attn_backend().get_builder_cls()):
        return _attribute(_CHUNKED_BACKEND.feature, layer, "attention_chunk_size")
    return None


def kv_scales(layer: Any) -> tuple[float, float]:
    """The host's copies of an FP8 layer's scales, which need no sync."""
    if not layer.impl.is_fp8:
        return 1.0, 1.0
    k, v = (_attribute("an FP8 KV cache", layer, x) for x in ("_k_scale_float", "_v_scale_float"))
    return k, v


def with_expert_methods(construct: Callable[[], Any], method_for: Callable[[Any], Any]) -> Any:
    """Builds a model in which each `RoutedExperts` layer has the method that is made for it.

    `register_oot` would miss the subclasses that some models have for their checkpoints.
    """
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    methods: dict[Any, Any] = {}

    def get_quant_method(layer: Any, *_: Any, **__: Any) -> Any:
        return methods.setdefault(layer, method_for(layer))

    with _QUANT_METHOD.replaced(get_quant_method):
        model = construct()
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and layer.quant_method is not methods.get(layer):
            mismatch = f"a {type(layer).__name__} chooses its own method"
            raise UnsupportedFeature(_QUANT_METHOD.feature, mismatch)
    return model


def _attribute(feature: str, layer: Any, name: str) -> Any:
    try:
        return getattr(layer, name)
    except AttributeError as error:
        raise UnsupportedFeature(feature, f"vLLM's {type(layer).__name__} has no {name}") from error
