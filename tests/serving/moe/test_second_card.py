"""Models loaded onto a card that is not the current one, on the strict device."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from slotwise.rdma import WeightServer, pack
from slotwise.serving import load_adapter, load_model
from slotwise.serving.moe import loader
from tests.serving.moe.test_quantized import IDS, pair_of
from tests.serving.tiny_moe import save_moe

pytestmark = pytest.mark.integration

CARD = torch.device("cuda:1")
KERNELS_USERS = (
    "integrations.finegrained_fp8",
    "integrations.hub_kernels",
    "quantizers.quantizer_mxfp4",
)


@pytest.fixture(autouse=True)
def _seen_by_transformers(strict_cuda, monkeypatch):
    """Its quantisers find an H100, and so would keep the weights small."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))


def install_kernels(monkeypatch, get_kernel):
    """As if the `kernels` package were there, with `get_kernel` for the hub."""
    for module in KERNELS_USERS:
        monkeypatch.setattr(f"transformers.{module}.is_kernels_available", lambda: True)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", get_kernel)


@torch.no_grad()
def assert_like(stock, model):
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {CARD}
    logits = model(IDS[:, :4].to(CARD)).logits.cpu()
    torch.testing.assert_close(logits, stock(IDS[:, :4]).logits, atol=2e-4, rtol=0)
    assert (torch.cuda.current_device(), torch.cuda.max_memory_allocated(0)) == (0, 0)


@pytest.mark.parametrize(("form", "family"), [("fp8 in squares", "mixtral"), ("mxfp4", "gpt_oss")])
def test_an_offline_host_expands_a_whole_model_and_streams_one_as_it_is(
    tmp_path, monkeypatch, form, family
):
    install_kernels(monkeypatch, mock.Mock(side_effect=ConnectionError("no route")))
    monkeypatch.setattr(loader, "attach", lambda model: None)  # attention is not the subject
    pair = pair_of(tmp_path, form, family)
    twin = AutoModelForCausalLM.from_pretrained(pair.twin, dtype=torch.float32)
    options = {"dtype": torch.float32, "device": CARD, "expert_cache": "50%"}
    with pytest.warns(UserWarning, match=f"the {form.split()[0]} weights are expanded"):
        assert_like(twin, load_model(pair.folder, **options))
    pack(pair.folder, tmp_path / "store")
    assert_like(twin, load_model(pair.folder, experts=tmp_path / "store", **options))


@pytest.mark.parametrize("served", [False, True])
def test_transformers_swizzles_mxfp4_experts_on_that_card(tmp_path, monkeypatch, served):
    """They are no parameters afterwards, so `to` would not move them. The hub's code is mocked."""
    hub = mock.MagicMock()
    hub.tensor_details.layout.make_default_matmul_mxfp4_w_layout.return_value = None, {}
    install_kernels(monkeypatch, lambda *_, **__: hub)
    monkeypatch.setattr(loader, "attach", lambda model: None)
    folder = pair_of(tmp_path, "mxfp4", "gpt_oss").folder
    with WeightServer(folder) as server:
        load_model(folder, weights=server.address if served else None, device=CARD)
    assert {call.args[0].device for call in hub.tensor.wrap_torch_tensor.call_args_list} == {CARD}


def test_served_weights_streamed_experts_and_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    moe = save_moe(tmp_path)
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_dora": True}
    stock = peft.get_peft_model(moe.stock(), peft.LoraConfig(init_lora_weights=False, **settings))
    stock.save_pretrained(tmp_path / "adapter")
    with WeightServer([moe.folder, tmp_path / "adapter"]) as server:
        model = load_model(moe.folder, experts=moe.store, weights=server.address, device=CARD)
        load_adapter(model, server.address, "adapter")
    assert_like(stock, model)
