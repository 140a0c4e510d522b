"""Several servers: shards, replicas, and lists that do not make up one store."""

import json
import math
import random
import shutil
import threading
import time
from collections import Counter

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError, WeightClient, WeightServer
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.manifest import decode_expert_manifest
from slotwise.rdma.store.shards import Shard, ShardManifest
from slotwise.rdma.transport.channel import Channel
from tests.rdma import hosts, samples
from tests.rdma.raw_peers import dial, eventually, receive, receive_frame

STRIDE = 8192
on_each_transport = pytest.mark.usefixtures("transport")


@pytest.fixture
def sent(monkeypatch):
    """How many spans each server has sent over TCP, by its address."""
    counts, lock, send_file = Counter(), threading.Lock(), Channel.send_file

    def counting(channel, *span):
        with lock:
            counts[hosts.address_of(channel._socket)] += 1
        send_file(channel, *span)

    monkeypatch.setattr(Channel, "send_file", counting)
    # A busy host can stall one replica, whose reads then move. test_slow_replicas.py tests that.
    monkeypatch.setattr("slotwise.rdma.client.replica._GRACE_SECONDS", math.inf)
    return counts


def read_all(client, records):
    with client.register(bytearray(len(records) * client.record_stride)) as region:
        client.read(records, into=region).wait()
        assert region.buffer.tobytes() == b"".join(records.values())


@on_each_transport
@pytest.mark.parametrize("shards", [["1/2", "0/2"], ["2/3", "0/3", "1/3", "0/3"], ["1/4", None]])
def test_shards_in_any_order_give_every_record(peers, store, records, shards):
    client = peers.experts([peers.expert_server(store, shard=shard) for shard in shards])
    read_all(client, records)
    assert client.manifest == ExpertStore(store).manifest


@on_each_transport
def test_replicas_take_over_in_mid_read_and_come_back(peers, store, records):
    first, second, other = (peers.expert_server(store, shard=s) for s in ("0/2", "0/2", "1/2"))
    client = peers.experts([first, other, second], timeout=30)
    keys = random.Random(0).choices(list(records), k=600)
    region = client.register(bytearray(len(keys) * STRIDE))
    transfer = client.read(keys, into=region)
    first.close()
    transfer.wait()
    assert region.buffer.tobytes() == b"".join(records[key] for key in keys)
    peers.expert_server(store, first.address, shard="0/2")
    second.close()
    read_all(client, records)


def test_replicas_share_even_lone_reads(tcp, store, records, sent):
    servers = [tcp.expert_server(store, shard=shard) for shard in ("0/2", "0/2", "1/2")]
    client = tcp.experts(servers)
    for key in records:
        client.fetch(*key)
    assert [sent[server.address] for server in servers] == [2, 2, 4]
    read_all(client, records)
    assert [sent[server.address] for server in servers] == [4, 4, 8]


@pytest.mark.parametrize("down_at_first", [True, False])
def test_a_dead_server_is_tried_again_while_others_work(tcp, store, records, sent, down_at_first):
    whole, part = tcp.expert_server(store), tcp.expert_server(store, shard="1/2")
    if down_at_first:
        part.close()
    client = tcp.experts([part, whole])
    part.close()
    read_all(client, records)
    tcp.expert_server(store, part.address, shard="1/2")
    eventually(lambda: read_all(client, records) or sent[part.address])


@pytest.mark.integration
def test_a_silent_replica_loses_its_reads_before_they_time_out(tcp, store, records):
    with hosts.ServerProcess("serve-experts", store) as paused:
        client = tcp.experts([paused, tcp.expert_server(store)], timeout=4)
        paused.pause()
        read_all(client, records)


def test_a_replica_whose_file_is_cut_short_leaves_its_reads_to_another(
    tcp, store, records, tmp_path
):
    copy = shutil.copytree(store, tmp_path / "copy")
    client = tcp.experts([tcp.expert_server(copy), tcp.expert_server(store)])
    next(copy.glob("experts_00001*")).write_bytes(b"")
    read_all(client, records)


