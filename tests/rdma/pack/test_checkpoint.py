"""Which files of a folder are the model, and how they are read."""

import json
import math
import os
import struct
import zlib

import pytest

from slotwise.rdma.pack.checkpoint import Checkpoint, ModelConfig
from slotwise.rdma.store.checksums import BLOCK_BYTES
from tests.rdma import samples


def write_shard(path):
    samples.write_safetensors(path, {"w": ("U8", [1], b"1")})


def write_index(path, shard):
    path.write_text(json.dumps({"weight_map": {"w": shard}}))


def test_each_layout_gives_way_to_those_before_it(tmp_path):
    layouts = {
        "config.json": "named.safetensors",
        "model.safetensors": "model.safetensors",
        "model.safetensors.index.json": "model-1.safetensors",
        "consolidated.safetensors.index.json": "consolidated.safetensors",
        "adapter_model.safetensors": "adapter_model.safetensors",
        "consolidated-1.safetensors": "consolidated-1.safetensors",
    }
    for entry, shard in layouts.items():
        write_shard(tmp_path / shard)
        if entry.endswith(".index.json"):
            write_index(tmp_path / entry, shard)
    (tmp_path / "config.json").write_text('{"transformers_weights": "named.safetensors"}')
    for entry, shard in layouts.items():
        assert Checkpoint(tmp_path).shards == [tmp_path / shard]
        (tmp_path / entry).unlink()


@pytest.mark.parametrize(("shard", "cause"), [("gone", "missing"), ("../w", "outside its folder")])
def test_an_index_that_names_no_shard_of_its_folder(tmp_path, shard, cause):
    write_index(tmp_path / "model.safetensors.index.json", shard)
    with pytest.raises(ValueError, match=f"names '{shard}', which is {cause}"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("adapter_model.bin", "save_file"), ("pytorch_model-00001-of-00002.bin", "save_pretrained")],
)
def test_a_pickle_is_never_opened_and_gets_advice(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"Convert.*{advice}"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_json_file_may_hold_what_python_writes(tmp_path, encoding):
    def write(name, **keys):
        text = json.dumps({"limits": [math.inf, -math.inf, math.nan], **keys}, indent=2)
        (tmp_path / name).write_text(text, encoding, newline="\r\n")

    write_shard(tmp_path / "model.safetensors")
    write_shard(tmp_path / "w.safetensors")
    write("w.safetensors.index.json", weight_map={"w": "w.safetensors"})
    write("config.json", transformers_weights="w.safetensors.index.json")
    write("adapter_config.json", r=2)
    write("hf_quant_config.json", quant_method="modelopt")
    assert Checkpoint(tmp_path).shards == [tmp_path / "w.safetensors"]
    assert Checkpoint(tmp_path).adapter_config()["limits"][0] == math.inf
    assert ModelConfig(tmp_path).quantization["quant_method"] == "modelopt"
    write("config.json", quantization_config={"quant_method": "fp8"})
    assert ModelConfig(tmp_path).quantization == {"quant_method": "fp8"}


@pytest.mark.parametrize("reader", [Checkpoint, ModelConfig])
@pytest.mark.parametrize("text", [b"", b'{"a": 1,}', b"[]", b'{"a": "\xff"}', None])
def test_a_damaged_or_lost_config_is_named(tmp_path, reader, text):
    write_shard(tmp_path / "model.safetensors")
    if text is None:
        (tmp_path / "config.json").symlink_to("../blobs/gone")
    else:
        (tmp_path / "config.json").write_bytes(text)
    with pytest.raises((ValueError, OSError), match=r"config\.json"):
        reader(tmp_path)


def test_a_snapshot_that_was_saved_over_is_of_no_revision(tmp_path):
    snapshot = tmp_path / "models--acme--tiny" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    write_shard(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    for name in ("model.safetensors", "config.json"):
        (snapshot / name).symlink_to(tmp_path / name)
    assert Checkpoint(snapshot).revision == "abc"
    (tmp_path / "model.safetensors").replace(snapshot / "model.safetensors")
    assert Checkpoint(snapshot).revision is None


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A shard of 33 blocks, and the list of the reads that are made of it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shard, reads, pread = tmp_path / "m" / "model.safetensors", [], os.pread
    size = 32 * BLOCK_BYTES + 5
    samples.write_safetensors(shard, {"w": ("U8", [size], bytes(size))})
    monkeypatch.setattr(os, "pread", lambda *place: reads.append(place) or pread(*place))
    return shard, reads


def checksums_ending_in(tail):
    return {"w": struct.pack("<33I", *[zlib.crc32(bytes(BLOCK_BYTES))] * 32, zlib.crc32(tail))}


def test_files_are_read_whole_once_until_they_change(large, tmp_path):
    shard, reads = large
    for _ in range(2):
        assert Checkpoint(shard.parent).checksums() == checksums_ending_in(bytes(5))
    assert len(reads) == 33
    samples.rot(shard, -1)
    assert Checkpoint(shard.parent).checksums() == checksums_ending_in(b"\0\0\0\0\1")
    [entry] = (tmp_path / "cache").glob("slotwise/checksums/*")
    samples.rot(entry, -1)
    assert Checkpoint(shard.parent).checksums() == checksums_ending_in(b"\0\0\0\0\1")


def test_a_cache_that_cannot_be_written_costs_only_time(large, tmp_path):
    (tmp_path / "cache").touch()
    assert Checkpoint(large[0].parent).checksums() == checksums_ending_in(bytes(5))
