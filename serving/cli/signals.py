"""What signals do to `slotwise generate`, and to the servers."""

import os
import signal
import threading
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

    def __enter__(self) -> Self:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._received:
            raise typer.Exit(128 + self._received)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Wraps the model's work, which may take minutes while kernels are built."""
        try:
            self._allow_interrupts()
            yield
        finally:
            self._is_interruptible = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Wraps output inside an `interruptible` block."""
        self._is_interruptible = False
        yield
        self._allow_interrupts()

    def _allow_interrupts(self) -> None:
        self._is_interruptible = True
        if self._received:
            self._receive(self._received, None)

    def _receive(self, number: int, _: object) -> None:
        self._received = self._received or number
        if self._is_interruptible:
            self._is_interruptible = False  # `timeout` and a closing terminal signal twice.
            raise KeyboardInterrupt


class ServerSignals:
    """Within it, SIGTERM ends the command with status 0, and SIGHUP waits for `hang_ups`.

    A handler runs only on the main thread, which stays asleep if another thread takes the signal.
    So a thread of our own reads each signal's number from the wake-up pipe.
    """

    def __init__(self) -> None:
        self._hang_ups: SimpleQueue[None] = SimpleQueue()

    def __enter__(self) -> Self:
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        threading.Thread(target=self._receive, args=[reader], daemon=True).start()
        self._previous_writer = signal.set_wakeup_fd(self._writer)
        numbers = signal.SIGTERM, signal.SIGHUP
        self._previous = {number: signal.signal(number, lambda *_: None) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._previous_writer)
        os.close(self._writer)

    def hang_ups(self) -> Iterator[None]:
        """Yields for each SIGHUP."""
        while True:
            with suppress(Empty):
                # Ctrl-C that another thread takes does not cut a wait short.
                yield self._hang_ups.get(timeout=1)

    def _receive(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                # Threads may read or download for minutes: at the start, in a rescan, or for the
                # first client after a save. Nothing interrupts them, and a server saves nothing.
                if ord(number) == signal.SIGTERM:
                    os._exit(0)
                if ord(number) == signal.SIGHUP:
                    self._hang_ups.put(None)
