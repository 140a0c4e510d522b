"""`--load-format slotwise`: SGLang builds and post-processes the model, and we fill it."""

from functools import partial
from typing import Any, NoReturn

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader.loader import BaseModelLoader, DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import warn_if_untested
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.sglang import compat
from slotwise.serving.plugins.weights import Target, load_weights


class SlotwiseLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        BaseModelLoader.__init__(self, load_config)  # Its subclass would refuse our options.
        warn_if_untested("sglang")
        self._tier: Any = None

    def download_model(self, model_config: Any) -> None:
        """The weights are on the server, and SGLang has fetched the rest."""

    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        construct = partial(
            super().construct_model, model_config=model_config, device_config=device_config
        )
        options = Options.parse(self.load_config.model_loader_extra_config)
        if options.experts is None or model_config.is_draft_model:
            return construct()
        compat.require_paged_experts()
        from slotwise.serving.plugins.sglang.experts import RemoteTier

        self._tier = RemoteTier(options)
        return self._tier.construct(construct)

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        options = Options.parse(self.load_config.model_loader_extra_config)
        device, parallel = torch.device(device_config.device), get_parallel()
        target = Target(
            model_config.model_path,
            model_config.revision,
            ties_embeddings=getattr(model_config.hf_text_config, "tie_word_embeddings", False),
            is_draft=model_config.is_draft_model,
            tp_rank=parallel.tp_rank,
            tp_size=parallel.tp_size,
            has_every_layer=parallel.pp_size == parallel.moe_ep_size == 1,
        )
        load = partial(self.load_weights_only, model, target_device=device)
        with set_default_torch_dtype(model_config.dtype):
            load_weights(model, load, options, target, self._tier and self._tier.client)
            self.postprocess_weights(model, device)
        # SGLang goes on to read LoRA adapters from files with this very configuration.
        self.load_config.load_format = LoadFormat.AUTO
        self.load_config.model_loader_extra_config = {}
        return model.eval()

    def _get_weights_iterator(self, *_: Any, **__: Any) -> NoReturn:
        """SGLang's update of a live model comes here, without the server's address."""
        raise UnsupportedFeature("updating a live model", 'for files, give "load_format": "auto"')
