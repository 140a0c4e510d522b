"""What transformers does to a cache, on caches with latents, shared layers, windows and state."""

import copy

import pytest
import torch

from slotwise.kvcache import OutOfPages
from slotwise.serving import UnsupportedFeature, attach
from slotwise.serving.hf.inspection import cache_argument
from slotwise.serving.hf.paged_cache import PagedCache
from tests.serving.architectures import build
from tests.serving.hf.test_attach import assert_same_when_attached, cache_of, pool_of
from tests.serving.tiny import alone, left_padded, random_prompts, tiny_model

PROMPTS = random_prompts(19, 1, 8)
KINDS = [
    ("deepseek_v3", True), ("gemma3n_text", False), ("llama4_text", False), ("falcon_h1", True),
]  # fmt: skip


def first_turn(model, prompts=PROMPTS[:1], tokens=3):
    inputs = left_padded(prompts, model.device)
    out = model.generate(**inputs, max_new_tokens=tokens, return_dict_in_generate=True)
    return out.sequences, cache_of(model, out)


def next_turn(model, sequences, cache, tokens):
    inputs = {"input_ids": sequences, "attention_mask": (sequences.cumsum(1) > 0).long()}
    return model.generate(**inputs, max_new_tokens=tokens, **{cache_argument(model): cache})


@pytest.mark.parametrize(("name", "keep_every_page"), KINDS)
def test_beams_over_a_prompt_in_chunks(name, keep_every_page, device):
    model, inputs = build(name).to(device), left_padded(PROMPTS, device)
    options = {"max_new_tokens": 10, "num_beams": 2, "prefill_chunk_size": 8}
    assert_same_when_attached(
        model, lambda: model.generate(**inputs, **options), keep_every_page=keep_every_page
    )


@pytest.mark.parametrize(("name", "keep_every_page"), KINDS)
def test_a_cache_can_be_copied_continued_and_reset(name, keep_every_page, device):
    model = build(name).to(device)

    def run():
        sequences, cache = first_turn(model, PROMPTS)
        longer = torch.cat([sequences, torch.tensor(random_prompts(25, 25, 25), device=device)], 1)
        turns = [next_turn(model, longer, copy.deepcopy(cache), 4)]
        turns.append(next_turn(model, sequences, cache, 12))
        cache.reset()
        # Older transformers only zeroes its own cache, so stock starts on a new one.
        emptied = cache if isinstance(cache, PagedCache) else None
        return *turns, next_turn(model, sequences, emptied, 2)

    assert_same_when_attached(model, run, keep_every_page=keep_every_page)


@pytest.mark.parametrize(("name", "keep_every_page"), KINDS)
def test_drafts_by_look_up(name, keep_every_page, device):
    model, prompt = build(name).to(device), PROMPTS[2] * 3
    if getattr(model, "_is_stateful", False):
        pytest.skip("this transformers drafts for no hybrid")
    assert_same_when_attached(
        model,
        lambda: alone(model, prompt + prompt[:2], 12, prompt_lookup_num_tokens=3),
        keep_every_page=keep_every_page,
    )


def test_a_draft_model_that_gives_up_pages_can_take_back_its_drafts():
    model, draft = tiny_model("mistral"), tiny_model("mistral", seed=1)
    draft.generation_config.assistant_confidence_threshold = 0
    attach(draft, page_size=4, keep_every_page=False)
    assert_same_when_attached(
        model, lambda: alone(model, PROMPTS[0], 12, assistant_model=draft), keep_every_page=False
    )


def test_a_draft_model_with_recurrent_layers_can_take_back_its_drafts():
    model, draft = build("llama"), build("lfm2")
    draft.generation_config.assistant_confidence_threshold = 0
    attach(draft)
    assert alone(model, PROMPTS[0], 12, assistant_model=draft) == alone(model, PROMPTS[0], 12)


def continued(model, sequences, cache):
    return next_turn(model, sequences, cache, 20)


def copied(model, sequences, cache):
    return [next_turn(model, sequences, each, 3) for each in (copy.deepcopy(cache), cache)]


def repeated(model, sequences, cache):
    cache.batch_repeat_interleave(2)
    return next_turn(model, sequences.repeat(2, 1), cache, 3)


def in_beams(model, sequences, cache):
    cache.batch_repeat_interleave(3)
    return model.generate(
        sequences, max_new_tokens=3, num_beams=3, **{cache_argument(model): cache}
    )


