"""What only real verbs can show, on any adapter."""

import json
import os
import re
import struct
import subprocess
import sys
from contextlib import closing

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, VerbsServerParams, WeightServer
from slotwise.rdma.protocol import VerbsClientParams
from slotwise.rdma.server.exports import Export
from slotwise.rdma.transport.memory import Memory, own_pages
from slotwise.rdma.transport.verbs import devices, pyverbs_api
from slotwise.rdma.transport.verbs.devices import Device, RailSpec
from slotwise.rdma.transport.verbs.queue_pair import QueuePair
from tests.rdma import hosts, samples
from tests.rdma.heap import heap_bytes
from tests.rdma.raw_peers import dial, eventually, frame, receive, receive_frame, scripted_server

pytestmark = pytest.mark.verbs
RDMA_WRITE, ADDRESS_VECTOR = 0, 1 << 7


@pytest.fixture
def adapter():
    with closing(Device(RailSpec(hosts.device_names()[0]))) as device:
        if device.first_port.lid:
            pytest.skip("upstream's handshake carries no LID")
        yield device


def shake_hands_as_upstream(sock, adapter, regions):
    pair = QueuePair(adapter, peers=[])
    sock.sendall(b"\x01\x01")
    assert receive(sock, 1) == b"\x01"
    server = VerbsServerParams.from_bytes(receive(sock, 28 + 12 * regions))
    pair.connect(server, pair.port.mtu, lid=0, priority=(0, 0), readable=False)
    sock.sendall(b"\x01" + pair.params.to_bytes())
    assert receive(sock, 1) == b"\x00"
    return pair, server


def next_status(pair):
    completions = []
    eventually(lambda: completions.extend(pair.poll()) or completions)
    return completions[0].status


def test_an_upstream_client_reads_our_expert_server(adapter, tmp_path):
    with ExpertServer(samples.make_nvfp4_store(tmp_path)) as server, dial(server.address) as sock:
        receive_frame(sock)
        pair, params = shake_hands_as_upstream(sock, adapter, regions=2)
        sock.sendall(b"the server discards this")
        memory, (base, rkey) = Memory(own_pages(16384), [adapter]), params.layers[1]
        pair.post_read(memory.address, 16384, memory.lkeys[adapter][0], base + 2 * 16384, rkey)
        assert next_status(pair) == 0
        assert memory.bytes == samples.nvfp4_record(1, 2)


def test_an_upstream_client_reads_our_weight_server(adapter, tmp_path):
    tensors = {"pad": ("U8", [3], b"..."), "w": ("U8", [5], b"hello")}
    folder = samples.write_safetensors(tmp_path / "model.safetensors", tensors)
    with WeightServer(folder) as server, dial(server.address) as sock:
        sock.sendall(frame(str(folder).encode()))
        offset = json.loads(receive_frame(sock))["tensors"][1]["offset_in_shard"]
        pair, params = shake_hands_as_upstream(sock, adapter, regions=1)
        memory, (base, rkey) = Memory(own_pages(5), [adapter]), params.layers[0]
        pair.post_read(memory.address, 5, memory.lkeys[adapter][0], base + offset, rkey)
        assert next_status(pair) == 0
        assert memory.bytes[:5] == b"hello"


def test_our_client_reads_an_upstream_server(adapter, tmp_path):
    export = Export(sorted(samples.make_nvfp4_store(tmp_path).glob("*.xpr")))
    export.register([adapter], needed=0)
    heard = []

    def upstream(sock):
        pair = QueuePair(adapter, peers=[])
        sock.sendall(frame(samples.NVFP4_MANIFEST))
        heard.append(receive(sock, 2))
        regions = b"".join(struct.pack("<QI", *region) for region in export.regions[adapter])
        sock.sendall(b"\x01" + pair.params.to_bytes() + b"\x02\0\0\0" + regions)
        heard.append(receive(sock, 1))
        peer = VerbsClientParams.from_bytes(receive(sock, 24))
        pair.connect(peer, 4096, lid=0, priority=(0, 0), readable=True)
        sock.sendall(b"\x00")
        heard.append(receive(sock, 1))

    with scripted_server(upstream) as address, ExpertClient(address, "verbs") as client:
        assert client.fetch(1, 1) == samples.nvfp4_record(1, 1)
    assert heard == [b"\x01\x01", b"\x01", b""]
    export.close()


def test_a_remote_write_is_refused(adapter, store, records):
    verbs = pyverbs_api.load()
    with ExpertServer(store) as server, dial(server.address) as sock:
        receive_frame(sock)
        pair, params = shake_hands_as_upstream(sock, adapter, regions=2)
        zeros, (base, rkey) = Memory(own_pages(4096), [adapter]), params.layers[0]
        entry = verbs.SGE(zeros.address, 4096, zeros.lkeys[adapter][0])
        request = verbs.SendWR(opcode=RDMA_WRITE, num_sge=1, sg=[entry])
        request.set_wr_rdma(rkey, base)
        pair._qp.post_send(request)
        assert next_status(pair) != 0
        with ExpertClient(server.address, "verbs") as client:
            assert client.fetch(0, 0) == records[0, 0]


