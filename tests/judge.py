"""Whether tokens are a model's greedy ones, where rounding may decide between near ties."""

import torch

# In standard deviations of a position's logits. The best of 100,000 tokens lies about 4 above a
# wrong one, and bf16 moves a logit by hundredths, or by tenths if it changes a router's choice.
MARGIN = 0.5


@torch.no_grad()
def stock_logits(model, prompt, output):
    """The model reads the whole text, so that one near tie does not spoil the rows after it."""
    text = torch.tensor([prompt + output[:-1]], device=model.device)
    return model(text, use_cache=False).logits[0, len(prompt) - 1 :].float()


def shortfalls(logits, output):
    """How far each chosen token's logit lies below the best one."""
    return logits.amax(dim=1) - logits[range(len(output)), output]


def is_greedy(model, prompt, output):
    logits = stock_logits(model, prompt, output)
    return bool((shortfalls(logits, output) <= MARGIN * logits.std(dim=1)).all())


def are_greedy(model, prompts, outputs):
    """Judges up to four rows, the first and the last among them."""
    rows = {round(part * (len(prompts) - 1) / 3) for part in range(4)}
    return all(is_greedy(model, prompts[row], outputs[row]) for row in rows)
