"""vLLM's MoE layers on our expert cache. vLLM still routes, and runs the shared experts."""

import logging
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from prometheus_client import Counter
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.utils import extract_layer_index

from slotwise.kernels.moe.activation import FUNCTIONS, Activation
from slotwise.rdma import ExpertClient
from slotwise.serving import UnsupportedFeature
from slotwise.serving.moe.cached_experts import (
    CachedExperts,
    ExpertShape,
    check_store_fits,
    count_slots,
    predict_next_experts,
)
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.vllm import compat
from slotwise.serving.plugins.weights import connect_experts

# vLLM's stat loggers see nothing of a worker. With PROMETHEUS_MULTIPROC_DIR set, each process keeps
# its counters in a file there, and vLLM's `/metrics` reads them all, even while a step is stalled.
_COUNTERS = [
    Counter(f"slotwise_expert_cache_{name}", meaning, ["model_name", "rank"])
    for name, meaning in {
        "hits": "Uses of an expert by a token, when it was resident or being prefetched.",
        "misses": "Uses of an expert by a token, when it had yet to be requested.",
        "reads": "Records that were requested, wrong guesses included.",
        "waits": "Times that a layer had nothing to compute until a record came.",
        "wait_seconds": "Time spent in those waits.",
    }.items()
]


class RemoteExperts:
    """A model's connection to its experts."""

    def __init__(self, options: Options, vllm_config: Any) -> None:
        _require_supported(vllm_config)
        self._size = "25%" if options.expert_cache is None else options.expert_cache
        self._model_name = vllm_config.model_config.served_model_name
        self._rank = vllm_config.parallel_config.rank
        # vLLM sets up only its own logger, and an outage belongs in the log that it writes.
        for handler in logging.getLogger("vllm").handlers:
            logging.getLogger("slotwise.rdma").addHandler(handler)
        self.client = connect_experts(options)

    def construct(self, construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        """Builds the model with no expert weights, and then the cache that its layers share."""
        methods: list[Method] = []

        def method_for(layer: RoutedExperts) -> Method:
            methods.append(Method(layer, self.client))
            return methods[-1]

        model = compat.with_expert_methods(construct, method_for)
        if not methods:
            raise UnsupportedFeature("remote experts in a model with no RoutedExperts layer")
        moe, device = methods[0].moe, next(model.parameters()).device
        slots = count_slots(self._size, self.client, moe.experts_per_token, device)
        cache = MeteredExperts(
            self.client, slots, device, moe.in_dtype, model_name=self._model_name, rank=self._rank
        )
        routers = _routers(model)
        for method in methods:
            method.cache = cache
        for method, following in pairwise(methods):
            if following in routers:
                method.next_router = following.store_layer, routers[following]
        return model


class Method(FusedMoEMethodBase):
    """Rank `r` of `n` reads and computes the experts `e` with `e % n == r`. vLLM sums the ranks."""

    cache: CachedExperts
    next_router: tuple[int, Any] | None = None  # This has the next MoE layer's index and router.

    def __init__(self, layer: RoutedExperts, client: ExpertClient) -> None:
        super().__init__(moe := layer.moe_config)
        if type(layer).forward_modular is not RoutedExperts.forward_modular:
            raise UnsupportedFeature(f"remote experts in a {type(layer).__name__}")
        if moe.qat_activation_key is not None:
            raise UnsupportedFeature("remote experts that were trained on quantised activations")
        sizes = moe.num_experts, moe.hidden_dim, moe.intermediate_size
        shape = ExpertShape(*sizes, moe.is_act_and_mul, moe.has_bias)
        mismatch = f"the expert store at {client.address} does not fit this model"
        number = extract_layer_index(layer.layer_name)
        self.store_layer = check_store_fits(client.manifest, number, shape, mismatch)
        self._activation = activation_of(moe)
        self._rank, self._ranks = moe.tp_rank + moe.ep_rank, moe.tp_size * moe.ep_size

    def create_weights(self, layer: RoutedExperts, **_: Any) -> None:
        """The weights stay on the servers."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """The store's scheme decides, and activations are not quantised."""

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        guess, top_k = None, self.moe.experts_per_token
        if self.next_router:
            index, router = self.next_router
            guess = predict_next_experts(x, index, router.weight, top_k, self._rank, self._ranks)
        if self._ranks > 1:
            topk_ids = topk_ids.where(topk_ids % self._ranks == self._rank, -1)
        if layer.apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:  # vLLM's own kernels refuse this too.
                raise UnsupportedFeature("router weights on the inputs of several experts")
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return self.cache.run(self.store_layer, x, topk_ids, topk_weights, self._activation, guess)


class MeteredExperts(CachedExperts):
    """Publishes its counts after each layer. They are on the host, so no device is waited for."""

    def __init__(self, *arguments: Any, model_name: str, rank: int) -> None:
        super().__init__(*arguments)
        self._counters = [counter.labels(model_name, rank) for counter in _COUNTERS]
        self._published = [0.0] * len(_COUNTERS)

    def run(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        output = super().run(*arguments, **keywords)
        uses, reads, misses = self.counters()
        for index, total in enumerate((uses - misses, misses, reads, *self._cache.waits())):
            # Cancelling a prefetch takes back its read, and a Prometheus counter may not fall.
            if total > self._published[index]:
                self._counters[index].inc(total - self._published[index])
                self._published[index] = total
        return output


def activation_of(moe: Any) -> Activation:
    """The activation that vLLM's `apply_moe_activation` would apply."""
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "swigluoai":
        return Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)
    if name == "swigluoai_uninterleave":
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return Activation("silu", alpha, limit, up_offset=moe.swiglu_beta or 0.0)
    if name == "swiglustep":
        return Activation("silu", limit=7.0 if limit is None else limit, limit_after=True)
    if name == "silu":
        return Activation("silu", limit=math.inf if limit is None else limit)
    if name.removesuffix("_no_mul") in FUNCTIONS:
        return Activation(name.removesuffix("_no_mul"))
    raise UnsupportedFeature(f"remote experts with the activation {name}")


def _routers(model: Any) -> dict[Method, Any]:
    """Each method's router, where that is one matrix of floats on the experts' own input."""
    found = {}
    for block in model.modules():
        for runner in filter(lambda child: isinstance(child, MoERunner), block.children()):
            shape = runner.moe_config.num_experts, runner.moe_config.hidden_dim
            for router in runner.gate, getattr(block, "gate", None), getattr(block, "router", None):
                weight = getattr(router, "weight", None)
                if weight is not None and weight.shape == shape and weight.itemsize > 1:
                    found[runner.routed_experts.quant_method] = router
    return found


def _require_supported(vllm_config: Any) -> None:
    if vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
        raise UnsupportedFeature("remote experts in CUDA graphs", "pass --enforce-eager")
    parallel = vllm_config.parallel_config
    flags = {
        "--enable-lora": vllm_config.lora_config,
        "--enable-sleep-mode": vllm_config.model_config.enable_sleep_mode,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-dbo": parallel.enable_dbo,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "sequence parallelism": parallel.use_sequence_parallel_moe,
    }
    for flag, given in flags.items():
        if given:
            raise UnsupportedFeature(f"remote experts with {flag}")
