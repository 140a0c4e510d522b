"""What both clients do: reach their servers, and check that they make up one store or model."""

import hashlib
import logging
import math
import ssl
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Generic, Self, TypeVar

import numpy as np

from slotwise.rdma.client.dialer import Dialer, Greeting, Options, Tier
from slotwise.rdma.client.read_loop import ReadLoop
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, Mismatch, NoVerbs, PeerError, Refused
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Deadline, check_tls
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.memory import Memory
from slotwise.rdma.transport.verbs.devices import Device, open_devices
from slotwise.rdma.transport.verbs.rail_spec import parse_rails

Manifest = TypeVar("Manifest")
TRANSPORTS = ("auto", "verbs", "tcp")
log = logging.getLogger("slotwise.rdma")


class Client(Tier, Generic[Manifest]):
    """`transport` is "verbs", or "tcp" if any server is read that way.

    `fallback_reason` says why "auto" did not get verbs. `stamp` changes whenever files that carry
    no checksums do, and is None if the server cannot tell.
    """

    manifest: Manifest

    def __init__(
        self,
        addresses: Sequence[Address],
        transport: str,
        timeout: float,
        rails: Sequence[str],
        tls: ssl.SSLContext | None,
        outage_timeout: float = 0,
    ) -> None:
        from slotwise.rdma.client.crc import is_intact  # a server's host has no zlib-ng

        if transport not in TRANSPORTS:
            raise ValueError(f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r}")
        if not (isinstance(timeout, int | float | np.number) and 0 < timeout < math.inf):
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        if not (isinstance(outage_timeout, int | float | np.number) and outage_timeout >= 0):
            raise ValueError(f"outage_timeout is a number of seconds, not {outage_timeout!r}")
        check_tls(tls, server=False)
        self.address = ",".join(map(str, addresses))
        self._is_intact = is_intact
        self._devices: list[Device] = []
        self._devices_lock = threading.Lock()  # pyverbs crashes on a device that is closed
        self._admitted: dict[str, Greeting] = {}
        self._admitted_lock = threading.Lock()
        with ExitStack() as on_failure:
            on_failure.callback(self._close_devices)
            reason = self._open_devices(transport, rails)
            options = Options(transport == "auto", timeout, tls, self._devices, bool(rails), reason)
            dialers = [Dialer(address, self, options) for address in addresses]
            links = _dial_all(dialers, timeout, on_failure)
            _check_coverage(links)
            reached = [dialer for dialer in dialers if dialer.shard]
            # One server's checksums serve for the replicas that offer none.
            greetings = (self._admitted[dialer.name] for dialer in reached)
            greeting = max(greetings, key=lambda each: bool(each.checksums))
            self.manifest, self.stamp = greeting.manifest, _stamp(greeting)
            self._take_checksums(greeting.checksums)
            self.transport = "tcp" if any(d.transport == "tcp" for d in reached) else "verbs"
            self.fallback_reason = next(filter(None, (d.fallback_reason for d in reached)), None)
            self._close_idle_devices(dialers)
            self._loop = ReadLoop(
                links,
                self._num_experts(),
                self._close_devices,
                timeout,
                outage_timeout,
                self.address,
            )
            on_failure.pop_all()

    def close(self) -> None:
        """Fail unfinished reads and release the connections. Buffers keep their bytes."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _take_checksums(self, checksums: bytes) -> None:
        """Those that a server offered, which may be none."""

    def _num_experts(self) -> int:
        """Into how many parts shards may cut each region."""
        return 1

    def _admit(self, name: str, greeting: Greeting) -> None:
        with self._admitted_lock:
            others = {other: known for other, known in self._admitted.items() if other != name}
            for place, (other, known) in enumerate(others.items()):
                # The rest have been found equal to the first.
                cause = None if place else self._difference(known.manifest, greeting.manifest)
                if cause := cause or _misfit(known, greeting):
                    raise Mismatch(f"{other} and {name} {cause}")
            self._admitted[name] = greeting

    def _open_devices(self, transport: str, rails: Sequence[str]) -> str | None:
        """Returns why "auto" has none."""
        specs = parse_rails(rails)
        try:
            self._devices += [] if transport == "tcp" else open_devices(specs)
        except NoVerbs as fault:
            if transport == "verbs":
                raise PeerError(f"{self.address}: {fault}") from None
            return str(fault)
        return None

    def _close_idle_devices(self, dialers: list[Dialer]) -> None:
        """Memory is pinned once for each device. What is down now may need any of them later."""
        verbs = [dialer for dialer in dialers if dialer.shard and dialer.transport == "verbs"]
        all_up = all(sum(map(bool, dialer.rails)) == dialer.possible_rails for dialer in verbs)
        if not verbs or (all_up and all(dialer.shard for dialer in dialers)):
            for device in {*self._devices}.difference(*(dialer.rails for dialer in verbs)):
                self._devices.remove(device)
                device.close()

    def _register(self, buffer: object) -> Memory:
        with self._devices_lock:
            self._loop.check_running()
            return Memory(buffer, self._devices)

    def _read_once(self, buffer: object, reads: Callable[[Memory], Iterable[Read]]) -> None:
        """Fill a buffer that is registered for this transfer only."""
        memory = self._register(buffer)
        with closing(memory):
            transfer = Transfer(self._loop, list(reads(memory)), spoil=None, prefetch=False)
            try:
                self._loop.submit([transfer])
                transfer.wait()
            finally:
                if transfer._running():  # after Ctrl-C, what is in flight must land first
                    transfer._abandon()
                    with suppress(PeerError):
                        transfer.wait()

    def _close_devices(self) -> None:
        with self._devices_lock:
            while self._devices:
                self._devices.pop().close()


def _dial_all(
    dialers: list[Dialer], timeout: float, on_failure: ExitStack
) -> dict[Dialer, Link | LinkLost]:
    """All at once, so that servers that are down cost one timeout between them."""

    def dial(dialer: Dialer, deadline: Deadline) -> Link | LinkLost:
        try:
            link = dialer.dial(deadline)
        except LinkLost as fault:
            return fault
        except Mismatch:
            raise
        except PeerError as fault:
            raise PeerError(f"{dialer.name}: {fault}") from None
        on_failure.callback(link.close)
        return link

    calls: dict[Dialer, Future[Link | LinkLost]] = {}
    with ThreadPoolExecutor(len(dialers), "slotwise dial") as pool, ExitStack() as on_exit:
        for dialer in dialers:
            on_exit.callback((deadline := Deadline(timeout)).expire)
            calls[dialer] = pool.submit(dial, dialer, deadline)
        return {dialer: call.result() for dialer, call in calls.items()}


def _check_coverage(links: dict[Dialer, Link | LinkLost]) -> None:
    down = [f"{dialer.name}: {link}" for dialer, link in links.items() if not dialer.shard]
    held = {dialer.name: dialer.shard for dialer in links if dialer.shard}
    if not held:
        raise PeerError("; ".join(down))
    parts = min(shard.parts for shard in held.values())
    if missing := sorted({Shard(number, parts) for number in range(parts)} - {*held.values()}):
        named = ", ".join(f"shard {shard}" for shard in missing[:8])
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        found = [f"{name} holds shard {shard}" for name, shard in held.items()]
        if any(isinstance(link, Refused) for link in links.values()):
            raise PeerError(f"no server gives {named}{more} just now: {'; '.join(down + found)}")
        raise Mismatch(f"missing {named}{more} of the store: {'; '.join(found + down)}")
    for fault in down:
        log.warning("%s; going on without that server until it answers", fault)


def _stamp(greeting: Greeting) -> str | None:
    if not (offer := greeting.offer):
        return None
    return hashlib.sha256(f"{offer.stamp} {offer.digest} ".encode() + offer.checksums).hexdigest()


def _misfit(one: Greeting, other: Greeting) -> str | None:
    if len({each.offer.digest for each in (one, other) if each.offer} - {""}) > 1:
        return "hold different weights: samples of their files differ"
    if one.checksums and other.checksums and one.checksums != other.checksums:
        return "hold different weights: the checksums of their files differ"
    if len({one.shard.parts, other.shard.parts} - {WHOLE.parts}) > 1:
        return f"cut the store in different ways: they hold shards {one.shard} and {other.shard}"
    return None