def test_a_dead_shard_times_out_by_name_however_busy_the_others_are(tcp, store, records):
    alive, dead = (tcp.expert_server(store, shard=shard) for shard in ("0/2", "1/2"))
    client = tcp.experts([alive, dead], timeout=1)
    dead.close()
    region = client.register(bytearray(2 * STRIDE))
    arrives, doomed = client.read([(0, 0), (0, 3)], into=region, each=True)
    eventually(lambda: client.fetch(1, 1) == records[1, 1] and doomed.done())
    with pytest.raises(PeerError, match=f"no read of shard 1/2 landed.*{dead.address}: cannot"):
        doomed.wait()
    arrives.wait()
    assert region.record(0) == records[0, 0]


def test_a_replica_that_comes_back_with_another_store_is_left_out(
    tcp, store, records, tmp_path, caplog
):
    good, bad = tcp.expert_server(store), tcp.expert_server(store)
    client = tcp.experts([bad, good])
    bad.close()
    tcp.expert_server(samples.make_store(tmp_path, seed=1), bad.address)
    eventually(lambda: read_all(client, records) or f"{bad.address} is left out" in caplog.text)
    read_all(client, records)


def test_a_missing_shard_is_named(tcp, store):
    zero, one, two = (tcp.expert_server(store, shard=f"{number}/3") for number in range(3))
    with pytest.raises(PeerError, match=f"missing shard 1/3, shard 2/3.*{zero.address} holds"):
        tcp.experts(zero)
    one.close()
    with pytest.raises(PeerError, match=f"missing shard 1/3 of.*{one.address}: cannot connect"):
        tcp.experts([zero, one, two])


def test_a_mix_of_stores_or_of_cuts_is_named(tcp, store, tmp_path):
    half = tcp.expert_server(store, shard="0/2")
    for folder, shard, cause in [
        (samples.make_store(tmp_path, seed=1), "1/2", "hold different stores"),
        (samples.make_nvfp4_store(tmp_path / "nvfp4"), "1/2", "their formats differ"),
        (store, "2/3", "cut the store in different ways"),
    ]:
        other = tcp.expert_server(folder, shard=shard)
        with pytest.raises(PeerError, match=cause) as refusal:
            tcp.experts([half, other])
        assert half.address in str(refusal.value)
        assert other.address in str(refusal.value)


def test_a_second_pack_under_another_name_is_a_replica(tcp, store, records, tmp_path):
    copy = shutil.copytree(store, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"model": "renamed"}))
    read_all(tcp.experts([tcp.expert_server(store), tcp.expert_server(copy)]), records)


def test_stores_with_no_checksums_go_by_samples_even_once_split(tcp, tmp_path):
    one, copy, tuned = (samples.make_nvfp4_store(tmp_path / name) for name in "abc")
    samples.flip_byte(tuned / "experts_00001.xpr", 300)
    ExpertStore(copy, Shard(1, 2)).split(tmp_path / "half")
    half = tcp.expert_server(tmp_path / "half")
    assert tcp.experts([tcp.expert_server(one, shard="0/2"), half]).fetch(1, 2) == (
        samples.nvfp4_record(1, 2)
    )
    with pytest.raises(PeerError, match="samples of their files differ"):
        tcp.experts([tcp.expert_server(tuned, shard="0/2"), half])


@pytest.mark.integration
def test_a_shard_needs_only_its_own_records(tcp, store, records, tmp_path):
    holed = shutil.copytree(store, tmp_path / "holed")
    for path in holed.glob("*.xpr"):
        path.write_bytes(path.read_bytes()[: 2 * STRIDE] + bytes(2 * STRIDE))
    with pytest.raises(ValueError, match="expert 2: wrong checksum"):
        ExpertServer(holed, shard="1/2")
    part = tmp_path / "part"
    assert "(experts 2 to 3)" in hosts.slotwise("split", store, part, "--shard", "1/2").stdout
    assert [path.stat().st_size for path in part.glob("*.xpr")] == [2 * STRIDE] * 2
    assert hosts.slotwise("verify", part).stdout == "all 4 records match their checksums\n"
    with hosts.ServerProcess("serve-experts", holed, "--shard", "0/2") as server:
        assert server.banner.startswith("serving shard 0/2 (experts 0 to 1) of ")
        read_all(tcp.experts([server, tcp.expert_server(part)]), records)
    with pytest.raises(ValueError, match="holds only shard 1/2, not 0/2"):
        ExpertServer(part, shard="0/2")
    with pytest.raises(ValueError, match="needs a new or empty folder"):
        ExpertStore(store, Shard(0, 2)).split(part)


