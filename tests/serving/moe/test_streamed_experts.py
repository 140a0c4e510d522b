import gc
import os
import threading
import time

import pytest
import torch

from slotwise.rdma import ExpertClient, ExpertServer, PeerError
from slotwise.serving import Engine, UnsupportedFeature, load_model
from slotwise.serving.moe import cached_experts
from tests.rdma.hosts import ServerProcess
from tests.serving.tiny import alone, left_padded, random_prompts
from tests.serving.tiny_moe import EXPERTS, LAYERS, MOE_FAMILIES, TOP_K, save_moe

pytestmark = pytest.mark.filterwarnings("ignore:decoding eagerly")
[PROMPT] = random_prompts(9)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("moe"))


def logits(model, prompts=(PROMPT,)):
    with torch.no_grad():
        return model(**left_padded(prompts, model.device)).logits


class AtToken:
    """A streamer that calls `act` when `generate` has given `count` tokens."""

    def __init__(self, count, act):
        self.to_go, self.act = count + 1, act

    def put(self, _):
        self.to_go -= 1
        if self.to_go == 0:
            self.act()

    def end(self):
        pass


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_each_family_gives_stock_tokens_and_logits(tmp_path, family, device):
    saved = save_moe(tmp_path, family)
    stock = saved.stock(device)
    model = load_model(saved.folder, experts=saved.store, device=device)
    assert model.streamed_experts.slots == LAYERS * EXPERTS // 4
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)
    batch = left_padded(random_prompts(12, 3, 7), device) | {"max_new_tokens": 12}
    assert torch.equal(model.generate(**batch), stock.generate(**batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_the_cache_size_nor_the_guesses_change_a_bit(tmp_path, monkeypatch, dtype, device):
    saved = save_moe(tmp_path, dtype=dtype)
    prompts = random_prompts(20, 20)

    def run(size):
        model = load_model(saved.folder, experts=saved.store, expert_cache=size, device=device)
        assert model.dtype == dtype
        return logits(model, prompts), alone(model, PROMPT, 10)

    whole, tokens = run("100%")
    for size, width in [("9%", TOP_K), ("25%", 0), ("50%", EXPERTS)]:
        monkeypatch.setattr(cached_experts, "guess_width", lambda *_, width=width: width)
        small, small_tokens = run(size)
        assert torch.equal(small, whole)
        assert small_tokens == tokens


def test_a_dtype_other_than_the_stores_is_converted_as_stock_converts_it(tmp_path, device):
    saved = save_moe(tmp_path, dtype=torch.bfloat16)
    model = load_model(saved.folder, experts=saved.store, dtype="float32", device=device)
    stock = saved.stock(device, dtype=torch.float32)
    torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


def test_the_next_router_is_a_good_guess_when_layers_change_the_stream_little(tmp_path):
    saved = save_moe(tmp_path, "granitemoe", residual_multiplier=1e-5)
    model = load_model(saved.folder, experts=saved.store)
    before = model.streamed_experts.counters()
    for token in range(1, 41):
        logits(model, [[token]])
    after = model.streamed_experts.counters()
    assert after.uses - before.uses == 40 * LAYERS * TOP_K
    # No router precedes the first layer's.
    assert 0 < after.demand_misses - before.demand_misses <= 40 * TOP_K < after.reads - before.reads


def test_the_engine_batches_a_streamed_model_and_counts_decode_steps(moe, device):
    prompts = random_prompts(5, 11, 8)
    engine = Engine(load_model(moe.folder, experts=moe.store, device=device), max_seq_len=32)
    stock = moe.stock(device)
    assert engine.generate(prompts, 6) == [alone(stock, prompt, 6) for prompt in prompts]
    assert engine.stats.expert_uses == len(prompts) * 5 * LAYERS * TOP_K
    assert 0 < engine.stats.expert_demand_misses < engine.stats.expert_uses


def test_gradients_are_refused_and_inference_mode_leaves_no_mark(moe):
    with torch.inference_mode():
        loaded_inside = load_model(moe.folder, experts=moe.store)
    assert alone(loaded_inside, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)
    output = load_model(moe.folder, experts=moe.store)(**left_padded([PROMPT])).logits
    with pytest.raises(UnsupportedFeature, match="gradients through streamed experts"):
        output.sum().backward()


@pytest.mark.integration
def test_generation_waits_for_a_restarted_server(moe, device):
    with ServerProcess("serve-experts", moe.store) as server:
        model = load_model(moe.folder, experts=server.address, device=device, timeout=60)
        restart = threading.Thread(target=server.start)
        crash = AtToken(4, lambda: (server.kill(), restart.start()))
        tokens = alone(model, PROMPT, 16, streamer=crash)
        restart.join()
    assert tokens == alone(moe.stock(device), PROMPT, 16)


@pytest.mark.parametrize("size", ["9%", "25%"])
def test_a_server_that_stays_away_is_an_error_at_the_deadline_and_no_more(moe, size, device):
    expected = alone(moe.stock(device), PROMPT, 16)
    with ExpertServer(moe.store, rails=None) as server:
        options = {"expert_cache": size, "device": device, "timeout": 1.0}
        model = load_model(moe.folder, experts=server.address, **options)
        for streamer in (AtToken(4, server.close), None):
            start = time.monotonic()
            with pytest.raises(PeerError, match="timed out"):
                alone(model, PROMPT, 16, streamer=streamer)
            assert time.monotonic() - start >= 1.0
    with ExpertServer(moe.store, server.address, rails=None):
        assert alone(model, PROMPT, 16) == expected


@pytest.mark.integration
def test_a_forked_childs_exit_leaves_the_parent_its_loopback_server(moe):
    model = load_model(moe.folder, experts=moe.store)
    if not (child := os.fork()):
        try:
            model.streamed_experts.close()  # as its finalizer does when the interpreter exits
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    cache = model.streamed_experts._cache
    with ExpertClient(cache._client.address, "tcp") as newcomer:
        assert newcomer.fetch(0, 0)
    assert alone(model, PROMPT, 4) == alone(moe.stock(), PROMPT, 4)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_connection_and_the_loopback_server_end_with_the_model(moe, ending):
    def our_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("slotwise")}

    before = our_threads()
    model = load_model(moe.folder, experts=moe.store)
    started = our_threads() - before
    assert started
    if ending == "close":
        model.streamed_experts.close()
        with pytest.raises(PeerError, match="closed"):
            logits(model)
    else:
        del model
        gc.collect()
    assert not started & our_threads()
