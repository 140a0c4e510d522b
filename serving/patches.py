"""Patches two methods of transformers' `PreTrainedModel`, as soon as that is imported.

This module imports neither transformers nor torch, since the servers start without them.
"""

import sys
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_IMPLEMENTATION = "slotwise"
_TARGET = "transformers.modeling_utils"
_WHERE_FILES_ARE = ("cache_dir", "revision", "subfolder", "variant")


def patch_transformers() -> None:
    if _TARGET in sys.modules:
        _patch(import_module(_TARGET))
    else:
        sys.meta_path.insert(0, _PatchOnImport())


class _PatchOnImport:
    """An import hook that lets Python find the module, and patches it once it has run."""

    _is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _TARGET or self._is_searching:
            return None
        try:
            self._is_searching = True
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _patch(modeling_utils: Any) -> None:
    _accept_our_name(modeling_utils.PreTrainedModel)
    _note_where_files_are(modeling_utils.PreTrainedModel)


def _accept_our_name(base: Any) -> None:
    """Makes `attn_implementation="slotwise"` attach the model.

    An attention function alone cannot, as `generate` has made its cache before it calls one. So we
    step in where a model checks the name. It has no weights yet, and is inspected at first use.
    """
    stock = base.get_correct_attn_implementation

    @wraps(stock)
    def choose(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
        if requested_attention == _IMPLEMENTATION:
            from slotwise.serving.hf.attach import attach_uninspected

            requested_attention = None  # Passes that are not paged get transformers' default.
            if model.config._attn_implementation == _IMPLEMENTATION:
                model.config._attn_implementation = None  # So do its parts, such as a tower.
            attach_uninspected(model)
        return stock(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = choose


def _note_where_files_are(base: Any) -> None:
    """A model forgets these arguments, and an FP8 cache needs the scales from its files."""
    stock = base.from_pretrained.__func__

    @wraps(stock)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = stock(cls, *args, **kwargs)
        model: object = loaded[0] if isinstance(loaded, tuple) else loaded
        vars(model)["_slotwise_files"] = {k: kwargs[k] for k in _WHERE_FILES_ARE if kwargs.get(k)}
        return loaded

    base.from_pretrained = classmethod(from_pretrained)
