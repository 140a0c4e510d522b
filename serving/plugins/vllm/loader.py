"""`--load-format slotwise`. Every vLLM process imports this, so it imports the rest late."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import warn_if_untested

if TYPE_CHECKING:
    from slotwise.serving.plugins.weights import Target


class SlotwiseModelLoader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        from slotwise.serving.plugins.options import Options

        super().__init__(load_config)
        warn_if_untested("vllm")
        self._options = Options.parse(load_config.model_loader_extra_config)
        self._experts: Any = None

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        construct = partial(super().create_model, vllm_config, model_config, prefix)
        if self._options.experts is None or model_config.runner_type == "draft":
            return construct()
        from slotwise.serving.plugins.vllm.experts import RemoteExperts

        remote = RemoteExperts(self._options, vllm_config)
        self._experts = remote.client
        return remote.construct(construct)

    def download_model(self, model_config: Any) -> None:
        """The weights are on the server, and vLLM has fetched the rest."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        from slotwise.serving.plugins.weights import load_weights

        parallel = get_current_vllm_config().parallel_config
        shares_experts = model_config.is_moe and (
            parallel.enable_expert_parallel or parallel.data_parallel_size > 1
        )
        target = _target(
            model_config,
            tp_rank=get_tensor_model_parallel_rank(),
            tp_size=parallel.tensor_parallel_size,
            has_every_layer=parallel.pipeline_parallel_size == 1 and not shares_experts,
        )
        load_weights(model, model.load_weights, self._options, target, self._experts)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """vLLM calls this to reload weights, as after level 2 of sleep mode."""
        from slotwise.serving.plugins.weights import connect, require_one_checkpoint

        require_one_checkpoint(model)
        if self._options.experts is not None:
            raise UnsupportedFeature("reloading a model with remote experts")
        with connect(self._options, _target(model_config)) as client:
            yield from client.stream(window=self._options.window)


def _target(model_config: Any, **share: Any) -> "Target":
    from slotwise.serving.plugins.weights import Target

    return Target(
        model_config.model,
        model_config.revision,
        ties_embeddings=getattr(model_config.hf_text_config, "tie_word_embeddings", False),
        is_draft=model_config.runner_type == "draft",
        **share,
    )
