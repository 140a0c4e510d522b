"""Notes what slotwise is asked to do, in whichever of an engine's processes it happens.

Tokens alone prove nothing: an engine that fails to load a plug-in may carry on without it.
"""

import functools
import os
from pathlib import Path

FOLDER = "SLOTWISE_WITNESS"

_specs = {}


def note(event):
    Path(os.environ[FOLDER], f"{event}.{os.getpid()}").touch()


def note_each(events):
    for event, happened in events.items():
        if happened:
            note(event)


def _watch(owner, method, events):
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(*args, **kwargs):
        note_each(events(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def _of_plan(attention, page_table, lengths, tokens_per_row=1, **step):
    on_device = step.get("qo_indptr")
    starts = step.get("qo_indptr_cpu") if on_device is None else on_device
    if starts is None:
        return {"verify" if tokens_per_row > 1 else "decode": True, "padding": 0 in lengths}
    counts = starts.diff().tolist()
    is_mixed = tokens_per_row in counts and max(counts) > tokens_per_row
    is_ragged, is_uneven = on_device is not None, len({*counts} - {0}) > 1
    events = {"ragged": is_ragged, "uneven": is_ragged and is_uneven}
    return events | {"prefill": True, "mixed": is_mixed}


def _of_init(attention, spec, *_, causal=True, cascade=False, **__):
    _specs[attention] = spec, causal, cascade
    return {}


def _of_run(attention, *_, **__):
    spec, causal, cascade = _specs[attention]
    kinds = {"window": spec.window, "chunk": spec.chunk, "sinks": spec.sinks, "latent": spec.latent}
    return kinds | {
        "non-causal": not causal,
        "cascade": cascade,
        "full": not spec.reach,
        "soft cap": spec.soft_cap,
        f"head {spec.head_dim}": True,
    }


def _of_load(client, select=None, *, rows=None):
    return {"row slices": any(part.start for part in (rows or {}).values())}


@functools.cache
def watch():
    """An entry point."""
    if FOLDER in os.environ:
        from slotwise.kvcache import PagedAttention
        from slotwise.rdma import ExpertClient, WeightClient

        _watch(PagedAttention, "__init__", _of_init)
        _watch(PagedAttention, "plan", _of_plan)
        _watch(PagedAttention, "run", _of_run)
        _watch(WeightClient, "load", _of_load)
        _watch(ExpertClient, "read", lambda *_, **__: {"expert read": True})
