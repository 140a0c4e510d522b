"""Reads go to the replica that delivers. At `CRAWL`, a record would outlast the default timeout."""

import itertools
import math
import random
import shutil

import pytest

from slotwise.rdma import ExpertClient, ExpertServer
from slotwise.rdma.client import replica
from slotwise.rdma.transport.verbs import pyverbs_api
from tests.rdma import fake_verbs, samples
from tests.rdma.client.test_guards import upstream
from tests.rdma.proxy import Throttle
from tests.rdma.raw_peers import eventually

pytestmark = pytest.mark.integration

CRAWL, SLOW, FAST = 50e3, 500e3, math.inf
STRIDE = 772 << 10


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    return samples.make_store(tmp_path_factory.mktemp("large"), layers=1, inter=256, hidden=512)


@pytest.fixture(scope="module")
def large_records(large_store):
    return samples.stored_records(large_store)


@pytest.fixture
def replicas(tcp, large_store):
    """A client, and its servers' proxies. Its first read goes to the first of them."""

    def start(*rates, store=large_store, **options):
        proxies = [tcp.enter_context(Throttle(tcp.expert_server(store), rate)) for rate in rates]
        return tcp.experts(proxies, **options), *proxies

    return start


def fetch_each(client, records, times=1):
    for key in list(records) * times:
        assert client.fetch(*key) == records[key]


@pytest.mark.parametrize("rate", [CRAWL, SLOW])
def test_even_the_first_read_leaves_a_slow_replica(replicas, large_records, rate, caplog):
    client, slow, fast = replicas(rate, FAST)
    fetch_each(client, large_records, times=4)
    assert fast.relayed > 15 * STRIDE
    assert f"{slow.address} is slow; its reads go to {fast.address}" in caplog.text


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_batch_leaves_slow_replicas_with_nobody_waiting(replicas, large_records, prefetch):
    client, *_ = replicas(CRAWL, CRAWL, FAST)
    keys, memory = list(large_records) * 6, bytearray(24 * STRIDE)
    transfer = client.read(keys, into=client.register(memory), prefetch=prefetch)
    expected = b"".join(large_records.values()) * 6
    eventually(lambda: memory == expected)
    transfer.wait()


def test_a_replica_that_turns_slow_loses_its_work_until_it_recovers(replicas, large_records):
    client, one, other = replicas(FAST, FAST)
    fetch_each(client, large_records, times=2)
    one.rate = CRAWL
    fetch_each(client, large_records, times=4)
    one.rate, before = FAST, one.relayed
    eventually(lambda: fetch_each(client, large_records) or one.relayed > before + 8 * STRIDE)
    other.rate = CRAWL
    fetch_each(client, large_records, times=2)


def test_an_ejected_replica_is_tried_at_once_if_the_other_turns_slow(
    replicas, large_records, monkeypatch
):
    monkeypatch.setattr(replica, "FIRST_EJECTION", math.inf)
    client, one, other = replicas(CRAWL, FAST)
    fetch_each(client, large_records)
    eventually(lambda: one.connections > 1)
    one.rate, other.rate = FAST, CRAWL
    fetch_each(client, large_records)


def test_short_reads_leave_a_slow_replica_too(replicas, store, records, monkeypatch):
    """Each is over before a tick can catch it in flight."""
    monkeypatch.setattr(replica, "FIRST_EJECTION", math.inf)
    client, slow, fast = replicas(200e3, FAST, store=store)
    fetch_each(client, records, times=25)
    assert slow.relayed < fast.relayed / 2


def test_weights_leave_a_slow_replica(tcp, tmp_path):
    data = random.Random(0).randbytes(16 << 20)
    folder = samples.write_safetensors(
        tmp_path / "m/model.safetensors", {"w": ("U8", [len(data)], data)}
    )
    one, other = (tcp.enter_context(Throttle(tcp.weight_server(folder))) for _ in range(2))
    client = tcp.weights([one, other], "m")
    for one.rate, other.rate in [(CRAWL, FAST), (FAST, CRAWL)]:
        assert client.load()["w"].numpy().tobytes() == data


def test_a_lone_slow_server_keeps_its_connection(replicas, large_records):
    client, slow = replicas(2 * SLOW)
    assert client.fetch(0, 1) == large_records[0, 1]
    assert slow.connections == 1


def test_a_read_goes_back_if_the_other_replica_is_slower_still(replicas, large_records):
    client, *_ = replicas(2 * SLOW, CRAWL)
    assert client.fetch(0, 1) == large_records[0, 1]


@pytest.mark.timeout(120)
def test_a_read_that_has_been_to_every_replica_may_still_move(monkeypatch):
    """The timeout is too long for silence alone to move it."""
    monkeypatch.setattr(replica, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(replica, "_SLOWDOWN", 1.5)
    tries = itertools.count(1)

    def reply(sock, key):
        if next(tries) > 3:
            sock.sendall(b"\0" + samples.nvfp4_record(*key))

    with (
        upstream(reply) as one,
        upstream(reply) as other,
        ExpertClient([one, other], "tcp", timeout=600) as client,
    ):
        assert client.fetch(0, 1) == samples.nvfp4_record(0, 1)


@pytest.mark.parametrize(("rate", "times"), [(8 * SLOW, 2), (FAST, 25)])
def test_equal_replicas_share_the_load(replicas, large_records, rate, times):
    client, *proxies = replicas(rate, rate)

    def shared():
        before = [proxy.relayed for proxy in proxies]
        fetch_each(client, large_records, times)
        shares = (proxy.relayed - earlier for proxy, earlier in zip(proxies, before, strict=True))
        return min(shares) > 1.5 * times * STRIDE

    eventually(shared)  # on a busy machine, one of them may really be slow for a while


def test_a_slow_replica_still_serves_what_the_fast_one_has_damaged(
    tcp, large_store, large_records, tmp_path
):
    damaged = tcp.expert_server(shutil.copytree(large_store, tmp_path / "copy"))
    samples.rot(next(tmp_path.glob("copy/*.xpr")), 5000)
    slow = tcp.enter_context(Throttle(tcp.expert_server(large_store), 2 * SLOW))
    assert tcp.experts([slow, damaged]).fetch(0, 0) == large_records[0, 0]


def test_a_slow_server_keeps_the_shard_that_no_other_has(tcp, large_store, large_records):
    whole = tcp.enter_context(Throttle(tcp.expert_server(large_store), 2 * SLOW))
    client = tcp.experts([whole, tcp.expert_server(large_store, shard="1/2")])
    assert client.fetch(0, 0) == large_records[0, 0]
    assert whole.connections == 1


@pytest.mark.timeout(60)
def test_reads_leave_a_stalled_replica_over_verbs(store, records, monkeypatch):
    """The timeout is too long for silence alone to move them."""
    fabric = fake_verbs.Fabric({"only": fake_verbs.Adapter()})
    monkeypatch.setattr(pyverbs_api, "load", lambda: fabric)
    with (
        ExpertServer(store) as one,
        ExpertServer(store) as other,
        ExpertClient([one.address, other.address], "verbs", timeout=600) as client,
    ):
        [rail] = client._loop._replicas[0].link.rails
        stalled = fabric.pairs[rail.pair.params.qpn]
        stalled.post_send = stalled.held.append
        stalled.deliver = lambda: None
        fetch_each(client, records)
        assert stalled.held
