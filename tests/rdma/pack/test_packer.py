"""Making and checking stores."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, pack
from slotwise.rdma.pack import provenance
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.moe_tensors import find_experts
from slotwise.rdma.store.expert_store import ExpertStore
from tests.rdma import samples

GATE = "model.layers.1.mlp.experts.0.gate_proj.weight"

# `pack` of commit c95d244 wrote this store from this model. Every release must open it.
FORMAT_1 = Path(__file__).parents[1] / "store" / "format_1"

# Version 1, byte by byte.
V1_MANIFEST = {
    "format": "slotwise-experts",
    "format_version": 1,
    "model": "tiny",
    "revision": None,
    "fingerprint": "f51f743e649831a1e85396981c459cc31c0295a47b0c220f0db10cae904dab80",
    "dtype": "F16",
    "num_moe_layers": 1,
    "num_experts": 1,
    "inter": 1,
    "hidden": 2,
    "record_stride": 4096,
    "moe_layer_to_model_layer": [3],
    "file_tag": "523a7c3b57a584b8",
    "source_tensors": [f"layers.3.mlp.experts.0.w{number}.weight" for number in "123"],
    "checksums": [[0xC73932DD]],
}
V1_HEADER = bytes.fromhex("53575852 01000000 00000000 00000000 01000000 02000000 dd3239c7")
V1_RECORD = (V1_HEADER.ljust(256, b"\0") + b"gateupup".ljust(256, b"\0") + b"down").ljust(
    4096, b"\0"
)


def model_of(folder, tensors):
    return samples.write_safetensors(folder / "model.safetensors", tensors)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def differing_expert(manifest, model):
    checkpoint, rows_read = Checkpoint(model), []

    def read(name, rows):
        rows_read.append(name)
        return checkpoint.read_rows(name, rows)

    experts = find_experts(checkpoint.name, checkpoint.tensors)
    return provenance.differing_expert(manifest, experts, read), len(rows_read)


def test_a_store_that_the_first_pack_wrote_opens_and_is_known_for_its_models():
    model = Checkpoint(FORMAT_1 / "model")
    with ExpertServer(FORMAT_1 / "store") as server, ExpertClient(server.address, "tcp") as client:
        assert client.manifest.fingerprint == model.fingerprint
        assert differing_expert(client.manifest, model.folder) == (None, 12)
        for layer, expert in [(0, 0), (0, 1), (1, 0), (1, 1)]:
            record = client.fetch(layer, expert)
            for role in ("gate", "up", "down"):
                field = client.manifest.layout.fields[role]
                name = f"model.layers.{layer + 1}.mlp.experts.{expert}.{role}_proj.weight"
                assert record[field.offset : field.end] == model.read_rows(name)


def test_a_store_is_compared_with_its_model_by_every_record(tmp_path):
    manifest = ExpertStore(samples.make_store(tmp_path, experts=16)).manifest
    assert differing_expert(manifest, tmp_path / "model") == (None, 2 * 16 * 3)
    tuned = samples.moe_tensors(experts=16)
    tuned["model.layers.2.mlp.experts.15.up_proj.weight"] = tuned[GATE]
    assert differing_expert(manifest, model_of(tmp_path / "tuned", tuned))[0] == (2, 15)
    pruned = samples.moe_tensors(experts=1)
    assert differing_expert(manifest, model_of(tmp_path / "pruned", pruned))[0] == (1, 1)


def described_digest(tensors, names):
    """As docs/formats.md has it, for tensors of one block."""
    parts = (
        f"{name}\0{dtype}\0{shape[0]},{shape[1]}\0".encode()
        + zlib.crc32(data).to_bytes(4, "little")
        for name in sorted(names)
        for dtype, shape, data in [tensors[name]]
    )
    return hashlib.sha256(b"".join(parts)).hexdigest()


def tiny_tensors():
    matrices = [("F16", [1, 2], b"gate"), ("F16", [2, 1], b"down"), ("F16", [1, 2], b"upup")]
    tensors = dict(zip(V1_MANIFEST["source_tensors"], matrices, strict=True))
    return tensors | {"norm": ("U8", [2, 5000], bytes(range(250)) * 40)}


def test_pack_writes_floats_in_version_2_where_version_1_had_them(tmp_path):
    tensors = tiny_tensors()
    tag = pack(model_of(tmp_path / "tiny", tensors), tmp_path / "store").file_tag
    files, base = contents(tmp_path / "store"), V1_MANIFEST["fingerprint"]
    assert json.loads(files.pop("manifest.json")) == V1_MANIFEST | {
        "format_version": 2,
        "file_tag": tag,
        "source_digests": {
            "experts": described_digest(tensors, V1_MANIFEST["source_tensors"]),
            "others": described_digest(tensors, ["norm"]),
        },
        "scheme": {"name": "dense", "block": None},
        "fields": {
            "gate": {"offset": 256, "dtype": "F16", "shape": [1, 2]},
            "up": {"offset": 260, "dtype": "F16", "shape": [1, 2]},
            "down": {"offset": 512, "dtype": "F16", "shape": [2, 1]},
        },
        "source_interleaved": False,
        "base_fingerprint": base,
        "fingerprint_experts": 1,
        "fingerprint": hashlib.sha256(base.encode() + b"gatedownupup").hexdigest(),
    }
    assert files == {f"experts_00000.{tag}.xpr": V1_RECORD[:4] + b"\2" + V1_RECORD[5:]}


def test_version_1_opens_with_the_views_of_version_2_and_is_packed_over(tmp_path):
    (store := tmp_path / "store").mkdir()
    (store / "manifest.json").write_text(json.dumps(V1_MANIFEST))
    (store / f"experts_00000.{V1_MANIFEST['file_tag']}.xpr").write_bytes(V1_RECORD)
    for version in (1, 2):
        with ExpertServer(store) as server, ExpertClient(server.address, "tcp") as client:
            assert client.manifest.format_version == version
            views = client.views(client.fetch(0, 0))
        found = {name: (view.shape, view.numpy().tobytes()) for name, view in views.items()}
        assert found == {
            "gate_up": ((2, 2), b"gateupup"),
            "gate": ((1, 2), b"gate"),
            "up": ((1, 2), b"upup"),
            "down": ((2, 1), b"down"),
        }
        pack(model_of(tmp_path / "tiny", tiny_tensors()), store)
    assert len(contents(store)) == 2


def test_layers_and_experts_sort_as_numbers(tmp_path):
    tensors = samples.moe_tensors(layers=11, experts=11, inter=2, hidden=2)
    manifest = pack(model_of(tmp_path / "m", dict(sorted(tensors.items()))), tmp_path / "store")
    assert manifest.moe_layer_to_model_layer == list(range(1, 12))
    for (layer, expert), record in samples.stored_records(tmp_path / "store").items():
        name = f"model.layers.{layer + 1}.mlp.experts.{expert}.up_proj.weight"
        assert record[264:272] == tensors[name][2]


def test_the_fingerprint_follows_all_but_the_experts(tmp_path):
    def fingerprint(name, change):
        return Checkpoint(model_of(tmp_path / name, samples.moe_tensors() | change)).fingerprint

    original = fingerprint("original", {})
    assert fingerprint("experts", {GATE: ("BF16", [24, 40], bytes(1920))}) == original
    assert fingerprint("norm", {"model.norm.weight": ("BF16", [40], bytes(80))}) != original


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({GATE: None}, "layer 1 has no gate for expert 0"),
        ({GATE: ("F16", [24, 40], bytes(1920))}, "cannot pack"),
        ({GATE: ("BF16", [40, 24], bytes(1920))}, r"not BF16 \[24, 40\]"),
        ({GATE: ("F8_E4M3", [24, 40], bytes(960))}, "no quantisation"),
        ({GATE + "_scale_inv": ("F32", [1, 1], bytes(4))}, "no quantisation"),
        ({GATE.replace("weight", "bias"): ("BF16", [24], bytes(48))}, "no bias"),
        ({GATE.replace("model", "mtp"): ("BF16", [24, 40], bytes(1920))}, "second set"),
        ({GATE.replace(".0.", ".65536."): ("BF16", [24, 40], bytes(1920))}, "limit of 65536"),
        ({name: None for name in samples.moe_tensors() if "experts" in name}, "has no experts"),
    ],
)
def test_what_a_record_cannot_hold_is_refused(tmp_path, change, cause):
    tensors = {name: value for name, value in (samples.moe_tensors() | change).items() if value}
    with pytest.raises(ValueError, match=cause):
        pack(model_of(tmp_path / "m", tensors), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_too_many_experts_are_refused(tmp_path):
    fused = ("F16", [65536, 2, 1], bytes(1 << 18))
    tensors = {f"layers.{layer}.mlp.experts.gate_up_proj": fused for layer in range(64)}
    with pytest.raises(ValueError, match="limit of 262144 experts"):
        pack(model_of(tmp_path / "m", tensors), tmp_path / "store")


def test_too_many_layers_are_refused(tmp_path):
    tensors = samples.moe_tensors(layers=4097, experts=1, inter=1, hidden=1)
    with pytest.raises(ValueError, match="limit of 4096 MoE layers"):
        pack(model_of(tmp_path / "m", tensors), tmp_path / "store")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "downloaded whole"),
        (lambda data: b"version https://git-lfs", "downloaded whole"),
        (lambda data: b"", "downloaded whole"),
        (lambda data: data[:8] + b"\xff" + data[9:], "damaged header"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, damage, cause):
    shard = model_of(tmp_path / "m", samples.moe_tensors()) / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors.*{cause}"):
        pack(shard.parent, tmp_path / "store")


def test_other_peoples_folders_are_left_alone(tmp_path):
    model = model_of(tmp_path / "m", samples.moe_tensors())
    upstream = samples.make_nvfp4_store(tmp_path / "upstream")
    for folder, cause in [(model, "neither empty nor a store"), (upstream, "NVFP4")]:
        before = contents(folder)
        with pytest.raises(ValueError, match=cause):
            pack(model, folder)
        assert contents(folder) == before


@pytest.mark.parametrize("damage", [b"", b'{"format": "slotwise-exp', b"\xff\xfe", b"{}"])
def test_a_damaged_manifest_is_replaced_only_among_our_own_files(tmp_path, damage):
    store = samples.make_store(tmp_path, seed=1)
    (store / "manifest.json").write_bytes(damage)
    assert contents(samples.make_store(tmp_path)) == contents(samples.make_store(tmp_path / "new"))
    (tmp_path / "model" / "manifest.json").write_bytes(damage)
    with pytest.raises(ValueError, match="delete it and pack again; or choose another folder"):
        pack(tmp_path / "model", tmp_path / "model")
    assert (tmp_path / "model" / "manifest.json").read_bytes() == damage


def test_two_packs_cannot_share_a_folder(tmp_path):
    model = model_of(tmp_path / "m", samples.moe_tensors())
    with pytest.raises(ValueError, match="another pack"):
        pack(model, tmp_path / "store", lambda *_: pack(model, tmp_path / "store"))


def test_a_checkpoint_saved_again_during_a_pack_leaves_the_earlier_store(tmp_path):
    store = samples.make_store(tmp_path)
    earlier, model = contents(store), tmp_path / "model"
    with pytest.raises(ValueError, match="written to while it was being read"):
        pack(model, store, lambda done, _: model_of(model, samples.moe_tensors(seed=done)))
    assert contents(store) == earlier


KILLED_PACK = """
import itertools, os, sys
from slotwise.rdma import pack

