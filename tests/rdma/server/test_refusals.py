"""Who is told why they are refused, and who leaves no trace."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from slotwise.rdma import (
    ExpertClient,
    ExpertServer,
    PeerError,
    WeightClient,
    WeightServer,
    protocol,
)
from slotwise.rdma.server import listener
from slotwise.rdma.status import ask_status
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Deadline
from slotwise.rdma.transport.tls import client_context, server_context
from tests.certificates import mutual_tls
from tests.rdma import samples
from tests.rdma.raw_peers import (
    dial,
    eventually,
    frame,
    probe,
    receive,
    scripted_server,
)


def errors(server):
    return {kind: count for kind, count in server.status().errors.items() if count}


@pytest.fixture(scope="module", params=["plain", "tls"])
def tls(request, tmp_path_factory):
    """The server's context, and the client's."""
    if request.param == "plain":
        return None, None
    server, client = mutual_tls(tmp_path_factory.mktemp("tls"))
    return server_context(*server), client_context(*client)


@pytest.fixture(params=["experts", "weights"])
def one_place(request, store, tls):
    """A server that admits one client, and what connects one."""
    options = {"rails": None, "max_connections": 1, "tls": tls[0]}
    if request.param == "experts":
        with ExpertServer(store, **options) as server:
            yield server, lambda: ExpertClient(server.address, "tcp", tls=tls[1])
    else:
        with WeightServer(store.parent / "model", **options) as server:
            yield server, lambda: WeightClient(server.address, "model", "tcp", tls=tls[1])


@pytest.mark.integration
def test_a_full_server_says_so_and_logs_it_once(one_place, caplog):
    server, connect = one_place
    with connect():
        for _ in range(2):
            with pytest.raises(PeerError, match=r"the server is full, at --max-connections 1$"):
                connect()
    assert errors(server) == {"full": 2}
    assert caplog.messages == ["refused 127.0.0.1: the server is full, at --max-connections 1"]


@pytest.mark.parametrize("full", [False, True], ids=["idle", "full"])
@pytest.mark.integration
def test_probes_and_status_calls_leave_no_trace(one_place, tls, full, caplog):
    server, connect = one_place
    with ExitStack() as clients:
        if full:
            clients.enter_context(connect())
            eventually(lambda: server.status().clients["tcp"])
        probe(server.address)
        status = ask_status(Address.parse(server.address, 0), Deadline(20), tls[1])
        assert status.clients == {"tcp": full, "verbs": 0}
        eventually(lambda: len(server._listener._clients) == full)
        assert server.status().full == full
    assert (errors(server), caplog.messages) == ({}, [])


@pytest.mark.integration
def test_a_client_with_a_strangers_certificate_is_an_error(store, tmp_path):
    (tmp_path / "other").mkdir()
    ours, (*_, authority) = mutual_tls(tmp_path)
    _, (cert, key, _) = mutual_tls(tmp_path / "other")
    with ExpertServer(store, tls=server_context(*ours)) as server:
        with pytest.raises(PeerError):
            ExpertClient(server.address, "tcp", tls=client_context(cert, key, authority))
        eventually(lambda: errors(server) == {"dropped": 1})


def test_an_unknown_name_is_told_the_names(tmp_path):
    for number in range(22):
        samples.write_safetensors(tmp_path / f"a{number:02}" / "adapter_model.safetensors", {})
    with WeightServer(tmp_path) as server:
        cause = r"'b\\n' is not served here; the server has a00, a01, .* a19 and 2 more$"
        with pytest.raises(PeerError, match=cause):
            WeightClient(server.address, "b\n", "tcp")
        assert errors(server) == {"not_served": 1}


def test_a_replica_that_lacks_the_name_is_left_out(tcp, store, tmp_path, caplog):
    servers = [tcp.weight_server(tmp_path), tcp.weight_server(store.parent / "model")]
    assert len(tcp.weights(servers, "model").load()) == 25
    assert "the server has nothing; going on without that server" in caplog.text


def test_an_address_that_is_not_allowed_is_told_nothing(store):
    with WeightServer(store.parent / "model", allow=["10.0.0.0/8"]) as server:
        for request in (frame(b"other"), protocol.STATUS_REQUEST):
            with dial(server.address) as sock:
                sock.sendall(request)
                assert receive(sock, 1) == b""
        assert errors(server) == {"not_allowed": 2}


@pytest.mark.parametrize("kind", ["full", "not_served"])
def test_a_client_that_knows_no_refusals_loses_its_link_and_is_counted(tcp, store, kind):
    """Metrale's and our released clients read a whole frame before they look at it."""
    if kind == "full":
        server, request = tcp.expert_server(store, max_connections=1), b""
        tcp.experts(server)
    else:
        server, request = tcp.weight_server(store.parent / "model"), frame(b"other")
    with dial(server.address) as sock:
        sock.sendall(request)
        [length] = struct.unpack("<I", receive(sock, 4))
        body = receive(sock, length)
    assert (len(body), list(json.loads(body))) == (length - 1, ["slotwise_refusal"])
    assert errors(server) == {kind: 1}


