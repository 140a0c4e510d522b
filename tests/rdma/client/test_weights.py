"""The weight and LoRA tiers, and tensors as targets, over each transport."""

import json
import math
import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from slotwise.rdma import PeerError, pack
from slotwise.rdma.client import weight_client
from slotwise.rdma.store.checksums import BLOCK_BYTES
from tests.rdma import samples
from tests.rdma.raw_peers import eventually

pytestmark = pytest.mark.usefixtures("transport")

TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2),
]


def noise(shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    top = 2 if dtype is torch.bool else 256
    return torch.randint(top, size, dtype=torch.uint8, generator=generator).view(dtype)


def described(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def save(folder, tensors, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / name)
    return folder


def test_every_dtype_and_odd_shape_arrives(peers, tmp_path):
    tensors = {str(dtype): noise((3, 5), dtype) for dtype in TORCH_DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 7), "é/ü [x]": noise((1,))}
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    assert described(client.load()) == described(tensors)


def test_misaligned_and_six_bit_tensors(peers, tmp_path):
    wide = np.arange(3, dtype="<f8").tobytes()
    tensors = {"six": ("F6_E2M3", [4], b"abc"), "wide": ("F64", [3], wide)}
    folder = samples.write_safetensors(tmp_path / "m" / "model.safetensors", tensors)
    loaded = peers.weights(peers.weight_server(folder), "m").load()
    assert loaded["six"].tolist() == list(b"abc")
    assert loaded["wide"].tolist() == [0, 1, 2]
    assert loaded["wide"].data_ptr() % 8 == 0


def test_a_sharded_hub_snapshot_of_symbolic_links(peers, tmp_path):
    repository = tmp_path / "models--org--tiny-model"
    snapshot = repository / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    tensors = {"a": noise((1200, 1024)), "b": noise((9,), seed=1), "extra": noise((2,), seed=2)}
    homes = {"a": "model-2.safetensors", "b": "model-1.safetensors"}
    for name, shard in homes.items():
        save(repository / "blobs", {name: tensors[name], "unlisted": noise((1,))}, name)
        (snapshot / shard).symlink_to(f"../../blobs/{name}")
    save(snapshot, {"extra": tensors["extra"]}, "extra_weights.safetensors")
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    server = peers.weight_server([snapshot])
    assert server.names == ["org/tiny-model"]
    for name in ("org/tiny-model", "abc123", str(snapshot)):
        client = peers.weights(server, name)
        assert (client.revision, client.adapter_config) == ("abc123", None)
    assert described(client.load()) == described(tensors)


def test_selections(peers, tmp_path):
    tensors = {f"t{index}": noise((2000 * index + 1,), seed=index) for index in range(6)}
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    some = described({name: tensors[name] for name in ("t1", "t4")})
    assert described(client.load(["t4", "t1", "t4"])) == some
    assert described(client.load(lambda name: name in some)) == some
    assert list(client.load("t2")) == ["t2"]
    assert client.load([]) == {}
    with pytest.raises(PeerError, match="no tensor 't9'"):
        client.load(["t1", "t9"])


@pytest.fixture
def held(monkeypatch):
    """The bytes that loaded tensors hold, noted each time that they grow."""
    allocate, alive, sizes = weight_client.own_pages, weakref.WeakSet(), []

    def own_pages(size):
        alive.add(pages := allocate(size))
        sizes.append(sum(map(len, alive)))
        return pages

    monkeypatch.setattr(weight_client, "own_pages", own_pages)
    return sizes


def test_only_the_blocks_of_the_rows_asked_for_are_read(peers, tmp_path, held):
    tensors = {
        "a": noise((64, BLOCK_BYTES // 8)),
        "b": noise((9,), seed=1),
        "scalar": torch.tensor(2.5),
    }
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    for part in (slice(8, 10), slice(-2, None), slice(62, 99), slice(5, 2)):
        expected = described({"a": tensors["a"][part]})
        assert described(client.load("a", rows={"a": part, "b": part})) == expected
    assert max(held) == BLOCK_BYTES  # two rows
    expected = described(tensors | {"b": tensors["b"][3:]})
    assert described(dict(client.stream(rows={"b": slice(3, None)}))) == expected
    for rows, cause in [
        ({"a": slice(0, 8, 2)}, "no step"),
        ({"scalar": slice(1)}, "no rows"),
        ({"c": slice(1)}, "no tensor 'c'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            client.stream(rows=rows)


@pytest.mark.parametrize(
    "part", [slice(1, 2), slice(31, 1100), slice(100, None), slice(1200, 1201)]
)
def test_rows_that_begin_and_end_inside_blocks(peers, tmp_path, part):
    tensors = {"a": noise((1201, 1001)), "b": noise((1201, 3), seed=1)}
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    expected = {name: tensor[part] for name, tensor in tensors.items()}
    assert described(client.load(rows=dict.fromkeys(tensors, part))) == described(expected)


@pytest.mark.parametrize(("window", "most"), [(1 << 18, 1 << 18), (1, 2 << 15)])
def test_a_stream_holds_a_bounded_window(peers, tmp_path, held, window, most):
    tensors = {f"t{index:02}": noise((8, 1024), seed=index) for index in range(24)}
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    copies = {name: tensor.clone() for name, tensor in client.stream(window=window)}
    assert described(copies) == described(tensors)
    assert max(held) <= most


def test_a_stream_reads_ahead_and_names_a_dead_server(peers, tmp_path, held):
    tensors = {f"t{index:02}": noise((8, 1024), seed=index) for index in range(24)}
    server = peers.weight_server(save(tmp_path / "m", tensors))
    client = peers.weights(server, "m", timeout=2)
    left_early = client.stream(window=1 << 18)
    next(left_early)
    left_early.close()
    assert len(held) == 2
    server.close()
    with pytest.raises(PeerError, match="cannot connect"):
        next(client.stream())


def test_tensors_outlive_the_client_and_can_be_saved(peers, tmp_path):
    tensors = {"a": noise((4, 4)), "b": noise((4, 4), seed=1)}
    client = peers.weights(peers.weight_server(save(tmp_path / "m", tensors)), "m")
    loaded = client.load()
    client.close()
    assert safetensors.torch.save(loaded) == safetensors.torch.save(tensors)


def test_adapters_come_with_their_config(peers, tmp_path):
    for seed, name in enumerate(("first", "second")):
        folder = save(tmp_path / name, {"A": noise((2, 8), seed=seed)}, "adapter_model.safetensors")
        config = json.dumps({"r": 2 + seed})
        (folder / "adapter_config.json").write_text(config, encoding="utf-8-sig")
    client = peers.weights(peers.weight_server([tmp_path / "first", f"{folder}/"]), "second")
    assert client.adapter_config == {"r": 3}
    assert described(client.load()) == described({"A": noise((2, 8), seed=1)})


def save_adapter(folder, rank):
    tensors = {"A": noise((rank, 8), seed=rank)}
    save(folder, tensors, "new").joinpath("new").replace(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "bound": math.inf}))
    return described(tensors)


def test_a_client_gets_the_last_save_and_keeps_it(peers, tmp_path):
    saves, clients = [save_adapter(tmp_path / "lora", 2)], []
    server = peers.weight_server(tmp_path / "lora")
    for rank in (3, 3, 4):
        clients.append(peers.weights(server, "lora"))
        saves.append(save_adapter(tmp_path / "lora", rank))
    clients.append(peers.weights(server, "lora"))
    assert [described(client.load()) for client in clients] == saves
    configs = [{"r": rank, "bound": math.inf} for rank in (2, 3, 3, 4)]
    assert [client.adapter_config for client in clients] == configs


def test_an_earlier_save_is_let_go_with_its_last_client(peers, tmp_path):
    def replaced_files():
        links = (path.resolve() for path in Path("/proc/self/fd").iterdir())
        return [path for path in links if tmp_path in path.parents and "(deleted)" in path.name]

    save_adapter(tmp_path / "lora", 2)
    server = peers.weight_server(tmp_path / "lora")
    early = peers.weights(server, "lora")
    saved = save_adapter(tmp_path / "lora", 3)
    late = peers.weights(server, "lora")
    assert replaced_files()
    early.close()
    eventually(lambda: not replaced_files())
    assert described(late.load()) == saved


def test_half_a_save_is_refused_and_a_deleted_folder_is_still_served(peers, tmp_path, caplog):
    folder = tmp_path / "lora"
    save_adapter(folder, 2)
    server = peers.weight_server(folder)
    (folder / "adapter_config.json").write_text('{"r": ')
    with pytest.raises(PeerError, match="'lora' has changed, and cannot be served"):
        peers.weights(server, "lora")
    assert "adapter_config.json: Expecting value" in caplog.text
    saved = save_adapter(folder, 3)
    assert described(peers.weights(server, "lora").load()) == saved
    shutil.rmtree(folder)
    assert described(peers.weights(server, "lora").load()) == saved


def test_a_name_is_never_a_path(peers, tmp_path):
    save(tmp_path / "secret", {"a": noise((1,))})
    server = peers.weight_server(save(tmp_path / "m", {"a": noise((1,))}))
    for name in ("secret", "../secret", "m/../secret", str(tmp_path / "secret"), ".", "/"):
        with pytest.raises(PeerError, match=r"is not served here; the server has m$"):
            peers.weights(server, name)


def test_a_restart_is_survived_unless_the_weights_changed(peers, tmp_path):
    tensors = {"a": noise((64, 1024))}
    server = peers.weight_server(save(tmp_path / "m", tensors))
    client = peers.weights(server, "m")
    server.close()
    server = peers.weight_server(tmp_path / "m", server.address)
    assert described(client.load()) == described(tensors)
    server.close()
    samples.flip_byte(tmp_path / "m" / "model.safetensors", 50_000)
    os.utime(tmp_path / "m" / "model.safetensors", (1, 1))
    peers.weight_server(tmp_path / "m", server.address)
    with pytest.raises(PeerError, match="have changed"):
        client.load()


def test_experts_open_as_views_of_a_registered_tensor(peers, tmp_path):
    gate_up, down = noise((3, 10, 7), torch.bfloat16), noise((3, 7, 5), torch.bfloat16, seed=1)
    block = "model.layers.0.block_sparse_moe"
    fused = {f"{block}.input_linear.weight": gate_up, f"{block}.output_linear.weight": down}
    pack(save(tmp_path / "m", fused), tmp_path / "store")
    client = peers.experts(peers.expert_server(tmp_path / "store"))
    arena = torch.zeros(3, client.record_stride // 2, dtype=torch.bfloat16)
    views = client.views(arena.view(torch.uint8))  # made before the read, so no copy can pass
    region = client.register(arena)
    client.read([(0, 0), (0, 1), (0, 2)], into=region).wait()
    expected = {"gate_up": gate_up, "gate": gate_up[:, :5], "up": gate_up[:, 5:], "down": down}
    assert described(views) == described(expected)
    assert client.views(region.record(2))["down"].data_ptr() == views["down"][2].data_ptr()
    for tensor, cause in [(arena.T, "not contiguous"), (arena.to("meta"), "pinned CPU tensor")]:
        with pytest.raises(ValueError, match=cause):
            client.register(tensor)


def test_nvfp4_records_open_as_views(peers, tmp_path):
    client = peers.experts(peers.expert_server(samples.make_nvfp4_store(tmp_path)))
    views, record = client.views(client.fetch(1, 0)), samples.nvfp4_record(1, 0)
    assert views["weight_scale_2"].tolist() == [0.5, 0.25, 4]
    assert (views["input_scale"].tolist(), views["has_input_scale"].item()) == ([3, 0, 6], 0b101)
    views = described(views)
    assert views["up_packed"] == (torch.uint8, (64, 64), record[4864:8960])
    assert views["down_scale"] == (torch.float8_e4m3fn, (4, 128), record[13568:14080])
