"""What steps tell the host, packed so that a whole burst comes back in one copy."""

from typing import NamedTuple

import numpy as np
import torch

from slotwise.kernels.sampling.accept import NO_TOKEN
from slotwise.serving.engine.transfer import Download


class Progress(NamedTuple):
    """Of one row, over all the steps of a report."""

    tokens: list[int]
    logprobs: list[float]
    accepted_drafts: int
    match: int  # how many tokens agree with the text that its next drafts come from


def pack_step(tokens: torch.Tensor, logprobs: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """`[rows, 2 * draws + 1]` in int32, from two of `[rows, draws]` and one of `[rows]`."""
    return torch.cat([tokens.int(), logprobs.view(torch.int32), matches[:, None]], 1)


class Report:
    """Packed steps, `[steps, rows, ...]`, on their way to the host.

    The flags of an FP8 cache ride with them, so they cost no wait of their own.
    """

    def __init__(self, steps: torch.Tensor, saturated: torch.Tensor) -> None:
        self._shape = steps.shape
        self._download = Download(torch.cat([steps.flatten(), saturated]))

    def collect(self) -> tuple[list[Progress], list[int]]:
        """Waits. Returns each row's progress, and the layers that have saturated."""
        values, saturated = np.split(self._download.wait(), [self._shape.numel()])
        rows = values.reshape(self._shape).swapaxes(0, 1)
        draws = rows.shape[2] // 2
        tokens, logprobs = rows[..., :draws], rows[..., draws:-1].view(np.float32)
        is_kept = tokens != NO_TOKEN
        accepted, matches = is_kept[..., 1:].sum((1, 2)).tolist(), rows[:, -1, -1].tolist()
        progress = [
            Progress(tokens[i, kept].tolist(), logprobs[i, kept].tolist(), accepted[i], matches[i])
            for i, kept in enumerate(is_kept)
        ]
        return progress, saturated.nonzero()[0].tolist()
