"""The expert tier, over each transport."""

import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slotwise.rdma import PeerError
from tests.rdma import hosts, samples

pytestmark = pytest.mark.usefixtures("transport")


def region_of(client, slots):
    return client.register(bytearray(slots * client.record_stride))


def test_record_i_lands_in_slot_i_and_nowhere_else(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    stride, keys = client.record_stride, [(1, 3), (0, 0), (1, 3)]
    memory = np.full(5 * stride, 0xEE, np.uint8)
    client.read(keys, into=client.register(memory[stride:])).wait()
    guard = b"\xee" * stride
    assert memory.tobytes() == guard + b"".join(records[key] for key in keys) + guard
    assert client.transport == peers.transport


def test_records_land_in_chosen_slots(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    region = region_of(client, 6)
    client.read(np.array([[0, 1], [1, 2]]), into=region, slots=np.array([5, 2])).wait()
    assert (region.record(5), region.record(2)) == (records[0, 1], records[1, 2])
    with pytest.raises(ValueError, match="slot 0 holds no record"):
        region.record(0)


def test_fetch_gives_every_record(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    assert {key: client.fetch(*key) for key in records} == records


def test_large_records_arrive_whole(peers, big_store, big_records):
    client = peers.experts(peers.expert_server(big_store))
    region = region_of(client, 4)
    client.read(big_records, into=region).wait()
    assert region.buffer.tobytes() == b"".join(big_records.values())


def test_more_reads_than_the_window_holds(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    keys = random.Random(0).choices(list(records), k=700)
    region = region_of(client, len(keys))
    client.read(keys, into=region).wait()
    assert region.buffer.tobytes() == b"".join(records[key] for key in keys)


def test_reads_progress_with_no_call_to_wait(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    region = region_of(client, 8)
    transfer = client.read(records, into=region, prefetch=True)
    deadline = time.monotonic() + 20
    while not transfer.done():
        assert time.monotonic() < deadline
    assert region.buffer.tobytes() == b"".join(records.values())


def test_threads_share_a_client(peers, store, records):
    client = peers.experts(peers.expert_server(store))
    keys = list(records) * 8
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda key: client.fetch(*key), keys)) == [records[k] for k in keys]


def test_an_upstream_store_is_served(peers, tmp_path):
    client = peers.experts(peers.expert_server(samples.make_nvfp4_store(tmp_path)))
    assert client.fetch(1, 2) == samples.nvfp4_record(1, 2)


def test_bad_arguments_are_refused_and_leave_the_client_usable(peers, store, records):
    server = peers.expert_server(store)
    client, other = peers.experts(server), peers.experts(server)
    region = region_of(client, 2)
    for key in [(2, 0), (0, 4), (-1, 0), (0, -1)]:
        with pytest.raises(PeerError, match="2 MoE layers of 4 experts"):
            client.read([key], into=region)
    for slots, cause in [([0, 2], "no slot 2"), ([-1, 0], "no slot -1"), ([1, 1], "one slot")]:
        with pytest.raises(ValueError, match=cause):
            client.read([(0, 0), (0, 1)], into=region, slots=slots)
    with pytest.raises(ValueError, match="this client's"):
        other.read([(0, 0)], into=region)
    for buffer, cause in [
        (bytes(8192), "read-only"),
        (bytearray(8191), "a record needs 8192"),
        (np.zeros((8192, 2), np.uint8)[:, 0], "not contiguous"),
    ]:
        with pytest.raises(ValueError, match=cause):
            client.register(buffer)
    client.read([], into=region).wait()
    client.read([(0, 0), (0, 1)], into=region).wait()
    assert region.record(1) == records[0, 1]


def test_closed_things_say_so(peers, store):
    client = peers.experts(peers.expert_server(store))
    closed, still_open = region_of(client, 1), region_of(client, 1)
    closed.close()
    with pytest.raises(ValueError, match="region is closed"):
        client.read([(0, 0)], into=closed)
    client.close()
    with pytest.raises(PeerError, match="client is closed"):
        client.read([(0, 0)], into=still_open)
    with pytest.raises(PeerError, match="client is closed"):
        client.fetch(0, 0)
    still_open.close()


@pytest.mark.parametrize("byte", [0, 8, 12, 24], ids=["magic", "layer", "expert", "checksum"])
def test_a_wrong_header_fails_the_read_and_publishes_nothing(peers, store, tmp_path, byte):
    damaged = shutil.copytree(store, tmp_path / "damaged")
    samples.flip_byte(next(damaged.glob("experts_00001*")), 2 * 8192 + byte)
    client = peers.experts(peers.expert_server(damaged, verify=False))
    region = region_of(client, 2)
    client.read([(0, 0)], into=region).wait()
    with pytest.raises(PeerError, match="layer 1, expert 2 has the wrong header"):
        client.read([(0, 1), (1, 2)], into=region).wait()
    with pytest.raises(ValueError, match="holds no record"):
        region.record(0)
    with pytest.raises(PeerError, match="wrong header"):
        client.fetch(1, 2)


def test_a_restarted_server_is_found_again(peers, store, records):
    server = peers.expert_server(store)
    client = peers.experts(server, timeout=30)
    region = region_of(client, 8)
    server.close()
    transfer = client.read(records, into=region)
    time.sleep(0.2)
    assert not transfer.done()
    peers.expert_server(store, server.address)
    transfer.wait()
    assert region.buffer.tobytes() == b"".join(records.values())


def test_a_server_that_stays_away_is_an_error_at_the_deadline(peers, store, records):
    server = peers.expert_server(store)
    client = peers.experts(server, timeout=2)
    server.close()
    start = time.monotonic()
    with pytest.raises(PeerError, match=r"timed out.*refused"):
        client.fetch(0, 0)
    assert 2 <= time.monotonic() - start < 7
    peers.expert_server(store, server.address)
    assert client.fetch(1, 1) == records[1, 1]


def test_a_changed_store_is_refused_and_the_same_one_packed_again_is_not(
    peers, store, records, tmp_path
):
    server = peers.expert_server(store)
    client = peers.experts(server)
    server.close()
    changed = peers.expert_server(samples.make_store(tmp_path / "other", seed=1), server.address)
    with pytest.raises(PeerError, match="have changed"):
        client.fetch(0, 0)
    changed.close()
    peers.expert_server(samples.make_store(tmp_path / "same"), server.address)
    assert client.fetch(0, 0) == records[0, 0]


def test_a_changed_upstream_store_is_refused(peers, tmp_path):
    server = peers.expert_server(samples.make_nvfp4_store(tmp_path))
    client = peers.experts(server)
    server.close()
    samples.flip_byte(tmp_path / "experts_00000.xpr", 300)
    os.utime(tmp_path / "experts_00000.xpr", (1, 1))
    peers.expert_server(tmp_path, server.address)
    with pytest.raises(PeerError, match="have changed"):
        client.fetch(0, 0)


@pytest.mark.integration
def test_a_server_paused_and_killed_in_mid_read(peers, big_store, big_records):
    """Over verbs the adapter serves a paused process's memory, so only the kill is a fault."""
    with hosts.ServerProcess("serve-experts", big_store) as server:
        client = peers.experts(server, timeout=3)
        keys = list(big_records) * 16
        region = region_of(client, len(keys))
        server.pause()
        doomed = client.read(keys, into=region)
        server.kill()
        with pytest.raises(PeerError, match="timed out"):
            doomed.wait()
        with pytest.raises(ValueError, match="holds no record"):
            region.record(0)
        server.start()
        client.read([(0, 3)], into=region).wait()
        assert region.record(0).tobytes() == big_records[0, 3]


def test_connections_and_regions_leave_nothing_behind(peers, store):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    before = open_files()
    server = peers.expert_server(store, "127.0.0.1:0")  # a reserved port would stay open
    for _ in range(3):
        client = peers.experts(server)
        client.read([(0, 0)], into=region_of(client, 1))
        client.close()
    server.close()
    assert open_files() <= before


FORKS = """
import gc, os, sys
from slotwise.rdma import ExpertClient, ExpertServer

def main(store, transport):
    with ExpertServer(store) as server, ExpertClient(server.address, transport, 20) as client:
        with client.register(bytearray(8192)) as closed:
            dropped = client.register(bytearray(8192))
            if not os.fork():
                return
            assert os.wait()[1] == 0
            for region in (closed, dropped):
                client.read([(0, 1)], into=region).wait()
        with ExpertClient(server.address, transport, 20) as newcomer:
            print(newcomer.fetch(0, 1) == dropped.record(0))

main(*sys.argv[1:])
gc.collect()
"""


@pytest.mark.integration
def test_a_forked_child_that_closes_everything_and_exits_harms_no_parent(transport, store):
    command = [sys.executable, "-c", FORKS, store, transport]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "Traceback" in result.stderr) == ("True\n", False), result.stderr
