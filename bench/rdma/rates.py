"""Rates of slotwise and of its peers, in MiB/s. Run as a module, it prints those over verbs."""

import json
import statistics
import subprocess
import sys
import time
from collections import deque

from bench.rdma.far_end import EXPERTS, far_end, perftest
from slotwise.rdma import ExpertClient
from slotwise.rdma.devices import open_devices
from slotwise.rdma.memory import own_pages

MIB = 1 << 20
RECORD_MIB = (1, 3)
RUNS = 5
KEYS = [(0, expert) for expert in range(EXPERTS)]


def compare(ours, peer):
    """Medians of runs taken in turn, after one each to warm up."""
    runs = [(ours(), peer()) for _ in range(RUNS + 1)][1:]
    return {
        "ratio": statistics.median(mine / theirs for mine, theirs in runs),
        "slotwise_mib_s": round(statistics.median(mine for mine, _ in runs), 1),
        "peer_mib_s": round(statistics.median(theirs for _, theirs in runs), 1),
    }


def slotwise_rate(client, region, rounds):
    """Each half of the region is asked for again as soon as it has arrived."""
    half = EXPERTS // 2
    pending = deque()
    start = time.perf_counter()
    for slots in [range(half), range(half, EXPERTS)] * rounds:
        if len(pending) == 2:
            pending.popleft().wait()
        pending.append(client.read([KEYS[slot] for slot in slots], into=region, slots=slots))
    for transfer in pending:
        transfer.wait()
    return rounds * EXPERTS * region.stride / MIB / (time.perf_counter() - start)


def bare_tcp_rate(far, region, rounds):
    stride, connection = region.stride, far.connection
    far.tell("send_bare", stride >> 10, rounds)
    connection.recv(1)
    start = time.perf_counter()
    for slot in [*range(EXPERTS)] * rounds:
        rest = region.buffer[slot * stride : (slot + 1) * stride]
        while rest:
            rest = rest[connection.recv_into(rest) :]
    seconds = time.perf_counter() - start
    far.answer()
    return rounds * EXPERTS * stride / MIB / seconds


def perftest_rate(far, device, size, count):
    far.ask("start_perftest", size, count)
    for _ in range(50):  # until its server listens
        run = subprocess.run([*perftest(device, size, count), far.host], capture_output=True)
        if run.returncode == 0:
            return float(run.stdout.split()[-1])
        time.sleep(0.2)
    raise RuntimeError(f"ib_read_bw failed: {run.stderr.decode()}")


def verbs_rates(mib_a_run, reader):
    """Over one rail: our device number `reader` reads the far end's first."""
    device = open_devices([])[reader]
    with far_end() as far:
        return {mib: _verbs_rate(far, device, mib, mib_a_run) for mib in RECORD_MIB}


def _verbs_rate(far, device, mib, mib_a_run):
    rounds = max(mib_a_run // (mib * EXPERTS), 1)
    with ExpertClient(far.ask("experts", mib << 10), "verbs", 60, rails=[device.name]) as client:
        region = client.register(own_pages(EXPERTS * client.record_stride))
        return compare(
            lambda: slotwise_rate(client, region, rounds),
            lambda: perftest_rate(far, device, region.stride, rounds * EXPERTS),
        )


if __name__ == "__main__":
    print(json.dumps(verbs_rates(*map(int, sys.argv[1:]))))
