"""Choosing and driving adapters, against the stand-in for pyverbs."""

import errno
import mmap
import resource
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from ipaddress import IPv6Address
from types import SimpleNamespace

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError, protocol
from slotwise.rdma.client import read_loop
from slotwise.rdma.transport.verbs import devices
from slotwise.rdma.transport.verbs.devices import Device, RailSpec, in_our_namespace
from tests.interrupts import interrupt, spread
from tests.rdma import samples
from tests.rdma.fake_verbs import ROCE_V1, ROCE_V2, Adapter, infiniband
from tests.rdma.raw_peers import dial, eventually, frame, receive, receive_frame, scripted_server

MIB = 1 << 20


@contextmanager
def reading(store, slots=1, serving=("far",), rails=("near",), timeout=10):
    with (
        ExpertServer(store, rails=serving) as server,
        ExpertClient(server.address, "verbs", timeout, rails=rails) as client,
    ):
        yield client, client.register(mmap.mmap(-1, slots * client.record_stride))


@pytest.mark.parametrize(
    ("table", "rail", "chosen"),
    [
        ([("fe80::1", ROCE_V2), ("::ffff:10.1.2.3", ROCE_V2)], "near", 1),
        ([("fe80::1", ROCE_V2), ("fd00::3", ROCE_V2)], "near", 1),
        ([("::ffff:169.254.0.1", ROCE_V2), ("fd00::3", ROCE_V2)], "near", 1),
        ([("fd00::3", ROCE_V2), ("::", ROCE_V2), ("::ffff:10.1.2.3", ROCE_V2)], "near", 2),
        ([("::ffff:10.1.2.3", ROCE_V1), ("fe80::1", ROCE_V2)], "near", 1),
        ([("fe80::1", ROCE_V1), ("::ffff:10.1.2.3", ROCE_V2)], "near:1, gid=0", 0),
    ],
)
def test_the_gid_is_chosen_to_route(fabric, table, rail, chosen):
    fabric.adapters["near"].gids = table
    with closing(Device(RailSpec.parse(rail))) as device:
        assert device.port().gid().number == chosen


def test_a_gid_of_another_network_namespace_comes_last(fabric, monkeypatch):
    monkeypatch.setattr(devices, "in_our_namespace", in_our_namespace)
    fabric.adapters["near"].gids = [("::ffff:203.0.113.9", ROCE_V2), ("::ffff:127.0.0.1", ROCE_V2)]
    with closing(Device(RailSpec("near"))) as device:
        assert device.port().gid([IPv6Address("::ffff:203.0.113.8")]).number == 1


@pytest.mark.parametrize(
    ("near", "far", "chosen"),
    [
        (["::ffff:10.1.0.2", "::ffff:10.2.0.2"], ["::ffff:10.2.0.1"], [0, 1]),
        (["::ffff:10.1.0.2", "::ffff:10.2.0.2"], ["::ffff:10.3.0.1", "::ffff:10.2.0.1"], [1, 1]),
        (["::ffff:10.1.0.2", "fd00::2"], ["fd00::1", "::ffff:172.16.0.1"], [0, 1]),
        (["fd00::2", "::ffff:10.1.0.2"], ["fd01::1", "::ffff:172.16.0.1"], [1, 1]),
        (["::ffff:10.1.0.2", "fe80::2"], ["fe80::1"], [0, 1]),
    ],
    ids=["ours", "both", "ipv6", "routed", "link-local"],
)
def test_both_ends_take_the_gid_on_the_others_subnet(fabric, store, near, far, chosen):
    for name, table in (("near", near), ("far", far)):
        fabric.adapters[name].gids = [(gid, ROCE_V2) for gid in table]
    with reading(store):
        assert [pair.attributes.ah_attr.gr.sgid_index for pair in fabric.pairs.values()] == chosen


