"""Our clients, against upstream's servers and against slow, broken and lying ones."""

import os
import ssl
import struct
import threading
import time
from contextlib import contextmanager

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError, WeightClient, WeightServer
from tests.interrupts import interrupt, spread
from tests.rdma.raw_peers import eventually, frame, receive, receive_frame, scripted_server
from tests.rdma.samples import NVFP4_MANIFEST, nvfp4_record


def upstream(reply=lambda sock, key: sock.sendall(b"\0" + nvfp4_record(*key))):
    def script(sock):
        sock.sendall(frame(NVFP4_MANIFEST))
        if receive(sock, 1) == b"\0":
            while request := receive(sock, 8):
                reply(sock, struct.unpack("<II", request))

    return scripted_server(script)


@contextmanager
def reading(server, slots=1, timeout=10):
    with server as address, ExpertClient(address, "tcp", timeout) as client:
        yield client, client.register(bytearray(slots * 16384))


def test_an_upstream_server_over_tcp():
    with reading(upstream()) as (client, _):
        assert client.fetch(1, 2) == nvfp4_record(1, 2)


def test_a_refusal_fails_one_transfer_and_keeps_the_stream_in_step():
    def reply(sock, key):
        sock.sendall(b"\x01" if key == (0, 1) else b"\0" + nvfp4_record(*key))

    with reading(upstream(reply), slots=3) as (client, region):
        refused = client.read([(0, 1), (0, 0)], into=region)
        client.read([(1, 1)], into=region, slots=[2]).wait()
        with pytest.raises(PeerError, match="refused a read"):
            refused.wait()
        assert region.record(2) == nvfp4_record(1, 1)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"\x07", "unknown status 7"),
        (b"\0" + nvfp4_record(0, 1), "wrong header"),
        (b"\0" + nvfp4_record(0, 0)[:9000], "timed out"),
    ],
    ids=["status", "identity", "half"],
)
def test_a_bad_reply_publishes_nothing(answer, cause):
    with reading(upstream(lambda sock, key: sock.sendall(answer)), timeout=0.5) as (client, region):
        with pytest.raises(PeerError, match=cause):
            client.read([(0, 0)], into=region).wait()
        assert region.buffer[:256] == bytes(256)
        with pytest.raises(ValueError, match="holds no record"):
            region.record(0)


def test_a_late_reply_does_not_land_in_a_reused_slot():
    release, sent = threading.Event(), threading.Event()

    def reply(sock, key):
        late = key == (0, 0) and release.wait(20)
        try:
            sock.sendall(b"\0" + nvfp4_record(*key))
        finally:
            if late:
                sent.set()

    with reading(upstream(reply), timeout=1) as (client, region):
        start = time.monotonic()
        delayed = client.read([(0, 0)], into=region)
        with pytest.raises(ValueError, match="slot 0 has not ended"):
            client.read([(1, 1)], into=region)
        with pytest.raises(ValueError, match="slot 0 has not ended"):
            region.close()
        with pytest.raises(PeerError, match="timed out"):
            delayed.wait()
        assert 1 <= time.monotonic() - start < 4
        client.read([(1, 1)], into=region).wait()
        release.set()
        assert sent.wait(20)
        client.fetch(1, 2)
        assert region.record(0) == nvfp4_record(1, 1)


def test_a_long_queue_on_a_working_link_does_not_time_out():
    def reply(sock, key):
        time.sleep(0.05)
        sock.sendall(b"\0" + nvfp4_record(*key))

    with reading(upstream(reply), slots=30, timeout=1) as (client, region):
        client.read([(0, 2)] * 30, into=region).wait()
        assert region.record(29) == nvfp4_record(0, 2)


def test_a_connection_cut_in_every_other_record_is_mended():
    served = []

    def reply(sock, key):
        served.append(key)
        sock.sendall((b"\0" + nvfp4_record(*key))[: None if len(served) % 2 == 0 else 5000])
        if len(served) % 2:
            raise OSError

    keys = [(0, 0), (0, 1), (1, 2)]
    with reading(upstream(reply), slots=3) as (client, region):
        client.read(keys, into=region).wait()
        assert region.buffer == b"".join(nvfp4_record(*key) for key in keys)


def test_demand_and_promoted_reads_pass_queued_prefetches():
    gate, order = threading.Event(), []

    def reply(sock, key):
        order.append(key)
        gate.wait(20)
        sock.sendall(b"\0" + nvfp4_record(*key))

    with reading(upstream(reply), slots=103) as (client, region):
        guesses = client.read([(0, 0)] * 100, into=region, prefetch=True)
        eventually(lambda: order)
        promoted = client.read([(0, 1)], into=region, slots=[100], prefetch=True)
        cancelled = client.read([(0, 2)], into=region, slots=[101], prefetch=True)
        demand = client.read([(1, 0)], into=region, slots=[102])
        promoted.promote()
        assert cancelled.cancel()
        assert cancelled.done()
        gate.set()
        for transfer in (guesses, promoted, demand):
            transfer.wait()
        assert not demand.cancel()
        with pytest.raises(PeerError, match="cancelled"):
            cancelled.wait()
    assert order == [(0, 0)] * 16 + [(1, 0), (0, 1)] + [(0, 0)] * 84


