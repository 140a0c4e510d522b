import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    Gemma3Config,
    StaticCache,
    pipeline,
)

from slotwise.kvcache import OutOfPages
from slotwise.serving import UnsupportedFeature, attach, detach
from slotwise.serving.hf.inspection import cache_argument
from slotwise.serving.hf.paged_cache import PagedCache
from tests.serving.tiny import FAMILIES, SIZES, alone, left_padded, random_prompts, tiny_model

PROMPTS = random_prompts(11, 1, 4, 8)


def pool_of(model):
    return model._slotwise.pools.latest


def cache_of(model, output):
    return getattr(output, cache_argument(model))


def assert_same_when_attached(model, run, **settings):
    torch.manual_seed(1)
    expected = run()
    attach(model, **{"page_size": 4} | settings)
    torch.manual_seed(1)
    torch.testing.assert_close(run(), expected, atol=2e-4, rtol=1e-4)
    pool = pool_of(model)
    assert pool.attention_backends, "the paged cache was not used"
    assert (pool.request_ids, pool.free_pages) == ([], pool.num_pages)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_gives_the_stock_tokens_and_logits(family, device):
    model = tiny_model(family, device)

    def run():
        options = {"max_new_tokens": 14, "output_logits": True, "return_dict_in_generate": True}
        out = model.generate(**left_padded(PROMPTS, device), **options)
        return out.sequences, out.logits

    assert_same_when_attached(model, run)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"prefill_chunk_size": 3},
        {"eos_token_id": list(range(40, 60))},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_decoding_methods(family, options, device):
    model, inputs = tiny_model(family, device), left_padded(PROMPTS, device)
    assert_same_when_attached(model, lambda: model.generate(**inputs, max_new_tokens=12, **options))