@pytest.mark.parametrize(
    ("serving", "rail", "server_and_client"),
    [
        ({}, "near", [(0, 0), (0, 0)]),
        ({"traffic_class": 106, "service_level": 3}, "near", [(106, 3), (106, 3)]),
        ({}, "near,tc=106,sl=3", [(106, 3), (106, 3)]),
        ({"rails": ["far,tc=0"], "traffic_class": 9}, "near, sl=5,tc=26", [(0, 5), (26, 5)]),
    ],
)
def test_a_priority_set_at_either_end_holds_at_both(
    fabric, store, serving, rail, server_and_client
):
    with (
        ExpertServer(store, **{"rails": ["far"]} | serving) as server,
        ExpertClient(server.address, "verbs", rails=[rail]),
    ):
        routes = [pair.attributes.ah_attr for pair in fabric.pairs.values()]
        assert [(route.gr.traffic_class, route.sl) for route in routes] == server_and_client


@pytest.mark.parametrize(
    "options", [{"traffic_class": 256}, {"service_level": "3"}, {"rails": ["far,sl=16"]}]
)
def test_a_priority_out_of_range_is_refused(store, options):
    with pytest.raises(ValueError, match="is a whole number from 0 to"):
        ExpertServer(store, **options)


def test_a_shard_pins_only_its_own_records_and_all_ask_for_relaxed_ordering(fabric, store):
    with ExpertServer(store, rails=["far"], shard="1/4"):
        pinned = [(region.end - region.start, region.access) for region in fabric.regions.values()]
        assert pinned == [(8192, devices.REMOTE_READ | 1 << 20)] * 2


@pytest.mark.parametrize(("shard", "most"), [("1/2", 1 << 40), (None, 16384)])
def test_a_client_that_expects_whole_files_is_given_no_pieces(fabric, store, shard, most):
    fabric.adapters["far"].max_mr_size = most
    with ExpertServer(store, rails=["far"], shard=shard) as server, dial(server.address) as sock:
        receive_frame(sock)
        sock.sendall(bytes([protocol.Mode.VERBS, 1]))
        assert receive(sock, 1) == b""


def test_too_many_pieces_are_refused(fabric, big_store):
    fabric.adapters["far"].max_mr_size = 4096
    with pytest.raises(OSError, match="needs over 4096 regions"):
        ExpertServer(big_store, rails=["far"])


@pytest.mark.parametrize(("near", "far"), [(4096, 1024), (1024, 4096)])
def test_both_queue_pairs_use_the_smaller_mtu(fabric, store, records, near, far):
    fabric.adapters["near"].mtu, fabric.adapters["far"].mtu = near, far
    with reading(store) as (client, _):
        assert [pair.attributes.path_mtu for pair in fabric.pairs.values()] == [3, 3]
        assert client.fetch(0, 1) == records[0, 1]


@pytest.mark.parametrize("shard", [None, "1/2"])
def test_regions_over_the_adapters_limit_are_split(fabric, big_store, big_records, shard):
    fabric.adapters["far"].max_mr_size, fabric.adapters["near"].max_mr_size = 2 * MIB, 3 * MIB + 5
    with (
        ExpertServer(big_store, rails=["far"], shard=shard) as server,
        ExpertServer(big_store, rails=["far"], shard=shard and "0/2") as other,
        ExpertClient([server.address, other.address], "verbs", rails=["near"]) as client,
    ):
        region = client.register(bytearray(4 * client.record_stride))
        client.read(big_records, into=region, slots=[2, 0, 3, 1]).wait()
        assert [region.record(slot).tobytes() for slot in (2, 0, 3, 1)] == [*big_records.values()]


@pytest.mark.parametrize("old_kernel", [False, True])
def test_files_are_copied_only_where_the_kernel_cannot_register_them(
    fabric, store, records, caplog, old_kernel
):
    fabric.before_linux_6_2 = old_kernel
    with reading(store) as (client, _):
        assert client.fetch(1, 1) == records[1, 1]
    assert ("copies 65536 bytes" in caplog.text) == old_kernel


