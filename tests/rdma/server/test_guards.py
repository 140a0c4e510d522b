"""Our servers, against upstream's clients and against unwelcome ones."""

import json
import os
import re
import shutil
import ssl
import struct
import subprocess
import sys
from contextlib import ExitStack

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError, WeightClient, WeightServer
from slotwise.rdma.server import listener
from tests.rdma import hosts, samples
from tests.rdma.raw_peers import dial, eventually, frame, receive, receive_frame


def fetch(address, **options):
    with ExpertClient(address, "tcp", **options) as client:
        return client.fetch(1, 1)


def test_an_upstream_client_over_tcp(tmp_path):
    with ExpertServer(samples.make_nvfp4_store(tmp_path)) as server, dial(server.address) as sock:
        manifest = json.loads(receive_frame(sock))
        assert list(manifest.items())[:-1] == list(samples.NVFP4_MANIFEST.items())
        sock.sendall(bytes.fromhex("00  00000000 03000000  ffffffff 01000000  01000000 02000000"))
        assert receive(sock, 3 + 16384) == b"\x01\x01\x00" + samples.nvfp4_record(1, 2)
        sock.sendall(b"\xff" * 8)
        assert receive(sock, 1) == b""


def test_our_own_store_lacks_keys_that_an_upstream_client_needs(store):
    with ExpertServer(store) as server, dial(server.address) as sock:
        assert not {"version", "group_size"} & json.loads(receive_frame(sock)).keys()


@pytest.mark.parametrize("answer", ["02", "80", "0100", "0109"])
def test_an_unknown_mode_or_rail_count_closes_with_no_reply(store, answer):
    with ExpertServer(store) as server, dial(server.address) as sock:
        receive_frame(sock)
        sock.sendall(bytes.fromhex(answer))
        assert receive(sock, 1) == b""


def test_the_weight_tiers_bytes(tmp_path):
    shard = tmp_path / "m" / "model.safetensors"
    samples.write_safetensors(shard, {"w": ("I16", [1, 2], b"abcd")})
    size = shard.stat().st_size
    with WeightServer(shard.parent) as server, dial(server.address) as sock:
        sock.sendall(b"\x01\0\0\0m")
        manifest = json.loads(receive_frame(sock))
        del manifest["slotwise"], manifest["slotwise_source"]
        tensor = {"name": "w", "dtype": "I16", "shape": [1, 2], "offset_in_shard": size - 4}
        assert manifest == {
            "version": 1,
            "model_id": str(shard.parent),
            "shard_files": ["model.safetensors"],
            "shard_lens": [size],
            "tensors": [tensor | {"len": 4, "shard_index": 0, "extra": False}],
        }
        spans = [(1, 0, 1), (0, size - 3, 4), (0, 2**64 - 1, 2), (0, 0, 0), (0, size - 3, 3)]
        sock.sendall(b"\x80" + b"".join(struct.pack("<IQI", *span) for span in spans))
        assert receive(sock, 8) == b"\1\1\1\1\0bcd"
        with dial(server.address) as second:
            second.sendall(frame(b"m") + b"\x00")
            receive_frame(second)
            assert receive(second, 1) == b""


def test_stalled_and_rude_clients_affect_no_other(big_store, big_records):
    with ExpertServer(big_store) as server, ExitStack() as rude:
        for opening in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\0\1\2", b"\0" + bytes(8) * 1000):
            rude.enter_context(dial(server.address)).sendall(opening)
        with ExpertClient(server.address, "tcp") as client:
            assert client.fetch(0, 1).tobytes() == big_records[0, 1]
        server.close()  # returns although a thread is blocked in a send


def test_a_slow_handshake_is_cut_off_and_frees_its_place(store, records):
    with ExpertServer(store, max_connections=1, handshake_timeout=1) as server:
        with dial(server.address) as idler:
            receive_frame(idler)
            with pytest.raises(PeerError, match="the server is full"):
                fetch(server.address)
            assert receive(idler, 1) == b""
        assert fetch(server.address) == records[1, 1]


def test_allowed_networks(store, records, caplog):
    with ExpertServer(store, allow=["10.0.0.0/8", " 127.0.0.9/8"]) as server:
        assert fetch(server.address) == records[1, 1]
    with ExpertServer(store, allow=["10.0.0.0/8", "::1"]) as server, dial(server.address) as sock:
        assert receive(sock, 1) == b""
    assert "not allowed" in caplog.text


@pytest.mark.parametrize("offset", [24, 200, 256, (1 << 20) + 256, -1])
def test_one_flipped_bit_is_refused_at_the_start_by_file_and_record(big_store, tmp_path, offset):
    copy = shutil.copytree(big_store, tmp_path / "store")
    [path] = copy.glob("*.xpr")
    stride = path.stat().st_size // 4
    samples.flip_byte(path, 2 * stride + offset % stride, bits=1)
    with pytest.raises(ValueError, match=f"{path.name}, layer 0, expert 2: wrong"):
        ExpertServer(copy)


