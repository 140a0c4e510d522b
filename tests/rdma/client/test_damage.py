"""Bytes that are damaged on a server's disk or on the way never reach the caller."""

import base64
import json
import shutil
import struct
import zlib

import pytest

from slotwise.rdma import ExpertClient, PeerError, WeightClient
from slotwise.rdma.arrays import as_bytes
from slotwise.rdma.store.checksums import BLOCK_BYTES
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.shards import Shard
from tests.rdma import samples
from tests.rdma.raw_peers import frame, receive, receive_frame, scripted_server

STRIDE = 8192
on_each_transport = pytest.mark.usefixtures("transport")


def damaged_once_served(peers, store, folder, places):
    """A server of a copy, in whose layer 1 a bit then flips at each of `places`."""
    server = peers.expert_server(shutil.copytree(store, folder))
    for place in places:
        samples.rot(next(folder.glob("experts_00001*")), place)
    return server


@on_each_transport
@pytest.mark.parametrize(
    ("offset", "part"), [(100, "header"), (256, "checksum"), (STRIDE - 1, "checksum")]
)
def test_a_flipped_bit_fails_its_record_alone(peers, store, records, tmp_path, offset, part):
    client = peers.experts(damaged_once_served(peers, store, tmp_path / "a", [2 * STRIDE + offset]))
    region, refusal = client.register(bytearray(2 * STRIDE)), f"1, expert 2 has the wrong {part}"
    for prefetch in (False, True):
        bad, good = client.read([(1, 2), (1, 3)], into=region, prefetch=prefetch, each=True)
        with pytest.raises(PeerError, match=refusal):
            bad.wait()
        good.wait()
        assert region.record(1) == records[1, 3]
        with pytest.raises(ValueError, match="holds no record"):
            region.record(0)
    with pytest.raises(PeerError, match=refusal):
        client.fetch(1, 2)


@on_each_transport
def test_each_record_comes_from_the_one_replica_that_has_it_sound(
    peers, store, records, tmp_path, caplog
):
    places = [expert * STRIDE + 5000 for expert in range(4)]
    servers = [
        damaged_once_served(peers, store, tmp_path / str(sound), {*places} - {places[sound]})
        for sound in range(3)
    ]
    client, keys = peers.experts(servers), [key for key in records if key != (1, 3)] * 80
    region = client.register(bytearray(len(keys) * STRIDE))
    for prefetch in (False, True):
        client.read(keys, into=region, prefetch=prefetch).wait()
        assert region.buffer.tobytes() == b"".join(records[key] for key in keys)
    assert 0 < caplog.text.count("it is read from a replica") <= 6  # once a server and record
    with pytest.raises(PeerError) as refusal:
        client.read([(1, 3)] * len(keys), into=region).wait()
    for server in servers:
        assert f"{server.address}: the record sent for layer 1, expert 3" in str(refusal.value)
    assert client.fetch(1, 0) == records[1, 0]


def test_a_bit_that_flips_on_the_way(store, records):
    def script(sock):
        sock.sendall(frame((store / "manifest.json").read_bytes()))
        receive(sock, 1)
        while request := receive(sock, 8):
            record = bytearray(records[struct.unpack("<II", request)])
            record[3000] ^= 0x10
            sock.sendall(b"\0" + record)

    with (
        scripted_server(script) as address,
        ExpertClient(address, "tcp") as client,
        pytest.raises(PeerError, match="wrong checksum"),
    ):
        client.fetch(0, 0)


@on_each_transport
@pytest.mark.parametrize("offset", [32, 9000], ids=["a scale in the header", "a weight"])
def test_our_server_adds_checksums_to_an_upstream_store(peers, tmp_path, offset):
    store = samples.make_nvfp4_store(tmp_path / "store")
    bad = damaged_once_served(peers, store, tmp_path / "a", [16384 + offset])
    with pytest.raises(PeerError, match="layer 1, expert 1 has the wrong checksum"):
        peers.experts(bad).fetch(1, 1)
    client = peers.experts([bad, peers.expert_server(store)])
    assert [client.fetch(1, 1) for _ in range(2)] == [samples.nvfp4_record(1, 1)] * 2


