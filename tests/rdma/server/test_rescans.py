"""A weight server over a parent folder, whose adapters come and go."""

import os
import shutil
from pathlib import Path

import pytest

from slotwise.rdma import PeerError, WeightServer
from slotwise.rdma.status import encode_status
from slotwise.rdma.transport.verbs import devices, pyverbs_api
from tests.rdma import samples
from tests.rdma.conftest import Peers
from tests.rdma.fake_verbs import Adapter, Fabric
from tests.rdma.raw_peers import eventually


def add(folder, byte=1):
    tensors = {"A": ("U8", [9000], bytes([byte]) * 9000)}
    return samples.write_safetensors(folder / "adapter_model.safetensors", tensors)


def byte_of(client):
    [byte] = set(client.load()["A"].tolist())
    return byte


def open_files(folder):
    links = (path.resolve() for path in Path("/proc/self/fd").iterdir())
    return [path for path in links if folder in path.parents]


def check_folders_come_and_go(peers, parent):
    add(parent / "old", 1)
    server = peers.weight_server(parent)
    early = peers.weights(server, "old")
    shutil.rmtree(parent / "old")
    add(parent / "new", 2)
    server.rescan()
    assert server.names == ["new"]
    assert byte_of(peers.weights(server, "new")) == 2
    with pytest.raises(PeerError, match="'old' is not served here; the server has new"):
        peers.weights(server, "old")
    assert byte_of(early) == 1
    assert open_files(parent / "old")
    early.close()
    eventually(lambda: not open_files(parent / "old"))
    return server


def test_folders_come_and_go_and_a_client_keeps_its_files(peers, tmp_path):
    check_folders_come_and_go(peers, tmp_path)


def test_the_same_on_a_simulated_adapter_that_then_runs_out_of_memory(tmp_path, monkeypatch):
    fabric = Fabric({"near": Adapter(), "far": Adapter()})
    monkeypatch.setattr(pyverbs_api, "load", lambda: fabric)
    monkeypatch.setattr(devices, "in_our_namespace", lambda *_: True)
    with Peers("tcp") as peers:
        peers.transport, peers._serving, peers._reading = "verbs", ["far"], ["near"]
        server = check_folders_come_and_go(peers, tmp_path)
        assert len(fabric.regions) == 1
        fabric.adapters["far"].pin_errno = 12
        add(tmp_path / "large")
        server.rescan()
        assert (server.names, open_files(tmp_path / "large")) == (["new"], [])
        assert server.status().skipped[0].startswith("large: ")


def test_a_broken_folder_is_skipped_until_it_is_whole(tcp, tmp_path, caplog):
    add(tmp_path / "sound", 1)
    os.truncate(add(tmp_path / "half") / "adapter_model.safetensors", 5000)
    add(tmp_path / ".hidden")
    add(tmp_path / os.fsdecode(b"latin-\xe9"))
    server = tcp.weight_server(tmp_path)
    assert server.names == ["sound"]
    assert [reason.split(":")[0] for reason in server.status().skipped] == ["half", r"latin-\udce9"]
    assert b"was it downloaded whole?" in encode_status(server.status())
    assert caplog.text.count("skipped ") == 2
    add(tmp_path / "half", 2)
    shutil.rmtree(tmp_path / os.fsdecode(b"latin-\xe9"))
    server.rescan()
    assert (server.names, server.status().skipped) == (["sound", "half"], [])
    assert byte_of(tcp.weights(server, "half")) == 2


def test_a_link_that_cannot_be_followed_hides_no_folder(tcp, tmp_path):
    (tmp_path / "link").symlink_to("x" * 300)
    add(tmp_path / "a")
    server = tcp.weight_server(tmp_path)
    add(tmp_path / "z")
    server.rescan()
    assert server.names == ["a", "z"]


def test_a_folders_name_stays_text_in_the_log(tcp, tmp_path, caplog):
    folder = add(tmp_path / "\x1b[2J")
    client = tcp.weights(tcp.weight_server(tmp_path), folder.name)
    os.truncate(folder / "adapter_model.safetensors", 5000)
    with pytest.raises(PeerError):
        client.load()
    [line] = [line for line in caplog.messages if "while it was being served" in line]
    assert r"\x1b[2J/adapter_model.safetensors was cut short" in line


def test_a_newcomer_takes_no_name_in_use(tcp, tmp_path):
    add(tmp_path / "a" / "x", 1)
    (tmp_path / "b").mkdir()
    server = tcp.weight_server([tmp_path / "a", tmp_path / "b"])
    add(tmp_path / "b" / "x", 2)
    server.rescan()
    assert server.names == ["x", "b/x"]
    assert [byte_of(tcp.weights(server, name)) for name in ("x", "a/x", "b/x")] == [1, 1, 2]


def test_a_named_folder_goes_and_comes_back(tcp, tmp_path):
    server = tcp.weight_server(add(tmp_path / "lora", 1))
    shutil.rmtree(tmp_path / "lora")
    server.rescan()
    assert server.names == []
    add(tmp_path / "lora", 2)
    server.rescan()
    assert byte_of(tcp.weights(server, "lora")) == 2


def test_a_model_is_no_parent(tcp, tmp_path):
    add(add(tmp_path / "run") / "checkpoint-5")
    assert tcp.weight_server(tmp_path / "run").names == ["run"]


def test_a_parent_of_nothing_but_other_folders_is_a_mistake(tmp_path):
    (tmp_path / "logs").mkdir()
    with pytest.raises(ValueError, match=r"holds no model, nor does a folder in it: .*logs has no"):
        WeightServer(tmp_path)