def test_beam_search_on_each_set_of_kernels(kernels, device):
    model, inputs = tiny_model(device=device), left_padded(PROMPTS[1:3], device)
    assert_same_when_attached(
        model, lambda: model.generate(**inputs, max_new_tokens=5, num_beams=2), kernels=kernels
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("draft", ["stock", "attached", "itself", "lookup"])
def test_assisted_decoding(family, draft, device):
    model = tiny_model(family, device)
    prompt = PROMPTS[0] * 2
    expected = alone(model, prompt, 30)
    assistant = model if draft == "itself" else tiny_model(device=device)
    with torch.no_grad():  # close to the model, so that some drafts pass and some do not
        assistant.lm_head.weight[:20] *= 1.0 if draft == "itself" else 0.5
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 4
    if draft == "attached":
        attach(assistant, page_size=4)
    attach(model, page_size=4)
    options = (
        {"prompt_lookup_num_tokens": 3} if draft == "lookup" else {"assistant_model": assistant}
    )
    assert alone(model, prompt, 30, **options) == expected
    assert pool_of(model).attention_backends


def test_generation_from_embeddings(device):
    model, inputs = tiny_model(device=device), left_padded(PROMPTS, device)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_when_attached(model, lambda: model.generate(**inputs, max_new_tokens=6))


def test_a_peft_model(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(device=device), config).eval()
    inputs = left_padded(PROMPTS, device)
    assert_same_when_attached(model, lambda: model.generate(**inputs, max_new_tokens=6))


def test_padding_takes_no_pages(device):
    model, inputs = tiny_model(device=device), left_padded(random_prompts(40, 2, 2), device)
    # 42, 4 and 4 tokens are cached. With padding they would need 33 pages.
    assert_same_when_attached(
        model, lambda: model.generate(**inputs, max_new_tokens=3), num_pages=11 + 1 + 1
    )


def test_a_full_pool_raises_and_the_next_call_works(device):
    model = tiny_model(device=device)
    expected = alone(model, PROMPTS[0], 5)
    attach(model, num_pages=4, page_size=4)
    with pytest.raises(OutOfPages) as kept_traceback:
        alone(model, PROMPTS[0], 20)
    assert alone(model, PROMPTS[0], 5) == expected
    assert "out of pages" in str(kept_traceback.value)


def test_a_pool_is_reused_while_it_is_large_enough():
    model = tiny_model()
    attach(model)
    alone(model, PROMPTS[0], 30)
    pool = pool_of(model)
    alone(model, PROMPTS[2], 3)
    assert pool_of(model) is pool
    alone(model, PROMPTS[0], 60)
    assert pool_of(model).num_pages > pool.num_pages


@pytest.mark.parametrize("settings", [{}, {"memory": "1MiB"}])
def test_a_returned_cache_can_be_copied_and_continued(settings, device):
    model, inputs = tiny_model(device=device), left_padded(PROMPTS, device)

    def run():
        first = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
        alone(model, PROMPTS[0], 4)  # another call in between must not disturb it
        turn = left_padded(random_prompts(2, 5, 1, 3), device)
        reply_mask = inputs["attention_mask"].new_ones(4, 3)
        following = {
            "input_ids": torch.cat([first.sequences, turn["input_ids"]], 1),
            "attention_mask": torch.cat(
                [inputs["attention_mask"], reply_mask, turn["attention_mask"]], 1
            ),
        }
        cache = cache_of(model, first)
        return [
            model.generate(**following, max_new_tokens=count, **{cache_argument(model): each})
            for count, each in [(20, copy.deepcopy(cache)), (9, cache)]
        ]

    assert_same_when_attached(model, run, **settings)


def test_a_forward_loop_over_a_returned_cache(device):
    model, name = tiny_model(device=device), cache_argument(tiny_model())

    @torch.no_grad()
    def run():
        inputs = left_padded(PROMPTS[:1], device)
        first = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
        cache = cache_of(model, first)
        cache.batch_repeat_interleave(2)
        tokens = torch.tensor(random_prompts(30, 30), device=device)
        return [model(chunk, **{name: cache}).logits for chunk in tokens.split(5, dim=1)]

    assert_same_when_attached(model, run)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_plain_forward_pass_is_the_stock_one(family):
    model, inputs = tiny_model(family), left_padded(PROMPTS)

    def run():
        model.zero_grad()
        out = model(**inputs, labels=inputs["input_ids"], output_attentions=True)
        out.loss.backward()
        return out.logits, out.attentions, model.lm_head.weight.grad.clone()

    expected = run()
    attach(model)
    alone(model, PROMPTS[0], 2)
    torch.testing.assert_close(run(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_asking_for_another_cache_gets_it(options):
    model = tiny_model()
    expected = alone(model, PROMPTS[0], 6)
    attach(model)
    assert alone(model, PROMPTS[0], 6, **options) == expected
    assert not pool_of(model).attention_backends


def test_detach_leaves_the_model_as_it_was():
    model = tiny_model()
    before, inputs = set(vars(model)), left_padded(PROMPTS)
    attach(model)
    attach(model, page_size=2)
    out = model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
    assert isinstance(cache_of(model, out), PagedCache)
    detach(model)
    detach(model)
    assert set(vars(model)) == before
    with pytest.raises(ValueError, match="only in the attached model"):
        model(out.sequences[:, -1:], **{cache_argument(model): cache_of(model, out)})
    out = model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
    assert type(cache_of(model, out)) is DynamicCache


def test_an_attached_model_can_be_copied_and_cast():
    model = tiny_model()
    expected = alone(model, PROMPTS[0], 6)
    attach(model)
    twin = copy.deepcopy(model)
    model.to(torch.bfloat16)
    assert len(alone(model, PROMPTS[0], 6)) == 6
    assert alone(twin, PROMPTS[0], 6) == expected
    assert (pool_of(model).dtype, pool_of(twin).dtype) == (torch.bfloat16, torch.float32)


def test_inference_mode_and_autocast_leave_the_pool_usable():
    model = tiny_model()
    expected = alone(model, PROMPTS[0], 6)
    with torch.inference_mode():
        attach(model)
        assert alone(model, PROMPTS[0], 6) == expected
    with torch.autocast("cpu"):
        assert len(alone(model, PROMPTS[0], 6)) == 6
    assert alone(model, PROMPTS[0], 6) == expected


@pytest.mark.parametrize("settings", [{}, {"num_pages": 64}])
def test_threads_may_generate_at_once(settings):
    model = tiny_model()
    expected = [alone(model, prompt, 20) for prompt in PROMPTS]
    attach(model, **settings)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: alone(model, prompt, 20), PROMPTS)) == expected


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_another_thread_gets_stock_in_the_middle_of_a_paged_pass(implementation):
    """`generate` builds a static cache's masks outside `forward`, where no lock is held."""
    model, inputs = tiny_model(), left_padded(PROMPTS)
    model.set_attn_implementation(implementation)

    def stock_work():
        cache = {cache_argument(model): StaticCache(model.config, max_cache_len=16)}
        mask = model.prepare_inputs_for_generation(**inputs, **cache)["attention_mask"]
        return mask, model.model(**inputs).last_hidden_state

    def meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(stock_work).result())

    expected, results = stock_work(), []
    attach(model)
    hook = model.lm_head.register_forward_hook(meanwhile)
    alone(model, PROMPTS[0], 1)
    torch.testing.assert_close(results, [expected], atol=0, rtol=0)


def test_threads_may_ask_for_different_caches():
    model, kinds = tiny_model(), [None, "static"] * 3
    expected = alone(model, PROMPTS[0], 20)
    attach(model)
    with ThreadPoolExecutor(2) as threads:
        runs = threads.map(lambda k: alone(model, PROMPTS[0], 20, cache_implementation=k), kinds)
        assert list(runs) == [expected] * len(kinds)


