"""The KV cache's state on the device: each request's block table, and the free pages."""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import ceil_div

MAX_STOP_TOKENS = 16


class Reach(NamedTuple):
    """Which of a slot's pages the queries at a position, and all after it, may still see.

    >>> Reach(behind=2).first_page(100, 16), Reach(behind=0, alignment=4).first_page(100, 16)
    (4, 4)
    """

    behind: int  # pages before the position's own, as in a sliding window
    alignment: int = 1  # The first page is a multiple of this, as in chunked attention.

    @property
    def most_behind(self) -> int:
        return self.behind + self.alignment - 1

    def first_page(self, position: Any, page_size: int) -> Any:
        """For ints, arrays and tensors alike."""
        page = position // page_size - self.behind
        return page * (page > 0) // self.alignment * self.alignment


EVERY_PAGE = Reach(2**31 - 1)


@triton.jit
def first_page(position, behind, alignment, PAGE_SIZE: tl.constexpr):
    return tl.maximum(position // PAGE_SIZE - behind, 0) // alignment * alignment


class SlotTable(NamedTuple):
    """Which request holds which pages of one layer group. The tensors are int32, on one device.

    Slot s holds the pages `page_table[s, first_pages[s] : ceil(positions[s] / page_size)]`; the
    rest of its row means nothing. The free pages are `free_stack[:free_count]`, taken from the end.

    The tables of one cache share the tensors before `first_pages`. A change is launched on each,
    and last on the one that `leads`, because only that launch moves the shared `positions`.
    """

    positions: torch.Tensor  # [slots] tokens committed
    finished: torch.Tensor  # [slots] 1 once the device has retired the slot
    stalled: torch.Tensor  # [slots] 1 if the slot's latest step found no room
    stop_lengths: torch.Tensor  # [slots] position at which the slot retires
    stop_tokens: torch.Tensor  # [slots, MAX_STOP_TOKENS] padded with -1
    keeps_pages: torch.Tensor  # [slots] 1 if retiring leaves the slot its pages
    first_pages: torch.Tensor  # [slots] the pages before this one have left the window
    page_table: torch.Tensor  # [slots, max pages] the block table
    ref_counts: torch.Tensor  # [pages]
    free_stack: torch.Tensor  # [pages]
    free_count: torch.Tensor  # [1]
    page_size: int
    max_seq_len: int
    reach: Reach
    leads: bool

    @classmethod
    def empty(
        cls,
        slots: int,
        pages: int,
        page_size: int,
        max_seq_len: int,
        device: torch.device | str,
        reach: Reach = EVERY_PAGE,
    ) -> Self:
        def filled(value: int, *shape: int) -> torch.Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        width = ceil_div(max_seq_len, page_size)
        return cls(
            positions=filled(0, slots),
            finished=filled(0, slots),
            stalled=filled(0, slots),
            stop_lengths=filled(max_seq_len, slots),
            stop_tokens=filled(-1, slots, MAX_STOP_TOKENS),
            keeps_pages=filled(0, slots),
            first_pages=filled(0, slots),
            page_table=filled(0, slots, min(pages, width) if reach == EVERY_PAGE else width),
            **_unused_pages(pages, device),
            page_size=page_size,
            max_seq_len=max_seq_len,
            reach=reach,
            leads=True,
        )

    def follower(self, pages: int, reach: Reach) -> Self:
        """An empty table of another layer group, for the same slots."""
        return self._replace(
            first_pages=torch.zeros_like(self.first_pages),
            page_table=torch.zeros_like(self.page_table),
            **_unused_pages(pages, self.positions.device),
            reach=reach,
            leads=False,
        )

    @property
    def num_pages(self) -> int:
        return self.free_stack.shape[0]

    @property
    def expires(self) -> bool:
        return self.reach != EVERY_PAGE

    @property
    def longest(self) -> int:
        """The most tokens that one slot can come to have."""
        return min(self.max_seq_len, self.page_table.shape[1] * self.page_size)

    def most_listed(self, new_tokens: Any) -> Any:
        """The most tokens in a row's listed pages, in a step that gives it `new_tokens`."""
        return (self.reach.most_behind + 1) * self.page_size - 1 + new_tokens

    def reset(self, slot: int) -> None:
        """Prepare an empty slot for a request. `fill_` is a launch, so the host does not sync."""
        self.finished[slot].fill_(0)
        self.stalled[slot].fill_(0)
        self.stop_lengths[slot].fill_(self.max_seq_len)
        self.stop_tokens[slot].fill_(-1)
        self.keeps_pages[slot].fill_(0)


def widened(tables: list[SlotTable], slots: int, max_seq_len: int) -> list[SlotTable]:
    """Copies of a cache's tables with at least as many slots, each at least as long."""
    old, *others = tables
    device = old.positions.device
    new = SlotTable.empty(slots, old.num_pages, old.page_size, max_seq_len, device, old.reach)
    wider = [new, *(new.follower(other.num_pages, other.reach) for other in others)]
    for table, copy in zip(tables, wider, strict=True):
        for source, target in zip(table, copy, strict=True):
            if isinstance(source, torch.Tensor) and isinstance(target, torch.Tensor):
                target[tuple(map(slice, source.shape))] = source
    new.stop_lengths.masked_fill_(new.stop_lengths == old.max_seq_len, max_seq_len)
    return wider


def _unused_pages(pages: int, device: torch.device | str) -> dict[str, Any]:
    stack = torch.arange(pages - 1, -1, -1, dtype=torch.int32, device=device)
    counts = {"ref_counts": torch.zeros_like(stack), "free_count": stack.new_full((1,), pages)}
    return {"free_stack": stack, **counts}