def copied_and_cropped(model, sequences, cache):
    if not isinstance(cache, PagedCache):  # stock's window cannot be cropped so far
        return next_turn(model, sequences[:, :101], None, 3)
    (twin := copy.deepcopy(cache)).crop(-100)
    return next_turn(model, sequences[:, :101], twin, 3)


def beside_another_prompt(model, sequences, cache):
    other, _ = first_turn(model, random_prompts(150, seed=1), tokens=2)
    return other, next_turn(model, sequences, cache, 3)


def after_a_long_prompt(model, action, **settings):
    assert_same_when_attached(
        model,
        lambda: action(model, *first_turn(model, random_prompts(200), tokens=1)),
        **{"page_size": 16, "keep_every_page": False} | settings,
    )


@pytest.mark.parametrize("action", [continued, copied, repeated, in_beams, copied_and_cropped])
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_cache_that_still_holds_a_long_prompt_moves_to_a_pool_that_fits_it(family, action):
    after_a_long_prompt(tiny_model(family, sliding_window=16), action)


@pytest.mark.parametrize("action", [continued, copied, repeated, in_beams, beside_another_prompt])
def test_a_full_pool_takes_back_the_pages_behind_an_idle_window(action):
    after_a_long_prompt(tiny_model("mistral", sliding_window=16), action, num_pages=13)


def test_a_copy_in_a_fixed_pool_shares_the_whole_pages():
    after_a_long_prompt(tiny_model(), copied, num_pages=14, keep_every_page=True)


def test_by_default_a_windowed_cache_can_be_cropped_to_any_length():
    model = tiny_model("mistral")
    attach(model, page_size=4)
    sequences, cache = first_turn(model, tokens=20)
    cache.crop(-30)
    assert torch.equal(next_turn(model, sequences[:, :19], cache, 20), sequences)


@pytest.mark.parametrize(
    ("build_model", "feature"),
    [
        (lambda: tiny_model("gemma2"), "given back: attach with keep_every_page=True"),
        (lambda: build("qwen3_next"), "recurrent state that was not recorded"),
    ],
    ids=["window", "state"],
)
def test_a_crop_past_what_was_kept_is_refused_and_the_cache_goes_on(build_model, feature):
    model = build_model()
    expected, _ = first_turn(model, tokens=25)
    attach(model, page_size=4, keep_every_page=False)
    sequences, cache = first_turn(model, tokens=20)
    with pytest.raises(UnsupportedFeature, match=feature):
        cache.crop(-30)
    assert torch.equal(next_turn(model, sequences, cache, 5), expected)


@pytest.mark.parametrize(("family", "share"), [("mistral", 0.4), ("gemma2", 0.7)])
def test_when_asked_a_long_reply_takes_only_a_windows_pages(family, share):
    model, sizes = tiny_model(family), []
    expected = alone(model, PROMPTS[2], 100)
    for keep_every_page in True, False:
        attach(model, page_size=4, keep_every_page=keep_every_page)
        assert alone(model, PROMPTS[2], 100) == expected
        sizes.append(pool_of(model).pool.tensor.nbytes)
    assert sizes[1] < share * sizes[0]


def test_a_window_that_is_changed_in_the_config_is_followed():
    model, reference = tiny_model("mistral"), tiny_model("mistral", sliding_window=3)
    attach(model, num_pages=16)
    before = alone(model, PROMPTS[0], 8)
    model.config.sliding_window = 3
    assert before != alone(model, PROMPTS[0], 8) == alone(reference, PROMPTS[0], 8)


def test_a_failed_pass_frees_the_caches_pages_and_later_uses_are_refused():
    model = tiny_model()
    attach(model, num_pages=8, page_size=4)
    _, cache = first_turn(model)
    with pytest.raises(OutOfPages):
        model(torch.tensor(random_prompts(40)), **{cache_argument(model): cache})
    assert cache.pool.free_pages == 8
    for use in cache.reset, lambda: cache.crop(-1), lambda: copy.deepcopy(cache):
        with pytest.raises(ValueError, match="gave up its pages"):
            use()


def test_a_hook_may_copy_the_cache_in_the_middle_of_a_pass():
    model, copies = tiny_model(), []
    expected = alone(model, PROMPTS[0], 3)
    attach(model)
    model.model.register_forward_hook(lambda _, __, out: copies.append(copy.deepcopy(out)))
    assert alone(model, PROMPTS[0], 3) == expected
    assert isinstance(cache_of(model, copies[-1]), PagedCache)
