"""Logits that are shaped like a language model's."""

import torch


def made_up_logits(rows, vocabulary, peaked=True):
    """A normal bulk in bf16, and a head of 64 tokens that falls as a power law if it is peaked."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(rows, vocabulary, generator=generator)
    for row in logits if peaked else ():
        head = torch.randperm(vocabulary, generator=generator)[:64]
        noise = 0.2 * torch.randn(len(head), generator=generator)
        row[head] = 19 - 1.8 * torch.arange(1, len(head) + 1).log() + noise
    return logits.bfloat16()
