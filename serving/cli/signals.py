"""What signals do to `slotwise generate`, and to the servers."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Self

import typer


class DeferredSignals:
    """Within it, a signal to end waits for an `interruptible` block, so no output is cut short.

    On leaving, the command exits with the status that a shell gives for that signal.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._is_interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._previous[number] = signal.signal(number, self._receive)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._received:
            raise typer.Exit(128 + self._received)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For an engine's step, which may take minutes while it builds kernels."""
        self._is_interruptible = True
        try:
            if self._received:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_interruptible = False

    def _receive(self, number: int, _: object) -> None:
        self._received = self._received or number
        if self._is_interruptible:
            self._is_interruptible = False  # `timeout` and a closing terminal signal twice
            raise KeyboardInterrupt


class ServerSignals:
    """Within it, SIGTERM ends the command with status 0, and SIGHUP waits for `hang_ups`."""

    def __init__(self) -> None:
        self._hang_ups: SimpleQueue[None] = SimpleQueue()  # whose `put` is safe in a handler

    def __enter__(self) -> Self:
        numbers = signal.SIGTERM, signal.SIGHUP
        self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def hang_ups(self) -> Iterator[None]:
        """Yields for each SIGHUP."""
        while True:
            with suppress(Empty):
                # A signal that another thread takes does not cut a wait short.
                yield self._hang_ups.get(timeout=1)

    def _receive(self, number: int, _: object) -> None:
        # Threads may read or download for minutes: at the start, in a rescan, or for the first
        # client after a save. They cannot be interrupted, and a server has nothing to save.
        if number == signal.SIGTERM:
            os._exit(0)
        self._hang_ups.put(None)
