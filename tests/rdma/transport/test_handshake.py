"""Each end of each verbs mode, against bytes spelled out here."""

import json
import struct

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError
from slotwise.rdma.transport.verbs import queue_pair
from tests.rdma import samples
from tests.rdma.fake_verbs import Adapter, infiniband
from tests.rdma.raw_peers import dial, frame, receive, receive_frame, scripted_server

ROCE_GID = "00000000 00000000 0000ffff 0a000001"
INFINIBAND_GID = "fe800000 00000000 0002c903 00090102"
PSN, MTU, PRIORITY = "efbe0d00", "00040000", "6a 03"
MODES = pytest.mark.parametrize(
    ("mode", "gid", "request_", "tail"),
    [
        ("01", ROCE_GID, "", ""),
        ("82", ROCE_GID, ROCE_GID + PRIORITY, MTU),
        ("83", INFINIBAND_GID, INFINIBAND_GID + PRIORITY, MTU + "0201"),
    ],
    ids=["01", "82", "83"],
)


@pytest.fixture(autouse=True)
def fixed_psn(monkeypatch):
    monkeypatch.setattr(queue_pair.secrets, "randbits", lambda _: 0xDBEEF)


@MODES
def test_the_clients_bytes(fabric, mode, gid, request_, tail):
    fabric.adapters = {"a": infiniband(0x102) if mode == "83" else Adapter()}
    rail = {"gid": bytes.fromhex(gid).hex(":", 2), "mtu": 1024, "lid": 7 * (mode == "83")}
    rail |= {"traffic_class": 106, "service_level": 3}
    offer = {"slotwise": {"rails": [rail], "stamp": "", "piece_bytes": 1 << 40}}
    expected = bytes.fromhex(f"{mode} 01 {request_} 01 01000000 {PSN} {gid} {tail}")
    heard = []

    def server(sock):
        sock.sendall(frame(samples.NVFP4_MANIFEST | ({} if mode == "01" else offer)))
        sock.sendall(bytes.fromhex(f"01 2a000000 {PSN} {gid} 02000000 {'00' * 24} 01"))
        heard.append(receive(sock, 1000))

    with scripted_server(server) as address, pytest.raises(PeerError, match="status 1"):
        ExpertClient(address, "verbs")
    assert heard == [expected]


@MODES
def test_the_servers_bytes(fabric, store, mode, gid, request_, tail):
    fabric.adapters = {"a": infiniband(0x102) if mode == "83" else Adapter()}
    with ExpertServer(store) as server, dial(server.address) as sock:
        receive_frame(sock)
        sock.sendall(bytes.fromhex(f"{mode} 01 {request_} 01 2a000000 {PSN} {gid} {tail}"))
        regions = b"".join(struct.pack("<QI", at.start, key) for key, at in fabric.regions.items())
        expected = bytes.fromhex(f"01 03000000 {PSN} {gid} 02000000 {regions.hex()} 00")
        assert receive(sock, len(expected)) == expected
        told = fabric.pairs[3].attributes
    settings = {"01": (5, 0, 0), "82": (3, 3, 0), "83": (3, 3, 0x102)}
    assert (told.path_mtu, told.ah_attr.sl, told.ah_attr.dlid) == settings[mode]


def test_a_client_that_knows_no_lids_is_given_only_roce(fabric, store):
    fabric.adapters = {"a": infiniband(0x102, sm_lid=7), "b": Adapter()}
    with ExpertServer(store) as server, dial(server.address) as sock:
        assert json.loads(receive_frame(sock))["slotwise"]["rails"] == [
            {"gid": "0000:0000:0000:0000:0000:ffff:0a00:0001", "mtu": 4096},
            {"gid": "fe80:0000:0000:0000:0002:c903:0009:0102", "mtu": 4096}
            | {"lid": 0x102, "sm_lid": 7, "device": "a"},
        ]
        sock.sendall(bytes.fromhex("82 02" + (ROCE_GID + PRIORITY) * 2))
        reply = receive(sock, 1 + 2 * 52)
    assert (reply[9:25], reply[53:77]) == (bytes.fromhex(ROCE_GID), bytes(24))


def test_mode_81_is_refused(fabric, store, caplog):
    with ExpertServer(store) as server, dial(server.address) as sock:
        receive_frame(sock)
        sock.sendall(b"\x81\x01")
        assert receive(sock, 1) == b""
    assert "unknown mode" in caplog.text
