"""Prefixes and graphs belong to the model that computed them."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MethodType

import pytest
import torch
from transformers.models.llama import modeling_llama

from slotwise.serving import Engine, UnsupportedFeature, attach, load_model
from slotwise.serving.engine.model_watch import Inventory
from tests.serving.architectures import build
from tests.serving.tiny import alone, random_prompts, tiny_model

peft = pytest.importorskip("peft")

(PROMPT,) = random_prompts(33)


def lora():
    return peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)


def overwrite_adapter(model, seed):
    """As PEFT's hot swap does it: through `.data`, which torch's version counters do not see."""
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * 0.3)


def serve(engine, model):
    """Checks the tokens, and returns how many were reused."""
    before = engine.stats.prefix_hit_tokens
    assert engine.generate([PROMPT], 10) == [alone(model, PROMPT, 10)]
    return engine.stats.prefix_hit_tokens - before


def test_new_weights_under_an_old_adapter_name_reuse_nothing(device):
    model = peft.get_peft_model(tiny_model(device=device), lora(), adapter_name="a")
    engine = Engine(model.eval())
    overwrite_adapter(model, seed=1)
    first = alone(model, PROMPT, 10)
    assert [serve(engine, model), serve(engine, model)] == [0, 32]
    overwrite_adapter(model, seed=2)
    assert alone(model, PROMPT, 10) != first
    assert serve(engine, model) == 0
    overwrite_adapter(model, seed=1)
    assert serve(engine, model) == 32


def test_each_adapter_and_the_base_model_keep_their_own_prefixes(device):
    base = tiny_model(device=device)
    engine = Engine(base)
    assert serve(engine, base) == 0
    model = peft.get_peft_model(base, lora(), adapter_name="a")
    model.add_adapter("b", lora())
    for adapter, reused in [("a", 0), ("b", 0), ("a", 32)]:
        model.set_adapter(adapter)
        assert serve(engine, model.eval()) == reused
    with model.disable_adapter():
        assert serve(engine, model) == 32


def test_a_swap_in_mid_request_recomputes_it_with_the_new_adapter(device):
    model = peft.get_peft_model(tiny_model(device=device), lora(), adapter_name="a")
    model.add_adapter("b", lora())
    engine = Engine(model.eval(), burst=2)
    request = engine.submit(PROMPT, 12)
    engine.step()
    engine.step()
    model.set_adapter("b")
    expected = request.output + alone(model, PROMPT + request.output, 9)
    assert list(engine.stream(request)) == expected


def test_new_base_weights_reuse_nothing(device):
    model = tiny_model(device=device)
    engine = Engine(model)
    assert serve(engine, model) == 0
    model.load_state_dict(tiny_model(seed=1).state_dict())
    assert [serve(engine, model), serve(engine, model)] == [0, 32]


def merge_an_adapter(model):
    peft.get_peft_model(model, lora()).merge_and_unload()


def change_one_number(model):
    model.get_input_embeddings().weight.data[PROMPT[0], 5] += 9


def negate_the_keys(model):
    model.model.layers[0].self_attn.k_proj.weight.data.neg_()


def shuffle_the_values(model):
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    weight.copy_(weight.flip(0))


def change_a_buffer(model):
    model.model.rotary_emb.inv_freq.mul_(0.5)


def negate_one_row(model):
    model.get_input_embeddings().weight.data[PROMPT[0]].neg_()


def double_one_row(model):
    model.get_input_embeddings().weight.data[PROMPT[0]].mul_(2)


def swap_two_rows(model):
    weight = model.get_input_embeddings().weight.data
    weight[PROMPT[:2]] = weight[PROMPT[1::-1]]


def transpose_a_matrix(model):
    weight = model.model.layers[0].self_attn.q_proj.weight
    weight.data = weight.data.T


def change_an_attribute(model):
    model.model.layers[0].self_attn.scaling *= 3


def change_the_config(model):
    model.config.num_hidden_layers = 1


def replace_an_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def change_a_class(model):
    model.model.layers[0].mlp.act_fn.__class__ = torch.nn.Identity


def swap_the_layers_mlps(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


UNCOUNTED = [
    merge_an_adapter, change_one_number, negate_the_keys, shuffle_the_values, change_a_buffer,
    negate_one_row, double_one_row, swap_two_rows, change_an_attribute, change_the_config,
    replace_an_activation, change_a_class, swap_the_layers_mlps, transpose_a_matrix,
]  # fmt: skip


@pytest.mark.parametrize("change", UNCOUNTED)
def test_a_change_that_no_counter_sees_reuses_nothing(change, device):
    model = tiny_model(device=device)
    engine = Engine(model)
    assert serve(engine, model) == 0
    change(model)
    assert [serve(engine, model), serve(engine, model)] == [0, 32]


def test_an_adapter_named_like_a_layer_hides_no_change_to_that_layer(device):
    model = peft.get_peft_model(tiny_model(device=device), lora(), adapter_name="0").eval()
    engine = Engine(model)
    with model.disable_adapter():
        assert [serve(engine, model), serve(engine, model)] == [0, 32]
        model.get_base_model().model.layers[0].mlp.up_proj.weight.data[3].neg_()
        assert serve(engine, model) == 0


@pytest.mark.parametrize("new_tokens", [1, 6])
def test_an_adapter_that_a_pass_unmerges_leaves_no_prefix_behind(new_tokens, device):
    model = peft.get_peft_model(tiny_model(device=device), lora()).eval()
    engine = Engine(model)
    model.merge_adapter()
    with model.disable_adapter():
        engine.generate([PROMPT], new_tokens)
    assert serve(engine, model.merge_and_unload()) == 0


def test_an_adapters_scale_and_its_switch_in_one_layer_count(device):
    model = peft.get_peft_model(tiny_model(device=device), lora()).eval()
    engine, layer = Engine(model), model.get_base_model().model.layers[1].self_attn.v_proj
    assert serve(engine, model) == 0
    layer.set_scale("default", 3)
    assert serve(engine, model) == 0
    layer.enable_adapters(False)
    assert [serve(engine, model), serve(engine, model)] == [0, 32]


def test_autocast_has_prefixes_of_its_own():
    engine = Engine(model := tiny_model())
    with torch.autocast("cpu"):
        engine.generate([PROMPT], 2)
    assert [serve(engine, model), serve(engine, model)] == [0, 32]


def test_what_computes_nothing_new_keeps_the_prefixes(device):
    model = tiny_model(device=device)
    model(torch.tensor([PROMPT], device=device), output_hidden_states=True)  # It installs hooks.
    attach(model)
    engine = Engine(model)
    assert serve(engine, model) == 0
    model.load_state_dict(tiny_model().state_dict())
    model.train().eval().requires_grad_(False)
    model.generation_config.temperature = 0.5
    model.register_forward_hook(lambda *_: None)
    assert serve(engine, model) == 32


def hook(model, steer, monkeypatch):
    model.model.layers[0].register_forward_hook(lambda _, __, out: steer(out))


def hook_in_place(model, steer, monkeypatch):
    def write(_, __, out):
        out.copy_(steer(out))

    model.model.layers[0].register_forward_hook(write)


def pre_hook(model, steer, monkeypatch):
    model.model.layers[1].register_forward_pre_hook(lambda _, args: (steer(args[0]), *args[1:]))


def global_hook(model, steer, monkeypatch):
    def of_one(module, _, out):
        return steer(out) if module is model.model.layers[0] else None

    monkeypatch.setitem(torch.nn.modules.module._global_forward_hooks, -1, of_one)


def own_forward(model, steer, monkeypatch):
    mlp = model.model.layers[0].mlp
    mlp.forward = MethodType(lambda self, x: steer(type(self).forward(self, x)), mlp)


def own_module(model, steer, monkeypatch):
    class Steer(torch.nn.Module):
        def forward(self, x):
            return steer(x)

    model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp, Steer())


def patched_class(model, steer, monkeypatch):
    stock = modeling_llama.LlamaMLP.forward
    patched = torch.no_grad()(lambda self, x: steer(stock(self, x)))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", patched)


def patched_function(model, steer, monkeypatch):
    stock = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: steer(stock(x)))


def patched_with_an_object(model, steer, monkeypatch):
    class Rotate:
        def __call__(self, x, stock=modeling_llama.rotate_half):
            return steer(stock(x))

    monkeypatch.setattr(modeling_llama, "rotate_half", Rotate())


def patched_torch(model, steer, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: steer(x * x.sigmoid()))


@pytest.mark.parametrize(
    ("install", "in_graphs"),
    [
        (hook, True), (own_forward, True), (hook, False), (hook_in_place, False), (pre_hook, False),
        (global_hook, False), (own_module, False), (patched_class, False),
        (patched_function, False), (patched_with_an_object, False), (patched_torch, False),
    ],
)  # fmt: skip
@pytest.mark.cuda
@pytest.mark.integration
def test_nothing_outlives_a_call_under_code_that_may_read_anything(
    install, in_graphs, device, monkeypatch
):
    model, strength = tiny_model(device=device), [2.0]
    engine = Engine(model, **{"kernels": "triton", "max_batch": 1} if in_graphs else {})
    answers = [engine.generate([PROMPT], 4)]
    install(model, lambda x: x + strength[0], monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for strength[0] in 2.0, -2.0:
            answers.append(engine.generate([PROMPT], 4))
            assert answers[-1] == [alone(model, PROMPT, 4)] != answers[-2]
    assert sum("no prefix is kept" in str(each.message) for each in caught) == 1
    assert (engine.stats.prefix_hit_tokens, engine.eager_reason) == (0, None)


def test_a_hooked_model_shares_within_a_call_and_between_calls_once_the_hook_is_gone(device):
    model = tiny_model(device=device)
    engine = Engine(model)
    with model.model.layers[0].register_forward_hook(lambda _, __, out: out + 2):
        assert engine.generate([PROMPT] * 2, 5) == [alone(model, PROMPT, 5)] * 2
    assert engine.stats.prefix_hit_tokens == 32
    assert [serve(engine, model), serve(engine, model)] == [0, 32]


def test_a_hook_that_comes_or_goes_in_mid_request_recomputes_it(device):
    model = tiny_model(device=device)
    engine = Engine(model, burst=1)
    request = engine.submit(PROMPT, 14)
    engine.step()
    with model.model.layers[0].register_forward_hook(lambda _, __, out: out + 2):
        expected = request.output + alone(model, request.tokens, 5)
        while len(request.output) < 6:
            engine.step()
    assert request.output == expected
    expected += alone(model, request.tokens, 8)
    assert list(engine.stream(request)) == expected


def test_a_hook_that_leaves_its_output_on_the_module_restarts_no_request():
    model = tiny_model()
    model.model.layers[0].register_forward_hook(lambda self, _, out: setattr(self, "last", out))
    engine = Engine(model, prefill_tokens=4)
    request = engine.submit(PROMPT, 1)
    for _ in range(9):
        engine.cancel(engine.submit([1], 1))
        engine.step()
    assert request.output == alone(model, PROMPT, 1)


def steer_the_last_token(_, __, out):
    out[:, -1] += 2


def steer_it_unseen(_, __, out):
    out.data[:, -1] += 2


def steer_after_a_preamble(_, __, out):
    out[:, 8:] += 2


@pytest.mark.parametrize(
    "late_hook",
    [
        steer_the_last_token, steer_it_unseen, steer_after_a_preamble,
        lambda _, __, out: out.cumsum(1),
        lambda _, __, out: out + 2 if out.shape[1] > 1 else out,
    ],
)  # fmt: skip
def test_a_later_hook_that_cannot_be_packed_is_refused_until_it_is_removed(late_hook):
    engine = Engine(model := tiny_model())
    serve(engine, model)
    with model.model.layers[0].register_forward_hook(late_hook):
        for _ in range(2):
            with pytest.raises(UnsupportedFeature, match="packing tokens"):
                engine.generate([PROMPT, PROMPT[:5]], 3)
    assert serve(engine, model) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_that_steers_only_decode_steps_is_refused(dtype):
    model = tiny_model().to(dtype)
    layer = model.model.layers[0]
    with layer.register_forward_hook(lambda _, __, out: out + 2):
        assert len(Engine(model).generate([PROMPT], 3)[0]) == 3
    layer.register_forward_hook(lambda _, __, out: out + 2 if out.shape[1] == 1 else out)
    with pytest.raises(UnsupportedFeature, match="packing tokens"):
        Engine(model).generate([PROMPT], 3)


def test_two_engines_in_two_threads_leave_a_hook_as_it_was():
    model, look = tiny_model(), lambda *_: None
    model.model.layers[0].register_forward_hook(look)

    def run(engine):
        return [engine.generate([PROMPT], 2)[0] for _ in range(20)]

    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(run, [Engine(model), Engine(model)]))
    assert outputs == [[alone(model, PROMPT, 2)] * 20] * 2
    assert list(model.model.layers[0]._forward_hooks.values()) == [look]


def test_a_change_that_needs_another_pool_is_refused():
    engine = Engine(model := tiny_model())
    model.bfloat16()
    with pytest.raises(UnsupportedFeature, match=r"dtype.*new Engine"):
        engine.generate([PROMPT], 1)
    other = tiny_model(num_key_value_heads=4).model.layers[1].self_attn
    model.float().model.layers[1].self_attn, other.config = other, model.config
    with pytest.raises(UnsupportedFeature, match=r"layers cache.*new Engine"):
        engine.generate([PROMPT], 1)


def test_a_latent_layer_that_is_replaced_is_followed():
    engine = Engine(model := build("deepseek_v3"))
    assert serve(engine, model) == 0
    other = build("deepseek_v3").model.layers[1].self_attn
    other.kv_b_proj.weight.data.neg_()
    model.model.layers[1].self_attn, other.config = other, model.config
    assert serve(engine, model) == 0


def test_prompts_that_waited_for_weights_which_came_and_went_are_not_reused(device):
    model = tiny_model(device=device)
    engine = Engine(model, max_batch=1)
    _, waiting = engine.submit([1], 2), engine.submit(PROMPT, 2)
    engine.step()
    negate_one_row(model)
    list(engine.stream(waiting))
    negate_one_row(model)
    assert serve(engine, model) == 0


def assign_other_tensors(model):
    model.load_state_dict(tiny_model(device=model.device, seed=1).state_dict(), assign=True)


@pytest.mark.parametrize("change", [*UNCOUNTED, assign_other_tensors])
def test_a_change_while_the_engine_is_busy_reuses_nothing(change, device):
    model = tiny_model(device=device)
    engine = Engine(model)
    engine.submit(PROMPT, 40)
    engine.step()
    change(model)
    request = engine.submit(PROMPT, 10)
    assert list(engine.stream(request)) == alone(model, PROMPT, 10)
    assert engine.stats.prefill_tokens == 2 * len(PROMPT) + 1 + 1


def test_weights_loaded_in_mid_request_recompute_it(device):
    model = tiny_model(device=device)
    engine = Engine(model)
    request = engine.submit(PROMPT, 8)
    engine.step()
    model.load_state_dict(tiny_model(seed=1).state_dict())
    expected = request.output + alone(model, PROMPT + request.output, 7)
    assert list(engine.stream(request)) == expected


def test_prompt_tuning_is_refused_and_not_ignored():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UnsupportedFeature, match="prompt-learning"):
        Engine(peft.get_peft_model(tiny_model(), config))


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe", "gpt_neox"])
def test_a_model_that_was_loaded_from_files_reuses_its_prefixes(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    engine = Engine(load_model(tmp_path))
    for _ in range(2):
        engine.generate(random_prompts(33), 2)
    assert engine.stats.prefix_hit_tokens == 32


def test_a_model_that_is_ready_for_training_is_not_opaque():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.run = {"folder": Path("runs"), "log": logging.getLogger(__name__)}
    model.run["itself"] = model.run
    inventory = Inventory(model)
    assert (inventory.opaque, inventory.hooks) == (None, [])


def test_an_offloaded_weight_is_named():
    model = tiny_model()
    model.lm_head.to("meta")
    assert Inventory(model).opaque == "model.lm_head.weight is offloaded or sparse"