@pytest.mark.parametrize("kind", ["experts", "weights"])
@pytest.mark.integration
def test_a_client_without_tls_is_asked_whether_it_needs_it(tcp, store, tmp_path, kind):
    tls = server_context(*mutual_tls(tmp_path)[0])
    if kind == "experts":  # each end waits for the other to speak, until the server gives up
        connect = partial(tcp.experts, tcp.expert_server(store, tls=tls, handshake_timeout=0.1))
    else:
        connect = partial(tcp.weights, tcp.weight_server(store.parent / "model", tls=tls), "model")
    with pytest.raises(PeerError, match=r"Does it want TLS\?$"):
        connect()


@pytest.mark.integration
def test_a_client_with_tls_is_asked_whether_the_server_uses_it(tcp, store, tmp_path):
    tls = client_context(*mutual_tls(tmp_path)[1])
    with pytest.raises(PeerError, match="does the server use TLS"):
        tcp.experts(tcp.expert_server(store), tls=tls)
    with pytest.raises(PeerError, match="does the server use TLS"):
        tcp.weights(tcp.weight_server(store.parent / "model"), "model", tls=tls)


def test_a_refusal_cannot_drive_the_terminal():
    def script(sock):
        sock.sendall(frame(b'{"slotwise_refusal":"\\u001b[2J\\nfine"} ')[:-1])
        receive(sock, 1)

    with scripted_server(script) as address, pytest.raises(PeerError) as refusal:
        ExpertClient(address, "tcp")
    assert str(refusal.value) == rf"{address}: refused: \x1b[2J\nfine"


def test_a_full_shard_is_not_called_missing(tcp, store):
    shards = [tcp.expert_server(store, shard=f"{i}/2", max_connections=2 - i) for i in range(2)]
    tcp.experts(shards)
    cause = f"^no server gives shard 1/2 just now: {shards[1].address}: refused: the server is full"
    with pytest.raises(PeerError, match=cause):
        tcp.experts(shards)


def test_a_client_in_an_outage_waits_for_a_place(tcp, store, records, monkeypatch):
    server = tcp.expert_server(store)
    client = tcp.experts(server, outage_timeout=60)
    server.close()
    with monkeypatch.context() as patch, ExitStack() as other_client:
        start = listener.Listener.start

        def start_full(self, serve):
            other_client.enter_context(self.counters.admission())
            start(self, serve)

        patch.setattr(listener.Listener, "start", start_full)
        server = tcp.expert_server(store, server.address, max_connections=1)
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(client.fetch, 1, 2)
            eventually(lambda: errors(server).get("full", 0) >= 2)
            other_client.close()
            assert waiting.result() == records[1, 2]


def test_a_flood_gets_only_so_many_threads(store, monkeypatch):
    monkeypatch.setattr(listener, "_SPARE_CONNECTIONS", 1)
    with WeightServer(store.parent / "model", max_connections=1) as server, ExitStack() as held:
        *_, last = (held.enter_context(dial(server.address)) for _ in range(3))
        assert receive(last, 1) == b""
        assert server.status().last_error == "dropped 127.0.0.1: 2 connections are open already"


def test_the_fall_back_to_tcp_is_said_once(tcp, store, caplog):
    servers = [tcp.expert_server(store) for _ in range(3)]
    clients = [tcp.experts(servers, transport="auto") for _ in range(2)]
    assert all(client.fallback_reason for client in clients)
    assert caplog.text.count("using TCP, not verbs") == 1
