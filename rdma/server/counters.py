"""What a server has done since it started, and how many more clients it has room for."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import msgspec

from slotwise.rdma.errors import Refused
from slotwise.rdma.status import Status, printable

log = logging.getLogger("slotwise.rdma")
ErrorKind = Literal["not_allowed", "full", "not_served", "refused_read", "dropped"]
# A probe or a status call takes a place for a moment, and no client is to be refused for that.
_SECONDS_FOR_A_PLACE = 0.25
_SECONDS_BETWEEN_REPEATS = 60


class Counters:
    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._started = self._forgot_at = time.monotonic()
        self._places = self._tcp_bytes = 0
        self._clients = {"tcp": 0, "verbs": 0}
        self._errors = dict.fromkeys(get_args(ErrorKind), 0)
        self._last_error: str | None = None
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        self._vacancy = threading.Condition(self._lock)

    @contextmanager
    def place(self) -> Iterator[None]:
        """One of `max_connections`. Raises `Refused` if all are taken."""
        with self._vacancy:
            if not self._vacancy.wait_for(self._has_room, _SECONDS_FOR_A_PLACE):
                raise Refused(f"the server is full, at --max-connections {self._max_connections}")
            self._places += 1
        try:
            yield
        finally:
            with self._vacancy:
                self._places -= 1
                self._vacancy.notify()

    @contextmanager
    def client(self, transport: str) -> Iterator[None]:
        with self._lock:
            self._clients[transport] += 1
        try:
            yield
        finally:
            with self._lock:
                self._clients[transport] -= 1

    def sent(self, count: int) -> None:
        with self._lock:
            self._tcp_bytes += count

    def error(self, kind: ErrorKind, message: str) -> None:
        """Each is counted. A refused client tries again and again, so repeats are not logged."""
        message, now = printable(message), time.monotonic()
        with self._lock:
            self._errors[kind] += 1
            self._last_error = message
            if now - self._forgot_at > _SECONDS_BETWEEN_REPEATS:
                self._logged, self._forgot_at = set(), now
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new:
            log.warning("%s", message)

    def added_to(self, status: Status) -> Status:
        with self._lock:
            return msgspec.structs.replace(
                status,
                uptime_seconds=round(time.monotonic() - self._started, 3),
                clients=dict(self._clients),
                max_connections=self._max_connections,
                full=not self._has_room(),
                tcp_bytes_served=self._tcp_bytes,
                errors=dict(self._errors),
                last_error=self._last_error,
            )

    def _has_room(self) -> bool:
        return self._places < self._max_connections
