"""The SGLang plug-in. Every SGLang process runs `register`, so the rest is imported when chosen."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.sglang import compat
from slotwise.serving.plugins.sglang.compat import NAME


def register() -> None:
    """SGLang would log an exception from here and carry on, so nothing is refused yet."""
    from sglang.srt import server_args
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    server_args.add_attention_backend_choices([NAME])
    server_args.add_draft_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create_backend)
    server_args.add_load_format_choices([NAME])
    with suppress(UnsupportedFeature):
        compat.add_load_format(_get_loader)
    register_resolution_hook("handle_model_specific_adjustments")(_adjust_for_model)


def _get_loader() -> type:
    from slotwise.serving.plugins.sglang.loader import SlotwiseLoader

    return SlotwiseLoader


def _create_backend(runner: Any) -> Any:
    from slotwise.serving.plugins.sglang import attention

    drafts = attention.SlotwiseMultiStepDraftBackend, attention.SlotwiseDraftExtendBackend
    compat.patch_speculative_decoding(runner, *drafts)
    compat.admit_to_hybrid_gdn(runner)
    return attention.SlotwiseAttnBackend(runner)


def _adjust_for_model(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """This runs as the command line is resolved, where an exception does stop the server."""
    if server_args.load_format == NAME:
        compat.add_load_format(_get_loader)
    chosen = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    if ours := [flag for flag in chosen if getattr(server_args, flag) == NAME]:
        compat.adjust_past_allowlists(adjust, server_args, ours)
    else:
        adjust(server_args)
