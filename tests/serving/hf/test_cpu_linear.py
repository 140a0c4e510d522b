import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from slotwise.serving import Engine, attach
from slotwise.serving.hf import cpu_linear
from slotwise.serving.hf.attention import run_paged
from slotwise.serving.hf.cpu_linear import find_cpu_linears
from tests.serving.architectures import build
from tests.serving.tiny import alone, random_prompts, tiny_model

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


@pytest.fixture(autouse=True)
def slabs_on_two_threads(monkeypatch):
    monkeypatch.setattr(cpu_linear, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(cpu_linear, "_PREFERS_ONEDNN", False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def batched_products(monkeypatch):
    calls, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda *operands: calls.append(1) or bmm(*operands))
    return calls


@pytest.fixture
def onednn_products(monkeypatch):
    """The rows of each."""
    monkeypatch.setattr(cpu_linear, "_PREFERS_ONEDNN", True)
    operator = torch.ops.mkldnn._linear_pointwise
    calls, product = [], operator._op
    monkeypatch.setattr(operator, "_op", lambda *args: calls.append(len(args[0])) or product(*args))
    return calls


def wide_model():
    return tiny_model(hidden_size=256, intermediate_size=258, mlp_bias=True, initializer_range=0.1)


@torch.no_grad()
def in_a_pass(module, forward):
    return run_paged(tiny_model().config, None, forward, linears=find_cpu_linears(module))


@pytest.mark.parametrize("shape", [(256,), (0, 256), (1, 1, 256), (3, 5, 256)])
@pytest.mark.parametrize(("outputs", "is_split"), [(300, True), (301, False), (100, False)])
def test_the_product_is_stocks(shape, outputs, is_split, batched_products):
    linear, states = nn.Linear(256, outputs), torch.randn(shape)
    torch.testing.assert_close(in_a_pass(linear, lambda: linear(states)), linear(states))
    assert bool(batched_products) == is_split


@pytest.mark.parametrize(("rows", "is_split"), [(1, False), (3, False), (4, True)])
def test_rows_that_mkl_does_better_are_left_to_it(rows, is_split, batched_products, monkeypatch):
    monkeypatch.setattr(cpu_linear, "_FEWEST_ROWS", 4)
    linear, states = nn.Linear(256, 256), torch.randn(1, rows, 256)
    torch.testing.assert_close(in_a_pass(linear, lambda: linear(states)), linear(states))
    assert bool(batched_products) == is_split


@pytest.mark.parametrize(
    ("shape", "calls"), [((0,), 0), ((), 0), ((1, 1), 0), ((2,), 1), ((3, 5), 1)]
)
def test_onednn_takes_two_rows_or_more(shape, calls, onednn_products):
    linear, strided = nn.Linear(256, 301), torch.randn(*shape, 512)[..., ::2]
    torch.testing.assert_close(in_a_pass(linear, lambda: linear(strided)), linear(strided))
    assert len(onednn_products) == calls


def test_onednn_is_given_few_shapes_and_little_padding(onednn_products):
    linear, counts = nn.Linear(256, 256), range(2, 257)
    batches = [torch.randn(1, count, 256) for count in counts]
    outputs = in_a_pass(linear, lambda: list(map(linear, batches)))
    torch.testing.assert_close(outputs, list(map(linear, batches)))
    assert len(set(onednn_products)) == 15 + 4 * 8
    assert all(rows <= 1.125 * count for rows, count in zip(onednn_products, counts, strict=True))


def test_onednn_sees_an_edited_weight(onednn_products):
    linear, states = nn.Linear(256, 256), torch.randn(4, 256)
    for _ in range(2):
        linear.weight.data.neg_()
        torch.testing.assert_close(in_a_pass(linear, lambda: linear(states)), linear(states))
    assert len(onednn_products) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, partial(torch.autocast, "cpu")])
def test_gradients_and_autocast_are_not_given_to_onednn(mode, onednn_products):
    linear, states = nn.Linear(256, 256, bias=False), torch.randn(4, 256)
    forward = mode()(lambda: linear(states))
    torch.testing.assert_close(in_a_pass(linear, forward), forward())
    assert not onednn_products


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.integration
def test_the_engine_gives_stocks_tokens_on_onednn(compile, onednn_products):
    model, prompts = wide_model(), random_prompts(9, 2)
    engine = Engine(model, compile=compile)
    onednn_products.clear()
    assert engine.generate(prompts, 4) == [alone(model, prompt, 4) for prompt in prompts]
    assert len(onednn_products) == 4 * 2 * 5


def test_engine_and_attach_give_stocks_tokens_and_leave_the_model_as_it_was(batched_products):
    model, (prompt,) = wide_model(), random_prompts(9)
    classes, expected = list(map(type, model.modules())), alone(model, prompt, 4)
    assert Engine(model).generate([prompt], 4) == [expected]
    assert len(batched_products) == 4 * 2 * 5  # the K and V projections are too small
    attach(model)
    assert alone(model, prompt, 4) == expected
    assert len(batched_products) == 2 * 4 * 2 * 5
    assert list(map(type, model.modules())) == classes


@pytest.mark.parametrize("fewest_rows", [0, 4])
@pytest.mark.integration
def test_a_compiled_layer_stays_one_graph_at_any_number_of_rows(fewest_rows, monkeypatch):
    monkeypatch.setattr(cpu_linear, "_FEWEST_ROWS", fewest_rows)
    model, prompts, graphs = wide_model(), random_prompts(9, 2), []
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        answers = Engine(model, compile=True).generate(prompts, 4)
    assert answers == [alone(model, prompt, 4) for prompt in prompts]
    assert counters["graph_break"] == {}
    assert ["bmm" in graph.code for graph in graphs] == [True, fewest_rows == 0]


@pytest.mark.parametrize("way", ["attach", "engine", "compiled"])
@pytest.mark.integration
def test_hooks_see_the_users_own_classes(way):
    model, seen = build("granitemoehybrid", hidden_size=256, mamba_d_head=64), set()
    classes = {module: type(module) for module in model.modules()}
    with torch.compiler.set_stance(force_backend="eager"):
        engine = Engine(model, compile=way == "compiled", share_prefixes=False, max_batch=1)
        look = torch.compiler.disable(lambda *_: seen.update((m, type(m)) for m in classes))
        model.lm_head.register_forward_hook(look)
        attach(model)
        alone(model, [5, 6], 2) if way == "attach" else engine.generate([[5, 6]], 2)
    assert seen == set(classes.items())


def test_a_layers_own_forward_is_kept():
    linear = nn.Linear(256, 256)
    linear.forward = own = lambda states: -states
    assert torch.equal(in_a_pass(linear, lambda: linear(torch.ones(256))), -torch.ones(256))
    assert linear.forward is own


def test_a_pass_that_fails_leaves_the_model_as_it_was():
    linear = nn.Linear(256, 256)
    with pytest.raises(RuntimeError):
        in_a_pass(linear, lambda: linear(torch.zeros(3)))
    assert (type(linear), "forward" in vars(linear)) == (nn.Linear, False)


def test_another_thread_gets_the_stock_layer_meanwhile(batched_products):
    linear, results = nn.Linear(256, 256), []
    other = threading.Thread(target=lambda: results.append(linear(torch.ones(256))))
    in_a_pass(linear, lambda: (other.start(), other.join()))
    assert torch.equal(results[0], linear(torch.ones(256)))
    assert not batched_products
