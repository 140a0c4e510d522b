"""transformers models on the paged KV cache: a drop-in backend and a batching engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slotwise.serving.patches import patch_transformers

if TYPE_CHECKING:
    from slotwise.serving.engine.engine import Engine as Engine
    from slotwise.serving.engine.request import Request as Request
    from slotwise.serving.errors import UnsupportedFeature as UnsupportedFeature
    from slotwise.serving.hf.attach import attach as attach
    from slotwise.serving.hf.attach import detach as detach
    from slotwise.serving.moe.loader import load_model as load_model
    from slotwise.serving.moe.lora import load_adapter as load_adapter

# These are imported on first use, so that the command line and the servers start without torch.
_HOMES = {
    "Engine": "engine.engine",
    "Request": "engine.request",
    "UnsupportedFeature": "errors",
    "attach": "hf.attach",
    "detach": "hf.attach",
    "load_adapter": "moe.lora",
    "load_model": "moe.loader",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


patch_transformers()
