"""Tell a forward pass's first layer from the others, without being told where passes begin."""

import torch

from slotwise.kvcache import transfer


class FirstLayer:
    """A plan for ragged queries is finished by the first layer, since only Q gives its bound.

    One plan may see several passes, as a warm-up and then a capture are, and a graph must hold the
    launch for itself. So a pass also begins with a capture, and when its first pool comes again.
    Nothing tells one capture from the next, so each layer is first in a graph that lacks the plan.
    """

    def __init__(self, device: torch.device) -> None:
        self._plan_is_captured = transfer.capturing(device)
        self._pass: tuple[int, bool] | None = None
        self._first_pool = 0

    def is_first(self, tokens: int, pool: torch.Tensor) -> bool:
        is_captured = transfer.capturing(pool.device)
        is_same_pass = (tokens, is_captured) == self._pass and pool.data_ptr() != self._first_pool
        if is_same_pass and (self._plan_is_captured or not is_captured):
            return False
        self._pass, self._first_pool = (tokens, is_captured), pool.data_ptr()
        return True