@pytest.mark.parametrize("lengths", [[2] * 300, [300]], ids=["rows", "length"])
def test_a_fixed_pool_serves_more_while_an_earlier_cache_lives(lengths, device):
    model = tiny_model(device=device)
    small, large = left_padded(PROMPTS[:1], device), left_padded(random_prompts(*lengths), device)

    def run():
        first = model.generate(**small, max_new_tokens=2, return_dict_in_generate=True)
        second = model.generate(**large, max_new_tokens=2)
        cache = {cache_argument(model): cache_of(model, first)}
        return second, model.generate(
            **left_padded(first.sequences.tolist(), device), max_new_tokens=3, **cache
        )

    assert_same_when_attached(model, run, num_pages=4096)


def test_the_default_device_is_not_ours():
    model = tiny_model()
    inputs, name = left_padded(PROMPTS[:1]), cache_argument(model)
    tokens = torch.tensor(random_prompts(9, 9))

    @torch.no_grad()
    def run():
        first = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
        cache = cache_of(model, first)
        with torch.device("meta" if isinstance(cache, PagedCache) else "cpu"):
            cache = copy.deepcopy(cache)
            cache.batch_repeat_interleave(2)
            cache.crop(-1)
            return model(tokens, **{name: cache}).logits

    assert_same_when_attached(model, run)


def gemma3_with_a_tower(**options):
    text = SIZES | {"head_dim": 8, "sliding_window": 6}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, **options).eval()


def test_token_types_that_mark_no_image_change_nothing():
    model, inputs = gemma3_with_a_tower(), left_padded(PROMPTS)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])

    def run():
        options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs, **options).logits

    assert_same_when_attached(model, run)
    inputs["token_type_ids"][:, -3:-1] = 1
    with pytest.raises(UnsupportedFeature, match="not causal"):
        run()


@pytest.mark.parametrize("way", ["from_pretrained", "set_attn_implementation"])
def test_the_implementations_name_attaches(way, tmp_path):
    gemma3_with_a_tower().save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    if way == "from_pretrained":
        model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="slotwise")
    else:
        model = copy.deepcopy(stock)
        model.set_attn_implementation("slotwise")
    assert alone(model, PROMPTS[0], 6) == alone(stock, PROMPTS[0], 6)
    assert pool_of(model).attention_backends
    image = torch.randn(1, 3, 8, 8)
    seen, stock_seen = (each.model.vision_tower(image)[0] for each in (model, stock))
    assert torch.equal(seen, stock_seen)
    detach(model)
    assert vars(model).keys() == vars(stock).keys()


def test_a_model_attached_by_name_is_refused_at_first_use():
    config = tiny_model("falcon", alibi=True).config
    model = AutoModelForCausalLM.from_config(config, attn_implementation="slotwise")
    with pytest.raises(UnsupportedFeature, match="ALiBi"):
        alone(model, PROMPTS[0], 2)


def test_leaving_the_paged_cache_at_longropes_switch_is_told_once():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    expected = alone(model, PROMPTS[0], 9)
    attach(model)
    with pytest.warns(UserWarning, match="left the paged cache") as caught:
        assert [alone(model, PROMPTS[0], 9) for _ in range(2)] == [expected] * 2
    assert sum("paged cache" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("family", "mask", "options", "feature"),
    [
        ("llama", [1, 1, 1, 1, 1, 1, 0, 0], {}, "right padding"),
        ("mistral", [1, 1, 0, 0, 1, 1, 1, 1], {}, "under a sliding window"),
        ("llama", [1] * 8, {"output_attentions": True}, "output_attentions"),
    ],
)
def test_a_call_that_would_differ_from_stock_is_refused(family, mask, options, feature):
    model = tiny_model(family)
    attach(model)
    inputs = {"input_ids": torch.tensor([PROMPTS[3]]), "attention_mask": torch.tensor([mask])}
    with pytest.raises(UnsupportedFeature, match=feature):
        model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, **options)


@pytest.mark.parametrize(
    "settings",
    [{"page_size": 0}, {"kernels": "cuda"}, {"memory": "lots"}, {"num_pages": 4, "memory": "1MB"}],
)
def test_bad_settings_are_refused_by_attach_itself(settings):
    model = tiny_model()
    with pytest.raises(ValueError, match=r"page_size|kernels|lots|num_pages"):
        attach(model, **settings)
    assert "forward" not in vars(model)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pipeline_on_a_real_model(name, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    generator = pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    texts = ["The capital of France is", "Once upon a time, in a village far from any road, there"]
    options = {"max_new_tokens": 16, "do_sample": False, "batch_size": 2}
    expected = generator(texts, **options)
    attach(model)
    assert generator(texts, **options) == expected
    assert pool_of(model).attention_backends
