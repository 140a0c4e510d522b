import copy
import gc
import json
import pickle
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from slotwise.rdma import ExpertServer, PeerError, WeightServer, pack
from slotwise.rdma.pack.checkpoint import EXPERT_TENSOR
from slotwise.serving import UnsupportedFeature, load_model
from slotwise.serving.hf.paged_cache import PagedCache
from slotwise.serving.hf.pool import layer_scales
from slotwise.serving.moe import loader, sources
from tests.serving.tiny import alone, left_padded, random_prompts, tiny_model
from tests.serving.tiny_moe import MOE_FAMILIES, TOP_K, save_moe

[PROMPT] = random_prompts(9)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("moe"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_snapshot(folder, hub, revision):
    return shutil.copytree(folder, hub / "models--acme--tiny" / "snapshots" / revision)


def test_a_local_model_comes_attached(moe, device):
    model = load_model(moe.folder, device=device)
    inputs = left_padded([PROMPT], device)
    output = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True)
    assert PagedCache in map(type, output.values())
    assert output.sequences[0, len(PROMPT) :].tolist() == alone(moe.stock(device), PROMPT, 6)


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("streamed", [True, False])
def test_with_a_weight_server_the_client_needs_only_the_config(tmp_path, family, streamed, device):
    saved = save_moe(tmp_path, family, tie_word_embeddings=family == "granitemoe")
    edit_json(saved.folder / "generation_config.json", repetition_penalty=3.0)
    bare = saved.config_only(tmp_path / "client")
    with ExpertServer(saved.store) as experts, WeightServer(saved.folder) as weights:
        address = experts.address if streamed else None
        model = load_model(bare, experts=address, weights=weights.address, device=device)
        assert model.name_or_path == str(bare)
        assert alone(model, PROMPT, 12) == alone(saved.stock(device), PROMPT, 12)


def test_local_experts_are_neither_needed_nor_allocated(moe, tmp_path, monkeypatch):
    folder = shutil.copytree(moe.folder, tmp_path / "renamed")
    tensors = load_file(moe.folder / "model.safetensors")
    stripped = {name: tensor for name, tensor in tensors.items() if not EXPERT_TENSOR.search(name)}
    save_file(stripped, folder / "model.safetensors")
    sizes, stream = [], loader.stream_experts

    def measure_first(model, *rest):
        named = model.named_parameters()
        sizes.extend(p.untyped_storage().nbytes() for name, p in named if ".experts." in name)
        stream(model, *rest)

    monkeypatch.setattr(loader, "stream_experts", measure_first)
    model = load_model(folder, experts=moe.store)
    assert set(sizes) == {4}
    assert alone(model, PROMPT, 8) == alone(moe.stock(), PROMPT, 8)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_checkpoints_kv_scales_come_with_its_weights(moe, tmp_path, streamed):
    folder = shutil.copytree(moe.folder, tmp_path / moe.folder.name)
    scales = {"k_scale": [2.0, 3.0, 4.0], "v_scale": [0.5, 0.25, 8.0]}
    tensors = load_file(moe.folder / "model.safetensors")
    for kind, values in scales.items():
        for layer, value in enumerate(values):
            tensors[f"model.layers.{layer}.self_attn.{kind}"] = torch.tensor(value)
    save_file(tensors, folder / "model.safetensors")
    pack(folder, tmp_path / "store")
    bare, experts = moe.config_only(tmp_path / "client"), tmp_path / "store" if streamed else None
    with WeightServer(folder) as server:
        model = load_model(bare, experts=experts, weights=server.address)
    assert layer_scales(model, range(3)) == scales


def test_a_config_without_a_dtype_takes_the_checkpoints(tmp_path):
    saved = save_moe(tmp_path, dtype=torch.bfloat16)
    edit_json(saved.folder / "config.json", dtype=None)
    assert load_model(saved.folder, experts=saved.store).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({}, "weights differ"),
        ({"intermediate_size": 16}, "shape"),
        ({"num_hidden_layers": 2}, "nothing for model.layers.2"),
    ],
)
def test_another_models_store_is_refused_by_name(moe, tmp_path, other, cause):
    threads = set(threading.enumerate())
    store = save_moe(tmp_path, seed=1, **other).store
    with pytest.raises(ValueError, match=f"mixtral-1.*mixtral-0.*{cause}"):
        load_model(moe.folder, experts=store)
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("slotwise")]


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"], ids=["fused", "a tensor each"])
def test_a_fine_tune_of_one_expert_is_refused_the_bases_store(tmp_path, family):
    saved = save_moe(tmp_path, family)
    tuned = saved.stock()
    weight = [p for name, p in tuned.named_parameters() if name.endswith("experts.down_proj")][2]
    weight.data[5, 3, 1] += 0.01
    tuned.save_pretrained(tmp_path / "tuned")
    with WeightServer(tmp_path / "tuned") as server:
        for weights in (None, server.address):
            with pytest.raises(ValueError, match="experts differ, as expert 5 of layer 2"):
                load_model(tmp_path / "tuned", experts=saved.store, weights=weights)


def test_a_model_saved_whole_over_its_shards_loads_as_in_transformers(moe, tmp_path):
    save_moe(tmp_path, seed=1).stock().save_pretrained(tmp_path / "m", max_shard_size=100_000)
    moe.stock().save_pretrained(tmp_path / "m")
    pack(tmp_path / "m", tmp_path / "store")
    model = load_model(tmp_path / "m", experts=tmp_path / "store")
    assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)


def test_an_adapter_beside_the_weights_is_not_passed_over(moe, tmp_path):
    folder = shutil.copytree(moe.folder, tmp_path / "m")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedFeature, match="holds an adapter"):
        load_model(folder, experts=moe.store)


