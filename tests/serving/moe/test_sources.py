"""A model never computes on bytes that are not its own."""

import json
import shutil

import pytest

from slotwise.rdma import ExpertServer, PeerError, WeightServer, pack
from slotwise.rdma.pack import provenance
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.pack.moe_tensors import is_expert_weight
from slotwise.rdma.store import checksums
from slotwise.serving import load_model
from slotwise.serving.moe import sources
from tests.rdma import samples
from tests.serving.tiny import alone, random_prompts
from tests.serving.tiny_moe import EXPERTS, save_moe

[PROMPT] = random_prompts(9)
EXPERT = "model.layers.0.block_sparse_moe.experts.7.w2.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def moe(tmp_path, monkeypatch):
    """It is treated as a large model is: samples miss most of it, and verdicts are remembered."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(provenance, "SAMPLE_BYTES", 1)
    return save_moe(tmp_path / "run1", name="final", vocab_size=1000)


def edit(folder, name):
    """Flips a bit between the fingerprint's samples."""
    before = Checkpoint(folder)
    fingerprint, tensor = before.fingerprint, before.tensors[name]
    samples.rot(before.shards[tensor.shard_index], tensor.offset_in_shard + tensor.len // 4 + 2)
    assert Checkpoint(folder).fingerprint == fingerprint


def strip(folder):
    checkpoint = Checkpoint(folder)
    kept = [each for each in checkpoint.tensors.values() if not is_expert_weight(each.name)]
    tensors = {
        each.name: (each.dtype, each.shape, checkpoint.read_rows(each.name)) for each in kept
    }
    return samples.write_safetensors(folder / "model.safetensors", tensors)


def copy_of(moe, parent):
    return shutil.copytree(moe.folder, parent / "final")


@pytest.fixture(params=[True, False], ids=["with checksums", "without"])
def serve(request):
    def serve(folder):
        server = WeightServer(folder)
        if not request.param:
            for path, save in server._saves.items():
                server._saves[path] = save._replace(served=save.served._replace(checksums=b""))
        return server

    return serve


def test_a_damaged_store_gives_the_right_tokens_or_none(moe, tmp_path):
    copy = shutil.copytree(moe.store, tmp_path / "copy")
    with ExpertServer(copy) as bad, ExpertServer(moe.store) as good:
        layer = next(copy.glob("experts_00002*"))  # its experts are prefetched
        for expert in range(EXPERTS):
            samples.rot(layer, expert * bad.manifest.record_stride + 1003)
        model = load_model(moe.folder, experts=[bad.address, good.address])
        assert alone(model, PROMPT, 8) == alone(moe.stock(), PROMPT, 8)
        with pytest.raises(PeerError, match=r"layer 2, expert \d has the wrong checksum"):
            alone(load_model(moe.folder, experts=bad.address), PROMPT, 8)


@pytest.mark.parametrize("quantize", [None, "fp8", "int4"])
@pytest.mark.parametrize("released", [False, True], ids=["new", "released"])
def test_one_expert_edited_after_packing(moe, quantize, released):
    pack(moe.folder, moe.store, quantize=quantize)
    if released:
        samples.drop_source_digests(moe.store)
    load_model(moe.folder, experts=moe.store)
    edit(moe.folder, EXPERT)
    if released and quantize:  # rounding hides a low bit, and the store is then the right one
        tensor = Checkpoint(moe.folder).tensors[EXPERT]
        samples.flip_byte(moe.folder / "model.safetensors", tensor.offset_in_shard + 3, bits=0x40)
    with pytest.raises(ValueError, match="their experts differ"):
        load_model(moe.folder, experts=moe.store)


@pytest.mark.parametrize("stripped", [False, True])
def test_another_tensor_edited_after_packing(moe, stripped):
    if stripped:
        strip(moe.folder)
    load_model(moe.folder, experts=moe.store)
    edit(moe.folder, EMBEDDING)
    with pytest.raises(ValueError, match="their weights differ"):
        load_model(moe.folder, experts=moe.store)


def test_a_store_is_compared_with_a_servers_experts_or_else_with_ours(moe, tmp_path, serve):
    edit(moe.folder, EXPERT)
    stripped = strip(copy_of(moe, tmp_path / "stripped"))
    for ours, served in [(moe.config_only(tmp_path), moe.folder), (moe.folder, stripped)]:
        with serve(served) as server, pytest.raises(ValueError, match="as expert 7 of layer 0"):
            load_model(ours, experts=moe.store, weights=server.address)


def test_a_released_store_is_compared_once(moe, monkeypatch):
    samples.drop_source_digests(moe.store)
    comparisons, compare = [], sources.difference
    monkeypatch.setattr(sources, "difference", lambda *x: comparisons.append(x) or compare(*x))
    for _ in range(2):
        load_model(moe.folder, experts=moe.store)
    assert len(comparisons) == 1


def test_a_hub_revision_spares_the_reading(moe, tmp_path, monkeypatch):
    snapshot = shutil.copytree(moe.folder, tmp_path / "models--acme--tiny" / "snapshots" / "abc")
    pack(snapshot, moe.store)
    with WeightServer(snapshot) as server:
        monkeypatch.setattr(Checkpoint, "checksums", None)
        for weights in (None, server.address):
            model = load_model(snapshot, experts=moe.store, weights=weights)
            assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)


@pytest.mark.parametrize("name", [EXPERT, EMBEDDING])
def test_a_server_with_another_run_of_the_same_name(moe, tmp_path, serve, name):
    run2 = copy_of(moe, tmp_path / "run2")
    with serve(moe.folder) as server:
        model = load_model(run2, weights=server.address)
        assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)
        edit(run2, name)
        for experts in (None, moe.store):
            with pytest.raises(ValueError, match=f"is not the model in {run2}.* as {name} does"):
                load_model(run2, weights=server.address, experts=experts)


def test_a_partial_download_is_compared_as_far_as_it_goes(moe, tmp_path):
    folder = tmp_path / "run2" / "final"
    moe.stock().save_pretrained(folder, max_shard_size=100_000)
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    absent, pointer, *_ = sorted(set(homes.values()) - {homes[EMBEDDING]})
    (folder / absent).unlink()
    (folder / pointer).write_text("version https://git-lfs.github.com/spec/v1\n")
    with WeightServer(moe.folder) as server:
        load_model(folder, weights=server.address)
        tensor = Checkpoint(folder, partial=True).tensors[EMBEDDING]
        samples.rot(folder / homes[EMBEDDING], tensor.offset_in_shard)
        with pytest.raises(ValueError, match=f"as {EMBEDDING} does"):
            load_model(folder, weights=server.address)


def test_a_streamed_model_is_not_saved_over_experts(moe, tmp_path):
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    model = load_model(folder, experts=moe.store)
    with pytest.raises(ValueError, match="choose another folder"):
        model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    for _ in range(2):
        model.save_pretrained(save_directory=tmp_path / "other")
    assert (tmp_path / "other/model.safetensors").exists()


def test_a_streamed_model_that_was_saved_needs_its_store(moe, tmp_path):
    load_model(moe.folder, experts=moe.store).save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="name the store that holds its experts"):
        load_model(tmp_path / "saved")
    model = load_model(tmp_path / "saved", experts=moe.store)
    assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)
