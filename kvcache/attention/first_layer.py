"""Tell a forward pass's first layer from the others, without being told where passes begin."""

import torch

from slotwise.kvcache import transfer


class FirstLayer:
    """A plan for ragged queries is finished by the first layer, since only Q gives its bound.

    One plan may see several passes, as a warm-up and then a capture are, and a graph must hold the
    launch for itself. So a pass also begins with a capture, and when its first pool comes again.
    """

    def __init__(self) -> None:
        self._pass: tuple[int, bool] | None = None
        self._first_pool = 0

    def is_first(self, tokens: int, pool: torch.Tensor) -> bool:
        this_pass = tokens, transfer.capturing(pool.device)
        if this_pass == self._pass and pool.data_ptr() != self._first_pool:
            return False
        self._pass, self._first_pool = this_pass, pool.data_ptr()
        return True
