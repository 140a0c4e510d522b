"""The SGLang plug-in. Every SGLang process runs `register`, so the rest is imported when chosen."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

NAME = "slotwise"


def register() -> None:
    """SGLang would log an exception from here and carry on, so nothing is refused yet."""
    from sglang.srt import server_args
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from slotwise.serving import UnsupportedFeature
    from slotwise.serving.plugins.sglang import compat

    server_args.add_attention_backend_choices([NAME])
    server_args.add_draft_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create_backend)
    server_args.add_load_format_choices([NAME])
    with suppress(UnsupportedFeature):
        compat.VERIFY_FORMAT.wrap(_choose_loader)
    register_resolution_hook("handle_model_specific_adjustments")(_adjust_for_model)


def _choose_loader(verify: Callable[[Any], None], load_config: Any) -> None:
    """SGLang's formats are a closed enum, but a loader's class may stand in for one."""
    from slotwise.serving.plugins.sglang import compat

    if load_config.load_format == NAME:
        compat.UPDATE_WEIGHTS.checked()  # which our loader overrides
        from slotwise.serving.plugins.sglang.loader import Loader

        load_config.load_format = Loader
    verify(load_config)


def _create_backend(runner: Any) -> Any:
    from slotwise.serving.plugins.sglang import attention, compat, speculation

    speculation.hook_drafts(runner)
    compat.admit_to_hybrid_gdn(runner)
    return attention.Backend(runner)


def _adjust_for_model(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """This runs as the command line is resolved, where an exception does stop the server."""
    from slotwise.serving.plugins.sglang import compat

    if server_args.load_format == NAME:
        compat.VERIFY_FORMAT.wrap(_choose_loader)
    chosen = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    if ours := [flag for flag in chosen if getattr(server_args, flag) == NAME]:
        compat.adjust_past_allowlists(adjust, server_args, ours)
    else:
        adjust(server_args)
