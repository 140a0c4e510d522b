"""The vLLM plug-in. Every vLLM process runs `register`, so the rest is imported when chosen."""

import warnings

from slotwise.serving.plugins.vllm import compat


def register() -> None:
    """Raises nothing, since that would stop a vLLM whose user never chose us."""
    choices = {
        "--attention-backend SLOTWISE": _register_backends,
        "--load-format slotwise": _register_loader,
    }
    for choice, register_choice in choices.items():
        try:
            register_choice()
        except Exception as error:
            warnings.warn(f"this vLLM cannot offer {choice}: {error!r}", stacklevel=2)


def _register_backends() -> None:
    compat.backend_name("SLOTWISE", f"{__name__}.attention.SlotwiseBackend")
    compat.backend_name("SLOTWISE_MLA", f"{__name__}.mla.SlotwiseMLABackend")


def _register_loader() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from slotwise.serving.plugins.vllm.loader import SlotwiseModelLoader

    register_model_loader("slotwise")(SlotwiseModelLoader)
