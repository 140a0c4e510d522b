"""Speculative decoding: decides whether a burst verifies drafts, which makes each step slower.

The choice follows from the tokens so far and not from a clock, so a run can be repeated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from slotwise.kernels.sampling.draft import LONGEST_MATCH
from slotwise.serving.engine.request import Request

StepCost = Callable[[int], float]  # It maps a step's number of tokens to a cost, in any unit.

_MIN_ACCEPTANCE_RATE = 0.05  # A draft with no n-gram match behind it is right this often.
_MIN_MIDPOINT, _MAX_MIDPOINT = 1.0, 8.0


@dataclass
class _AcceptanceEstimate:
    match_length: int = 0
    midpoint: float = 2.0  # After a match of this length, a draft is as likely right as wrong.

    @property
    def rate(self) -> float:
        return max(self.match_length / (self.match_length + self.midpoint), _MIN_ACCEPTANCE_RATE)


class DraftPolicy:
    def __init__(self, draft_tokens: int, cost: StepCost) -> None:
        self._drafts, self._cost = draft_tokens, cost
        self._estimates: WeakKeyDictionary[Request, _AcceptanceEstimate] = WeakKeyDictionary()

    def pays(self, requests: list[Request]) -> bool:
        """Tells whether drafts should give more tokens for their cost than a plain step."""
        if not self._drafts:
            return False
        rates = (self._estimates.setdefault(r, _AcceptanceEstimate()).rate for r in requests)
        tokens = sum((1 - rate ** (1 + self._drafts)) / (1 - rate) for rate in rates)
        rows = len(requests)
        return tokens / self._cost(rows * (1 + self._drafts)) > rows / self._cost(rows)

    def learn(self, request: Request, new_tokens: int, accepted: int, match_length: int) -> None:
        """Plain steps teach as well: a match that has grown would have given a right draft."""
        estimate = self._estimates.setdefault(request, _AcceptanceEstimate())
        has_grown = match_length > estimate.match_length > 0 or match_length == LONGEST_MATCH
        if has_grown or 2 * accepted >= new_tokens:
            estimate.midpoint = max(estimate.midpoint / 2, _MIN_MIDPOINT)
        elif estimate.match_length:
            estimate.midpoint = min(estimate.midpoint * 2, _MAX_MIDPOINT)
        estimate.match_length = match_length


def cost_on_a_gpu(tokens: int) -> float:
    """Reading the weights takes as long as computing a few hundred tokens."""
    return 256 + tokens


def cost_on_a_cpu(model: torch.nn.Module, layers: int) -> StepCost:
    """Python costs the same for any number of tokens, and a few tokens use the cores badly."""
    python = 8e6 * layers / sum(parameter.numel() for parameter in model.parameters())
    return lambda tokens: python + max(math.sqrt(tokens), tokens / 12)
