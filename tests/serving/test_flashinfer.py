"""Models through FlashInfer: its own kernels, on a GPU or on the emulator.

In 16 bits near-ties may flip, so tokens are not compared. A stock fp32 pass reads the same text,
and its log-probabilities must be ours. Attention is sharp, so that a few wrong keys move them.
"""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from slotwise.kernels.planning.schedule import write_schedule
from slotwise.kvcache.attention import backend, cascade, plan_layout, selector
from slotwise.serving import Engine, attach
from tests.judge import stock_logits
from tests.kvcache.flashinfer_harness import FP8, capture_own_graph
from tests.serving.tiny import assert_nothing_leaked, left_padded, random_prompts, tiny_model

pytestmark = pytest.mark.usefixtures("flashinfer")

EXAMPLE = Path(__file__).parents[2] / "docs" / "flashinfer_engine.py"
# Rounding moves a log-probability by up to 0.03 on the emulator, and FP8 pages by up to 0.16.
TOLERANCE, FP8_TOLERANCE = 0.08, 0.35
PROMPTS = random_prompts(1, 15, 250)
NEW_TOKENS = 12
# Every token takes both experts, so that rounding cannot change the routing.
SHAPES = {
    "llama": {"num_attention_heads": 6, "head_dim": 64},
    "gpt_oss": {
        "num_attention_heads": 6, "head_dim": 64, "sliding_window": 7,
        "num_local_experts": 2, "num_experts_per_tok": 2,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32,
        "qk_nope_head_dim": 32, "v_head_dim": 48, "first_k_dense_replace": 1,
        "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "n_group": 1, "topk_group": 1,
    },
}  # fmt: skip


def bf16_model(device, family="llama"):
    sizes = {"hidden_size": 192, "initializer_range": 0.06, "max_position_embeddings": 512}
    model = tiny_model(family, device, **sizes, **SHAPES[family])
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "q_b_proj.weight")):
            weight.data *= 3
    return model.bfloat16()


def stock_logprobs(prompts, outputs, device, family):
    """Those of every token at each place of each output, given the text before it."""
    reference, found = bf16_model(device, family).float(), []
    for prompt, output in zip(prompts, outputs, strict=True):
        found.append(stock_logits(reference, prompt, output).log_softmax(-1))
    return torch.stack(found).cpu()


def assert_right(outputs, logprobs, device, family="llama", is_fp8=False, prompts=PROMPTS):
    """`logprobs` are those of the chosen tokens, if they are known."""
    stock = stock_logprobs(prompts, outputs, device, family)
    chosen = stock.gather(2, torch.tensor(outputs)[..., None])[..., 0]
    if logprobs is not None:
        error = (chosen - torch.as_tensor(logprobs)).abs().max()
        assert error < (FP8_TOLERANCE if is_fp8 else TOLERANCE), "the log-probabilities differ"
    assert (stock.amax(2) - chosen).max() < (0.5 if is_fp8 else 0.1), "a token is far from the best"


def generate(engine, prompts=PROMPTS):
    requests = [engine.submit(prompt, NEW_TOKENS, logprobs=True) for prompt in prompts]
    while engine.busy:
        engine.step()
    assert "torch" not in engine.cache.attention_backends
    assert_nothing_leaked(engine)
    return [each.output for each in requests], [each.logprobs for each in requests]


@pytest.mark.parametrize(("decode", "kv_dtype"), [("device", None), ("each", None), ("auto", FP8)])
def test_the_engine(decode, kv_dtype, device):
    settings = {"decode": decode, "kv_dtype": kv_dtype, "num_pages": 32, "prefill_tokens": 200}
    assert_right(*generate(Engine(bf16_model(device), **settings)), device, is_fp8=bool(kv_dtype))


def drop_all_keys_past_128(write, qo_indptr, csr, schedule):
    write(qo_indptr, csr, schedule)
    info = schedule.info
    schedule.ints(info.kv_tile_indices_offset, info.padded_batch_size).zero_()


def drop_each_rows_newest_key(write, qo_indptr, csr, schedule):
    csr[2].sub_(1)
    write(qo_indptr, csr, schedule)


def read_one_wrong_page_of_16(write, qo_indptr, csr, schedule):
    csr[1][9:10].copy_(csr[1][10:11])
    write(qo_indptr, csr, schedule)