@on_each_transport
def test_upstream_stores_that_differ_in_one_bit_are_not_one_store(peers, tmp_path):
    stores = [samples.make_nvfp4_store(tmp_path / name) for name in "ab"]
    for store in stores:  # 1 MiB a layer, of which samples see a quarter
        (store / "manifest.json").write_text(
            json.dumps(samples.NVFP4_MANIFEST | {"num_experts": 64})
        )
        for layer in range(2):
            records = b"".join(samples.nvfp4_record(layer, expert) for expert in range(64))
            (store / f"experts_{layer:05}.xpr").write_bytes(records)
    samples.rot(stores[1] / "experts_00001.xpr", -5000)
    ExpertStore(stores[1], Shard(1, 2)).split(tmp_path / "half")
    first = peers.expert_server(stores[0], shard="0/2")
    for other in (stores[1], tmp_path / "half"):
        with pytest.raises(PeerError, match="the checksums of their files differ"):
            peers.experts([first, peers.expert_server(other)])


def large_model(folder):
    """Its experts' matrices have three blocks and a half each."""
    tensors = samples.moe_tensors(layers=1, inter=448, hidden=512)
    return samples.write_safetensors(folder / "m" / "model.safetensors", tensors), tensors


@on_each_transport
def test_a_damaged_block_of_weights_is_read_elsewhere_or_named(peers, tmp_path):
    (folder, tensors), (copy, _) = (large_model(tmp_path / name) for name in "ab")
    bad, good = peers.weight_server(folder), peers.weight_server(copy)
    alone, both = peers.weights(bad, "m"), peers.weights([bad, good], "m")
    samples.rot(folder / "model.safetensors", -BLOCK_BYTES)
    *_, last = tensors
    for read in (
        alone.load,
        lambda: dict(alone.stream()),
        lambda: alone.load(last, rows={last: slice(300, 301)}),
    ):
        with pytest.raises(PeerError, match=r"of model\.safetensors have the wrong checksum"):
            read()
    assert alone.load(last, rows={last: slice(256)})[last].shape == (256, 512)
    for _ in range(2):  # the replicas take turns
        loaded = both.load(last)[last]
        assert as_bytes(loaded).tobytes() == tensors[last][2]


@on_each_transport
def test_weight_replicas_that_differ_in_one_bit_of_an_expert_are_refused(peers, tmp_path):
    folders = [large_model(tmp_path / name)[0] for name in "ab"]
    samples.rot(folders[1] / "model.safetensors", -100)
    with pytest.raises(PeerError, match="the checksums of their files differ"):
        peers.weights([peers.weight_server(folder) for folder in folders], "m")


def stand_in_weight_server(data, offer):
    tensor = {"name": "w", "dtype": "U8", "shape": [len(data)], "offset_in_shard": 0}
    manifest = {"version": 1, "model_id": "m", "shard_files": ["s"], "shard_lens": [len(data)]}
    manifest["tensors"] = [tensor | {"len": len(data), "shard_index": 0, "extra": False}]

    def script(sock):
        receive_frame(sock)
        sock.sendall(frame(manifest | {"slotwise": {"rails": [], "stamp": ""} | offer}))
        receive(sock, 1)
        while request := receive(sock, 16):
            _, offset, length = struct.unpack("<IQI", request)
            sock.sendall(b"\0" + data[offset : offset + length])

    return scripted_server(script)


def offering(data):
    return {"checksums": base64.b64encode(struct.pack("<I", zlib.crc32(data))).decode()}


def test_a_server_with_no_checksums_loads_and_is_held_to_its_replicas():
    with (
        stand_in_weight_server(b"other", {}) as plain,
        stand_in_weight_server(b"right", offering(b"right")) as checked,
    ):
        for address, expected in [(plain, b"other"), ([plain, checked], b"right")]:
            with WeightClient(address, "m", "tcp") as client:
                assert [bytes(client.load()["w"].tolist()) for _ in range(2)] == [expected] * 2


def test_too_few_checksums_are_refused():
    with (
        stand_in_weight_server(bytes(BLOCK_BYTES + 1), offering(b"")) as address,
        pytest.raises(PeerError, match="need 8 bytes of checksums, and have 4"),
    ):
        WeightClient(address, "m", "tcp")