def test_chunks_keep_within_the_ports_limit_and_the_queues_depth(fabric, big_store, big_records):
    near = fabric.adapters["near"]
    near.max_msg_sz = 10_000
    with reading(big_store, slots=4) as (client, region):
        client.read(big_records, into=region).wait()
    assert region.buffer.tobytes() == b"".join(big_records.values())
    assert max(near.reads) == 10_000


def test_eight_rails_work_at_once_and_seven_may_die(fabric, store, records):
    fabric.adapters = {f"{end}{rail}": Adapter() for end in "cs" for rail in range(8)}
    ours, theirs = list(fabric.adapters)[:8], list(fabric.adapters)[8:]
    keys = list(records) * 20
    with reading(store, len(keys), theirs, ours) as (client, region):
        fabric.holding = True
        transfer = client.read(keys, into=region)
        eventually(lambda: [len(pair.held) for pair in fabric.pairs.values()].count(20) == 8)
        for name in ours[:3] + theirs[3:7]:
            fabric.adapters[name].up = False
        fabric.let_go()
        transfer.wait()
    assert region.buffer == b"".join(records[key] for key in keys)
    assert fabric.adapters["c7"].reads.count(client.record_stride) == len(keys)


@pytest.mark.parametrize(("dead", "down_at_first"), [("c1", False), ("s1", False), ("s1", True)])
def test_a_dead_rail_is_tried_again_while_the_other_works(
    fabric, store, records, monkeypatch, dead, down_at_first
):
    monkeypatch.setattr(read_loop, "FIRST_RAIL_BACKOFF", 0.01)
    fabric.adapters = {name: Adapter() for name in ("c0", "c1", "s0", "s1")}
    with ExpertServer(store, rails=["s0", "s1"]) as server:
        fabric.adapters[dead].up = not down_at_first
        with ExpertClient(server.address, "verbs", rails=["c0", "c1"]) as client:
            region = client.register(bytearray(8 * 8192))

            def carried_by_the_second_rail():
                fabric.adapters["c1"].reads.clear()
                client.read(records, into=region).wait()
                assert region.buffer == b"".join(records.values())
                return fabric.adapters["c1"].reads.count(8192)

            fabric.adapters[dead].up = False
            assert not carried_by_the_second_rail()
            time.sleep(0.05)  # so that a first try fails
            fabric.adapters[dead].up = True
            eventually(carried_by_the_second_rail)


def test_each_server_gets_the_transport_that_it_has(fabric, store, records):
    with (
        ExpertServer(store, rails=["far"], shard="0/2") as fast,
        ExpertServer(store, rails=None, shard="1/2") as slow,
        ExpertClient([fast.address, slow.address], rails=["near"]) as client,
    ):
        assert {key: client.fetch(*key) for key in records} == records
        assert fabric.adapters["near"].reads.count(8192) == 4
        assert (client.transport, "no working RDMA" in client.fallback_reason) == ("tcp", True)


def test_prefetches_past_the_window_land_with_nobody_polling(fabric, store, records):
    keys = list(records) * 20
    with reading(store, len(keys)) as (client, region):
        client.read(keys, into=region, prefetch=True)
        eventually(lambda: region.buffer == b"".join(records[key] for key in keys))


