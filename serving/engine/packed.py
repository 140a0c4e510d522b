"""A model that runs on the tokens of many requests, packed into one row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from slotwise.kvcache import PagedKvCache, Step
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import check_attention_function, run_paged
from slotwise.serving.hf.compile import TOKEN_COUNTS, CompiledLayers, IdleStep
from slotwise.serving.hf.cpu_linear import CpuLinears
from slotwise.serving.hf.inspection import kv_shape
from slotwise.serving.hf.masks import Evidence
from slotwise.serving.hf.packing import Packing, find_packing
from slotwise.serving.hf.pass_cache import PassCache, empty_layers, offsets_of
from slotwise.serving.hf.recurrent import SlotStates
from slotwise.serving.hf.rope import dynamic_rope
from slotwise.serving.hf.step_attention import StepAttention
from slotwise.serving.hf.trial import cache_argument, takes

_NEEDS_NEW_ENGINE = "the pool was built before it, so make a new Engine"


class PackedModel:
    """All that is particular to a model, for an engine whose `cache` came from `new_pool`.

    eager_reason: why a decode step cannot be captured, if that is known before trying.
    """

    def __init__(self, model: PreTrainedModel, cache: PagedKvCache, packing: Packing) -> None:
        self.model = model
        self._shape = kv_shape(model)
        self._packing = packing
        self.eager_reason = _why_eager(model)
        self.skips_compiled_layers = False
        self._cache = cache
        self._linears = CpuLinears(model)
        self._selects_logits = takes(model, "logits_to_keep")
        self._cache_argument = cache_argument(model)
        self._cache_layers = empty_layers(model.config)
        self._states = SlotStates(self._packing.mixers, cache.max_slots)
        self._compiled: CompiledLayers | None = None

    def compile(self) -> None:
        """Compiles the layers now, for steps of every size."""
        self._compiled = CompiledLayers(self.model)
        for count in TOKEN_COUNTS:
            step: Any = IdleStep(count, self._shape.layers, self.model.device)
            self.logits(step.positions.long(), step)

    def refit(self, has_new_code: bool) -> None:
        """Follows a model that has changed, or refuses it. New code is the caller's own."""
        model, cache = self.model, self._cache
        if (model.dtype, model.device) != (cache.dtype, cache.device):
            raise UnsupportedFeature("a change of dtype or device", _NEEDS_NEW_ENGINE)
        shape = kv_shape(model)
        if shape is self._shape and not has_new_code:
            return
        packing = find_packing(model, has_new_code)
        mixers, known = ([each[:2] for each in one.mixers] for one in (packing, self._packing))
        if shape.layers != cache.layers[: len(shape.layers)] or mixers != known:
            raise UnsupportedFeature("a change in what the layers cache", _NEEDS_NEW_ENGINE)
        self._shape, self._packing, self._cache_layers = shape, packing, empty_layers(model.config)

    def check_length(self, length: int) -> None:
        self._shape.check_length(length)

    def logits(
        self,
        tokens: torch.Tensor,
        step: Step,
        wanted: torch.Tensor | None = None,
        counts: Sequence[int] | None = None,
        experts: str | None = None,
    ) -> torch.Tensor:
        """`[tokens, vocabulary]`, or only for the tokens that `wanted` indexes.

        counts:  each row's number of tokens; None in a decode step.
        experts: an experts implementation of transformers, for this pass alone.
        """
        check_attention_function(self.model)
        select = {"logits_to_keep": wanted} if wanted is not None and self._selects_logits else {}
        attention = StepAttention(step, self._shape, self._cache.dtype)
        inputs = {"input_ids": tokens[None], "position_ids": step.positions[None].long(), **select}
        if self._packing.needs_cache:
            forward = self._with_cache(inputs, attention, step, counts)
        else:
            # With no mask, transformers would read the positions back to look for packing.
            mask = torch.ones_like(tokens, dtype=torch.bool)[None]
            forward = partial(self.model, **inputs, attention_mask=mask, use_cache=False)
        forward = partial(self._linears.run, forward)
        if self._compiled and not self.skips_compiled_layers:
            forward = partial(self._compiled.run, forward)
        masks = Evidence.CODE if counts is None else Evidence.BLOCKS
        out = run_paged(self.model.config, attention, forward, masks=masks, experts=experts)
        logits = out.logits[0]
        return logits if select or wanted is None else logits[wanted]

    def _with_cache(
        self,
        inputs: dict[str, Any],
        attention: StepAttention,
        step: Step,
        counts: Sequence[int] | None,
    ) -> Callable[[], Any]:
        past = offsets_of(step.positions) if self._packing.counts_positions else 0
        cache = PassCache(attention, self._cache_layers, past)
        forward = partial(self.model, **inputs, **{self._cache_argument: cache}, use_cache=True)
        if not self._packing.mixers:
            return forward
        return partial(self._states.run, forward, cache, self._states.spans(step, counts))


def _why_eager(model: PreTrainedModel) -> str | None:
    return "dynamic RoPE reads positions back from the device" if dynamic_rope(model) else None
