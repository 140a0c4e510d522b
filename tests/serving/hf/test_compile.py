"""Most cases stop after tracing, where our part ends: generating C++ takes long."""

import pytest
import torch
from torch._dynamo.utils import counters

from slotwise.serving import Engine, load_model
from slotwise.serving.hf import compile
from tests.serving.architectures import NAMES, build
from tests.serving.tiny import alone, assert_nothing_leaked, random_prompts, tiny_model
from tests.serving.tiny_moe import save_moe

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:no prefix sharing")]


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    compile._compiled.cache_clear()
    counters.clear()


@pytest.fixture
def traced_only():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


def serve_as_rows_come_and_go(model, stock=None, **settings):
    prompts, counts = random_prompts(9, 21, 3, 1), (3, 5, 9, 2)
    expected = [alone(stock or model, *request) for request in zip(prompts, counts, strict=True)]
    classes = list(map(type, model.modules()))
    engine = Engine(model, compile=True, max_seq_len=64, **settings)
    at_first, requests = graphs(), []
    for request in zip(prompts, counts, strict=True):
        requests.append(engine.submit(*request))
        engine.step()
    while engine.busy:
        engine.step()
    assert [request.output for request in requests] == expected
    assert graphs() == at_first > 0
    assert list(map(type, model.modules())) == classes
    assert_nothing_leaked(engine)


def test_all_layers_and_sizes_share_two_graphs(device):
    serve_as_rows_come_and_go(tiny_model(device=device, num_hidden_layers=3), draft_tokens=2)
    assert (graphs(), counters["graph_break"]) == (2, {})
    assert counters["inductor"]


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid"])
def test_sinks_experts_and_state(name, traced_only, device):
    if name not in NAMES:
        pytest.skip(f"this transformers has no {name}")
    serve_as_rows_come_and_go(build(name).to(device))


def test_latent_layers_share_their_graphs_too(traced_only, device):
    serve_as_rows_come_and_go(build("deepseek_v3", first_k_dense_replace=4).to(device))
    assert graphs() == 2


def test_new_weights_are_used(traced_only):
    model, (prompt,) = tiny_model(), random_prompts(9)
    engine = Engine(model, compile=True)
    before = engine.generate([prompt], 6)
    model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True)
    assert before != engine.generate([prompt], 6) == [alone(model, prompt, 6)]


def test_compiled_code_costs_no_engine_its_prefixes(traced_only):
    for engine in Engine(tiny_model(), compile=True), Engine(tiny_model()):
        for _ in range(2):
            engine.generate(random_prompts(33), 2)
        assert engine.stats.prefix_hit_tokens == 32


def test_a_hook_on_one_layer_is_heeded(traced_only):
    model, (prompt,) = tiny_model(), random_prompts(9)
    engine = Engine(model, compile=True, share_prefixes=False)
    before = engine.generate([prompt], 6)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: -output)
    assert before != engine.generate([prompt], 6) == [alone(model, prompt, 6)]


def test_an_adapter_is_switched_off(traced_only):
    peft, (prompt,) = pytest.importorskip("peft"), random_prompts(9)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config).eval()
    engine, adapted = Engine(model, compile=True), alone(model, prompt, 6)
    assert engine.generate([prompt], 6) == [adapted]
    with model.disable_adapter():
        assert [adapted] != engine.generate([prompt], 6) == [alone(model, prompt, 6)]


@pytest.mark.filterwarnings("ignore:decoding eagerly")
def test_streamed_experts(traced_only, tmp_path):
    saved = save_moe(tmp_path)
    serve_as_rows_come_and_go(load_model(saved.folder, experts=saved.store), saved.stock())


def test_a_model_wrapped_by_torch_is_not_silently_run_uncompiled():
    with pytest.warns(UserWarning, match="pass compile=True"):
        Engine(torch.compile(tiny_model()))
    with pytest.raises(TypeError, match="compile"):
        Engine(tiny_model(), compile="no")
