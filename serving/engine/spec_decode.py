"""Whether a burst should verify drafts, which makes each of its steps dearer.

The choice follows from the tokens so far and not from a clock, so a run can be repeated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from slotwise.kernels.sampling.draft import LONGEST_MATCH
from slotwise.serving.engine.report import Progress
from slotwise.serving.engine.request import Request

StepCost = Callable[[int], float]  # of so many tokens, in any unit

_BLIND_CHANCE = 0.05  # that a draft with no match behind it is right
_LEAST_DOUBT, _MOST_DOUBT = 1.0, 8.0


@dataclass
class _Outlook:
    match: int = 0
    doubt: float = 2.0  # the length of match at which a draft is as likely right as wrong

    @property
    def chance(self) -> float:
        return max(self.match / (self.match + self.doubt), _BLIND_CHANCE)


class DraftPolicy:
    def __init__(self, draft_tokens: int, cost: StepCost) -> None:
        self._drafts, self._cost = draft_tokens, cost
        self._outlooks: WeakKeyDictionary[Request, _Outlook] = WeakKeyDictionary()

    def pays(self, requests: list[Request]) -> bool:
        """Whether a step with drafts should give more tokens for its cost than a plain one."""
        if not self._drafts:
            return False
        chances = (self._outlook(request).chance for request in requests)
        tokens = sum((1 - chance ** (1 + self._drafts)) / (1 - chance) for chance in chances)
        rows = len(requests)
        return tokens / self._cost(rows * (1 + self._drafts)) > rows / self._cost(rows)

    def learn(self, request: Request, progress: Progress) -> None:
        """Plain steps teach as well: a match that has grown would have given a right draft."""
        outlook = self._outlook(request)
        has_grown = progress.match > outlook.match > 0 or progress.match == LONGEST_MATCH
        if has_grown or 2 * progress.accepted_drafts >= len(progress.tokens):
            outlook.doubt = max(outlook.doubt / 2, _LEAST_DOUBT)
        elif outlook.match:
            outlook.doubt = min(outlook.doubt * 2, _MOST_DOUBT)
        outlook.match = progress.match

    def _outlook(self, request: Request) -> _Outlook:
        return self._outlooks.setdefault(request, _Outlook())


def cost_on_a_gpu(tokens: int) -> float:
    """Reading the weights takes as long as computing a few hundred tokens."""
    return 256 + tokens


def cost_on_a_cpu(model: torch.nn.Module, layers: int) -> StepCost:
    """Fitted to SmolLM2. Python costs the same for any tokens, and few use the cores badly."""
    python = 8e6 * layers / sum(parameter.numel() for parameter in model.parameters())
    return lambda tokens: python + max(math.sqrt(tokens), tokens / 12)