@pytest.mark.parametrize(("spin_seconds", "naps"), [(60, False), (0, True)])
def test_a_waiter_naps_only_once_no_record_is_due(fabric, store, monkeypatch, spin_seconds, naps):
    slept = []
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda s: slept.append(time.sleep(s)))
    monkeypatch.setattr(read_loop, "time", clock)
    monkeypatch.setattr(read_loop, "SPIN_SECONDS", spin_seconds)
    with reading(store) as (client, region):
        fabric.holding = True
        transfer = client.read([(0, 0)], into=region)
        threading.Timer(0.1, fabric.let_go).start()
        transfer.wait()
    assert bool(slept) == naps


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.integration
def test_ctrl_c_while_posting_or_polling_loses_no_read(fabric, store, records):
    fabric.adapters["near"].max_msg_sz = 5000
    with reading(store, slots=48) as (client, region):

        def work():
            guesses = client.read([(0, 1)] * 20, region, slots=range(20), prefetch=True, each=True)
            guesses[-1].cancel()
            guesses[-2].promote()
            guesses[-2].wait()

        within = ("slotwise.rdma.client", "slotwise.rdma.transport")
        for at in spread(interrupt(work, None, within), visits=1):
            region.drain()
            client.fetch(0, 0)  # the link is up again
            bystander = client.read(records, region, slots=range(40, 48))
            reached = interrupt(work, at, within)
            bystander.wait()
            assert region.buffer[40 * 8192 :] == b"".join(records.values()), reached[-1]
            region.drain()
            assert not client._loop._dispatcher.active
            region.buffer[:] = bytes(len(region.buffer))


def test_rails_pair_by_subnet_and_skip_what_is_down(fabric, store, records):
    def on(address, **state):
        return Adapter([(f"::ffff:{address}", ROCE_V2)], **state)

    fabric.adapters = {"s0": on("10.0.0.1"), "s1": on("10.1.0.1"), "s2": on("10.2.0.1")}
    with ExpertServer(store) as server:
        fabric.adapters["s0"].up = False
        fabric.adapters = {
            "a": on("192.168.0.2"),
            "b": on("10.2.0.2"),
            "c": on("10.1.0.2"),
            "d": on("10.1.0.3", up=False),
        }
        with ExpertClient(server.address) as client:
            assert client.fetch(0, 0) == records[0, 0]
            routes = {
                pair.context.adapter.gids[0][0]: pair.attributes.ah_attr.gr.dgid[-9:]
                for pair in fabric.pairs.values()
                if not pair.attributes.qp_access_flags
            }
    assert routes == {"::ffff:10.1.0.2": "0a01:0001", "::ffff:10.2.0.2": "0a02:0001"}


def test_a_slot_is_reused_only_after_its_queue_pair_is_drained(fabric, store, records):
    with reading(store, timeout=0.5) as (client, region):
        [stuck] = [pair for pair in fabric.pairs.values() if not pair.attributes.qp_access_flags]
        fabric.holding = True
        with pytest.raises(PeerError, match="timed out"):
            client.read([(0, 0)], into=region).wait()
        assert (stuck.failed, len(stuck.held), len(stuck.setup.scq.statuses)) == (True, 0, 0)
        # The client dials again at once, and the fabric holds the READ that probes the new link.
        eventually(lambda: any(pair.held for pair in list(fabric.pairs.values())))
        fabric.let_go()
        client.read([(1, 1)], into=region).wait()
        stuck.deliver()
        assert region.record(0) == records[1, 1]


def test_fork_protection_refuses_shared_pages(fabric, store, records):
    fabric.fork_protection = 1
    with reading(store) as (client, _):
        with pytest.raises(ValueError, match="page boundary"):
            client.register(memoryview(mmap.mmap(-1, 16384))[2048:])
        assert client.fetch(0, 0) == records[0, 0]


def test_a_low_memlock_limit_names_the_bytes_and_the_cure(fabric, store, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4096, 4096))
    fabric.adapters["far"].pin_errno = errno.ENOMEM
    with pytest.raises(OSError, match=r"pin 65536 bytes.*limit of 4096.*`ulimit -l \d+`"):
        ExpertServer(store, rails=["far"])
    with ExpertServer(store) as server:
        assert server.rails == []
        assert "ulimit -l" in server.no_verbs_reason