def test_a_layer_cut_short_is_named_and_its_sound_records_arrive(store, records, tmp_path, caplog):
    copy = shutil.copytree(store, tmp_path / "store")
    path = next(copy.glob("experts_00000*"))
    with ExpertServer(copy, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        os.truncate(path, 2 * 8192 + 5000)
        region = client.register(bytearray(3 * 8192))
        keys = [(0, 2), (0, 1), (1, 3)]
        cut, *sound = [client.read([key], into=region, slots=[i]) for i, key in enumerate(keys)]
        with pytest.raises(PeerError, match=f"layer 0, expert 2: {path.name} was cut short"):
            cut.wait()
        for transfer in sound:
            transfer.wait()
        assert [region.record(1), region.record(2)] == [records[0, 1], records[1, 3]]
    assert f"{path} was cut short" in caplog.text


@pytest.mark.parametrize("sizes", [(9000, 9000), (9000, 10)], ids=["as long", "shorter"])
def test_a_shard_cut_short_serves_the_rest_and_one_written_over_nothing(tmp_path, sizes):
    def write(fill, sizes):
        tensors = {key: ("U8", [n], fill * n) for key, n in zip("ab", sizes, strict=True)}
        samples.write_safetensors(shard, tensors)

    shard = tmp_path / "m" / "model.safetensors"
    write(b"\1", (9000, 9000))
    os.utime(shard, (1, 1))
    with WeightServer(shard.parent) as server, WeightClient(server.address, "m", "tcp") as client:
        os.truncate(shard, 12_000)
        with pytest.raises(PeerError, match=r"model\.safetensors: that file was cut short"):
            client.load("b")
        assert client.load("a")["a"].tolist() == [1] * 9000
        write(b"\2", sizes)
        with pytest.raises(PeerError, match="written to"):
            client.load("a")


MANY_FILES = """
import resource, sys
from slotwise.rdma import ExpertClient, ExpertServer

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(sys.argv[2])))
with ExpertServer(sys.argv[1]) as server, ExpertClient(server.address, "tcp") as client:
    print(len(client.fetch(4095, 0)))
"""


@pytest.mark.integration
def test_more_layer_files_than_the_limit_on_open_files(tmp_path):
    def serve(hard_limit):
        command = [sys.executable, "-c", MANY_FILES, tmp_path, str(hard_limit)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    manifest = samples.NVFP4_MANIFEST | {"num_moe_layers": 4096, "num_experts": 1}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for layer in range(4096):
        with (tmp_path / f"experts_{layer:05}.xpr").open("wb") as file:
            file.write(struct.pack("<4s3I", b"TRPX", 1, layer, 0))
            file.truncate(16384)
    refusal = serve(1024).stderr
    assert "keeps 4096 files open, and this process may open 1024" in refusal
    assert serve(re.search(r"ulimit -n (\d+)", refusal)[1]).stdout == "16384\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "tls is a client's context"),
        ({"tls": "server.pem"}, "tls is an ssl.SSLContext"),
        ({"listen": 9909}, "listen=9909 is not an address"),
        ({"max_connections": 0}, "max_connections is a positive"),
        ({"handshake_timeout": "3"}, "handshake_timeout is a positive"),
        ({"allow": "10.0.0/8"}, "allow='10.0.0/8' is not a network"),
    ],
)
def test_a_bad_option_is_named_at_once(store, options, cause):
    with pytest.raises(ValueError, match=cause):
        ExpertServer(store, **options)


def test_no_fault_ends_the_accepting_thread(store, records, monkeypatch, caplog):
    with ExpertServer(store) as server:
        with monkeypatch.context() as patch:
            patch.setattr(listener, "Channel", lambda *_: 1 / 0)
            with pytest.raises(PeerError):
                fetch(server.address)
        assert fetch(server.address) == records[1, 1]
    assert "division by zero" in caplog.text


def test_packing_over_a_served_store_leaves_the_server_the_old_one(records, tmp_path):
    with ExpertServer(samples.make_store(tmp_path)) as server:
        samples.make_store(tmp_path, seed=1)
        assert fetch(server.address) == records[1, 1]


def test_folders_of_one_name_are_told_apart_by_their_parents(tmp_path, caplog):
    names = ["x/checkpoint-500", "a/y/checkpoint-500", "b/y/checkpoint-500", "other"]
    for name in names:
        shard = tmp_path / name / "adapter_model.safetensors"
        samples.write_safetensors(shard, {name: ("U8", [1], b"1")})
    with WeightServer([tmp_path / name for name in names]) as server:
        assert server.names == names
        for name in names:
            with WeightClient(server.address, name, "tcp") as client:
                assert list(client.tensors) == [name]
        for ambiguous in ("checkpoint-500", "y/checkpoint-500"):
            with pytest.raises(PeerError, match="is not served here"):
                WeightClient(server.address, ambiguous, "tcp")


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    """Self-signed certificates, each in one file with its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
        )
        pem = subprocess.run(command.split(), capture_output=True, check=True).stdout
        (folder / name).write_bytes(pem)
    return folder


def client_tls(identities, name, trusts="server"):
    context = ssl.create_default_context(cafile=identities / trusts)
    if name:
        context.load_cert_chain(identities / name)
    return context


@pytest.mark.integration
def test_mutual_tls(big_store, big_records, identities):
    flags = ["--tls-cert", identities / "server", "--tls-ca", identities / "client"]
    with hosts.ServerProcess("serve-experts", big_store, *flags) as server:
        for tls in [
            None,
            client_tls(identities, None),
            client_tls(identities, "stranger"),
            client_tls(identities, "client", trusts="stranger"),
        ]:
            with pytest.raises(PeerError):
                ExpertClient(server.address, "tcp", 1, tls=tls)
        with ExpertClient(server.address, "tcp", tls=client_tls(identities, "client")) as client:
            region = client.register(bytearray(4 * client.record_stride))
            client.read(big_records, into=region).wait()
    assert region.buffer.tobytes() == b"".join(big_records.values())


@pytest.mark.integration
def test_tls_on_the_weight_tier_and_a_stalled_tls_handshake(store, identities, caplog):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identities / "server")
    with WeightServer(store.parent / "model", tls=context, handshake_timeout=1) as server:
        with dial(server.address) as idler:
            tls = client_tls(identities, None)
            with WeightClient(server.address, "model", "tcp", tls=tls) as client:
                assert client.tensors["model.norm.weight"].shape == (40,)
            assert receive(idler, 1) == b""
        eventually(lambda: "timed out" in caplog.text)