def test_closing_ends_a_wait_on_another_thread():
    with reading(upstream(lambda sock, key: None), timeout=600) as (client, region):
        transfer = client.read([(0, 0)], into=region)
        threading.Timer(0.1, client.close).start()
        with pytest.raises(PeerError, match="client is closed"):
            transfer.wait()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.integration
def test_ctrl_c_at_any_point_leaves_the_client_and_its_slots_usable():
    with reading(upstream(), slots=40) as (client, region):

        def work():
            client.read([], into=region)
            client.read([(0, 0)] * 20, into=region, slots=range(20), prefetch=True).promote()
            client.read([(0, 1)] * 20, into=region, slots=range(20, 40), prefetch=True).cancel()
            client.fetch(1, 1)
            region.drain()

        within = ("slotwise.rdma.client",)
        for at in spread(interrupt(work, None, within), visits=1):
            reached = interrupt(work, at, within)
            region.drain()
            client.read([(1, 2), (1, 0)], into=region, slots=[0, 39]).wait()
            assert region.record(39) == nvfp4_record(1, 0), reached[-1]
            eventually(lambda: not client._loop._dispatcher.active)


@pytest.mark.integration
def test_a_forked_child_gets_an_error_and_not_a_hang():
    with reading(upstream()) as (client, _):
        if not (child := os.fork()):
            try:
                client.fetch(0, 0)
            except PeerError as refusal:
                os._exit(7 if "fork" in str(refusal) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    ("hello", "cause"),
    [
        (b"", "no manifest came"),
        (b"\x10\0\0\0{", "timed out"),
        (b"HTTP/1.1 400", "outside 1 to 16777216"),
        (frame(b"[" * 100_000), "not valid"),
        (frame(b'{"x":' + b"[" * 100_000), "not valid"),
        (frame(NVFP4_MANIFEST | {"inter": 2**30}), "over the limit"),
    ],
    ids=["silent", "stalled", "http", "list", "deep", "huge"],
)
def test_bad_hellos(hello, cause):
    def script(sock):
        sock.sendall(hello)
        receive(sock, 1)

    with scripted_server(script) as address, pytest.raises(PeerError, match=cause):
        ExpertClient(address, timeout=0.5)


def weight_server(size, **extra):
    tensor = {"name": "w", "dtype": "U8", "shape": [size], "offset_in_shard": 0, "len": size}
    manifest = {"version": 1, "model_id": "m", "shard_files": ["s"], "shard_lens": [size]}
    manifest["tensors"] = [tensor | {"shard_index": 0, "extra": False}]

    def script(sock):
        receive_frame(sock)
        sock.sendall(frame(manifest | extra))
        receive(sock, 2)

    return scripted_server(script)


def test_an_upstream_weight_server_has_no_tcp_mode():
    with weight_server(8) as address, pytest.raises(PeerError, match="over verbs only"):
        WeightClient(address, "m", "tcp")


def test_a_tensor_larger_than_memory_is_refused():
    with (
        weight_server(2**60, slotwise={"rails": [], "stamp": ""}) as address,
        WeightClient(address, "m", "tcp") as client,
        pytest.raises(PeerError, match=f"need {2**60} bytes"),
    ):
        client.load()


def test_the_wrong_kind_of_server_is_named(store):
    with ExpertServer(store) as server, pytest.raises(PeerError, match="is it a weight server"):
        WeightClient(server.address, "model")
    model = store.parent / "model"
    with WeightServer(model) as server, pytest.raises(PeerError, match="is it an expert server"):
        ExpertClient(server.address, timeout=0.3)
    with pytest.raises(PeerError, match=f"{server.address}: cannot connect: Connection refused"):
        ExpertClient(server.address)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transport": "rdma"}, "auto, verbs, tcp"),
        ({"timeout": 0}, "positive"),
        ({"timeout": None}, "timeout is a positive"),
        ({"address": ("127.0.0.1", 9909)}, "address=.* is not an address"),
        ({"tls": True}, "tls is an ssl.SSLContext"),
        ({"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)}, "tls is a server's context"),
        ({"timeout": float("nan")}, "positive"),
        ({"rails": ["a"] * 9}, "limit of 8"),
        ({"rails": ["a,mtu=1500"]}, "MTU is one of"),
        ({"rails": ["a;b"]}, "not a rail"),
    ],
)
def test_bad_options(store, options, cause):
    with ExpertServer(store) as server, pytest.raises(ValueError, match=cause):
        ExpertClient(**{"address": server.address} | options)
