"""After Ctrl-C at any point, the next call is right. `make stress` tries every point."""

import pytest
import torch

from slotwise.rdma import WeightServer
from slotwise.serving import load_adapter, load_model
from tests.interrupts import interrupt, spread
from tests.serving.tiny import random_prompts
from tests.serving.tiny_moe import save_moe

STREAMING = ("slotwise.rdma", "slotwise.serving.moe")
SWEEPS = ["sampled", pytest.param("full", marks=pytest.mark.slow)]
# Generators that the interrupt lands in as they are closed report it, and are finished anyway.
pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(random_prompts(3), device=model.device), use_cache=False).logits


@pytest.mark.parametrize("sweep", SWEEPS)
def test_streamed_experts(tmp_path, sweep, device):
    saved = save_moe(tmp_path, num_hidden_layers=2)
    model = load_model(saved.folder, experts=saved.store, expert_cache="20%", device=device)
    expected, cache = logits(model), model.streamed_experts._cache
    points = interrupt(lambda: logits(model), None, STREAMING)
    assert len(set(points)) > 150
    for at in range(len(points)) if sweep == "full" else spread(points, visits=2):
        reached = interrupt(lambda: logits(model), at, STREAMING)
        if sweep == "full" or at % 4 == 0:  # and once more, in the recovery
            interrupt(lambda: logits(model), at % 150, STREAMING)
        assert torch.equal(logits(model), expected), reached[-1]
        held = sorted([*cache._free, *cache._slot_of.values()])
        assert held == list(range(model.streamed_experts.slots)), reached[-1]
    model.streamed_experts.close()


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_swap_of_adapters_happens_whole_or_not_at_all(tmp_path, sweep):
    peft = pytest.importorskip("peft")
    saved, expected = save_moe(tmp_path, num_hidden_layers=1), {}
    for name, targets in {"old": ["q_proj", "gate"], "new": ["q_proj", "w2"]}.items():
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        adapted = peft.get_peft_model(saved.stock(), config)
        adapted.save_pretrained(tmp_path / name)
        expected[name] = logits(adapted.get_base_model())
    model = saved.stock()
    with WeightServer([tmp_path / "old", tmp_path / "new"], rails=None) as server:

        def swap(name="new"):
            load_adapter(model, server.address, name, transport="tcp")

        within = ("slotwise.serving.moe", "peft.tuners.tuners_utils")
        swap("old")
        places = spread(interrupt(swap, None, within), visits=2)
        for at in places if sweep == "full" else places[::40]:
            swap("old")
            assert torch.equal(logits(model), expected["old"])
            reached = interrupt(swap, at, within)
            assert any(map(logits(model).equal, expected.values())), reached[-1]
