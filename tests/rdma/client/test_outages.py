"""With `outage_timeout`, reads wait for a shard whose servers have all gone."""

import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slotwise.rdma import ExpertCache, PeerError
from tests.rdma import hosts, samples

TIMEOUT = 4 if hosts.IN_GUEST else 1  # a first handshake there can take over a second
WAITING = {"timeout": TIMEOUT, "outage_timeout": math.inf}
BEGAN, GOES_ON, ENDED = "has been unavailable", "is still unavailable", "is back after"
pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def threads():
    """Ask for it before the clients, whose closing ends any call that still waits."""
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def logged(caplog):
    def logged(words, times=1):
        while caplog.text.count(words) < times:
            time.sleep(0.02)

    return logged


def visit(cache, layer, experts, guesses=()):
    """The records that the layer computes on."""
    seen = {}

    def compute(wave):
        seen.update({(layer, e): cache.records[slot].numpy().tobytes() for e, slot in wave.items()})

    cache.visit(layer, dict.fromkeys(experts, 1), compute, guesses)
    return seen


def test_each_rank_waits_for_a_shard_and_logs_it(threads, peers, store, records, logged, caplog):
    alive, lost = (peers.expert_server(store, shard=f"{index}/2") for index in range(2))
    ranks = [ExpertCache(peers.experts([alive, lost], **WAITING), 2) for _ in range(2)]
    lost.close()
    visits = [threads.submit(visit, cache, 0, range(r, 4, 2)) for r, cache in enumerate(ranks)]
    logged(GOES_ON, times=4)
    assert not any(each.done() for each in visits)
    peers.expert_server(store, lost.address, shard="1/2")
    assert visits[0].result() | visits[1].result() == {(0, e): records[0, e] for e in range(4)}
    logged(ENDED, times=2)
    assert caplog.text.count(BEGAN) == caplog.text.count(ENDED) == 2
    for record in caplog.records:
        assert record.levelname == "WARNING"
        assert "shard 1/2" in record.message
        assert lost.address in record.message


@pytest.mark.integration
def test_a_prefetch_that_is_needed_waits_and_one_that_is_not_holds_up_nothing(
    threads, tcp, store, records, logged
):
    with hosts.ServerProcess("serve-experts", store, "--shard", "1/2") as paused:
        client = tcp.experts([tcp.expert_server(store, shard="0/2"), paused], **WAITING)
        cache = ExpertCache(client, 4)
        paused.pause()
        assert visit(cache, 0, [0], guesses=[(1, 2), (1, 3)]) == {(0, 0): records[0, 0]}
        assert visit(cache, 0, [1], guesses=[(1, 2)]) == {(0, 1): records[0, 1]}
        waiting = threads.submit(visit, cache, 1, [2])
        logged(GOES_ON, times=2)
        paused.process.send_signal(signal.SIGCONT)
        assert waiting.result() == {(1, 2): records[1, 2]}
        assert cache.counters().demand_misses == 2
        logged(ENDED)


@pytest.mark.integration
def test_a_silent_connection_is_given_up_for_a_new_one(threads, tcp, store, records, logged):
    """As when a host loses power, and closes nothing."""
    with hosts.ServerProcess("serve-experts", store) as paused:
        client = tcp.experts(paused, **WAITING)
        paused.pause()
        waiting = threads.submit(client.fetch, 1, 2)
        logged("no manifest came")
        paused.kill()
        paused.start()
        assert waiting.result() == records[1, 2]


def test_another_store_is_never_read(threads, peers, store, records, logged, tmp_path):
    server = peers.expert_server(store)
    client = peers.experts(server, **WAITING)
    server.close()
    other = peers.expert_server(samples.make_store(tmp_path, seed=1), server.address)
    waiting = threads.submit(client.fetch, 0, 0)
    logged("files have changed", times=2)
    other.close()
    peers.expert_server(store, server.address)
    assert waiting.result() == records[0, 0]


def test_the_wait_ends_at_its_limit(peers, store, caplog):
    server = peers.expert_server(store)
    client = peers.experts(server, timeout=TIMEOUT, outage_timeout=(limit := 2.5 * TIMEOUT))
    server.close()
    with pytest.raises(PeerError, match=f"no read landed in {limit:g} s .*refused"):
        client.fetch(0, 0)
    assert f"for up to {limit:g} s" in caplog.text


def test_closing_ends_the_wait(threads, peers, store, logged):
    server = peers.expert_server(store)
    client = peers.experts(server, **WAITING)
    server.close()
    waiting = threads.submit(client.fetch, 0, 0)
    logged(BEGAN)
    client.close()
    with pytest.raises(PeerError, match="the client is closed"):
        waiting.result()


@pytest.mark.parametrize("after", [0.2, 1.5], ids=["in flight", "unsent"])
@pytest.mark.integration
def test_ctrl_c_ends_the_wait(tcp, store, after):
    with hosts.ServerProcess("serve-experts", store) as paused:
        client = tcp.experts(paused, **WAITING)
        paused.pause()
        # A script's background job ignores SIGINT.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        tcp.callback(signal.signal, signal.SIGINT, before)
        threading.Timer(after, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            client.fetch(0, 0)


@pytest.mark.integration
def test_a_region_drains_in_an_outage(tcp, store):
    with hosts.ServerProcess("serve-experts", store) as paused:
        client = tcp.experts(paused, **WAITING)
        region = client.register(bytearray(client.record_stride))
        paused.pause()
        transfer = client.read([(0, 0)], region)
        region.drain()
        with pytest.raises(PeerError, match="timed out"):
            transfer.wait()


@pytest.mark.parametrize("limit", [-1, math.nan, "60", None])
def test_a_limit_is_a_number_of_seconds(tcp, store, limit):
    with pytest.raises(ValueError, match="outage_timeout is a number of seconds"):
        tcp.experts(tcp.expert_server(store), outage_timeout=limit)
