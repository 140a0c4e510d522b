"""What both clients share: dialling their servers, checking that those agree, and checksums."""

import hashlib
import logging
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Generic, Self, TypeVar

import numpy as np

from slotwise.rdma.client.dialer import ClientHooks, ClientOptions, Dialer, ServerHello
from slotwise.rdma.client.dispatcher import Dispatcher
from slotwise.rdma.client.read_loop import ReadLoop
from slotwise.rdma.client.replica import Replica
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import LinkLost, Mismatch, NoVerbs, PeerError, Refused
from slotwise.rdma.status import list_names
from slotwise.rdma.store.shards import WHOLE, Shard
from slotwise.rdma.transport.channel import Deadline
from slotwise.rdma.transport.link import CrcRange, Read
from slotwise.rdma.transport.memory import Memory
from slotwise.rdma.transport.tls import check_tls
from slotwise.rdma.transport.verbs.devices import Devices, open_devices, parse_rails

ManifestT = TypeVar("ManifestT")
TRANSPORTS = ("auto", "verbs", "tcp")
log = logging.getLogger("slotwise.rdma")


class Client(ClientHooks, Generic[ManifestT]):
    """`transport` is "verbs", or "tcp" if any server is read that way.

    `fallback_reason` says why "auto" did not get verbs. `stamp` changes whenever files that carry
    no checksums do, and is None if the server cannot tell.
    """

    manifest: ManifestT

    def __init__(self, options: ClientOptions) -> None:
        from zlib_ng import zlib_ng  # a server's host imports this module, and has no zlib-ng

        addresses, transport, timeout, rails, tls, outage_timeout = options
        if transport not in TRANSPORTS:
            raise ValueError(f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r}")
        if not (isinstance(timeout, int | float | np.number) and 0 < timeout < math.inf):
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        if not (isinstance(outage_timeout, int | float | np.number) and outage_timeout >= 0):
            raise ValueError(f"outage_timeout is a number of seconds, not {outage_timeout!r}")
        check_tls(tls, server=False)
        self.address = options.address
        self._options = options
        self._zlib = zlib_ng
        self._hellos: dict[str, ServerHello] = {}  # of each admitted server
        self._hellos_lock = threading.Lock()
        self._devices = self._open_devices(transport, rails)
        with ExitStack() as on_failure:
            on_failure.callback(self._devices.close)
            replicas = [Replica(Dialer(address, self)) for address in addresses]
            _dial_all(replicas, timeout, on_failure)
            _check_coverage(replicas)
            reached = [replica.dialer for replica in replicas if replica.link]
            # One server's checksums also cover the replicas that offer none.
            hello = max((self._hellos[d.name] for d in reached), key=lambda h: bool(h.checksums))
            self.manifest, self.stamp = hello.manifest, _stamp(hello)
            self._set_checksums(hello.checksums)
            self.transport = "tcp" if any(d.transport == "tcp" for d in reached) else "verbs"
            self.fallback_reason = next(filter(None, (d.fallback_reason for d in reached)), None)
            self._close_idle_devices(reached, all_reached=len(reached) == len(replicas))
            dispatcher = Dispatcher(replicas, hello.num_experts, options)
            self._loop = ReadLoop(dispatcher, on_closed=self._devices.close)
            on_failure.pop_all()

    def close(self) -> None:
        """Fails unfinished reads and releases the connections. Buffers keep their bytes."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _set_checksums(self, checksums: bytes) -> None:
        """Takes the checksums that a server offered, which may be empty."""

    def _admit(self, name: str, hello: ServerHello) -> None:
        with self._hellos_lock:
            others = {other: known for other, known in self._hellos.items() if other != name}
            for index, (other, known) in enumerate(others.items()):
                # The other manifests have been compared with the first already.
                cause = None if index else self._manifest_difference(known.manifest, hello.manifest)
                if cause := cause or _offer_difference(known, hello):
                    raise Mismatch(f"{other} and {name} {cause}")
            self._hellos[name] = hello

    def _open_devices(self, transport: str, rails: Sequence[str]) -> Devices:
        specs = parse_rails(rails)
        try:
            return Devices() if transport == "tcp" else open_devices(specs)
        except NoVerbs as error:
            if transport == "verbs":
                raise PeerError(f"{self.address}: {error}") from None
            return Devices(why_empty=str(error))

    def _close_idle_devices(self, reached: list[Dialer], all_reached: bool) -> None:
        """Memory is pinned once a device. But a server or rail that is down may need any later."""
        verbs = [dialer for dialer in reached if dialer.transport == "verbs"]
        all_up = all(sum(map(bool, dialer.rails)) == dialer.possible_rails for dialer in verbs)
        if not verbs or (all_up and all_reached):
            for device in {*self._devices}.difference(*(dialer.rails for dialer in verbs)):
                self._devices.remove(device)
                device.close()

    def _register(self, buffer: object) -> Memory:
        with self._devices.lock:
            self._loop.check_running()
            return Memory(buffer, self._devices)

    def _read_once(self, buffer: object, reads: Callable[[Memory], Iterable[Read]]) -> None:
        """Fills a buffer that is registered for this transfer only."""
        memory = self._register(buffer)
        with closing(memory):
            transfer = Transfer(self._loop, list(reads(memory)), invalidate=None, prefetch=False)
            try:
                self._loop.submit([transfer])
                transfer.wait()
            finally:
                if transfer._running():  # after Ctrl-C, the reads in flight must end first
                    transfer._abandon()
                    with suppress(PeerError):
                        transfer.wait()

    def _is_intact(self, read: Read) -> bool:
        """Whether each range of a completed read has the right CRC-32."""
        memory, shift, ranges = read.memory.bytes, read.target - read.source, read.crc_ranges
        for start, end, checksum in self._merge_ranges(ranges) if len(ranges) > 1 else ranges:
            if self._zlib.crc32(memory[start + shift : end + shift]) != checksum:
                return False
        return True

    def _merge_ranges(self, ranges: Sequence[CrcRange]) -> list[CrcRange]:
        """Adjacent ranges are checked as one, since each `crc32` call must reacquire the GIL."""
        merged: list[CrcRange] = []
        for start, end, checksum in ranges:
            if merged and merged[-1][1] == start:
                first, _, before = merged[-1]
                merged[-1] = first, end, self._zlib.crc32_combine(before, checksum, end - start)
            else:
                merged.append((start, end, checksum))
        return merged


def _dial_all(replicas: list[Replica], timeout: float, on_failure: ExitStack) -> None:
    """Dials all servers at once, so that those that are down cost one timeout between them."""

    def dial(replica: Replica, deadline: Deadline) -> None:
        try:
            replica.link = replica.dialer.dial(deadline)
            on_failure.callback(replica.link.close)
        except LinkLost as error:
            replica.error = error
        except Mismatch:
            raise
        except PeerError as error:
            raise PeerError(f"{replica.name}: {error}") from None

    with ThreadPoolExecutor(len(replicas), "slotwise dial") as pool, ExitStack() as on_exit:
        calls = []
        for replica in replicas:
            on_exit.callback((deadline := Deadline(timeout)).expire)
            calls.append(pool.submit(dial, replica, deadline))
        for call in calls:
            call.result()


def _check_coverage(replicas: list[Replica]) -> None:
    """Raises unless some server of every shard has answered."""
    down = [f"{replica.name}: {replica.error}" for replica in replicas if not replica.link]
    held = {replica.name: replica.dialer.shard for replica in replicas if replica.dialer.shard}
    if not held:
        raise PeerError("; ".join(down))
    parts = min(shard.parts for shard in held.values())
    if missing := sorted({Shard(number, parts) for number in range(parts)} - {*held.values()}):
        named = list_names([f"shard {shard}" for shard in missing])
        found = [f"{name} holds shard {shard}" for name, shard in held.items()]
        if any(isinstance(replica.error, Refused) for replica in replicas):
            raise PeerError(f"no server gives {named} just now: {'; '.join(down + found)}")
        raise Mismatch(f"missing {named} of the store: {'; '.join(found + down)}")
    for reason in down:
        log.warning("%s; going on without that server until it answers", reason)


def _stamp(hello: ServerHello) -> str | None:
    if not (offer := hello.offer):
        return None
    return hashlib.sha256(f"{offer.stamp} {offer.digest} ".encode() + offer.checksums).hexdigest()


def _offer_difference(one: ServerHello, other: ServerHello) -> str | None:
    """How two servers with equal manifests show that they do not belong together, if they do."""
    if len({each.offer.digest for each in (one, other) if each.offer} - {""}) > 1:
        return "hold different weights: samples of their files differ"
    if one.checksums and other.checksums and one.checksums != other.checksums:
        return "hold different weights: the checksums of their files differ"
    if len({one.shard.parts, other.shard.parts} - {WHOLE.parts}) > 1:
        return f"cut the store in different ways: they hold shards {one.shard} and {other.shard}"
    return None
