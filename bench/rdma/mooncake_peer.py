"""Mooncake's TCP transport beside ours. Run as a module, it prints the figures.

Mooncake listens on every interface and asks for no credentials, so it is started only in a network
namespace that has nothing but loopback. `ISOLATED` makes one.
"""

import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import socket
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bench.compare import OURS, compare
from bench.rdma import rates
from bench.rdma.far_end import EXPERTS, far_end
from bench.rehearsal import sized
from slotwise.rdma import ExpertClient
from slotwise.rdma.transport.channel import LOOPBACK_UNSENT_BYTES
from slotwise.rdma.transport.memory import own_pages

PACKAGE = "mooncake-transfer-engine-non-cuda"
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]
LONE_KIB, STREAMED_KIB = 64, sized((1 << 10, 3 << 10, 9 << 10), (256,))
SYSCTLS = Path("/proc/sys/net/ipv4")
FINALISTS = 3


def require_isolation():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise RuntimeError(
            f"Mooncake would listen on {', '.join(others)}: it runs only in a network namespace "
            "that has nothing but loopback"
        )


@dataclasses.dataclass(frozen=True)
class Setting:
    """Of `lanes` pooled connections, or with 0 its defaults. `lowat` is as on our own sockets."""

    lanes: int = 0
    slice_kib: int = 64
    lowat: bool = False

    def environment(self):
        pooled = {
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_LANES_PER_PEER": str(self.lanes),
            "MC_TCP_SLICE_SIZE": str(self.slice_kib << 10),
        }
        return {"MC_FORCE_TCP": "1", "MC_LOG_LEVEL": "ERROR"} | (pooled if self.lanes else {})

    def tune_namespace(self):
        """Mooncake cannot set these on its sockets, so they become the namespace's defaults."""
        require_isolation()
        unsent = LOOPBACK_UNSENT_BYTES if self.lowat else 2**32 - 1
        (SYSCTLS / "tcp_congestion_control").write_text("reno")
        (SYSCTLS / "tcp_notsent_lowat").write_text(str(unsent))

    def __str__(self):
        pooled = f"{self.lanes} lane(s), slices of {self.slice_kib} KiB"
        return (pooled if self.lanes else "no pool") + (", `tcp_notsent_lowat`" * self.lowat)


GRID = itertools.product((1, 2, 4, 8), (64, 1 << 10, 16 << 10), (False, True))
SETTINGS = sized([Setting(), *itertools.starmap(Setting, GRID)], [Setting(), Setting(2, 64, True)])


@functools.cache
def engine():
    """This process's one engine, which reads its setting from the environment."""
    require_isolation()
    from mooncake.engine import TransferEngine

    started = TransferEngine()
    succeed(started.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
    return started


def succeed(status):
    if status:
        raise RuntimeError(f"Mooncake failed with status {status}")


@functools.cache
def registered(kib):
    """Memory like ours for 16 records, and where each of them lies."""
    stride = kib << 10
    array = np.frombuffer(own_pages(EXPERTS * stride), np.uint8)
    succeed(engine().register_memory(array.ctypes.data, array.size))
    slots = [array.ctypes.data + slot * stride for slot in range(EXPERTS)]
    return SimpleNamespace(buffer=array.data, stride=stride, slots=slots)


def serve(kib, path):
    registered(kib).buffer[:] = Path(path).read_bytes()
    return f"127.0.0.1:{engine().get_rpc_port()}", registered(kib).slots


def read(kib, rounds, calls, server, sources):
    return rates.filling(registered(kib), rounds, partial(calls, engine(), server, sources))


def single_reads(reader, server, sources, region, rounds):
    for target, source in [*zip(region.slots, sources, strict=True)] * rounds:
        if status := reader.transfer_sync_read(server, target, source, region.stride):
            succeed(status)


def whole_batches(reader, server, sources, region, rounds):
    lengths = [region.stride] * EXPERTS
    for _ in range(rounds):
        succeed(reader.batch_transfer_sync_read(server, region.slots, sources, lengths))


def overlapped_batches(reader, server, sources, region, rounds):
    """As `rates.with_client` reads."""
    half, pending = EXPERTS // 2, []
    for part in [slice(half), slice(half, None)] * rounds:
        if len(pending) == 2:
            succeed(reader.get_batch_transfer_status([pending.pop(0)]))
        spans = region.slots[part], sources[part], [region.stride] * half
        pending.append(reader.batch_transfer_async_read(server, *spans))
    succeed(reader.get_batch_transfer_status(pending))


def set_environment(variables):
    for name in [name for name in os.environ if name.startswith("MC_")]:
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def mooncake_side(setting, kib, path):
    """Starts a server and a reader, each in a process of its own, and gives a call that reads."""
    setting.tune_namespace()
    context = multiprocessing.get_context("forkserver")
    process = partial(ProcessPoolExecutor, 1, context, set_environment, [setting.environment()])
    with process() as server, process() as reader:
        served = server.submit(serve, kib, path).result()

        def side(rounds, calls):
            setting.tune_namespace()
            return reader.submit(read, kib, rounds, calls, *served).result()

        yield side


def median_rate(comparison, side):
    return statistics.median(measures["MiB/s"] for measures in comparison.measures[side])


def best_settings(kib, path, rounds, ways, check):
    """The pairs of a setting and a way to call that are fastest in short trials."""
    trials = {}
    for setting in SETTINGS:
        with mooncake_side(setting, kib, path) as side:
            sides = {(setting, calls): partial(side, rounds, calls) for calls in ways}
            measured = compare(sides, check=check, runs=sized(3, 1))
        trials |= {pair: median_rate(measured, pair) for pair in sides}
    return sorted(trials, key=trials.get, reverse=True)[:FINALISTS]


def figure(work, kib, mib_a_run, ours, ways, at_least):
    rounds = sized((mib_a_run << 10) // (kib * EXPERTS), 1)
    with far_end() as far, ExitStack() as stack:
        path, stored = far.ask("path", kib), far.ask("checksum", kib)

        def check(got):
            return set(got.values()) == {stored}

        peers = {}
        for setting, calls in best_settings(kib, path, max(rounds // 16, 1), ways, check):
            way = calls.__name__.replace("_", " ")
            name = f"Mooncake {metadata.version(PACKAGE)}: {setting}, {way}"
            side = stack.enter_context(mooncake_side(setting, kib, path))
            peers[name] = partial(side, rounds, calls)
        client = stack.enter_context(ExpertClient(far.ask("experts", kib), "tcp"))
        region = client.register(own_pages(EXPERTS * client.record_stride))
        sides = {OURS: partial(rates.filling, region, rounds, partial(ours, client))}
        measured = compare(sides | peers, check=check, runs=sized(7, 1))
    best = max(peers, key=partial(median_rate, measured))
    return measured.figure(work, "MiB/s", peer=best, at_least=at_least)


def figures():
    work = f"One read of {LONE_KIB} KiB at a time"
    yield figure(work, LONE_KIB, 256, rates.one_at_a_time, [single_reads], at_least=1.0)
    for kib in STREAMED_KIB:
        work, ways = f"Streaming {kib / 1024:g} MiB records", [whole_batches, overlapped_batches]
        yield figure(work, kib, 1536, rates.with_client, ways, at_least=1.9)


if __name__ == "__main__":
    require_isolation()
    for each in figures():
        print(json.dumps(dataclasses.asdict(each)), flush=True)
