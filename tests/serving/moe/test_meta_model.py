"""Which class a config names, and what is downloaded of a model."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from slotwise.rdma import WeightServer, pack
from slotwise.serving import load_model
from tests.serving.moe.test_families import LATENT
from tests.serving.shipped import edit_config
from tests.serving.tiny import random_prompts, tiny_model

TOKENS = torch.tensor(random_prompts(9))
OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    tiny_model("deepseek_v3", num_experts_per_tok=2, **LATENT).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def kimi(stock, tmp_path):
    folder = shutil.copytree(stock.name_or_path, tmp_path / "kimi")
    edit_config(folder, model_type="kimi_k2", auto_map=OWN_CODE)
    (folder / "own.py").write_text("raise SystemExit('the code of the model ran')")
    return folder


@pytest.mark.parametrize("served", [False, True], ids=["local weights", "served weights"])
@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
def test_an_unknown_model_type_loads_as_its_architecture(stock, kimi, tmp_path, streamed, served):
    pack(kimi, tmp_path / "store")
    with WeightServer(kimi) as server:
        experts = tmp_path / "store" if streamed else None
        weights = server.address if served else None
        model = load_model(kimi, experts=experts, expert_cache="50%", weights=weights)
    assert (type(model), model.name_or_path) == (type(stock), str(kimi))
    torch.testing.assert_close(model(TOKENS).logits, stock(TOKENS).logits, atol=1e-4, rtol=0)


def test_it_is_saved_as_a_model_that_stock_transformers_loads(stock, kimi, tmp_path):
    load_model(kimi).save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert torch.equal(saved(TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("architectures", [["OwnForCausalLM"], ["pipeline"], None])
@pytest.mark.parametrize("experts", [None, "store"])
def test_a_model_that_needs_its_own_code_is_refused(kimi, architectures, experts):
    edit_config(kimi, architectures=architectures)
    with pytest.raises(ValueError, match=r"model_type 'kimi_k2'.*never runs a model's own code"):
        load_model(kimi, experts=experts)
