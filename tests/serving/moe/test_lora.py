import copy
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from slotwise.rdma import PeerError, WeightServer
from slotwise.serving import Engine, load_adapter, load_model
from tests.serving.tiny import alone, left_padded, random_prompts
from tests.serving.tiny_moe import save_moe

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:target_parameters")
[PROMPT] = random_prompts(40)
ATTENTION = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "attention": ATTENTION,
    "wider": {"r": 8, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "o_proj"]},
    "embedding": {"r": 2, "target_modules": ["embed_tokens"]},
    "dora": ATTENTION | {"use_dora": True},
    "saved-modules": ATTENTION | {"modules_to_save": ["lm_head", "gate"]},
    "tokens": ATTENTION | {"trainable_token_indices": PROMPT[:3]},
    "router": {"r": 2, "target_modules": ["gate"]},
    "experts": {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
}
QWEN_ADAPTERS = {
    "all-linear": {"r": 2, "target_modules": "all-linear"},
    "router": {"r": 2, "target_modules": ["gate"]},
    "fused": {"r": 2, "target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
    "gate-up": {"r": 3, "target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]},
    "down": {"r": 3, "target_modules": [], "target_parameters": ["experts.down_proj"]},
    "saved-router": ATTENTION | {"modules_to_save": ["gate"]},
}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def save_adapter(base, folder, settings):
    trained = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def adapters(moe, tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    torch.manual_seed(0)
    for name, settings in ADAPTERS.items():
        save_adapter(moe.stock(), parent / name, settings)

    def variant(name, tensors=lambda tensors: tensors, **settings):
        folder = shutil.copytree(parent / "attention", parent / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        original = load_file(parent / "attention" / "adapter_model.safetensors")
        save_file(tensors(original), folder / "adapter_model.safetensors")

    variant("other-rank", r=5)
    variant("other-modules", target_modules=["c_attn"])
    variant("incomplete", lambda tensors: dict(list(tensors.items())[1:]))
    variant("new-base", lambda t: t | {f"{Q_PROJ}.base_layer.weight": torch.ones(32, 32)})
    variant("pissa", init_lora_weights="pissa")
    variant("megatron", megatron_config={"tensor_model_parallel_size": 1})
    variant("head", modules_to_save=["lm_head"])
    variant("ia3", peft_type="IA3")
    return parent


@pytest.fixture(scope="module")
def address(moe, adapters):
    with WeightServer([moe.folder, *adapters.iterdir()]) as server:
        yield server.address


def logits(model):
    with torch.no_grad():
        return model(**left_padded([PROMPT], model.device)).logits


@pytest.mark.parametrize("streamed", [False, True])
def test_each_swap_gives_the_logits_of_that_adapter_from_disk(
    moe, adapters, address, streamed, device
):
    options = {"experts": moe.store if streamed else None, "device": device}
    model = load_model(moe.folder, **options)
    base = logits(model)
    for name in [*ADAPTERS, "attention"]:
        if streamed and name == "experts":
            continue
        from_disk = peft.PeftModel.from_pretrained(
            load_model(moe.folder, **options), adapters / name
        )
        key = load_adapter(model, address, name)
        assert list(model.peft_config) == model.active_adapters() == [key]
        assert torch.equal(logits(model), logits(from_disk)), name
        assert not torch.allclose(logits(model), base, atol=0.01)
        model.disable_adapters()
        assert torch.equal(logits(model), base)


def test_an_adapter_saved_again_while_it_is_served_is_the_one_loaded(moe, tmp_path):
    folder, model = save_adapter(moe.stock(), tmp_path / "lora", ATTENTION), load_model(moe.folder)
    with WeightServer(folder) as server:
        for settings in (ATTENTION, ADAPTERS["wider"]):
            load_adapter(model, server.address, "lora")
            before = logits(model)
            save_adapter(moe.stock(), folder, settings)
            load_adapter(model, server.address, "lora")
            from_disk = peft.PeftModel.from_pretrained(load_model(moe.folder), folder)
            assert torch.equal(logits(model), logits(from_disk))
            assert not torch.allclose(logits(model), before, atol=0.01)


def save_with_a_tensor_for_each_expert(folder, config):
    """As PEFT saved an adapter while transformers had a module for each expert."""
    inter, hidden, tensors = config.moe_intermediate_size, config.hidden_size, {}
    shapes = {"gate": (inter, hidden), "up": (inter, hidden), "down": (hidden, inter)}
    for layer, expert in itertools.product(range(2), range(config.num_experts)):
        for role, (rows, columns) in shapes.items():
            path = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{role}_proj"
            tensors[f"{path}.lora_A.weight"] = 0.2 * torch.randn(2, columns)
            tensors[f"{path}.lora_B.weight"] = 0.2 * torch.randn(rows, 2)
    peft.LoraConfig(r=2, target_modules=[f"{role}_proj" for role in shapes]).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("dtype", "dense_layers"), [(torch.float32, []), (torch.bfloat16, [1])], ids=["fp32", "bf16"]
)
def test_qwen_adapters_give_pefts_logits_after_any_other(tmp_path, dtype, dense_layers):
    sizes = {"num_hidden_layers": 2, "mlp_only_layers": dense_layers}
    saved = save_moe(tmp_path, "qwen3_moe", dtype=dtype, **sizes)
    model = saved.stock()
    folders = [
        save_adapter(copy.deepcopy(model), tmp_path / name, settings)
        for name, settings in QWEN_ADAPTERS.items()
    ]
    if not dense_layers:
        folders.append(save_with_a_tensor_for_each_expert(tmp_path / "unfused", model.config))
    base = logits(model)
    expected = {
        folder.name: logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), folder))
        for folder in folders
    }
    pairs = itertools.combinations(expected, 2)
    order = list(expected) if dense_layers else [name for a, b in pairs for name in (a, b, a)]
    with WeightServer(folders) as server:
        for name in order:
            load_adapter(model, server.address, name, transport="tcp")
            assert torch.equal(logits(model), expected[name]), name
            assert not torch.allclose(expected[name], base, atol=0.01)


