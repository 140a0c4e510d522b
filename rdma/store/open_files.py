"""This process's limit on open files, which a store of many layers can exceed."""

import os
import resource

_SPARE_FILES = 8  # for the devices and a first few clients
_USUAL_CONNECTIONS = 512


def make_room_for_files(files: int, connections: int = _USUAL_CONNECTIONS) -> None:
    """Raise the limit to take `files` more at least, and if possible all that serving them needs.

    Verbs map each file, which opens it a second time.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/proc/self/fd"))
    wanted = in_use + 2 * files + connections + _SPARE_FILES
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    if hard < in_use + files + _SPARE_FILES:
        raise OSError(
            f"slotwise keeps {files} files open, and this process may open {hard}: "
            f"start it under `ulimit -n {wanted}` or more"
        )