renames = itertools.count(1)

def die_at_a_rename(event, arguments):
    if event == "os.rename" and next(renames) == int(sys.argv[3]):
        os.kill(os.getpid(), 9)

sys.addaudithook(die_at_a_rename)
pack(sys.argv[1], sys.argv[2])
"""


@pytest.mark.parametrize("rename", [1, 2, 3])
@pytest.mark.integration
def test_a_kill_damages_no_earlier_store_and_the_next_pack_tidies_up(tmp_path, rename):
    store = samples.make_store(tmp_path)
    earlier = contents(store)
    newer = model_of(tmp_path / "newer", samples.moe_tensors(seed=1))
    for folder in (store, tmp_path / "fresh"):
        killed = subprocess.run([sys.executable, "-c", KILLED_PACK, newer, folder, str(rename)])
        assert killed.returncode == -signal.SIGKILL
    assert earlier.items() <= contents(store).items()
    with pytest.raises(ValueError, match="not an expert store"):
        ExpertStore(tmp_path / "fresh")
    pack(newer, store), pack(newer, tmp_path / "fresh")
    assert contents(store) == contents(tmp_path / "fresh")
    assert len(contents(store)) == 3


def test_a_full_disk_leaves_the_earlier_store_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    store = samples.make_store(tmp_path)
    earlier = contents(store)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        pack(model_of(tmp_path / "newer", samples.moe_tensors(seed=1)), store)
    assert contents(store) == earlier


def test_packing_holds_one_record_and_reports_progress(big_store, tmp_path):
    reports = []
    tracemalloc.start()
    manifest = pack(big_store.parent / "model", tmp_path, lambda *report: reports.append(report))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    stride = manifest.record_stride
    assert peak < 1.5 * stride
    assert reports == [(done * stride, 4 * stride) for done in (1, 2, 3, 4)]