@pytest.mark.parametrize(
    ("fault", "is_in_prefill"),
    [
        (drop_all_keys_past_128, False),
        (drop_all_keys_past_128, True),
        (drop_each_rows_newest_key, False),
        (read_one_wrong_page_of_16, False),
    ],
)
def test_planted_faults_fail_the_comparison(device, monkeypatch, fault, is_in_prefill):
    def write(qo_indptr, csr, schedule):
        if (schedule.info.cta_tile_q > 16) == is_in_prefill:
            return fault(write_schedule, qo_indptr, csr, schedule)
        return write_schedule(qo_indptr, csr, schedule)

    monkeypatch.setitem(write_schedule.functions, "triton", write)
    monkeypatch.setattr(selector, "failure", lambda *_: None)  # the self-test would find it first
    # A dropped chunk's partial output is never written, and NaN there would end the request.
    fresh = plan_layout.float_workspace
    monkeypatch.setattr(plan_layout, "float_workspace", lambda *args: fresh(*args).zero_())
    results = generate(Engine(bf16_model(device), num_pages=32, prefill_tokens=200))
    with pytest.raises(AssertionError, match="the log-probabilities differ"):
        assert_right(*results, device)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_sinks_and_latents_decode_in_a_replayed_step(family, device):
    model, passes = bf16_model(device, family), []
    engine = Engine(model, num_pages=32, max_batch=4, max_seq_len=512, burst=NEW_TOKENS)
    model.register_forward_hook(lambda *_: passes.append(None))
    assert_right(*generate(engine), device, family)
    assert len(passes) == 4, "the model's Python ran for the prompts, two warm-ups and a capture"


def test_the_engine_with_drafts(device):
    engine = Engine(bf16_model(device), num_pages=32, max_batch=4, burst=2, draft_tokens=3)
    assert_right(*generate(engine), device)
    assert engine.stats.accepted_draft_tokens


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_the_engine_cascades_over_a_system_prompt(device, monkeypatch, draft_tokens):
    """On a GPU of four multiprocessors, so short a prompt is worth it."""
    monkeypatch.setattr(backend, "count_multiprocessors", lambda _: 4)
    system, *questions = random_prompts(400, 1, 2, 9, 30)
    prompts = [system + question for question in questions]
    sizes = {"num_pages": 64, "max_batch": 4, "draft_tokens": draft_tokens}
    engine = Engine(bf16_model(device), cascade=True, **sizes)
    engine.warm_up()
    assert_right(*generate(engine, prompts), device, prompts=prompts)
    assert engine.cache.attention_backends == ["flashinfer-cascade", "flashinfer-prefill"]

    # A graph holds the merge, so only a new engine can do without it.
    monkeypatch.setattr(selector, "failure", lambda *_: None)
    monkeypatch.setattr(cascade, "merge_prefixes", lambda *_: None)
    results = generate(Engine(bf16_model(device), cascade=True, **sizes), prompts)
    with pytest.raises(AssertionError, match="the log-probabilities differ"):
        assert_right(*results, device, prompts=prompts)


def test_a_penalty_and_suppressed_tokens_in_replayed_steps_with_drafts(device):
    model, banned = bf16_model(device), list(range(8, 96))
    vars(model.generation_config).update(repetition_penalty=1.5, suppress_tokens=banned)
    engine = Engine(model, num_pages=32, max_batch=4, burst=2, draft_tokens=3)
    outputs, _ = generate(engine)
    assert (engine.eager_reason, engine.stats.accepted_draft_tokens > 0) == (None, True)
    reference, penalize = bf16_model(device).float(), RepetitionPenaltyLogitsProcessor(1.5)
    shortfalls = []
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        text = torch.tensor([prompt + output], device=device)
        logits = reference(text).logits.detach()
        logits[..., banned] = -torch.inf
        for end, token in enumerate(output, len(prompt)):
            both = torch.cat([penalize(text[:, :end], logits[:, end - 1]), logits[:, end - 1]])
            shortfalls.append(both.amax(1) - both[:, token])
    with_penalty, without = torch.stack(shortfalls).amax(0)
    assert with_penalty < 0.1 < without


def test_an_attached_model(device):
    model = bf16_model(device)
    attach(model)
    options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**left_padded(PROMPTS, device), **options)
    outputs = result.sequences[:, -NEW_TOKENS:]
    logprobs = torch.stack(result.logits, 1).log_softmax(2).gather(2, outputs[..., None])
    assert_right(outputs.tolist(), logprobs[..., 0].cpu(), device)
    backends = model._slotwise.pools.latest.attention_backends
    assert "flashinfer-prefill" in backends
    assert "torch" not in backends


@pytest.mark.cuda
def test_the_example_engine_replays_one_capture_and_differs_in_one_import(device, tmp_path):
    def capture(step):
        return capture_own_graph(device, step)[0]

    engine = runpy.run_path(str(EXAMPLE))["Engine"](bf16_model(device), 2, capture=capture)
    outputs = engine.generate(PROMPTS, NEW_TOKENS)
    assert engine.wrapper.planned_on_device
    assert_right(outputs, None, device)

    source = EXAMPLE.read_text().replace("from slotwise.kvcache.flashinfer ", "from flashinfer ")
    assert "slotwise" not in source
    (tmp_path / "stock.py").write_text(source.replace("*self.csr)", '*self.csr, backend="fa2")'))
    stock = runpy.run_path(str(tmp_path / "stock.py"))["Engine"]
    eager = stock(bf16_model(device), 2, capture=lambda step: step)
    assert eager.generate(PROMPTS, NEW_TOKENS) == outputs
    assert torch.equal(eager.pools[:, 1:], engine.pools[:, 1:])
