"""The manifest's formats, against their description and stores that every release must open."""

import hashlib
import json
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import msgspec
import pytest

from slotwise.rdma import ExpertClient, ExpertServer, PeerError, pack
from slotwise.rdma.pack import provenance
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.manifest import decode_expert_manifest
from slotwise.rdma.store.shards import ShardManifest
from tests.rdma import hosts, samples

# INT4 with zero points and biases. A row of `down` is 12 weights: a group and a word, and a half.
FORMAT_2 = Path(__file__).parent / "format_2"
MANIFEST = json.loads((FORMAT_2 / "store" / "manifest.json").read_text())
FIELDS = MANIFEST["fields"]


def test_the_first_store_opens_and_holds_its_models_bytes():
    model = Checkpoint(FORMAT_2 / "model")
    with ExpertServer(FORMAT_2 / "store") as server, ExpertClient(server.address, "tcp") as client:
        assert provenance.difference(client.manifest, model.tensors, model.read_rows) is None
        record = bytes(client.fetch(1, 0))

    def field(name):
        return record[FIELDS[name]["offset"] : client.manifest.layout.fields[name].end]

    def source(suffix):
        return model.read_rows(f"model.layers.2.mlp.experts.0.down_proj.{suffix}", None)

    assert struct.unpack_from("<4s6I", record) == (
        b"SWXR",
        2,
        1,
        0,
        12,
        16,
        zlib.crc32(record[256:]),
    )
    assert field("down") == b"".join(source("weight_packed")[8 * row :][:6] for row in range(16))
    assert (field("down_scale"), field("down_bias")) == (source("weight_scale"), source("bias"))
    words = struct.unpack("<4I", source("weight_zero_point"))
    zeros = [
        words[row // 8 * 2 + group] >> row % 8 * 4 & 15 for row in range(16) for group in (0, 1)
    ]
    assert list(field("down_zero")) == zeros


def test_pack_still_writes_it_and_its_keys_include_format_1s(tmp_path):
    pack(FORMAT_2 / "model", tmp_path / "again")
    again = json.loads((tmp_path / "again" / "manifest.json").read_text())
    assert again == MANIFEST | {"source_digests": again["source_digests"]}
    assert samples.stored_records(tmp_path / "again") == samples.stored_records(FORMAT_2 / "store")
    format_1 = json.loads((FORMAT_2.with_name("format_1") / "store/manifest.json").read_text())
    assert format_1.keys() < again.keys()


def test_the_fingerprint_is_of_other_experts_in_each_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "SAMPLE_BYTES", 1)
    tensors = {n: t for n, t in samples.moe_tensors(experts=3).items() if "gate" not in n}
    model = samples.write_safetensors(tmp_path / "m" / "model.safetensors", tensors)
    digest = hashlib.sha256(Checkpoint(model).fingerprint.encode())
    for layer, expert in [(1, 0), (1, 1), (2, 2), (2, 0)]:
        for role in ("down", "up"):
            digest.update(
                tensors[f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.weight"][2]
            )
    assert pack(model, tmp_path / "store").fingerprint == digest.hexdigest()


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_a_stores_keys_are_attributes_and_are_sent_on_as_they_came(folder):
    data = (FORMAT_2.with_name(folder) / "store/manifest.json").read_bytes()
    stated, manifest = json.loads(data), decode_expert_manifest(data)
    attributes = {key: getattr(manifest, key) for key in stated}
    assert json.loads(msgspec.json.encode(attributes)) == stated
    sent = json.loads(ShardManifest(manifest).encode())
    assert sent.pop("source_digests") is None
    assert list(sent.items()) == list(stated.items())


def test_metrales_stated_stride_is_sent_on_and_never_used():
    stated = samples.NVFP4_MANIFEST | {"record_stride": 1}
    manifest = decode_expert_manifest(json.dumps(stated | {"model": "m", "checksums": 3}).encode())
    assert manifest.record_stride == samples.NVFP4_MANIFEST["record_stride"]
    assert (manifest.is_packed, manifest.model, manifest.checksums) == (False, "", [])
    assert ShardManifest(manifest).encode() == msgspec.json.encode(stated)


@pytest.mark.parametrize("stated", [-1, 1, 1 << 20])
def test_metrales_store_is_read_rightly_whatever_stride_it_states(tmp_path, stated):
    store = samples.make_nvfp4_store(tmp_path)
    manifest = samples.NVFP4_MANIFEST | {"record_stride": stated}
    (store / "manifest.json").write_text(json.dumps(manifest))
    with ExpertServer(store, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        assert client.fetch(1, 2) == samples.nvfp4_record(1, 2)
        attributes = {key: getattr(client.manifest, key) for key in manifest}
        assert attributes == samples.NVFP4_MANIFEST


def with_field(name, **changes):
    return {"fields": FIELDS | {name: FIELDS.get(name, FIELDS["up_bias"]) | changes}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"scheme": {"name": "int2", "block": [1, 8]}}, "int2"),
        ({"scheme": MANIFEST["scheme"] | {"rotated": True}}, "rotated"),
        ({"scheme": {"name": "int4", "block": [1, 4]}}, "'gate_scale' is F16"),
        ({"scheme": {"name": "int4", "block": None}}, "cannot have the block"),
        (with_field("down_order"), "no field 'down_order'"),
        (
            {"fields": {n: f for n, f in FIELDS.items() if n != "up_scale"}},
            "need the field 'up_scale'",
        ),
        (with_field("up", dtype="F32"), "'up' is F32"),
        (with_field("up", offset=FIELDS["gate"]["offset"]), "cannot begin"),
        (with_field("up", offset=FIELDS["up"]["offset"] + 1), "cannot begin"),
        (with_field("up", offset=0), "cannot begin"),
        (with_field("up", offset=MANIFEST["record_stride"]), "cannot begin"),
        ({"record_stride": 4352}, "no multiple of 4096"),
    ],
)
def test_a_manifest_that_could_be_misread_is_refused(change, cause):
    assert decode_expert_manifest(json.dumps(MANIFEST | {"a later key": 1}).encode())
    with pytest.raises(PeerError, match=cause):
        decode_expert_manifest(json.dumps(MANIFEST | change).encode())