def test_a_reader_that_knows_no_shards_is_not_misled(tcp, store, records):
    with dial(tcp.expert_server(store, shard="1/2").address) as sock:
        data = receive_frame(sock)
        sock.sendall(b"\0" + bytes([0, 0, 0, 0, 1, 0, 0, 0]) + bytes([0, 0, 0, 0, 2, 0, 0, 0]))
        assert receive(sock, 2 + STRIDE) == b"\x01\x00" + records[0, 2]
    with pytest.raises(PeerError, match="format version 'shard 1/2'"):
        decode_expert_manifest(data)
    stated = json.loads(data)
    assert stated["experts"] == [2, 4]
    assert not {"version", "group_size"} & stated.keys()  # an upstream client needs these
    with pytest.raises(PeerError, match=r"does not hold the experts \[1, 4\]"):
        ShardManifest.decode(json.dumps(stated | {"experts": [1, 4]}).encode())


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "0/0", "a/b", "", 1, "0/5"])
def test_a_mistyped_shard_is_refused(store, shard):
    with pytest.raises(ValueError, match=r"write I/N|4 experts a layer cannot be cut into 5"):
        ExpertServer(store, shard=shard)


def test_lists_as_people_type_them(tcp, store):
    a, b = (tcp.expert_server(store, shard=shard).address for shard in ("0/2", " 1 / 2 "))
    for given in (f"{a},{b}", f" {a} , {b},\n", (a, b, a), [f"{a},{b}"]):
        with ExpertClient(given, "tcp") as client:
            assert client.address == f"{a},{b}"
    for given in ([], ",", [a, 9909], f"{a} {b}", f"{a};{b}", None):
        with pytest.raises(ValueError, match="is not an address"):
            ExpertClient(given)


@pytest.mark.integration
def test_closing_does_not_wait_for_a_server_that_never_answers(tcp, store):
    with hosts.ServerProcess("serve-experts", store) as paused:
        client = tcp.experts([paused, tcp.expert_server(store)], timeout=600)
        paused.pause()
        client._loop._guarded(client._loop._dispatcher.reset_links)  # so that it dials again
        time.sleep(0.1)
        closer = threading.Thread(target=client.close)
        closer.start()
        closer.join(20)
        assert not closer.is_alive()


def test_weight_replicas_share_a_load_and_survive_one_another(tcp, tmp_path, sent):
    data = random.Random(0).randbytes(16 << 20)
    tensors = {"w": ("U8", [len(data)], data)}
    folders = [
        samples.write_safetensors(tmp_path / at / "m/model.safetensors", tensors) for at in "ab"
    ]
    servers = [tcp.weight_server(folder) for folder in folders]
    client = tcp.weights(servers, "m")
    assert client.load()["w"].numpy().tobytes() == data
    assert [sent[server.address] for server in servers] == [2, 2]
    servers[0].close()
    assert client.load()["w"].numpy().tobytes() == data


@pytest.mark.parametrize(
    ("changed", "cause"), [("norm", "their weights"), (".experts.", "samples of their files")]
)
def test_weight_servers_with_different_models_are_refused(store, tmp_path, changed, cause):
    others = {key: value for key, value in samples.moe_tensors(seed=1).items() if changed in key}
    tuned = samples.write_safetensors(
        tmp_path / "model/model.safetensors", samples.moe_tensors() | others
    )
    with (
        WeightServer(store.parent / "model") as one,
        WeightServer(tuned) as other,
        pytest.raises(PeerError, match=cause),
    ):
        WeightClient([one.address, other.address], "model")
