"""Rates of slotwise and of its peers. Run as a module, it prints those over verbs."""

import json
import socket
import subprocess
import sys
import time
import zlib
from collections import deque
from functools import partial

import numpy as np

from bench.compare import OURS, compare, timed
from bench.rdma.far_end import EXPERTS, far_end, perftest
from bench.rehearsal import sized
from slotwise.rdma import ExpertClient
from slotwise.rdma.transport.memory import own_pages
from slotwise.rdma.transport.verbs.devices import open_devices

MIB = 1 << 20
RECORD_MIB = (1, 3)
KEYS = [(0, expert) for expert in range(EXPERTS)]
TCP_PEER, VERBS_PEER = "`sendfile` and `MSG_WAITALL`", "`ib_read_bw`"


def skip_checksums(client):
    """Leaves an expert client only its check of each record's header."""
    client._is_intact = lambda read: True


def filling(region, rounds, fill):
    """The rate at which `fill` fills an emptied `region` so many times, and what it left there."""
    np.frombuffer(region.buffer, np.uint8).fill(0)
    seconds, _ = timed(fill, region, rounds)
    return {"MiB/s": rounds * len(region.buffer) / MIB / seconds}, zlib.crc32(region.buffer)


def with_client(client, region, rounds):
    """Each half of the region is asked for again as soon as it has arrived."""
    half = EXPERTS // 2
    pending = deque()
    for slots in [range(half), range(half, EXPERTS)] * rounds:
        if len(pending) == 2:
            pending.popleft().wait()
        pending.append(client.read([KEYS[slot] for slot in slots], into=region, slots=slots))
    for transfer in pending:
        transfer.wait()


def one_at_a_time(client, region, rounds):
    """As the expert cache reads when it misses."""
    for keys, slots in [([key], [slot]) for slot, key in enumerate(KEYS)] * rounds:
        client.read(keys, into=region, slots=slots).wait()


def with_bare_tcp(far, region, rounds):
    far.tell("send_bare", region.stride >> 10, rounds)
    for _ in range(rounds):
        received = far.connection.recv_into(region.buffer, 0, socket.MSG_WAITALL)
        assert received == len(region.buffer)
    far.answer()


def with_perftest(far, device, size, count):
    far.ask("start_perftest", size, count)
    for _ in range(50):  # until its server listens
        run = subprocess.run([*perftest(device, size, count), far.host], capture_output=True)
        if run.returncode == 0:
            return {"MiB/s": float(run.stdout.split()[-1])}, None
        time.sleep(0.2)
    raise RuntimeError(f"ib_read_bw failed: {run.stderr.decode()}")


def over_tcp(mib, mib_a_run):
    rounds = max(mib_a_run // (mib * EXPERTS), 1)
    with far_end() as far, ExpertClient(far.ask("experts", mib << 10), "tcp") as client:
        region = client.register(own_pages(EXPERTS * client.record_stride))
        stored = far.ask("checksum", mib << 10)
        sides = {
            OURS: partial(filling, region, rounds, partial(with_client, client)),
            TCP_PEER: partial(filling, region, rounds, partial(with_bare_tcp, far)),
        }
        return compare(sides, check=lambda got: set(got.values()) == {stored}, runs=sized(7, 1))


def over_verbs(mib_a_run, reader):
    """Measures by record size, over one rail: our device `reader` reads the far end's first."""
    device = open_devices([])[reader]
    with far_end() as far:
        return {mib: _over_verbs(far, device, mib, mib_a_run).measures for mib in RECORD_MIB}


def _over_verbs(far, device, mib, mib_a_run):
    rounds = max(mib_a_run // (mib * EXPERTS), 1)
    with ExpertClient(far.ask("experts", mib << 10), "verbs", 60, rails=[device.name]) as client:
        region = client.register(own_pages(EXPERTS * client.record_stride))
        stored = far.ask("checksum", mib << 10)
        sides = {
            OURS: partial(filling, region, rounds, partial(with_client, client)),
            VERBS_PEER: partial(with_perftest, far, device, region.stride, rounds * EXPERTS),
        }
        runs, warm_ups = sized((5, 1), (1, 0))
        return compare(sides, check=lambda got: got[OURS] == stored, runs=runs, warm_ups=warm_ups)


if __name__ == "__main__":
    print(json.dumps(over_verbs(*map(int, sys.argv[1:]))))
