"""What was learnt by reading files whole, kept in the user's cache folder until they change."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_LEAST_BYTES = 4 << 20  # less is read again in a millisecond, and would only litter the cache
_CLOCK_TICK = 0.011  # Linux dates files by a clock that moves at least every 10 ms


def stamp_of(paths: Iterable[Path]) -> str:
    """A digest that changes whenever one of the files is written to or replaced."""
    stats = [(path.name, path.stat()) for path in sorted(paths)]
    # A second write within one tick would leave the times as they are, so that tick must pass.
    newest = max((stat.st_ctime for _, stat in stats), default=0)
    time.sleep(min(max(newest + _CLOCK_TICK - time.time(), 0), _CLOCK_TICK))
    # `cp -p` and `rsync` restore a modification time, and cannot restore a change time.
    versions = [(n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats]
    return hashlib.sha256(repr(versions).encode()).hexdigest()


def remembered(subject: str, stamp: str | None, size: int, read: Callable[[], bytes]) -> bytes:
    """The result of `read`, which goes through `size` bytes, unless it is known for this `stamp`.

    A subject has one entry, so the cache does not grow as its files are saved again.
    """
    if stamp is None or size < _LEAST_BYTES:
        return read()

    def seal(value: bytes) -> bytes:
        return hashlib.sha256(stamp.encode() + value).digest()

    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "slotwise", "checksums", hashlib.sha256(os.fsencode(subject)).hexdigest())
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == seal(entry[32:]):
            return entry[32:]
    value = read()
    with suppress(OSError):  # with a read-only home, the files are read again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(seal(value) + value)
    return value
