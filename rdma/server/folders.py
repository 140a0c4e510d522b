"""Which folders a weight server serves, and under which names."""

import os
from collections import Counter
from pathlib import Path

from slotwise.rdma.pack.checkpoint import MODEL_FILES, Checkpoint
from slotwise.rdma.status import printable

_NAMES_IN_A_LINE = 20


def is_parent(folder: Path) -> bool:
    """Whether it is a folder of models, and none itself. An empty one is waiting for its first."""
    if not folder.is_dir() or any(any(folder.glob(name)) for name in MODEL_FILES):
        return False
    entries = [path for path in folder.iterdir() if _is_visible(path)]
    return not entries or any(map(os.path.isdir, entries))


def subfolders(parent: Path) -> list[Path]:
    """Unlike `glob`, this takes no unreadable parent for empty, and stops at no broken link."""
    try:
        return sorted(filter(os.path.isdir, filter(_is_visible, parent.iterdir())))
    except FileNotFoundError:
        return []


def assign_names(checkpoints: list[Checkpoint]) -> dict[str, Path]:
    """Hub name, folder name and full path; an upstream client asks by one of the last two."""
    usual = [dict.fromkeys((each.name, each.folder.name)) for each in checkpoints]
    tails = [_tails(checkpoint.folder) for checkpoint in checkpoints]
    claims = Counter(name for names in usual for name in names)
    sharers = Counter(tail for some in tails for tail in some)
    folders: dict[str, Path] = {}
    for place, checkpoint in enumerate(checkpoints):
        names = [name for name in usual[place] if claims[name] == 1]
        names = names or [
            tail for tail in tails[place] if sharers[tail] == 1 and tail not in claims
        ]
        folders |= dict.fromkeys([*names, str(checkpoint.folder)], checkpoint.folder)
    return folders


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_IN_A_LINE} more" if len(names) > _NAMES_IN_A_LINE else ""
    return printable(", ".join(names[:_NAMES_IN_A_LINE]) or "nothing") + more


def _tails(folder: Path) -> list[str]:
    """Of /a/b/c: b/c and a/b/c."""
    return ["/".join(folder.parts[-count:]) for count in range(2, len(folder.parts))]


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "lost+found"
