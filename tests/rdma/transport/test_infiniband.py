"""InfiniBand, and hosts that have both link layers, against the stand-in for pyverbs."""

from contextlib import contextmanager

import pytest

from slotwise.rdma import (
    ExpertClient,
    ExpertServer,
    PeerError,
    WeightClient,
    WeightServer,
    protocol,
)
from tests.rdma import samples
from tests.rdma.fake_verbs import Adapter, infiniband
from tests.rdma.raw_peers import eventually, frame, receive, scripted_server


@pytest.fixture
def connect(fabric, store, records):
    """Reads every record from a server with the adapters `far`, on a host with `near`."""

    @contextmanager
    def connect(near, far, rails=(), **serving):
        fabric.adapters = far
        with ExpertServer(store, **serving) as server:
            fabric.adapters = near
            with ExpertClient(server.address, rails=rails) as client:
                assert {key: client.fetch(*key) for key in records} == records
                yield client

    return connect


def used(adapters):
    return [name for name, adapter in adapters.items() if adapter.reads]


@pytest.mark.parametrize("far", [{}, {"lmc": 2}, {"grh_required": True}], ids=str)
def test_each_end_sends_to_the_others_lid(fabric, connect, far):
    near, far = {"a": infiniband(0x104, mtu=2048)}, {"b": infiniband(0xBFFC, **far)}
    with connect(near, far, service_level=3) as client:
        assert client.transport == "verbs"
        ends = [pair.attributes for pair in fabric.pairs.values()]
    assert [end.ah_attr.dlid for end in ends] == [0x104, 0xBFFC]
    assert {(end.ah_attr.sl, end.ah_attr.gr.sgid_index, end.path_mtu) for end in ends} == {
        (3, 0, 4)
    }


def test_weights_are_read_too(fabric, tmp_path):
    folder = samples.write_safetensors(tmp_path / "model.safetensors", {"w": ("U8", [2], b"hi")})
    fabric.adapters = {"a": infiniband(2)}
    with (
        WeightServer(folder) as server,
        WeightClient(server.address, folder.name, "verbs") as client,
    ):
        assert bytes(client.load()["w"]) == b"hi"


def test_a_wrong_lid_fails_the_probe_and_falls_back(connect, monkeypatch):
    monkeypatch.setattr(protocol, "read_lids", lambda read, count: read(2) and [4])
    with connect({"a": infiniband(2)}, {"b": infiniband(3)}) as client:
        assert (client.transport, "is silent" in client.fallback_reason) == ("tcp", True)


def test_a_new_lid_is_found_by_connecting_again(fabric, connect, records):
    far = infiniband(3)
    with connect({"a": infiniband(2)}, {"b": far}) as client:
        far.lid = 30
        assert client.fetch(1, 1) == records[1, 1]
        eventually(lambda: len(fabric.pairs) == 2)
        assert [pair.attributes.ah_attr.dlid for pair in fabric.pairs.values()] == [2, 30]


@pytest.mark.parametrize(
    ("near", "far", "rails", "reason"),
    [
        (infiniband(2), Adapter(), (), "a is InfiniBand, and its peer has no LID"),
        (Adapter(), infiniband(3), (), "a is RoCE, and its peer is InfiniBand"),
        (infiniband(2), Adapter(), ["a"], "the server has no InfiniBand rail for a"),
        (infiniband(2), infiniband(3, "fec0"), (), "fe80::/64, and its peer is on fec0::/64"),
        (infiniband(2), infiniband(3, "fec0"), ["a"], "fe80::/64, and its peer is on fec0::/64"),
        (infiniband(2), infiniband(3, network="storage"), (), "a: the server is silent"),
    ],
)
def test_ports_that_cannot_meet_fall_back(fabric, connect, near, far, rails, reason):
    with connect({"a": near}, {"b": far}, rails) as client:
        assert (client.transport, len(fabric.contexts)) == ("tcp", 1)
        assert reason in client.fallback_reason


@pytest.mark.parametrize("rails", [(), ["a", "b"], ["b", "a"], ["a"], ["b"]], ids=str)
def test_rails_pair_within_their_link_layer(connect, caplog, rails):
    near = {"a": infiniband(2), "b": Adapter()}
    with connect(near, {"a": Adapter(), "b": infiniband(3)}, rails):
        assert used(near) == sorted(rails or near)
    assert not caplog.text


def test_a_device_that_can_never_pair_is_closed(fabric, connect):
    near = {"a": infiniband(2), "b": Adapter()}
    with connect(near, {"a": Adapter(), "b": Adapter()}):
        assert near["a"] not in [context.adapter for context in fabric.contexts]


@pytest.mark.parametrize(
    ("storage", "names", "rails"),
    [
        ({"prefix": "fec0"}, "ab", ()),
        ({"sm_lid": 7}, "ab", ()),
        ({}, "bc", ()),
        ({}, "ab", ["b", "a"]),
    ],
    ids=["prefix", "subnet manager", "device name", "named"],
)
def test_two_fabrics_are_told_apart(connect, caplog, storage, names, rails):
    storage = storage | {"network": "storage"}
    near = {"a": infiniband(2, **storage), "b": infiniband(2)}
    far = dict(zip(names, [infiniband(3), infiniband(3, **storage)], strict=True))
    with connect(near, far, rails):
        assert used(near) == ["a", "b"]
    assert not caplog.text


def test_roce_goes_on_when_infiniband_passes_nothing(connect, caplog):
    near = {"a": infiniband(2), "b": Adapter()}
    with connect(near, {"a": infiniband(3, network="storage"), "b": Adapter()}) as client:
        assert (client.transport, used(near)) == ("verbs", ["b"])
    assert "a: the server is silent" in caplog.text


@pytest.mark.parametrize(("rail", "port"), [("a", 2), ("a:1", 1)])
def test_a_device_with_both_kinds_of_port_prefers_roce(fabric, connect, rail, port):
    near = {"a": infiniband(2, second_port=Adapter())}
    with connect(near, {"a": infiniband(3), "b": Adapter()}, [rail]) as client:
        [ours] = [pair for pair in fabric.pairs.values() if pair.context.adapter is near["a"]]
        assert (client.transport, ours.attributes.port_num) == ("verbs", port)


def test_an_upstream_server_is_not_read_over_infiniband(fabric):
    def upstream(sock):
        sock.sendall(frame(samples.NVFP4_MANIFEST))
        sock.sendall(bytes.fromhex("01" + "11" * 24 + "02000000" + "00" * 24))
        receive(sock, 100)

    fabric.adapters = {"a": infiniband(2)}
    with scripted_server(upstream) as address, pytest.raises(PeerError, match="peer has no LID"):
        ExpertClient(address, "verbs")
