"""What is downloaded of a hub model."""

import json

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from slotwise.rdma.pack.checkpoint import Checkpoint, folder_stamp, model_folder
from tests.mock_hub import COMMIT, mock_hub

INDEX = "model.safetensors.index.json"
CLUTTER = ["original/model.safetensors", "model-old.safetensors", "consolidated.safetensors"]


def index(*shards):
    return {"weight_map": {f"in {shard}": shard for shard in shards}}


def indexed(*shards):
    return {INDEX: index(*shards)} | dict.fromkeys(shards)


def write(repo, files):
    """Each shard, given as None, holds a tensor that is named after it."""
    for name, contents in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            save_file({f"in {name}": np.zeros(2, np.float32)}, repo / name)
        else:
            (repo / name).write_text(json.dumps(contents))


# The files that are wanted, and others that lie beside them.
REPOSITORIES = {
    "shards of any name": (indexed("layers-0.safetensors", "outside.safetensors"), {}),
    "subfolders": (indexed("a/model.safetensors", "b/c/model.safetensors"), {}),
    "wildcards": (indexed("w[1].safetensors", "*.safetensors"), {"w1.safetensors": None}),
    "one file": ({"model.safetensors": None}, indexed("model-1.safetensors")),
    "two indexes": (
        indexed("model-1.safetensors"),
        {"consolidated.safetensors.index.json": index("c.safetensors"), "c.safetensors": None},
    ),
    "no index": ({"model.safetensors-00001-of-00001.safetensors": None}, {}),
    "named by the config": (
        {"config.json": {"transformers_weights": "w.safetensors"}, "w.safetensors": None},
        {"model.safetensors": None},
    ),
    "an adapter": (
        {"adapter_config.json": {}, "adapter_model.safetensors": None},
        {"checkpoint-5/adapter_model.safetensors": None},
    ),
}


@pytest.mark.parametrize("kind", REPOSITORIES)
def test_exactly_the_checkpoint_is_downloaded_and_then_opens_offline(tmp_path, kind):
    wanted, others = REPOSITORIES[kind]
    if kind != "an adapter":
        wanted = {"config.json": {}, "hf_quant_config.json": {"producer": {}}} | wanted
    write(tmp_path / "acme/tiny", wanted | others | dict.fromkeys(CLUTTER))
    with mock_hub(tmp_path) as downloaded:
        folder = model_folder("acme/tiny")
        assert downloaded() == wanted.keys()
        constants.HF_HUB_OFFLINE = True
        assert model_folder("acme/tiny") == folder
    checkpoint = Checkpoint(folder)
    assert (checkpoint.name, checkpoint.revision) == ("acme/tiny", COMMIT)
    assert checkpoint.tensors.keys() == {f"in {name}" for name in wanted if wanted[name] is None}


@pytest.mark.parametrize("shard", ["../tiny-2/w.safetensors", "a/../../w.safetensors", "/w"])
def test_an_index_cannot_reach_outside_its_repository(tmp_path, shard):
    write(tmp_path / "acme/tiny", {"config.json": {}, INDEX: index(shard)})
    write(tmp_path / "acme/tiny-2", {"w.safetensors": None})
    with mock_hub(tmp_path) as downloaded:
        with pytest.raises(ValueError, match="outside its folder"):
            Checkpoint(model_folder("acme/tiny"))
        assert downloaded() == {"config.json", INDEX}


@pytest.mark.parametrize("shard", ["a/w.safetensors", "b/w.safetensors"])
def test_saving_a_shard_in_a_subfolder_changes_the_stamp(tmp_path, shard):
    write(tmp_path, indexed("a/w.safetensors", "b/w.safetensors"))
    before = folder_stamp(tmp_path)
    write(tmp_path, {"checkpoint-5/w.safetensors": None})
    assert folder_stamp(tmp_path) == before
    write(tmp_path, {shard: None})
    assert folder_stamp(tmp_path) != before


def test_a_name_that_the_hub_lacks_gets_one_line(tmp_path):
    with mock_hub(tmp_path), pytest.raises(ValueError, match=r"^'acme/typo' is no folder.*404.*$"):
        model_folder("acme/typo")