@pytest.mark.parametrize(
    ("adapters", "serving", "reason"),
    [
        ({}, (), "this host has no RDMA device"),
        ({"a": Adapter(up=False)}, (), "a has no active port"),
        ({"a": infiniband(2, up=False)}, (), "a has no active port"),
        ({"a": infiniband(2, sm_lid=0)}, (), "a has no LID: on InfiniBand, a subnet manager"),
        ({"a": infiniband(0)}, (), "a has no LID"),
        ({"a": infiniband(0xFFFF)}, (), "a has no LID"),
        ({"a": Adapter([("fd00::1", ROCE_V1)])}, (), "a has no RoCE v2 GID"),
        ({"a": Adapter()}, None, "the server has no working RDMA device"),
    ],
)
def test_auto_says_why_and_verbs_never_falls_back(
    fabric, store, records, caplog, adapters, serving, reason
):
    fabric.adapters = adapters
    with ExpertServer(store, rails=serving) as server:
        with ExpertClient(server.address) as client:
            assert (client.transport, client.fetch(0, 0)) == ("tcp", records[0, 0])
        assert f"using TCP, not verbs: {reason}" in caplog.text
        with pytest.raises(PeerError, match=reason):
            ExpertClient(server.address, "verbs")


def test_of_over_eight_devices_the_best_are_kept_and_the_rest_closed(fabric, store, caplog):
    fabric.adapters = {f"ndr{n}": infiniband(2 + n, active_speed=128) for n in range(1, 8)} | {
        "down": Adapter(up=False),
        "ndr0": infiniband(2, active_speed=128, active_width=16),  # two lanes
        "roce0": Adapter(active_width=1),
        "roce1": Adapter(),
        "storage": infiniband(2, sm_lid=7, active_speed=16),
    }
    with ExpertServer(store) as server:
        assert server.rails == ["roce1", *(f"ndr{n}" for n in range(1, 7)), "storage"]
        assert len(fabric.contexts) == 8
    assert "8 of this host's 11 RDMA devices, and leaving out ndr0, ndr7, roce0" in caplog.text
    assert "--rail" in caplog.text


def test_a_device_that_is_left_out_can_be_named(fabric, store, records, caplog):
    fabric.adapters = {f"mlx5_{n}": Adapter() for n in range(10)}
    with reading(store, serving=["mlx5_9"], rails=["mlx5_8"]) as (client, _):
        assert client.fetch(0, 1) == records[0, 1]
    assert "leaving out" not in caplog.text


@pytest.mark.parametrize("step", ["PD", "CQ", "QP"])
def test_a_device_that_fails_halfway_leaves_nothing_open(fabric, store, monkeypatch, step):
    def fail(*_):
        raise fabric.Error("out of memory")

    monkeypatch.setattr(fabric, step, fail)
    with ExpertServer(store) as server, ExpertClient(server.address) as client:
        assert client.transport == "tcp"
        assert (len(fabric.contexts), len(fabric.queues)) == (len(server.rails), 0)


def test_a_named_device_that_is_down_closes_those_before_it(fabric, store):
    fabric.adapters["far"].up = False
    with pytest.raises(PeerError, match="far has no active port"):
        ExpertServer(store, rails=["near", "far"])
    assert not fabric.contexts


def test_a_mistyped_device_lists_the_real_ones(fabric, store):
    with pytest.raises(PeerError, match="no RDMA device nera, only far, near"):
        ExpertServer(store, rails=["nera"])


@pytest.mark.parametrize(
    ("regions", "ack", "cause"),
    [
        ("01000000" + "00" * 12, "", "has 1 regions, and the manifest 2"),
        ("02000000" + "ff" * 24, "", "past the end"),
        ("02000000" + "00" * 24, "03", "status 3"),
    ],
)
def test_bad_handshakes(fabric, regions, ack, cause):
    def script(sock):
        sock.sendall(frame(samples.NVFP4_MANIFEST))
        sock.sendall(bytes.fromhex("01" + "11" * 24 + regions + ack))
        receive(sock, 100)

    with scripted_server(script) as address, pytest.raises(PeerError, match=cause):
        ExpertClient(address, "verbs")


@pytest.mark.integration
def test_looking_for_devices_leaves_the_programs_logging_alone():
    program = (
        "import logging; from tests.rdma.hosts import device_names; device_names(); "
        "print(logging.root.handlers, logging.root.level)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 30\n"
