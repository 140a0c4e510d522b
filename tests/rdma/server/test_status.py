"""`slotwise status`, against each kind of server."""

import json
import os
import re
import shutil
import threading

import pytest
from typer.testing import CliRunner

from slotwise.rdma import ExpertClient, ExpertServer, PeerError
from slotwise.rdma.transport.tls import server_context
from slotwise.rdma.transport.verbs import devices, pyverbs_api
from slotwise.serving.cli import app
from tests.certificates import mutual_tls
from tests.rdma import hosts, samples
from tests.rdma.fake_verbs import Adapter, Fabric
from tests.rdma.raw_peers import eventually, frame, receive, scripted_server


def status(*arguments):
    run = CliRunner().invoke(app, ["status", "--timeout", "20", *arguments], catch_exceptions=False)
    return run.exit_code, json.loads(run.stdout) if "--json" in arguments else run.stdout


def test_one_shard_and_a_weight_server(tcp, store):
    shards = [tcp.expert_server(store, shard=f"{number}/2") for number in range(2)]
    weights = tcp.weight_server(store.parent / "model")
    experts = tcp.experts(shards)
    for key in (0, 0), (0, 2), (1, 3):
        experts.fetch(*key)
    tcp.weights(weights, "model").load("model.norm.weight")
    with pytest.raises(PeerError):
        tcp.weights(weights, "other")
    eventually(lambda: shards[1].status().tcp_bytes_served == 2 * 8192)
    eventually(lambda: weights.status().tcp_bytes_served)
    code, (first, second) = status(shards[1].address, weights.address, "--json")
    assert (code, first.pop("uptime_seconds") > 0) == (0, True)
    assert first == {
        "address": shards[1].address,
        "healthy": True,
        "kind": "experts",
        "models": [{"name": "model", "revision": None, "bytes": 4 * 8192}],
        "shard": "1/2",
        "experts": [2, 4],
        "skipped": [],
        "damage": [],
        "rails": {},
        "no_verbs_reason": "verbs were not asked for",
        "clients": {"tcp": 1, "verbs": 0},
        "max_connections": 256,
        "full": False,
        "tcp_bytes_served": 2 * 8192,
        "errors": {"not_allowed": 0, "full": 0, "not_served": 0, "refused_read": 0, "dropped": 0},
        "last_error": None,
    }
    assert (second["kind"], second["shard"], second["tcp_bytes_served"]) == ("weights", None, 80)
    _, text = status(f"{shards[1].address},{weights.address}")
    assert [line for line in text.splitlines() if "uptime" not in line] == [
        f"{shards[1].address}: expert server, healthy",
        "  holds      model, 32.8 kB",
        "  shard      1/2, experts 2 to 3",
        "  transport  TCP only: verbs were not asked for",
        "  clients    1 (tcp: 1), of at most 256",
        "  served     16.4 kB over TCP",
        "  errors     0",
        "",
        f"{weights.address}: weight server, healthy",
        f"  holds      model, {second['models'][0]['bytes'] / 1000:.1f} kB",
        "  transport  TCP only: verbs were not asked for",
        "  clients    1 (tcp: 1), of at most 256",
        "  served     80 bytes over TCP",
        "  errors     1 (not_served: 1)",
        "  last error refused 127.0.0.1: 'other' is not served here; the server has model",
    ]


def test_rdma_reads_are_said_to_be_unseen(store, monkeypatch):
    fabric = Fabric({"near": Adapter(), "far": Adapter(), "spare": Adapter()})
    monkeypatch.setattr(pyverbs_api, "load", lambda: fabric)
    monkeypatch.setattr(devices, "in_our_namespace", lambda *_: True)
    with (
        ExpertServer(store, rails=["far", "spare"]) as server,
        ExpertClient(server.address, "verbs", rails=["near"]) as client,
    ):
        client.fetch(0, 0)
        fabric.adapters["spare"].up = False
        code, text = status(server.address)
    assert code == 0
    assert "verbs (far, spare is down) and TCP\n  clients    1 (verbs: 1)" in text
    assert "0 bytes over TCP; a server does not see RDMA READs" in text


def test_a_full_server_is_healthy(tcp, store):
    server = tcp.expert_server(store, max_connections=1)
    tcp.experts(server).fetch(0, 0)
    code, text = status(server.address)
    assert (code, text.splitlines()[0]) == (
        0,
        f"{server.address}: expert server, healthy, but full",
    )


def test_a_store_that_was_cut_short_is_not(tcp, store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store")
    server = tcp.expert_server(copy)
    os.truncate(path := min(copy.glob("*.xpr")), 8192)
    with pytest.raises(PeerError, match="cut short"):
        tcp.experts(server).fetch(0, 1)
    code, [answer] = status(server.address, "--json")
    assert (code, answer["healthy"], answer["damage"]) == (1, False, [f"{path} was cut short"])
    assert answer["errors"]["refused_read"] == 1


def test_one_server_that_is_down_fails_the_check_and_hides_no_other(tcp, store):
    with hosts.reserve_port() as port:
        code, (down, up) = status(
            hosts.address_of(port), tcp.expert_server(store).address, "--json"
        )
    assert (code, down["healthy"], up["healthy"]) == (1, False, True)
    assert down["error"] == "cannot connect: Connection refused"


def test_all_are_asked_at_once_and_their_text_stays_text():
    both = threading.Barrier(2)
    reply = {"kind": "weights", "models": [{"name": "\x1b[2J\n", "revision": None, "bytes": 1}]}

    def script(sock):
        receive(sock, 8)
        both.wait(20)
        sock.sendall(frame({"slotwise_status": reply}))

    with scripted_server(script) as one, scripted_server(script) as other:
        code, text = status(one, other)
    assert (code, text.count(r"\x1b[2J\n, 1 byte")) == (0, 2)


def test_an_expert_server_that_knows_no_status_shows_its_manifest():
    """It closes on the request's unread bytes, and the reset cuts a long manifest short."""

    def script(sock):
        sock.sendall(frame(samples.NVFP4_MANIFEST | {"padding": " " * (2 << 20)}))
        if receive(sock, 1) == b"\0":
            receive(sock, 8)

    with scripted_server(script) as address:
        assert status(address) == (
            0,
            f"{address}: expert server, healthy\n"
            "  holds      NVFP4 store, 98.3 kB\n"
            "  shard      0/1, experts 0 to 2\n"
            "  counters   none: it is Metrale's server, or an older one\n",
        )
        [answer] = status(address, "--json")[1]
    assert [answer[key] for key in ("clients", "tcp_bytes_served", "errors")] == [None] * 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "it hung up: .* Metrale's or an older server"),
        (b"HTTP/1.1 400", "outside 1 to"),
        (frame({"slotwise_status": {"kind": "toaster"}}), "not valid"),
    ],
)
def test_what_gives_no_status_is_not_healthy(reply, cause):
    def script(sock):
        receive(sock, 8)
        sock.sendall(reply)

    with scripted_server(script) as address:
        code, text = status(address)
    assert code == 1
    assert re.match(f"{address}: no status: .*{cause}", text)


def test_a_silent_server_times_out():
    with scripted_server(lambda sock: receive(sock, 9)) as address:
        assert status(address, "--timeout", "0.2")[0] == 1


@pytest.mark.integration
def test_tls(tcp, store, tmp_path):
    ours, (cert, key, authority) = mutual_tls(tmp_path)
    server = tcp.expert_server(store, tls=server_context(*ours))
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-ca", authority]
    assert [status(server.address, *some)[0] for some in (flags, flags[4:], [])] == [0, 1, 1]
