"""`attach` and `detach`: `generate()` on the paged cache, with no other change to a program."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from slotwise.kvcache.checks import whole_number
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import check_attention_function, is_recurrent, lock_of
from slotwise.serving.hf.cpu_linear import find_cpu_linears
from slotwise.serving.hf.inspection import cache_argument, inspect_model, unwrap
from slotwise.serving.hf.modules import DropoutWarning
from slotwise.serving.hf.paged_cache import Capacity, PagedCache, PoolManager

# This lists the caches made within the outermost `generate`, a draft model's included.
_made: ContextVar[list[weakref.ref[PagedCache]]] = ContextVar("caches made")


def attach(
    model: torch.nn.Module,
    num_pages: int | None = None,
    memory: int | str | None = None,
    page_size: int = 16,
    kernels: str = "auto",
    *,
    keep_every_page: bool = True,
) -> None:
    """Makes `model.generate()`, and so `pipeline()`, keep keys and values in a paged cache.

    `num_pages` or `memory` (bytes, "2GiB", or "25%" of what is free) fixes the pool's size. With
    neither, each call gets a pool for its rows and maximum length. With `keep_every_page=False`,
    pages behind a window or chunk go back to the pool, and a cache cannot be cropped into them.

    Attaching again replaces the settings. Raises UnsupportedFeature, and changes nothing, if the
    model needs what we lack. Threads may share the model, and take turns at forward passes.
    """
    model = unwrap(model)
    inspect_model(model)
    page_size = whole_number("page_size", page_size, 1)
    pools = PoolManager(model, num_pages, memory, page_size, kernels, keep_every_page)
    # A first pool reports bad settings here, and not in some later call.
    pools.get(Capacity(rows=1, length=1))
    detach(model)
    _Attachment(model, pools).dropout_warning.check(model)


def attach_uninspected(model: PreTrainedModel) -> None:
    """Serves `attn_implementation="slotwise"`, which a model checks before it has weights."""
    if model.can_generate() and not is_attached(model):
        _Attachment(model, PoolManager(model))


def is_attached(model: PreTrainedModel) -> bool:
    return "_slotwise" in vars(model)


def detach(model: torch.nn.Module) -> None:
    """Undoes `attach` and frees the pool. Does nothing to a model that is not attached."""
    attributes = vars(unwrap(model))
    if attachment := attributes.get("_slotwise"):
        for name, shadowed in attachment.shadowed.items():
            attributes.pop(name, None)
            if shadowed is not None:
                attributes[name] = shadowed


class _Attachment:
    """Overrides four methods of one model object, to make our cache, serve it and free it."""

    def __init__(self, model: PreTrainedModel, pools: PoolManager) -> None:
        self.pools = pools
        self.dropout_warning = DropoutWarning()
        self._model = model
        self._linears = find_cpu_linears(model)
        self._cache_argument = cache_argument(model)
        self._parameters = list(inspect.signature(model.forward).parameters)
        self._has_warned_of_leaving = False
        # `detach` goes in this order, so that the model works wherever it is interrupted.
        overrides: dict[str, Any] = {
            "_prepare_cache_for_generation": self._prepare_cache,
            "_update_model_kwargs_for_generation": self._after_step,
            "generate": self._generate,
            "forward": self._forward,
        }
        for name, method in overrides.items():
            stock = getattr(model, name)
            # generate() reads the signature of forward, which update_wrapper keeps.
            overrides[name] = update_wrapper(partial(method, stock), stock, updated=())
        overrides["_slotwise"] = self
        # accelerate and PEFT override methods in the same way, and `detach` brings theirs back.
        self.shadowed = {name: vars(model).get(name) for name in overrides}
        vars(model).update(overrides)

    def _generate(self, stock: Callable, /, *args: Any, **kwargs: Any) -> Any:
        inspect_model(self._model)  # The model may have changed, or been attached by name.
        self.dropout_warning.check(self._model)
        self._linears = find_cpu_linears(self._model)
        context, made = copy_context(), _made.get([])
        context.run(_made.set, made)
        earlier = len(made)
        try:
            return context.run(stock, *args, **kwargs)
        except BaseException:
            for reference in made[earlier:]:
                if (cache := reference()) is not None:
                    cache.release()
            raise

    def _prepare_cache(
        self,
        stock: Callable,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: object,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        given = model_kwargs.get(self._cache_argument)
        stock(generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)
        made = model_kwargs.get(self._cache_argument) if given is None else None
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        # Drafts may overshoot the maximum length by one token.
        rows, length = batch_size * copies, max_cache_length + 1
        mask = model_kwargs.get("attention_mask")
        prompt = mask.shape[-1] if isinstance(mask, torch.Tensor) else 1
        chunk = min(prompt, generation_config.prefill_chunk_size or prompt)
        capacity = Capacity(rows, length, chunk)
        if isinstance(given, PagedCache):
            given.reserve(capacity)
        elif type(made) is DynamicCache and not made.offloading:
            expires = any(made.is_sliding) and not self.pools.keep_every_page
            if generation_config.is_assistant and (expires or any(map(is_recurrent, made.layers))):
                return  # Rejected drafts are cropped many steps back, which we would not keep.
            model_kwargs[self._cache_argument] = cache = PagedCache(self.pools, rows)
            _made.get([]).append(weakref.ref(cache))  # It is listed before it holds any page.
            cache.open(capacity)

    def _after_step(
        self, stock: Callable, outputs: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        was_paged = isinstance(model_kwargs.get(self._cache_argument), PagedCache)
        model_kwargs = stock(outputs, model_kwargs, *args, **kwargs)
        is_paged = isinstance(model_kwargs.get(self._cache_argument), PagedCache)
        if was_paged and not is_paged and not self._has_warned_of_leaving:
            self._has_warned_of_leaving = True
            warnings.warn(
                "the model left the paged cache for one of its own, as LongRoPE does at its "
                "switch: the rest of such a call runs as in stock transformers",
                stacklevel=2,
            )
        return model_kwargs

    def _forward(self, stock: Callable, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        cache = named.get("cache", named.get("past_key_values"))
        with lock_of(self._model.config):
            if not isinstance(cache, PagedCache) or cache.model is not self._model:
                return stock(*args, **kwargs)
            check_attention_function(self._model)
            if named.get("output_attentions"):
                raise UnsupportedFeature("output_attentions", "detach the model to see them")
            inputs = named.get("input_ids")
            rows, tokens = (named["inputs_embeds"] if inputs is None else inputs).shape[:2]
            forward = partial(stock, *args, **kwargs)
            return cache.run(forward, rows, tokens, named.get("attention_mask"), self._linears)