def test_the_callers_own_adapter_outlives_our_swaps(moe, adapters, address):
    model = moe.stock()
    model.load_adapter(str(adapters / "wider"), "mine")
    mine = logits(model)
    for name in ("experts", "attention"):
        with torch.device("meta"):  # torch's default has no say in where an adapter goes
            key = load_adapter(model, address, name)
        from_disk = peft.PeftModel.from_pretrained(moe.stock(), adapters / name)
        assert torch.equal(logits(model), logits(from_disk))
    assert list(model.peft_config) == ["mine", key]
    model.set_adapter("mine")
    assert torch.equal(logits(model), mine)


def test_an_engine_follows_a_swap_and_shares_no_prefix_across_it(moe, adapters, address):
    model = load_model(moe.folder, experts=moe.store)
    engine = Engine(model, max_seq_len=64)
    for name in ("attention", "saved-modules", "router"):
        load_adapter(model, address, name)
        from_disk = peft.PeftModel.from_pretrained(moe.stock(), adapters / name)
        assert engine.generate([PROMPT], 8) == [alone(from_disk, PROMPT, 8)]
    assert engine.stats.prefix_hit_tokens == 0


REFUSALS = {
    "other-rank": "does not fit.*size mismatch",
    "incomplete": "does not fit",
    "other-modules": "c_attn",
    "experts": "adapting streamed experts",
    "new-base": "replaces model.layers.0.self_attn.q_proj.weight",
    "pissa": "pissa",
    "megatron": "megatron_config",
    "head": "modules_to_save.*lm_head",
    "ia3": "IA3",
    "mixtral-0": "no adapter_config.json",
    "unserved": "unserved",
}


@pytest.mark.parametrize("earlier", [None, "wider", "router"])
def test_a_refused_adapter_leaves_the_model_as_it_was(moe, address, earlier):
    def state():
        trainable = [weight.requires_grad for weight in model.parameters()]
        return list(model.named_modules()), trainable, list(getattr(model, "peft_config", []))

    model = load_model(moe.folder, experts=moe.store)
    if earlier:
        load_adapter(model, address, earlier)
    before, structure = logits(model), state()
    for name, cause in REFUSALS.items():
        with pytest.raises((ValueError, PeerError), match=cause):
            load_adapter(model, address, name)
        assert state() == structure, name
        assert torch.equal(logits(model), before), name
    load_adapter(model, address, "attention")
    assert not torch.allclose(logits(model), before, atol=0.01)