def test_connections_share_the_servers_registrations(adapter, store):
    with ExpertServer(store) as server, dial(server.address) as one, dial(server.address) as two:
        receive_frame(one), receive_frame(two)
        _, first = shake_hands_as_upstream(one, adapter, regions=2)
        _, second = shake_hands_as_upstream(two, adapter, regions=2)
    assert first.layers == second.layers
    assert first.qpn != second.qpn


def test_only_a_kernel_before_6_2_costs_a_copy_of_the_files(store, records, caplog):
    with ExpertServer(store) as server, ExpertClient(server.address, "verbs") as client:
        assert {key: client.fetch(*key) for key in records} == records
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if kernel >= (6, 2):
        assert "copies" not in caplog.text
    elif hosts.IN_GUEST:  # a vendor's older kernel may have the newer rule
        assert "copies 65536 bytes" in caplog.text


def test_auto_needs_no_flags(store, records):
    with ExpertServer(store) as server, ExpertClient(server.address) as client:
        assert (client.transport, client.fallback_reason) == ("verbs", None)
        assert client.fetch(1, 0) == records[1, 0]


@pytest.mark.parametrize(("server_mtu", "client_mtu"), [(4096, 1024), (1024, 4096)])
def test_ends_with_different_mtus_agree(store, records, server_mtu, client_mtu):
    serving, reading = hosts.two_rails()
    with (
        ExpertServer(store, rails=[f"{serving[0]},mtu={server_mtu}"]) as server,
        ExpertClient(server.address, "verbs", rails=[f"{reading[0]},mtu={client_mtu}"]) as client,
    ):
        assert client.fetch(1, 0) == records[1, 0]


def test_the_traffic_class_reaches_the_adapter(store, records):
    serving, reading = hosts.two_rails()
    with (
        ExpertServer(store, rails=serving[:1], traffic_class=106, service_level=3) as server,
        ExpertClient(server.address, "verbs", rails=reading[:1]) as client,
    ):
        assert client.fetch(1, 0) == records[1, 0]
        [rail] = client._loop._replicas[0].link.rails
        route = rail.pair._qp.query(ADDRESS_VECTOR)[0].ah_attr
        assert (route.traffic_class, rail.pair.gid.is_local) == (106, True)


def test_a_shard_and_a_buffer_in_pieces(store, records, monkeypatch):
    monkeypatch.setattr(devices, "_LONGEST_PIECE", 3 * 4096)
    with (
        ExpertServer(store, shard="0/2") as first,
        ExpertServer(store, shard="1/2") as second,
        ExpertClient([first.address, second.address], "verbs") as client,
    ):
        region = client.register(bytearray(8 * 8192))
        client.read(records, into=region).wait()
        assert region.buffer == b"".join(records.values())


def test_reads_leak_no_memory(store):
    """pyverbs leaks 128 bytes a read unless told not to; malloc's own count would show it."""
    with ExpertServer(store) as server, ExpertClient(server.address, "verbs") as client:
        region = client.register(bytearray(500 * client.record_stride))
        sizes = []
        for _ in range(6):
            client.read([(0, 0)] * 500, into=region).wait()
            sizes.append(heap_bytes())
    assert sizes[-1] - sizes[1] < 2000 * 16


GUARDS = """
import mmap, os, resource, sys
from slotwise.rdma import ExpertClient

with ExpertClient(sys.argv[1], "verbs", timeout=60) as client:
    pages = mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE)
    try:
        client.register(memoryview(pages)[2048:16384])
    except ValueError as refusal:
        print(refusal)
    client.read([(0, 0)], into=client.register(memoryview(pages)[4096:16384])).wait()
    if not (child := os.fork()):
        pages[:2048] = bytes(2048)
        os._exit(7)
    print("child:", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, 1 << 20))
    if os.getuid() == 0:
        os.setuid(65534)  # root may pin any amount
    try:
        client.register(pages)
    except OSError as refusal:
        print(refusal)
"""


def test_fork_protection_and_a_low_memlock_limit(store):
    with ExpertServer(store, rails=hosts.device_names()[:1]) as server:
        command = [sys.executable, "-c", GUARDS, server.address]
        environment = os.environ | {"RDMAV_FORK_SAFE": "1"}
        output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    unaligned, child, memlock = output.splitlines()
    assert "must start and end on a page boundary" in unaligned
    assert child == "child: 7"
    assert f"cannot pin {16 << 20} bytes" in memlock
    assert "ulimit -l" in memlock
