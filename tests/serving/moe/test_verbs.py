import pytest

from slotwise.rdma import ExpertServer, WeightServer
from tests.rdma import hosts


@pytest.mark.verbs
def test_a_tiny_moe_generates_stock_tokens_over_verbs(tmp_path):
    hosts.need_verbs()
    # Imported late: torch is slow to load in the guest, and a skip should not wait for it.
    from slotwise.serving import load_model
    from tests.serving.tiny import alone, random_prompts
    from tests.serving.tiny_moe import save_moe

    saved, [prompt] = save_moe(tmp_path), random_prompts(9)
    serving, reading = hosts.two_rails()
    with (
        ExpertServer(saved.store, rails=serving) as experts,
        WeightServer(saved.folder, rails=serving) as weights,
    ):
        model = load_model(
            saved.config_only(tmp_path / "client"),
            experts=experts.address,
            weights=weights.address,
            transport="verbs",
            rails=reading,
            timeout=60,
        )
        tokens = alone(model, prompt, 10)
        streamed = model.streamed_experts
        streamed.close()
    assert streamed.transport == "verbs"
    assert streamed.counters().reads > 2 * streamed.slots
    assert tokens == alone(saved.stock(), prompt, 10)
