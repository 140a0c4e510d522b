"""Downloads the files of a hub model or adapter that a `Checkpoint` reads, and no others."""

import glob
from pathlib import Path

from slotwise.rdma.pack.checkpoint import (
    MODELOPT_CONFIG,
    UNINDEXED_SHARDS,
    entry_names,
    read_weight_map,
)

CONFIGS = ("config.json", "adapter_config.json", MODELOPT_CONFIG)


def model_folder(name: str, revision: str | None = None) -> Path:
    """A path as it is, or a hub name's snapshot, downloaded."""
    path = Path(name).expanduser()
    if path.exists() or name.startswith(("/", ".", "~")):
        if revision:
            raise ValueError(f"--revision is for a hub name, and {name} is a path")
        return path
    try:
        return download(name, revision)
    except (OSError, ValueError) as fault:
        reason = str(fault).strip().partition("\n")[0]
        raise ValueError(f"{name!r} is no folder, and the hub did not give it: {reason}") from None


def download(name: str, revision: str | None) -> Path:
    """A repository may hold its weights in several layouts, so each is tried in turn."""
    folder = _fetch(name, revision)
    commit = folder.name  # A branch could move between two calls.
    for entry in entry_names(folder):
        _fetch(name, commit, glob.escape(entry))
        if (folder / entry).is_file():
            if entry.endswith(".json"):
                shards = set(read_weight_map(folder / entry).values())
                _fetch(name, commit, *map(glob.escape, shards))
            return folder
    return _fetch(name, commit, *UNINDEXED_SHARDS)


def _fetch(name: str, revision: str | None, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download  # A server of folders does without it.

    return Path(snapshot_download(name, revision=revision, allow_patterns=[*CONFIGS, *patterns]))
