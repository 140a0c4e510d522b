"""transformers models on the paged KV cache: a drop-in backend and a batching engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.serving.attachment import attach, detach
    from slotwise.serving.attention import UnsupportedFeature
    from slotwise.serving.engine import Engine
    from slotwise.serving.loading import load_model
    from slotwise.serving.lora import load_adapter
    from slotwise.serving.request import Request

__all__ = [
    "Engine",
    "Request",
    "UnsupportedFeature",
    "attach",
    "detach",
    "load_adapter",
    "load_model",
]

# Imported on first use, so that the command line and the servers start without torch.
_HOMES = {
    "Engine": "engine",
    "Request": "request",
    "UnsupportedFeature": "attention",
    "attach": "attachment",
    "detach": "attachment",
    "load_adapter": "lora",
    "load_model": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