def test_torchs_default_device_does_not_draw_the_hosts_tensors_to_it(moe):
    expected = alone(moe.stock(), PROMPT, 4)
    with WeightServer(moe.folder) as server:
        for places in ({}, {"experts": moe.store}, {"weights": server.address}):
            with torch.device("meta"):
                model = load_model(moe.folder, **places)
            assert alone(model, PROMPT, 4) == expected


def test_a_deep_copy_shares_the_experts_and_outlives_the_original(moe):
    model = load_model(moe.folder, experts=moe.store)
    twin = copy.deepcopy(model)
    assert twin.streamed_experts is model.streamed_experts
    with pytest.raises(TypeError, match="call load_model in each process"):
        pickle.dumps(model.streamed_experts)
    model.lm_head.weight.data.zero_()
    del model
    gc.collect()
    assert alone(twin, PROMPT, 6) == alone(moe.stock(), PROMPT, 6)


def test_a_weight_server_with_another_model_of_the_same_name_is_refused(moe, tmp_path):
    other = save_moe(tmp_path, seed=1, name=moe.folder.name)
    with WeightServer(other.folder) as server, pytest.raises(ValueError, match="weights differ"):
        load_model(moe.folder, experts=moe.store, weights=server.address)


def test_another_revision_is_refused_by_name(moe, tmp_path, monkeypatch):
    old, new = (as_snapshot(moe.folder, tmp_path, revision) for revision in ("aaa", "bbb"))
    monkeypatch.setattr(sources, "cached_file", lambda name, file, **_: new / file)
    monkeypatch.setattr(sources, "download", lambda name, **_: new)
    pack(old, tmp_path / "store")
    refusal = "holds acme/tiny at revision aaa, and the model is acme/tiny at revision bbb"
    with pytest.raises(ValueError, match=f"store.* {refusal}"):
        load_model("acme/tiny", experts=tmp_path / "store")
    with WeightServer(old) as server, pytest.raises(ValueError, match=f"server.* {refusal}"):
        load_model("acme/tiny", weights=server.address)
    pack(new, tmp_path / "store")
    with WeightServer(new) as server:
        model = load_model("acme/tiny", experts=tmp_path / "store", weights=server.address)
    assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)


@pytest.mark.parametrize("damage", [lambda norm: {}, lambda norm: {"model.norm.weight": norm[1:]}])
def test_weights_that_do_not_fit_the_config_are_refused(moe, tmp_path, damage):
    folder = shutil.copytree(moe.folder, tmp_path / moe.folder.name)
    tensors = load_file(moe.folder / "model.safetensors")
    norm = tensors.pop("model.norm.weight")
    save_file(tensors | damage(norm), folder / "model.safetensors")
    with WeightServer(folder) as server, pytest.raises(ValueError, match=r"model\.norm\.weight"):
        load_model(folder, weights=server.address)


def test_a_cache_too_small_for_one_token_is_refused_with_the_minimum(moe):
    minimum = TOP_K * json.loads((moe.store / "manifest.json").read_text())["record_stride"]
    with pytest.raises(ValueError, match=rf"the minimum is {minimum} bytes \(9%\)"):
        load_model(moe.folder, experts=moe.store, expert_cache=minimum - 1)
    for size, slots in [(minimum, TOP_K), ("9%", TOP_K), (" 50 %", 12), ("2gb", 24)]:
        model = load_model(moe.folder, experts=moe.store, expert_cache=size)
        assert model.streamed_experts.slots == slots


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"expert_cache": "a quarter"}, ValueError, "expert_cache: 'a quarter' is not a size"),
        ({"expert_cache": 0.25}, ValueError, "expert_cache: 0.25 needs a unit"),
        ({"experts": "no/such/store"}, ValueError, "experts='no/such/store' is neither"),
        ({"experts": 9909}, ValueError, "experts=9909 is neither"),
        ({"experts": "localhost:99o9"}, ValueError, "experts='localhost:99o9' is not an address"),
        ({"weights": "./model"}, ValueError, "weights='./model' is not an address"),
        ({"weights": ("localhost", 9910)}, ValueError, "weights=.* is not an address"),
        ({"name": "./nowhere"}, OSError, "name='./nowhere' is not a model's folder"),
        ({"name": "a/b/c"}, OSError, "name='a/b/c' is no folder"),
        ({"name": "a/b/c", "experts": None}, OSError, "name='a/b/c' is no folder"),
        ({"name": None}, TypeError, "name is a hub name or a folder"),
        ({"dtype": "bf16"}, ValueError, "dtype='bf16'"),
        ({"device": "gpu"}, ValueError, "device='gpu'"),
        ({"timeout": "3"}, ValueError, "timeout is a positive number"),
        ({"experts": "."}, ValueError, "no manifest.json"),
        ({"time_out": 3}, TypeError, "time_out"),
    ],
)
def test_a_mistyped_option_is_named(moe, options, error, cause):
    with pytest.raises(error, match=cause):
        load_model(**{"name": moe.folder, "experts": moe.store} | options)


def test_a_folder_without_a_config_is_named(moe):
    with pytest.raises(ValueError, match=r"store.*config\.json"):
        load_model(moe.store, experts=moe.store)


def test_a_model_that_the_weight_server_lacks_is_named(moe, tmp_path):
    folder = shutil.copytree(moe.folder, tmp_path / "unserved")
    with WeightServer(moe.folder) as server, pytest.raises(PeerError, match="unserved"):
        load_model(folder, weights=server.address)


def test_a_model_with_no_experts_is_refused(moe, tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no experts"):
        load_model(tmp_path, experts=moe.store)