@pytest.mark.integration
def test_packing_needs_neither_torch_nor_transformers(tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, safetensors=None);"
        "from slotwise.rdma import pack; shipped, plain, store = sys.argv[1:];"
        "pack(shipped, store); pack(plain, store); pack(plain, store, quantize='fp8')"
    )
    (samples.floats_model(tmp_path / "m") / "config.json").write_text("{}")
    arguments = [FORMAT_2 / "model", tmp_path / "m", tmp_path / "store"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert ExpertStore(tmp_path / "store").manifest.scheme.name == "fp8"


@pytest.mark.integration
def test_the_commands_quantize_and_verify(tmp_path):
    packed = hosts.slotwise(
        "pack", samples.floats_model(tmp_path / "m"), tmp_path / "s", "--quantize", "INT4"
    )
    assert "2 layers of 4 experts, int4, 4096 bytes a record" in packed.stdout, packed.stderr
    samples.flip_byte(ExpertStore(tmp_path / "s").files[1], 4096 + 300)
    assert hosts.slotwise("verify", tmp_path / "s").stdout == "layer 1, expert 1: wrong checksum\n"


@pytest.mark.parametrize(
    ("quantize", "model", "cause"),
    [
        ("int8", {}, "'fp8' or 'int4', not 'int8'"),
        ("fp8", {"byte": 0xFF}, "gate_proj.weight.*NaN"),
        ("int4", {"inter": 23}, "down_proj.weight.*even length"),
    ],
)
def test_what_cannot_be_quantized_is_named(tmp_path, quantize, model, cause):
    with pytest.raises(ValueError, match=cause):
        pack(samples.floats_model(tmp_path / "m", **model), tmp_path / "store", quantize=quantize)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_quantizing_holds_about_one_expert(tmp_path, quantize):
    model = samples.floats_model(tmp_path / "m", layers=1, inter=1024, hidden=1024)
    tracemalloc.start()
    pack(model, tmp_path / "store", quantize=quantize)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * (3 * 1024 * 1024 * 2)
