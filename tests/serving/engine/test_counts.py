"""Exact counts of what an engine launches, captures and holds."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from ptx_emulator import Graph, counted
from ptx_emulator.graphs import is_a_launch
from slotwise.serving import Engine
from slotwise.serving.hf.pool import new_pool
from tests.conftest import EMULATED, HAS_GPU
from tests.judge import are_greedy
from tests.memory import bytes_held
from tests.serving.tiny import alone, random_prompts, tiny_model

on_the_emulator = pytest.mark.skipif(not EMULATED, reason="counts on the emulator")
SAMPLING = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-k and top-p": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
}


def recordings():
    return mock.patch.object(Graph, "recording", autospec=True, side_effect=Graph.recording)


@on_the_emulator
@pytest.mark.parametrize(("compiled", "at_most"), [(False, 40), (True, 16)])
def test_launches_of_a_llama_layer(flashinfer, budget, compiled, at_most):
    """A launch is a kernel that a replay runs, or an operator of torch's that it holds."""

    def launches_of_a_step(layers):
        model = tiny_model(num_hidden_layers=layers, head_dim=64, max_position_embeddings=1024)
        engine = Engine(model.bfloat16(), max_batch=1, burst=1, compile=compiled)
        prompts = random_prompts(600)  # long enough that attention is split, and then merged
        with recordings() as recording:
            assert are_greedy(model, prompts, engine.generate(prompts, 12, stop_tokens=()))
        ((graph,),) = (call.args for call in recording.call_args_list)
        with counted() as kernels:
            graph.replay()
        assert any(kernel.name.startswith("triton_") for kernel in kernels) == compiled
        return len(kernels) + len(graph.operators)

    name = f"A Llama layer with compile={compiled}: launches"
    budget(name, launches_of_a_step(2) - launches_of_a_step(1), at_most=at_most)


@on_the_emulator
@pytest.mark.parametrize("draft_tokens", [0, 3])
@pytest.mark.parametrize(
    ("rows", "graphs"), [(4, 9), pytest.param(256, 27, marks=pytest.mark.slow)]
)
def test_no_graph_is_captured_after_a_warm_up(flashinfer, rows, graphs, draft_tokens):
    model = tiny_model(num_hidden_layers=1, head_dim=64, max_position_embeddings=131072).bfloat16()
    prompts = random_prompts(254, *[2] * (rows - 1))  # The first grows past a power of two.

    def serve(sampling):
        """Half of the rows leave at each step."""
        requests = [
            engine.submit(prompt, rows.bit_length() + 1 - row.bit_length(), seed=row, **sampling)
            for row, prompt in enumerate(prompts)
        ]
        return [list(engine.stream(request)) for request in requests]

    with recordings() as recording:
        engine = Engine(model, max_batch=rows, num_pages=2 * rows + 32, draft_tokens=draft_tokens)
        engine.warm_up()
        assert recording.call_count == graphs
        greedy, *_ = map(serve, SAMPLING.values())
        assert recording.call_count == graphs
    assert are_greedy(model, prompts, greedy)


class Readers(TorchDispatchMode):
    """Counts the operators and interpreted kernels that take a tensor of `size` numbers."""

    def __init__(self, size):
        super().__init__()
        self._size, self.count = size, 0

    def note(self, args):
        self.count += any(torch.is_tensor(x) and x.numel() == self._size for x in tree_leaves(args))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if is_a_launch(op):
            self.note(args)
        return op(*args, **kwargs or {})


@pytest.mark.skipif(HAS_GPU, reason="counts through Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter
@pytest.mark.parametrize(("mode", "launches"), [*zip(SAMPLING, [1, 1, 3], strict=True)])
def test_launches_that_take_the_logits(mode, launches):
    rows, vocabulary, interpret = 4, 4099, GridExecutor.__call__
    engine = Engine(tiny_model(vocab_size=vocabulary), max_batch=rows, kernels="triton")
    for prompt in random_prompts(*[5] * rows):
        engine.submit(prompt, 2, seed=0, **SAMPLING[mode])
    engine.step()

    def as_one_launch(*args, **kwargs):
        readers.note(args)
        with _disable_current_modes():
            return interpret(*args, **kwargs)

    with (
        Readers(rows * vocabulary) as readers,
        mock.patch.object(GridExecutor, "__call__", as_one_launch),
    ):
        engine.step()
    assert readers.count == launches


def cache_after_serving(model, prompts, count, length):
    """All the requests are live at once in the default pool, and none is preempted."""
    engine = Engine(model, max_batch=len(prompts), max_seq_len=length)
    requests, most_live = [engine.submit(prompt, count) for prompt in prompts], 0
    while engine.busy:
        engine.step()
        most_live = max(most_live, len(engine.cache.request_ids))
    assert (most_live, engine.stats.preemptions) == (len(prompts), 0)
    assert requests[-1].output == alone(model, prompts[-1], count, prefill_chunk_size=512)
    return engine.cache


@pytest.mark.slow
def test_five_windowed_layers_to_a_full_one_hold_about_a_fifth_of_every_page():
    rows, length, count = 8, 32768, 160
    model = tiny_model(
        "qwen3", num_hidden_layers=6, num_attention_heads=1, num_key_value_heads=1, head_dim=16,
        layer_types=["sliding_attention"] * 5 + ["full_attention"], use_sliding_window=True,
        sliding_window=1024, max_position_embeddings=length,
    )  # fmt: skip
    model.set_attn_implementation("sdpa")
    prompts = random_prompts(*[length + 1 - count] * rows)
    sizes = {"num_pages": rows * length // 16, "max_slots": rows, "max_seq_len": length}
    _, ours = bytes_held(lambda: cache_after_serving(model, prompts, count, length))
    _, every_page = bytes_held(lambda: new_pool(model, keep_every_page=True, **sizes))
    assert 1 / 6 < ours / every_page <= 0.22


def test_an_mla_pool_holds_little_but_latents_and_rotary_keys():
    rows, length, layers = 8, 4096, 2
    model = tiny_model(
        "deepseek_v3", num_attention_heads=128, num_key_value_heads=128, kv_lora_rank=512,
        qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128, q_lora_rank=16,
        num_hidden_layers=layers, first_k_dense_replace=layers, max_position_embeddings=length,
        initializer_range=0.06,
    )  # fmt: skip
    prompts = random_prompts(*range(9, 9 + rows))
    _, held = bytes_held(lambda: cache_after_serving(model, prompts, 4, length))
    assert 1 <= held / (rows * length * layers * (512 + 64) * model.dtype.itemsize) <= 1.05
