"""`generate()` of an attached SmolLM2-135M in fp32 on the CPU, beside the same model detached.

Greedy, 32 new tokens, prefill included. The figure is the median of 15 ratios, from runs of the
two sides taken in turn. Their tokens must be equal.
"""

from statistics import median

import pytest

from bench.serving.workloads import prose, smollm2, timed, with_generate
from slotwise.serving import attach, detach

NEW_TOKENS = 32


@pytest.mark.hub
@pytest.mark.parametrize(
    ("work", "lengths"), [("one prompt of 64 tokens", [64]), ("4 padded prompts", [8, 24, 40, 64])]
)
def test_attached_against_stock(work, lengths, report):
    model, text = smollm2(), prose()
    prompts = [text[100 * row :][:length] for row, length in enumerate(lengths)]
    counts = [NEW_TOKENS] * len(prompts)
    stock, attached = [], []
    for _ in range(15):
        detach(model)
        stock.append(timed(with_generate, model, prompts, counts))
        attach(model)
        attached.append(timed(with_generate, model, prompts, counts))
    assert attached[0][1] == stock[0][1]
    ours, theirs = ([sum(counts) / seconds for seconds, _ in runs] for runs in (attached, stock))
    report(
        f"Attached SmolLM2 on a CPU, {work}",
        median(a / b for a, b in zip(ours, theirs, strict=True)),
        "x",
        peer="stock generate()",
        at_least=0.9,
        tokens_per_second=median(ours),
        peer_tokens_per_second=median(theirs),
    )
