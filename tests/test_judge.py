from tests.judge import are_greedy
from tests.serving.tiny import alone, random_prompts, tiny_model


def test_stock_tokens_pass_and_another_rows_do_not():
    model, prompts = tiny_model(), random_prompts(5, 9)
    first, second = (alone(model, prompt, 6) for prompt in prompts)
    assert are_greedy(model, prompts, [first, second])
    assert not are_greedy(model, prompts, [first, first])
    assert not are_greedy(model, prompts, [first, second[:-1] + first[-1:]])
