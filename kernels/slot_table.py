"""The tensors that the page kernels work on."""

import ctypes
from typing import NamedTuple, Self

import torch

from slotwise.kernels.launch import ceil_div

MAX_STOP_TOKENS = 16


class SlotTable(NamedTuple):
    """Which request holds which pages. All on one device, and int32 but for the ids.

    Slot s holds the pages `page_table[s, :ceil(positions[s] / page_size)]`; the rest of its row
    means nothing. The free pages are `free_stack[:free_count]`, taken from the end.
    """

    request_ids: torch.Tensor  # [slots] the bits of a u64
    positions: torch.Tensor  # [slots] tokens committed
    finished: torch.Tensor  # [slots] 1 once the device has retired the slot
    stalled: torch.Tensor  # [slots] 1 if the slot's latest step found no room
    stop_lengths: torch.Tensor  # [slots] position at which the slot retires
    stop_tokens: torch.Tensor  # [slots, MAX_STOP_TOKENS] padded with -1
    page_table: torch.Tensor  # [slots, pages a slot]
    ref_counts: torch.Tensor  # [pages] holders of each page
    free_stack: torch.Tensor  # [pages]
    free_count: torch.Tensor  # [1]
    page_size: int
    max_seq_len: int

    @classmethod
    def empty(
        cls, slots: int, pages: int, page_size: int, max_seq_len: int, device: torch.device | str
    ) -> Self:
        def filled(value: int, *shape: int) -> torch.Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        return cls(
            request_ids=torch.zeros(slots, dtype=torch.int64, device=device),
            positions=filled(0, slots),
            finished=filled(0, slots),
            stalled=filled(0, slots),
            stop_lengths=filled(max_seq_len, slots),
            stop_tokens=filled(-1, slots, MAX_STOP_TOKENS),
            page_table=filled(0, slots, min(pages, ceil_div(max_seq_len, page_size))),
            ref_counts=filled(0, pages),
            free_stack=torch.arange(pages - 1, -1, -1, dtype=torch.int32, device=device),
            free_count=filled(pages, 1),
            page_size=page_size,
            max_seq_len=max_seq_len,
        )

    @property
    def longest(self) -> int:
        """The most tokens that one slot can come to hold."""
        return min(self.max_seq_len, self.page_table.shape[1] * self.page_size)

    def reset(self, slot: int, request_id: int) -> None:
        """Hand an empty slot to a request. `fill_` is a launch, so the host does not wait."""
        self.request_ids[slot].fill_(ctypes.c_int64(request_id).value)
        self.finished[slot].fill_(0)
        self.stalled[slot].fill_(0)
        self.stop_lengths[slot].fill_(self.max_seq_len)
        self.stop_tokens[slot].fill_(-1)
